"""Twins of kernels/tracking.cu.

Planes are walked as flat runs of vectors. One has at least 16 pixels, and its last vector overlaps the one before.
"""

from typing import Any

import numpy as np

from flowprep.devices.cpu.jit import inline, jit
from flowprep.devices.cpu.lanes import (
    LANES,
    absolute,
    any_less,
    floor,
    fma,
    gather_pairs,
    if_less,
    lane_numbers,
    load,
    load_within,
    minimum,
    store,
)
from flowprep.devices.cpu.pyramid import between
from flowprep.devices.level import BORDER


@inline
def _coordinates(at: int, width: int) -> tuple[Any, Any]:
    """The x and y of the 16 pixels from the flat position `at` on."""
    along = lane_numbers() + at % width
    rows_down = floor((along + 0.5) * (1 / width))
    return fma(rows_down, -width, along), rows_down + at // width


@inline
def _bilinear(source: np.ndarray, start: int, pitch: int, corners: Any, across: Any, down: Any) -> Any:
    upper_left, upper_right = gather_pairs(source, start, corners)
    lower_left, lower_right = gather_pairs(source, start + pitch, corners)
    left = fma(down, lower_left - upper_left, upper_left)
    right = fma(down, lower_right - upper_right, upper_right)
    return fma(across, right - left, left)


@jit
def _add_step(so_far: np.ndarray, step: np.ndarray, out: np.ndarray) -> None:
    _, height, width = step.shape
    area = height * width
    for start in range(0, area, LANES):
        at = min(start, area - LANES)
        x, y = _coordinates(at, width)
        u, v = load(so_far, at), load(so_far, area + at)
        column, across = between(x + u, width)
        row, down = between(y + v, height)
        corners = fma(row, width, column)  # exact below 2 ** 24
        store(out, at, u + _bilinear(step, 0, width, corners, across, down))
        store(out, area + at, v + _bilinear(step, area, width, corners, across, down))


def follow(
    steps: np.ndarray,
    kept: np.ndarray,
    slots: int,
    direction: int,
    origins: np.ndarray,
    length: int,
    width: int,
    height: int,
    chains: np.ndarray,
) -> None:
    spare = np.empty((2, height, width), np.float32)
    for (origin, done), chain in zip(origins.tolist(), chains):
        so_far = kept[origin] if done else steps[origin]
        for taken in range(max(done, 1), length):
            out = chain if (length - taken) % 2 else spare  # in turns, so that the last is `chain`
            _add_step(so_far, steps[(origin + direction * taken) % slots], out)
            so_far = out


@jit
def _without_border(image: np.ndarray, out: np.ndarray) -> None:
    height, width = out.shape
    for y in range(height):
        source, target = image[y + BORDER, BORDER:], out[y]
        for x in range(width):
            target[x] = source[x]


@inline
def _gap(plane: np.ndarray, at: int, other: int) -> Any:
    return absolute(load_within(plane, other) - load(plane, at))


@jit
def cost(
    images: np.ndarray,
    pairs: np.ndarray,
    flow: np.ndarray,
    width: int,
    height: int,
    most_mismatch: np.float32,
    outside_mismatch: np.float32,
    most_stretch: np.float32,
    per_stretch_px: np.float32,
    costs: np.ndarray,
) -> None:
    area, pitch = width * height, width + 2 * BORDER
    first = np.empty((height, width), np.float32)
    for n in range(len(pairs)):
        _without_border(images[pairs[n, 0]], first)
        second, flow_u, flow_v = images[pairs[n, 1]], flow[n, 0], flow[n, 1]
        for start in range(0, area, LANES):
            at = min(start, area - LANES)
            x, y = _coordinates(at, width)
            to_x, to_y = x + load(flow_u, at), y + load(flow_v, at)
            column, across = between(to_x, width)
            row, down = between(to_y, height)
            found = _bilinear(second, BORDER * (pitch + 1), pitch, fma(row, pitch, column), across, down)
            mismatch = minimum(absolute(found - load(first, at)), most_mismatch)
            margin = minimum(minimum(to_x, width - 1 - to_x), minimum(to_y, height - 1 - to_y))
            mismatch = if_less(margin, -0.5, outside_mismatch, mismatch)
            right = if_less(x, width - 1, _gap(flow_u, at, at + 1) + _gap(flow_v, at, at + 1), 0)
            below = if_less(y, height - 1, _gap(flow_u, at, at + width) + _gap(flow_v, at, at + width), 0)
            store(costs, n * area + at, fma(per_stretch_px, minimum(right + below, most_stretch), mismatch))


@jit
def borrow(
    images: np.ndarray,
    steps: np.ndarray,
    pairs: np.ndarray,
    flow: np.ndarray,
    costs: np.ndarray,
    width: int,
    height: int,
    distance: int,
    penalty: np.float32,
    per_step_px: np.float32,
    per_grey_level: np.float32,
    new_flow: np.ndarray,
    new_costs: np.ndarray,
) -> None:
    area = width * height
    grey = np.empty((height, width), np.float32)
    for n in range(len(pairs)):
        _without_border(images[pairs[n, 0]], grey)
        step_u, step_v = steps[pairs[n, 0], 0], steps[pairs[n, 0], 1]
        flow_u, flow_v, cost_plane = flow[n, 0], flow[n, 1], costs[n]
        for start in range(0, area, LANES):
            at = min(start, area - LANES)
            u, v, lowest = load(flow_u, at), load(flow_v, at), load(cost_plane, at)
            for dx, dy in ((-distance, 0), (distance, 0), (0, -distance), (0, distance)):
                other = at + dy * width + dx
                offer = load_within(cost_plane, other) + penalty
                if not any_less(offer, lowest):  # as over most of a frame; further penalties only add to it
                    continue
                step_gap = _gap(step_u, at, other) + _gap(step_v, at, other)
                offer = fma(per_step_px, step_gap, fma(per_grey_level, _gap(grey, at, other), offer))
                x, y = _coordinates(at, width)
                margin = minimum(minimum(x + dx, width - 1 - dx - x), minimum(y + dy, height - 1 - dy - y))
                offer = if_less(margin, 0, lowest, offer)  # there is no such neighbour
                u = if_less(offer, lowest, load_within(flow_u, other), u)
                v = if_less(offer, lowest, load_within(flow_v, other), v)
                lowest = minimum(offer, lowest)
            store(new_flow, 2 * n * area + at, u)
            store(new_flow, (2 * n + 1) * area + at, v)
            store(new_costs, n * area + at, lowest)


@jit
def take_where_negative(votes: np.ndarray, other: np.ndarray, area: int, flow: np.ndarray) -> None:
    for plane in range(2 * len(flow)):
        for start in range(0, area, LANES):
            pixel = min(start, area - LANES)
            vote, at = load(votes, plane // 2 * area + pixel), plane * area + pixel
            store(flow, at, if_less(vote, 0, load(other, at), load(flow, at)))
