"""Which shard says what about which video. `index.npz` caches it, and can be deleted at any time."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from flowprep.errors import DamagedStoreError
from flowprep.store.files import write_file
from flowprep.store.records import Entry, History
from flowprep.store.shard import SHARDS, read_manifest

INDEX_FILE = "index.npz"
_INDEX_VERSION = 1
_BLOCK_ENTRIES = 32
_SAVE_AFTER_SHARDS = 64


class Block(NamedTuple):
    """A few entries of one shard. They stay compressed until one is needed."""

    shard: str
    keys: list[str]
    doubtful: list[str]  # those of the keys whose entry is anything but a whole, stored video
    data: bytes


class Index:
    """The store's shards as they are now.

    Attributes
    ----------
    damaged : shards whose manifest cannot be read, with the reason. Their content counts as missing.
    """

    def __init__(self, store: Path) -> None:
        self.store = store
        folder = store / SHARDS
        self.shards = {name for name in (os.listdir(folder) if folder.is_dir() else []) if _is_shard(name)}
        cached = self._load()
        self.blocks = [block for block in cached if block.shard in self.shards]
        self.damaged: dict[str, str] = {}
        unread = self.shards - {block.shard for block in self.blocks}
        self._outdated = len(self.blocks) < len(cached) or bool(unread)
        for shard in sorted(unread):
            try:
                self.blocks += _blocks(shard, read_manifest(store, shard))
            except DamagedStoreError as error:
                self.damaged[shard] = str(error)
        self.places: dict[str, tuple[int, ...]] = {}
        for number, block in enumerate(self.blocks):
            here = (number,)
            for key in dict.fromkeys(block.keys):
                self.places[key] = self.places.get(key, ()) + here
        if len(unread) >= _SAVE_AFTER_SHARDS:
            self.save()

    def history(self, key: str) -> History | None:
        return History(self.entries(key)) if key in self.places else None

    def entries(self, key: str) -> Iterator[Entry]:
        for number in self.places[key]:
            block = self.blocks[number]
            for listed, line in zip(block.keys, _lines(block.data)):
                if listed == key:
                    yield Entry.from_json(json.loads(line), block.shard)

    def doubtful_keys(self) -> set[str]:
        """The keys that need their history looked at. Every other key is a visible video with no failure."""
        return {key for block in self.blocks for key in block.doubtful}

    def save(self) -> None:
        """Bring the cache up to date, if the store can be written."""
        if self._outdated:
            table = [(block.shard, block.keys, block.doubtful, len(block.data)) for block in self.blocks]
            buffer = io.BytesIO()
            np.savez(
                buffer,
                version=_INDEX_VERSION,
                table=np.frombuffer(json.dumps(table).encode(), np.uint8),
                data=np.frombuffer(b"".join(block.data for block in self.blocks), np.uint8),
            )
            with suppress(OSError):
                write_file(self.store / INDEX_FILE, buffer.getvalue())
            self._outdated = False

    def _load(self) -> list[Block]:
        try:
            with open(self.store / INDEX_FILE, "rb") as file, np.load(file) as cache:
                if cache["version"] != _INDEX_VERSION:
                    return []
                table, data = json.loads(cache["table"].tobytes()), io.BytesIO(cache["data"].tobytes())
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return []
        return [Block(shard, keys, doubtful, data.read(length)) for shard, keys, doubtful, length in table]


def _is_shard(name: str) -> bool:
    return name.endswith(".h5") and not name.startswith(".")


def _blocks(shard: str, manifest: list[dict[str, Any]]) -> Iterator[Block]:
    for start in range(0, len(manifest), _BLOCK_ENTRIES):
        entries = manifest[start : start + _BLOCK_ENTRIES]
        doubtful = [entry["key"] for entry in entries if not _is_whole(entry)]
        lines = "\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
        yield Block(shard, [entry["key"] for entry in entries], doubtful, isal_zlib.compress(lines.encode(), 2))


def _is_whole(entry: dict[str, Any]) -> bool:
    if entry["failure"] or not entry["video"]:
        return False
    return any(part["stop"] - part["start"] == entry["video"]["frames"] - part["stride"] for part in entry["stacks"])


@lru_cache(maxsize=256)
def _lines(data: bytes) -> list[bytes]:
    return isal_zlib.decompress(data).split(b"\n")
