"""Opening a store and finding its videos' stacks."""

import os
import shlex
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from flowprep.correction import DEFAULT_SCALE_PX, Correction
from flowprep.errors import NotStoredError
from flowprep.store.annotations import Annotations, Sample, Span, load_annotations
from flowprep.store.index import Index
from flowprep.store.records import RGB_STACK, Failure, History, StackKey
from flowprep.store.settings import load_settings
from flowprep.store.shard import read_times
from flowprep.store.stacks import FlowStack, FrameStack

MOST_DERIVED_ERROR_PX = 0.5


def open_store(path: str | os.PathLike[str]) -> "Store":
    """The store in the folder `path`, as it is now. It can be pickled, and used after a fork."""
    store = Store(Path(os.path.abspath(path)))
    for reason in store.index.damaged.values():
        warnings.warn(reason, RuntimeWarning, stacklevel=2)
    return store


class Store:
    """Videos by key.

    Attributes
    ----------
    path : the folder
    settings : frame size and rate (`geometry`), and each method's parameters
    """

    def __init__(self, path: Path) -> None:
        self.path, self.settings, self.index = path, load_settings(path), Index(path)

    @cached_property
    def videos(self) -> list[str]:
        """The keys of the stored videos, sorted: paths relative to the input folder, such as "golf/a.avi"."""
        hidden = {key for key in self.index.doubtful_keys() if key not in self}
        return sorted(key for key in self.index.places if key not in hidden)

    @cached_property
    def failures(self) -> list[Failure]:
        histories = (History(self.index.entries(key)) for key in sorted(self.index.doubtful_keys()))
        return [history.failure for history in histories if history.failure]

    @cached_property
    def annotations(self) -> Annotations:
        """Classes and samples. With none attached, each video is one sample, and its folder is its label."""
        return load_annotations(self.path, self.videos)

    @property
    def samples(self) -> list[Sample]:
        return self.annotations.samples

    @property
    def classes(self) -> list[str]:
        return self.annotations.classes

    def __len__(self) -> int:
        return len(self.videos)

    def __iter__(self) -> Iterator[str]:
        return iter(self.videos)

    def __contains__(self, key: str) -> bool:
        history = self.index.history(key)
        return history is not None and history.is_visible

    def __getitem__(self, key: str) -> "Video":
        history = self.index.history(key)
        if history and history.is_visible:
            return Video(self.path, history, default_method=self._default_method)
        if history:
            why = f"failed: {history.failure.reason}" if history.failure else "is not finished; run extract again"
            raise NotStoredError(f"{key!r} {why}")
        name = os.path.basename(str(key)).lower()
        example = next((each for each in self.videos if name in each.lower()), next(iter(self.videos), None))
        raise NotStoredError(f"{self.path} has no video {key!r}" + (f"; keys look like {example!r}" if example else ""))

    def __repr__(self) -> str:
        return f"<flowprep store {self.path}: {len(self)} videos>"

    @property
    def _default_method(self) -> str:
        return next(iter(self.settings.methods)) if len(self.settings.methods) == 1 else "tvl1"


class Video:
    """One stored video.

    Attributes
    ----------
    key, source : its name in the store, and the path that it was read from
    frames, width, height, fps : after resizing and resampling
    stacks : the StackKey of each stored stack
    dropped_strides : strides that were asked for, but that it is too short for
    notes : what was unusual about decoding it
    """

    def __init__(self, store: Path, history: History, default_method: str = "tvl1") -> None:
        if history.described is None or history.facts is None:
            raise NotStoredError(f"{history.newest.key!r} has not been decoded")
        self._store, self._facts, self._shard = store, history.facts, history.described.shard
        self._parts, self._default_method, self._given = history.stacks, default_method, history.known.given
        self.key, self.source, self.dropped_strides = history.known.key, history.known.path, history.dropped_strides
        self.frames, self.width, self.height = history.facts[:3]
        self.fps, self.notes, self.stacks = history.facts.fps, list(history.facts.notes), sorted(history.stacks)

    def __repr__(self) -> str:
        return f"<video {self.key!r}: {self.frames} frames of {self.width}x{self.height}, {len(self.stacks)} stacks>"

    @cached_property
    def _times(self) -> tuple[np.ndarray, np.ndarray]:
        return read_times(self._store, self._shard, self._facts)

    @property
    def timestamps(self) -> np.ndarray:
        """(frames,) float64, seconds from the first frame, increasing."""
        return self._times[0]

    @property
    def source_frames(self) -> np.ndarray:
        """(frames,) int64, each frame's number in the source, from 0. It differs from its index under `--fps`."""
        return self._times[1]

    def frame_range(self, span: Span | None) -> range:
        """The frames within `span`. Field t of a stack belongs to it if both t and t + stride do."""
        if span is None:
            return range(self.frames)
        marks = self.timestamps if span.unit == "seconds" else self.source_frames
        return range(*np.searchsorted(marks, [span.start - 1e-6, span.stop - 1e-6]).tolist())

    def flow(
        self,
        stride: int = 1,
        gamma: float = 1.0,
        *,
        method: str | None = None,
        scale: float = DEFAULT_SCALE_PX,
        remove_dominant: bool = False,
    ) -> FlowStack:
        """A lazy (frames - stride, 2, H, W) stack. `method` defaults to the store's only method, or to tvl1.

        A correction that is not stored is derived from the uncorrected `exact` stack, while γ × step is at most
        0.5 px. Otherwise NotStoredError gives the command that computes it.
        """
        correction = Correction(gamma, scale, remove_dominant)
        key = StackKey.of(method or self._default_method, stride, correction)
        if key in self._parts and key != RGB_STACK:
            return FlowStack(self._store, self._parts[key], self._facts)
        if stride >= self.frames:
            raise NotStoredError(f"{self.key!r} has {self.frames} frames, too few for stride {stride}")
        plain = self._parts.get(StackKey(key.method, stride))
        stored = sorted({stack.method for stack in self._parts if stack != RGB_STACK})
        if method is None and stored and key.method not in stored:
            raise NotStoredError(f"{self.key!r} has flow by {', '.join(stored)}; name one with method=")
        if plain is None or key == RGB_STACK:
            raise self._missing(key)
        if plain[0].codec != "exact" or gamma * plain[0].step_px > MOST_DERIVED_ERROR_PX:
            raise self._missing(key, ", and the stored flow is too coarse to derive it from")
        return FlowStack(self._store, plain, self._facts, correction)

    def stack(self, key: StackKey) -> FlowStack:
        """`flow`, for a key such as those in `stacks`."""
        return self.flow(key.stride, key.gamma, method=key.method, scale=key.scale, remove_dominant=key.remove_dominant)

    def rgb(self) -> FrameStack:
        """A lazy (frames, H, W, 3) stack, if the store was made with `--rgb`."""
        if RGB_STACK not in self._parts:
            raise self._missing(RGB_STACK)
        return FrameStack(self._store, self._parts[RGB_STACK], self._facts)

    def extract_command(self, options: str) -> str:
        """The command that runs `extract` with `options` on the input that this video came from."""
        return f"flowprep extract {shlex.join([*self._given, '-o', str(self._store)])} {options}"

    def _missing(self, key: StackKey, why: str = "") -> NotStoredError:
        return NotStoredError(f"{self.key!r} has no {key}{why}; add it with: {self.extract_command(key.options())}")
