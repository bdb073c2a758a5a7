"""Choosing stacks by the values of their options."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from flowprep.errors import NotStoredError
from flowprep.limits import checked_stride, listed, positive_number
from flowprep.store.keys import FRAMES, MOTION, StackKey, describe_stacks


@dataclass(frozen=True)
class StackFilter:
    """A flow stack passes if it has one of the values of each option that is not empty.

    Motion figures belong to every correction of their flow, so they pass only if no γ or scale is chosen.
    """

    methods: tuple[str, ...] = ()
    strides: tuple[int, ...] = ()
    gammas: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    flow: bool = False  # whether any flow passes
    rgb: bool = False  # whether frames do

    @classmethod
    def of(cls, methods: Any, strides: Any, gammas: Any, scale: float | None, *, rgb: bool) -> "StackFilter":
        """From options that are None, one value or several. With none of them, no flow passes."""
        values = (
            tuple(listed("methods", methods)),
            tuple(checked_stride(stride) for stride in listed("strides", strides)),
            tuple(positive_number("gamma", gamma) for gamma in listed("gammas", gammas)),
            tuple(positive_number("scale", each) for each in listed("scale", scale)),
        )
        return cls(*values, flow=any(values), rgb=bool(rgb))

    def __contains__(self, stack: StackKey) -> bool:
        if stack.kind is FRAMES:
            return self.rgb
        if stack.kind is MOTION and (self.gammas or self.scales):
            return False
        return (
            self.flow
            and (not self.methods or stack.method in self.methods)
            and (not self.strides or stack.stride in self.strides)
            and (not self.gammas or stack.gamma in self.gammas)
            and (not self.scales or (stack.scale in self.scales and stack.gamma != 1))  # γ = 1 has no scale
        )

    def require_each_value(self, stored: Collection[StackKey]) -> None:
        """A value that fits none of the `stored` stacks is a mistake."""
        options = {name: getattr(self, name) for name in ("methods", "strides", "gammas", "scales")}
        changes: list[dict[str, Any]] = [{name: (value,)} for name, values in options.items() for value in values]
        singles = [replace(self, rgb=False, **change) for change in changes]
        if not all(each.passing(stored) for each in (self, *singles)):
            raise NotStoredError(
                f"no stored stack fits one of those options; there is {describe_stacks(stored) or 'none'}"
            )

    def passing(self, stacks: Iterable[StackKey]) -> set[StackKey]:
        return {stack for stack in stacks if stack in self}
