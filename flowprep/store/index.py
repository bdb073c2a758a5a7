"""Which shard says what about which video. `index.npz` caches it, and can be deleted at any time."""

import io
import json
import os
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from flowprep.errors import DamagedStoreError
from flowprep.slicing import slices
from flowprep.store.files import missing_file, names_in, write_file
from flowprep.store.history import History
from flowprep.store.marker import read_marker
from flowprep.store.receipts import list_receipts
from flowprep.store.records import Entry, Part
from flowprep.store.removals import Removals
from flowprep.store.shard import SHARDS, ShardGoneError, read_manifest

INDEX_FILE = "index.npz"
_INDEX_VERSION = 1
_BLOCK_ENTRIES = 32
_SAVE_AFTER_SHARDS = 64
_UNKNOWN = -1  # a size that the cache of a format 1 store does not have


class Block(NamedTuple):
    """A few entries of one shard. They stay compressed until one is needed."""

    shard: str
    keys: list[str]
    doubtful: list[str]  # those of the keys whose entry is anything but a whole, stored video
    data: bytes
    source_bytes: bytes  # the size of each key's source, as int64


class Shard(NamedTuple):
    bytes: int = _UNKNOWN
    store_id: str = ""
    needs: Collection[str] = ()  # files of the store


class Index:
    """The store's shards as they are now. Raises DamagedStoreError if one is another store's, or lacks a side file.

    Attributes
    ----------
    shards : those that can be read, by name
    damaged : those whose manifest cannot be read, with the reason. Their content counts as missing
    expected, retired : the names that have a receipt, and a retirement
    """

    def __init__(self, store: Path) -> None:
        self.store, self.marker = store, read_marker(store)
        while not self._scan():
            continue
        self._check_belonging()
        self.places: dict[str, tuple[int, ...]] = {}
        for number, block in enumerate(self.blocks):
            here = (number,)
            for key in dict.fromkeys(block.keys):
                self.places[key] = self.places.get(key, ()) + here
        if self._unread >= _SAVE_AFTER_SHARDS:
            self.save()

    def _scan(self) -> bool:
        """False if a compaction took a shard away meanwhile. The order of the listings is the reverse of a writer's."""
        self.removals = Removals(self.store)
        self.expected, self.retired = list_receipts(self.store)
        folder = os.path.join(self.store, SHARDS, "")
        names = {name for name in names_in(Path(folder)) if name.endswith(".h5")} - self.retired
        cached, blocks = self._load()
        self.shards: dict[str, Shard] = {}
        self.damaged: dict[str, str] = {}
        new_blocks: list[Block] = []
        unread = set()
        for name in sorted(names):
            try:
                size = os.stat(folder + name).st_size
                known_size = cached[name].bytes if name in cached else None
                if known_size == size or (known_size == _UNKNOWN and self.marker.format_version == 1):
                    self.shards[name] = cached[name]
                    continue
                unread.add(name)
                manifest = read_manifest(self.store, name)
                self.shards[name] = Shard(size, manifest.store_id, manifest.needs)
                new_blocks += _blocks(name, manifest.entries)
            except (FileNotFoundError, ShardGoneError):
                if not os.path.lexists(folder + name):  # else it is a link that leads nowhere
                    return False
            except DamagedStoreError as error:
                self.damaged[name] = str(error)
        kept = [block for block in blocks if block.shard in self.shards and block.shard not in unread]
        self.blocks, self._unread = kept + new_blocks, len(unread)
        self._outdated = len(kept) < len(blocks) or bool(new_blocks)
        return True

    def _check_belonging(self) -> None:
        def is_own(name: str, shard: Shard) -> bool:
            is_adopted = not shard.store_id and name in self.expected
            return shard.store_id == self.marker.id or is_adopted

        if foreign := [name for name, shard in self.shards.items() if not is_own(name, shard)]:
            raise DamagedStoreError(
                f"{self.store / SHARDS} holds {len(foreign):,} shards of another store, such as {foreign[0]}; "
                "move them back, and merge stores with: flowprep copy"
            )
        for name in sorted({name for shard in self.shards.values() for name in shard.needs}):
            if not (self.store / name).exists():
                raise missing_file(self.store / name)

    def history(self, key: str) -> History | None:
        entries = self.live_entries(key)
        return History(entries) if entries else None

    def live_entries(self, key: str) -> list[Entry]:
        """Without what has been removed."""
        return [left for entry in self.entries(key) if (left := self.removals.apply(entry))]

    def histories(self, keys: Collection[str] | None = None) -> Iterator[History]:
        """Of `keys` or, in the order that is quickest to read, of all."""
        return filter(None, map(self.history, self.places if keys is None else keys))

    def entries(self, key: str) -> Iterator[Entry]:
        """As the shards have them, removed or not."""
        for number in self.places.get(key, ()):
            block = self.blocks[number]
            for listed, line in zip(block.keys, _lines(block.data)):
                if listed == key:
                    yield Entry.from_json(json.loads(line), block.shard)

    def entries_by_shard(self, shards: Collection[str]) -> Iterator[tuple[str, list[Entry]]]:
        blocks: dict[str, list[Block]] = {}
        for block in self.blocks:
            if block.shard in shards:
                blocks.setdefault(block.shard, []).append(block)
        for shard, own in blocks.items():
            yield shard, [Entry.from_json(json.loads(line), shard) for block in own for line in _lines(block.data)]

    def doubtful_keys(self) -> set[str]:
        """The keys that need their history looked at. Every other key is a visible video with no failure."""
        return {key for block in self.blocks for key in block.doubtful} | self.removals.affected(self.places)

    def keys_by_source_size(self, sizes: Collection[int]) -> set[str]:
        """At least the keys whose source has had one of these sizes."""
        keys = [key for block in self.blocks for key in block.keys]
        return {keys[row] for row in np.flatnonzero(np.isin(self._source_bytes(), [*sizes, _UNKNOWN]))}

    def _source_bytes(self) -> np.ndarray:
        return np.frombuffer(b"".join(block.source_bytes for block in self.blocks), np.int64)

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
                shards=np.frombuffer(json.dumps(self.shards).encode(), np.uint8),
                source_bytes=self._source_bytes(),
            )
            with suppress(OSError):
                write_file(self.store / INDEX_FILE, buffer.getvalue())
            self._outdated = False

    def _load(self) -> tuple[dict[str, Shard], list[Block]]:
        try:
            with zipfile.ZipFile(self.store / INDEX_FILE) as file:  # np.load would not check every checksum
                cache = {Path(name).stem: np.load(io.BytesIO(file.read(name))) for name in file.namelist()}
            return self._unpack(cache) if cache["version"] == _INDEX_VERSION else ({}, [])
        except Exception:  # whatever is wrong with a cache, it is rebuilt
            return {}, []

    def _unpack(self, cache: dict[str, np.ndarray]) -> tuple[dict[str, Shard], list[Block]]:
        table = json.loads(cache["table"].tobytes())
        if self.marker.format_version == 1 and "shards" not in cache:
            shards = {name: Shard() for name, *_ in table}
            source_bytes = np.full(sum(len(keys) for _, keys, *_ in table), _UNKNOWN, np.int64)
        else:
            shards = {name: Shard(*row) for name, row in json.loads(cache["shards"].tobytes()).items()}
            source_bytes = cache["source_bytes"]
        data, sizes = io.BytesIO(cache["data"].tobytes()), io.BytesIO(source_bytes.tobytes())
        blocks = [
            Block(shard, keys, doubtful, data.read(length), sizes.read(source_bytes.itemsize * len(keys)))
            for shard, keys, doubtful, length in table
        ]
        return shards, blocks


def _blocks(shard: str, manifest: list[dict[str, Any]]) -> Iterator[Block]:
    for some in slices(len(manifest), _BLOCK_ENTRIES):
        entries = manifest[some]
        doubtful = [entry["key"] for entry in entries if not _is_whole(entry)]
        lines = "\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)
        source_bytes = np.array([entry["fingerprint"]["bytes"] for entry in entries], np.int64)
        keys = [entry["key"] for entry in entries]
        yield Block(shard, keys, doubtful, isal_zlib.compress(lines.encode(), 2), source_bytes.tobytes())


def _is_whole(entry: dict[str, Any]) -> bool:
    if entry["failure"] or not entry["video"]:
        return False
    parts = (Part.from_json(part, "") for part in entry["stacks"])
    return any(part.stop - part.start == part.stack.length(entry["video"]["frames"]) for part in parts)


@lru_cache(maxsize=256)
def _lines(data: bytes) -> list[str]:
    return isal_zlib.decompress(data).decode().split("\n")
