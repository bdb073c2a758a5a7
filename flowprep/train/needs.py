"""Checking that a store has what a model needs, before any work is done."""

import shlex
from collections.abc import Iterable

from flowprep.errors import FlowprepError
from flowprep.store import StackKey, Store
from flowprep.store.keys import FRAMES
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
            if stack.kind is FRAMES:
                video.rgb()
            elif stack.length(video.frames):
                video.stack(stack)


def _quoted(store: Store) -> str:
    return shlex.quote(str(store.path))
