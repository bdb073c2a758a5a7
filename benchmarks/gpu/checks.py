"""The GPU's tests, and every method under NVIDIA's memory checker."""

import shutil
import subprocess
import sys

from benchmarks.gpu.report import Report, Workload
from flowprep.devices.cuda import open_cuda
from flowprep.devices.hardware import visible_gpus
from flowprep.methods import PRESETS, method_spec
from flowprep.pipeline.gpu_check import find_fault

_KEPT_LINES = 60
_SANITIZED = [("tvl1", preset) for preset in PRESETS] + [("epicflow", None), ("deepflow", None), ("ldof", None)]


def tests(report: Report, workload: Workload) -> None:
    processes = "4" if visible_gpus()[0].is_shareable else "1"
    chosen = ["tests/test_tvl1.py", "-k", "known_shift"] if workload.is_small else ["-n", processes]
    _run(report, "tests", [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *chosen])


def sanitizer(report: Report, workload: Workload) -> None:
    if not shutil.which("compute-sanitizer"):
        report.add("checks", "compute-sanitizer", {"result": "not installed"})
        return
    command = ["compute-sanitizer", "--tool", "memcheck", "--error-exitcode", "1", sys.executable, "-m", __name__]
    _run(report, "compute-sanitizer", [*command, str(1 if workload.is_small else len(_SANITIZED))])


def _run(report: Report, name: str, command: list[str]) -> None:
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    lines = run.stdout.splitlines()[-_KEPT_LINES:]
    report.add("checks", name, {"result": "failed" if run.returncode else "passed", "output": lines})
    print(f"{name}:", *(lines if run.returncode else lines[-1:]), sep="\n", flush=True)
    if run.returncode:
        raise SystemExit(1)


def _solve_without_the_pool(count: int) -> None:
    """CuPy's pool cuts arrays from larger blocks, inside which the checker would see no stray access."""
    import cupy

    cupy.cuda.set_allocator(None)
    for method, preset in _SANITIZED[:count]:
        if fault := find_fault(open_cuda(), method_spec(method, preset)):
            raise SystemExit(fault)
        print(f"{method} {preset or ''} solves its known motion", flush=True)


if __name__ == "__main__":
    _solve_without_the_pool(int(sys.argv[1]))
