"""Decoding HD H.264 on one core, in source frames for each second of CPU time: `python -m benchmarks.decoding`."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np

from benchmarks.common import Setup, main
from flowprep.bench.timing import Rate
from flowprep.video.decode import Decoded, decode, read_video
from flowprep.video.encode import write_video
from flowprep.video.geometry import GREY, RGB, Geometry

REPEATS = 5
BIT_RATES = {(1280, 720): "5M", (1920, 1080): "8M"}


def write_hd_clip(clip: Path, size: tuple[int, int], path: Path) -> int:
    """Enlarge `clip` to H.264 at 30 fps and a streaming bit rate, with grain that needs the bits. Return its frames."""
    grain = np.random.default_rng(0).integers(0, 12, (7, *size[::-1], 3), np.uint8)
    small = read_video(clip, view=RGB, stop=150)
    frames = (cv2.add(cv2.resize(frame, size), grain[t % 7]) for t, frame in enumerate(small))
    write_video(path, frames, 30, options={"b": BIT_RATES[size], "preset": "veryfast"})
    return len(small)


def only_decode(path: Path) -> None:
    """FFmpeg alone, on every frame."""
    with av.open(str(path)) as file:
        file.streams.video[0].codec_context.thread_count = 1
        deque(file.decode(video=0), maxlen=0)


def decode_and_shrink(path: Path, fps: float | None = None) -> None:
    deque(decode(str(path), Geometry(short_side=256, fps=fps), [GREY], Decoded()), maxlen=0)


def high_definition(setup: Setup) -> None:
    cv2.setNumThreads(0)
    for size in BIT_RATES:
        path = setup.folder / f"{size[1]}p.mp4"
        frames = write_hd_clip(setup.clips[2], size, path)
        works: dict[str, Callable[[Path], None]] = {"FFmpeg alone": only_decode, "short side 256": decode_and_shrink}
        works |= {f"short side 256, {fps} fps": partial(decode_and_shrink, fps=fps) for fps in (25, 15, 10)}
        rates: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(REPEATS):
            for name, work in works.items():
                started = time.process_time()
                work(path)
                rates[name].append(frames / (time.process_time() - started))
        for name, each in rates.items():
            print(f"{size[1]}p, {name}: {Rate.of(each)} frames/s", flush=True)


if __name__ == "__main__":
    main(__doc__, [high_definition])
