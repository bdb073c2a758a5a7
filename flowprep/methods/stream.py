"""The loop from frames to flow. `extract`, `optical_flow`, `predict` and the benchmarks all run it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from flowprep.devices import Array, Device, is_out_of_memory
from flowprep.errors import FlowprepError
from flowprep.methods import MethodSpec
from flowprep.methods.base import Memo
from flowprep.methods.window import MOST_BATCH_PAIRS, FramesTooLargeError, Window
from flowprep.slicing import slices
from flowprep.video.geometry import View

Result = TypeVar("Result")
Frames = Mapping[View, Array]  # the same (N, H, W) grey or (N, H, W, 3) RGB frames, in each method's view

SPARE_DEVICE_BYTES = 3 << 30  # of unused blocks that a process may keep from others on its GPU


class OutOfMemoryError(FlowprepError, MemoryError):
    """Not even one pair fits the device."""


@dataclass(frozen=True, eq=False)
class Wanted:
    """The fields wanted from one clip. Field t joins frames t and t + |stride|, backwards if stride < 0."""

    clip: Any  # whatever the caller knows the clip by
    strides: Mapping[str, Collection[int]]  # by method name
    start: int = 0  # the fields from `start` up to `stop`, or to the end
    stop: int | None = None


class Span(NamedTuple):
    """Fields `start` to `stop` of a clip at one stride. The clip's frame t is the window's frame t + `offset`."""

    wanted: Wanted
    stride: int
    start: int
    stop: int
    offset: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def pairs(self) -> np.ndarray:
        earlier = np.arange(self.start, self.stop) + self.offset
        later = earlier + abs(self.stride)
        return np.stack([earlier, later] if self.stride > 0 else [later, earlier], axis=1)


class Batch(NamedTuple):
    """Solved fields. `flow` is (N, 2, H, W) float32 on the device, and holds `spans` end to end."""

    method: str
    spans: list[Span]
    flow: Array

    def part(self, rows: slice) -> "Batch":
        return Batch(self.method, _cut(self.spans, rows), self.flow[rows])


class _Stretch(NamedTuple):
    """Frames `start` to `stop` of a clip, which wait to be solved. `offset` is as in Span."""

    wanted: Wanted
    start: int
    stop: int
    offset: int


class FlowStream:
    """Takes the frames of one clip after another, and solves their pairs in batches across strides and clips.

    A clip's fields at one stride come out in order. Memory follows the frame size and the longest of `strides`.
    """

    def __init__(
        self,
        device: Device,
        methods: Sequence[MethodSpec],
        strides: Collection[int],
        most_pairs: int = MOST_BATCH_PAIRS,
    ) -> None:
        self._device, self._methods, self._strides = device, methods, strides
        self._most_pairs = min(most_pairs, MOST_BATCH_PAIRS)  # halved whenever the device runs out of memory
        self._window: Window | None = None
        self._waiting_frames: list[Frames] = []
        self._stretches: list[_Stretch] = []

    def solve(self, clips: Iterable[Iterable[Array]]) -> Iterator[Batch]:
        """Every field of `clips`, each of which is given as consecutive chunks of frames and known by its number."""
        strides = {method.name: self._strides for method in self._methods}
        for number, chunks in enumerate(clips):
            wanted, position = Wanted(number, strides), 0
            for chunk in chunks:
                yield from self.feed(wanted, position, {method.view: chunk for method in self._methods})
                position += len(chunk)
        yield from self.flush()

    def feed(self, wanted: Wanted, position: int, frames: Frames) -> Iterator[Batch]:
        """Take a clip's next frames, the first of which has the number `position`, and yield the batches that fill up.

        Raises FramesTooLargeError, after which other clips may still be fed.
        """
        count, height, width = next(iter(frames.values())).shape[:3]
        if self._window and (self._window.workspace.height, self._window.workspace.width) != (height, width):
            yield from self.flush()
            self._window = None
            self._device.release_memory(SPARE_DEVICE_BYTES)
        window = self._window = self._window or self._shrinking(partial(self._new_window, height, width))
        taken = 0
        while taken < count:
            waiting = self._count_waiting()
            part = slice(taken, min(count, taken + window.batch_frames - waiting))
            self._waiting_frames.append({view: each[part] for view, each in frames.items()})
            start, stop = position + part.start, position + part.stop
            if self.is_waiting(wanted):
                self._stretches[-1] = self._stretches[-1]._replace(stop=stop)
            else:
                self._stretches.append(_Stretch(wanted, start, stop, window.pushed + waiting - start))
            taken = part.stop
            if self._count_waiting() == window.batch_frames:
                yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        """Solve every pair that ends in the frames that are waiting."""
        window = self._window
        if window is None or not self._stretches:
            return
        self.run_in_parts(self._count_waiting(), partial(self._push, window))
        # Shortest first, because a method may build a long stride from what it kept of the shorter ones.
        spans = sorted(self._waiting_spans(), key=lambda span: abs(span.stride))
        for rows in slices(sum(span.length for span in spans), window.workspace.batch_pairs):
            batch = _cut(spans, rows)
            memo: Memo = {}
            for name in window.methods:
                own = [span for span in batch if span.stride in span.wanted.strides.get(name, ())]
                count = sum(span.length for span in own)
                yield from self._in_parts(count, partial(_solve_rows, window, name, own, memo))
        self._waiting_frames, self._stretches = [], []

    def is_waiting(self, wanted: Wanted) -> bool:
        """Whether frames of this clip wait for a batch to fill up."""
        return any(stretch.wanted is wanted for stretch in self._stretches)

    def run_in_parts(self, count: int, work: Callable[[slice], None]) -> None:
        """Call `work` on consecutive parts of `count` items, which get smaller if the device runs out of memory."""
        list(self._in_parts(count, work))

    def _in_parts(self, count: int, work: Callable[[slice], Result]) -> Iterator[Result]:
        done = 0

        def next_part() -> Result:
            nonlocal done
            part = slice(done, min(count, done + self._most_pairs))
            result = work(part)
            done = part.stop
            return result

        while done < count:
            yield self._shrinking(next_part)

    def _shrinking(self, attempt: Callable[[], Result]) -> Result:
        """Call `attempt`, again with half the batch each time that the device runs out of memory."""
        while True:
            try:
                return attempt()
            except Exception as error:
                if isinstance(error, FlowprepError) or not is_out_of_memory(error):
                    raise
                tried = self._window.workspace.batch_pairs if self._window else self._most_pairs
                if tried == 1:
                    kind = OutOfMemoryError if self._window else FramesTooLargeError
                    raise kind(f"the device has no memory for even one pair: {error}") from None
            self._most_pairs = tried // 2
            if self._window:
                self._window.workspace.batch_pairs = self._most_pairs
            self._device.release_memory()

    def _count_waiting(self) -> int:
        return sum(stretch.stop - stretch.start for stretch in self._stretches)

    def _new_window(self, height: int, width: int) -> Window:
        return Window(self._device, self._methods, height, width, self._strides, self._most_pairs)

    def _push(self, window: Window, part: slice) -> None:
        """Upload `part` of the waiting frames, once for each view, and prepare them."""
        device, chunks = self._device, self._waiting_frames
        pieces = list(_overlaps([len(next(iter(chunk.values()))) for chunk in chunks], part))
        on_device = {}
        for view in {method.view for method in self._methods}:
            uploaded = [device.upload(chunks[index][view][rows]) for index, rows in pieces]
            joined = uploaded[0] if len(uploaded) == 1 else device.xp.concatenate(uploaded)
            on_device[view] = _with_channels(device, joined, view.colour)
        window.push({method.name: on_device[method.view] for method in self._methods})

    def _waiting_spans(self) -> Iterator[Span]:
        for wanted, start, stop, offset in self._stretches:
            for stride in sorted(set().union(*wanted.strides.values())):
                first = max(wanted.start, start - abs(stride))
                end = stop - abs(stride) if wanted.stop is None else min(stop - abs(stride), wanted.stop)
                if first < end:
                    yield Span(wanted, stride, first, end, offset)


def _solve_rows(window: Window, method: str, spans: list[Span], memo: Memo, rows: slice) -> Batch:
    spans = _cut(spans, rows)
    pairs = np.concatenate([span.pairs() for span in spans])
    return Batch(method, spans, window.solve(method, pairs, memo))


def _cut(spans: list[Span], rows: slice) -> list[Span]:
    """The fields `rows` of `spans`, counted end to end."""
    cut = []
    for index, part in _overlaps([span.length for span in spans], rows):
        span = spans[index]
        cut.append(span._replace(start=span.start + part.start, stop=span.start + part.stop))
    return cut


def _overlaps(lengths: list[int], part: slice) -> Iterator[tuple[int, slice]]:
    """For sequences of these `lengths` laid end to end: the index of each that `part` touches, and where it does."""
    first = 0
    for index, length in enumerate(lengths):
        start, stop = max(part.start - first, 0), min(part.stop - first, length)
        if start < stop:
            yield index, slice(start, stop)
        first += length


def _with_channels(device: Device, frames: Array, colour: bool) -> Array:
    """Grey or RGB `frames` as RGB if `colour`, and otherwise as grey."""
    if colour == (frames.ndim == 4):
        return frames
    if colour:
        return frames[..., None].repeat(3, axis=3)
    grey = device.xp.empty(frames.shape[:3], np.uint8)
    pixels = frames.shape[1] * frames.shape[2]
    device.run("colour.to_grey", frames, pixels, grey, items=(pixels, len(frames)))
    return grey
