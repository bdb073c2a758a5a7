"""One-against-rest linear SVMs."""

from typing import NamedTuple

import numpy as np
from sklearn.svm import SVC, LinearSVC


class Linear(NamedTuple):
    weights: np.ndarray  # (classes, features)
    biases: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weights.T + self.biases


def fit_svms(features: np.ndarray, targets: np.ndarray, c: float) -> Linear:
    """From (N, features) and (N, classes) bool. A class that no sample has scores -1, and one that all have, 1."""
    weights = np.zeros((targets.shape[1], features.shape[1]), np.float32)
    biases = np.where(targets.all(axis=0), 1, -1).astype(np.float32)
    # Fisher vectors are far longer than they are many: liblinear would copy them at 16 bytes a value.
    gram = (features @ features.T).astype(np.float64) if len(features) <= features.shape[1] else None
    for column in np.flatnonzero(targets.any(axis=0) & ~targets.all(axis=0)):
        if gram is None:
            svm = LinearSVC(C=c, random_state=0).fit(features, targets[:, column])
            weights[column] = svm.coef_[0]
        else:
            svm = SVC(C=c, kernel="precomputed").fit(gram, targets[:, column])
            weights[column] = svm.dual_coef_[0].astype(features.dtype) @ features[svm.support_]
        biases[column] = svm.intercept_[0]
    return Linear(weights, biases)
