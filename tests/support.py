"""Inputs and measures that many tests share."""

import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import flowprep
from flowprep.devices import get_device
from flowprep.methods import method_spec
from flowprep.methods.arrays import solve_frames
from flowprep.pipeline.engine import run_jobs
from flowprep.pipeline.jobs import Recipe
from flowprep.pipeline.plan import make_plan
from flowprep.pipeline.request import Request, method_specs
from flowprep.pipeline.shard_sink import open_shard_sink
from flowprep.store.index import Index
from flowprep.store.runs import run_folder
from flowprep.store.settings import existing_settings, record_request, save_settings
from flowprep.video.encode import write_video
from flowprep.video.inputs import find_sources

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


def extract_here(inputs, store, device=None, root=None, **options):
    """Fill a store in this process, without the second that a cluster takes to start. Options are Request's."""
    store, request = Path(store).absolute(), Request(**options)
    stored = existing_settings(store)
    settings = request.resolve(stored)
    plan = make_plan(find_sources(inputs, root), stored and Index(store), settings, retry_failed=False, upgrade=True)
    save_settings(store, settings)
    record_request(store, settings.requested)
    with run_folder(store) as scratch:
        sink = partial(open_shard_sink, store, scratch, settings.codec, settings.precision)
        if plan.jobs:
            run_jobs(plan.jobs, Recipe(settings.geometry, method_specs(settings), sink), device or get_device("cpu"), 2)
    return flowprep.open_store(store)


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
            array = video.rgb() if stack.method == "rgb" else video.stack(stack)
            found[key, stack] = (array.shape, zlib.crc32(array[:]))
    return found
