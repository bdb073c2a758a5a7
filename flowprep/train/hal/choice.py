"""The selector's arithmetic: scoring each candidate flow for each video, and choosing among them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flowprep.store import StackKey
from flowprep.store.keys import shortest_first
from flowprep.train.svm import fit_svms

_SVM_C = 1.0


def in_tie_order(candidates: Iterable[StackKey]) -> list[StackKey]:
    return sorted(
        set(candidates), key=lambda key: (shortest_first(key.stride), abs(key.gamma - 1), key.remove_dominant, key)
    )


def held_out_outputs(features: np.ndarray, half_of: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """(N, classes) SVM outputs, each from the SVMs of the half that the video is not in.

    `features` is (2, N, n): every video's, from the network of half 0 and from that of half 1.
    """
    outputs = np.full(targets.shape, np.nan, np.float32)
    for half, rows in enumerate(features):
        fitting = half_of == half
        if fitting.any() and not fitting.all():
            # Longer strides and larger γ give larger features, which must not buy a candidate larger margins.
            centred = rows - rows[fitting].mean(axis=0)
            scaled = centred / (centred[fitting].std() or 1)
            outputs[~fitting] = fit_svms(scaled[fitting], targets[fitting], _SVM_C)(scaled[~fitting])
    return outputs


def margins(outputs: np.ndarray, targets: np.ndarray, multi_label: bool) -> np.ndarray:
    """(N,): the true class's output less the best other's, or for multi-label data, the mean of each kind."""

    def mean_of(classes: np.ndarray) -> np.ndarray:
        return (outputs * classes).sum(axis=1) / np.maximum(classes.sum(axis=1), 1)

    return mean_of(targets) - (mean_of(~targets) if multi_label else np.where(targets, -np.inf, outputs).max(axis=1))


class Selection(NamedTuple):
    """The scores of one split's training videos."""

    candidates: list[StackKey]  # in tie order
    margins: np.ndarray  # (videos, candidates); NaN where a video is too short for the stride

    @property
    def methods(self) -> list[str]:
        return sorted({key.method for key in self.candidates})

    def best(self, among: Sequence[StackKey] | None = None) -> list[StackKey | None]:
        """Each video's best candidate, or None if it has none."""
        allowed = [among is None or key in among for key in self.candidates]
        scores = np.where(np.isnan(self.margins) | ~np.array(allowed), -np.inf, self.margins)
        return [self.candidates[row.argmax()] if np.isfinite(row.max()) else None for row in scores]

    def best_of(self, method: str, *, corrected: bool = True) -> list[StackKey | None]:
        own = [key for key in self.candidates if key.method == method]
        return self.best(own if corrected else [key for key in own if key == key.uncorrected])
