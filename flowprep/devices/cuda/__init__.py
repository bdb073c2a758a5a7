"""The CUDA device: it launches the kernels in `kernels/` through a runtime."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from flowprep.devices.base import Array, Device, Part
from flowprep.devices.cuda import runtime as runtimes
from flowprep.devices.cuda.deflate import deflate
from flowprep.devices.cuda.tvl1 import LevelSolver


def open_cuda() -> "CudaDevice":
    """The current GPU. Raises NoCudaError."""
    return _device_of(runtimes.open_runtime())


@cache
def _device_of(runtime: runtimes.Runtime) -> "CudaDevice":
    return CudaDevice(runtime)


class CudaDevice(Device):
    kind = "cuda"
    can_deflate = True

    def __init__(self, runtime: runtimes.Runtime, *, use_resident: bool = True) -> None:
        self.runtime, self.xp, self.description = runtime, runtime.xp, runtime.name
        self.batch_pixels = runtime.limits.processors * 400_000
        self.levels = LevelSolver(runtime, use_resident)

    def run(
        self, kernel: str, *args: Any, items: int | tuple[int, ...], block: int = 256, shared_bytes: int = 0
    ) -> None:
        if kernel == "tvl1.solve_level":
            self.levels.solve(*args)
            return
        threads, *rest = items if isinstance(items, tuple) else (items,)
        if threads and all(rest):
            grid = (-(-threads // block), *rest)
            self.runtime.launch(kernel, grid, block, [_argument(kernel, arg) for arg in args], shared_bytes)

    def split(self, count: int, pixels: int) -> list[slice]:
        return [slice(0, count)]

    def in_parallel(self, work: Callable[[Part], None], parts: Sequence[Part]) -> None:
        for part in parts:
            work(part)
        if self.levels.has_stalled():
            warnings.warn(
                "the GPU did not run a pair's blocks together, as under MPS limits; using the slower tiled kernel",
                RuntimeWarning,
                stacklevel=2,
            )
            for part in parts:
                work(part)

    def upload(self, array: Any) -> Array:
        return self.xp.asarray(array, order="C")

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        return self.runtime.download_later(array)

    def free_bytes(self) -> int:
        return self.runtime.free_bytes()

    def release_memory(self, spare_bytes: int = 0) -> None:
        self.runtime.release_memory(spare_bytes)

    def deflate(self, images: Array, sizes: Array, row_bytes: int) -> Array:
        return deflate(self, images, sizes, row_bytes)


def _argument(kernel: str, arg: Any) -> Any:
    if isinstance(arg, int):
        return np.int32(arg)
    if isinstance(arg, float):
        return np.float32(arg)
    if not arg.flags.c_contiguous:
        raise ValueError(f"{kernel} was given an array that is not in C order")
    return arg
