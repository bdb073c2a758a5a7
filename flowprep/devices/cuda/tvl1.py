"""Launching one TV-L1 level: on the resident kernel if the device can hold a pair, else on the tiled one."""

import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flowprep.devices.base import Array
from flowprep.devices.cuda.runtime import Runtime
from flowprep.devices.level import Level
from flowprep.slicing import slices

ROWS, HALO = 3, 4  # as in kernels/tvl1_tile.cuh and kernels/tvl1_tiled.cu
_MOST_THREADS = 512
_TILE_LANES = _TILE_GROUPS = 16
_TILED_SCRATCH_BYTES = 1 << 30
_FIXED, _CONVERGING = "tvl1_resident.fixed_level", "tvl1_resident.converging_level"
_LEVEL = np.dtype(
    [(name, {int: "i4", bool: "?", float: "f4"}[kind]) for name, kind in Level.__annotations__.items()]
    + [(name, "i4") for name in ("coarse_width", "coarse_height", "lanes", "groups")]
    + [("coarse_per_x", "f4"), ("coarse_per_y", "f4")]
)


class Bands(NamedTuple):
    """A pair as `blocks` blocks of `groups` rows of `lanes` threads."""

    lanes: int
    groups: int
    blocks: int


def _threads(lanes: int, groups: int) -> int:
    return -(-lanes * groups // 32) * 32


def _shared_bytes(lanes: int, groups: int) -> int:
    planes, edge, scratch = 32 * (72 * ROWS + 32), 1024, 76
    return _threads(lanes, groups) // 32 * planes + -(-lanes // 32) * edge + scratch


def _describe(level: Level, coarse: Array, lanes: int, groups: int) -> Any:
    height, width = coarse.shape[2:]
    return np.array((*level, width, height, lanes, groups, width / level.width, height / level.height), _LEVEL)[()]


class LevelSolver:
    patience = 1 << 21  # polls of global memory that one wait may take: about a second

    def __init__(self, runtime: Runtime, use_resident: bool) -> None:
        self.runtime, self.xp = runtime, runtime.xp
        self.use_resident = use_resident
        self.choose_bands = cache(self._choose_bands)
        self._local = threading.local()

    def solve(self, level: Level, images: Array, pairs: Array, coarse: Array, flow: Array) -> None:
        if not level.median:
            self._run_warps(level, images, pairs, coarse, flow)
            return
        unfiltered = self.xp.empty_like(flow)
        self._run_warps(level, images, pairs, coarse, unfiltered)
        grid = (-(-level.width * level.height // 256), 2 * len(pairs))
        self.runtime.launch(
            "median.median", grid, 256, (unfiltered, flow, np.int32(level.width), np.int32(level.height)), 0
        )

    def _run_warps(self, level: Level, images: Array, pairs: Array, coarse: Array, flow: Array) -> None:
        bands = self.choose_bands(level.width, level.height) if self.use_resident else None
        if bands:
            self._solve_resident(level, bands, images, pairs, coarse, flow)
            return
        for part in slices(len(pairs), max(1, _TILED_SCRATCH_BYTES // (60 * level.width * level.height))):
            self._solve_tiled(level, images, pairs[part], coarse[part], flow[part])

    def stall_flag(self) -> Array | None:
        """(1,) int32, set once one of this thread's resident launches has given up waiting. None before the first."""
        return getattr(self._local, "flag", None)

    def has_stalled(self) -> bool:
        """Wait for this thread's resident launches. If one gave up waiting, use the tiled kernel from now on."""
        flag = self._local.__dict__.pop("flag", None)
        stalled = flag is not None and bool(self.runtime.download_later(flag)()[0])
        self.use_resident &= not stalled
        return stalled

    def _choose_bands(self, width: int, height: int) -> Bands | None:
        """The shape that takes the least of the device per pair."""
        lanes, limits = -(-width // 4), self.runtime.limits
        costs = {}
        for groups in range(1, min(_MOST_THREADS // lanes, -(-height // ROWS)) + 1):
            if _shared_bytes(lanes, groups) > limits.shared_bytes_per_block:
                break
            count = -(-height // (groups * ROWS))
            blocks = self.runtime.blocks_per_processor(_FIXED, _threads(lanes, groups), _shared_bytes(lanes, groups))
            if count <= blocks * limits.processors:
                # Only whole pairs make progress. The other two factors were fitted to timings on an H200.
                at_once = blocks * limits.processors // count
                mail = 1 + (count > 1) * 0.3 / groups
                alone = 1.08 if blocks == 1 else 1  # nothing else runs while a lone block waits at a barrier
                costs[Bands(lanes, groups, count)] = mail * alone / at_once
        return min(costs, key=costs.__getitem__, default=None)

    def _solve_resident(
        self, level: Level, bands: Bands, images: Array, pairs: Array, coarse: Array, flow: Array
    ) -> None:
        lanes, groups, count = bands
        blocks = len(pairs) * count
        post = self.xp.zeros((1 + blocks * (2 + 6 * _threads(lanes, 1) * (count > 1)), 4), np.float32)
        if not hasattr(self._local, "flag"):
            self._local.flag = self.xp.zeros(1, np.int32)
        described = _describe(level, coarse, lanes, groups)
        args = (
            described,
            np.int32(count),
            images,
            pairs,
            coarse,
            flow,
            post,
            np.int32(self.patience),
            self._local.flag,
        )
        kernel = _CONVERGING if level.tolerance else _FIXED
        self.runtime.launch(kernel, (blocks,), _threads(lanes, groups), args, _shared_bytes(lanes, groups))

    def _solve_tiled(self, level: Level, images: Array, pairs: Array, coarse: Array, flow: Array) -> None:
        xp, count, pitch = self.xp, len(pairs), -(-level.width // 4) * 4
        lanes, groups = _TILE_LANES, _TILE_GROUPS
        across = max(1, -(-(level.width - 2 * HALO) // (4 * lanes - 2 * HALO)))
        tiles = across * max(1, -(-(level.height - 2 * HALO) // (ROWS * groups - 2 * HALO)))
        state = xp.empty((2, count, 6, level.height, pitch), np.float32)
        data = xp.empty((count, 3, level.height, pitch), np.float32)
        progress, changes = xp.zeros((count, 5), np.int32), xp.empty((count, tiles), np.float32)
        described, pixel_blocks = _describe(level, coarse, lanes, groups), -(-pitch * level.height // 256)

        def launch(name: str, *args: Any, blocks: int = pixel_blocks, threads: int = 256, shared: int = 0) -> None:
            args = tuple(np.int32(arg) if isinstance(arg, int) else arg for arg in args)
            self.runtime.launch(f"tvl1_tiled.{name}", (blocks, count), threads, (described, *args), shared)

        launch("start", coarse, state)
        # A launch runs HALO iterations, or fewer if the stop test falls due, which it does at most every second one.
        most_launches = -(-level.iterations // (2 if level.tolerance else HALO))
        for warp in range(level.warps):
            launch("linearise", images, pairs, state, progress, data)
            for number in range(most_launches):
                args = (warp + number > 0, across, state, data, progress, changes)
                launch("iterate", *args, blocks=tiles, threads=lanes * groups, shared=_shared_bytes(lanes, groups))
                launch("advance", tiles, changes, progress, blocks=1, threads=32)
                if level.tolerance and number % 8 == 7 and not self.runtime.download_later(progress)()[:, 0].any():
                    break
        launch("finish", state, progress, flow)
