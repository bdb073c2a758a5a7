"""Twins of kernels/cuts.cu."""

import numpy as np

from flowprep.devices.cpu.jit import jit

COLUMNS, ROWS = 32, 24
REACH_X, REACH_Y = 12, 9
SHIFTS_X, SHIFTS_Y = 2 * REACH_X + 1, 2 * REACH_Y + 1
ORDINARY, REPEAT, CUT, IDENTICAL = range(4)
_SHIFTS_AT_ONCE = 32  # SHIFTS_X, rounded up to whole vectors


@jit
def shrink(frames: np.ndarray, previous: np.ndarray, width: int, height: int, cells: np.ndarray) -> None:
    sums = np.empty((3, width), np.int32)  # down each column of one row of cells
    old_sums, new_sums, gap_sums = sums[0], sums[1], sums[2]
    for n in range(len(frames)):
        before = frames[n - 1] if n else previous
        for row in range(ROWS):
            top = row * height // ROWS
            bottom = max((row + 1) * height // ROWS, top + 1)
            sums[:] = 0
            for y in range(top, bottom):
                old, now = before[y], frames[n, y]
                for x in range(width):
                    old_sums[x] += old[x]
                    new_sums[x] += now[x]
                    gap_sums[x] += max(old[x], now[x]) - min(old[x], now[x])
            for column in range(COLUMNS):
                left = column * width // COLUMNS
                right = max((column + 1) * width // COLUMNS, left + 1)
                area = np.float32((right - left) * (bottom - top))
                old_sum = new_sum = gap_sum = 0
                for x in range(left, right):
                    old_sum, new_sum, gap_sum = old_sum + old_sums[x], new_sum + new_sums[x], gap_sum + gap_sums[x]
                cells[n, 0, row, column] = np.float32(old_sum) / area
                cells[n, 1, row, column] = np.float32(new_sum) / area
                cells[n, 2, row, column] = np.float32(gap_sum) / area


@jit
def _find_edges(thumbnail: np.ndarray, flat: np.float32) -> np.ndarray:
    edges = np.empty((2, ROWS, COLUMNS), np.float32)
    column_sums, row_sums = np.zeros(COLUMNS, np.float32), np.zeros(ROWS, np.float32)
    for y in range(ROWS):
        for x in range(COLUMNS):
            dx = thumbnail[y, min(x + 1, COLUMNS - 1)] - thumbnail[y, max(x - 1, 0)]
            dy = thumbnail[min(y + 1, ROWS - 1), x] - thumbnail[max(y - 1, 0), x]
            length = np.sqrt(dx * dx + dy * dy + flat * flat)
            edges[0, y, x], edges[1, y, x] = dx / length, dy / length
            column_sums[x] += dx / length
            row_sums[y] += dy / length
    for y in range(ROWS):
        for x in range(COLUMNS):
            edges[0, y, x] -= column_sums[x] / np.float32(ROWS)
            edges[1, y, x] -= row_sums[y] / np.float32(COLUMNS)
    return edges


@jit
def _dot(one: np.ndarray, other: np.ndarray) -> float:
    total = 0.0
    for a, b in zip(one.ravel(), other.ravel()):
        total += a * b
    return total


@jit
def _correlate(old: np.ndarray, now: np.ndarray) -> np.ndarray:
    """(4, SHIFTS_Y, _SHIFTS_AT_ONCE): how well each quarter fits at each shift."""
    padded = np.zeros((2, ROWS, COLUMNS + _SHIFTS_AT_ONCE), np.float32)
    for y in range(ROWS):
        for x in range(COLUMNS):
            padded[0, y, REACH_X + x], padded[1, y, REACH_X + x] = old[0, y, x], old[1, y, x]
    fits = np.zeros((4, SHIFTS_Y, _SHIFTS_AT_ONCE), np.float32)
    for y in range(ROWS):
        for dy in range(max(-REACH_Y, -y), min(REACH_Y + 1, ROWS - y)):
            for x in range(COLUMNS):
                sums = fits[2 * (2 * y // ROWS) + 2 * x // COLUMNS, dy + REACH_Y]
                across, down = padded[0, y + dy, x:], padded[1, y + dy, x:]
                own_across, own_down = now[0, y, x], now[1, y, x]
                for shift in range(_SHIFTS_AT_ONCE):
                    sums[shift] += own_across * across[shift] + own_down * down[shift]
    return fits


@jit
def _best_near(fits: np.ndarray, x: int, y: int) -> np.float32:
    best = fits[y, x]
    for row in range(max(y - 1, 0), min(y + 2, SHIFTS_Y)):
        for column in range(max(x - 1, 0), min(x + 2, SHIFTS_X)):
            best = max(best, fits[row, column])
    return best


@jit
def _are_alike(thumbnails: np.ndarray, flat: np.float32, least_likeness: np.float32) -> bool:
    old, now = _find_edges(thumbnails[0], flat), _find_edges(thumbnails[1], flat)
    old_squares, new_squares = _dot(old, old), _dot(now, now)
    enough = least_likeness * np.sqrt(old_squares * new_squares)
    if _dot(old, now) > enough or max(old_squares, new_squares) < 1:
        return True
    fits = _correlate(old, now)
    for y in range(SHIFTS_Y):
        for x in range(SHIFTS_X):
            fit = 0.0
            for quarter in range(4):
                fit += _best_near(fits[quarter], x, y)
            if fit > enough:
                return True
    return False


@jit
def classify(
    cells: np.ndarray,
    most_repeat_gap: np.float32,
    least_cut_gap: np.float32,
    flat: np.float32,
    least_likeness: np.float32,
    first_slot: int,
    slots: int,
    changes: np.ndarray,
) -> None:
    for n in range(len(cells)):
        own = cells[n]
        changed_cells, pixel_gap, gap = 0, 0.0, 0.0
        for y in range(ROWS):
            for x in range(COLUMNS):
                pixel_gap += own[2, y, x]
                changed_cells += own[2, y, x] > most_repeat_gap
                gap += abs(own[1, y, x] - own[0, y, x])
        change = ORDINARY if changed_cells else REPEAT
        if pixel_gap == 0:
            change = IDENTICAL
        if gap >= least_cut_gap * ROWS * COLUMNS and not _are_alike(own, flat, least_likeness):
            change = CUT
        changes[(first_slot + n) % slots] = change
