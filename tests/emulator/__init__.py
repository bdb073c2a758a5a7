"""A CUDA runtime without a GPU: NumPy for CuPy, and the product's .cu files compiled by g++ over cuda.hpp."""

import ctypes
import hashlib
import os
import re
import subprocess
import threading
import types
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from flowprep.devices.cuda.runtime import Limits
from flowprep.devices.cuda.sources import load_source

HERE = Path(__file__).parent
ONE_LAUNCH_AT_A_TIME = threading.Lock()
CARDS = {
    "T4": {"processors": 40, "shared_bytes": 64 << 10},
    "L4": {"processors": 58, "shared_bytes": 99 << 10},
    "A10": {"processors": 72, "shared_bytes": 99 << 10},
    "H100": {"processors": 132, "shared_bytes": 227 << 10},
}


class DeviceArray(np.ndarray):
    """Marks arrays in "device memory", so that a host array given to a kernel is caught."""


def _empty(shape, dtype=float):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0xFF)  # NaNs, so that a read of unwritten memory shows
    return array


def _on_device(function):
    def marked(*args, **kwargs):
        result = function(*args, **kwargs)
        return result.view(DeviceArray) if isinstance(result, np.ndarray) else result

    return marked


@dataclass
class Traffic:
    """What has passed between the host and the device. Array arithmetic, which CuPy would launch, is not counted."""

    launches: Counter = field(default_factory=Counter)  # by kernel
    waits: int = 0  # for a download, by the thread that launches
    idle_waits: int = 0  # those of them during which the device has nothing else to do
    uploaded_bytes: int = 0
    downloaded_bytes: int = 0


class ArrayModule(types.ModuleType):
    empty = staticmethod(_on_device(_empty))
    empty_like = staticmethod(_on_device(lambda array, dtype=None: _empty(array.shape, dtype or array.dtype)))

    def __init__(self, traffic):
        super().__init__("emulated")
        self.traffic = traffic

    def asarray(self, array, *args, **kwargs):
        on_device = np.asarray(array, *args, **kwargs).view(DeviceArray)
        if not isinstance(array, DeviceArray):
            self.traffic.uploaded_bytes += on_device.nbytes
        return on_device

    def __getattr__(self, name):
        found = getattr(np, name)
        return _on_device(found) if callable(found) and not isinstance(found, type) else found


@cache
def compiled(file, shared_planes):
    code = load_source(file, shared_planes).code
    names = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(.*?\)\s+)?(\w+)\(', code)
    entry = 'extern "C" bool run_{0}(int* h, void** a, int* s, int n) {{ return emulate::run({0}, h, a, s, n); }}\n'
    text = (HERE / "cuda.hpp").read_text() + code + "".join(map(entry.format, names))
    library = HERE / "__pycache__" / f"{file}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = "-std=c++17 -O2 -march=native -ffp-contract=off -fno-strict-aliasing -shared -fPIC -Wl,-Bsymbolic"
        subprocess.run(["g++", *flags.split(), "-xc++", "-", "-o", partial], input=text.encode(), check=True)
        partial.replace(library)
    return ctypes.CDLL(str(library))


class EmulatedRuntime:
    """`resident`, if given, is how many blocks really run at once, whatever the limits promise.

    The kernel named `broken` does nothing, as on a faulty card.
    """

    def __init__(self, processors=8, shared_bytes=99 << 10, memory_bytes=1 << 30, resident=None, broken=None):
        self.name = f"emulated GPU {os.environ.get('CUDA_VISIBLE_DEVICES', '')}".strip()
        self.card_id = self.name
        self.limits, self.memory_bytes, self.resident = Limits(processors, shared_bytes), memory_bytes, resident
        self.broken = broken
        self.traffic = Traffic()
        self.xp = ArrayModule(self.traffic)
        self._launching_thread = None

    def blocks_per_processor(self, kernel, block, shared_bytes):
        """By registers, as TV-L1's kernels use them, and by shared memory, of which the system takes 1 KB a block."""
        threads = 512 if self.limits.shared_planes > 2 else 384
        return min(threads // block, (self.limits.shared_bytes_per_block + 1024) // (shared_bytes + 1024))

    def launch(self, kernel, grid, block, args, shared_bytes):
        self.traffic.launches[kernel] += 1
        self._launching_thread = threading.current_thread()
        if kernel == self.broken:
            return
        grid = (*grid, 1, 1)[:3]
        assert shared_bytes <= self.limits.shared_bytes_per_block and 0 < block <= 1024
        assert min(grid) > 0 and max(grid[1:]) <= 65535
        assert all(isinstance(arg, DeviceArray | np.generic) for arg in args), f"{kernel} was given a host array"
        values = [np.array(np.uintp(arg.ctypes.data) if isinstance(arg, np.ndarray) else arg) for arg in args]
        resident = self.resident or self.limits.processors * max(1, self.blocks_per_processor("", block, shared_bytes))
        shape = np.array([*grid, block, shared_bytes, resident], np.int32)
        pointers = np.array([value.ctypes.data for value in values], np.uintp)
        sizes = np.array([value.nbytes for value in values], np.int32)
        file, name = kernel.split(".")
        with ONE_LAUNCH_AT_A_TIME:
            run = getattr(compiled(file, self.limits.shared_planes), f"run_{name}")
            run.restype = ctypes.c_bool
            assert run(shape.ctypes, pointers.ctypes, sizes.ctypes, len(values)), f"{kernel} takes other arguments"

    @contextmanager
    def uploading(self, chunks):
        on_device = self.xp.asarray(np.concatenate(chunks).view(np.ndarray), order="C")
        yield on_device
        on_device.fill(0xFF)  # its memory goes to the next upload

    def download_finished(self, array):
        self.traffic.downloaded_bytes += array.nbytes
        return np.array(array)

    def download_later(self, array):
        copy, traffic = np.array(array), self.traffic
        launches_before = traffic.launches.total()
        traffic.downloaded_bytes += copy.nbytes

        def wait():
            if threading.current_thread() is self._launching_thread:
                traffic.waits += 1
                traffic.idle_waits += traffic.launches.total() == launches_before
            return copy

        return wait

    def free_bytes(self):
        return self.memory_bytes

    def release_memory(self, spare_bytes):
        pass
