"""A row for each video of a store."""

import os
from typing import Any

from flowprep.store import Sample, Store, open_store
from flowprep.store.keys import describe_stacks
from flowprep.store.selection import Patterns, matching_keys

COLUMNS = ("key", "label", "split", "frames", "fps", "width", "height", "notes")


def ls(store: Store | str | os.PathLike[str], patterns: Patterns = None) -> list[dict[str, Any]]:
    """A dict for each stored video that fits `patterns`, in the order of their keys.

    Each has `key`, `label`, `split`, `frames`, `fps`, `width`, `height` and `notes`. Several labels, splits or notes
    are joined by "; ". A split is its role and its number, as in "train_1".
    """
    opened = store if isinstance(store, Store) else open_store(store)
    samples: dict[str, list[Sample]] = {}
    for sample in opened.samples:
        samples.setdefault(sample.video, []).append(sample)
    failures = {failure.key: failure.reason for failure in opened.failures}
    strides, rows = {stack.stride for stack in opened.settings.requested}, []
    # In the order of the shards, which is the quickest to read.
    for key in sorted(matching_keys(patterns, opened.videos), key=opened.index.places.__getitem__):
        video, own = opened[key], samples.get(key, [])
        labels = [opened.classes[label] for label in sorted({label for sample in own for label in sample.labels})]
        splits = [f"{role}_{name}" for name, role in sorted({pair for sample in own for pair in sample.splits.items()})]
        notes = [*video.notes, *(f"too short for stride {each}" for each in video.dropped_strides if each in strides)]
        if key in failures:
            notes.append(f"the last run failed: {failures[key]}")
        if key in opened.lost:
            notes.append(f"lost: {describe_stacks(opened.lost[key])}")
        shape = (video.frames, video.fps, video.width, video.height)
        rows.append(dict(zip(COLUMNS, (key, "; ".join(labels), "; ".join(splits), *shape, "; ".join(notes)))))
    return sorted(rows, key=lambda row: row["key"])
