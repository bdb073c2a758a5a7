"""Loaded into worker processes by Dask's preload setting. Videos misbehave by their names, and GPUs are emulated."""

import ctypes
import os
import signal
import time
from pathlib import Path

from flowprep.devices.cuda import runtime
from flowprep.pipeline import prefetch, task
from flowprep.store import writer
from flowprep.video import probe
from tests.emulator import EmulatedRuntime

ENVIRONMENT = {"DASK_DISTRIBUTED__WORKER__PRELOAD": "['tests.worker_faults']"}


def misbehaving(function):
    def wrapper(path, *arguments, **options):
        if path.endswith("crash.mkv"):
            os.kill(os.getpid(), signal.SIGKILL)
        if path.endswith("freeze.mkv") and function.__name__ == "decode":
            ctypes.PyDLL(None).sleep(600)  # holds the interpreter's lock
        return function(path, *arguments, **options)

    return wrapper


def dask_setup(worker):
    prefetch.decode, probe.probe = misbehaving(prefetch.decode), misbehaving(probe.probe)
    writer.MOST_SHARD_SECONDS = 0.05  # so that a kill finds stacks half stored
    if "GPU_LOG" in os.environ or "BROKEN_GPUS" in os.environ:
        is_broken = os.environ["CUDA_VISIBLE_DEVICES"] in os.environ.get("BROKEN_GPUS", "").split(",")
        emulated = EmulatedRuntime(broken="median.median" if is_broken else None)
        runtime.open_runtime = lambda: emulated
    if "GPU_LOG" in os.environ:
        run_jobs = task.run_jobs

        def logged(*arguments, **options):
            Path(os.environ["GPU_LOG"], f"{os.environ['CUDA_VISIBLE_DEVICES']}_{os.getpid()}").touch()
            while len(os.listdir(os.environ["GPU_LOG"])) < int(os.environ["GPU_COUNT"]):
                time.sleep(0.05)  # as if the work took longer than a start-up
            return run_jobs(*arguments, **options)

        task.run_jobs = logged
