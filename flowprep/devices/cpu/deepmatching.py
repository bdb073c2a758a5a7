"""Twins of kernels/deepmatching.cu.

Maps are written in order, so a vector that overhangs a row is overwritten by the next, or lands in the array's slack.
"""

from typing import Any

import numpy as np

from flowprep.devices.cpu.correction import exp_minus_one, log_one_minus
from flowprep.devices.cpu.jit import jit
from flowprep.devices.cpu.lanes import (
    LANES,
    any_less,
    evens,
    fma,
    if_less,
    lane_numbers,
    load,
    load_one,
    maximum,
    odds,
    splat,
    store,
)

CHANNELS = 8
CONSTANT_PRODUCT = 16 * 0.3 * 0.3


@jit
def _rectify(value: Any) -> Any:
    return fma(value, exp_minus_one(log_one_minus(1 - maximum(value, 1e-6)) * 0.4), value)


@jit
def _accumulate(sums: Any, weights: Any, target: Any) -> Any:
    a, b, c, d = weights
    return fma(a, target, sums[0]), fma(b, target, sums[1]), fma(c, target, sums[2]), fma(d, target, sums[3])


@jit
def correlate(
    descriptors: np.ndarray, pairs: np.ndarray, width: int, height: int, pitch: int, radius: int, level: np.ndarray
) -> None:
    _, rows, columns, side, map_pitch = level.shape
    area, span = height * pitch, map_pitch + 12 + 2 * LANES
    found = np.empty((4, side + 3, span), np.float32)  # four patches' maps, over their common target columns
    for pair in range(len(pairs)):
        first, second = descriptors[pairs[pair, 0]], descriptors[pairs[pair, 1]]
        for row in range(rows):
            top, y_start, y_stop = 4 * row - radius, max(0, 4 * row - radius), min(height - 3, 4 * row + radius + 1)
            for column in range(0, columns, 4):
                left, own, zero = 4 * column - radius, 4 * row * pitch + 4 * column, splat(0)
                x_start, x_stop = max(0, left), min(width - 3, left + side + 12)
                for y in range(y_start, y_stop, 3):
                    for x in range(x_start, x_stop, LANES):
                        upper = middle = lower = (zero, zero, zero, zero)
                        for line in range(4 * CHANNELS):
                            offset = (line >> 2) * area + (line & 3) * pitch
                            for k in range(offset, offset + 4):
                                at, target = own + k, y * pitch + x + k
                                a, b = load_one(first, at), load_one(first, at + 4)
                                weights = a, b, load_one(first, at + 8), load_one(first, at + 12)
                                upper = _accumulate(upper, weights, load(second, target))
                                middle = _accumulate(middle, weights, load(second, target + pitch))
                                lower = _accumulate(lower, weights, load(second, target + 2 * pitch))
                        for p in range(4):
                            at = (p * (side + 3) + y - top) * span + x - left
                            store(found, at, upper[p]), store(found, at + span, middle[p])
                            store(found, at + 2 * span, lower[p])
                for p in range(min(4, columns - column)):
                    own_scale = load_one(first, CHANNELS * area + own + 4 * p)
                    start = ((pair * rows + row) * columns + column + p) * side * map_pitch
                    for j in range(side):
                        for i in range(0, side, LANES):
                            x, cosine = left + 4 * p + i, zero
                            if y_start <= top + j < y_stop and -LANES < x < x_stop:
                                dot = load(found, (p * (side + 3) + j) * span + 4 * p + i) + CONSTANT_PRODUCT
                                cosine = dot * load(second, CHANNELS * area + (top + j) * pitch + x) * own_scale
                                cosine = if_less(lane_numbers(), -x, 0, if_less(lane_numbers(), x_stop - x, cosine, 0))
                            store(level, start + j * map_pitch + i, cosine)


@jit
def pool(level: np.ndarray, patches: int, radius: int, is_raw: bool, pooled: np.ndarray, choices: np.ndarray) -> None:
    fine_side, fine_pitch = level.shape[3:]
    side, pitch = pooled.shape[3:]
    for patch in range(len(level) * patches):
        for j in range(side):
            top = 2 * j - radius % 2 - 1
            for i in range(0, pitch, LANES):
                left = 2 * i - radius % 2 - 1
                best, choice, xs = splat(0), splat(0), lane_numbers() * 2 + left
                for y in range(max(0, top), min(fine_side, top + 3)):
                    at = (patch * fine_side + y) * fine_pitch + left
                    low, high = load(level, at), load(level, at + LANES)
                    values = evens(low, high), odds(low, high), odds(load(level, at + 1), load(level, at + LANES + 1))
                    for k in range(3):
                        value = if_less(xs, -k, 0, if_less(xs, fine_side - k, values[k], 0))
                        best, choice = maximum(value, best), if_less(best, value, 3 * (y - top) + k, choice)
                at = (patch * side + j) * pitch + i
                store(pooled, at, _rectify(best) if is_raw else best), store(choices, at, choice)


@jit
def _relatives(x: int, y: int, low: int, high: int, columns: int, rows: int, area: int, starts: np.ndarray) -> int:
    """List where the maps of the patches at (x, y) + {low, high}² start, and count those that exist."""
    count = 0
    for j in (y + low, y + high):
        for i in (x + low, x + high):
            if 0 <= i < columns and 0 <= j < rows:
                starts[count] = (j * columns + i) * area
                count += 1
    return count


@jit
def aggregate(
    children: np.ndarray,
    child_columns: int,
    child_rows: int,
    low: int,
    high: int,
    radius: int,
    level: np.ndarray,
    columns: int,
    rows: int,
) -> None:
    area, starts = level.shape[3] * level.shape[4], np.empty(4, np.intp)
    for pair in range(len(level)):
        maps = children[pair]
        for patch in range(columns * rows):
            count = _relatives(patch % columns, patch // columns, low, high, child_columns, child_rows, area, starts)
            for entry in range(0, area, LANES):
                total = splat(0)
                for k in range(count):
                    total = total + load(maps, starts[k] + entry)
                store(level, (pair * columns * rows + patch) * area + entry, _rectify(total * (1 / max(count, 1))))


@jit
def _candidates(
    scores: np.ndarray,
    starts: np.ndarray,
    parents: int,
    pooled: np.ndarray,
    choices: np.ndarray,
    radius: int,
    paths: np.ndarray,
    places: np.ndarray,
) -> int:
    """List the paths that reach one child: their scores, and their places y << 16 | x in its unpooled map.

    With a negative number of parents, the child is the top level.
    """
    side, pitch = pooled.shape
    count = 0
    for j in range(side):
        for i in range(0, side, LANES):
            best, own = splat(0), load(pooled, j * pitch + i)
            for k in range(parents):
                best = maximum(load(scores, starts[k] + j * pitch + i), best)
            score = if_less(0, own, if_less(-1 if parents < 0 else 0, best, best + own, 0), 0)
            if any_less(0, score):
                start = np.uint32(count)
                store(paths, start, score)
                for lane in range(min(LANES, side - i)):
                    value, choice = paths[start + np.uint32(lane)], np.intp(choices[np.uint32(j), np.uint32(i + lane)])
                    down = choice * 11 >> 5  # choice // 3
                    x, y = 2 * (i + lane) + choice - 3 * down - (radius & 1) - 1, 2 * j + down - (radius & 1) - 1
                    paths[np.uint32(count)], places[np.uint32(count)] = value, y << 16 | x
                    count += value > 0
    return count


@jit
def backtrack(
    scores: np.ndarray,
    columns: int,
    rows: int,
    low: int,
    high: int,
    pooled: np.ndarray,
    choices: np.ndarray,
    radius: int,
    lower: np.ndarray,
) -> None:
    area, starts = pooled.shape[3] * pooled.shape[4], np.empty(4, np.intp)
    paths, places = np.empty(area + LANES, np.float32), np.empty(area + LANES, np.int32)
    for pair in range(len(pooled)):
        for y in range(rows):
            for x in range(columns):
                parents, out = _relatives(x, y, -low, -high, columns, rows, area, starts), lower[pair, y, x]
                child, chosen = pooled[pair, y, x], choices[pair, y, x]
                for k in range(_candidates(scores[pair], starts, parents, child, chosen, radius, paths, places)):
                    j, i = places[k] >> 16, places[k] & 0xFFFF
                    out[j, i] = max(out[j, i], paths[k])


@jit
def vote(
    scores: np.ndarray,
    parent_columns: int,
    parent_rows: int,
    pooled: np.ndarray,
    choices: np.ndarray,
    radius: int,
    columns: int,
    rows: int,
    best: np.ndarray,
    claims: np.ndarray,
) -> None:
    area, starts = pooled.shape[3] * pooled.shape[4], np.empty(4, np.intp)
    paths, places = np.empty(area + LANES, np.float32), np.empty(area + LANES, np.int32)
    path_bits = paths.view(np.int32)
    for pair in range(len(pooled)):
        for y in range(rows):
            for x in range(columns):
                parents = _relatives(x, y, 1, 0, parent_columns, parent_rows, area, starts) if parent_columns else -1
                child, chosen, owner = pooled[pair, y, x], choices[pair, y, x], (rows - y) * columns - x
                score, place = np.float32(0), radius << 16 | radius
                for k in range(_candidates(scores[pair], starts, parents, child, chosen, radius, paths, places)):
                    if paths[k] > score or (paths[k] == score and places[k] < place):
                        score, place = paths[k], places[k]
                    j = np.uint32(4 * y + 2 + (places[k] >> 16) - radius >> 2)
                    i = np.uint32(4 * x + 2 + (places[k] & 0xFFFF) - radius >> 2)
                    claims[pair, j, i] = max(claims[pair, j, i], np.int64(path_bits[k]) << 32 | owner)
                best[pair, 0, y, x], best[pair, 1, y, x] = (place & 0xFFFF) - radius, (place >> 16) - radius
                best[pair, 2, y, x] = score
