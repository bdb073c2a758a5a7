"""The two classic comparisons, on validation data: τ for each classifier, and the feature vectors."""

from typing import Any

from flowprep.train.mhi.choice import CLASSIC_FEATURES, WINDOW_TAU, Choice
from flowprep.train.mhi.classifiers import CLASSIFIERS
from flowprep.train.mhi.masks import Mask
from flowprep.train.mhi.moments import COLUMNS

TAUS = (5, 10, 15, 20, 30, 40, 60)


def experiment_choices(mask: Mask) -> list[Choice]:
    by_tau = [_choice(mask, tau=tau, classifier=name) for name in CLASSIFIERS for tau in TAUS]
    return list(dict.fromkeys(by_tau + [_choice(mask, features=features) for features in COLUMNS]))


def experiment_results(mask: Mask, accuracies: dict[Choice, float]) -> dict[str, Any]:
    """For metrics.json, from the accuracy of each of `experiment_choices`."""
    return {
        "tau": {
            name: {str(tau): accuracies[_choice(mask, tau=tau, classifier=name)] for tau in TAUS}
            for name in CLASSIFIERS
        },
        "features": {features: accuracies[_choice(mask, features=features)] for features in COLUMNS},
    }


def _choice(mask: Mask, tau: int = WINDOW_TAU, features: str = CLASSIC_FEATURES, classifier: str = "forest") -> Choice:
    return Choice(mask, False, tau, features, classifier)
