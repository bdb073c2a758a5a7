"""Where a clip lies in the frame: which window of it, at what size, and whether it is mirrored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from flowprep.errors import FlowprepError
from flowprep.limits import MAX_SIDE_PX, positive_number, whole_number
from flowprep.loading.timing import Random
from flowprep.slicing import slices
from flowprep.store.codecs import WHOLE, Crop

Size = int | tuple[int, int]
_CACHED_PIXELS = 1 << 16  # so many vectors stay in the processor's cache from one step to the next


class Placement(NamedTuple):
    """A window of the stored frame, the size that it is given, and whether it is mirrored."""

    window: Crop
    width: int
    height: int
    mirrored: bool

    def put_flow(self, flow: Iterable[np.ndarray], bound: float | None, out: np.ndarray) -> None:
        """Write the windows of N fields, each (2, h, w), to (N, 2, H, W) `out`, which may be `flow` itself.

        Vectors stretch and turn with the image. They are then divided by `bound`, if any, and clipped to ±1.
        """
        fields = iter(flow)
        for part in slices(len(out), max(1, _CACHED_PIXELS // (self.height * self.width))):
            batch = out[part]
            for placed, field in zip(batch, fields):
                if self.mirrored or field.shape != placed.shape:
                    self._moved(field[0], placed[0])
                    self._moved(field[1], placed[1])
                else:
                    placed[:] = field
            height, width = field.shape[1:]
            factors = (self.width / width * (-1 if self.mirrored else 1), self.height / height)
            for component, factor in enumerate(factors):
                if factor != 1:
                    batch[:, component] *= np.float32(factor)
            if bound:
                np.divide(batch, np.float32(bound), out=batch).clip(-1, 1, out=batch)

    def put_mask(self, mask: np.ndarray, out: np.ndarray) -> None:
        """Write the window of a boolean mask, (h, w), to `out`. A pixel is set if most of what it is made from is."""
        levels = mask * np.uint8(255)
        np.greater(self._moved(levels, out.view(np.uint8)), 127, out=out)

    def of_images(self, images: np.ndarray) -> np.ndarray:
        """From the window of (N, h, w, 3) images, which may be overwritten."""
        out = _room_for(images, (len(images), self.height, self.width, 3))
        for image, placed in zip(images, out):
            self._moved(image, placed)
        return out

    def of_flow(self, flow: np.ndarray, bound: float | None) -> np.ndarray:
        """`put_flow` for (N, 2, h, w) flow, which may be overwritten."""
        out = _room_for(np.ascontiguousarray(flow), (len(flow), 2, self.height, self.width))
        self.put_flow(flow, bound, out)
        return out

    def _moved(self, image: np.ndarray, out: np.ndarray) -> np.ndarray:
        """`image` resized and mirrored into `out`, or `image` itself if it needs neither."""
        height, width = image.shape[:2]
        if (width, height) != (self.width, self.height):
            # Bilinear sampling skips pixels once it shrinks by more than half.
            how = cv2.INTER_AREA if width >= 2 * self.width and height >= 2 * self.height else cv2.INTER_LINEAR
            image = cv2.resize(image, (self.width, self.height), dst=out, interpolation=how)
        return cv2.flip(image, 1, dst=out) if self.mirrored else image


@dataclass(frozen=True)
class Framing:
    """Resize, then crop, then flip; `ClipSampler` describes the fields."""

    resize: Size | None
    crop: Size | None = None
    crop_scales: tuple[float, ...] = (1.0,)
    flip: bool = False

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

    def place_whole(self, width: int, height: int) -> Placement:
        """The whole frame, resized but not cropped."""
        resized, _ = self.sizes(width, height)
        return Placement(WHOLE, *resized, False)


def _room_for(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` itself if it has this shape, so that it is changed in place."""
    return array if array.shape == shape else np.empty(shape, array.dtype)


def _sides(name: str, size: Size) -> tuple[int, int]:
    if not isinstance(size, tuple | list):
        return size, size
    if len(size) != 2:
        raise FlowprepError(f"{name} is {size!r}; give a number or (width, height)")
    return size[0], size[1]
