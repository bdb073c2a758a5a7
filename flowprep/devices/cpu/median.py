"""The twin of kernels/median.cu."""

from typing import Any

import numpy as np

from flowprep.devices.cpu.jit import inline, jit
from flowprep.devices.cpu.lanes import maximum, minimum, store
from flowprep.devices.cpu.native import LANES, load


@inline
def _middle_of(a: Any, b: Any, c: Any) -> Any:
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


@inline
def _three_columns(row: np.ndarray, x: int) -> tuple[Any, Any, Any]:
    return load(row, x), load(row, x + 1), load(row, x + 2)


@jit
def median_row(
    source: np.ndarray, above: int, here: int, below: int, gap: int, width: int, scratch: np.ndarray, out: np.ndarray
) -> None:
    """The 3x3 medians of one row, from the rows of `source` at these offsets, whose vectors lie `gap` apart.

    `out` holds `width` rounded up to whole vectors, and `scratch` is three rows of two floats more.
    """
    lows, middles, highs = scratch[0], scratch[1], scratch[2]
    for x in range(0, width, LANES):
        at = x // LANES * gap
        a, b, c = load(source, above + at), load(source, here + at), load(source, below + at)
        store(lows, x + 1, minimum(minimum(a, b), c))
        store(middles, x + 1, _middle_of(a, b, c))
        store(highs, x + 1, maximum(maximum(a, b), c))
    for row in range(3):
        scratch[row, 0] = scratch[row, 1]
        scratch[row, width + 1] = scratch[row, width]
    for x in range(0, width, LANES):
        a, b, c = _three_columns(lows, x)
        highest_low = maximum(maximum(a, b), c)
        a, b, c = _three_columns(highs, x)
        lowest_high = minimum(minimum(a, b), c)
        a, b, c = _three_columns(middles, x)
        store(out, x, _middle_of(highest_low, _middle_of(a, b, c), lowest_high))
