"""Each slot's image pyramid, and solving pairs of them from coarse to fine."""

import math
from collections.abc import Sequence

import numpy as np

from flowprep.devices import Array
from flowprep.devices.level import Level
from flowprep.methods.base import Workspace
from flowprep.methods.tvl1.params import TrackParams, TvL1Params


class Pyramids:
    """`images[k]` is (slots, *levels[k].image_shape) float32. Level 0 is the finest."""

    def __init__(self, params: TvL1Params, workspace: Workspace) -> None:
        self.params, self.device = params, workspace.device
        self.levels = params.levels(workspace.height, workspace.width)
        # A spare slot, because vector loads on the CPU reach a few floats past the last image.
        shapes = [(workspace.slots + 1, *level.image_shape) for level in self.levels]
        self.images = [self.device.xp.empty(shape, np.float32)[:-1] for shape in shapes]

    def build(self, frames: Array, slots: np.ndarray) -> None:
        """Put the pyramids of (N, H, W) uint8 `frames` into `slots`."""
        on_device = self.device.upload(slots)

        def build_part(part: slice) -> None:
            self._fill_finest(frames[part], on_device[part])
            for index in range(1, len(self.levels)):
                self._fill_coarser(index, on_device[part])

        self.device.in_parallel(build_part, self.device.split(len(slots), frames[0].size))

    def solve_all(self, pairs: np.ndarray, flow: Array) -> None:
        """Solve (N, 2) slots, given on the host, on every level into (N, 2, H, W) `flow`."""
        on_device = self.device.upload(pairs)

        def solve_part(part: slice) -> None:
            self.solve(on_device[part], self.levels, flow[part])

        self.device.in_parallel(solve_part, self.device.split(len(pairs), flow[0, 0].size))

    def solve(self, pairs: Array, levels: Sequence[Level], flow: Array) -> None:
        """Inside `in_parallel`: solve (N, 2) slots on the pyramid's coarsest `levels`. `flow` gets the finest."""
        xp = self.device.xp
        coarse = xp.empty((len(pairs), 2, 0, 0), np.float32)
        for level, images in zip(levels[::-1], self.images[::-1]):
            finer = flow if level is levels[0] else xp.empty((len(pairs), 2, level.height, level.width), np.float32)
            self.device.run("tvl1.solve_level", level, images, pairs, coarse, finer, items=len(pairs))
            coarse = finer

    def _fill_finest(self, frames: Array, slots: Array) -> None:
        level, images = self.levels[0], self.images[0]
        arguments = (frames, slots, images, level.width, level.height)
        items = (math.prod(level.image_shape), len(slots))
        if isinstance(self.params, TrackParams):
            neighbour = math.exp(-0.5 / self.params.blur**2)
            self.device.run("pyramid.blur", *arguments, neighbour / (1 + 2 * neighbour), items=items)
        else:
            self.device.run("pyramid.widen", *arguments, items=items)

    def _fill_coarser(self, index: int, slots: Array) -> None:
        finer, level = self.levels[index - 1 : index + 1]
        source = (self.images[index - 1], finer.width, finer.height)
        target = (slots, self.images[index], level.width, level.height)
        items = (math.prod(level.image_shape), len(slots))
        if level.centred:
            self.device.run("pyramid.shrink_by_area", *source, *target, items=items)
        else:
            self.device.run("pyramid.shrink", *source, *target, level.zoom, items=items)
