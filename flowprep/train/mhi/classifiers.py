"""scikit-learn's classifiers, kept as plain arrays: those hold no code, and outlive its versions."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from flowprep.slicing import slices

Arrays = dict[str, np.ndarray]
CLASSIFIERS = {"svm": "SVM", "forest": "random forest", "knn": "k-nearest neighbours"}
TREES = 200
_NEIGHBOURS, _PENALTY = 5, 10
_SHARPNESS = 3.0  # logits per unit of SVM margin
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Classifier:
    """Called with (N, features), it gives (N, classes) probabilities."""

    kind: str
    arrays: Arrays

    def __call__(self, features: np.ndarray) -> np.ndarray:
        arrays, seen = self.arrays, self.arrays["seen"]
        scaled = ((features - arrays["mean"]) / arrays["deviation"]).astype(np.float32)
        probabilities = np.zeros((len(features), len(seen)))
        for part in slices(len(features), _ROWS_AT_ONCE):
            probabilities[part, seen] = _APPLY[self.kind](arrays, scaled[part]) if seen.sum() > 1 else 1
        return probabilities


def fit_classifier(
    kind: str,
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    *,
    standardise: bool,
    seed: int,
    trees: int = TREES,
) -> Classifier:
    """From (N, features) float32 and (N,) labels below `classes`."""
    mean = features.mean(axis=0, dtype=np.float64)
    deviation = features.std(axis=0, dtype=np.float64) if standardise else np.ones_like(mean)
    deviation[deviation == 0] = 1
    arrays = {"mean": mean, "deviation": deviation, "seen": np.bincount(labels, minlength=classes) > 0}
    scaled, labels = ((features - mean) / deviation).astype(np.float32), np.unique(labels, return_inverse=True)[1]
    if labels.max() == 0:
        return Classifier(kind, arrays)
    if kind == "svm":
        return Classifier(kind, arrays | _fit_svm(scaled, labels))
    if kind == "forest":
        return Classifier(kind, arrays | _fit_forest(scaled, labels, trees, seed))
    return Classifier(kind, arrays | {"points": scaled, "labels": labels})


def svm_margins(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """(N, classes, classes): how far each class beats each other one; infinite against itself."""
    kernel, ends = _kernel(features, arrays["points"], arrays["gamma"]), arrays["ends"]
    count = len(ends)
    # libsvm gives a class's support vectors one row of weights for each other class.
    sums = [kernel[:, start:stop] @ arrays["weights"][:, start:stop].T for start, stop in zip([0, *ends], ends)]
    margins = np.full((len(features), count, count), np.inf)
    for (first, second), bias in zip(combinations(range(count), 2), arrays["biases"]):
        margins[:, first, second] = sums[first][:, second - 1] + sums[second][:, first] + bias
        margins[:, second, first] = -margins[:, first, second]
    return margins


def _kernel(first: np.ndarray, second: np.ndarray, gamma: np.ndarray) -> np.ndarray:
    kernel = first @ second.T
    kernel *= 2
    kernel -= np.einsum("ij,ij->i", first, first)[:, None]
    kernel -= np.einsum("ij,ij->i", second, second)
    kernel *= gamma
    return np.exp(np.minimum(kernel, 0, out=kernel), out=kernel)


def _fit_svm(features: np.ndarray, labels: np.ndarray) -> Arrays:
    from sklearn.svm import SVC

    gamma = np.array(1 / (features.var(axis=0).sum() or 1), np.float32)
    # A matrix product computes the RBF kernel many times faster than libsvm does.
    svm = SVC(C=_PENALTY, kernel="precomputed").fit(_kernel(features, features, gamma), labels)
    sign = -1 if len(svm.classes_) == 2 else 1  # scikit-learn negates the two-class case
    return {
        "gamma": gamma,
        "points": features[svm.support_],
        "ends": np.cumsum(svm.n_support_),
        "weights": sign * svm.dual_coef_,
        "biases": sign * svm.intercept_,
    }


def _apply_svm(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    """The softmax of each class's worst margin."""
    worst = svm_margins(arrays, features).min(axis=2)
    odds = np.exp(_SHARPNESS * (worst - worst.max(axis=1, keepdims=True)))
    return odds / odds.sum(axis=1, keepdims=True)


def _fit_forest(features: np.ndarray, labels: np.ndarray, count: int, seed: int) -> Arrays:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(count, random_state=seed).fit(features, labels)
    trees: list[Any] = [each.tree_ for each in forest.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    children = [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
    return {
        "roots": roots,
        "children": np.concatenate([np.where(each < 0, -1, each + root) for each, root in zip(children, roots)]),
        "feature": np.concatenate([np.maximum(tree.feature, 0) for tree in trees]),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "shares": np.concatenate([tree.value[:, 0] for tree in trees], dtype=np.float32),
    }


def _apply_forest(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    rows, nodes = np.arange(len(features))[:, None], np.tile(arrays["roots"], (len(features), 1))
    while True:
        goes_right = features[rows, arrays["feature"][nodes]] > arrays["threshold"][nodes]
        below = np.maximum(nodes, arrays["children"][nodes, goes_right.astype(np.intp)])  # children come after parents
        if np.array_equal(below, nodes):
            return arrays["shares"][nodes].mean(axis=1)
        nodes = below


def _apply_neighbours(arrays: Arrays, features: np.ndarray) -> np.ndarray:
    from sklearn.neighbors import KNeighborsClassifier

    neighbours = KNeighborsClassifier(min(_NEIGHBOURS, len(arrays["labels"])), algorithm="brute")
    return neighbours.fit(arrays["points"], arrays["labels"]).predict_proba(features)


_APPLY: dict[str, Callable[[Arrays, np.ndarray], np.ndarray]] = {
    "svm": _apply_svm,
    "forest": _apply_forest,
    "knn": _apply_neighbours,
}
