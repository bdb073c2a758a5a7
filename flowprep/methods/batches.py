"""Which fields a batch holds: spans of several clips and strides, laid end to end."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowprep.devices import Array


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
        return Batch(self.method, cut_spans(self.spans, rows), self.flow[rows])


def cut_spans(spans: list[Span], rows: slice) -> list[Span]:
    """The fields `rows` of `spans`, counted end to end."""
    cut = []
    for index, part in overlaps([span.length for span in spans], rows):
        span = spans[index]
        cut.append(span._replace(start=span.start + part.start, stop=span.start + part.stop))
    return cut


def overlaps(lengths: list[int], part: slice) -> Iterator[tuple[int, slice]]:
    """For sequences of these `lengths` laid end to end: the index of each that `part` touches, and where it does."""
    first = 0
    for index, length in enumerate(lengths):
        start, stop = max(part.start - first, 0), min(part.stop - first, length)
        if start < stop:
            yield index, slice(start, stop)
        first += length
