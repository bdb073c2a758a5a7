"""An export: check every sample, write their files on all cores, and the lists last."""

import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from flowprep.correction import DEFAULT_SCALE_PX
from flowprep.devices.base import slices
from flowprep.devices.hardware import count_cores
from flowprep.errors import FlowprepError
from flowprep.export.folder import claim, list_files, write_lists
from flowprep.export.formats import FORMATS, Format
from flowprep.export.names import output_names
from flowprep.limits import MAX_STRIDE, positive_number, whole_number
from flowprep.store import FlowStack, Sample, StackKey, Store, Video, open_store

_PIXELS_PER_UNIT = 1 << 23


@dataclass
class ExportReport:
    stack: StackKey
    preset: str
    bound: float | None  # None if the format clips nothing
    loader_settings: list[str]
    lists: dict[str, int]  # file -> lines
    notes: list[str]
    samples: int
    fields: int
    clipped_share: float
    seconds: float


class _Item(NamedTuple):
    sample: Sample
    name: str
    fields: range
    pixels: int


def export(
    store: Store | str | os.PathLike[str],
    output: str | os.PathLike[str],
    format: str,
    *,
    method: str | None = None,
    stride: int | None = None,
    gamma: float = 1.0,
    scale: float = DEFAULT_SCALE_PX,
    remove_dominant: bool = False,
    bound: float = 20.0,
    first_index: int | None = None,
    prefix: str | None = None,
    rgb: bool = False,
    force: bool = False,
    threads: int | None = None,
    on_progress: Callable[[int, int], None] = lambda fields, total_fields: None,
) -> ExportReport:
    """Write one stack of each of the store's samples to `output`. The options are those of `flowprep export`."""
    started, folder = time.monotonic(), Path(os.path.abspath(output))
    opened = store if isinstance(store, Store) else open_store(store)
    methods = sorted(opened.settings.methods)
    if method is None and len(methods) > 1:
        if "tvl1" not in methods:
            raise FlowprepError(f"{opened.path} has {' and '.join(methods)} flow; choose one with --method")
        method = "tvl1"
    if stride is None:
        stacks = (stack for stack in opened.settings.requested if stack.stride and method in (None, stack.method))
        stride = min((stack.stride for stack in stacks), default=1)
    writer = _format(format, whole_number("stride", stride, 1, MAX_STRIDE), bound, first_index, prefix)
    threads = whole_number("threads", count_cores() if threads is None else threads, 1, 1024)

    def flow_of(video: Video) -> FlowStack:
        return video.flow(stride, gamma, method=method, scale=scale, remove_dominant=remove_dominant)

    items = list(_items(opened, writer, flow_of, rgb, force))
    if not items:
        raise FlowprepError(f"{opened.path} has no sample that is long enough for stride {stride}")
    lists = list_files(((item.sample, item.name, len(item.fields)) for item in items), opened.annotations)
    key = flow_of(opened[items[0].sample.video]).key
    claim(folder, {"store": str(opened.path), "format": format, **key._asdict(), **asdict(writer)}, lists)

    def write(unit: tuple[_Item, slice]) -> tuple[int, int, int]:
        (sample, name, fields, _), part = unit
        video, target = opened[sample.video], f"{folder}/{name}"
        if rgb:
            stop = part.stop + (stride if part.stop == len(fields) else 0)
            writer.write_frames(target, video.rgb(), range(fields.start + part.start, fields.start + stop), part.start)
        return len(fields[part]), *writer.write_flow(target, flow_of(video), fields[part], part.start)

    units = ((item, part) for item in items for part in _parts(item, writer))
    total, done, clipped, values = sum(len(item.fields) for item in items), 0, 0, 0
    with ThreadPool(threads) as pool:
        for counts in pool.imap_unordered(write, units):
            done, clipped, values = done + counts[0], clipped + counts[1], values + counts[2]
            on_progress(done, total)
    write_lists(folder, lists)
    return ExportReport(
        key,
        opened.settings.methods[key.method]["preset"],
        writer.bound if writer.clips_values else None,
        writer.loader_settings(str(folder), len(opened.classes), opened.annotations.multi_label),
        {name: len(lines) for name, lines in lists.items()},
        _notes(opened, len(items), len(lists["all.txt"]), stride),
        len(items),
        total,
        clipped / values,
        time.monotonic() - started,
    )


def _format(name: str, stride: int, bound: float, first_index: int | None, prefix: str | None) -> Format:
    if name not in FORMATS:
        raise FlowprepError(f"format is {name!r}; use one of {', '.join(FORMATS)}")
    kind = FORMATS[name]
    if name == "tsn" and first_index not in (None, 1):
        raise FlowprepError("TSN's loader always counts from 1; leave --first-index out, or use --format mmaction2")
    if prefix is not None and not re.fullmatch(r"[\w.-]*", prefix):
        raise FlowprepError(f"prefix is {prefix!r}; use letters, digits, dots, - and _")
    first = whole_number("first index", kind.default_first_index if first_index is None else first_index, 0, 1)
    return kind(stride, positive_number("bound", bound), first, kind.default_prefix if prefix is None else prefix)


def _items(
    store: Store, writer: Format, flow_of: Callable[[Video], FlowStack], rgb: bool, force: bool
) -> Iterator[_Item]:
    """The samples that are long enough. Raises FlowprepError if one cannot be exported."""
    samples = store.samples
    ranges = [store[sample.video].frame_range(sample.span) for sample in samples]
    # Short samples are named too, so that a sample has the same name at every stride.
    endings = [f"_{each.start:05d}-{each.stop:05d}" if sample.span else "" for sample, each in zip(samples, ranges)]
    for sample, frames, name in zip(samples, ranges, output_names([sample.video for sample in samples], endings)):
        video = store[sample.video]
        if len(frames) - writer.stride >= writer.fewest_fields:
            flow_of(video)
            if rgb:
                video.rgb()
            if not force and (reason := writer.unfit(video)):
                raise FlowprepError(f"{reason}, or export anyway with --force")
            yield _Item(sample, name, frames[: -writer.stride], video.width * video.height)


def _parts(item: _Item, writer: Format) -> list[slice]:
    count = len(item.fields)
    return slices(count, max(1, _PIXELS_PER_UNIT // item.pixels) if writer.splittable else count)


def _notes(store: Store, exported: int, listed: int, stride: int) -> list[str]:
    counts = {
        f"samples are too short for stride {stride}, and were left out": len(store.samples) - exported,
        "samples have no label, and are in no list": exported - listed,
        "videos are not in the annotations, and were left out": len(store) - len({s.video for s in store.samples}),
    }
    return [f"{count:,} {text}" for text, count in counts.items() if count]
