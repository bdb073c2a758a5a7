"""What a flow method may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from flowprep.errors import FlowprepError

Array: TypeAlias = Any  # a C-ordered array of the device's array module: NumPy's or CuPy's
Part = TypeVar("Part")

BORDER = 4  # replicated pixels around each pyramid image; kernels/sample.cuh has the same constant


class NoCudaError(FlowprepError):
    """CUDA cannot be used here. The message says why, and what to install."""


class Level(NamedTuple):
    """The work on one TV-L1 pyramid level."""

    width: int
    height: int
    warps: int
    iterations: int
    mask_outside: bool
    lambda_theta: float
    theta: float
    tau_over_theta: float
    tolerance: float  # ε² × area; 0 turns the stop test off
    zoom: float  # what the coarser level's flow is multiplied by


class Device(ABC):
    kind: str  # "cpu" or "cuda"
    description: str
    xp: Any  # the array module
    batch_pixels: int  # this many pixels' worth of pairs keep the device busy

    @abstractmethod
    def run(
        self, kernel: str, *args: Any, items: int | tuple[int, ...], block: int = 256, shared_bytes: int = 0
    ) -> None:
        """Run `kernel`, named "file.function": in `kernels/file.cu`, or its twin in `devices/cpu/file.py`.

        Both get the same arguments. CUDA sees arrays as pointers, ints and bools as int, and floats as float.
        It starts at least `items[0]` threads in blocks of `block`, times `items[1:]` along grid y and z.
        """

    @abstractmethod
    def solve_level(self, level: Level, images: Array, pairs: Array, coarse: Array, flow: Array) -> None:
        """Solve one TV-L1 level. Call it inside `in_parallel`.

        Parameters
        ----------
        images : (slots, height + 2 BORDER, width + 2 BORDER) float32
        pairs : (N, 2) int32, slots of the first and second frame
        coarse : (N, 2, h, w) float32, the coarser level's flow; h = w = 0 starts from zero
        flow : (N, 2, height, width) float32, written
        """

    @abstractmethod
    def split(self, count: int, pixels: int) -> list[slice]:
        """Cut `count` independent items of `pixels` pixels each into parts for `in_parallel`."""

    @abstractmethod
    def in_parallel(self, work: Callable[[Part], None], parts: Sequence[Part]) -> None:
        """Call `work` on every part, on the CPU on several threads. A part may be run twice."""

    @abstractmethod
    def upload(self, array: Any) -> Array:
        """`array` on this device in C order. It is not copied if it is there already."""

    @abstractmethod
    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        """Start copying `array` to the host. Any thread may call the result, which waits for the copy."""

    def download(self, array: Array) -> np.ndarray:
        return self.download_later(array)()

    @abstractmethod
    def free_bytes(self) -> int:
        """Memory that new arrays can still take."""

    def release_memory(self, spare_bytes: int = 0) -> None:  # noqa: B027
        """Give cached, unused blocks back to the driver, if they come to more than `spare_bytes`."""


def slices(count: int, size: int) -> list[slice]:
    """Consecutive slices of at most `size` that cover `count` items."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
