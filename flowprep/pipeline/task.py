"""What runs on a Dask worker. Results go back as events, so no worker is ever dialled."""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from flowprep.devices import Device, NoCudaError, get_device, is_cuda_fault
from flowprep.devices.hardware import count_cores
from flowprep.errors import FaultyGpuError, RunAbortedError
from flowprep.pipeline.engine import run_jobs
from flowprep.pipeline.gpu_check import prove
from flowprep.pipeline.jobs import Job, OpenSink, Recipe
from flowprep.pipeline.seats import UNUSABLE_STATUS, Seat
from flowprep.pipeline.watchdog import Watchdog
from flowprep.store.files import reporting_full_disk
from flowprep.video.geometry import Geometry
from flowprep.video.probe import probe_all
from flowprep.video.sources import Fingerprint, Place, readable_fingerprint

Tell = Callable[[Any], None]

# Set in the workers that flowprep starts.
seat: Seat | None = None
watchdog: Watchdog | None = None
_REPORT_SECONDS = 0.2
_READING_THREADS = 8


def run_task(topic: str, number: int, work: Callable[[Tell], Any]) -> None:
    """Call `work`, and send what it tells on the way and what it returns to the client, as JSON."""
    from distributed import get_worker

    worker = get_worker()

    def send(kind: str, value: Any) -> None:
        worker.log_event(topic, json.dumps([number, kind, value]))

    try:
        with reporting_full_disk():
            send("done", work(lambda progress: send("progress", progress)))
    except FaultyGpuError as error:
        error.worker, error.gpu = worker.address, seat.gpu if seat else None
        raise


def warm_up() -> None:
    """Start CUDA while the worker is still connecting. If that fails, the first task says why."""
    if seat and seat.device == "cuda":
        with suppress(NoCudaError):
            get_device("cuda")


def survey(device_name: str, paths: Sequence[str], geometry: Geometry, tell: Tell) -> dict[str, Any]:
    """Open the device and probe `paths`. That happens here, where a video that crashes FFmpeg costs only a worker."""
    device = _open_device(device_name, 1)
    return {"kind": device.kind, "probes": probe_all(paths, geometry)}


def fingerprint_all(requests: Sequence[tuple[Place, bool]], tell: Tell | None = None) -> list[Fingerprint | None]:
    """Each request is a path, and whether to hash all of it."""
    pool = ThreadPoolExecutor(_READING_THREADS)
    try:
        return list(pool.map(lambda request: readable_fingerprint(*request), requests))
    finally:
        pool.shutdown(cancel_futures=True)


def compute(
    jobs: Sequence[Job],
    recipe: Recipe,
    open_sink: OpenSink,
    device_name: str,
    cores: int | None,
    alive: Path | None,
    tell: Tell,
) -> Any:
    """Run `jobs`, for as long as the folder `alive` exists."""
    if watchdog:
        watchdog.allow(recipe.timeout_seconds)
    told = time.monotonic()

    def on_progress(ended: int, pairs: int) -> None:
        nonlocal told
        if time.monotonic() - told > _REPORT_SECONDS:
            told = time.monotonic()
            if alive and not alive.exists():
                raise RunAbortedError(f"{alive} is gone, so the run was stopped or taken for dead")
            tell([ended, pairs])

    try:
        device = _open_device(device_name, cores or (seat.cores if seat else 1))
        cores = cores or (seat.cores if seat else min(8, count_cores()) if device.kind == "cuda" else 1)
        prove(device, recipe.methods.values())
        return run_jobs(jobs, recipe, open_sink, device, cores, on_progress)
    except Exception as error:
        if seat and is_cuda_fault(error):  # a fresh process gets a fresh context, and the task is tried again
            print(f"A worker on GPU {seat.gpu} stops: {error}", file=sys.stderr, flush=True)
            os._exit(UNUSABLE_STATUS)
        raise


def _open_device(name: str, threads: int) -> Device:
    return get_device(seat.device if seat and name == "auto" else name, threads=threads)
