"""A sliding window of prepared frames, with batches sized to the device's free memory."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from flowprep.devices import Array, Device
from flowprep.errors import FlowprepError
from flowprep.methods import MethodSpec
from flowprep.methods.base import Memo, Workspace

MOST_BATCH_PAIRS = 4096
_MEMORY_SHARE = 0.6  # of the device's free memory, to plan for
_CONSUMER_BYTES_PER_PIXEL = 20  # the previous batch, and what its consumer makes of it, such as its quantised form


class FramesTooLargeError(FlowprepError, MemoryError):
    """The device cannot hold a window of frames of this size."""


class Window:
    """Keeps the latest frames of a stream, prepared for each method. Frames are numbered as they are pushed.

    Parameters
    ----------
    strides : those that pairs will have; a negative one goes backwards
    most_pairs : an upper bound on the batch size

    Attributes
    ----------
    batch_frames : frames to push between solves; all pairs that end in them stay solvable
    """

    def __init__(
        self,
        device: Device,
        methods: Sequence[MethodSpec],
        height: int,
        width: int,
        strides: Collection[int],
        most_pairs: int = MOST_BATCH_PAIRS,
    ) -> None:
        longest = max(map(abs, strides))
        needs = [method.cls.memory_bytes(method.params, height, width) for method in methods]
        slot_bytes = sum(slot for slot, _ in needs)
        pair_bytes = max(pair for _, pair in needs) + _CONSUMER_BYTES_PER_PIXEL * height * width
        free_bytes = device.free_bytes()
        least_bytes = (longest + 2) * slot_bytes + pair_bytes
        if least_bytes > free_bytes:
            raise FramesTooLargeError(
                f"stride {longest} at {width}x{height} needs {least_bytes / 2**30:.1f} GiB on the device, and "
                f"{free_bytes / 2**30:.1f} GiB are free; use a smaller stride, or --short-side on a new store"
            )
        affordable = (_MEMORY_SHARE * free_bytes - longest * slot_bytes) / (pair_bytes + slot_bytes / len(strides))
        useful = -(-device.batch_pixels // (height * width))
        batch_pairs = max(1, min(int(affordable), useful, most_pairs))
        self.batch_frames = max(1, batch_pairs // len(strides))
        self.workspace = Workspace(device, height, width, longest + self.batch_frames, tuple(strides), batch_pairs)
        self.methods = {method.name: method.cls(method.params, self.workspace) for method in methods}
        self.pushed = 0

    def push(self, frames: Mapping[str, Array]) -> None:
        """Append the same 1 to `batch_frames` frames for every method: its name -> its view of them, on the device."""
        memo: Memo = {}
        count = len(next(iter(frames.values())))
        numbers = np.arange(self.pushed, self.pushed + count)
        slots = (numbers % self.workspace.slots).astype(np.int32)
        for name, method in self.methods.items():
            method.prepare(frames[name], slots, memo)
        self.workspace.frame_numbers[slots] = numbers
        self.pushed += count

    def solve(self, name: str, pairs: np.ndarray, memo: Memo) -> Array:
        """(N, 2, H, W) float32 flow on the device for (N, 2) frame numbers, limited to ± the width and height."""
        workspace = self.workspace
        if pairs.min() < max(0, self.pushed - workspace.slots) or pairs.max() >= self.pushed:
            raise IndexError(f"frames {pairs.min()} to {pairs.max()} are not all in the window ending at {self.pushed}")
        flow = self.methods[name].solve(np.ascontiguousarray(pairs % workspace.slots, np.int32), memo)
        items = (-(-workspace.width * workspace.height // 4), len(flow))
        workspace.device.run("correction.limit", flow, workspace.width, workspace.height, items=items)
        return flow
