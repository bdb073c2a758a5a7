"""Decoding a video file with PyAV, and telling what is wrong with one that does not decode whole."""

import os
from collections.abc import Iterator
from typing import Any

import av

from flowprep.errors import VideoError
from flowprep.limits import MAX_SOURCE_PIXELS

DEFAULT_FPS = 25.0
_WHOLE_FILE_DURATION = ("matroska,webm", "flv")


class Container:
    """An open video file. Raises VideoError."""

    def __init__(self, path: str, threads: int = 1) -> None:
        limit = {"max_pixels": str(MAX_SOURCE_PIXELS)}
        try:
            # The path is absolute, or FFmpeg would read "a:b.mp4" as a protocol.
            self.file: Any = av.open(os.path.abspath(path), metadata_errors="ignore", options=limit)
        except av.FFmpegError as error:
            raise _why_unopenable(path, error) from None
        try:
            self.stream = self._video_stream()
        except VideoError:
            self.close()
            raise
        self.stream.codec_context.options = limit
        self.stream.thread_type, self.stream.thread_count = "AUTO", threads
        self.fps = float(self.stream.average_rate or self.stream.guessed_rate or DEFAULT_FPS)
        self.notes: list[str] = []
        self.stream_number = self.stream.index
        self.size = (self.stream.width, self.stream.height)

    def _video_stream(self) -> Any:
        streams = [s for s in self.file.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams:
            raise VideoError("decode", "it has no video stream")
        stream = streams[0]
        if stream.codec_context is None:
            raise VideoError("decode", "its video codec is unknown")
        if stream.width * stream.height > MAX_SOURCE_PIXELS:
            raise VideoError("decode", f"frames of {stream.width}x{stream.height} are past the limit of 8192x8192")
        return stream

    def close(self) -> None:
        self.file.close()

    def estimated_frames(self) -> int:
        """By the header, which may be wrong; 0 if it does not say."""
        return self.stream.frames or round((self.file.duration or 0) / av.time_base * self.fps)

    def frames(self) -> Iterator[tuple[Any, float | None]]:
        """Each frame with its time stamp in seconds, in decoder order."""
        stream, tick = self.stream, float(self.stream.time_base or 0)
        # Matroska and FLV declare only the longest stream's duration, so there every stream's end counts.
        watched = list(self.file.streams) if self.file.format.name in _WHOLE_FILE_DURATION else [stream]
        # AVI stores no presentation times. Where frames are reordered, FFmpeg's guesses at them are out of order.
        is_stamped = not (self.file.format.name == "avi" and stream.codec_context.has_b_frames)
        count = packets = concealed = 0
        end_seconds, has_lost_data = 0.0, False
        try:
            for packet in self.file.demux(watched):
                stamp = packet.pts if packet.pts is not None else packet.dts
                if stamp is not None:
                    unit = tick if packet.stream is stream else float(packet.time_base)
                    end_seconds = max(end_seconds, (stamp + (packet.duration or 0)) * unit)
                if packet.stream is stream:
                    packets, has_lost_data = packets + (packet.size > 0), has_lost_data or packet.is_corrupt
                    for frame in packet.decode():
                        count, concealed = count + 1, concealed + frame.is_corrupt
                        yield frame, frame.pts * tick if is_stamped and frame.pts is not None else None
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise VideoError("read", f"reading failed after frame {count}: {error.strerror}") from None
            raise VideoError("decode", f"it is damaged or truncated after frame {count}: {error.strerror}") from None
        self._check_whole(count, packets, end_seconds)
        # A transport stream declares no length. It flags a joint between two files as it does lost data.
        if has_lost_data and _is_short(count, (end_seconds - (stream.start_time or 0) * tick) * self.fps):
            raise VideoError("decode", f"it is damaged: data is missing, and only {count} frames decode")
        if concealed:
            self.notes.append(f"the decoder concealed damage in {concealed} of its {count} frames")

    def _check_whole(self, count: int, packets: int, end_seconds: float) -> None:
        """A cut file often decodes without an error, so compare where it ended with what the container declares."""
        stream, name = self.stream, self.file.format.name
        if name == "avi":  # FFmpeg scales a cut AVI's duration down, but keeps its frame count
            declared_seconds = stream.frames * float(stream.time_base)
        elif "mp4" in name and stream.duration and not packets >= stream.frames > 0:
            declared_seconds = stream.duration * float(stream.time_base)  # it leaves out what an edit list hides
            end_seconds -= (stream.start_time or 0) * float(stream.time_base)
        elif name in _WHOLE_FILE_DURATION:
            declared_seconds = (self.file.duration or 0) / av.time_base
        else:
            declared_seconds = 0
        declared = declared_seconds * self.fps
        if _is_short(max(count, end_seconds * self.fps), declared):
            raise VideoError("decode", f"it is truncated: {count} frames decode, of {round(declared)} declared")
        if count == 0:
            raise VideoError("decode", "no frame of it decodes")


def _is_short(frames: float, expected: float) -> bool:
    return expected - frames > max(2, 0.02 * expected) + 1e-6


def _why_unopenable(path: str, error: av.FFmpegError) -> VideoError:
    if isinstance(error, FileNotFoundError | PermissionError):
        return VideoError("read", str(error.strerror))
    with open(path, "rb") as file:
        start = file.read(12)
    if not start:
        return VideoError("decode", "the file is empty")
    if start[4:8] == b"ftyp":
        return VideoError("decode", "the MP4 has no index (moov atom): it was cut short or is still being written")
    return VideoError("decode", f"it is not a video that FFmpeg can open ({error.strerror})")
