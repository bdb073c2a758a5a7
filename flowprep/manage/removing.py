"""Removing videos or stacks: a tombstone first, and then the bytes."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from flowprep.errors import FlowprepError, NotStoredError
from flowprep.limits import listed
from flowprep.store import StackKey, Store
from flowprep.store.compaction import OnProgress, compact
from flowprep.store.filters import StackFilter
from flowprep.store.history import History
from flowprep.store.keys import describe_stacks
from flowprep.store.removals import Tombstone
from flowprep.store.selection import Patterns, keys_like, matching_keys
from flowprep.store.writing import Say, open_for_writing
from flowprep.video.sources import is_gone


@dataclass
class RemoveReport:
    videos: list[str] = field(default_factory=list)  # the keys that go whole
    stacks: Counter[StackKey] = field(default_factory=Counter)  # each stack that goes, and from how many videos
    defaults: list[StackKey] = field(default_factory=list)  # that later runs no longer compute unasked
    is_removed: bool = False  # False after a dry run, or if it was not confirmed
    freed_bytes: int = 0
    is_freed: bool = True  # False if the bytes stay for now, because another run is writing to the store

    @property
    def is_empty(self) -> bool:
        return not (self.videos or self.stacks or self.defaults)


def remove(
    store: str | os.PathLike[str],
    patterns: Patterns = None,
    *,
    methods: Iterable[str] | str | None = None,
    strides: Iterable[int] | int | None = None,
    gammas: Iterable[float] | float | None = None,
    scale: float | None = None,
    rgb: bool = False,
    missing: bool = False,
    lost: bool = False,
    dry_run: bool = False,
    confirm: Callable[[RemoveReport], bool] = lambda report: True,
    say: Say = lambda text: None,
    on_progress: OnProgress = lambda shards, total_shards: None,
) -> RemoveReport:
    """Remove videos from a store or, with `methods`, `strides`, `gammas`, `scale` or `rgb`, those stacks of them.

    The options are those of `flowprep remove`. It does not ask. A `confirm` function is shown what would go.
    """
    patterns, stacks = listed("patterns", patterns), StackFilter.of(methods, strides, gammas, scale, rgb=rgb)
    chooses_videos, chooses_stacks = bool(patterns or missing or lost), stacks.flow or stacks.rgb
    if not chooses_videos and not chooses_stacks:
        raise FlowprepError("say what to remove: keys or patterns, --method, --stride, --gamma, --rgb or --missing")
    opened = Store(store)
    asked = json.dumps([patterns, vars(stacks), missing, lost])
    is_rerun = any(tombstone.asked == asked for tombstone in opened.index.removals.tombstones.values())
    keys = _chosen_keys(opened, patterns, missing, lost, is_rerun)
    report = RemoveReport()
    if chooses_stacks:
        tombstone = _stack_tombstone(opened, keys, stacks, report)
        if not chooses_videos:  # then it holds for the videos that a running job is adding too
            tombstone = replace(tombstone, stacks_of=None)
        if report.is_empty and keys and not is_rerun:
            stored = describe_stacks(opened.settings.requested) or "none"
            raise NotStoredError(f"no stored stack fits those options; the store has {stored}")
    else:
        tombstone = _video_tombstone(opened, keys, report)
    if dry_run or not (report.is_empty or confirm(report)):
        return report
    report.is_removed = True
    if not report.is_empty or opened.index.removals.pending:
        with open_for_writing(opened.path, say) as destination:
            if not report.is_empty:
                revision = max(tombstone.revision, opened.index.removals.next_revision())
                replace(tombstone, revision=revision, asked=asked).write(opened.path)
            report.freed_bytes, report.is_freed = compact(destination, only_removed=True, on_progress=on_progress)
    return report


def _chosen_keys(store: Store, patterns: list[str], missing: bool, lost: bool, is_rerun: bool) -> list[str]:
    """Failed, unfinished and lost videos can be removed too."""
    index = store.index
    removed = {key for key in index.removals.affected(index.places) if index.history(key) is None}
    known = (index.places.keys() - removed) | store.lost.keys()
    if is_rerun and patterns:
        keys = {key for pattern in patterns for key in _like_at_first(pattern, known)}
    else:
        keys = set(matching_keys(patterns or None, known))
    if lost:
        keys &= store.lost.keys()
    if missing:
        keys &= _gone_keys(store, keys)
    return sorted(keys)


def _like_at_first(pattern: str, keys: set[str]) -> list[str]:
    """A key such as a[1].avi, once it is removed, must not be taken for a pattern that fits a1.avi."""
    return keys_like(pattern if "*" in pattern else pattern.replace("[", "[[]").replace("?", "[?]"), keys)


def _gone_keys(store: Store, chosen: set[str]) -> set[str]:
    """The keys whose sources are gone. Refuses if a whole input folder seems to be, as when a disk is not mounted."""
    gone: dict[str, History] = {}
    inhabited: set[str] = set()
    for history in store.index.histories():
        present = [entry for entry in history.entries if not is_gone(entry.path)]
        inhabited.update(entry.input_folder for entry in present)
        if not present and history.newest.key in chosen:
            gone[history.newest.key] = history
    for history in gone.values():
        folder = history.newest.input_folder
        if history.is_visible and folder not in inhabited:
            state = "holds none of the store's videos" if os.path.isdir(folder) else "does not exist"
            raise FlowprepError(
                f"the input folder {folder} {state}, so nothing is removed; mount it, run extract on it where it is "
                "now, or name the videos without --missing"
            )
    return set(gone)


def _video_tombstone(store: Store, keys: list[str], report: RemoveReport) -> Tombstone:
    revision = 0
    for history in store.index.histories(keys):
        revision = max(revision, history.newest.revision)
        report.stacks.update(history.current.stacks.keys())
    report.videos = keys
    return Tombstone(revision, frozenset(keys))


def _stack_tombstone(store: Store, keys: list[str], chosen: StackFilter, report: RemoveReport) -> Tombstone:
    revision = 0
    for key in keys:
        history, stacks = store.index.history(key), set(store.lost.get(key, ()))
        if history:
            revision = max(revision, history.newest.revision)
            stacks.update(part.stack for entry in history.entries for part in entry.parts)
        going = chosen.passing(stacks)
        report.stacks.update(going)
        shown = stacks if history is None or key in store.lost else history.current.stacks.keys() or stacks
        if shown and going.issuperset(shown):  # nothing would be left of it
            report.videos.append(key)
    defaults = chosen.passing(store.settings.requested) if keys else set()
    for history in store.index.histories(store.index.places.keys() - set(keys)):
        defaults.difference_update(history.current.stacks)
        if not defaults:
            break
    report.defaults = sorted(defaults)
    return Tombstone(revision, frozenset(report.videos), chosen, frozenset(keys), frozenset(defaults))
