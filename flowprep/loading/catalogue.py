"""The items of a sampler: each one's sample, stacks and frames. All is checked now, and not hours into training."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flowprep.errors import FlowprepError
from flowprep.limits import checked_stride, listed, positive_number
from flowprep.loading.reading import Grid
from flowprep.loading.timing import Timing, fitting_strides, start_frames
from flowprep.store import Sample, StackKey, Store, Video

Choice = tuple[str | None, int, float] | StackKey  # method, stride, γ


class Origin(NamedTuple):
    """Where an item comes from."""

    position: int  # its sample's, among those chosen
    sample: Sample
    starts: range  # the frames at which its fields may start
    stacks: Grid
    fitting: list[int]  # the strides that the sample is long enough for


class Catalogue:
    """The origins of the items that `samples` give. `stacks` has a grid for each sample.

    A sample that is too short for a stride is listed in `skipped`, unless `keeps_short`. `check` is called for each of
    the others, with its video and the rows of its grid that fit.
    """

    def __init__(
        self,
        store: Store,
        samples: Sequence[Sample],
        stacks: Sequence[Grid],
        timing: Timing,
        keeps_short: bool,
        check: Callable[[Video, Grid], None],
    ) -> None:
        self.samples: list[Sample] = []
        self.skipped: list[Sample] = []
        self._stacks, self._keeps_short = stacks, keeps_short
        rows = []
        for position, (sample, grid, video) in enumerate(zip(samples, stacks, _videos(store, samples))):
            frames = video.frame_range(sample.span)
            fitting = fitting_strides(frames, _strides(grid))
            if len(fitting) < len(grid) and not keeps_short:
                self.skipped.append(sample)
                continue
            check(video, [keys for keys in grid if keys[0].stride in fitting])
            first = min(frames.start, video.frames - 1)  # stands in for the fields of a sample that has none
            starts = start_frames(frames, fitting) if fitting else range(first, first + 1)
            for part in timing.sliding_windows(starts):
                self.samples.append(sample)
                rows.append((position, part.start, part.stop, len(frames)))
        self._rows = np.array(rows, np.int64)

    def __getitem__(self, item: int) -> Origin:
        sample, (position, start, stop, frames) = self.samples[item], self._rows[item].tolist()
        grid = self._stacks[position]
        fitting = fitting_strides(range(frames), _strides(grid)) if self._keeps_short else _strides(grid)
        return Origin(position, sample, range(start, stop), grid, fitting)


def stack_grid(store: Store, method: str | None, stride: Any, gamma: Any, **correction: Any) -> Grid:
    """The stacks of one or a list of strides, and one or a list of γ. `correction` is for `Store.resolve`."""
    strides = _distinct("stride", stride, checked_stride)
    gammas = _distinct("gamma", gamma, lambda each: positive_number("gamma", each))
    return [[store.resolve(stride, gamma, method=method, **correction) for gamma in gammas] for stride in strides]


def chosen_grids(store: Store, choices: Sequence[Choice], **correction: Any) -> list[Grid]:
    """A grid of one stack for each choice."""

    @cache
    def grid(choice: Choice) -> Grid:
        if isinstance(choice, StackKey):
            return [[choice]]
        method, stride, gamma = choice
        return stack_grid(store, method, stride, gamma, **correction)

    if any(is_list(value) for choice in choices for value in choice):
        raise FlowprepError("a choice has a list; give each sample one method, one stride and one gamma")
    return [grid(choice if isinstance(choice, tuple) else tuple(choice)) for choice in choices]


def is_list(value: object) -> bool:
    """Whether an option has several values, and so gives an axis."""
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)


def _distinct(name: str, value: Any, check: Callable[[Any], Any]) -> list[Any]:
    values = [check(each) for each in (listed(name, value) if is_list(value) else [value])]
    if len(set(values)) < len(values):
        raise FlowprepError(f"{name} is {value!r}; give each only once")
    return values


def _strides(grid: Grid) -> list[int]:
    return [keys[0].stride for keys in grid]


def _videos(store: Store, samples: Sequence[Sample]) -> Iterator[Video]:
    """Each sample's video. Neighbours share one, and so its timestamps are read once."""
    video = None
    for sample in samples:
        video = video if video and video.key == sample.video else store[sample.video]
        yield video
