"""The stated limits on input, and the checks that refuse what lies past them."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from flowprep.errors import FlowprepError

MIN_SIDE_PX = 16
MAX_SIDE_PX = 8192
MAX_FLOW_PIXELS = 4096 * 2304  # 4K in any common shape
MAX_SOURCE_PIXELS = 8192 * 8192
MAX_STRIDE = 1000
MAX_FPS = 1000
MAX_FRAMES = 10_000_000
MAX_STACKS = 1000  # per video and run: methods × strides × γ values
MAX_LIST_BYTES = 1 << 30
MAX_INFLATED_BYTES = 32 << 30  # a compressed video in a .zip


def check_flow_size(width: int, height: int) -> None:
    """Refuse a frame size at which flow is not computed."""
    if min(width, height) < MIN_SIDE_PX:
        raise FlowprepError(f"frames of {width}x{height} are too small; flow needs {MIN_SIDE_PX} px on each side")
    if max(width, height) > MAX_SIDE_PX or width * height > MAX_FLOW_PIXELS:
        raise FlowprepError(
            f"frames of {width}x{height} are past the limit of 4K ({MAX_FLOW_PIXELS:,} pixels, "
            f"{MAX_SIDE_PX} px a side); resize them, for example with --short-side 1080"
        )


def whole_number(name: str, value: object, low: int, high: int) -> int:
    """`value` as an int, if it is one from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise FlowprepError(f"{name} is {value!r}; use a whole number from {low} to {high}")
    return int(value)


def checked_stride(value: object) -> int:
    """`value` as an int, if it is a stride. A negative one goes backwards."""
    stride = whole_number("stride", value, -MAX_STRIDE, MAX_STRIDE)
    if stride == 0:
        raise FlowprepError("stride is 0; use 1 or more, or a negative one for backward flow")
    return stride


def positive_number(name: str, value: object, high: float = 1e6) -> float:
    """`value` as a float, if it is above 0 and at most `high`."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 < number <= high:
        raise FlowprepError(f"{name} is {value!r}; use a number above 0, up to {high:g}")
    return number


def number_between(name: str, value: object, low: float, high: float) -> None:
    """Refuse `value` unless it is a number from `low` to `high`."""
    if not (low == 0 and value == 0 and value is not False) and positive_number(name, value, high) < low:
        raise FlowprepError(f"{name} is {value!r}; use a number from {low:g} to {high:g}")


def listed(name: str, values: Any) -> list[Any]:
    """An option that is None, one value or several, as a list."""
    if values is None:
        return []
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not items:
        raise FlowprepError(f"{name} is empty; give at least one, or leave it out")
    return items
