"""Accuracy and speed of the motion history baseline on the Weizmann actions, leaving one person out.

    python -m benchmarks.mhi WEIZMANN_FOLDER

The folder holds ACTION/PERSON_ACTION.avi. Times are of whole commands, with their start-up.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import timed_command
from flowprep.bench.timing import machine
from flowprep.video.decode import read_video
from flowprep.video.encode import write_video
from flowprep.video.geometry import RGB

RECIPES = (
    [],
    ["--source", "frames"],
    ["--source", "steady,flow"],
    ["--recipe", "classic"],
    ["--recipe", "classic", "--source", "flow"],
)
LONG_SECONDS, FPS = 60, 25


def timed(*arguments: object) -> tuple[float, float]:
    """The wall and CPU seconds of a flowprep command."""
    before, wall = os.times(), timed_command(*arguments).seconds
    after = os.times()
    return wall, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("videos", type=Path)
    videos = parser.parse_args().videos
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        store, long = Path(name, "store"), Path(name, "long.mp4")
        timed("extract", videos, "-o", store, "--rgb")
        clips = [read_video(path, view=RGB) for path in sorted(videos.glob("*/*.avi"))[::3]]
        frames = np.concatenate(clips)[: LONG_SECONDS * FPS]
        write_video(long, frames, FPS)
        rows = ["| Options | Accuracy | Training, wall | CPU | `predict -o`, wall | CPU |", "| --- " * 6 + "|"]
        for number, options in enumerate(RECIPES):
            run = Path(name, f"run{number}")
            training = timed("train", "mhi", store, "-o", run, "--group-by", "/([a-z]+)_", *options)
            predicting = timed("predict", run, long, "-o", run.with_suffix(".mp4"))
            cells = [
                f"`{' '.join(options)}`" if options else "none",
                f"{json.loads((run / 'metrics.json').read_text())['accuracy']:.1%}",
                *(f"{seconds:.0f} s" for seconds in training),
                *(f"{len(frames) / FPS / seconds:.1f}×" for seconds in predicting),
            ]
            rows.append(f"| {' | '.join(cells)} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
