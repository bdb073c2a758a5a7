"""Done markers. Each finished run of a video adds a line of settings, so that other settings are not skipped."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flowprep.denseflow.options import Options
from flowprep.video.sources import Source, fingerprint


def marker_path(output: Path, key: str) -> Path:
    return output / ".done" / key


def mark_done(output: Path, key: str, options: Options, digest: str) -> None:
    path = marker_path(output, key)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as file:
        file.write(json.dumps(_record(options, digest)) + "\n")


def is_done(output: Path, source: Source, options: Options) -> bool:
    """Whether the video's files are there, and were last written from this source with these settings."""
    path = marker_path(output, source.key)
    if not path.is_file() or not options.first_file(output / source.key).exists():
        return False
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines()]
        if not records:  # denseflow's own marker says no more than that
            return True
        same_files = [
            each for each in records if (each["step"], each["save_type"]) == (options.step, options.save_type)
        ]
        return same_files[-1:] == [_record(options, fingerprint(source.path).digest)]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _record(options: Options, digest: str) -> dict[str, Any]:
    resizing = options.resizing
    size = [resizing.new_width, resizing.new_height, resizing.new_short]
    return {"format_version": 1, **asdict(options), "resizing": size, "source": digest}
