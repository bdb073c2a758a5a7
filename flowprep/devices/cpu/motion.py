"""Twins of kernels/motion.cu."""

from typing import Any

import numpy as np

from flowprep.devices.cpu.cuts import CUT, IDENTICAL, REPEAT
from flowprep.devices.cpu.jit import inline, jit
from flowprep.devices.cpu.lanes import LANES, load, store, total

GRID = 16
SAMPLES = GRID * GRID


@inline
def _place(pixel: Any, size: int) -> Any:
    return (2 * pixel + (1 - size)) * (np.float32(1) / np.float32(size))


@inline
def _squared_miss(camera: np.ndarray, x: Any, y: Any, u: Any, v: Any) -> Any:
    du = u - (camera[0, 0] + camera[0, 1] * x + camera[0, 2] * y)
    dv = v - (camera[1, 0] + camera[1, 1] * x + camera[1, 2] * y)
    return du * du + dv * dv


@inline
def _products(x: Any, y: Any, u: Any, v: Any, weight: Any) -> Any:
    """What a sample adds to the sums of a least-squares fit."""
    wx, wy = weight * x, weight * y
    return weight, wx, wy, wx * x, wx * y, wy * y, weight * u, wx * u, wy * u, weight * v, wx * v, wy * v


@jit
def _fit(sums: np.ndarray, ridge: np.float32, camera: np.ndarray) -> None:
    weight = sums[0]
    mean_x, mean_y = sums[1] / weight, sums[2] / weight
    var_x = sums[3] / weight - mean_x * mean_x + ridge
    cov = sums[4] / weight - mean_x * mean_y
    var_y = sums[5] / weight - mean_y * mean_y + ridge
    determinant = var_x * var_y - cov * cov
    for component in range(2):
        mean = sums[6 + 3 * component] / weight
        along_x = sums[7 + 3 * component] / weight - mean * mean_x
        along_y = sums[8 + 3 * component] / weight - mean * mean_y
        slope_x = (along_x * var_y - along_y * cov) / determinant
        slope_y = (along_y * var_x - along_x * cov) / determinant
        camera[component, 0] = mean - slope_x * mean_x - slope_y * mean_y
        camera[component, 1], camera[component, 2] = slope_x, slope_y


@inline
def _load_samples(samples: np.ndarray, at: int) -> Any:
    x, y = load(samples, at), load(samples, SAMPLES + at)
    return x, y, load(samples, 2 * SAMPLES + at), load(samples, 3 * SAMPLES + at)


@jit
def _best_guess(
    samples: np.ndarray, triples: np.ndarray, noise: np.float32, ridge: np.float32, best: np.ndarray
) -> None:
    sums, camera, misses = np.empty(12, np.float32), np.empty((2, 3), np.float32), np.empty(SAMPLES, np.float32)
    bits, lowest = misses.view(np.int32), 1 << 62
    for triple in triples:
        sums[:] = 0
        for i in triple:
            products = _products(samples[0, i], samples[1, i], samples[2, i], samples[3, i], np.float32(1))
            for k in range(12):
                sums[k] += products[k]
        _fit(sums, ridge, camera)
        for at in range(0, SAMPLES, LANES):
            x, y, u, v = _load_samples(samples, at)
            store(misses, at, _squared_miss(camera, x, y, u, v) + noise)
        cost = 0
        for i in range(SAMPLES):
            cost += bits[i] >> 16 & 0x7FFF  # the upper bits of a positive float are close to its logarithm
        if cost < lowest:
            lowest = cost
            _fit(sums, ridge, best)


@jit
def _refit(samples: np.ndarray, noise: np.float32, ridge: np.float32, camera: np.ndarray) -> None:
    lane_sums, sums = np.zeros((12, LANES), np.float32), np.empty(12, np.float32)
    for at in range(0, SAMPLES, LANES):
        x, y, u, v = _load_samples(samples, at)
        products = _products(x, y, u, v, 1 / (_squared_miss(camera, x, y, u, v) + noise))
        for k in range(12):
            store(lane_sums, k * LANES, load(lane_sums, k * LANES) + products[k])
    for k in range(12):
        sums[k] = total(load(lane_sums, k * LANES))
    _fit(sums, ridge, camera)


@jit
def fit_camera(
    flow: np.ndarray,
    width: int,
    height: int,
    triples: np.ndarray,
    noise: np.float32,
    ridge: np.float32,
    rounds: int,
    cameras: np.ndarray,
) -> None:
    samples = np.empty((4, SAMPLES), np.float32)  # x, y, u, v
    for n in range(len(flow)):
        for i in range(SAMPLES):
            column = (2 * (i % GRID) + 1) * width // (2 * GRID)
            row = (2 * (i // GRID) + 1) * height // (2 * GRID)
            samples[0, i], samples[1, i] = _place(column, width), _place(row, height)
            samples[2, i], samples[3, i] = flow[n, 0, row, column], flow[n, 1, row, column]
        _best_guess(samples, triples, noise, ridge, cameras[n])
        for _ in range(rounds):
            _refit(samples, noise, ridge, cameras[n])


@jit
def sum_speeds(flow: np.ndarray, width: int, height: int, cameras: np.ndarray, sums: np.ndarray) -> None:
    xs = np.empty(width, np.float32)
    for column in range(width):
        xs[column] = _place(column, width)
    for n in range(len(flow)):
        speeds, object_speeds = sums[n, 0], sums[n, 1]
        (u0, ux, uy), (v0, vx, vy) = cameras[n, 0], cameras[n, 1]
        sums[n] = 0
        for row in range(height):
            y = np.float32(_place(row, height))
            us, vs = flow[n, 0, row], flow[n, 1, row]
            for column in range(width):
                u, v, x = us[column], vs[column], xs[column]
                du, dv = u - (u0 + ux * x + uy * y), v - (v0 + vx * x + vy * y)
                speeds[column] += np.sqrt(u * u + v * v)
                object_speeds[column] += np.sqrt(du * du + dv * dv)


@inline
def _rounded(value: float, step: np.float32) -> np.float32:
    return round(value / step) * step


@jit
def collect(
    sums: np.ndarray,
    cameras: np.ndarray,
    width: int,
    height: int,
    changes: np.ndarray,
    slots: int,
    spans: np.ndarray,
    step_px: np.float32,
    still: np.float32,
    figures: np.ndarray,
) -> None:
    for n in range(len(figures)):
        has_cut, only_repeats, all_identical = False, True, True
        for step in range(1, spans[n, 1] + 1):
            change = changes[(spans[n, 0] + step) % slots]
            has_cut |= change == CUT
            only_repeats &= change in (REPEAT, IDENTICAL)
            all_identical &= change == IDENTICAL
        speeds = object_speeds = 0.0
        for column in range(width):
            speeds += sums[n, 0, column]
            object_speeds += sums[n, 1, column]
        figures[n, 0] = _rounded(speeds / (width * height), step_px)
        figures[n, 1] = _rounded(object_speeds / (width * height), step_px)
        for i in range(6):
            figures[n, 2 + i] = _rounded(cameras[n, i // 3, i % 3], step_px)
        figures[n, 8] = has_cut
        figures[n, 9] = all_identical or (only_repeats and figures[n, 0] < still)
