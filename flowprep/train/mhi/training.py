"""`flowprep train mhi`: choose, test, and write the run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import sklearn.ensemble  # here, since threads that import these at once can deadlock
import sklearn.neighbors
import sklearn.svm  # noqa: F401
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits

from flowprep.devices.hardware import count_cores
from flowprep.errors import FlowprepError
from flowprep.paths import refuse_urls
from flowprep.store import open_store
from flowprep.train.cache import content_of
from flowprep.train.metrics import evaluate
from flowprep.train.mhi.choice import WINDOW_TAU, Choice
from flowprep.train.mhi.experiments import experiment_choices, experiment_results
from flowprep.train.mhi.masks import Mask
from flowprep.train.mhi.recipes import Candidates, Recipe
from flowprep.train.mhi.report import mhi_report
from flowprep.train.mhi.selection import Learner, Trial
from flowprep.train.mhi.windows import describe_samples
from flowprep.train.needs import require_labels, require_stacks
from flowprep.train.runs import Run, start_run
from flowprep.train.splits import Split, make_protocol
from flowprep.train.workspace import Say, Workspace, quiet

MAX_SAMPLES = 50_000
_MOST_GROUPS_LEFT_OUT = 25
_MOST_THREADS = 4  # each may hold a kernel matrix of up to 1.2 GB


class Outcome(NamedTuple):
    choice: Choice
    trials: list[Trial]
    scores: np.ndarray


def train_mhi(
    store: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    group_by: str | None = None,
    folds: int | None = None,
    split: str | None = None,
    seed: int = 0,
    overwrite: bool = False,
    say: Say = quiet,
    **options: Any,
) -> dict[str, Any]:
    """Train and evaluate on `store`, write the run to `output`, and return its metrics. `options` are Recipe's."""
    refuse_urls(output)
    opened, recipe = open_store(store), Recipe(**options)
    require_labels(opened)
    if opened.annotations.multi_label:
        raise FlowprepError("this store's samples have several labels, and mhi learns one; use: flowprep train i3d")
    division: dict[str, Any] = {"group_by": group_by, "folds": folds, "split": split, "seed": seed}
    protocol = make_protocol(
        opened.annotations, **division, most_groups=_MOST_GROUPS_LEFT_OUT, content=partial(content_of, opened)
    )
    if len(protocol.used) > MAX_SAMPLES:
        raise FlowprepError(f"{len(protocol.used):,} samples are past mhi's limit of {MAX_SAMPLES:,}")
    candidates = recipe.candidates(opened)
    require_stacks(opened, protocol, candidates.stacks)
    run = start_run(output, "mhi", opened, division | asdict(recipe), overwrite=overwrite)
    workspace = Workspace(opened, protocol, run.path, say=say)
    say(f"{len(protocol.used):,} samples of {len(protocol.classes)} classes; {protocol.description}")

    plain_mask = Mask("frames") if candidates.first.mask.needs_frames else candidates.first.mask
    experiments, choices = experiment_choices(plain_mask), candidates.every()
    wanted = [*choices, *(choice._replace(tau=WINDOW_TAU) for choice in choices), *experiments]
    windows = describe_samples(workspace, list(dict.fromkeys(choice.template for choice in wanted)))
    learner = Learner(protocol, windows, span_ends=recipe.is_classic)

    # Cross-validation estimates how the whole procedure does; the model to keep then learns from every sample.
    kept, splits = protocol.splits[0], list(protocol.splits)
    if protocol.kind != "official" and len(splits) > 1:
        kept = Split("all", protocol.used, *[np.empty(0, int)] * 2)
        splits.append(kept)
    say("Choosing settings on validation data, and testing")
    outcomes = _each(workspace, "splits", lambda each: _run_split(learner, candidates, each), splits)
    final = outcomes[-1 if kept is splits[-1] else 0]
    metrics = evaluate(protocol, [outcome.scores for outcome in outcomes[: len(protocol.splits)]])
    for figures, outcome in zip(metrics["splits"], outcomes):
        figures["settings"] = outcome.choice.to_json()
    metrics |= {"recipe": recipe.recipe, "experiments": None}
    if validation := protocol.validation_folds(protocol.splits[0]):
        say("Comparing τ and feature vectors")
        trials = _each(workspace, "trials", lambda choice: learner.validate(choice, validation), experiments)
        metrics["experiments"] = experiment_results(plain_mask, {t.choice: t.accuracy for t in trials})

    chosen = [outcome.choice for outcome in outcomes]
    report = mhi_report(workspace, learner, metrics, chosen, kept, final.choice, final.trials, plain_mask)
    _save_models(run, replace(learner, span_ends=False), final.choice, _learnt(kept))
    run.finish(final.choice.to_json(), metrics, report)
    return metrics


def _run_split(learner: Learner, candidates: Candidates, split: Split) -> Outcome:
    choice, trials = learner.choose(candidates, learner.protocol.validation_folds(split))
    if not len(split.test):
        return Outcome(choice, trials, np.empty(0))
    return Outcome(choice, trials, learner.scores(choice, learner.fit(choice, _learnt(split)), split.test))


def _learnt(split: Split) -> np.ndarray:
    return np.concatenate([split.train, split.val])


def _each(workspace: Workspace, unit: str, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    progress, results = workspace.progress("Fitting", len(items), unit), []
    threads = min(_MOST_THREADS, count_cores(), len(items))
    with threadpool_limits(1 if threads > 1 else None):
        for result in Parallel(threads, prefer="threads", return_as="generator")(map(delayed(work), items)):
            results.append(result)
            if progress.is_due():
                progress.show(len(results))
    return results


def _save_models(run: Run, learner: Learner, choice: Choice, positions: np.ndarray) -> None:
    """One classifier labels a video, and one a 20-frame window; at τ = 20 they are the same."""
    arrays: dict[str, np.ndarray] = {}
    for tau in {choice.tau, WINDOW_TAU}:
        classifier, still = learner.fit(choice._replace(tau=tau), positions)
        if classifier is None:
            raise FlowprepError(
                f"nothing moves in the training videos ({choice.mask}); try another --source or --theta"
            )
        arrays |= {f"{tau}/{name}": array for name, array in (classifier.arrays | {"still": still}).items()}
    run.save_arrays("model", arrays)
