"""Twins of kernels/occlusion.cu. Each row is walked in several plain loops, most of which the compiler vectorises."""

import numpy as np

from flowprep.devices.cpu.jit import jit

EXACT, CLOSE, MISSED, LEFT_FRAME = range(4)
RADIUS = 2


@jit
def _ends_of_row(field: np.ndarray, row: int, ends: np.ndarray) -> None:
    _, height, width = field.shape
    u, v, half = field[0, row], field[1, row], np.float32(0.5)
    for column in range(width):
        x = np.float32(np.int32(column)) + half + u[column]
        y = np.float32(row) + half + v[column]
        is_inside = (x >= 0) & (x < np.float32(width)) & (y >= 0) & (y < np.float32(height))
        ends[column] = np.int32(np.int32(y) * width + np.int32(x)) if is_inside else np.int32(-1)


@jit
def count_arrivals(backward: np.ndarray, width: int, height: int, arrivals: np.ndarray) -> None:
    ends = np.empty(width, np.int32)
    for n in range(len(backward)):
        counts = arrivals[n].ravel()
        for row in range(height):
            _ends_of_row(backward[n], row, ends)
            for end in ends:
                if end >= 0:
                    counts[end] += 1


@jit
def round_trips(
    forward: np.ndarray,
    backward: np.ndarray,
    width: int,
    height: int,
    exact: np.float32,
    allowed: np.float32,
    allowed_share: np.float32,
    trips: np.ndarray,
) -> None:
    ends, found_u, found_v = np.empty(width, np.int32), np.empty(width, np.float32), np.empty(width, np.float32)
    for n in range(len(forward)):
        all_back_u, all_back_v = backward[n, 0].ravel(), backward[n, 1].ravel()
        for row in range(height):
            _ends_of_row(forward[n], row, ends)
            for column in range(width):
                end = max(ends[column], 0)
                found_u[column], found_v[column] = all_back_u[end], all_back_v[end]
            own_u, own_v, out = forward[n, 0, row], forward[n, 1, row], trips[n, row]
            for column in range(width):
                u, v, back_u, back_v = own_u[column], own_v[column], found_u[column], found_v[column]
                miss = (u + back_u) * (u + back_u) + (v + back_v) * (v + back_v)
                lengths = (u * u + v * v) + (back_u * back_u + back_v * back_v)
                trip = EXACT if miss <= exact else CLOSE if miss < allowed + allowed_share * lengths else MISSED
                out[column] = LEFT_FRAME if ends[column] < 0 else trip


@jit
def mark(
    trips: np.ndarray, arrivals: np.ndarray, width: int, height: int, fewest_arrivals: int, masks: np.ndarray
) -> None:
    sums, bests = np.empty(width + 2 * RADIUS, np.int32), np.empty(width + 2 * RADIUS, np.uint8)  # of five rows
    inner_sums, inner_bests = sums[RADIUS:], bests[RADIUS:]
    for n in range(len(trips)):
        for row in range(height):
            sums[:], bests[:] = 0, LEFT_FRAME
            for near in range(row - RADIUS, row + RADIUS + 1):
                inside = min(max(near, 0), height - 1)
                row_arrivals, row_trips = arrivals[n, inside], trips[n, inside]
                for column in range(width):
                    inner_sums[column] += row_arrivals[column]
                for column in range(width):
                    inner_bests[column] = min(inner_bests[column], row_trips[column])
            for edge in range(RADIUS):
                sums[edge], inner_sums[width + edge] = inner_sums[0], inner_sums[width - 1]
                bests[edge], inner_bests[width + edge] = inner_bests[0], inner_bests[width - 1]
            own, out = trips[n, row], masks[n, row]
            for column in range(width):
                arrived, best = sums[column], bests[column]
                for across in range(1, 2 * RADIUS + 1):
                    arrived = np.int32(arrived + sums[column + across])
                    best = min(best, bests[column + across])
                is_hidden = (arrived < np.int32(fewest_arrivals)) | (best >= MISSED)
                out[column] = (own[column] == LEFT_FRAME) | ((own[column] != EXACT) & is_hidden)
