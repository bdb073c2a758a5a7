"""Giving frames usable times, and resampling them to a frame rate."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import TypeVar

Frame = TypeVar("Frame")

_LOOKAHEAD = 12  # stamps that are out of order show within a few groups of B-frames
_LONGEST_GAP_SECONDS = 3600


def with_times(frames: Iterable[tuple[Frame, float | None]], fps: float) -> Iterator[tuple[Frame, float]]:
    """Strictly increasing seconds from the first frame: by the stamps while they are usable, and then by `fps`."""
    frames = iter(frames)
    head = list(islice(frames, _LOOKAHEAD))
    stamps = [math.nan if stamp is None else stamp for _, stamp in head]
    usable = all(earlier < later for earlier, later in pairwise(stamps))
    last_stamped, unstamped = 0.0, 0
    for index, (frame, stamp) in enumerate(chain((head.pop(0) for _ in stamps), frames)):
        if index:
            stamped = math.nan if stamp is None else stamp - stamps[0]
            usable = usable and 0 < stamped - last_stamped < _LONGEST_GAP_SECONDS
            last_stamped, unstamped = (stamped, 0) if usable else (last_stamped, unstamped + 1)
        yield frame, last_stamped + unstamped / fps


def resample(frames: Iterable[tuple[Frame, float]], source_fps: float, fps: float) -> Iterator[tuple[Frame, int]]:
    """For each multiple of 1 / `fps` within the video, the nearest frame and its number. Ties go to the earlier."""
    emitted = 0
    for index, (now, following) in enumerate(pairwise(chain(frames, [None]))):
        if now is not None:
            frame, seconds = now
            until = (seconds + following[1]) / 2 + 1e-6 if following else seconds + 1 / source_fps - 1e-3 / fps
            while emitted / fps <= until or not emitted:
                emitted += 1
                yield frame, index
