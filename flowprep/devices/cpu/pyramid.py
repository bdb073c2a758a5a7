"""Twins of kernels/pyramid.cu, and the bilinear resampling that the solver shares."""

import numpy as np

from flowprep.devices.base import BORDER
from flowprep.devices.cpu.jit import jit
from flowprep.devices.cpu.lanes import LANES, fma, load, store


@jit
def sample_positions(count: int, zoom: np.float32, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` outputs, the source pixel at or before it and the weight of the next one."""
    index, fraction = np.empty(count, np.uint32), np.empty(count, np.float32)
    for i in range(count):
        position = np.float32(i) * zoom
        index[i] = min(int(position), limit - 1)
        fraction[i] = position - np.float32(index[i])
    return index, fraction


@jit
def resample_row(
    source: np.ndarray,
    upper: int,
    lower: int,
    width: int,
    weight: np.float32,
    columns: tuple[np.ndarray, np.ndarray],
    blend: np.ndarray,
    out: np.ndarray,
) -> None:
    """Blend the rows of the flat `source` that start at `upper` and `lower`, and sample the blend at `columns`."""
    if width >= LANES:
        for start in range(0, width, LANES):
            x = min(start, width - LANES)
            above = load(source, upper + x)
            store(blend, x, fma(weight, load(source, lower + x) - above, above))
    else:
        for x in range(width):
            blend[x] = source[upper + x] + weight * (source[lower + x] - source[upper + x])
    blend[width] = blend[width - 1]
    index, fraction = columns
    for x in range(len(index)):
        left = blend[index[x]]
        out[x] = left + fraction[x] * (blend[index[x] + np.uint32(1)] - left)


@jit
def _replicate_border(image: np.ndarray) -> None:
    height, width = image.shape[0] - 2 * BORDER, image.shape[1] - 2 * BORDER
    for y in range(BORDER, BORDER + height):
        for x in range(BORDER):
            image[y, x], image[y, BORDER + width + x] = image[y, BORDER], image[y, BORDER + width - 1]
    for y in range(BORDER):
        for x in range(width + 2 * BORDER):
            image[y, x], image[BORDER + height + y, x] = image[BORDER, x], image[BORDER + height - 1, x]


@jit
def widen(frames: np.ndarray, slots: np.ndarray, images: np.ndarray, width: int, height: int) -> None:
    for n in range(len(slots)):
        image = images[slots[n]]
        for y in range(height):
            for start in range(0, width, LANES):
                x = min(start, width - LANES)
                store(image, (y + BORDER) * image.shape[1] + BORDER + x, load(frames, (n * height + y) * width + x))
        _replicate_border(image)


@jit
def shrink(
    finer: np.ndarray,
    fine_width: int,
    fine_height: int,
    slots: np.ndarray,
    images: np.ndarray,
    width: int,
    height: int,
    zoom: np.float32,
) -> None:
    columns = sample_positions(width, zoom, fine_width)
    rows, weights = sample_positions(height, zoom, fine_height)
    blend, pitch = np.empty(fine_width + 1, np.float32), fine_width + 2 * BORDER
    for slot in slots:
        source, image = finer[slot].ravel(), images[slot]
        for y in range(height):
            upper = (rows[y] + BORDER) * pitch + BORDER
            resample_row(
                source, upper, upper + pitch, fine_width, weights[y], columns, blend, image[y + BORDER, BORDER:]
            )
        _replicate_border(image)
