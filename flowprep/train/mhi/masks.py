"""Which pixels move between two frames, from the frames' difference or from corrected flow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

import cv2
import numpy as np

from flowprep.store import StackKey

SOURCES = ("both", "frames", "flow", "steady")
_WORKING_SIDE_PX = 120
_DIFFERENCE_MARGIN = 5


class Mask(NamedTuple):
    """A way to find motion.

    source : "frames" thresholds their difference, and "both" adds the flow's directions to that. "flow" keeps
        vectors of at least `theta` px, and "steady" does so after subtracting the field's median vector.
    """

    source: str
    stack: StackKey | None = None
    theta: float | None = None

    @property
    def needs_frames(self) -> bool:
        return self.source in ("frames", "both")

    def __str__(self) -> str:
        parts = [self.source, self.stack and str(self.stack), self.theta and f"θ {self.theta:g} px"]
        return ", ".join(filter(None, parts))


class Motion(NamedTuple):
    moving: np.ndarray  # (H, W) bool
    flow: np.ndarray | None  # (2, H, W) float32


def motions(
    masks: Sequence[Mask], frames: Iterable[np.ndarray], flows: Mapping[StackKey, Iterable[np.ndarray]]
) -> Iterator[list[Motion]]:
    """For each step from one frame to the next, every mask's motion. RGB `frames` are read only if one needs them."""
    changes = changed_pixels(frames) if any(mask.needs_frames for mask in masks) else repeat(np.empty(0))
    for changed, *fields in zip(changes, *flows.values()):
        shrunk = {key: np.stack([_shrunk(plane) for plane in field]) for key, field in zip(flows, fields)}
        yield [_motion(mask, changed, shrunk[mask.stack] if mask.stack else None) for mask in masks]


def changed_pixels(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Where the difference of consecutive blurred frames exceeds its Gaussian-weighted surroundings."""
    greys = (_shrunk(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)) for frame in frames)
    for before, after in pairwise(_blurred(grey, 1.5) for grey in greys):
        difference = cv2.absdiff(before, after)
        yield difference > _blurred(difference, 5) + _DIFFERENCE_MARGIN


def _motion(mask: Mask, changed: np.ndarray, flow: np.ndarray | None) -> Motion:
    if flow is None or mask.theta is None:
        return Motion(changed, flow)
    if mask.source == "steady":
        sparse = np.sort(flow[:, ::4, ::4].reshape(2, -1))
        flow = flow - sparse[:, sparse.shape[1] // 2, None, None]
    return Motion(flow[0] ** 2 + flow[1] ** 2 >= mask.theta**2, flow)


def _shrunk(plane: np.ndarray) -> np.ndarray:
    """The blurs and the margin suit small frames, so large ones are shrunk by a whole factor."""
    factor = min(plane.shape) // _WORKING_SIDE_PX
    if factor < 2:
        return plane
    height, width = (side // factor for side in plane.shape)
    return cv2.resize(plane[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def _blurred(image: np.ndarray, sigma: float) -> np.ndarray:
    side = 2 * int(3 * sigma) + 1
    return cv2.GaussianBlur(image, (side, side), sigma, borderType=cv2.BORDER_REPLICATE)
