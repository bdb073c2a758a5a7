"""Twins of kernels/correction.cu. A field has at least 16 pixels; its last vector overlaps the one before."""

from typing import Any

import numpy as np

from flowprep.devices.cpu.jit import inline, jit
from flowprep.devices.cpu.lanes import (
    LANES,
    absolute,
    copysign,
    exponent,
    floor,
    fma,
    if_less,
    load,
    maximum,
    minimum,
    power_of_two,
    rint,
    sqrt,
    store,
)

LN2, SQRT2 = 0.6931471805599453, 1.4142135623730951


@inline
def log_one_minus(z: Any) -> Any:
    """log(1 - z) for 0 <= z < 1, by the series of 2 atanh(s), accurate near z = 0 too."""
    octave = exponent((1 - z) * SQRT2)
    excess = if_less(octave, 0, fma(1 - z, power_of_two(-octave), -1), -z)
    s = excess / (excess + 2)
    square = maximum(absolute(s), 1e-6) * maximum(absolute(s), 1e-6)
    return fma(s, fma(square, fma(square, fma(square, fma(square, 2 / 9, 2 / 7), 2 / 5), 2 / 3), 2), octave * LN2)


@inline
def exp_minus_one(x: Any) -> Any:
    """exp(x) - 1 for x <= 0."""
    x = maximum(x, -40)
    octave = rint(x * (1 / LN2))
    r = fma(octave, -LN2, x)
    series = r * fma(r, fma(r, fma(r, fma(r, fma(r, fma(r, 1 / 5040, 1 / 720), 1 / 120), 1 / 24), 1 / 6), 0.5), 1)
    return fma(power_of_two(octave), series, power_of_two(octave) - 1)


@inline
def _speed(u: Any, v: Any) -> Any:
    return sqrt(fma(u, u, v * v))


@inline
def _corrected(u: Any, v: Any, dominant: np.float32, gamma: np.float32, scale: np.float32) -> tuple[Any, Any]:
    if gamma != 1 or dominant != 0:
        speed = _speed(u, v)
        excess = speed - dominant
        if gamma != 1:
            z = absolute(excess) / scale
            bent = copysign(exp_minus_one(log_one_minus(minimum(z, 0.99999994)) * gamma) * scale, excess)
            excess = if_less(z, 1, bent, excess)
        gain = if_less(0, speed, excess / speed, 1)
        u, v = u * gain, v * gain
    return u, v


@jit
def _speeds(flow: np.ndarray, pixels: int, out: np.ndarray) -> None:
    for start in range(0, pixels, LANES):
        at = min(start, pixels - LANES)
        store(out, at, _speed(load(flow, at), load(flow, pixels + at)))


def middle_speeds(flow: np.ndarray, pixels: int, middles: np.ndarray) -> None:
    speeds, half = np.empty(pixels, np.float32), pixels // 2
    for field, middle in zip(flow, middles):
        _speeds(field, pixels, speeds)
        speeds.partition(half)
        middle[:] = speeds[: half + pixels % 2].max(), speeds[half]


@jit
def correct(
    flow: np.ndarray, pixels: int, dominant: np.ndarray, gamma: np.float32, scale: np.float32, out: np.ndarray
) -> None:
    for n in range(len(flow)):
        for start in range(0, pixels, LANES):
            at = 2 * n * pixels + min(start, pixels - LANES)
            u, v = _corrected(load(flow, at), load(flow, at + pixels), dominant[n], gamma, scale)
            store(out, at, u), store(out, at + pixels, v)


@inline
def _store_bytes(out: np.ndarray, at: int, plane_bytes: int, steps: Any) -> None:
    steps = rint(minimum(maximum(steps, -32767), 32767))
    high = floor(steps * (1 / 256))
    store(out, at, fma(high, -256, steps)), store(out, at + plane_bytes, if_less(high, 0, high + 256, high))


@jit
def quantise(
    flow: np.ndarray,
    pixels: int,
    dominant: np.ndarray,
    gamma: np.float32,
    scale: np.float32,
    steps_per_px: np.float32,
    out: np.ndarray,
) -> None:
    for n in range(len(flow)):
        for start in range(0, pixels, LANES):
            i = min(start, pixels - LANES)
            at = 2 * n * pixels + i
            u, v = _corrected(load(flow, at), load(flow, at + pixels), dominant[n], gamma, scale)
            _store_bytes(out, 4 * n * pixels + i, 2 * pixels, u * steps_per_px)
            _store_bytes(out, (4 * n + 1) * pixels + i, 2 * pixels, v * steps_per_px)


@jit
def limit(flow: np.ndarray, width: int, height: int) -> None:
    pixels = width * height
    for plane in range(2 * len(flow)):
        bound = height if plane % 2 else width
        for start in range(0, pixels, LANES):
            at = plane * pixels + min(start, pixels - LANES)
            store(flow, at, minimum(maximum(load(flow, at), -bound), bound))
