"""`flowprep train two-stream` and `i3d`."""

from dataclasses import asdict
from typing import Any

import numpy as np

from flowprep.store import StackKey
from flowprep.train.cache import Arrays, cached
from flowprep.train.comparison import FlowOptions, Result, compare, flow_result, missing_original
from flowprep.train.needs import require_stacks
from flowprep.train.networks.head import classify_features, train_head
from flowprep.train.networks.loop import describe_device
from flowprep.train.networks.recipe import NetworkOptions, Recipe
from flowprep.train.networks.stored import apply_to_items, long_enough, network_file, train_network
from flowprep.train.networks.views import classify
from flowprep.train.rgb import RgbSource
from flowprep.train.splits import Split
from flowprep.train.workspace import Workspace


def train_flow_network(
    work: Workspace, options: NetworkOptions, flow: FlowOptions, rgb: RgbSource | None = None
) -> dict[str, Any]:
    """Train and test a network for each γ and split. With `rgb`, also an RGB stream, and fuse the two."""
    protocol, stacks, device = work.protocol, flow.stacks(work.store), describe_device(work.device)
    require_stacks(work.store, protocol, stacks)
    if rgb:
        rgb.check(work)
    recipes = [options.recipe(work.store, work.samples(split.train)) for split in protocol.splits]
    options.check(work)
    run = work.start_run(options.network, asdict(options) | asdict(flow) | {"rgb": rgb and asdict(rgb)})
    work.say(device)

    models: list[dict[str, Any]] = [
        {"recipe": asdict(recipe), "network": network_file(work, recipe, [(n, stacks[0]) for n in split.train]).name}
        for split, recipe in zip(protocol.splits, recipes)
    ]
    settings: dict[str, Any] = {"stack": stacks[0]._asdict(), "models": models}
    results, notes = [], [_describe(recipes[0], stacks[0]), *missing_original(work, stacks)]
    if rgb:
        features, rgb_scores = rgb.load(work), []
        for split, model in zip(protocol.splits, models):
            head, path = train_head(work, features, split.train, f"RGB stream, split {split.name}")
            model["head"] = path.name
            rgb_scores.append(classify_features(head, features[split.test], protocol.multi_label))
        settings["rgb"] = rgb.to_json(features)
        results.append(Result("RGB stream", {"stream": "rgb"}, rgb_scores))
        notes.append(f"The RGB stream is a linear layer on features from {rgb}. Fusion averages the probabilities.")
    for key in stacks:
        scores = [_test_scores(work, options, recipe, key, split) for split, recipe in zip(protocol.splits, recipes)]
        results.append(flow_result(key, scores, "temporal" if options.network == "two-stream" else None))
        if rgb:
            results.append(flow_result(key, [(a + b) / 2 for a, b in zip(scores, rgb_scores)], "fused"))
    if short := len(protocol.used) - len(long_enough(work, [(n, stacks[0]) for n in protocol.used])):
        notes.append(f"{short:,} samples are too short for the stride: they do not train, and test on zero flow.")
        work.say(notes[-1])
    title = "Two-stream network" if options.network == "two-stream" else "I3D flow network"
    metrics, report = compare(protocol, results, results[2 if rgb else 0], title, notes)
    run.finish(settings, metrics, report.html())
    return metrics


def _test_scores(work: Workspace, options: NetworkOptions, recipe: Recipe, key: StackKey, split: Split) -> np.ndarray:
    label = f"{options.network}, gamma {key.gamma:g}, split {split.name}"
    training, testing = ([(n, key) for n in positions] for positions in (split.train, split.test))

    def compute() -> Arrays:
        network, multi_label = train_network(work, options, recipe, training, label), work.protocol.multi_label
        scores = apply_to_items(
            work, recipe, testing, lambda clips: classify(network, recipe, clips, multi_label), label, thorough=True
        )
        return {"scores": scores}

    weights = network_file(work, recipe, training)
    path = work.file("scores", weights.name, work.facts(split.test, labels=False), work.flow_facts(testing))
    if not weights.exists():  # predict needs them, so scores alone will not do
        path.unlink(missing_ok=True)
    return cached(path, compute)["scores"]


def _describe(recipe: Recipe, key: StackKey) -> str:
    start = "pretrained weights" if recipe.pretrained else "random weights"
    return (
        f"{key.method} flow at stride {key.stride}, in clips of {recipe.fields} fields cropped to {recipe.crop} px. "
        f"Trained from {start} for {recipe.schedule.steps:,} steps of {recipe.schedule.batch} clips."
    )
