"""Which pixels move between two frames, from the frames' difference or from corrected flow."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

import cv2
import numpy as np

from flowprep.store import StackKey

SOURCES = {"frames": "frame differences", "flow": "flow", "steady": "steadied flow", "both": "frames and flow"}
_WORKING_SIDE_PX = 120
_DIFFERENCE_MARGIN = 5
_CAMERA_GRID_PX, _CAMERA_ROUNDS = 6, 3


class Mask(NamedTuple):
    """A way to find motion.

    source : "frames" thresholds their difference, and "both" adds the flow's directions to that. "flow" keeps
        vectors of at least `theta` px, and "steady" does so after subtracting the camera's motion.
    """

    source: str
    stack: StackKey | None = None
    theta: float | None = None

    @property
    def needs_frames(self) -> bool:
        return self.source in ("frames", "both")

    def __str__(self) -> str:
        flow = f" ({str(self.stack).replace(' stride 1', '')})" if self.stack else ""
        return SOURCES[self.source] + flow + (f", θ {self.theta:g} px" if self.theta else "")


class Motion(NamedTuple):
    moving: np.ndarray  # (H, W) bool
    flow: np.ndarray | None  # (2, H, W) float32


def motions(
    masks: Sequence[Mask], frames: Iterable[np.ndarray], flows: Mapping[StackKey, Iterable[np.ndarray]]
) -> Iterator[list[Motion]]:
    """For each step from one frame to the next, every mask's motion. RGB `frames` are read only if one needs them."""
    changes = changed_pixels(frames) if any(mask.needs_frames for mask in masks) else repeat(np.empty(0))
    to_steady = {mask.stack for mask in masks if mask.stack and mask.source == "steady"}
    for changed, *fields in zip(changes, *flows.values()):
        shrunk = {key: np.stack([_shrunk(plane) for plane in field]) for key, field in zip(flows, fields)}
        steadied = {key: without_camera(shrunk[key]) for key in to_steady}
        yield [_motion(mask, changed, steadied if mask.source == "steady" else shrunk) for mask in masks]


def changed_pixels(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Where the difference of consecutive blurred frames exceeds its Gaussian-weighted surroundings."""
    greys = (_shrunk(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)) for frame in frames)
    for before, after in pairwise(_blurred(grey, 1.5) for grey in greys):
        difference = cv2.absdiff(before, after)
        yield difference > _blurred(difference, 5) + _DIFFERENCE_MARGIN


def _motion(mask: Mask, changed: np.ndarray, flows: Mapping[StackKey, np.ndarray]) -> Motion:
    flow = flows[mask.stack] if mask.stack else None
    if flow is None or mask.theta is None:
        return Motion(changed, flow)
    return Motion(flow[0] ** 2 + flow[1] ** 2 >= mask.theta**2, flow)


def without_camera(flow: np.ndarray) -> np.ndarray:
    """(2, H, W) `flow` less the pan, zoom and roll that most of it agrees on."""
    height, width = flow.shape[1:]
    x, y = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in (width, height))
    grid = slice(_CAMERA_GRID_PX // 2, None, _CAMERA_GRID_PX)
    # As complex numbers, such motion is pan + turn × place.
    places, vectors = (x[grid] + 1j * y[grid, None]).ravel(), (flow[0, grid, grid] + 1j * flow[1, grid, grid]).ravel()
    middle = len(places) // 2
    pan, turn = complex(*(np.partition(part, middle)[middle] for part in (vectors.real, vectors.imag))), 0j
    for _ in range(_CAMERA_ROUNDS):
        closest = np.argpartition(np.abs(vectors - pan - turn * places), middle)[: middle + 1]
        at, moves = places[closest], vectors[closest]
        centre = at.sum() / len(at)
        turn = complex(np.vdot(at - centre, moves) / np.vdot(at - centre, at - centre))
        pan = complex(moves.sum() / len(at) - turn * centre)
    u = flow[0] - (pan.real + turn.real * x) + turn.imag * y[:, None]
    return np.stack([u, flow[1] - (pan.imag + turn.imag * x) - turn.real * y[:, None]])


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
