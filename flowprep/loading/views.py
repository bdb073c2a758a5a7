"""Test views: several clips of a sample, each in several fixed crops."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flowprep.errors import FlowprepError
from flowprep.loading.framing import Size

_CROP_COUNTS = (1, 3, 5, 10)


class FixedCrop(NamedTuple):
    """A crop of the resized frame."""

    rows: slice
    columns: slice
    mirrored: bool = False


def checked_views(views: Any, crop: Size | None, random: bool) -> tuple[int, int]:
    """`views` as (clips, crops), if it goes with the options `crop` and `random`."""
    if not isinstance(views, tuple | list) or len(views) != 2 or views[1] not in _CROP_COUNTS:
        raise FlowprepError(f"views is {views!r}; give (clips, crops), with 1, 3, 5 or 10 crops")
    if views[1] > 1 and crop is None:
        raise FlowprepError(f"views has {views[1]} crops; give their size with crop")
    if random:
        raise FlowprepError("views are fixed; leave out random")
    return views[0], int(views[1])


def fixed_crops(count: int, frame: tuple[int, int], crop: tuple[int, int]) -> list[FixedCrop]:
    """The usual `count` crops of a frame. Sizes are (width, height).

    The centre is first. 3 adds the two ends of the side with more room, 5 the corners, and 10 their mirror images.
    """
    (width, height), right, bottom = crop, frame[0] - crop[0], frame[1] - crop[1]
    middle, centre = bottom // 2, right // 2
    corners = [(middle, centre)]
    if count == 3:
        corners += [(middle, 0), (middle, right)] if right >= bottom else [(0, centre), (bottom, centre)]
    elif count >= 5:
        corners += [(0, 0), (0, right), (bottom, 0), (bottom, right)]
    return [
        FixedCrop(slice(top, top + height), slice(left, left + width), mirrored)
        for top, left in corners
        for mirrored in ((False, True) if count == 10 else (False,))
    ]


def cut_views(images: np.ndarray, clips: np.ndarray, crops: Sequence[FixedCrop], *, is_flow: bool) -> np.ndarray:
    """(clips × crops, ..., T, C, h, w) from (..., N, C, H, W) `images`. `clips` is (clips, T) positions among the N."""
    windows = [images[..., crop.rows, crop.columns] for crop in crops]
    leading, image_shape = images.shape[:-4], windows[0].shape[-3:]
    counts = (len(clips), len(crops), *leading, clips.shape[1])
    like = images[(0,) * len(leading)]  # RGB keeps its channels last in memory
    out = np.empty_like(like, shape=(math.prod(counts), *image_shape)).reshape(*counts, *image_shape)
    for number, (crop, window) in enumerate(zip(crops, windows)):
        if crop.mirrored:
            window = window[..., ::-1].copy(order="K")
            if is_flow:
                window[..., 0, :, :] *= -1
        for (clip, time), position in np.ndenumerate(clips):
            out[clip, number, ..., time, :, :, :] = window[..., position, :, :, :]
    return out.reshape(-1, *out.shape[2:])
