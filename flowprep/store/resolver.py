"""Which stack did you mean? Every reader and command asks here, so that one request always gives the same flow."""

from collections.abc import Collection, Iterable

from flowprep.correction import DEFAULT_SCALE_PX, Correction
from flowprep.errors import NotStoredError
from flowprep.limits import checked_stride
from flowprep.store.keys import MOTION, StackKey, flow_stacks, methods_of, shortest_first, solved_stacks

DEFAULT_METHOD = "tvl1"


def resolve(
    stored: Collection[StackKey],
    stride: int | None = None,
    gamma: float = 1.0,
    *,
    method: str | None = None,
    scale: float | None = None,
    remove_dominant: bool = False,
) -> StackKey:
    """The key of a flow stack, with what is None taken from the `stored` ones. It need not be stored itself.

    Raises NotStoredError, with the choices, if there are several.
    """
    stored = flow_stacks(stored) or stored  # a store of motion figures alone still says which flow is meant
    method = method or choose_method(stored, stride)
    if stride is None:
        stride = _smallest_stride(stack for stack in solved_stacks(stored) if stack.method == method)
    key = StackKey.of(method, stride, Correction(gamma, DEFAULT_SCALE_PX if scale is None else scale, remove_dominant))
    if scale is not None:
        return key
    scales = likely_scales(stored, key)
    if len(scales) > 1:
        choices = " and ".join(f"{each:g}" for each in scales)
        raise NotStoredError(f"gamma {gamma:g} could mean the stored scales {choices}; choose with --scale or scale=")
    return key._replace(scale=scales[0])


def resolve_motion(stored: Collection[StackKey], stride: int | None = None, method: str | None = None) -> StackKey:
    """The key of motion figures: by default at the smallest stride that has any, and of the fields stored there."""
    solved = [stack for stack in solved_stacks(stored) if not method or stack.method == method]
    figures = [stack for stack in solved if stack.kind is MOTION]
    stride = _smallest_stride(figures or solved) if stride is None else checked_stride(stride)
    at_stride = [stack for stack in solved if stack.stride == stride]
    return StackKey(method or choose_method(at_stride or solved), stride).motion


def _smallest_stride(stacks: Iterable[StackKey]) -> int:
    return min((stack.stride for stack in stacks), key=shortest_first, default=1)


def choose_method(stored: Collection[StackKey], stride: int | None = None) -> str:
    """The only method that is stored at `stride`, or else at any; among several, TV-L1."""
    stored = flow_stacks(stored) or stored
    names = methods_of(stack for stack in stored if stack.stride == stride) or methods_of(stored)
    if len(names) > 1 and DEFAULT_METHOD not in names:
        raise NotStoredError(f"there is {' and '.join(names)} flow; choose one with --method or method=")
    return names[0] if len(names) == 1 else DEFAULT_METHOD


def likely_scales(stored: Iterable[StackKey], key: StackKey) -> list[float]:
    """The scales of the corrected stacks that are most like `key`, whose own scale is ignored."""
    if key.gamma == 1:
        return [DEFAULT_SCALE_PX]
    corrected = [stack for stack in flow_stacks(stored) if stack.gamma != 1]
    same_gamma = [stack for stack in corrected if stack.gamma == key.gamma]
    same_flow = [stack for stack in same_gamma if stack.uncorrected == key.uncorrected]
    same = [stack for stack in same_flow if stack.remove_dominant == key.remove_dominant]
    return sorted({stack.scale for stack in same or same_flow or same_gamma or corrected}) or [DEFAULT_SCALE_PX]
