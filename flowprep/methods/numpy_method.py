"""The base of methods that run on the host's cores, whatever the device."""

from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import cv2
import numpy as np

from flowprep.devices import Array
from flowprep.devices.hardware import count_cores
from flowprep.errors import FlowprepError
from flowprep.methods.base import Memo, Method, Params, Workspace


class NumpyMethod(Method):
    """A flow method that is a function of two NumPy frames. Define `flow`, which several threads call at once.

    Attributes
    ----------
    colour : whether frames are RGB. By default they are grey
    params : the first of `presets`, with the user's changes
    """

    presets: ClassVar[dict[str, Any]] = {"default": Params()}

    @abstractmethod
    def flow(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """(H, W, 2) flow (u, v) in pixels, between two read-only uint8 frames: (H, W) grey or (H, W, 3) RGB.

        NaN is stored as 0.
        """

    @classmethod
    def memory_bytes(cls, params: Any, height: int, width: int) -> tuple[int, int]:
        pixels = height * width
        return (3 if cls.colour else 1) * pixels, 32 * pixels  # the result, and a share of the threads' scratch

    @classmethod
    def seconds_per_megapixel(cls, params: Any, device_kind: str) -> float:
        """Roughly what a pair costs one CPU core or, beside a GPU, all of them. It only sizes tasks and estimates."""
        return 1 / (count_cores() if device_kind == "cuda" else 1)

    def __init__(self, params: Any, workspace: Workspace) -> None:
        super().__init__(params, workspace)
        channels = (3,) if self.colour else ()
        self._frames = np.empty((workspace.slots, workspace.height, workspace.width, *channels), np.uint8)
        self._threads = getattr(self.device, "threads", None) or count_cores()

    def prepare(self, frames: Array, slots: np.ndarray, memo: Memo) -> None:
        self._frames[slots] = self.device.download(frames)

    def solve(self, pairs: np.ndarray, memo: Memo) -> Array:
        height, width = self.workspace.height, self.workspace.width
        result = np.empty((len(pairs), 2, height, width), np.float32)
        frames = self._frames.view()
        frames.flags.writeable = False  # other pairs need them

        def solve_one(pair: np.ndarray, out: np.ndarray) -> None:
            flow = np.asarray(self.flow(frames[pair[0]], frames[pair[1]]))
            if flow.shape != (height, width, 2):
                raise FlowprepError(
                    f"{type(self).__name__}.flow returns shape {flow.shape}; it must return {(height, width, 2)}"
                )
            out[...] = flow.transpose(2, 0, 1)
            cv2.patchNaNs(out.reshape(-1, width), 0)

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(solve_one, pairs, result))
        return self.device.upload(result)
