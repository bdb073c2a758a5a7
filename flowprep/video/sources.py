"""Sources of frames, which are video files and frame folders, and how a changed one is recognised."""

import hashlib
import io
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

import xxhash

from flowprep.errors import VideoError

VIDEO_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "3g2 3gp asf avi divx dv flv gif h264 m2ts m4v mj2 mkv mov mp4 mpeg mpg mts mxf ogv ts vob webm wmv y4m".split()  # noqa: SIM905, E501
)
IMAGE_SUFFIXES = frozenset((".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"))
_SAMPLES, _SAMPLE_BYTES = 5, 1 << 15
_READ_BYTES = 1 << 20


class Source(NamedTuple):
    key: str
    path: str  # absolute
    origin: str = ""  # where a list names it, such as "train.txt line 7"
    given: tuple[str, ...] = ()  # the arguments of `extract` that lead to it


class Fingerprint(NamedTuple):
    """A source is unchanged if its size and time match or, failing that, its hash does."""

    bytes: int = 0
    mtime_ns: int = 0
    digest: str = ""  # of its size and a few sampled blocks, all that format 1 has; empty if it could not be read
    hash: str = ""  # of all its bytes

    @property
    def size_and_time(self) -> tuple[int, int]:
        return self.bytes, self.mtime_ns

    @property
    def content(self) -> str:
        """The best name that it has for the source's bytes."""
        return self.hash or self.digest

    @property
    def without_hash(self) -> "Fingerprint":
        return self._replace(hash="")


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


def fingerprint(path: str, with_hash: bool = True, on_block: Callable[[], None] = lambda: None) -> Fingerprint:
    """`on_block` is called as the hash gets on. Raises OSError and VideoError."""
    size, mtime_ns = size_and_time(path)
    digest, whole = hashlib.sha256(str(size).encode()), xxhash.xxh3_128()
    is_folder = os.path.isdir(path)
    for name in images_in(path) if is_folder else [""]:
        with open(os.path.join(path, name) if is_folder else path, "rb", buffering=0) as stream:
            length = stream.seek(0, os.SEEK_END)
            for block in _sampled_blocks(stream, length, _SAMPLE_BYTES // 16 if is_folder else _SAMPLE_BYTES):
                digest.update(block)
            whole.update(b"%s/%d/" % (os.fsencode(name), length))  # the names of frames decide their order
            stream.seek(0)
            while with_hash and (block := stream.read(_READ_BYTES)):
                whole.update(block)
                on_block()
    return Fingerprint(size, mtime_ns, digest.hexdigest()[:32], whole.hexdigest() if with_hash else "")


def readable_fingerprint(path: str, with_hash: bool = True) -> Fingerprint | None:
    """None for a source that cannot be read."""
    try:
        return fingerprint(path, with_hash)
    except (OSError, VideoError):
        return None


def readable_size_and_time(path: str) -> tuple[int, int] | None:
    """None for a source that cannot be read."""
    try:
        return size_and_time(path)
    except (OSError, VideoError):
        return None


def _sampled_blocks(stream: io.FileIO, length: int, block_bytes: int) -> Iterator[bytes]:
    last_start = max(0, length - block_bytes)
    for start in sorted({last_start * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
        stream.seek(start)
        yield stream.read(block_bytes)
