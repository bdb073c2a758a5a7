"""Twins of kernels/planes.cu."""

import cv2
import numpy as np


def correlate(
    source: np.ndarray,
    out: np.ndarray,
    width: int,
    height: int,
    across: np.ndarray,
    reach_x: int,
    down: np.ndarray,
    reach_y: int,
) -> None:
    for plane, target in zip(source.reshape(-1, height, width), out.reshape(-1, height, width)):
        cv2.sepFilter2D(plane, -1, across, down, dst=target, borderType=cv2.BORDER_REPLICATE)


def resize(
    source: np.ndarray,
    source_width: int,
    source_height: int,
    source_pitch: int,
    out: np.ndarray,
    width: int,
    height: int,
    pitch: int,
    slots: np.ndarray,
    channels: int,
    is_flow: bool,
) -> None:
    for slot in slots:
        for plane, target in zip(source[slot], out[slot]):
            cv2.resize(plane[:, :source_width], (width, height), dst=target[:, :width])
        out[slot, :, :, width:] = 0
        if is_flow:
            out[slot, 0] *= width / source_width
            out[slot, 1] *= height / source_height
