"""Running PyTorch on a device's own arrays, stream and threads. PyTorch is imported on first use."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from flowprep.devices import Array, Device, is_on_gpu, is_out_of_memory
from flowprep.errors import FlowprepError

if TYPE_CHECKING:
    import torch

_SPARE_BYTES = 256 << 20  # that PyTorch's cache may grow by and keep. CuPy cannot use it


def as_tensor(array: Array) -> "torch.Tensor":
    """A tensor that shares the memory of `array`. Only a read-only NumPy array is copied."""
    import torch

    return torch.from_dlpack(array) if is_on_gpu(array) else torch.from_numpy(np.require(array, requirements="W"))


def torch_device(device: Device) -> "torch.device":
    """Where the arrays of `device` lie, as PyTorch calls it."""
    import torch

    probe = device.xp.empty(1)
    if not is_on_gpu(probe):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise FlowprepError(
            f"PyTorch {torch.__version__} cannot use the {device.description}; install a CUDA build of it that suits "
            "the driver, or use --device cpu"
        )
    return torch.device("cuda", probe.__dlpack_device__()[1])


@contextmanager
def running_torch(device: Device, where: "torch.device", sharers: int = 1) -> Iterator[None]:
    """Inference on `where`, the `torch_device` of `device`, whatever the caller's own settings of PyTorch are.

    On a CPU it takes an even share of the device's threads, among so many `sharers` that run at once.
    """
    import torch

    threads = max(1, getattr(device, "threads", 1) // sharers)
    placed = _on_cupys_stream(device, where) if where.type == "cuda" else _on_threads(threads)
    with placed, torch.inference_mode(), torch.autocast(where.type, enabled=False):
        yield


@contextmanager
def _on_threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _on_cupys_stream(device: Device, where: "torch.device") -> Iterator[None]:
    """With one stream, neither library waits for the other. What PyTorch's cache grows by is given back afterwards."""
    import torch

    pointer = device.xp.cuda.get_current_stream().ptr
    stream = torch.cuda.ExternalStream(pointer, where) if pointer else torch.cuda.default_stream(where)
    reserved_before = torch.cuda.memory_reserved(where)
    try:
        with torch.cuda.device(where), torch.cuda.stream(stream):
            yield
    except Exception as error:
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # they hold the tensors of the failed attempt
            torch.cuda.empty_cache()
        raise
    if torch.cuda.memory_reserved(where) > reserved_before + _SPARE_BYTES:
        torch.cuda.empty_cache()
