"""One TV-L1 level on one core: the twin of kernels/tvl1_resident.cu and kernels/tvl1_tiled.cu.

The state is one flat array, row by row, with the planes of a row side by side and padded to whole vectors.
Row -1 is all zeros, which is the boundary condition. Several iterations move down the image together, each
a row behind the one before, so that a row is fetched from memory once for all of them.
"""

from typing import Any

import numpy as np

from flowprep.devices.cpu.jit import inline, jit
from flowprep.devices.cpu.lanes import (
    LANES,
    floor,
    fma,
    if_less,
    lane_numbers,
    load,
    load_half,
    load_transposed,
    maximum,
    minimum,
    shift_down,
    shift_up,
    splat,
    sqrt,
    store,
    total,
)
from flowprep.devices.cpu.median import median_row
from flowprep.devices.cpu.pyramid import resample_row, sample_positions
from flowprep.devices.level import BORDER, Level

# A row is a run of cells; a cell holds one vector of each plane, at these offsets.
U, V, PUX, PUY, PVX, PVY, GX, GY, RHO, INVERSE, CELL = range(0, 11 * LANES, LANES)
DEPTH = 8  # iterations in flight
TINY = 1e-20  # keeps divisors above zero, and squares out of the slow denormal range


@inline
def _cubic_weights(position: Any, size: int) -> tuple[Any, Any, Any, Any, Any]:
    """The pixel before `position`, and Catmull-Rom weights with those of outside taps moved to the edge pixel."""
    clamped = minimum(maximum(position, -1), size)
    base = floor(clamped)
    t = clamped - base
    w0 = t * fma(t, fma(t, -0.5, 1), -0.5)
    w1 = fma(t * t, fma(t, 1.5, -2.5), 1)
    w2 = t * fma(t, fma(t, -1.5, 2), 0.5)
    w3 = t * t * fma(t, 0.5, -0.5)
    w0, w1 = if_less(base, 1, 0, w0), if_less(base, 1, w0 + w1, w1)
    w1, w2 = if_less(base, 0, 0, w1), if_less(base, 0, w1 + w2, w2)
    w3, w2 = if_less(base, size - 2, w3, 0), if_less(base, size - 2, w2, w2 + w3)
    w2, w1 = if_less(base, size - 1, w2, 0), if_less(base, size - 1, w1, w1 + w2)
    w1, w0 = if_less(base, size, w1, 0), if_less(base, size, w0, w0 + w1)
    return base, w0, w1, w2, w3


@inline
def _weigh(w0: Any, w1: Any, w2: Any, w3: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    return fma(w3, d, fma(w2, c, fma(w1, b, w0 * a)))


@jit
def _linearise(state: np.ndarray, first: np.ndarray, second: np.ndarray, level: Level) -> None:
    """Warp `second` by the flow, and write the data term times 2λθ.

    Interpolating central differences equals differencing interpolated values, so no gradient image is kept.
    """
    width, height, pitch = level.width, level.height, first.shape[1]
    cells, gain = -(-width // LANES), np.float32(2 * level.lambda_theta)
    weights, corners = np.empty(4 * LANES, np.float32), np.empty(LANES, np.int32)
    columns = np.empty(LANES * LANES, np.float32)
    for y in range(height):
        for cell in range(cells):
            at = ((y + 1) * (cells + 1) + cell) * CELL
            u, v = load(state, at + U), load(state, at + V)
            xs = lane_numbers() + cell * LANES
            to_x, to_y = xs + u, v + y
            left, x0, x1, x2, x3 = _cubic_weights(to_x, width)
            top, y0, y1, y2, y3 = _cubic_weights(to_y, height)
            store(corners, 0, fma(top + (BORDER - 2), pitch, left + (BORDER - 2)))  # exact below 2 ** 24
            store(weights, 0, y0), store(weights, LANES, y1)
            store(weights, 2 * LANES, y2), store(weights, 3 * LANES, y3)
            for lane in range(LANES):
                corner = corners[lane]
                r0, r1 = load_half(second, corner), load_half(second, corner + pitch)
                r2, r3 = load_half(second, corner + 2 * pitch), load_half(second, corner + 3 * pitch)
                r4, r5 = load_half(second, corner + 4 * pitch), load_half(second, corner + 5 * pitch)
                w0, w1, w2, w3 = weights[lane], weights[lane + LANES], weights[lane + 32], weights[lane + 48]
                store(columns, lane * LANES, _weigh(w0, w1, w2, w3, r1, r2, r3, r4))
                store(columns, lane * LANES + 8, _weigh(w0, w1, w2, w3, r2 - r0, r3 - r1, r4 - r2, r5 - r3))
            c = load_transposed(columns, 0)
            value = _weigh(x0, x1, x2, x3, c[1], c[2], c[3], c[4])
            dx = _weigh(x0, x1, x2, x3, c[2] - c[0], c[3] - c[1], c[4] - c[2], c[5] - c[3]) * 0.5
            dy = _weigh(x0, x1, x2, x3, c[9], c[10], c[11], c[12]) * 0.5
            pixel = (y + BORDER) * pitch + BORDER + cell * LANES  # past the row's end lie other pixels, with no gain
            if level.mean_gradient:
                dx = fma(0.25, load(first, pixel + 1) - load(first, pixel - 1), dx * 0.5)
                dy = fma(0.25, load(first, pixel + pitch) - load(first, pixel - pitch), dy * 0.5)
            k = if_less(xs, width, gain, 0)
            if level.mask_outside:
                k = if_less(to_x, -0.5, 0, if_less(width - 0.5, to_x, 0, k))
                k = if_less(to_y, -0.5, 0, if_less(height - 0.5, to_y, 0, k))
            gx, gy = k * dx, k * dy
            store(state, at + GX, gx), store(state, at + GY, gy)
            store(state, at + RHO, k * fma(-dy, v, fma(-dx, u, value - load(first, pixel))))
            store(state, at + INVERSE, -1 / fma(gx, gx, fma(gy, gy, TINY)))


@inline
def _primal(state: np.ndarray, at: int, above: int, left_u: Any, left_v: Any, theta: np.float32) -> Any:
    u, v = load(state, at + U), load(state, at + V)
    gx, gy = load(state, at + GX), load(state, at + GY)
    pux, pvx = load(state, at + PUX), load(state, at + PVX)
    residual = fma(gx, u, fma(gy, v, load(state, at + RHO)))
    pull = minimum(maximum(residual * load(state, at + INVERSE), -0.5), 0.5)  # the three-way threshold
    div_u = pux - shift_up(left_u, pux) + load(state, at + PUY) - load(state, above + PUY)
    div_v = pvx - shift_up(left_v, pvx) + load(state, at + PVY) - load(state, above + PVY)
    new_u, new_v = fma(theta, div_u, fma(pull, gx, u)), fma(theta, div_v, fma(pull, gy, v))
    store(state, at + U, new_u), store(state, at + V, new_v)
    return new_u, new_v, new_u - u, new_v - v, pux, pvx


@inline
def _dual(state: np.ndarray, at: int, below_u: Any, below_v: Any, columns_left: Any, k: np.float32) -> None:
    u, v = load(state, at + U), load(state, at + V)
    ux = if_less(1, columns_left, shift_down(u, load(state, at + CELL + U)) - u, 0)
    vx = if_less(1, columns_left, shift_down(v, load(state, at + CELL + V)) - v, 0)
    uy, vy = below_u - u, below_v - v
    norm_u = fma(k, sqrt(fma(ux, ux, fma(uy, uy, TINY))), 1)
    norm_v = fma(k, sqrt(fma(vx, vx, fma(vy, vy, TINY))), 1)
    both = 1 / (norm_u * norm_v)
    scale_u, scale_v = both * norm_v, both * norm_u
    store(state, at + PUX, fma(k, ux, load(state, at + PUX)) * scale_u)
    store(state, at + PUY, fma(k, uy, load(state, at + PUY)) * scale_u)
    store(state, at + PVX, fma(k, vx, load(state, at + PVX)) * scale_v)
    store(state, at + PVY, fma(k, vy, load(state, at + PVY)) * scale_v)


@jit
def _iterate(state: np.ndarray, width: int, height: int, count: int, theta: np.float32, k: np.float32) -> float:
    """Run `count` iterations, and return the last one's sum of squared flow changes."""
    cells = -(-width // LANES)
    row_size = (cells + 1) * CELL
    change = splat(0)
    for front in range(height + count):
        for n in range(max(0, front - height), min(count, front + 1)):
            y = front - n  # the primal step of row y, then the dual step of the row above
            start = (y + 1) * row_size
            left_u = left_v = squares = splat(0)
            columns_left = width - lane_numbers()
            for at in range(start, start + cells * CELL, CELL):
                if y < height:
                    u, v, du, dv, left_u, left_v = _primal(state, at, at - row_size, left_u, left_v, theta)
                    if n == count - 1:
                        squares = fma(du, du, fma(dv, dv, squares + TINY))
                else:
                    u, v = load(state, at - row_size + U), load(state, at - row_size + V)
                if y > 0:
                    _dual(state, at - row_size, u, v, columns_left, k)
                columns_left = columns_left - LANES
            change = change + squares
    return total(change)


@jit
def _start(state: np.ndarray, coarse: np.ndarray, level: Level) -> None:
    """Zero the duals, and enlarge the coarser level's flow."""
    width, height = level.width, level.height
    cells = -(-width // LANES)
    _, h, w = coarse.shape
    columns = sample_positions(width, np.float32(w) / np.float32(width), max(w, 1), level.centred)
    rows, weights = sample_positions(height, np.float32(h) / np.float32(height), max(h, 1), level.centred)
    zooms = (width / max(w, 1), height / max(h, 1)) if level.centred else (level.zoom, level.zoom)
    source, blend, row = coarse.ravel(), np.empty(w + 1, np.float32), np.zeros(cells * LANES, np.float32)
    state[: (cells + 1) * CELL] = 0
    for y in range(height):
        start = (y + 1) * (cells + 1) * CELL
        for component in range(2):
            if w:
                upper, lower = (component * h + rows[y]) * w, (component * h + min(rows[y] + 1, h - 1)) * w
                resample_row(source, upper, lower, w, weights[y], columns, blend, row)
            for cell in range(cells):
                at = start + cell * CELL
                store(state, at + component * V, load(row, cell * LANES) * zooms[component])
                store(state, at + PUX + 2 * component * LANES, splat(0))
                store(state, at + PUY + 2 * component * LANES, splat(0))
            store(state, start + cells * CELL + component * V, splat(0))


@jit
def _finish(state: np.ndarray, flow: np.ndarray) -> None:
    _, height, width = flow.shape
    cells, whole = -(-width // LANES), width // LANES
    for y in range(height):
        for component in range(2):
            at = (y + 1) * (cells + 1) * CELL + component * V
            for cell in range(whole):
                store(flow, (component * height + y) * width + cell * LANES, load(state, at + cell * CELL))
            for lane in range(width - whole * LANES):
                flow[component, y, whole * LANES + lane] = state[at + whole * CELL + lane]


@jit
def _finish_with_median(state: np.ndarray, flow: np.ndarray) -> None:
    _, height, width = flow.shape
    cells = -(-width // LANES)
    row_size = (cells + 1) * CELL
    scratch, medians = np.zeros((3, cells * LANES + 2), np.float32), np.empty(cells * LANES, np.float32)
    for y in range(height):
        for component in range(2):
            here = (y + 1) * row_size + component * V
            above, below = here - row_size * (y > 0), here + row_size * (y < height - 1)
            median_row(state, above, here, below, CELL, width, scratch, medians)
            out = flow[component, y]
            for x in range(width):
                out[x] = medians[x]


@jit
def _run_warp(state: np.ndarray, level: Level) -> None:
    """Iterate until the warp's count is reached, or the stop test ends it."""
    theta, tau_over_theta, tolerance = np.float32(level.theta), np.float32(level.tau_over_theta), level.tolerance
    done, budget = 0, 0.0
    while done < level.iterations:
        count, measured = 0, False
        while count < min(DEPTH, level.iterations - done) and not measured:
            measured = tolerance > 0 and (done + count) % 2 == 1 and budget < tolerance
            budget -= tolerance
            count += 1
        change = _iterate(state, level.width, level.height, count, theta, tau_over_theta)
        done += count
        if measured:
            budget = change
            if change <= tolerance:
                break


@jit
def solve_level(level: Level, images: np.ndarray, pairs: np.ndarray, coarse: np.ndarray, flow: np.ndarray) -> None:
    memory = np.empty((level.height + 1) * (-(-level.width // LANES) + 1) * CELL + LANES, np.float32)
    state = memory[(64 - np.intp(memory.ctypes.data) % 64) // 4 :]  # vectors then lie on cache lines
    for pair in range(len(pairs)):
        _start(state, coarse[pair], level)
        for _ in range(level.warps):
            _linearise(state, images[pairs[pair, 0]], images[pairs[pair, 1]], level)
            _run_warp(state, level)
        if level.median:
            _finish_with_median(state, flow[pair])
        else:
            _finish(state, flow[pair])
