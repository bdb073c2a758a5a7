"""Adding corrected stacks from stored flow, without the videos."""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from flowprep.correction import Correction
from flowprep.devices import get_device
from flowprep.devices.base import slices
from flowprep.devices.hardware import count_cores
from flowprep.pipeline.extraction import Report
from flowprep.pipeline.runner import Observer
from flowprep.store import FlowStack, StackKey, Store, codecs, open_store
from flowprep.store.index import Index
from flowprep.store.records import RGB_STACK, History, Part
from flowprep.store.runs import run_folder
from flowprep.store.settings import record_request
from flowprep.store.writer import ShardWriter

_BATCH_PIXELS = 1 << 20
Missing = dict[StackKey, list[StackKey]]  # an uncorrected stack -> the stacks to derive from it


def add_corrections(path: Path, corrections: Iterable[Correction], observer: Observer) -> Report:
    """Give every uncorrected stack of the store at `path` each of `corrections` that it lacks."""
    started, store, corrections = time.monotonic(), open_store(path), sorted(set(corrections))
    missing = {key: wanted for key in store.videos if (wanted := _missing(store, key, corrections))}
    report = Report(videos=len(store), done=len(missing), skipped=len(store) - len(missing))
    total = sum(store[key].frames - plain.stride for key, wanted in missing.items() for plain in wanted)
    with (
        run_folder(store.path) as scratch,
        ShardWriter(store.path, scratch) as writer,
        ThreadPoolExecutor(count_cores()) as pool,
    ):
        for number, (key, wanted) in enumerate(missing.items()):
            for count in _derive(store, History(store.index.entries(key)), wanted, writer, pool):
                report.pairs += count
                observer.progress(number, len(missing), report.pairs, total)
    if added := {stack for wanted in missing.values() for stacks in wanted.values() for stack in stacks}:
        record_request(store.path, added)
    Index(store.path).save()
    report.seconds = time.monotonic() - started
    return report


def _missing(store: Store, key: str, corrections: list[Correction]) -> Missing:
    """Raises FlowprepError, with the command to use instead, if the stored flow cannot give one of `corrections`."""
    video, missing = store[key], Missing()
    for method, stride in sorted({stack[:2] for stack in video.stacks if stack != RGB_STACK}):
        for stack in (StackKey.of(method, stride, each) for each in corrections):
            if stack not in video.stacks:
                video.stack(stack)
                missing.setdefault(StackKey(method, stride), []).append(stack)
    return missing


def _derive(
    store: Store, history: History, wanted: Missing, writer: ShardWriter, pool: ThreadPoolExecutor
) -> Iterator[int]:
    """Write one video's stacks, and yield the number of fields read as it goes."""
    facts, device = history.facts, get_device("cpu", threads=1)
    if facts is None:
        return
    # It takes the revision of what it is derived from, so that it never outranks a newer version of the video.
    video = writer.begin(replace(history.known, parts=[], failure=None, written_ns=0))
    size = (facts.width, facts.height)
    for plain, stacks in wanted.items():
        source = FlowStack(store.path, history.stacks[plain], facts)
        steps = {stack: codecs.step_px(source.step_px, stack.correction, *size) for stack in stacks}

        def encode(part: slice, source: FlowStack = source, steps: dict[StackKey, float] = steps) -> list[list[bytes]]:
            flow = source[part]
            packed = (stack.correction.quantise(device, flow, step) for stack, step in steps.items())
            return [[codecs.encode_field("exact", planes) for planes in fields] for fields in packed]

        parts = slices(len(source), max(1, _BATCH_PIXELS // (facts.width * facts.height)))
        for some in slices(len(parts), 8 * count_cores()):
            for part, encoded in zip(parts[some], pool.map(encode, parts[some])):
                for (stack, step), items in zip(steps.items(), encoded):
                    writer.append(video, Part(stack, "exact", step, True, part.start, part.start, ""), items, size)
                yield part.stop - part.start
    writer.end(video)
