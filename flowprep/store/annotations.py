"""Labels, spans and splits. They live outside the shards, so they can change without recomputing flow.

The file holds a data set's whole list, under the names that the list uses. Names are matched to keys on loading, so it
does not depend on which videos are stored: runs may add videos later, or write the same file at once.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from flowprep.store.files import read_json, write_file
from flowprep.store.matching import Naming, match
from flowprep.store.settings import check_version

ANNOTATIONS_FILE = "annotations.json"
_ANNOTATIONS_VERSION = 1


class Span(NamedTuple):
    """From `start` up to, but without, `stop`: in seconds, or in the source's frames counted from 0."""

    start: float
    stop: float
    unit: Literal["seconds", "frames"]


@dataclass(frozen=True)
class Sample:
    video: str  # a key
    labels: tuple[int, ...] = ()  # positions in the class list
    span: Span | None = None  # None is the whole video
    group: str | None = None  # who acts in it; a group is never on both sides of a made-up split
    splits: dict[str, str] = field(default_factory=dict)  # split name ("1", "2", ...) -> "train", "val" or "test"
    actions: tuple[tuple[int, Span], ...] = ()  # when each label applies, where the data set says (Charades)


@dataclass(frozen=True)
class Annotations:
    classes: list[str]
    samples: list[Sample]
    dataset: str | None = None  # None: labelled by folder
    multi_label: bool = False

    @property
    def split_names(self) -> list[str]:
        return sorted({name for sample in self.samples for name in sample.splits})


def save_annotations(store: Path, annotations: Annotations, naming: Naming | None = None) -> None:
    """Replace the store's annotations. A sample's `video` is a key, or a name that `naming` matches to one."""
    content = {"format_version": _ANNOTATIONS_VERSION, "naming": (naming or Naming())._asdict(), **vars(annotations)}
    write_file(store / ANNOTATIONS_FILE, json.dumps(content, default=vars).encode())


def load_annotations(store: Path, videos: Sequence[str]) -> Annotations:
    """The annotations of the stored `videos`."""
    if not (store / ANNOTATIONS_FILE).exists():
        folders = [PurePosixPath(key).parent.name for key in videos]
        numbers = {name: number for number, name in enumerate(sorted(set(folders) - {""}))}
        samples = [Sample(key, (numbers[name],) if name else ()) for key, name in zip(videos, folders)]
        return Annotations(list(numbers), samples)
    stored = read_json(store / ANNOTATIONS_FILE)
    check_version(stored["format_version"], store / ANNOTATIONS_FILE)
    keys = match((each["video"] for each in stored["samples"]), videos, Naming(**stored["naming"])).keys
    samples = [_sample(keys[each["video"]], each) for each in stored["samples"] if each["video"] in keys]
    return Annotations(stored["classes"], samples, stored["dataset"], stored["multi_label"])


def _sample(key: str, row: dict[str, Any]) -> Sample:
    actions = tuple((label, Span(*span)) for label, span in row["actions"])
    return Sample(key, tuple(row["labels"]), row["span"] and Span(*row["span"]), row["group"], row["splits"], actions)
