"""A folder of numbered images, with the interface of a video file."""

import os
from collections.abc import Iterator
from functools import cached_property

import cv2
import numpy as np

from flowprep.errors import VideoError
from flowprep.limits import MAX_SOURCE_PIXELS
from flowprep.video.sources import frame_files


class FrameFolder:
    def __init__(self, path: str, fps: float) -> None:
        self.files, self.fps = frame_files(path), fps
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
