"""Writing shards: one writer each, under a temporary name, published by rename."""

import json
import os
import time
import uuid
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from flowprep.store.files import publish
from flowprep.store.records import Entry, Facts, Part
from flowprep.store.settings import FORMAT_VERSION
from flowprep.store.shard import OFFSETS_SUFFIX, SHARDS

MOST_SHARD_BYTES = 2 << 30
MOST_SHARD_SECONDS = 60
_WRITEBACK_BYTES = 32 << 20


class _Dataset:
    """A part that is being written."""

    def __init__(self, file: h5py.File, part: Part, size: tuple[int, int]) -> None:
        self.part, self.offsets = part, array("q", [0])
        if part.codec == "exact":
            field = (2, size[1], size[0])
            layout = {"maxshape": (None, *field), "chunks": (1, *field), "shuffle": True, "compression": 1}
            self.data = file.create_dataset(part.dataset, (0, *field), "<i2", **layout)
            self.data.attrs["scale"] = part.step_px
        else:
            self.data = file.create_dataset(part.dataset, (0,), "u1", maxshape=(None,), chunks=(1 << 14,))

    def append(self, items: Sequence[bytes]) -> None:
        count = self.part.stop - self.part.start
        if self.part.codec == "exact":
            dataset = self.data.id
            dataset.set_extent((count + len(items), *dataset.shape[1:]))
            for row, item in enumerate(items, count):
                dataset.write_direct_chunk((row, 0, 0, 0), item)
        else:
            end = self.offsets.pop()
            self.offsets.extend(accumulate(map(len, items), initial=end))
            self.data.resize((self.offsets[-1],))
            self.data[end:] = np.frombuffer(b"".join(items), np.uint8)
        self.part = self.part._replace(stop=self.part.stop + len(items))

    def finish(self, file: h5py.File) -> Part:
        if self.part.codec != "exact":
            file[self.part.dataset + OFFSETS_SUFFIX] = np.asarray(self.offsets)
        return self.part


class OpenEntry:
    """A video that is being written."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.datasets: dict[tuple[Any, ...], _Dataset] = {}


class ShardWriter:
    """Writes entries to as many shards as they need. As a context manager it publishes the last, unless it fails.

    Parameters
    ----------
    scratch : a folder on the store's file system, for the shard that is being written
    prefix : how the shards' names begin
    """

    def __init__(self, store: Path, scratch: Path, prefix: str = "") -> None:
        self.store, self.scratch, self.prefix = store, scratch, prefix
        self.published_bytes = 0
        self._open: list[OpenEntry] = []
        self._file: Any = None
        self._datasets = self._bytes = self._flushed_bytes = 0
        self._started = 0.0

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.publish()
        finally:
            self.discard()

    def begin(self, entry: Entry) -> OpenEntry:
        """Start on a video. Several may be open at once."""
        self._open.append(OpenEntry(entry))
        return self._open[-1]

    def append(self, video: OpenEntry, part: Part, items: Sequence[bytes], size: tuple[int, int]) -> None:
        """Add encoded items from `part.start` on. `size` is the width and height; `part`'s other places are ignored."""
        self._start_file()
        dataset = video.datasets.pop((*part[:4], part.start), None)
        if dataset is None:
            self._datasets += 1
            name = f"stacks/{self._datasets}_{part.stack.method}_s{part.stack.stride}_g{part.stack.gamma:g}"
            dataset = _Dataset(self._file, part._replace(stop=part.start, dataset=name), size)
        dataset.append(items)
        video.datasets[(*part[:4], dataset.part.stop)] = dataset
        self._bytes += sum(map(len, items))
        if self._bytes - self._flushed_bytes > _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Starts the write-back now, so that the closing sync has little left to wait for.
            span = (self._flushed_bytes, self._bytes - self._flushed_bytes)
            os.posix_fadvise(self._file.id.get_vfd_handle(), *span, os.POSIX_FADV_DONTNEED)
            self._flushed_bytes = self._bytes
        if self._bytes > MOST_SHARD_BYTES or time.monotonic() - self._started > MOST_SHARD_SECONDS:
            self.publish()

    def end(self, video: OpenEntry, facts: Facts | None = None, timestamps: Any = (), source_frames: Any = ()) -> None:
        """Finish a video, with its facts if it was decoded to its end. If its entry has a failure, its stacks go."""
        self._start_file()
        self._open.remove(video)
        if video.entry.failure and facts is None:
            for dataset in video.datasets.values():
                del self._file[dataset.part.dataset]
            video.datasets.clear()
        self._record(video, facts and facts._replace(first_timestamp=len(self._timestamps)))
        self._timestamps.extend(timestamps)
        self._source_frames.extend(source_frames)

    def publish(self) -> None:
        """Make everything written so far part of the store. Open videos go on in the next shard."""
        if self._file is None:
            return
        for video in self._open:
            if video.datasets:
                self._record(video, None)
        manifest = np.frombuffer(json.dumps([entry.to_json() for entry in self._entries]).encode(), np.uint8)
        tables: dict[str, Any] = {
            "manifest": manifest,
            "timestamps": self._timestamps,
            "source_frames": self._source_frames,
        }
        for name, values in tables.items():
            self._file.create_dataset(name, data=np.asarray(values), compression=1 if len(values) else None)
        self._file.close()
        self.published_bytes += self._path.stat().st_size
        (self.store / SHARDS).mkdir(exist_ok=True)
        publish(self._path, self.store / SHARDS / self._path.with_suffix(".h5").name)
        self._file = None

    def discard(self) -> None:
        if self._file is not None:
            self._path.unlink(missing_ok=True)
            with suppress(OSError, RuntimeError, ValueError):  # closing writes too, and the disk may be full
                if self._file:
                    os.ftruncate(self._file.id.get_vfd_handle(), 0)
                    self._file.close()
            self._file = None

    def _start_file(self) -> None:
        if self._file is None:
            self._path = self.scratch / f"{self.prefix}{uuid.uuid4().hex[:16]}.tmp"
            self._file = h5py.File(self._path, "w-", libver=("v108", "v108"), locking=False, rdcc_nbytes=0)
            self._file.attrs["format_version"] = FORMAT_VERSION
            self._entries: list[Entry] = []
            self._timestamps, self._source_frames = array("d"), array("q")
            self._datasets = self._bytes = self._flushed_bytes = 0
            self._started = time.monotonic()

    def _record(self, video: OpenEntry, facts: Facts | None) -> None:
        parts = [dataset.finish(self._file) for dataset in video.datasets.values()]
        video.datasets.clear()
        written_ns = video.entry.written_ns or time.time_ns()
        self._entries.append(replace(video.entry, parts=parts, facts=facts, written_ns=written_ns))
