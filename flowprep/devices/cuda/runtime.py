"""The seam between the CUDA device and CuPy. Tests put the CPU emulator in its place."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from flowprep.devices.base import Array, CardUnusableError, NoCudaError
from flowprep.devices.caches import go_without_an_unwritable_cupy_cache
from flowprep.devices.cuda.sources import load_source
from flowprep.devices.hardware import OLDEST_CUPY, visible_gpus

_TAKEN_STATUSES = (2, 46)  # cudaErrorMemoryAllocation, cudaErrorDevicesUnavailable


class Limits(NamedTuple):
    processors: int
    shared_bytes_per_block: int


class Runtime(Protocol):
    xp: Any
    name: str
    card_id: str  # tells this card from others of its name
    limits: Limits

    def __hash__(self) -> int: ...

    def launch(
        self, kernel: str, grid: tuple[int, ...], block: int, args: Sequence[Any], shared_bytes: int
    ) -> None: ...
    def blocks_per_processor(self, kernel: str, block: int, shared_bytes: int) -> int: ...
    def download_later(self, array: Array) -> Callable[[], np.ndarray]: ...
    def free_bytes(self) -> int: ...
    def release_memory(self, spare_bytes: int) -> None: ...


def open_runtime() -> Runtime:
    """The runtime of the current GPU."""
    go_without_an_unwritable_cupy_cache()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what CuPy warns of at import ends in an error below if it matters
            import cupy
        if np.lib.NumpyVersion(cupy.__version__) < f"{OLDEST_CUPY}.0":
            raise ImportError(f"{cupy.__version__} is too old")
    except ImportError as error:
        gpus = visible_gpus()
        if not gpus:
            raise NoCudaError("no NVIDIA GPU is visible; use --device cpu") from None
        reason = "CuPy is not installed" if error.name == "cupy" else f"CuPy does not load ({_first_line(error)})"
        raise NoCudaError(f"{reason}; run: pip install '{gpus[0].cupy_requirement}'") from None
    try:
        return _runtime_of(cupy.cuda.runtime.getDevice())
    except NoCudaError:
        raise
    except Exception as error:  # CuPy's errors for a missing driver, library or header share no narrower class
        raise _why_it_does_not_start(error) from None


def _why_it_does_not_start(error: Exception) -> NoCudaError:
    what = f"CUDA does not start ({_first_line(error)})"
    if getattr(error, "status", None) in _TAKEN_STATUSES:
        return CardUnusableError(f"{what}; another program has the GPU or its memory")
    if gpus := visible_gpus():
        return CardUnusableError(f"{what}; run: pip install '{gpus[0].cupy_requirement}'")
    return NoCudaError(f"{what}; use --device cpu")


def _first_line(error: Exception) -> str:
    return next((line.strip() for line in str(error).splitlines() if line.strip("= ")), type(error).__name__)


@cache
def _runtime_of(index: int) -> "CupyRuntime":
    return CupyRuntime(index)


class CupyRuntime:
    def __init__(self, index: int) -> None:
        import cupy

        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.xp, self.name = cupy, properties["name"].decode()
        # CuPy reads the UUID as a C string, so it may run on, or end early at a zero byte.
        self.card_id = f"{properties['uuid'][:16].hex()} on bus {properties['pciBusID']}"
        self.limits = Limits(properties["multiProcessorCount"], properties["sharedMemPerBlockOptin"])
        if properties["major"] < 7:
            raise CardUnusableError(f"{self.name} is too old: the kernels need compute capability 7.0")
        if cupy.cuda.nvrtc.getVersion() < (12, 3):
            raise RuntimeError("the kernels need NVRTC 12.3 or later")
        self._modules: dict[str, Any] = {}
        self._functions: dict[str, Any] = {}
        self._copies = cupy.cuda.Stream(non_blocking=True)
        self._function("correction.limit")  # a missing compiler shows now, not in the middle of a run

    def _function(self, kernel: str) -> Any:
        if kernel not in self._functions:
            file, name = kernel.split(".")
            if file not in self._modules:
                source = load_source(file)
                self._modules[file] = self.xp.RawModule(code=source.code, options=source.options)
            function = self._modules[file].get_function(name)
            function.max_dynamic_shared_size_bytes = self.limits.shared_bytes_per_block
            self._functions[kernel] = function
        return self._functions[kernel]

    def launch(self, kernel: str, grid: tuple[int, ...], block: int, args: Sequence[Any], shared_bytes: int) -> None:
        self._function(kernel)(grid, (block,), tuple(args), shared_mem=shared_bytes)

    def blocks_per_processor(self, kernel: str, block: int, shared_bytes: int) -> int:
        occupancy = self.xp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        return occupancy(self._function(kernel).kernel.ptr, block, shared_bytes)

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        cuda, array = self.xp.cuda, self.xp.ascontiguousarray(array)
        host = np.frombuffer(cuda.alloc_pinned_memory(array.nbytes or 1), array.dtype, array.size).reshape(array.shape)
        self._copies.wait_event(cuda.get_current_stream().record())
        array.data.copy_to_host_async(host.ctypes.data, array.nbytes, self._copies)
        # A blocking event, because waiting on any other would spin on a core that decoding needs.
        return _Download(self._copies.record(cuda.Event(block=True, disable_timing=True)), array, host)

    def free_bytes(self) -> int:
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free

    def release_memory(self, spare_bytes: int) -> None:
        pool = self.xp.get_default_memory_pool()
        if pool.free_bytes() > spare_bytes:
            pool.free_all_blocks()
            self.xp.get_default_pinned_memory_pool().free_all_blocks()


class _Download:
    """Holds both ends of a copy, which the pools would otherwise hand out again, until it is done."""

    def __init__(self, done: Any, source: Array, host: np.ndarray) -> None:
        self.done, self.source, self.host = done, source, host

    def __call__(self) -> np.ndarray:
        self.done.synchronize()
        self.source = None
        return self.host

    __del__ = __call__
