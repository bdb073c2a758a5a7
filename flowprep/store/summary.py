"""What a store holds, in figures."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flowprep.store.reader import Store
from flowprep.store.records import History
from flowprep.store.settings import FORMAT_VERSION


def size_on_disk(store: Path) -> int:
    total = 0
    for folder, _, names in os.walk(store):
        for name in names:
            with suppress(FileNotFoundError):  # another run's temporary file
                total += os.path.getsize(os.path.join(folder, name))
    return total


def summarise(store: Store) -> dict[str, Any]:
    """The content of `flowprep info --json`."""
    videos, fields, dropped = Counter[Any](), Counter[Any](), Counter[int]()
    frames, unfinished, notes = 0, 0, []
    for key in store.index.places:
        history = History(store.index.entries(key))
        unfinished += bool(history.unfinished) and not history.failure
        if history.facts and history.is_visible:
            frames += history.facts.frames
            notes += [{"key": key, "note": note} for note in history.facts.notes]
            dropped.update(history.dropped_strides)
            for stack, parts in history.stacks.items():
                videos[stack, parts[0].codec] += 1
                fields[stack, parts[0].codec] += parts[-1].stop
    return {
        "path": str(store.path),
        "format_version": FORMAT_VERSION,
        **asdict(store.settings.geometry),
        "codec": store.settings.codec,
        "precision": store.settings.precision,
        "methods": store.settings.methods,
        "videos": len(store),
        "frames": frames,
        "unfinished_videos": unfinished,
        "stacks": [
            {**stack._asdict(), "codec": codec, "videos": count, "fields": fields[stack, codec]}
            for (stack, codec), count in sorted(videos.items())
        ],
        "dropped_strides": {str(stride): count for stride, count in sorted(dropped.items())},
        "dataset": store.annotations.dataset,
        "classes": store.classes,
        "samples": len(store.samples),
        "splits": store.annotations.split_names,
        "shards": len(store.index.shards),
        "damaged_shards": sorted(store.index.damaged),
        "bytes": size_on_disk(store.path),
        "failures": [failure._asdict() for failure in store.failures],
        "notes": notes,
    }
