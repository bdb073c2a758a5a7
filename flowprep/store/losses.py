"""What a store should have and has not: the content of missing or unreadable shards that nothing has replaced."""

from collections.abc import Iterator
from contextlib import suppress

from flowprep.store.index import Index
from flowprep.store.keys import Encoding, StackKey
from flowprep.store.receipts import Held

Lost = dict[str, dict[StackKey, Encoding]]  # by key. No stack is listed if only the video's facts are lost


def find_losses(index: Index) -> dict[str, Lost]:
    """For each shard that should exist and cannot be read, what is still lost with it."""
    losses: dict[str, Lost] = {}
    for shard in sorted(index.expected - index.shards.keys()):
        with suppress(FileNotFoundError):  # it has just been retired
            held, losses[shard] = index.held_by(shard), {}
            for key, stacks in (lost for each in held for lost in _still_lost(each, index)):
                losses[shard].setdefault(key, {}).update(stacks)
    return losses


def _still_lost(held: Held, index: Index) -> Iterator[tuple[str, dict[StackKey, Encoding]]]:
    """An older stack that shows through does not make up for a lost one."""
    if index.removals.has_video(held.key, held.revision):
        return
    stacks = {stack for stack in held.stacks if not index.removals.has_stack(held.key, stack, held.revision)}
    history = index.history(held.key)
    if history and history.is_visible:
        version = history.current
        recent = {part.stack for entry in version.entries if entry.revision >= held.revision for part in entry.parts}
        replaced = recent.intersection(version.stacks)
        stacks = {stack for stack in stacks - replaced if stack.stride not in version.dropped_strides}
        if not stacks:
            return
    yield held.key, {stack: encoding for stack, encoding in zip(held.stacks, held.encodings) if stack in stacks}
