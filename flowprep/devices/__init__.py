"""Where flow is computed. Only this package knows CuPy and Numba, and it imports them on first use."""

from functools import cache
from typing import Any

from flowprep.devices.base import Array, CardUnusableError, Device, NoCudaError
from flowprep.errors import FlowprepError

__all__ = [
    "DEVICE_NAMES",
    "Array",
    "CardUnusableError",
    "Device",
    "NoCudaError",
    "check_device_name",
    "get_device",
    "is_cuda_fault",
    "is_on_gpu",
    "is_out_of_memory",
]

DEVICE_NAMES = ("auto", "cpu", "cuda")

# Most of PyTorch's errors are RuntimeErrors, which only their text tells apart.
_TORCH_CUDA_ERRORS = ("CUDA error:", "cuDNN error:")
_TORCH_MEMORY_ERRORS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "ALLOC_FAILED",  # in cuBLAS or cuDNN
    "ALLOCATION_FAILED",
    "DefaultCPUAllocator",
    "std::bad_alloc",
)


def check_device_name(name: str) -> None:
    if name not in DEVICE_NAMES:
        raise FlowprepError(f"device is {name!r}; use one of {', '.join(DEVICE_NAMES)}")


def get_device(name: str = "auto", *, threads: int | None = None) -> Device:
    """The device called `name`. "auto" is CUDA if it works, and warns if a GPU is present but unusable.

    `threads` bounds the cores that the CPU device uses; by default it takes all.
    """
    check_device_name(name)
    if name == "cuda" or (name == "auto" and _cuda_works()):
        from flowprep.devices.cuda import open_cuda

        return open_cuda()
    from flowprep.devices.cpu import CpuDevice

    return CpuDevice(threads)


@cache
def _cuda_works() -> bool:
    import warnings

    from flowprep.devices.cuda import open_cuda
    from flowprep.devices.hardware import visible_gpus

    try:
        open_cuda()
    except NoCudaError as error:
        if visible_gpus():
            warnings.warn(f"using the CPU: {error}", RuntimeWarning, stacklevel=4)
        return False
    return True


def is_on_gpu(array: Any) -> bool:
    """Whether `array` is a CuPy array or a CUDA tensor."""
    return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == 2  # kDLCUDA


def is_cuda_fault(error: BaseException) -> bool:
    """Whether the GPU or its driver has failed. The process's CUDA context may be unusable afterwards."""
    if isinstance(error, NoCudaError) or type(error).__name__ in ("CUDARuntimeError", "CUDADriverError"):
        return True
    return isinstance(error, RuntimeError) and str(error).startswith(_TORCH_CUDA_ERRORS)


def is_out_of_memory(error: BaseException) -> bool:
    """CuPy raises MemoryError for its pool only; for pinned memory or a launch, it gives CUDA's status 2."""
    if isinstance(error, MemoryError) or (is_cuda_fault(error) and getattr(error, "status", None) == 2):
        return True
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _TORCH_MEMORY_ERRORS)
