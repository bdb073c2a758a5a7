"""The baseline's report."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flowprep.plots.mhi import accuracy_by_features, accuracy_by_tau
from flowprep.train.mhi.choice import HEADER, WINDOW_TAU, Choice
from flowprep.train.mhi.classifiers import CLASSIFIERS
from flowprep.train.mhi.history import History
from flowprep.train.mhi.masks import Mask
from flowprep.train.mhi.selection import TRIAL_TREES, TRIAL_WINDOWS_PER_SAMPLE, Learner, Trial
from flowprep.train.mhi.windows import stored_motions
from flowprep.train.report import Report
from flowprep.train.splits import Split
from flowprep.train.workspace import Workspace

_MOST_STEPS_SEARCHED = 100


def mhi_report(
    workspace: Workspace,
    learner: Learner,
    metrics: dict[str, Any],
    chosen: Sequence[Choice],
    kept: Split,
    choice: Choice,
    trials: Sequence[Trial],
    experiment_mask: Mask,
) -> str:
    """`chosen` has each split's choice. The saved model was trained on `kept`, with the `choice` that `trials` gave."""
    protocol, report = workspace.protocol, Report("Motion history baseline")
    report.text(
        f"The {metrics['recipe']} recipe on {workspace.store.path.name}: "
        f"{len(protocol.used):,} samples of {len(protocol.classes)} classes."
    )
    report.summary(metrics)
    if still := sum(not len(rows) for rows in learner.windows[choice.template].values()):
        report.text(f"Nothing moves in {still:,} of the samples. They get the class that such training samples have.")

    report.heading("Example motion history images")
    report.text(f"Brighter is more recent; τ = {choice.tau}. Motion from: {choice.mask}.")
    report.gallery(_examples(workspace, choice, kept.train))

    if metrics["experiments"]:
        _experiments(report, metrics["experiments"], protocol.splits[0].name, experiment_mask)
    report.details(metrics)

    report.heading("Settings")
    report.text("Each split's settings were given, or chosen without its test samples.")
    rows = [[split.name, *each.cells()] for split, each in zip(protocol.splits, chosen)]
    learnt = "all samples" if not len(kept.test) else f"split {kept.name}, without its test samples"
    report.table(["Split", *HEADER], [*rows, ["Saved model", *choice.cells()]])
    report.text(f"The saved model learnt from {learnt}." + " These were its validation trials:" * bool(trials))
    if trials:
        rows = [[*each.choice.cells(), f"{each.accuracy:.1%}", f"{each.window_accuracy:.1%}"] for each in trials]
        report.table([*HEADER, "Samples right", "Windows right"], rows)
    return report.html()


def _experiments(report: Report, results: dict[str, Any], split: str, mask: Mask) -> None:
    report.heading("Accuracy against τ")
    report.text(
        f"The classic features, μ and η of the history image, on the validation data of split {split}. Motion from: "
        f"{mask}. Like all trials, these fit up to {TRIAL_WINDOWS_PER_SAMPLE} windows a sample and {TRIAL_TREES} trees."
    )
    curves = {
        CLASSIFIERS[name]: {int(t): value for t, value in curve.items()} for name, curve in results["tau"].items()
    }
    report.figure(accuracy_by_tau(curves), "Validation accuracy against τ for each classifier")
    report.heading("Feature vectors")
    report.text(f"A random forest at τ = {WINDOW_TAU}, on the same data. μ are central and η scale-invariant moments.")
    report.figure(accuracy_by_features(results["features"]), "Validation accuracy of each feature vector")


def _examples(workspace: Workspace, choice: Choice, positions: np.ndarray) -> Iterator[tuple[np.ndarray, str]]:
    """For each class, the busiest early window of its first sample."""
    protocol = workspace.protocol
    for label, first in zip(*np.unique(protocol.labels[positions], return_index=True)):
        sample, history, busiest = protocol.samples[positions[first]], History(), np.zeros((1, 1))
        steps = stored_motions(workspace.store[sample.video], sample.span, [choice.mask])
        for _, (motion,) in zip(range(_MOST_STEPS_SEARCHED), steps):
            history.push(motion)
            busiest = max(history.image(choice.tau), busiest, key=np.sum)
        yield (255 * busiest).astype(np.uint8), f"{protocol.classes[label]}: {sample.video}"
