"""What the cores of a GPU run must do: the pipeline with the device's work taken out. Rates are pairs a second.

Real fields are computed first and then replayed, so compression and writing see real data. No GPU is needed.
"""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import flowprep
from benchmarks.common import Setup, main
from benchmarks.solver import workload
from flowprep.bench.timing import Rate
from flowprep.correction import Correction
from flowprep.devices.cpu import CpuDevice
from flowprep.devices.hardware import count_cores
from flowprep.methods import method_spec
from flowprep.pipeline.engine import run_jobs
from flowprep.pipeline.jobs import Job, Recipe
from flowprep.pipeline.request import PAPER_STRIDES
from flowprep.pipeline.shard_sink import ShardSink, open_shard_sink
from flowprep.store import StackKey
from flowprep.video.decode import read_video
from flowprep.video.encode import write_video
from flowprep.video.geometry import RGB, Geometry
from flowprep.video.sources import Source

SIZE, BATCH_PAIRS = (340, 256), 300


class IdleDevice(CpuDevice):
    """Takes a GPU's batches and does nothing with them."""

    def __init__(self) -> None:
        super().__init__(1)
        self.kind, self.batch_pixels = "cuda", BATCH_PAIRS * SIZE[0] * SIZE[1]

    def run(self, *arguments: Any, **shape: Any) -> None:
        pass

    def in_parallel(self, work: Any, parts: Any) -> None:
        pass


@contextmanager
def replaying(folder: Path, codec: str) -> Iterator[ShardSink]:
    fields = np.load(folder / "fields.npy", mmap_mode="r")
    with open_shard_sink(folder, folder, codec, 1 / 16) as sink:
        sink.pack = lambda device, correction, flow: np.asarray(fields[: len(flow)])
        yield sink


def one_worker(folder: Path, clips: list[Path], strides: tuple[int, ...], codec: str) -> tuple[int, float]:
    """The pairs that it stored, and the processor time that took."""
    cv2.setNumThreads(0)
    stacks = tuple(StackKey("tvl1", stride) for stride in strides)
    recipe = Recipe(Geometry(SIZE), {"tvl1": method_spec("tvl1")}, partial(replaying, folder, codec))
    started = time.process_time()
    outcomes = run_jobs([Job(Source(clip.name, str(clip)), stacks) for clip in clips], recipe, IdleDevice(), 1)
    return sum(outcome.pairs for outcome in outcomes), time.process_time() - started


def report(setup: Setup, label: str, clips: list[Path], strides: tuple[int, ...], codec: str = "exact") -> None:
    frames, cores, rates, per_core = workload(setup), count_cores(), [], []
    shares = [(frames[n % len(frames)], strides[n % len(strides)], n * 7 % 19) for n in range(BATCH_PAIRS)]
    flow = [flowprep.optical_flow(clip[[t, t + stride]], device="cpu") for clip, stride, t in shares]
    np.save(setup.folder / "fields.npy", Correction().quantise(CpuDevice(), np.concatenate(flow), 1 / 16))
    with ProcessPoolExecutor(cores) as pool:
        for _ in range(4):
            started = time.perf_counter()
            runs = [pool.submit(one_worker, setup.folder, clips, strides, codec) for _ in range(cores)]
            pairs, seconds = np.sum([run.result() for run in runs], axis=0)
            rates.append(pairs / (time.perf_counter() - started))
            per_core.append(pairs / seconds)
            shutil.rmtree(setup.folder / "shards")
    print(f"{label}: {Rate.of(rates[1:])} on {cores} cores; {Rate.of(per_core[1:])} for a core's time", flush=True)


def whole_clips(setup: Setup) -> None:
    report(setup, "stride 1", setup.clips * 3, (1,))
    report(setup, "stride 1, jpeg codec", setup.clips * 3, (1,), "jpeg")
    report(setup, "nine strides", setup.clips, PAPER_STRIDES)


def short_clips(setup: Setup) -> None:
    """The same frames, as 20-frame clips and as long ones."""
    for name, turns, copies in (("long", 19, 1), ("20-frame", 1, 20)):
        paths = [setup.folder / f"{name}{number}.mp4" for number in range(len(setup.clips))]
        for path, clip in zip(paths, setup.clips):
            frames = read_video(clip, Geometry(SIZE), RGB, stop=20)
            write_video(path, [frame for turn in range(turns) for frame in frames[:: (-1) ** turn]])
        report(setup, f"{name} clips", paths * copies, (1,))


if __name__ == "__main__":
    main(__doc__, [whole_clips, short_clips])
