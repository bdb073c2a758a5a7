"""The Middlebury colour wheel (Baker et al., 2011): hue is direction, and saturation is speed."""

from functools import cache

import cv2
import numpy as np

# Red, yellow, green, cyan, blue, magenta and red again, at their steps round the wheel.
_CORNERS = np.array([(1, 0, 0), (1, 1, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 1), (1, 0, 0)])
_CORNER_STEPS = np.cumsum([0, 15, 6, 4, 11, 13, 6])
_SPEEDS = 255


def flow_colours(flow: np.ndarray, full_px: float) -> np.ndarray:
    """(2, H, W) flow as (H, W, 3) uint8 RGB. Still is white, and `full_px` or more is the full colour."""
    u, v = np.ascontiguousarray(flow, np.float32)
    speed, degrees = cv2.cartToPolar(u, v, angleInDegrees=True)
    speed = np.minimum(speed * np.float32(_SPEEDS / full_px), _SPEEDS)
    return cv2.remap(_table(), speed, degrees, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)


def draw_wheel(side: int) -> np.ndarray:
    """(side, side, 3): each vector's colour at the place that it points to, on white."""
    v, u = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    cover = np.clip((1 - np.hypot(u, v)) * side / 2 + 0.5, 0, 1)[..., None]
    return np.rint(flow_colours(np.stack([u, v]), 1) * cover + 255 * (1 - cover)).astype(np.uint8)


@cache
def _table() -> np.ndarray:
    """Colours by degrees clockwise from rightwards, and by speed."""
    steps = np.linspace(0, _CORNER_STEPS[-1], 361)
    hues = np.stack([np.interp(steps, _CORNER_STEPS, channel) for channel in _CORNERS.T], axis=1)
    speeds = np.linspace(0, 1, _SPEEDS + 1)[:, None]
    return np.rint(255 * (1 - speeds * (1 - hues[:, None]))).astype(np.uint8)
