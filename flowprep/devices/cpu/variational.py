"""Twins of kernels/variational.cu. The pitch is a multiple of the vector length."""

from typing import Any

import numpy as np

from flowprep.devices.cpu.jit import jit
from flowprep.devices.cpu.lanes import (
    LANES,
    fma,
    gather_pairs,
    if_less,
    lane_numbers,
    load,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
)
from flowprep.devices.cpu.pyramid import between

EPSILON_SQUARED, ZETA_SQUARED = 1e-6, 0.01
RING = 8  # rows of each derivative that are kept while an image is linearised
MEAN, CHANGE, SLOPE_X, SLOPE_Y = range(0, 12, 3)  # their planes, each of three channels


@jit
def spread(
    matches: np.ndarray,
    columns: int,
    rows: int,
    origin: int,
    step: int,
    scale_x: np.float32,
    scale_y: np.float32,
    pull: np.ndarray,
    width: int,
    height: int,
    pitch: int,
) -> None:
    area = height * pitch
    for pair in range(len(pull)):
        sums, values = pull[pair], matches[pair]
        for at in range(0, 3 * area, LANES):
            store(sums, at, splat(0))
        for row in range(rows):
            y = min(max((origin + step * row + 0.5) * float(scale_y) - 0.5, 0.0), height - 1.0)
            top = min(int(y), height - 2)
            for column in range(columns):
                if values[2, row, column] > 0:
                    x = min(max((origin + step * column + 0.5) * float(scale_x) - 0.5, 0.0), width - 1.0)
                    left = min(int(x), width - 2)
                    for corner in range(4):
                        to_x, to_y = left + (corner & 1), top + (corner >> 1)
                        weight = values[2, row, column] * (1 - abs(x - to_x)) * (1 - abs(y - to_y))
                        sums[0, to_y, to_x] += weight * values[0, row, column]
                        sums[1, to_y, to_x] += weight * values[1, row, column]
                        sums[2, to_y, to_x] += weight
        for at in range(0, area, LANES):
            inverse = 1 / maximum(load(sums, 2 * area + at), 1e-20)
            store(sums, at, load(sums, at) * inverse * scale_x)
            store(sums, area + at, load(sums, area + at) * inverse * scale_y)


@jit
def _d5(ring: np.ndarray, at: int, steps: tuple[int, int, int, int]) -> Any:
    near, far = (
        load(ring, at + steps[2]) - load(ring, at + steps[1]),
        load(ring, at + steps[3]) - load(ring, at + steps[0]),
    )
    return fma(near, 8 / 12, far * (-1 / 12))


@jit
def _add(t: Any, a: Any, b: Any, c: Any, normalised: bool) -> Any:
    ta, tb, tc = a, b, c
    if normalised:
        theta = 1 / fma(a, a, fma(b, b, ZETA_SQUARED))
        ta, tb, tc = theta * a, theta * b, theta * c
    return fma(ta, a, t[0]), fma(ta, b, t[1]), fma(tb, b, t[2]), fma(ta, c, t[3]), fma(tb, c, t[4]), fma(tc, c, t[5])


@jit
def _ring_row(y: int, height: int, size: int) -> tuple[int, tuple[int, int, int, int]]:
    """Where row y starts in the ring, and the steps from there to the two rows above and the two below."""
    own = y % RING * size
    return own + LANES, (
        max(y - 2, 0) % RING * size - own,
        max(y - 1, 0) % RING * size - own,
        min(y + 1, height - 1) % RING * size - own,
        min(y + 2, height - 1) % RING * size - own,
    )


@jit
def _replicate_ends(ring: np.ndarray, start: int, stop: int, line: int, width: int) -> None:
    for at in range(start, stop, line):
        ring[at - 2] = ring[at - 1] = ring[at]
        ring[at + width] = ring[at + width + 1] = ring[at + width - 1]


@jit
def linearise(
    images: np.ndarray,
    pairs: np.ndarray,
    flow: np.ndarray,
    normalised: bool,
    tensors: np.ndarray,
    width: int,
    height: int,
    pitch: int,
) -> None:
    area, line, across = height * pitch, pitch + 2 * LANES, (-2, -1, 1, 2)
    memory = np.zeros(RING * 12 * line + LANES, np.float32)
    ring = memory[(64 - np.intp(memory.ctypes.data) % 64) // 4 :]
    for pair in range(len(pairs)):
        first, second, field, out = images[pairs[pair, 0]], images[pairs[pair, 1]], flow[pair], tensors[pair]
        for front in range(height + 4):
            if front < height:
                row, _ = _ring_row(front, height, 12 * line)
                for x in range(0, width, LANES):
                    at = front * pitch + x
                    x0, fx = between(lane_numbers() + x + load(field, at), width)
                    y0, fy = between(load(field, area + at) + front, height)
                    corners = fma(y0, pitch, x0)  # exact below 2 ** 24
                    for c in range(3):
                        left, right = gather_pairs(second, c * area, corners)
                        upper = fma(fx, right - left, left)
                        left, right = gather_pairs(second, c * area + pitch, corners)
                        warped, own = fma(fy, fma(fx, right - left, left) - upper, upper), load(first, c * area + at)
                        store(ring, row + (MEAN + c) * line + x, (own + warped) * 0.5)
                        store(ring, row + (CHANGE + c) * line + x, warped - own)
                _replicate_ends(ring, row, row + SLOPE_X * line, line, width)
            if 2 <= front < height + 2:
                row, down = _ring_row(front - 2, height, 12 * line)
                for c in range(3):
                    for at in range(row + c * line, row + c * line + width, LANES):
                        store(ring, at + SLOPE_X * line, _d5(ring, at, across))
                        store(ring, at + SLOPE_Y * line, _d5(ring, at, down))
                _replicate_ends(ring, row + SLOPE_X * line, row + SLOPE_Y * line, line, width)
            if front >= 4:
                y, zero = front - 4, splat(0)
                row, down = _ring_row(y, height, 12 * line)
                for x in range(0, width, LANES):
                    colour = gradient = (zero, zero, zero, zero, zero, zero)
                    for c in range(3):
                        at = row + c * line + x
                        change, slope_x, slope_y = at + CHANGE * line, at + SLOPE_X * line, at + SLOPE_Y * line
                        xx, xy, yy = _d5(ring, slope_x, across), _d5(ring, slope_x, down), _d5(ring, slope_y, down)
                        colour = _add(colour, load(ring, slope_x), load(ring, slope_y), load(ring, change), normalised)
                        gradient = _add(gradient, xx, xy, _d5(ring, change, across), normalised)
                        gradient = _add(gradient, xy, yy, _d5(ring, change, down), normalised)
                    at = y * pitch + x
                    to_x, to_y = lane_numbers() + x + load(field, at), load(field, area + at) + y
                    inside = if_less(minimum(to_x, to_y), -0.5, 0, if_less(width - 0.5, to_x, 0, 1))
                    inside = if_less(height - 0.5, to_y, 0, inside)
                    for k in range(6):
                        store(out, k * area + at, colour[k] * inside)
                        store(out, (6 + k) * area + at, gradient[k] * inside)


@jit
def _robust(weight: Any, square: Any) -> Any:
    return weight * 0.5 / sqrt(maximum(square, 0) + EPSILON_SQUARED)


@jit
def weigh(
    tensors: np.ndarray,
    base: np.ndarray,
    flow: np.ndarray,
    pull: np.ndarray,
    stiffness: np.ndarray,
    pairs: np.ndarray,
    edge_aware: bool,
    colour_weight: np.float32,
    gradient_weight: np.float32,
    alpha: np.float32,
    beta: np.float32,
    system: np.ndarray,
    width: int,
    height: int,
    pitch: int,
) -> None:
    area = height * pitch
    for pair in range(len(pairs)):
        start, field, drawn, out, slot = base[pair], flow[pair], pull[pair], system[pair], pairs[pair, 0]
        for y in range(height):
            north, south = -pitch if y else 0, pitch if y + 1 < height else 0
            for x in range(0, width, LANES):
                at, xs = y * pitch + x, lane_numbers() + x
                u, v, u0, v0 = load(field, at), load(field, area + at), load(start, at), load(start, area + at)
                du, dv = u - u0, v - v0
                a11 = a12 = a22 = b1 = b2 = squares = splat(0)
                for k in range(2):
                    t = (12 * pair + 6 * k) * area + at
                    aa, ab, bb = load(tensors, t), load(tensors, t + area), load(tensors, t + 2 * area)
                    ac, bc, cc = load(tensors, t + 3 * area), load(tensors, t + 4 * area), load(tensors, t + 5 * area)
                    energy = fma(du, fma(aa, du, fma(ab, dv, ac) * 2), fma(dv, fma(bb, dv, bc * 2), cc))
                    kappa = _robust(splat(gradient_weight if k else colour_weight), energy)
                    a11, a12, a22 = fma(kappa, aa, a11), fma(kappa, ab, a12), fma(kappa, bb, a22)
                    b1, b2 = fma(-kappa, ac, b1), fma(-kappa, bc, b2)

                    here = k * area + at
                    west = if_less(0, xs, load(field, here - 1), load(field, here))
                    dx = if_less(xs, width - 1, load(field, here + 1), load(field, here)) - west
                    dy = load(field, here + south) - load(field, here + north)
                    squares = fma(dx, dx, fma(dy, dy, squares))
                b1, b2 = fma(a11, u0, fma(a12, v0, b1)), fma(a12, u0, fma(a22, v0, b2))
                if beta > 0:
                    to_u, to_v = load(drawn, at), load(drawn, area + at)
                    du, dv = u - to_u, v - to_v
                    mu = _robust(load(drawn, 2 * area + at) * beta, fma(du, du, dv * dv))
                    a11, a22, b1, b2 = a11 + mu, a22 + mu, fma(mu, to_u, b1), fma(mu, to_v, b2)
                smoothness = load(stiffness, slot * area + at) * alpha if edge_aware else splat(alpha)
                store(out, at, a11), store(out, area + at, a12), store(out, 2 * area + at, a22)
                store(out, 3 * area + at, b1), store(out, 4 * area + at, b2)
                store(out, 5 * area + at, _robust(smoothness, squares * 0.25))
