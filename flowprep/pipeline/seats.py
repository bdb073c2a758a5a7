"""How many worker processes a machine gets, and on which devices."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

from flowprep.devices import NoCudaError, check_device_name
from flowprep.devices.hardware import choose_gpus, count_cores, free_memory_bytes
from flowprep.errors import FlowprepError

UNUSABLE_STATUS = 2  # how a worker exits if it cannot start, or its GPU reports an error
FAULTY_GPU_STATUS = 3  # and if its GPU has failed the check
_CORES_PER_GPU_WORKER = 4  # about as many as one interpreter's lock lets decode and compress
_MOST_WORKERS_PER_GPU = 4
_GPU_BYTES_PER_WORKER = 6 << 30
_HOST_BYTES_PER_WORKER = 400 << 20
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Keep freed frame-sized blocks, which glibc would otherwise unmap and fault in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class Seat(NamedTuple):
    """One worker process."""

    device: str  # "cpu" or "cuda"
    cores: int
    gpu: str | None = None  # its CUDA_VISIBLE_DEVICES
    gpu_name: str = "GPU"


def choose_seats(device: str, gpus: Sequence[int] | None = None, cpu_bytes_each: int = 0) -> list[Seat]:
    """One seat per GPU, or several where decoding needs them; else one per core, as far as memory allows.

    Every GPU has one seat before any has two. Whether CUDA really starts is found out by the workers.
    """
    check_device_name(device)
    if device == "cpu" and gpus is not None:
        raise FlowprepError("--gpus and --device cpu contradict each other; give one")
    cores, chosen = count_cores(), [] if device == "cpu" else choose_gpus(gpus)
    if chosen:
        by_memory = min(gpu.free_bytes * gpu.is_shareable for gpu in chosen) // _GPU_BYTES_PER_WORKER
        each = max(1, min(cores // len(chosen) // _CORES_PER_GPU_WORKER, by_memory, _MOST_WORKERS_PER_GPU))
        return [Seat("cuda", max(1, cores // (each * len(chosen))), gpu.token, gpu.name) for gpu in chosen] * each
    if device == "cuda" or (device == "auto" and find_spec("cupy")):
        return [Seat("cuda", cores)]  # some containers have a GPU and no nvidia-smi
    by_memory = int(0.8 * free_memory_bytes()) // (_HOST_BYTES_PER_WORKER + cpu_bytes_each)
    count = max(1, min(cores, by_memory))
    return [Seat("cpu", cores // count)] * count


def describe(seats: Sequence[Seat]) -> str:
    cores = sum(seat.cores for seat in seats)
    gpus = Counter(name for _, name in {(seat.gpu, seat.gpu_name) for seat in seats if seat.device == "cuda"})
    devices = ", ".join(f"{count} x {name}" for name, count in gpus.items()) or "CPU"
    return f"{devices}, {cores} core{'s' * (cores > 1)}"


def fall_back(device: str, gpus: Sequence[int] | None, error: NoCudaError) -> tuple[list[Seat], str]:
    """The CPU's seats and a remark that says why, unless a GPU was asked for."""
    if device == "cuda" or gpus is not None:
        raise error
    return choose_seats("cpu"), f" (no GPU is used: {error})"


def working_seats(device: str, gpus: Sequence[int] | None) -> tuple[list[Seat], str]:
    """`choose_seats`, after checking in a passing process that CUDA starts, and a remark if it does not."""
    seats = choose_seats(device, gpus)
    if seats[0].device == "cuda":
        check = subprocess.run(**worker_process(seats[0], "--check"), stdout=subprocess.PIPE, text=True)
        if check.returncode:
            return fall_back(device, gpus, NoCudaError(check.stdout.strip() or "CUDA does not start"))
    return seats, ""


def worker_process(seat: Seat, *arguments: str) -> dict[str, Any]:
    """The command and environment of a worker process on `seat`, as arguments for `subprocess`."""
    environment = _ENVIRONMENT | os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if seat.gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = seat.gpu
    command = [sys.executable, "-P", "-m", "flowprep.pipeline.worker", json.dumps(seat), *arguments]
    return {"args": command, "env": environment}
