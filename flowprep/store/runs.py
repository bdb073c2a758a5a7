"""Runs' folders for temporary files, and clearing those of dead runs."""

import hashlib
import os
import shutil
import socket
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from flowprep.store.files import PARTIAL_SUFFIX

TEMPORARY = "tmp"
_HEARTBEAT_SECONDS = 30
_DEAD_AFTER_SECONDS = 900


@contextmanager
def run_folder(store: Path) -> Iterator[Path]:
    """A folder that lives as long as this run. Its name and its modification time tell other runs that it does."""
    folder = store / TEMPORARY / f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}"
    folder.mkdir(parents=True)
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(folder)

    threading.Thread(target=beat, daemon=True).start()
    try:
        _clear_dead_runs(store, now=folder.stat().st_mtime)  # the file server's clock, not this node's
        yield folder
    finally:
        finished.set()
        shutil.rmtree(folder, ignore_errors=True)


def _machine() -> str:
    """The same for two processes only if they see the same process ids."""
    proc = Path("/proc")
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += [(proc / "sys/kernel/random/boot_id").read_text(), os.readlink(proc / "self/ns/pid")]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:12]


def live_runs(store: Path) -> list[Path]:
    """The folders of the runs that are writing to the store."""
    folders = list((store / TEMPORARY).glob("*-*-*"))
    if not folders:
        return []
    with tempfile.TemporaryFile(dir=store / TEMPORARY) as probe:
        now = os.fstat(probe.fileno()).st_mtime  # the file server's clock, not this node's
    return [folder for folder in folders if _is_alive(folder, now)]


def _is_alive(folder: Path, now: float) -> bool:
    machine, pid = folder.name.split("-")[:2]
    if machine == _machine() and pid.isdigit() and not _is_running(int(pid)):
        return False
    try:
        return now - folder.stat().st_mtime <= _DEAD_AFTER_SECONDS
    except FileNotFoundError:
        return False


def _clear_dead_runs(store: Path, now: float) -> None:
    for folder in (store / TEMPORARY).glob("*-*-*"):
        if not _is_alive(folder, now):
            shutil.rmtree(folder, ignore_errors=True)
    for partial in (*store.glob(f".*{PARTIAL_SUFFIX}"), *store.glob(f"*/.*{PARTIAL_SUFFIX}")):
        with suppress(OSError):
            if now - partial.stat().st_mtime > _DEAD_AFTER_SECONDS:
                partial.unlink()


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
