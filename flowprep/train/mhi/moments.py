"""Image moments, and the classic feature vectors that are made of them."""

import numpy as np

# The powers of x and of y, in the order 20, 11, 02, 30, 21, 12, 03, 22.
_P, _Q = np.array([2, 1, 0, 3, 2, 1, 0, 2]), np.array([0, 1, 2, 0, 1, 2, 3, 2])
_POWERS = np.arange(4)[:, None]
_PER_IMAGE = 23

IMAGES = {"mhi": [0], "mei": [_PER_IMAGE], "both": [0, _PER_IMAGE]}
KINDS = {"mu": range(8), "eta": range(8, 16), "mu+eta": range(16), "hu": range(16, _PER_IMAGE)}
COLUMNS = {
    f"{image}:{kind}": np.add.outer(starts, columns).ravel()
    for image, starts in IMAGES.items()
    for kind, columns in KINDS.items()
}
"""Where each feature vector, such as "mhi:mu+eta", lies in the result of `template_moments`."""

MIRROR_SIGNS = np.tile(np.concatenate([(-1) ** _P, (-1) ** _P, [1, 1, 1, 1, 1, 1, -1]]), 2).astype(np.float32)


def template_moments(history_image: np.ndarray) -> np.ndarray:
    """μ, η and Hu's seven of a motion history image, and then of its motion energy image."""
    parts = []
    for image in (history_image, history_image > 0):
        central, invariant = moments(image)
        parts += [central, invariant, hu_moments(invariant)]
    return np.concatenate(parts)


def moments(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eight central moments μ and the eight scale-invariant moments η. An empty image gives zeros."""
    image = np.asarray(image, np.float64)
    rows, columns = image.sum(axis=1), image.sum(axis=0)
    mass = rows.sum()
    if not mass:
        return np.zeros(8), np.zeros(8)
    x, y = np.arange(len(columns)), np.arange(len(rows))
    central = ((y - y @ rows / mass) ** _POWERS @ image @ ((x - x @ columns / mass) ** _POWERS).T)[_Q, _P]
    return central, central / mass ** (1 + (_P + _Q) / 2)


def hu_moments(invariant: np.ndarray) -> np.ndarray:
    """Hu's seven rotation invariants, from η."""
    n20, n11, n02, n30, n21, n12, n03, _ = invariant.tolist()
    a, b, c, d, e = n30 + n12, n21 + n03, n30 - 3 * n12, 3 * n21 - n03, n20 - n02
    along, across = a * (a * a - 3 * b * b), b * (3 * a * a - b * b)
    return np.array(
        [
            n20 + n02,
            e * e + 4 * n11 * n11,
            c * c + d * d,
            a * a + b * b,
            c * along + d * across,
            e * (a * a - b * b) + 4 * n11 * a * b,
            d * along - c * across,
        ]
    )
