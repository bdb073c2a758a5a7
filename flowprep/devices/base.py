"""What a flow method may ask of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from flowprep.errors import FlowprepError

Array: TypeAlias = Any  # a C-ordered array of the device's array module: NumPy's or CuPy's
Part = TypeVar("Part")


class NoCudaError(FlowprepError):
    """CUDA cannot be used here. The message says why, and what to install."""


class CardUnusableError(NoCudaError):
    """CUDA does not start on this GPU. It may on another."""


class Device(ABC):
    kind: str  # "cpu" or "cuda"
    description: str
    xp: Any  # the array module
    batch_pixels: int  # this many pixels' worth of pairs keep the device busy
    can_deflate = False  # whether it compresses fields itself, which spares the host's cores

    @abstractmethod
    def run(
        self, kernel: str, *args: Any, items: int | tuple[int, ...], block: int = 256, shared_bytes: int = 0
    ) -> None:
        """Run `kernel`, named "file.function": in `kernels/file.cu`, or its twin in `devices/cpu/file.py`.

        Both get the same arguments. CUDA sees arrays as pointers, ints and bools as int, and floats as float.
        It starts at least `items[0]` threads in blocks of `block`, times `items[1:]` along grid y and z.
        Only "tvl1.solve_level" chooses its own launches: see `Level`.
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

    def deflate(self, images: Array, sizes: Array, row_bytes: int) -> Array:
        """Where `can_deflate`: one zlib stream for the first `sizes` bytes of each of (N, bytes) uint8 `images`.

        Bytes are matched with the one before and, unless `row_bytes` is 0, with those a row above. Returns (N, bytes)
        uint8. A row is its stream's length as a little-endian uint32, then the stream.
        """
        raise NotImplementedError
