"""From a decoded frame to the upright, resized views of it that a run needs."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from flowprep.video.folder import read_image
from flowprep.video.geometry import View

_HD_PIXELS = 1280 * 720


class Picture:
    """A PyAV frame, or the path of an image."""

    def __init__(self, frame: Any) -> None:
        self.frame, self.bgr = frame, read_image(frame) if isinstance(frame, str) else None
        if self.bgr is None:
            self.turns = round(frame.rotation / 90) % 4
            self.size = (frame.height, frame.width) if self.turns % 2 else (frame.width, frame.height)
        else:
            self.turns, self.size = 0, (self.bgr.shape[1], self.bgr.shape[0])


class Converter:
    """Makes `views` at `size`. One serves a whole video, so that FFmpeg's scalers are set up once."""

    def __init__(self, views: Sequence[View], size: tuple[int, int]) -> None:
        self.views, self.size = views, size
        self.to_bgr, self.to_small = VideoReformatter(), {view: VideoReformatter() for view in views}

    def convert(self, picture: Picture, outs: Sequence[np.ndarray]) -> None:
        """Write each view of `picture` to its array in `outs`."""
        (width, height), bgr, grey = self.size, picture.bgr, None
        source_pixels = picture.size[0] * picture.size[1]
        # Converting a whole HD frame to BGR and averaging that costs as much as decoding it.
        shrinks_early = bgr is None and source_pixels >= max(_HD_PIXELS, 4 * width * height)
        for view, out in zip(self.views, outs):
            if shrinks_early and view.resize == "area":
                out[...] = np.rot90(self._shrunk(picture, view), picture.turns)
                continue
            if bgr is None:
                bgr = self.to_bgr.reformat(picture.frame, format="bgr24", threads=1).to_ndarray()
                bgr = np.rot90(bgr, picture.turns) if picture.turns else bgr
            if view.colour:
                cv2.cvtColor(self._resized(bgr, view), cv2.COLOR_BGR2RGB, dst=out)
            else:
                grey = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY) if grey is None else grey
                out[...] = self._resized(grey, view)

    def _shrunk(self, picture: Picture, view: View) -> np.ndarray:
        width, height = self.size[::-1] if picture.turns % 2 else self.size
        kind = "rgb24" if view.colour else "gray"
        small = self.to_small[view].reformat(picture.frame, width, height, kind, interpolation="AREA", threads=1)
        return small.to_ndarray()

    def _resized(self, image: np.ndarray, view: View) -> np.ndarray:
        (width, height), (source_height, source_width) = self.size, image.shape[:2]
        if (width, height) == (source_width, source_height):
            return image
        by_area = view.resize == "area" and width <= source_width and height <= source_height
        return cv2.resize(image, self.size, interpolation=cv2.INTER_AREA if by_area else cv2.INTER_LINEAR)
