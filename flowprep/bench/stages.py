"""What `flowprep bench` measures."""

import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from flowprep.bench.solver import check_solver, opencv_rates, pairs_of, solver_rate
from flowprep.bench.timing import Rate, machine, measure
from flowprep.devices import Device, get_device
from flowprep.devices.hardware import count_cores, visible_gpus
from flowprep.errors import FlowprepError, VideoError
from flowprep.methods import MethodSpec
from flowprep.methods.arrays import solve_frames
from flowprep.pipeline.extraction import extract
from flowprep.pipeline.request import Request, method_specs
from flowprep.store import StackKey, codecs, open_store
from flowprep.store.records import Entry, Part
from flowprep.store.settings import Settings
from flowprep.store.writer import ShardWriter
from flowprep.video.decode import read_video
from flowprep.video.generated import write_generated_clips
from flowprep.video.geometry import Geometry, View
from flowprep.video.inputs import find_sources
from flowprep.video.sources import Fingerprint, Source

_MOST_VIDEOS, _MOST_FRAMES = 10, 65
_SOLVER_SECONDS = 1.5  # of work for one timing, by the method's own estimate
_SAMPLE_PIXELS = 1 << 24
_WRITE_BYTES = 200 << 20


def bench(
    videos: Sequence[str], request: Request, *, device_name: str, seconds: float, repeats: int, scratch: Path | None
) -> dict[str, Any]:
    """Time each stage alone and all together, on a sample of `videos` or on generated ones. Rates are in pairs/s."""
    settings = request.resolve(None)
    (method,), stacks = method_specs(settings).values(), sorted(settings.requested)
    strides, device = [stack.stride for stack in stacks], get_device(device_name, threads=1)
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        with tempfile.TemporaryDirectory(prefix="flowprep-bench-", dir=scratch) as name:
            folder = Path(name).absolute()
            if not videos:
                write_generated_clips(folder / "generated", per_action=1, frames=_MOST_FRAMES)
            sources = find_sources(videos or [folder / "generated"])
            sources = sources[:: math.ceil(len(sources) / _MOST_VIDEOS)]
            error_px = check_solver(device, method)
            clips, rates = _decode(sources, settings.geometry, method, strides, repeats)
            pairs = len(pairs_of([len(clip) for clip in clips], strides))
            rates["solve"] = solver_rate(device, method, _affordable(clips, method, strides, device), strides, repeats)
            rates |= _after_solving(device, method, clips, stacks, settings, folder, repeats)
            limit, capacity = _limit(rates, device)
            # Copies of the videos make the run long enough for its start not to dominate.
            run = _EndToEnd(sources, request, device.kind, folder)
            copies = max(1, round(seconds * capacity / max(pairs, run.once(1))))
            rates["end to end"] = measure(lambda: run.once(copies), run.pairs * copies, min(repeats, 3), warm_up=False)
            rates["read back"] = run.read_rate(stacks[0], repeats)
            peers = opencv_rates(clips, strides, min(repeats, 3))
    finally:
        cv2.setNumThreads(threads)
    return {
        "machine": machine(),
        "device": device.description if device.kind == "cuda" else "CPU",
        "workload": {
            "videos": len(sources),
            "generated": not videos,
            "size": list(clips[0].shape[2:0:-1]),
            "strides": strides,
            "method": method.name,
            "preset": settings.methods[method.name]["preset"],
            "codec": settings.codec,
        },
        "known_shift_error_px": error_px,
        "pairs_per_second": {stage: rate._asdict() for stage, rate in rates.items()},
        "opencv_tvl1_pairs_per_second": {kind: rate._asdict() for kind, rate in peers.items()},
        "limiting_stage": limit,
        "capacity_pairs_per_second": capacity,
    }


def _decode(
    sources: list[Source], geometry: Geometry, method: MethodSpec, strides: list[int], repeats: int
) -> tuple[list[np.ndarray], dict[str, Rate]]:
    """The start of each video that has the first one's frame size, and one core's rate of decoding them all."""
    view, stop = View(method.cls.colour, method.params.resize), max(_MOST_FRAMES, max(strides) + 20)

    def read(source: Source) -> np.ndarray:
        try:
            return read_video(source.path, geometry, view, stop)
        except VideoError as error:
            raise FlowprepError(f"{source.path} cannot be used: {error}") from None

    clips = list(map(read, sources))
    pairs = len(pairs_of([len(clip) for clip in clips], strides))
    usable = [clip for clip in clips if len(clip) > min(strides)]
    if not usable:
        raise FlowprepError(f"the videos are too short for stride {min(strides)}")
    rate = measure(lambda: [len(read(source)) for source in sources], pairs, repeats, warm_up=False)
    return [clip for clip in usable if clip.shape[1:] == usable[0].shape[1:]], {"decode": rate}


def _affordable(clips: list[np.ndarray], method: MethodSpec, strides: list[int], device: Device) -> list[np.ndarray]:
    """As many of `clips` as a short timing allows."""
    megapixels = len(pairs_of([len(clips[0])], strides)) * clips[0].shape[1] * clips[0].shape[2] / 1e6
    return clips[
        : math.ceil(_SOLVER_SECONDS / megapixels / method.cls.seconds_per_megapixel(method.params, device.kind))
    ]


def _after_solving(
    device: Device,
    method: MethodSpec,
    clips: list[np.ndarray],
    stacks: list[StackKey],
    settings: Settings,
    folder: Path,
    repeats: int,
) -> dict[str, Rate]:
    height, width = clips[0].shape[1:3]
    each = max(1, min(8, _SAMPLE_PIXELS // (height * width * len(stacks) * len(clips))))
    samples = [(clip[: s.stride + each], s.stride) for clip in clips for s in stacks if len(clip) > s.stride]
    flow = device.upload(np.concatenate([solve_frames(device, method, *sample) for sample in samples]))
    correction = stacks[0].correction
    step = codecs.step_px(settings.precision, correction, width, height)
    rates = {"correct": measure(lambda: device.download(correction.quantise(device, flow, step)), len(flow), repeats)}
    packed = device.download(correction.quantise(device, flow, step))
    rates["compress"] = measure(lambda: [codecs.encode_field(settings.codec, p) for p in packed], len(packed), repeats)
    items = [codecs.encode_field(settings.codec, planes) for planes in packed]
    rounds = min(math.ceil(_WRITE_BYTES / sum(map(len, items))), math.ceil(10_000 / len(items)))

    def write() -> None:
        with ShardWriter(folder, folder) as writer:
            video = writer.begin(Entry("bench", "", Fingerprint(0, 0, ""), 0))
            for start in range(0, rounds * len(items), len(items)):
                writer.append(
                    video, Part(stacks[0], settings.codec, step, False, start, start, ""), items, (width, height)
                )
            writer.end(video)
        shutil.rmtree(folder / "shards")

    return rates | {"write": measure(write, rounds * len(items), min(repeats, 3), warm_up=False)}


def _limit(rates: dict[str, Rate], device: Device) -> tuple[str, float]:
    """The stage that takes most of the scarcest resource, and the rate that the resource allows."""
    on_device = ["solve", "correct"]
    resources = [(["decode", "compress", *(on_device if device.kind == "cpu" else [])], count_cores()), (["write"], 1)]
    resources += [(on_device, max(1, len(visible_gpus())))] if device.kind == "cuda" else []
    capacity, stages = min((n / sum(1 / rates[stage].median for stage in stages), stages) for stages, n in resources)
    return min(stages, key=lambda stage: rates[stage].median), capacity


class _EndToEnd:
    def __init__(self, sources: list[Source], request: Request, device_name: str, folder: Path) -> None:
        self.sources, self.request, self.device_name, self.folder = sources, request, device_name, folder
        self.pairs = 0  # in one copy of the videos

    def once(self, copies: int) -> int:
        inputs, store = self.folder / f"copies{copies}", self.folder / "store"
        if not inputs.exists():
            inputs.mkdir()
            for number, source in enumerate(self.sources * copies):
                os.symlink(source.path, inputs / f"{number}.mp4")
        shutil.rmtree(store, ignore_errors=True)
        request = self.request
        options = {name: getattr(request, name) for name in ("strides", "gammas", "methods", "preset", "codec")}
        report = extract(inputs, store, device=self.device_name, **vars(request.geometry), **options)
        if report.failures:
            raise FlowprepError(f"a video failed in the end-to-end run: {report.failures[0].reason}")
        self.pairs = report.pairs // copies
        return self.pairs

    def read_rate(self, key: StackKey, repeats: int) -> Rate:
        store = open_store(self.folder / "store")
        videos = [store[name] for name in store.videos[:_MOST_VIDEOS]]
        stacks = [video.flow(key.stride, key.gamma) for video in videos if key in video.stacks]
        runs = [(stack, start) for stack in stacks for start in range(0, min(len(stack), _MOST_FRAMES), 10)]
        count = sum(min(10, len(stack) - start) for stack, start in runs)
        return measure(lambda: [len(stack[start : start + 10]) for stack, start in runs], count, repeats)
