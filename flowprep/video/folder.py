"""A folder of numbered images, with the interface of a video file."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import cv2
import numpy as np

from flowprep.errors import VideoError
from flowprep.limits import MAX_SOURCE_PIXELS
from flowprep.video.sources import images_in


class FrameFolder:
    stream_number = 0

    def __init__(self, path: str, fps: float) -> None:
        names, self.notes = in_order(images_in(path))
        self.files, self.fps = [os.path.join(path, name) for name in names], fps
        if not self.files:
            raise VideoError("decode", "the folder holds no videos or images")

    @cached_property
    def size(self) -> tuple[int, int]:
        height, width = read_image(self.files[0]).shape[:2]
        return width, height

    def close(self) -> None:
        pass

    def estimated_frames(self) -> int:
        return len(self.files)

    def frames(self) -> Iterator[tuple[str, None]]:
        """Each image's path, so that a frame that is passed over is never read."""
        return ((file, None) for file in self.files)


def in_order(names: list[str]) -> tuple[list[str], list[str]]:
    """Image names by their numbers (2 before 10), and notes on what is odd. Raises VideoError if that is ambiguous."""
    stems = {name: os.path.splitext(name)[0] for name in names}
    if all(re.fullmatch(r"\d+(\.\d+)?", stem) for stem in stems.values()):
        numbers: dict[str, tuple[float, ...]] = {name: (float(stem),) for name, stem in stems.items()}
    else:
        numbers = {name: tuple(map(int, re.findall(r"\d+", stem))) for name, stem in stems.items()}
    ordered = sorted((name for name in names if numbers[name]), key=numbers.__getitem__)
    if not ordered:
        return names, []
    # The last number counts the frames, unless there are so many that they are a date and time.
    counters = [numbers[name] if len(numbers[name]) > 2 else numbers[name][-1:] for name in ordered]
    if len(set(counters)) < len(ordered) and len({numbers[name][0] for name in ordered}) < len(ordered):
        first = {counter: name for counter, name in zip(counters[::-1], ordered[::-1])}
        one, other = next((first[counter], name) for counter, name in zip(counters, ordered) if first[counter] != name)
        raise VideoError("decode", f"the folder mixes image sequences, such as {one} and {other}; keep one")
    notes = [f"{name} has no number, and is left out" for name in names if not numbers[name]][:3]
    steps = [numbers[later][-1] - numbers[earlier][-1] for earlier, later in pairwise(ordered)]
    if 1 in steps and max(steps) > 1:
        notes.append(f"the frame numbers have a gap after {ordered[steps.index(max(steps))]}")
    return ordered, notes


def read_image(path: str) -> np.ndarray:
    """(H, W, 3) BGR, upright."""
    data = np.fromfile(path, np.uint8)
    try:
        image = cv2.imdecode(data, cv2.IMREAD_COLOR)
    except cv2.error:
        image = None
    if image is None:
        raise VideoError("decode", f"{os.path.basename(path)} is not a readable image")
    if image.shape[0] * image.shape[1] > MAX_SOURCE_PIXELS:
        raise VideoError("decode", f"{os.path.basename(path)} is past the limit of 8192x8192")
    return image
