"""Where a clip lies in its video: which fields, and which window of them at what size."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from flowprep.errors import FlowprepError
from flowprep.limits import MAX_SIDE_PX, positive_number, whole_number
from flowprep.store.codecs import Crop

Size = int | tuple[int, int]
Random = np.random.Generator | None  # None takes the middle


def choose_fields(count: int, segments: int, length: int, step: int, random: Random) -> np.ndarray:
    """(segments × length,) numbers below `count`: a snippet from each equal share of the possible starts.

    A snippet that is longer than the sample loops.
    """
    starts = max(1, count - (length - 1) * step)
    places = random.random(segments) if random else 0.5
    firsts = ((np.arange(segments) + places) * starts / segments).astype(np.int64)
    return (firsts[:, None] + step * np.arange(length)).ravel() % count


class Placement(NamedTuple):
    """A window of the stored frame, the size that it is given, and whether it is mirrored."""

    window: Crop
    width: int
    height: int
    mirrored: bool

    def of_flow(self, flow: np.ndarray) -> np.ndarray:
        """From the window of (N, 2, h, w) flow, which may be overwritten. Vectors stretch and turn with the image."""
        height, width = flow.shape[2:]
        factors = (self.width / width * (-1 if self.mirrored else 1), self.height / height)
        flow = self.of_images(flow.reshape(-1, height, width)).reshape(-1, 2, self.height, self.width)
        for component, factor in enumerate(factors):
            if factor != 1:
                flow[:, component] *= np.float32(factor)
        return flow

    def of_images(self, images: np.ndarray) -> np.ndarray:
        """From the window of (N, h, w) or (N, h, w, 3) images, which may be overwritten."""
        height, width = images.shape[1:3]
        out = images
        if (width, height) != (self.width, self.height):
            out = np.empty((len(images), self.height, self.width, *images.shape[3:]), images.dtype)
            # Bilinear sampling skips pixels once it shrinks by more than half.
            how = cv2.INTER_AREA if width >= 2 * self.width and height >= 2 * self.height else cv2.INTER_LINEAR
            for image, resized in zip(images, out):
                cv2.resize(image, (self.width, self.height), dst=resized, interpolation=how)
        if self.mirrored:
            rows = out.reshape(-1, *out.shape[2:])
            cv2.flip(rows, 1, dst=rows)
        return out


@dataclass(frozen=True)
class Framing:
    """Resize, then crop, then flip; `FlowClips` describes the fields."""

    resize: Size | None
    crop: Size | None
    crop_scales: tuple[float, ...]
    flip: bool

    def __post_init__(self) -> None:
        for name, size in (("resize", self.resize), ("crop", self.crop)):
            for side in () if size is None else _sides(name, size):
                whole_number(name, side, 1, MAX_SIDE_PX)
        for scale in self.crop_scales or [None]:
            positive_number("a crop scale", scale, 8)

    def sizes(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The (width, height) of a stored frame of this size after resizing, and after cropping."""
        if self.resize is None or isinstance(self.resize, tuple | list):
            resized = _sides("resize", self.resize or (width, height))
        else:
            ratio = self.resize / min(width, height)
            resized = (int(width * ratio + 0.5), int(height * ratio + 0.5))
        cropped = _sides("crop", self.crop or resized)
        if cropped[0] > resized[0] or cropped[1] > resized[1]:
            raise FlowprepError(
                "a crop of {}x{} does not fit frames of {}x{}; enlarge them with resize".format(*cropped, *resized)
            )
        return resized, cropped

    def place(self, width: int, height: int, random: Random) -> Placement:
        """Only the window is decoded and resized, so its edges are rounded to stored pixels."""
        resized, cropped = self.sizes(width, height)
        scale = self.crop_scales[random.integers(len(self.crop_scales))] if random else 1
        ranges = []
        for stored, whole, part in zip((width, height), resized, cropped):
            extent = min(stored, max(1, round(scale * part * stored / whole)))
            start = int(random.integers(stored - extent + 1)) if random else (stored - extent) // 2
            ranges.append(slice(start, start + extent))
        return Placement((ranges[1], ranges[0]), *cropped, bool(self.flip and random and random.random() < 0.5))


def _sides(name: str, size: Size) -> tuple[int, int]:
    if not isinstance(size, tuple | list):
        return size, size
    if len(size) != 2:
        raise FlowprepError(f"{name} is {size!r}; give a number or (width, height)")
    return size[0], size[1]
