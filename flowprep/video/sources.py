"""Sources of frames, which are video files and frame folders, and how a changed one is recognised."""

import hashlib
import os
import re
import stat
from collections import Counter
from typing import NamedTuple

from flowprep.errors import VideoError

VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "3g2 3gp asf avi divx dv flv gif h264 m2ts m4v mj2 mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv y4m".split()  # noqa: SIM905, E501
)
IMAGE_SUFFIXES = frozenset((".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"))
_END_BYTES = 1 << 16


class Source(NamedTuple):
    key: str
    path: str  # absolute
    origin: str = ""  # where a list names it, such as "train.txt line 7"


class Fingerprint(NamedTuple):
    """A source is unchanged if its size and time match or, failing that, its digest does."""

    bytes: int
    mtime_ns: int
    digest: str  # of its size and both its ends; empty if it could not be read


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def frame_files(folder: str) -> list[str]:
    """The paths of a folder's numbered images, with 2 before 10. A stray image such as cover.jpg is left out."""
    names = [name for name in os.listdir(folder) if suffix_of(name) in IMAGE_SUFFIXES and not name.startswith(".")]
    patterns = {name: re.sub(r"\d+", "#", os.path.splitext(name)[0].lower()) for name in names}
    sequences = sorted(pattern for pattern, count in Counter(patterns.values()).items() if count > 1)
    if len(sequences) > 1:
        raise VideoError("decode", f"the folder mixes image sequences ({', '.join(sequences[:3])}); keep one")
    names = [name for name in names if patterns[name] in sequences or not sequences]
    return [os.path.join(folder, name) for name in sorted(names, key=_natural_order)]


def _natural_order(name: str) -> tuple[list[str | int], str]:
    return [int(piece) if i % 2 else piece.lower() for i, piece in enumerate(re.split(r"(\d+)", name))], name


def size_and_time(path: str) -> tuple[int, int]:
    """Bytes and modification time; for a frame folder, the total and the latest. Raises OSError and VideoError."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        statuses = [os.stat(file) for file in frame_files(path)]
        return sum(each.st_size for each in statuses), max(each.st_mtime_ns for each in [status, *statuses])
    if not stat.S_ISREG(status.st_mode):
        raise VideoError("read", "it is not a regular file")
    return status.st_size, status.st_mtime_ns


def fingerprint(path: str) -> Fingerprint:
    """Raises OSError and VideoError."""
    size, mtime_ns = size_and_time(path)
    digest = hashlib.sha256(str(size).encode())
    # Frames of one size are common, so every frame of a folder adds its ends.
    files, end_bytes = (frame_files(path), _END_BYTES // 16) if os.path.isdir(path) else ([path], _END_BYTES)
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            digest.update(stream.read(end_bytes))
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - end_bytes))
            digest.update(stream.read(end_bytes))
    return Fingerprint(size, mtime_ns, digest.hexdigest()[:32])
