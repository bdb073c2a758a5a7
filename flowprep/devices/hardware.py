"""The machine's cores and GPUs, found without starting CUDA."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flowprep.errors import FlowprepError


@dataclass(frozen=True)
class Gpu:
    token: str  # what selects it in CUDA_VISIBLE_DEVICES
    name: str
    free_bytes: int  # 0 if the driver does not say
    driver: str


def count_cores() -> int:
    """Cores that this process may use, under its affinity mask and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            cores = min(cores, -(-int(quota) // int(period)))
    return cores


def visible_gpus() -> list[Gpu]:
    """The GPUs that CUDA would show this process, in order."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if inherited == "" or not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.free,driver_version,name", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except subprocess.SubprocessError:
        return []
    rows = [line.split(", ", 4) for line in listing.splitlines() if line.count(", ") >= 4]
    gpus = []
    for token in [row[0] for row in rows] if inherited is None else map(str.strip, inherited.split(",")):
        matches = [row for row in rows if token == row[0] or (token.startswith("GPU-") and row[1].startswith(token))]
        if token.startswith("MIG-") and rows:
            gpus.append(Gpu(token, f"{rows[0][4]} (MIG)", 0, rows[0][3]))
        elif len(matches) == 1:
            _, _, free_mib, driver, name = matches[0]
            gpus.append(Gpu(token, name, int(free_mib) << 20 if free_mib.isdigit() else 0, driver))
        else:
            break  # CUDA, too, ignores everything from the first invalid entry on
    return gpus


def choose_gpus(wanted: Sequence[int] | None) -> list[Gpu]:
    """The visible GPUs at the positions `wanted`, or all of them."""
    gpus = visible_gpus()
    if wanted is None:
        return gpus
    for index in wanted:
        if not 0 <= index < len(gpus):
            advice = f"count from 0 to {len(gpus) - 1}" if gpus else "leave --gpus out to use the CPU"
            raise FlowprepError(f"--gpus names GPU {index}, but {len(gpus)} are visible; {advice}")
    return [gpus[index] for index in dict.fromkeys(wanted)]


def cupy_requirement(driver: str) -> str:
    """The CuPy build for a driver version. CUDA 13 needs release 580 or later."""
    return f"cupy-cuda{13 if int(driver.split('.')[0]) >= 580 else 12}x[ctk]"
