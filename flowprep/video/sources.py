"""Sources of frames, which are video files and frame folders, and how a changed one is recognised."""

import hashlib
import os
import stat
from typing import NamedTuple

from flowprep.errors import VideoError

VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "3g2 3gp asf avi divx dv flv gif h264 m2ts m4v mj2 mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv y4m".split()  # noqa: SIM905, E501
)
IMAGE_SUFFIXES = frozenset((".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"))
_BLOCKS, _BLOCK_BYTES = 5, 1 << 15


class Source(NamedTuple):
    key: str
    path: str  # absolute
    origin: str = ""  # where a list names it, such as "train.txt line 7"
    given: tuple[str, ...] = ()  # the arguments of `extract` that lead to it


class Fingerprint(NamedTuple):
    """A source is unchanged if its size and time match or, failing that, its digest does."""

    bytes: int
    mtime_ns: int
    digest: str  # of its size, its ends and a few blocks between them; empty if it could not be read


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def images_in(folder: str) -> list[str]:
    """The names of a folder's images, sorted as text."""
    return sorted(name for name in os.listdir(folder) if suffix_of(name) in IMAGE_SUFFIXES and not name.startswith("."))


def size_and_time(path: str) -> tuple[int, int]:
    """Bytes and modification time; for a frame folder, the total and the latest. Raises OSError and VideoError."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        statuses = [os.stat(os.path.join(path, name)) for name in images_in(path)]
        return sum(each.st_size for each in statuses), max(each.st_mtime_ns for each in [status, *statuses])
    if not stat.S_ISREG(status.st_mode):
        raise VideoError("read", "it is not a regular file")
    return status.st_size, status.st_mtime_ns


def fingerprint(path: str) -> Fingerprint:
    """Raises OSError and VideoError."""
    size, mtime_ns = size_and_time(path)
    digest = hashlib.sha256(str(size).encode())
    # Uncompressed frames and videos all have one size, and often the same black ends, so the middle counts too.
    is_folder = os.path.isdir(path)
    block_bytes = _BLOCK_BYTES // 16 if is_folder else _BLOCK_BYTES
    for file in [os.path.join(path, name) for name in images_in(path)] if is_folder else [path]:
        with open(file, "rb", buffering=0) as stream:
            last_start = max(0, stream.seek(0, os.SEEK_END) - block_bytes)
            for start in sorted({last_start * number // (_BLOCKS - 1) for number in range(_BLOCKS)}):
                stream.seek(start)
                digest.update(stream.read(block_bytes))
    return Fingerprint(size, mtime_ns, digest.hexdigest()[:32])
