"""Inputs and measures that many tests share."""

import logging
import subprocess
import sys
import zlib
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

import flowprep
from flowprep.methods import method_spec
from flowprep.methods.arrays import solve_frames
from flowprep.pipeline import task
from flowprep.pipeline.runner import Observer
from flowprep.store import RGB_STACK, Store, compaction, verifying
from flowprep.store.writing import open_for_writing
from flowprep.video.encode import write_video

DATA = Path(__file__).parent / "data"


def texture(height, width, seed=0, channels=None):
    """Blurred noise with mean 128 and deviation 50, as uint8."""
    shape = (height, width) if channels is None else (height, width, channels)
    noise = cv2.GaussianBlur(np.random.default_rng(seed).standard_normal(shape), (0, 0), 2)
    return np.clip(128 + 50 * noise / noise.std(), 0, 255).astype(np.uint8)


def panning(count, height, width, dx=1, dy=0, seed=0, channels=None):
    """`count` frames whose content moves by (dx, dy) whole pixels a frame, wrapping round."""
    image = texture(height, width, seed, channels)
    return np.stack([np.roll(image, (t * dy, t * dx), axis=(0, 1)) for t in range(count)])


def end_point_error(flow, expected):
    """Mean length of the difference of two (2, H, W) fields, where `expected` is known. NaN in `flow` spreads."""
    return float(np.hypot(*(flow - expected))[~np.isnan(expected[0])].mean())


def cases(path):
    """The groups of an .npz file whose keys are "case/array"."""
    arrays = np.load(path)
    names = sorted({key.split("/")[0] for key in arrays})
    return {name: {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{name}/")} for name in names}


def flow_on(device, frames, stride=1, method="tvl1", preset=None, **overrides):
    """`optical_flow` on a device object, such as the emulator."""
    return np.asarray(solve_frames(device, method_spec(method, preset, overrides), frames, stride))


def write_lossless(path, frames, fps=25):
    """Write grey or RGB frames to an .mkv or .avi that decodes to exactly them."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_video(path, frames, fps, codec="ffv1", pixel_format="gray" if frames[0].ndim == 2 else "bgr0")
    return Path(path)


@cache
def own_client():
    """A Dask cluster inside this process. It starts no worker process, and it sees what a test has patched."""
    import dask
    from distributed import Client

    scheduler = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    worker = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": 0, "worker_dashboard_address": "127.0.0.1:0"}
    network = {"host": "127.0.0.1", "protocol": "tcp://", "silence_logs": logging.CRITICAL}
    with dask.config.set({"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}):
        return Client(processes=False, set_as_default=False, **scheduler, **worker, **network)


def extract(inputs, store, device=None, **options):
    """`flowprep.extract` on that cluster. `device` is a device object, such as the emulator."""
    with mock.patch.object(task, "_open_device", lambda *_: device) if device else nullcontext():
        return flowprep.extract(inputs, store, client=own_client(), device="cpu", **options)


def extracted(inputs, store, device=None, **options):
    extract(inputs, store, device, **options)
    return flowprep.open_store(store)


class Meanwhile(Observer):
    """Calls `action` once a run has planned, and before it computes."""

    def __init__(self, action):
        self.action = action

    def message(self, text):
        if text.startswith("Estimate"):
            self.action()


def verify(store):
    return verifying.verify(Path(store))


def compact(store):
    """The bytes freed."""
    with open_for_writing(Path(store), print) as destination:
        return compaction.compact(destination).freed_bytes


def run_cli(*arguments, **options):
    """Run the `flowprep` command in a process of its own."""
    command = [sys.executable, "-m", "flowprep", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


def contents(store):
    """Everything that a reader gets from a store, in a form that compares with ==."""
    opened = flowprep.open_store(store)
    found = {}
    for key in opened.videos:
        video = opened[key]
        found[key] = (video.timestamps.tolist(), video.dropped_strides)
        for stack in video.stacks:
            array = video.rgb() if stack == RGB_STACK else video.stack(stack)
            found[key, stack] = (array.shape, zlib.crc32(array[:]))
    return found


def figures(store):
    """Likewise, its motion figures."""
    opened = flowprep.open_store(store)
    stacks = [(key, stack) for key in opened for stack in opened[key].motion_stacks]
    return {(key, stack): opened[key].motion(stack.stride, method=stack.method).tobytes() for key, stack in stacks}


def write_raw(path, seed=0, changed=()):
    """An uncompressed video of 120 frames whose bytes follow from whole numbers alone. `changed` frames are inverted.

    The sampled digest of format 1 sees nothing of frames 40 to 50.
    """
    y, x = np.mgrid[:48, :64]
    frames = [((x - t + 200) ** 2 // 9 + y * y // 5 + 31 * seed).astype(np.uint8) for t in range(120)]
    body = b"".join(b"FRAME\n" + (~frame if t in changed else frame).tobytes() for t, frame in enumerate(frames))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(b"YUV4MPEG2 W64 H48 F25:1 Ip A1:1 Cmono\n" + body)
    return Path(path)


def files_of(folder):
    """Every file's bytes, by its path inside `folder`."""
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def shards_of(store, key=None):
    """The paths of the store's shards, or of those with an entry of `key`."""
    index = Store(store).index
    names = index.shards if key is None else {entry.shard for entry in index.entries(key)}
    return sorted(index.store / "shards" / name for name in names)
