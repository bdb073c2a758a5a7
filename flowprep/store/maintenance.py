"""Checking a store's shards, and freeing what newer stacks have superseded."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from flowprep.devices.base import slices
from flowprep.devices.hardware import count_cores
from flowprep.errors import DamagedStoreError
from flowprep.store import codecs
from flowprep.store.index import Index
from flowprep.store.records import Entry, History, Part
from flowprep.store.runs import run_folder
from flowprep.store.settings import load_settings
from flowprep.store.shard import SHARDS, open_shard, read_encoded, read_manifest, read_times
from flowprep.store.writer import ShardWriter

DAMAGED = "damaged"
_ITEMS_PER_READ = 64


@dataclass
class Verified:
    shards: int = 0
    items: int = 0  # fields and frames read back
    damaged: dict[str, str] = field(default_factory=dict)  # shard -> what is wrong


def verify(store: Path, on_shard: Callable[[int, int], None] = lambda done, total: None) -> Verified:
    """Read every shard back, and move damaged ones to `damaged/`, so that `extract` computes their content again."""
    load_settings(store)
    shards, result = sorted(Index(store).shards), Verified()

    def check(shard: str) -> int:
        try:
            return _check_shard(store, shard)
        except DamagedStoreError as error:
            if (store / SHARDS / shard).exists():  # else a compaction has replaced it meanwhile
                result.damaged[shard] = str(error.__context__ or error)
                (store / DAMAGED).mkdir(exist_ok=True)
                os.replace(store / SHARDS / shard, store / DAMAGED / shard)
            return 0

    pool = ThreadPoolExecutor(count_cores())
    try:
        for items in pool.map(check, shards):
            result.shards, result.items = result.shards + 1, result.items + items
            on_shard(result.shards, len(shards))
    finally:
        pool.shutdown(cancel_futures=True)
    Index(store).save()
    return result


def _check_shard(store: Path, shard: str) -> int:
    entries, count = [Entry.from_json(entry, shard) for entry in read_manifest(store, shard)], 0
    with open_shard(store, shard) as file:
        np.asarray(file["timestamps"]), np.asarray(file["source_frames"])
        for part in (part for entry in entries for part in entry.parts):
            dataset = file[part.dataset]
            if part.codec == "exact" and dataset.attrs["scale"] != part.step_px:
                raise DamagedStoreError(f"{part.dataset} has the wrong scale")
            for some in slices(part.stop - part.start, _ITEMS_PER_READ):
                for data in read_encoded(store, part, range(part.start, part.stop)[some]):
                    codecs.check(part.codec, data)
                    count += 1
    return count


def compact(store: Path) -> int:
    """Rewrite the shards that hold superseded stacks without them, and return the bytes freed."""
    index, freed_bytes = Index(store), 0
    wasteful = {entry.shard for key in index.places for entry, live in _survivors(index, key) if live != entry}
    keys: dict[str, dict[str, None]] = {shard: {} for shard in sorted(wasteful)}
    for block in index.blocks:
        keys.get(block.shard, {}).update(dict.fromkeys(block.keys))
    with run_folder(store) as scratch:
        for shard in keys:
            path = store / SHARDS / shard
            # A copy's name sorts after its original's, so that after a crash the original is the one superseded.
            with ShardWriter(store, scratch, prefix=f"{path.stem}_") as writer:
                for key in keys[shard]:
                    for entry, live in _survivors(index, key):
                        if live and entry.shard == shard:
                            _copy(store, live, writer)
            freed_bytes += path.stat().st_size - writer.published_bytes
            path.unlink()
    Index(store).save()
    return freed_bytes


def _survivors(index: Index, key: str) -> Iterator[tuple[Entry, Entry | None]]:
    """Each entry of `key`, and what of it a reader or a later run can still use."""
    entries = list(index.entries(key))
    history = History(entries)
    is_hopeless = history.failure and history.failure.stage == "decode"
    needed = {part for parts in [*history.stacks.values(), [] if is_hopeless else history.unfinished] for part in parts}
    for entry in entries:
        parts = [part for part in entry.parts if part in needed]
        # An entry with no stacks costs next to nothing, and may carry the facts, a failure or dropped strides.
        has_dropped = entry.facts and entry.facts.dropped_strides
        tells = not entry.parts or entry in (history.known, history.described) or has_dropped
        if entry not in history.current:
            # From another path, it is not an old version but another video, whose run raced this key's.
            yield (
                entry,
                entry if entry.parts and entry.path != history.known.path and os.path.exists(entry.path) else None,
            )
        else:
            yield entry, replace(entry, parts=parts) if parts or tells else None


def _copy(store: Path, entry: Entry, writer: ShardWriter) -> None:
    video = writer.begin(entry)
    for part in entry.parts:
        size = _size_of(store, part)
        for some in slices(part.stop - part.start, _ITEMS_PER_READ):
            indices = range(part.start, part.stop)[some]
            writer.append(video, part._replace(start=indices[0]), read_encoded(store, part, indices), size)
    writer.end(video, entry.facts, *(read_times(store, entry.shard, entry.facts) if entry.facts else ()))


def _size_of(store: Path, part: Part) -> tuple[int, int]:
    with open_shard(store, part.shard) as file:
        shape = file[part.dataset].shape
    return (shape[3], shape[2]) if part.codec == "exact" else (0, 0)
