"""`flowprep train hal`. Flow and labels are read for training videos only; test videos give just RGB features."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowprep.errors import FlowprepError
from flowprep.store import StackKey
from flowprep.train.cache import Arrays, cached
from flowprep.train.comparison import Result, compare
from flowprep.train.hal.choice import Selection
from flowprep.train.hal.model import Hal, sketched_targets
from flowprep.train.hal.records import add_selection, load_selections, save_selections, selection_metrics
from flowprep.train.hal.selector import (
    SelectorOptions,
    extract_features,
    first_strides,
    require_training_flow,
    score_split,
)
from flowprep.train.networks.head import classify_features
from flowprep.train.networks.loop import Schedule, classification_loss, describe_device, fit, tensor_batches
from flowprep.train.networks.recipe import NetworkOptions
from flowprep.train.networks.stored import Item, long_enough, network_file, train_network
from flowprep.train.rgb import RgbSource
from flowprep.train.splits import Split
from flowprep.train.workspace import Workspace

VARIANTS = {
    "stride-1": "all flow types, stride 1",
    "best-stride": "all flow types, best stride",
    "corrected": "all flow types, corrected",
    "best-flow": "best flow only, corrected",
}
DEFAULT_VARIANT, BASELINE = "best-flow", "no hallucination"
_BATCH, _RATE, _HALVING_EPOCHS = 32, 1e-4, 10
_LEAST_STEPS_PER_EPOCH = 20  # the rate is for thousands of videos; a few dozen would leave the streams untrained


@dataclass(frozen=True)
class HalOptions:
    variant: str = DEFAULT_VARIANT  # or "all"
    width: int = 512
    power_norm: str = "asinhe"
    alpha: float = 1.0
    epochs: int = 50

    @property
    def variants(self) -> list[str]:
        return list(VARIANTS) if self.variant == "all" else [self.variant]

    def schedule(self, samples: int) -> Schedule:
        steps = self.epochs * max(_LEAST_STEPS_PER_EPOCH, math.ceil(samples / _BATCH))
        drops = tuple(epoch / self.epochs for epoch in range(_HALVING_EPOCHS, self.epochs, _HALVING_EPOCHS))
        return Schedule(steps, _BATCH, "adam", _RATE, drops=drops, drop=0.5)


class Targets(NamedTuple):
    features: np.ndarray  # (videos, flow types, n): pooled features of each type's network
    supervised: np.ndarray  # (videos, flow types) bool: which of them count in the loss


def train_hal(
    work: Workspace,
    options: HalOptions,
    rgb: RgbSource,
    network: NetworkOptions,
    selector: SelectorOptions,
    selection_run: Path | None = None,
) -> dict[str, Any]:
    """Train and test each variant and the baseline on each split. `selection_run` takes the place of `selector`."""
    protocol, device = work.protocol, describe_device(work.device)
    if selection_run and selector != SelectorOptions():
        raise FlowprepError(
            "--selection fixes the candidates; leave out --method, --stride, --gamma, --scale, --frozen"
        )
    if options.variant == "best-stride" and not selector.gammas:  # it would never use the rest of the grid
        selector = replace(selector, gammas=[1.0])
    selections = load_selections(work, selection_run) if selection_run else []
    candidates = selections[0].candidates if selections else selector.candidates(work.store)
    selects = not selections and options.variants != ["stride-1"]
    _check_flow(work, options, candidates, selector.stacks_needed(work.store, network) if selects else [])
    rgb.check(work)
    network.check(work)
    asked = asdict(options) | asdict(rgb) | asdict(network) | asdict(selector) | {"selection": selection_run}
    run = work.start_run("hal", asked)
    work.say(device)

    features, plain, selected = rgb.load(work), first_strides(candidates), None
    if selects:
        scored = [score_split(work, network, selector, split) for split in protocol.splits]
        selections = [each.selection for each in scored]
        selected = selection_metrics(protocol, scored, selector.scoring(network))
    results, files = {}, defaultdict(list)
    for variant in [BASELINE, *options.variants]:
        scores = []
        for split, selection in zip_longest(protocol.splits, selections):
            targets = None if variant == BASELINE else _targets(work, network, variant, plain, split, selection)
            label = f"Split {split.name}, HAL {variant}"
            model, path = fit_hal(work, options, features, split.train, len(plain), targets, label)
            scores.append(classify_features(model, features[split.test], protocol.multi_label))
            files[variant].append(path.name)
        name = VARIANTS.get(variant, BASELINE)
        results[variant] = Result(name, {"variant": variant}, scores, BASELINE if variant in VARIANTS else None)

    main = DEFAULT_VARIANT if options.variant == "all" else options.variant
    note = (
        f"RGB features are from {rgb}. The targets are features of a {network.model_size} {network.network} network "
        f"for each of {', '.join(key.method for key in plain)}. The baseline is the same model, trained without "
        "them. Testing used no flow."
    )
    metrics, report = compare(protocol, list(results.values()), results[main], "HAL", [note])
    if selected:
        metrics["selection"] = selected
        report.heading("Selection")
        add_selection(report, selected)
        save_selections(work, selections)
    shape = {"flows": len(plain), "width": options.width, "power_norm": options.power_norm, "seed": work.seed}
    run.finish({"rgb": rgb.to_json(features), "hal": shape, "models": files[main]}, metrics, report.html())
    return metrics


def fit_hal(
    work: Workspace,
    options: HalOptions,
    features: np.ndarray,
    positions: np.ndarray,
    flows: int,
    targets: Targets | None,
    label: str,
) -> tuple[Hal, Path]:
    """The model for the samples at `positions`, and its file. With no `targets`, or α = 0, it only classifies."""
    inputs, classes = torch.from_numpy(features[positions]), torch.from_numpy(work.protocol.targets[positions]).float()
    schedule, tensors = options.schedule(len(positions)), [inputs, classes]
    shape = (flows, classes.shape[1], options.width, options.power_norm, work.seed)

    def build() -> Hal:
        model = Hal(features.shape[1:], *shape)
        model.standardise.fit(inputs)
        return model

    def hallucination(model: Hal, rows: Tensor, _: Tensor, wanted: Tensor, supervised: Tensor) -> Tensor:
        return options.alpha * model.hallucination_loss(rows, wanted, supervised)

    def classification(model: Hal, rows: Tensor, wanted: Tensor, *_: Tensor) -> Tensor:
        return classification_loss(model(rows), wanted, work.protocol.multi_label)

    losses: list[Callable[..., Tensor]] = [classification]
    if targets and options.alpha:
        wanted = sketched_targets(torch.from_numpy(targets.features), options.width, options.power_norm, work.seed)
        tensors += [wanted, torch.from_numpy(targets.supervised).float()]
        losses.insert(0, hallucination)
    path = work.file("hal", shape, options.alpha, schedule, work.protocol.multi_label, [x.numpy() for x in tensors])
    return fit(work, path, label, build, losses, tensor_batches(tensors, schedule, work.seed), schedule), path


def _check_flow(work: Workspace, options: HalOptions, candidates: list[StackKey], needed: list[StackKey]) -> None:
    plain = first_strides(candidates)
    uncorrected = {key.method for key in candidates if key == key.uncorrected}
    if "best-stride" in options.variants and len(uncorrected) < len(plain):
        raise FlowprepError("the best-stride variant chooses among uncorrected flows; add 1 to the selector's --gamma")
    variants = set(options.variants)
    require_training_flow(work, needed + plain * ("stride-1" in variants) + candidates * bool(variants - {"stride-1"}))


def _targets(
    work: Workspace, network: NetworkOptions, variant: str, plain: list[StackKey], split: Split, selection: Selection
) -> Targets:
    """Train a network for each flow type on each training video's chosen flow, and take its features of that flow."""
    rows, supervised = [], np.zeros((len(split.train), len(plain)), bool)
    for column, first in enumerate(plain):
        choices: Sequence[StackKey | None] = [first] * len(split.train)
        if variant != "stride-1":
            choices = selection.best_of(first.method, corrected=variant != "best-stride")
        items = long_enough(work, [(n, key) for n, key in zip(split.train, choices) if key])
        supervised[:, column] = np.isin(split.train, [n for n, _ in items])
        found = _flow_features(work, network, split, items, f"Split {split.name}, {variant} targets, {first.method}")
        rows.append(np.zeros((len(split.train), found.shape[1]), np.float32))
        rows[-1][supervised[:, column]] = found
    if variant == "best-flow":
        supervised &= [[bool(best and best.method == key.method) for key in plain] for best in selection.best()]
    return Targets(np.stack(rows, axis=1), supervised)


def _flow_features(work: Workspace, network: NetworkOptions, split: Split, items: list[Item], label: str) -> np.ndarray:
    recipe = network.recipe(work.store, work.samples(split.train))
    weights = network_file(work, recipe, items)

    def compute() -> Arrays:
        trained = train_network(work, network, recipe, items, label)
        return {"features": extract_features(work, recipe, [trained], items, label)[0]}

    features = cached(work.file("targets", weights.name), compute)["features"]
    weights.unlink(missing_ok=True)
    return features
