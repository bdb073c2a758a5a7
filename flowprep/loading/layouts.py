"""The orders of axes that networks expect."""

import numpy as np

LAYOUTS = ("fields", "tsn", "i3d")


def arranged(name: str, array: np.ndarray, layout: str, segments: int) -> np.ndarray:
    """An item's "flow", "rgb" or "occlusion", which is (..., T, channels, H, W), in `layout`. Nothing is copied."""
    if layout == "tsn" and name in ("flow", "occlusion"):
        return array.reshape(*array.shape[:-4], segments, -1, *array.shape[-2:])
    if name == "occlusion":
        return array[..., 0, :, :]
    return array.swapaxes(-4, -3) if layout == "i3d" else array
