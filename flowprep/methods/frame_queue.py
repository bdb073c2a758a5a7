"""Frames of one size that wait for their batch to fill up, and solving them once it has."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from flowprep.devices import Array
from flowprep.methods.base import Memo
from flowprep.methods.batches import Batch, Span, Wanted, cut_spans, overlaps
from flowprep.methods.window import Window, with_channels
from flowprep.slicing import slices
from flowprep.video.geometry import View

Frames = Mapping[View, Array]  # the same (N, H, W) grey or (N, H, W, 3) RGB frames, in each method's view


def shape_of(frames: Frames) -> tuple[int, int, int]:
    """(N, H, W)."""
    return next(iter(frames.values())).shape[:3]


class _Stretch(NamedTuple):
    """Frames `start` to `stop` of a clip. `offset` is as in Span."""

    start: int
    stop: int
    offset: int


class FrameQueue:
    """The frames of several clips, one clip after another. `views` has each method's, by its name."""

    def __init__(self, window: Window, views: Mapping[str, View]) -> None:
        self.window, self._views = window, views
        self.stretches: dict[Wanted, _Stretch] = {}
        self._chunks: list[Frames] = []
        self._count = 0

    @property
    def room(self) -> int:
        """How many more frames the batch takes."""
        return self.window.batch_frames - self._count

    def add(self, wanted: Wanted, position: int, frames: Frames) -> None:
        """Append a clip's next frames, the first of which has the number `position`."""
        count = shape_of(frames)[0]
        new = _Stretch(position, position, offset=self.window.pushed + self._count - position)
        self.stretches[wanted] = self.stretches.get(wanted, new)._replace(stop=position + count)
        self._chunks.append(frames)
        self._count += count

    def solve(self) -> Iterator[Batch]:
        """Solve every pair that ends in these frames. The queue is then empty."""
        window = self.window
        list(window.in_parts(self._count, self._push))
        # Shortest first, because a method may build a long stride from what it kept of the shorter ones.
        spans = sorted(self._spans(), key=lambda span: abs(span.stride))
        for rows in slices(sum(span.length for span in spans), window.workspace.batch_pairs):
            batch = cut_spans(spans, rows)
            memo: Memo = {}
            for name in window.methods:
                own = [span for span in batch if span.stride in span.wanted.strides.get(name, ())]
                count = sum(span.length for span in own)
                yield from window.in_parts(count, partial(self._solve_rows, name, own, memo))
        self.stretches, self._chunks, self._count = {}, [], 0

    def _push(self, part: slice) -> None:
        """Upload `part` of the frames, once for each view, and prepare them."""
        device, chunks = self.window.workspace.device, self._chunks
        pieces = list(overlaps([shape_of(chunk)[0] for chunk in chunks], part))
        with ExitStack() as uploads:
            on_device = {}
            for view in set(self._views.values()):
                joined = uploads.enter_context(device.uploading([chunks[index][view][rows] for index, rows in pieces]))
                on_device[view] = with_channels(device, joined, view.colour)
            self.window.push({name: on_device[view] for name, view in self._views.items()})

    def _spans(self) -> Iterator[Span]:
        for wanted, (start, stop, offset) in self.stretches.items():
            for stride in sorted(set().union(*wanted.strides.values())):
                first = max(wanted.start, start - abs(stride))
                end = stop - abs(stride) if wanted.stop is None else min(stop - abs(stride), wanted.stop)
                if first < end:
                    yield Span(wanted, stride, first, end, offset)

    def _solve_rows(self, method: str, spans: list[Span], memo: Memo, rows: slice) -> Batch:
        spans = cut_spans(spans, rows)
        pairs = np.concatenate([span.pairs() for span in spans])
        return Batch(method, spans, self.window.solve(method, pairs, memo))
