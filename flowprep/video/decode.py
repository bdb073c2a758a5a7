"""Streaming a source's frames."""

import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from flowprep.errors import FlowprepError, VideoError
from flowprep.limits import MAX_FRAMES, check_flow_size
from flowprep.video.container import DEFAULT_FPS, Container
from flowprep.video.convert import Converter, Picture
from flowprep.video.folder import FrameFolder
from flowprep.video.geometry import GREY, Geometry, View
from flowprep.video.timing import resample, with_times

_CHUNK_PIXELS = 1 << 21


@dataclass
class Decoded:
    """What decoding has found out about a video so far."""

    size: tuple[int, int] = (0, 0)  # width and height of the frames delivered
    source_size: tuple[int, int] = (0, 0)
    fps: float = DEFAULT_FPS
    timestamps: "array[float]" = field(default_factory=lambda: array("d"))  # seconds from the first frame
    source_frames: "array[int]" = field(default_factory=lambda: array("q"))  # their numbers in the source
    notes: list[str] = field(default_factory=list)
    complete: bool = False  # the end was reached, and the file is whole
    stream: int = 0  # its number in the file
    rotation_degrees: int = 0

    def how(self) -> dict[str, int | float | str]:
        """How the frames are made, as far as the first one shows; nothing before it."""
        if not all(self.size):
            return {}
        width, height = self.size
        shown = {"stream": self.stream, "rotation": self.rotation_degrees}
        return {**shown, "width": width, "height": height, "fps": round(self.fps, 2)}

    def timing_digest(self) -> str:
        """Of the frames' times in milliseconds, and their numbers in the source."""
        milliseconds = np.rint(1000 * np.asarray(self.timestamps) + 0.001).astype("<i8")  # ties do not flicker
        return xxhash.xxh3_64_hexdigest(milliseconds.tobytes() + np.asarray(self.source_frames, "<i8").tobytes())


def open_source(path: str, fps: float | None = None, threads: int = 1) -> Container | FrameFolder:
    """A frame folder has no rate of its own, so it is taken to have `fps`."""
    return FrameFolder(path, fps or DEFAULT_FPS) if os.path.isdir(path) else Container(path, threads)


def decode(
    path: str,
    geometry: Geometry,
    views: Sequence[View],
    found: Decoded,
    on_frame: Callable[[], None] = lambda: None,
    *,
    start: int = 0,
    stop: int | None = None,
    threads: int = 1,
) -> Iterator[list[np.ndarray]]:
    """Yield frames `start` to `stop` a few at a time, as one uint8 array per view, and fill in `found`.

    Earlier frames are decoded and dropped, since seeking is not exact. Raises VideoError.
    """
    try:
        with closing(open_source(path, geometry.fps, threads)) as source:
            found.fps, found.stream = geometry.fps or source.fps, source.stream_number
            chunk: list[np.ndarray] = []
            filled, has_changed_size = 0, False
            for index, frame in enumerate(_frames(source, geometry.fps, found)):
                on_frame()
                if index == stop:
                    break
                if index == 0 or index >= start:
                    picture = Picture(frame)
                    if index == 0:
                        found.source_size, found.size = picture.size, _output_size(geometry, picture.size)
                        found.rotation_degrees = 90 * picture.turns
                        converter = Converter(views, found.size)
                    elif picture.size != found.source_size and not has_changed_size:
                        has_changed_size = True
                        change = "from {}x{} to {}x{}".format(*found.source_size, *picture.size)
                        found.notes.append(f"the size changes {change} at frame {index}; scaled to the first size")
                if index >= start:
                    chunk = chunk or _new_chunk(views, *found.size)
                    converter.convert(picture, [frames[filled] for frames in chunk])
                    filled += 1
                    if filled == len(chunk[0]):
                        yield chunk
                        chunk, filled = [], 0
            else:
                found.notes += source.notes
                found.complete = True
            if filled:
                yield [frames[:filled] for frames in chunk]
    except OSError as error:
        raise VideoError("read", error.strerror or str(error)) from None


def read_video(
    path: str | os.PathLike[str], geometry: Geometry | None = None, view: View = GREY, stop: int | None = None
) -> np.ndarray:
    """A video's frames up to `stop`, as the pipeline sees them: (T, H, W) or (T, H, W, 3) uint8."""
    chunks = decode(os.fspath(path), geometry or Geometry(), [view], Decoded(), stop=stop)
    return np.concatenate([frames for (frames,) in chunks])


def _frames(source: Container | FrameFolder, fps: float | None, found: Decoded) -> Iterator[Any]:
    timed = with_times(source.frames(), source.fps)
    if fps:
        rows = ((frame, i / fps, number) for i, (frame, number) in enumerate(resample(timed, source.fps, fps)))
    else:
        rows = ((frame, seconds, number) for number, (frame, seconds) in enumerate(timed))
    for frame, seconds, number in rows:
        if len(found.timestamps) == MAX_FRAMES:
            raise VideoError("decode", f"it is past the limit of {MAX_FRAMES:,} frames; cut it in pieces")
        found.timestamps.append(seconds)
        found.source_frames.append(number)
        yield frame


def _output_size(geometry: Geometry, source_size: tuple[int, int]) -> tuple[int, int]:
    size = geometry.output_size(*source_size)
    try:
        check_flow_size(*size)
    except FlowprepError as error:
        raise VideoError("decode", f"{error} (a store that holds flow keeps its size, so use a new one then)") from None
    return size


def _new_chunk(views: Sequence[View], width: int, height: int) -> list[np.ndarray]:
    count = min(64, max(1, _CHUNK_PIXELS // (width * height)))
    return [np.empty((count, height, width, 3) if view.colour else (count, height, width), np.uint8) for view in views]
