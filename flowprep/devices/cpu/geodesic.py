"""Twins of kernels/geodesic.cu. `links` is (N, capacity, 4) int32: to, from, the length's bits and the next link."""

import numpy as np

from flowprep.devices.cpu.jit import jit

TOLERANCE, DECAY, FAR = np.float32(1e-6), 0.8, np.float32(1e30)
TO, LENGTH, NEXT = 0, 2, 3


@jit
def _checked(index: int, count: int, least: int = -1) -> int:
    """Every index that is read from memory passes this before it is used. -1 means "none"."""
    if not least <= index < count:
        raise IndexError("EpicFlow's graph of cells holds a bad index")
    return index


@jit
def _sweep(
    cost: np.ndarray, distance: np.ndarray, labels: np.ndarray, stale: np.ndarray, leftwards: bool, upwards: bool
) -> bool:
    (height, width), changed = distance.shape, False
    for row in range(height):
        y = np.uint32(height - 1 - row if upwards else row)
        north, south = np.uint32(y - (y > 0)), np.uint32(y + (y + 1 < height))
        for column in range(width):
            x = np.uint32(width - 1 - column if leftwards else column)
            if not stale[y, x]:
                continue
            west, east = np.uint32(x - (x > 0)), np.uint32(x + (x + 1 < width))
            a, b = min(distance[y, west], distance[y, east]), min(distance[north, x], distance[south, x])
            old, c, gap = distance[y, x], cost[y, x], abs(a - b)
            lowered = min(a, b) + c if gap >= c else np.float32(0.5) * (a + b + np.sqrt((c + c) * c - gap * gap))
            if lowered < old and labels[y, x] < 0:
                distance[y, x] = lowered
                if old - lowered > TOLERANCE:
                    stale[y, west] = stale[y, east] = stale[north, x] = stale[south, x] = 1
                    changed = True
            stale[y, x] = 0
    return changed


def march(
    cost: np.ndarray,
    pairs: np.ndarray,
    matches: np.ndarray,
    columns: int,
    rows: int,
    origin: int,
    step: int,
    distance: np.ndarray,
    labels: np.ndarray,
    stale: np.ndarray,
    width: int,
    height: int,
) -> None:
    distance[:], labels[:], stale[:] = FAR, -1, 1
    for pair, slot in enumerate(pairs[:, 0]):
        points = np.flatnonzero(matches[pair, 2] > 0)
        y, x = origin + points // columns * step, origin + points % columns * step
        distance[pair, y, x], labels[pair, y, x] = cost[slot, y, x], points
        sweep = 0
        while _sweep(cost[slot], distance[pair], labels[pair], stale[pair], bool(sweep + 1 & 2), bool(sweep & 2)):
            sweep += 1


@jit
def descend(distance: np.ndarray, labels: np.ndarray, width: int, height: int) -> None:
    path = np.empty((width * height, 2), np.int32)
    for pair in range(len(labels)):
        heights, owners = distance[pair], labels[pair]
        for start_y in range(height):
            for start_x in range(width):
                x, y, length = start_x, start_y, 0
                while owners[y, x] < 0:
                    path[length, 0], path[length, 1] = x, y
                    length += 1
                    lowest, to_x, to_y = heights[y, x], x, y
                    for i, j in (
                        (x, max(y - 1, 0)),
                        (max(x - 1, 0), y),
                        (min(x + 1, width - 1), y),
                        (x, min(y + 1, height - 1)),
                    ):
                        if heights[j, i] < lowest:
                            lowest, to_x, to_y = heights[j, i], i, j
                    if to_x == x and to_y == y:
                        break
                    x, y = to_x, to_y
                for k in range(length):
                    owners[path[k, 1], path[k, 0]] = owners[y, x]


@jit
def join_cells(
    distance: np.ndarray,
    labels: np.ndarray,
    width: int,
    height: int,
    heads: np.ndarray,
    points: int,
    links: np.ndarray,
    capacity: int,
) -> None:
    for pair in range(len(labels)):
        table, lengths, used = links[pair], links[pair].view(np.float32), 0
        for y in range(height):
            for x in range(width):
                for i, j in ((min(x + 1, width - 1), y), (x, min(y + 1, height - 1))):
                    one, other = _checked(labels[pair, y, x], points), _checked(labels[pair, j, i], points)
                    if one == other or one < 0 or other < 0:
                        continue
                    for source, target in ((one, other), (other, one)):
                        slot = heads[pair, source]
                        while _checked(slot, capacity) >= 0 and table[slot, TO] != target:
                            slot = table[slot, NEXT]
                        if slot < 0:
                            slot, used = _checked(used, capacity), used + 1
                            table[slot, TO], table[slot, NEXT], lengths[slot, LENGTH] = target, heads[pair, source], FAR
                            heads[pair, source] = slot
                        lengths[slot, LENGTH] = min(lengths[slot, LENGTH], distance[pair, y, x] + distance[pair, j, i])


@jit
def _nearest(heads: np.ndarray, links: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """(points, most) each: every match's nearest, itself first, and their distances; FAR where there are fewer."""
    points, lengths = len(heads), links.view(np.float32)
    found, distances = np.empty((points, most), np.int32), np.empty((points, most), np.float32)
    listed_for = np.empty(points, np.int32)  # the source in whose list a match is
    known = np.empty(points, np.float32)  # and its distance there
    for source in range(points):
        listed_for[source] = -1
    for source in range(points):
        match, distance, count = found[source], distances[source], 1
        for k in range(most):
            match[k], distance[k] = source, FAR
        distance[0], listed_for[source], known[source] = 0, source, 0
        for settled in range(most - 1):
            slot = heads[match[settled]] if settled < count else -1
            while _checked(slot, len(links)) >= 0:
                to = _checked(links[slot, TO], points, 0)
                length, slot = distance[settled] + lengths[slot, LENGTH], links[slot, NEXT]
                if listed_for[to] == source:
                    if length >= known[to]:
                        continue
                    place = settled + 1
                    while match[place] != to:
                        place += 1
                elif count < most:
                    place, count = count, count + 1
                elif length < distance[most - 1] or (length == distance[most - 1] and to < match[most - 1]):
                    place = most - 1
                    listed_for[match[place]] = -1
                else:
                    continue
                while place > settled + 1:
                    before = np.uint32(place - 1)
                    if length > distance[before] or (length == distance[before] and to > match[before]):
                        break
                    match[np.uint32(place)], distance[np.uint32(place)] = match[before], distance[before]
                    place -= 1
                match[place], distance[place], listed_for[to], known[to] = to, length, source, length
    return found, distances


def _weighted_nearest(heads: np.ndarray, links: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    found, distances = _nearest(heads, links, most)
    return found, (np.exp(-DECAY * np.minimum(distances, 100)) + 1e-8) * (distances < FAR)


def keep_supported(
    matches: np.ndarray,
    heads: np.ndarray,
    points: int,
    links: np.ndarray,
    capacity: int,
    most: int,
    agreement: np.float32,
    least_share: np.float32,
    kept: np.ndarray,
) -> None:
    kept[:] = matches
    for pair, (u, v, weight) in enumerate(kept.reshape(-1, 3, points)):
        found, weights = (array[:, 1:] for array in _weighted_nearest(heads[pair], links[pair], most))
        agrees = (u[found] - u[:, None]) ** 2 + (v[found] - v[:, None]) ** 2 < agreement**2
        total = weights.sum(axis=1)
        weight *= (total > 0) & ((weights * agrees).sum(axis=1) >= least_share * total)


def fit(
    matches: np.ndarray,
    heads: np.ndarray,
    points: int,
    links: np.ndarray,
    capacity: int,
    most: int,
    columns: int,
    step: int,
    ridge: np.float32,
    models: np.ndarray,
) -> None:
    row, column = np.divmod(np.arange(points), columns)
    for pair, (u, v, _) in enumerate(matches.reshape(-1, 3, points)):
        found, weights = _weighted_nearest(heads[pair], links[pair], most)
        own = np.stack([step * column, step * row, np.ones(points), u, v], axis=1)
        samples = own.take(found, axis=0)
        samples -= own[:, None] * (1, 1, 0, 0, 0)
        samples *= weights[..., None]
        sums = samples[..., :3].transpose(0, 2, 1) @ samples
        sums[:, (0, 1), (0, 1)] += ridge * sums[:, 2, 2:3]
        models[pair] = np.linalg.solve(sums[..., :3], sums[..., 3:]).transpose(0, 2, 1)


@jit
def paint(
    models: np.ndarray,
    labels: np.ndarray,
    columns: int,
    rows: int,
    origin: int,
    step: int,
    flow: np.ndarray,
    width: int,
    height: int,
) -> None:
    for pair in range(len(labels)):
        for y in range(height):
            for x in range(width):
                label = _checked(labels[pair, y, x], columns * rows)
                dx, dy = x - origin - label % columns * step, y - origin - label // columns * step
                for axis in range(2):
                    slopes = models[pair, label, axis, 0] * dx + models[pair, label, axis, 1] * dy
                    flow[pair, axis, y, x] = slopes + models[pair, label, axis, 2] if label >= 0 else 0
