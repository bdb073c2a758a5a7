"""Inputs and measures that many tests share."""

from pathlib import Path

import cv2
import numpy as np

from flowprep.methods import method_spec
from flowprep.methods.arrays import solve_frames

DATA = Path(__file__).parent / "data"


def texture(height, width, seed=0, channels=None):
    """Blurred noise with mean 128 and deviation 50, as uint8."""
    shape = (height, width) if channels is None else (height, width, channels)
    noise = cv2.GaussianBlur(np.random.default_rng(seed).standard_normal(shape), (0, 0), 2)
    return np.clip(128 + 50 * noise / noise.std(), 0, 255).astype(np.uint8)


def panning(count, height, width, dx=1, dy=0, seed=0, channels=None):
    """`count` frames whose content moves by (dx, dy) whole pixels a frame, wrapping round."""
    image = texture(height, width, seed, channels)
    return np.stack([np.roll(image, (t * dy, t * dx), axis=(0, 1)) for t in range(count)])


def end_point_error(flow, expected):
    """Mean length of the difference of two (2, H, W) fields, where `expected` is known. NaN in `flow` spreads."""
    return float(np.hypot(*(flow - expected))[~np.isnan(expected[0])].mean())


def cases(path):
    """The groups of an .npz file whose keys are "case/array"."""
    arrays = np.load(path)
    names = sorted({key.split("/")[0] for key in arrays})
    return {name: {key.split("/")[1]: arrays[key] for key in arrays if key.startswith(f"{name}/")} for name in names}


def flow_on(device, frames, stride=1, method="tvl1", preset=None, **overrides):
    """`optical_flow` on a device object, such as the emulator."""
    return np.asarray(solve_frames(device, method_spec(method, preset, overrides), frames, stride))
