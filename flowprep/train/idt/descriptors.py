"""Describing tracks by their shape, and by histograms of gradients (HOG), flow (HOF) and motion boundaries (MBH)."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

from flowprep.correction import Correction, correct
from flowprep.devices.cpu.jit import jit
from flowprep.train.idt.tracks import STEPS, WINDOW_PX, Cohort, Tracks, at_points, camera_motion, shrink, shrink_field

# The columns of a track's descriptor.
PARTS = {
    "shape": slice(0, 30),
    "hog": slice(30, 126),
    "hof": slice(126, 234),
    "mbhx": slice(234, 330),
    "mbhy": slice(330, 426),
}
WIDTH = 426
_HISTOGRAMS = ("hog", "hof", "mbhx", "mbhy")
_STEPS_PER_CELL = 5
_DIRECTIONS = 8
_STILL_PX = 0.4


def describe(
    tracks: Tracks, greys: Iterable[np.ndarray], fields: Iterable[np.ndarray], correction: Correction
) -> Iterator[np.ndarray]:
    """Yield (N, 426) float32 descriptors as tracks end, from flow less the camera's motion, then corrected."""
    waiting = defaultdict(list)
    for cohort in tracks.cohorts:
        waiting[cohort.start].append(cohort)
    live: list[tuple[Cohort, np.ndarray]] = []
    pixels = np.ascontiguousarray(np.indices(tracks.sizes[0][::-1], np.float32)[::-1].transpose(1, 2, 0))
    for t, (grey, field, camera) in enumerate(zip(greys, fields, tracks.cameras)):
        live += [(cohort, np.zeros((len(cohort.points), WIDTH), np.float32)) for cohort in waiting.pop(t, [])]
        if not live:
            continue
        own = field - camera_motion(camera, pixels).transpose(2, 0, 1)
        own = correct(own, correction.gamma, scale=correction.scale, remove_dominant=correction.remove_dominant)
        for scale in {cohort.scale for cohort, _ in live}:
            size = tracks.sizes[scale]
            _add_frame([each for each in live if each[0].scale == scale], t, shrink(grey, size), own)
        yield from (_finished(rows) for cohort, rows in live if t - cohort.start == STEPS - 1)
        live = [each for each in live if t - each[0].start < STEPS - 1]


def _add_frame(live: list[tuple[Cohort, np.ndarray]], t: int, grey: np.ndarray, field: np.ndarray) -> None:
    """Add frame `t` to the descriptors of one scale's cohorts."""
    height, width = grey.shape
    u, v = shrink_field(field, (width, height))
    points = np.concatenate([cohort.points[:, t - cohort.start] for cohort, _ in live])
    side = min(WINDOW_PX, height, width) // 2 * 2
    corners = np.clip(np.rint(points).astype(np.intp) - side // 2, 0, (width - side, height - side))
    low, high = corners.min(axis=0), corners.max(axis=0) + side
    box = np.s_[low[1] : high[1], low[0] : high[0]]  # the part of the frame that some window covers
    vectors = {"hog": _gradient(grey), "hof": (u, v), "mbhx": _gradient(u), "mbhy": _gradient(v)}
    frame = [
        _cell_histograms(*cv2.cartToPolar(x[box], y[box]), corners - low, side // 2, name == "hof")
        for name, (x, y) in vectors.items()
    ]
    steps, first = at_points((u, v), points), 0
    for cohort, rows in live:
        age, own = t - cohort.start, slice(first, first + len(rows))
        rows[:, 2 * age : 2 * age + 2] = steps[own]
        for name, histograms in zip(_HISTOGRAMS, frame):
            column = PARTS[name].start + age // _STEPS_PER_CELL * histograms.shape[1]
            rows[:, column : column + histograms.shape[1]] += histograms[own]
        first = own.stop


def _finished(rows: np.ndarray) -> np.ndarray:
    shape = rows[:, PARTS["shape"]]
    shape /= np.maximum(np.hypot(shape[:, ::2], shape[:, 1::2]).sum(axis=1, keepdims=True), 1e-12)
    rows[:, PARTS["shape"].stop :] /= _STEPS_PER_CELL
    return rows


def _gradient(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return cv2.Sobel(image, cv2.CV_32F, 1, 0, ksize=1), cv2.Sobel(image, cv2.CV_32F, 0, 1, ksize=1)


@jit
def _cell_histograms(
    lengths: np.ndarray, angles: np.ndarray, corners: np.ndarray, cell_px: int, count_still: bool
) -> np.ndarray:
    """(N, 4 × bins): for the window at each (x, y) of `corners`, the root of its 2×2 cells' normalised histograms."""
    height, width = lengths.shape
    bins = _DIRECTIONS + int(count_still)
    sums = np.empty((height + 1, width + 1, bins))  # an integral image; float32 would drown the 0.05 below
    sums[0], sums[:, 0] = 0, 0
    row = np.empty(bins)
    for y in range(height):
        row[:] = 0
        for x in range(width):
            if count_still and lengths[y, x] <= _STILL_PX:
                row[_DIRECTIONS] += 1
            else:
                position = angles[y, x] * (_DIRECTIONS / (2 * np.pi))
                lower = int(position)
                share = (position - lower) * lengths[y, x]
                row[lower % _DIRECTIONS] += lengths[y, x] - share
                row[(lower + 1) % _DIRECTIONS] += share
            for k in range(bins):
                sums[y + 1, x + 1, k] = sums[y, x + 1, k] + row[k]
    out = np.empty((len(corners), 4 * bins), np.float32)
    for n in range(len(corners)):
        total = 0.0
        for cell in range(4):
            left, top = corners[n, 0] + cell % 2 * cell_px, corners[n, 1] + cell // 2 * cell_px
            right, bottom = left + cell_px, top + cell_px
            for k in range(bins):
                value = sums[bottom, right, k] - sums[top, right, k] - sums[bottom, left, k] + sums[top, left, k] + 0.05
                out[n, cell * bins + k] = value
                total += value
        for k in range(4 * bins):
            out[n, k] = np.sqrt(out[n, k] * np.float32(1 / total))
    return out
