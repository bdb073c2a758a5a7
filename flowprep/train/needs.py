"""Checking that a store has what a model needs, before any work is done."""

import shlex
from collections.abc import Iterable

from flowprep.correction import DEFAULT_SCALE_PX
from flowprep.errors import FlowprepError
from flowprep.store import RGB_STACK, StackKey, Store
from flowprep.train.splits import Protocol


def require_labels(store: Store) -> None:
    """At least two classes must have a sample."""
    if not store.videos:
        raise FlowprepError(f"{store.path} has no videos; add them with: flowprep extract VIDEOS -o {_quoted(store)}")
    found = sorted({store.classes[label] for sample in store.samples for label in sample.labels})
    if len(found) < 2:
        has = f"only the class {found[0]!r}" if found else "no labels"
        raise FlowprepError(
            f"{store.path} has {has}, and training needs two classes; extract a folder of class folders, or add "
            f"labels with: flowprep extract -o {_quoted(store)} --dataset csv --annotations LABELS.csv"
        )


def require_stacks(store: Store, protocol: Protocol, stacks: Iterable[StackKey]) -> None:
    """Each video in use must have or be able to derive `stacks`, except for strides that it is too short for.

    The error gives the `extract` command that adds the first missing one.
    """
    wanted = list(stacks)
    for key in dict.fromkeys(protocol.samples[position].video for position in protocol.used):
        video = store[key]
        for stack in wanted:
            if stack == RGB_STACK:
                video.rgb()
            elif stack.stride < video.frames:
                video.stack(stack)


def default_scale(store: Store) -> float:
    """The correction scale of the store's corrected stacks, if they share one."""
    scales = {key.scale for key in store.settings.requested if key.gamma != 1}
    return scales.pop() if len(scales) == 1 else DEFAULT_SCALE_PX


def default_method(store: Store, stride: int | None = None) -> str:
    """TV-L1 if the store has it, and else its first method. Those that it has at `stride` come first."""
    names = sorted({key.method for key in store.settings.requested if key.stride == stride} or store.settings.methods)
    return "tvl1" if "tvl1" in names else next(iter(names), "tvl1")


def _quoted(store: Store) -> str:
    return shlex.quote(str(store.path))
