"""Following each pixel through consecutive frames.

A *step* is the flow from a frame to the next one, or backwards to the one before. A *chain* is the sum of the
steps that a pixel meets on its way. Both are kept at the size of one pyramid level, in the slot of the frame
that they start from.
"""

from itertools import pairwise

import numpy as np

from flowprep.devices import Array
from flowprep.devices.level import Level
from flowprep.methods.base import Workspace
from flowprep.methods.planes import resize_flow
from flowprep.methods.tvl1.pyramids import Pyramids
from flowprep.slicing import slices


class Chains:
    """The steps and chains in one `direction`: 1 or -1. What is kept saves work, and never changes a result."""

    def __init__(self, direction: int, level: Level, workspace: Workspace, pyramids: Pyramids) -> None:
        self.direction, self.level, self.workspace, self.pyramids = direction, level, workspace, pyramids
        self.device = workspace.device
        self.field_shape = (2, level.height, level.width)
        self.steps = self.device.xp.empty((workspace.slots, *self.field_shape), np.float32)
        self._stepped_from = np.full(workspace.slots, -1)  # the frame whose step each slot holds
        # A chain is kept only if a longer stride will carry it on.
        self._lengths = sorted(stride * direction for stride in workspace.strides if stride * direction > 1)
        kept_slots = workspace.slots if len(self._lengths) > 1 else 0
        self._kept = self.device.xp.empty((kept_slots, *self.field_shape), np.float32)
        self._kept_from = np.full(workspace.slots, -1)
        self._kept_length = np.zeros(workspace.slots, np.int32)

    def solve_steps(self, slots: np.ndarray, flow: Array) -> None:
        """Write the full-size steps from `slots` to `flow`, and keep them."""
        pairs = np.stack([slots, (slots + self.direction) % self.workspace.slots], axis=1)
        self.pyramids.solve_all(pairs.astype(np.int32), flow)
        on_device = self.device.upload(slots)

        def keep(part: slice) -> None:
            self.steps[on_device[part]] = resize_flow(self.device, flow[part], self.level.width, self.level.height)

        self.device.in_parallel(keep, self.device.split(len(slots), flow[0, 0].size))
        self._stepped_from[slots] = self.workspace.frame_numbers[slots]

    def follow(self, slots: np.ndarray, lengths: np.ndarray) -> Array:
        """(N, 2, h, w): the chain of `lengths[n]` steps from each of `slots`."""
        self._solve_missing_steps(slots, lengths)
        chains = self.device.xp.empty((len(slots), *self.field_shape), np.float32)
        for length, rows in equal_runs(lengths):
            self._follow_equally_far(slots[rows], length, chains[rows])
        return chains

    def _solve_missing_steps(self, slots: np.ndarray, lengths: np.ndarray) -> None:
        workspace = self.workspace
        is_missing = np.zeros(workspace.slots, bool)
        for length, rows in equal_runs(lengths):
            is_missing[(slots[rows, None] + self.direction * np.arange(length)) % workspace.slots] = True
        is_missing &= self._stepped_from != workspace.frame_numbers
        missing = np.flatnonzero(is_missing)
        for part in slices(len(missing), workspace.batch_pairs):
            shape = (part.stop - part.start, 2, workspace.height, workspace.width)
            self.solve_steps(missing[part], self.device.xp.empty(shape, np.float32))

    def _follow_equally_far(self, slots: np.ndarray, length: int, chains: Array) -> None:
        frames, level = self.workspace.frame_numbers[slots], self.level
        can_go_on = (self._kept_from[slots] == frames) & (self._kept_length[slots] < length)
        steps_done = np.where(can_go_on, self._kept_length[slots], 0)
        origins = self.device.upload(np.stack([slots, steps_done], axis=1).astype(np.int32))
        ring = (self.steps, self._kept, self.workspace.slots, self.direction)
        pixels = level.width * level.height

        def follow_part(part: slice) -> None:
            arguments = (*ring, origins[part], length, level.width, level.height, chains[part])
            self.device.run("tracking.follow", *arguments, items=(pixels, part.stop - part.start))

        self.device.in_parallel(follow_part, self.device.split(len(slots), pixels))
        if length < self._lengths[-1]:
            self._kept[origins[:, 0]] = chains
            self._kept_from[slots], self._kept_length[slots] = frames, length


def equal_runs(values: np.ndarray) -> list[tuple[int, slice]]:
    """Each run of equal `values`: its value, and where it lies."""
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
    return [(int(values[start]), slice(start, stop)) for start, stop in pairwise(edges)]
