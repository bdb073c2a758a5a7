"""The `packed` codec: the same int16 values as `exact` in half the bytes. docs/format.md has the layout."""

import numpy as np
from isal import isal_zlib

from flowprep.correction import Correction
from flowprep.devices import Array, Device
from flowprep.errors import DamagedStoreError
from flowprep.slicing import ceil_div
from flowprep.store.codecs.base import Crop, Encoded, FlowCodec, finished_stream, inflate

_CODES_PER_BYTE = 4
_GROUP = 32  # values a GPU thread, as in the kernels
_WINDOW_BITS = 9  # the smallest: far matches are chance, and cost more than they save


class Packed(FlowCodec):
    name = "packed"
    is_lossless = True

    def compresses_on(self, device: Device) -> bool:
        return device.can_deflate

    def pack(self, device: Device, correction: Correction, flow: Array, step_px: float) -> Array:
        planes = super().pack(device, correction, flow, step_px)
        return compress_on_device(device, planes) if self.compresses_on(device) else planes

    def encode(self, item: np.ndarray) -> bytes:
        if item.ndim == 1:
            codes, escapes = map(finished_stream, item.reshape(2, -1))
        else:
            from flowprep.devices.cpu.packed import split

            codes, escapes = (isal_zlib.compress(stream.data, 1, _WINDOW_BITS) for stream in split(item))
        return len(codes).to_bytes(4, "little") + codes + escapes

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        from flowprep.devices.cpu.packed import join

        rows, columns = range(height)[crop[0]], range(width)[crop[1]]
        is_window = rows.step == columns.step == 1
        window = out if is_window else np.empty((2, height, width), np.float32)
        corner = (rows.start, columns.start) if is_window else (0, 0)
        codes, escapes = _streams(data)
        fits = len(codes) == ceil_div(2 * height * width, _CODES_PER_BYTE)
        if not fits or not join(codes, escapes, np.float32(step_px), (height, width), corner, window):
            raise DamagedStoreError("a field has the wrong size")
        if not is_window:
            out[:] = window[:, *crop]

    def check(self, data: Encoded) -> None:
        _streams(data)

    def bytes_per_pixel(self, detail: float) -> float:
        return min(0.23 * detail**0.32, 2.5)


def compress_on_device(device: Device, planes: Array) -> Array:
    """(N, 2, 2, H, W) low and high bytes as (N, bytes): a row's halves hold its deflated codes and escapes."""
    xp, (count, _, _, height, width) = device.xp, planes.shape
    groups = ceil_div(2 * height * width, _GROUP)
    counts = xp.empty((count, 2, groups), np.int32)
    device.run("packed.count_escapes", planes, height, width, groups, counts, items=(groups, count))
    sums = device.upload(xp.cumsum(counts, axis=2, dtype=np.int32))

    sizes = xp.full((count, 2), ceil_div(2 * height * width, _CODES_PER_BYTE), np.int32)
    sizes[:, 1] = sums[:, 0, -1] + 2 * sums[:, 1, -1]
    pitch = max(groups * _GROUP // _CODES_PER_BYTE, int(device.download(sizes).max()))
    streams = xp.empty((2 * count, pitch), np.uint8)
    device.run("packed.write_streams", planes, height, width, groups, sums, streams, pitch, items=(groups, count))
    return device.deflate(streams, sizes.ravel(), row_bytes=0).reshape(count, -1)


def _streams(data: Encoded) -> tuple[np.ndarray, np.ndarray]:
    """An item's codes and escapes."""
    boundary, item = 4 + int.from_bytes(data[:4], "little"), memoryview(data)
    return np.frombuffer(inflate(item[4:boundary]), np.uint8), np.frombuffer(inflate(item[boundary:]), np.uint8)
