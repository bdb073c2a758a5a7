"""Twin of kernels/colour.cu."""

import cv2
import numpy as np


def to_grey(rgb: np.ndarray, pixels: int, grey: np.ndarray) -> None:
    for frame, out in zip(rgb, grey):
        cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY, dst=out)
