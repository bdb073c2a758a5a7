"""Resuming and extending are one mechanism: plan the stacks that were asked for and are not there."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from flowprep.devices.base import slices
from flowprep.errors import FlowprepError, VideoError
from flowprep.pipeline.balance import Work
from flowprep.pipeline.jobs import Job
from flowprep.store import codecs
from flowprep.store.index import Index
from flowprep.store.records import RGB_STACK, Failure, History, Part, StackKey
from flowprep.store.settings import Settings
from flowprep.video.sources import Source, fingerprint, size_and_time

_READING_THREADS = 8


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    skipped: int = 0  # videos that have all that was asked for
    failures: list[Failure] = field(default_factory=list)  # known from earlier runs, and not retried


def make_plan(
    sources: Sequence[Source], index: Index | None, settings: Settings, *, retry_failed: bool, upgrade: bool
) -> Plan:
    """With `upgrade`, a stored stack that is coarser than the run's codec and precision counts as missing."""
    plan, wanted, now = Plan(), tuple(sorted(settings.requested)), time.time_ns()
    for source, history, has_changed in _compared(sources, index):
        if not history:
            plan.jobs.append(Job(source, wanted, revision=now))
            continue
        job = Job(source, wanted, revision=max(now, history.newest.revision + 1))
        if has_changed:
            plan.jobs.append(job)
            continue
        dropped = history.dropped_strides
        missing = tuple(
            stack
            for stack in wanted
            if stack.stride not in dropped
            and (stack not in history.stacks or (upgrade and _is_coarser(history.stacks[stack][0], history, settings)))
        )
        failure = history.failure
        if not missing:
            plan.skipped += 1
        elif failure and failure.stage == "decode" and history.known.fingerprint.digest and not retry_failed:
            plan.failures.append(failure)
        else:
            plan.jobs += _gaps(job._replace(stacks=missing), history, settings)
    return plan


def _compared(sources: Sequence[Source], index: Index | None) -> Iterator[tuple[Source, History | None, bool]]:
    """Each source, what the store knows of it, and whether it has changed. Only doubtful ones are read, in parallel."""
    with ThreadPoolExecutor(_READING_THREADS) as pool:
        for some in slices(len(sources), 64):
            known = [(source, index.history(source.key) if index else None) for source in sources[some]]
            checks = [
                pool.submit(_has_changed, source, history) if history and not _is_untouched(source, history) else None
                for source, history in known
            ]
            for (source, history), check in zip(known, checks):
                yield source, history, check is not None and check.result()


def _is_untouched(source: Source, history: History) -> bool:
    with suppress(OSError, VideoError):
        return source.path == history.known.path and size_and_time(source.path) == history.known.fingerprint[:2]
    return False


def _has_changed(source: Source, history: History) -> bool:
    known = history.known
    try:
        if fingerprint(source.path).digest == known.fingerprint.digest:
            return False
    except (OSError, VideoError):
        return False  # what is stored stays good; if more is needed, the job records why it cannot be read
    if (
        source.path != known.path
        and history.is_visible
        and os.path.realpath(source.path) != os.path.realpath(known.path)
    ):
        raise FlowprepError(
            f"the store has {source.key!r} from {known.path}, and {source.path} is another video; "
            "give --root a folder that makes its key differ, or to replace the stored one, link it from the old path"
        )
    return True


def raced_keys(jobs: Sequence[Job], index: Index, since_ns: int) -> list[Failure]:
    """The jobs whose key another run has given to another video since `since_ns`, which no plan could foresee."""
    failures = {}
    for job in (job for job in jobs if len(index.places.get(job.source.key, ())) > 1):
        entries = [entry for entry in index.entries(job.source.key) if entry.parts and entry.written_ns > since_ns]
        own = {entry.fingerprint.digest for entry in entries if entry.path == job.source.path}
        for entry in entries:
            if own and entry.fingerprint.digest not in own:
                reason = f"another run gave this key to {entry.path} meanwhile; give the runs a --root above both"
                failures[entry.key] = Failure(entry.key, "collision", reason)
    return list(failures.values())


def _encoding(stack: StackKey, history: History, settings: Settings) -> tuple[str, float]:
    """The codec and step that this run would give `stack`, as far as the size of the video is known."""
    if stack == RGB_STACK:
        return codecs.RGB_CODEC, 0.0
    sides = history.facts[1:3] if history.facts else (0,)
    return settings.codec, codecs.step_px(settings.precision, stack.correction, *sides)


def _is_coarser(part: Part, history: History, settings: Settings) -> bool:
    codec, step_px = _encoding(part.stack, history, settings)
    return codec == "exact" != part.codec or (part.step_px > step_px and codec in ("exact", part.codec))


def _gaps(job: Job, history: History, settings: Settings) -> list[Job]:
    """`job`, less the ranges of fields that an interrupted run has stored for all its stacks."""
    if not history.unfinished:
        return [job]
    frames = history.facts.frames if history.facts else None
    holes: list[tuple[int, float]] = []
    for stack in job.stacks:
        reached, version = 0, (stack, *_encoding(stack, history, settings), False)
        for part in sorted(part for part in history.unfinished if part[:4] == version):
            holes += [(reached, part.start)] if reached < part.start else []
            reached = max(reached, part.stop)
        holes += [(reached, float("inf"))] if frames is None or reached < frames - stack.stride else []
    merged: list[tuple[int, float]] = []
    for start, stop in sorted(holes):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return [job._replace(start=start, stop=None if stop == float("inf") else int(stop)) for start, stop in merged]


def estimated_bytes(works: Sequence[Work], settings: Settings) -> int:
    """From the bytes that real clips take; calm or busy ones may take half or twice as many."""
    per_pixel = {stack: _bytes_per_pixel(stack, settings) for stack in settings.requested}
    return round(
        sum(
            work.video.width * work.video.height * per_pixel[stack] * work.fields(stack.stride)
            for work in works
            for stack in work.job.stacks
        )
    )


def _bytes_per_pixel(stack: StackKey, settings: Settings) -> float:
    if stack == RGB_STACK:
        return 0.3
    detail = stack.stride * max(1, stack.gamma) * codecs.DEFAULT_PRECISION_PX / settings.precision
    return min(0.46 * detail**0.3, 3) if settings.codec == "exact" else min(0.08 * detail**0.2, 0.25)
