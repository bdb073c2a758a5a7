"""Reporting on several models on the same splits, such as one for each γ."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowprep.limits import checked_stride
from flowprep.store import StackKey, Store
from flowprep.train.metrics import evaluate, summarise
from flowprep.train.report import Report
from flowprep.train.splits import Protocol
from flowprep.train.workspace import Workspace


@dataclass(frozen=True)
class FlowOptions:
    """The flow that a baseline trains on. Each γ gets models of its own."""

    method: str | None = None
    stride: int = 1
    gammas: Sequence[float] = (1.0,)
    scale: float | None = None
    remove_dominant: bool = False

    def stacks(self, store: Store) -> list[StackKey]:
        """Several corrections are compared with the original flow, which comes last if it was not asked for."""
        options: dict[str, Any] = {"method": self.method, "scale": self.scale, "remove_dominant": self.remove_dominant}
        keys = [store.resolve(checked_stride(self.stride), gamma, **options) for gamma in self.gammas]
        if len(set(keys)) > 1 and (original := keys[0].uncorrected) in store.settings.requested:
            keys.append(original)
        return list(dict.fromkeys(keys))


def missing_original(work: Workspace, stacks: Sequence[StackKey]) -> list[str]:
    """Say so, and return the note, if several `stacks` cannot be compared with the original flow."""
    original = stacks[0].uncorrected
    if len(stacks) == 1 or original in stacks:
        return []
    note = f"The store has no original flow to compare with; extract adds it with: {original.options()}"
    work.say(note)
    return [note]


class Result(NamedTuple):
    name: str
    facts: dict[str, Any]  # what tells it from the others, in metrics.json
    scores: list[np.ndarray]  # each split's (test samples, classes)
    baseline: str | None = None  # the name of the result that it is compared with


def flow_result(key: StackKey, scores: list[np.ndarray], stream: str | None = None) -> Result:
    """A result that is compared with the same stream on original flow."""
    prefix, is_original = f"{stream}, " if stream else "", key == key.uncorrected
    original, corrected = f"{prefix}original flow (γ = 1)", f"{prefix}corrected flow (γ = {key.gamma:g})"
    facts = {"gamma": key.gamma, "remove_dominant": key.remove_dominant} | ({"stream": stream} if stream else {})
    return Result(original, facts, scores) if is_original else Result(corrected, facts, scores, original)


def compare(
    protocol: Protocol, results: Sequence[Result], main: Result, title: str, notes: Sequence[str]
) -> tuple[dict[str, Any], Report]:
    """The metrics and report. `main` is the model that predicts; test results never choose it."""
    summaries = {each.name: summarise(protocol, each.scores) for each in results}
    metrics: dict[str, Any] = evaluate(protocol, main.scores) | {"main": main.name, "results": []}
    metric = metrics["metric"]
    for each in results:
        own, other = summaries[each.name], summaries.get(each.baseline or "")
        change = {"baseline": each.baseline, "change": own[metric] - other[metric]} if other else {}
        metrics["results"].append({"name": each.name, **each.facts, **own, **change})
    report = Report(title)
    report.summary(metrics)
    for note in notes:
        report.text(note)
    if len(results) > 1:
        report.heading("Comparison")
        report.text(f"The rest of this report, and predict, use: {main.name}. All models had the same seeds.")
        header = ["Model", "mAP" if metric == "map" else "Accuracy", "Change", "Compared with"]
        report.table([*header, *(f"Split {split.name}" for split in protocol.splits)], map(_row, metrics["results"]))
    report.details(metrics)
    return metrics, report


def _row(result: dict[str, Any]) -> list[str]:
    metric = result["metric"]
    change = [f"{100 * result['change']:+.1f} points", result["baseline"]] if "change" in result else ["", ""]
    return [result["name"], f"{result[metric]:.1%}", *change, *(f"{split[metric]:.1%}" for split in result["splits"])]
