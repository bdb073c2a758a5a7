"""Publishing files so that a reader, or a crash, finds them whole or not at all."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from flowprep.errors import DamagedStoreError

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    """Flush a file or folder to its disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(finished: Path, path: Path) -> None:
    sync(finished)
    os.replace(finished, path)
    sync(path.parent)


def write_file(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write `path` atomically. Without `replace`, the first of several writers wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(data)
        if not replace:
            sync(partial)
            try:
                os.link(partial, path)
            except OSError:  # it exists, or this file system (exFAT, many FUSE mounts) has no hard links
                replace = not path.exists()
        if replace:
            publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any, *, replace: bool = True) -> None:
    write_file(path, json.dumps(value, indent=1).encode(), replace=replace)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedStoreError(f"{path} is damaged ({error}); restore it from a copy") from None
