"""A video that was moved or renamed takes its stacks with it."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from flowprep.pipeline.changes import Fingerprinter
from flowprep.store import Store
from flowprep.store.history import Version
from flowprep.store.records import Entry
from flowprep.store.transfer import copy_parts, end_as
from flowprep.store.writer import ShardWriter
from flowprep.video.sources import Fingerprint, Source, is_gone, readable_size_and_time


class Move(NamedTuple):
    old_key: str
    fingerprint: Fingerprint  # of the source in its new place


def find_moves(
    arrivals: Sequence[Source], listed: Collection[str], store: Store, renamed_folders: set[str], read: Fingerprinter
) -> dict[str, Move]:
    """By new key: the `arrivals` that are the only match of a stored video which is gone, and its only match."""
    unlisted = set(store.videos).difference(listed) if arrivals and store.is_bound else set()
    if not unlisted:
        return {}
    sizes = {source: status[0] for source in arrivals if (status := readable_size_and_time(source.place))}
    candidates = sorted(store.index.keys_by_source_size(set(sizes.values())) & unlisted)
    gone: dict[str, list[Version]] = {}  # by sampled digest
    for history in store.index.histories(candidates):
        if _is_gone(history.current, renamed_folders):
            gone.setdefault(history.current.digest, []).append(history.current)

    # Sizes and then samples rule most arrivals out before any is read whole.
    gone_sizes = {version.entries[0].fingerprint.bytes for versions in gone.values() for version in versions}
    alike = [source for source, size in sizes.items() if size in gone_sizes]
    samples = read([(source.place, False) for source in alike])
    alike = [source for source, sample in zip(alike, samples) if sample and sample.digest in gone]
    matches: dict[str, list[tuple[str, Fingerprint]]] = {}  # by old key
    for source, fingerprint in zip(alike, read([(source.place, True) for source in alike])):
        same = [each for each in gone.get(fingerprint.digest, ()) if each.is_from(fingerprint)] if fingerprint else []
        if fingerprint and len(same) == 1:
            matches.setdefault(same[0].entries[0].key, []).append((source.key, fingerprint))
    return {key: Move(old_key, fingerprint) for old_key, ((key, fingerprint), *rivals) in matches.items() if not rivals}


def _is_gone(version: Version, renamed_folders: set[str]) -> bool:
    """A source whose whole input folder is gone may only be on a disk that is not mounted."""
    if not all(is_gone(entry.path) for entry in version.entries):
        return False
    return any(entry.input_folder in renamed_folders or os.path.isdir(entry.input_folder) for entry in version.entries)


def write_moved(store: Store, entry: Entry, writer: ShardWriter) -> None:
    """Copy the stacks of the video `entry.moved_from` as they are, under the key of `entry`."""
    for history in store.index.histories([str(entry.moved_from)]):
        version = history.current
        video = writer.begin(entry, version.size)
        for parts in version.stacks.values():
            copy_parts(store.path, parts, writer, video)
        end_as(store.path, version, writer, video, version.dropped_strides)
