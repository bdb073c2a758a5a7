"""What every step of a training run needs to know: the data, the device, the seed, and where files and news go."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from flowprep.paths import refuse_urls
from flowprep.store import Sample, StackKey, Store, open_store
from flowprep.train.cache import ARRAYS_FOLDER, content_of, digest, identities
from flowprep.train.needs import require_labels
from flowprep.train.runs import Run, start_run
from flowprep.train.splits import Protocol, make_protocol
from flowprep.units import format_seconds

Item = TypeVar("Item")
Say = Callable[[str], None]
_PROGRESS_SECONDS = 10


def quiet(text: str) -> None:
    """The default for `say`."""


class Progress:
    def __init__(self, say: Say, label: str, total: int, unit: str, start: int = 0) -> None:
        self._say, self._label, self._total, self._unit, self._start = say, label, total, unit, start
        self._began = self._shown = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._shown >= _PROGRESS_SECONDS

    def show(self, done: int, *notes: str) -> None:
        self._shown = time.monotonic()
        left = format_seconds((self._shown - self._began) * (self._total - done) / (done - self._start))
        self._say(", ".join([f"{self._label}: {done:,}/{self._total:,} {self._unit}", *notes, f"{left} left"]))


@dataclass(frozen=True)
class Workspace:
    store: Store
    protocol: Protocol
    folder: Path  # the run's
    device: str = "auto"
    say: Say = quiet
    workers: int | None = None  # that load clips or follow tracks; None chooses
    overwrite: bool = False
    asked: dict[str, Any] = field(default_factory=dict)  # the options that made `protocol`

    def start_run(self, model: str, options: dict[str, Any]) -> Run:
        return start_run(self.folder, model, self.store, self.asked | options, overwrite=self.overwrite)

    @property
    def seed(self) -> int:
        return self.protocol.seed

    def samples(self, positions: Iterable[int]) -> list[Sample]:
        return [self.protocol.samples[position] for position in positions]

    def facts(self, positions: Sequence[int] | np.ndarray, *, labels: bool) -> str:
        """A name for the samples at `positions`, for `file`."""
        learnt = [self.protocol.targets[positions], self.protocol.multi_label] if labels else []
        return digest(identities(self.store, self.samples(positions)), *learnt)

    def flow_facts(self, items: Sequence[tuple[int, StackKey]]) -> str:
        """A name for each position's stack, with how it was solved and stored, for `file`."""
        stored = []
        for position, key in items:
            video = self.store[self.protocol.samples[position].video]
            stack = video.stack(key) if key.length(video.frames) else None
            stored.append([key, None if stack is None else (stack.codec, stack.step_px, stack.derived)])
        return digest(stored, {key.method: self.store.settings.methods.get(key.method) for _, key in items})

    def file(self, kind: str, *facts: Any) -> Path:
        """Where the arrays that follow from the seed and `facts` belong."""
        return self.folder / ARRAYS_FOLDER / f"{kind}-{digest(self.seed, *facts)}.safetensors"

    def progress(self, label: str, total: int, unit: str, start: int = 0) -> Progress:
        return Progress(self.say, label, total, unit, start)

    def counted(self, label: str, items: Iterable[Item], total: int) -> Iterator[Item]:
        """`items`, with news of how many videos are done."""
        progress = self.progress(label, total, "videos")
        for done, item in enumerate(items, 1):
            yield item
            if progress.is_due():
                progress.show(done)


def open_workspace(
    store: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    group_by: str | None = None,
    folds: int | None = None,
    split: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Workspace:
    """Choose the protocol for the store's labels. Nothing is written yet. `options` are the rest of Workspace's."""
    refuse_urls(output)
    opened = open_store(store)
    require_labels(opened)
    asked: dict[str, Any] = {"group_by": group_by, "folds": folds, "split": split, "seed": seed}
    protocol = make_protocol(opened.annotations, **asked, content=partial(content_of, opened))
    return Workspace(opened, protocol, Path(output), asked=asked, **options)
