"""Files inside .tar and .zip archives, read in place. A member's path is like /data/a.tar/golf/1.avi."""

import errno
import io
import os
import shutil
import struct
import tarfile
import tempfile
import zipfile
import zlib
from functools import lru_cache
from typing import IO, Any, NamedTuple

from flowprep.errors import VideoError
from flowprep.limits import MAX_INFLATED_BYTES

_ARCHIVE_SUFFIXES = (".tar", ".zip")
_PACKED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".rar", ".7z")
UNPACK_ADVICE = "only .zip and uncompressed .tar files are read in place; unpack it first"
_ZIP_HEADER = struct.Struct("<26x2H")  # a member's own header ends with the lengths of its name and extra field


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def is_packed_name(name: str) -> bool:
    """Whether it is an archive that cannot be read in place."""
    return name.lower().endswith(_PACKED_SUFFIXES)


class Member(NamedTuple):
    """It says where its bytes are, so that a worker need not read its archive's table."""

    archive: str
    name: str
    archive_size_and_time: tuple[int, int]  # when it was listed
    offset: int  # of its data in a tar, and of its header in a zip
    size: int
    zip_info: zipfile.ZipInfo | None = None

    @property
    def path(self) -> str:
        return f"{self.archive}/{self.name}"

    def current(self) -> "Member":
        """Itself, as the archive has it now. Raises OSError and VideoError."""
        if _size_and_time(self.archive) == self.archive_size_and_time:
            return self
        return find_member(self.archive, self.name)

    def open(self) -> IO[bytes]:
        """A seekable file. A compressed member is inflated to a temporary one, as videos are read out of order."""
        file, info = open(self.archive, "rb", buffering=0), self.zip_info  # noqa: SIM115
        if info is None:
            return io.BufferedReader(_Window(file, self.offset, self.size, self.path))
        lengths = _ZIP_HEADER.unpack(os.pread(file.fileno(), _ZIP_HEADER.size, self.offset).ljust(_ZIP_HEADER.size))
        data = io.BufferedReader(
            _Window(file, self.offset + _ZIP_HEADER.size + sum(lengths), info.compress_size, self.path)
        )
        if info.compress_type == zipfile.ZIP_STORED and not _is_encrypted(info):
            return data
        with data:
            return _inflated(data, info)


def members_of(archive: str) -> dict[str, Member | None]:
    """By name. None is what is no plain file, or has a name that leads outside. Raises OSError and VideoError."""
    return _list(archive, _size_and_time(archive))


def find_member(archive: str, name: str) -> Member:
    member = members_of(archive).get(name)
    if member is None:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), f"{archive}/{name}")
    return member


def member_at(path: str) -> Member | None:
    """The member that `path` names; None if it does not lead through an archive. Raises OSError and VideoError."""
    parts = path.split("/")
    for depth in range(1, len(parts)):
        if is_archive_name(parts[depth - 1]) and os.path.isfile(archive := "/".join(parts[:depth])):
            return find_member(archive, "/".join(parts[depth:]))
    return None


def _size_and_time(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=4096)
def _list(archive: str, size_and_time: tuple[int, int]) -> dict[str, Member | None]:
    rows: list[tuple[str, bool, int, int, zipfile.ZipInfo | None]]
    try:
        if archive.lower().endswith(".zip"):
            with zipfile.ZipFile(archive) as zipped:
                files = (info for info in zipped.infolist() if not info.is_dir())
                rows = [(i.filename.replace("\\", "/"), True, i.header_offset, i.file_size, i) for i in files]
        else:
            with open(archive, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
                rows = [
                    (i.name, i.isreg() and not i.issparse(), i.offset_data, i.size, None) for i in tar if not i.isdir()
                ]
                file.seek(tar.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops at a bad header in silence
                    raise tarfile.ReadError("it does not end as a tar does")
    except (tarfile.TarError, zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise VideoError(
            "read", f"the archive is cut short, damaged or compressed ({error}); {UNPACK_ADVICE}"
        ) from None
    members: dict[str, Member | None] = {}
    for listed, is_plain, offset, size, info in rows:
        parts = [part for part in listed.split("/") if part not in ("", ".")]
        name = "/".join(parts)
        is_usable = is_plain and ".." not in parts
        members[name] = Member(archive, name, size_and_time, offset, size, info) if is_usable else None
    return members


def _is_encrypted(info: zipfile.ZipInfo) -> bool:
    return bool(info.flag_bits & 1)


def _inflated(data: IO[bytes], info: zipfile.ZipInfo) -> IO[bytes]:
    if _is_encrypted(info):
        raise VideoError("decode", "it is encrypted; unpack the archive first")
    if info.file_size > MAX_INFLATED_BYTES:
        raise VideoError(
            "decode", f"it is compressed, and over {MAX_INFLATED_BYTES >> 30} GiB; unpack the archive first"
        )
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        shutil.copyfileobj(zipfile.ZipExtFile(data, "r", info), copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        copy.close()
        raise VideoError("decode", f"it cannot be inflated ({error})") from None
    copy.seek(0)
    return copy


class _Window(io.RawIOBase):
    """A range of `file` as a file of its own. Closing it closes `file`."""

    def __init__(self, file: io.FileIO, start: int, size: int, name: str) -> None:
        self._file, self._start, self._size, self._position, self.name = file, start, size, 0, name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._position)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
