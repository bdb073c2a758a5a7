"""Labels, spans and splits. They live outside the shards, so they can change without recomputing flow."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from flowprep.store.files import read_json, write_json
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


@dataclass(frozen=True)
class Annotations:
    classes: list[str]
    samples: list[Sample]
    dataset: str | None = None  # None: labelled by folder
    multi_label: bool = False

    @property
    def split_names(self) -> list[str]:
        return sorted({name for sample in self.samples for name in sample.splits})


def save_annotations(store: Path, annotations: Annotations) -> None:
    write_json(store / ANNOTATIONS_FILE, {"format_version": _ANNOTATIONS_VERSION, **asdict(annotations)})


def load_annotations(store: Path, videos: Sequence[str]) -> Annotations:
    """The annotations of the stored `videos`."""
    if not (store / ANNOTATIONS_FILE).exists():
        folders = [PurePosixPath(key).parent.name for key in videos]
        numbers = {name: number for number, name in enumerate(sorted(set(folders) - {""}))}
        samples = [Sample(key, (numbers[name],) if name else ()) for key, name in zip(videos, folders)]
        return Annotations(list(numbers), samples)
    stored, present = read_json(store / ANNOTATIONS_FILE), set(videos)
    check_version(stored["format_version"], store / ANNOTATIONS_FILE)
    samples = [
        Sample(
            each["video"], tuple(each["labels"]), each["span"] and Span(*each["span"]), each["group"], each["splits"]
        )
        for each in stored["samples"]
        if each["video"] in present
    ]
    return Annotations(stored["classes"], samples, stored["dataset"], stored["multi_label"])
