"""The sink that writes a store's shards."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from flowprep.correction import Correction
from flowprep.devices import Array, Device
from flowprep.errors import RunAbortedError
from flowprep.pipeline.jobs import Clip
from flowprep.store import codecs
from flowprep.store.records import RGB_STACK, Entry, Facts, Part, StackKey
from flowprep.store.writer import OpenEntry, ShardWriter


@contextmanager
def open_shard_sink(store: Path, scratch: Path, codec: str, precision: float) -> Iterator["ShardSink"]:
    if not scratch.is_dir():
        raise RunAbortedError(f"a worker does not see {store}; put the store on a file system that all nodes share")
    with ShardWriter(store, scratch) as writer:
        yield ShardSink(writer, codec, precision)


class ShardSink:
    def __init__(self, writer: ShardWriter, codec: str, precision: float) -> None:
        self.writer, self.codec, self.precision = writer, codec, precision
        self._open: dict[int, OpenEntry] = {}

    def pack(self, device: Device, correction: Correction, flow: Array) -> Array:
        step_px = codecs.step_px(self.precision, correction, *flow.shape[2:])
        return codecs.pack_fields(device, self.codec, correction, flow, step_px)

    def encode(self, clip: Clip, stack: StackKey, start: int, items: np.ndarray) -> list[bytes]:
        if stack == RGB_STACK:
            return [codecs.encode_frame(frame) for frame in items]
        return [codecs.encode_field(self.codec, planes) for planes in items]

    def write(self, clip: Clip, stack: StackKey, start: int, encoded: list[bytes]) -> None:
        size = clip.decoded.size
        if stack == RGB_STACK:
            codec, step_px = codecs.RGB_CODEC, 0.0
        else:
            codec, step_px = self.codec, codecs.step_px(self.precision, stack.correction, *size)
        self.writer.append(self._entry(clip), Part(stack, codec, step_px, False, start, start, ""), encoded, size)

    def end(self, clip: Clip) -> None:
        video, found = self._entry(clip), clip.decoded
        del self._open[id(clip)]
        video.entry.failure = clip.failure
        if clip.failure or not found.complete:
            self.writer.end(video)
            return
        frames = len(found.timestamps)
        facts = Facts(frames, *found.size, *found.source_size, found.fps, found.notes, clip.dropped_strides)
        self.writer.end(video, facts, found.timestamps, found.source_frames)

    def _entry(self, clip: Clip) -> OpenEntry:
        if id(clip) not in self._open:
            source = clip.job.source
            entry = Entry(source.key, source.path, clip.fingerprint, clip.job.revision, given=source.given)
            self._open[id(clip)] = self.writer.begin(entry)
        return self._open[id(clip)]
