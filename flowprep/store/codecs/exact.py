"""The `exact` codec: int16 through HDF5's own shuffle and deflate filters, so that any HDF5 reader can decode it."""

import math
from collections.abc import Callable

import deflate
import numpy as np
from isal import isal_zlib

from flowprep.devices import Array, Device
from flowprep.errors import DamagedStoreError
from flowprep.store.codecs.base import Crop, Encoded, FlowCodec, inflate


class Exact(FlowCodec):
    name = "exact"
    is_lossless = True
    is_hdf5_chunk = True

    def compress_on_host(self, planes: np.ndarray) -> bytes:
        return isal_zlib.compress(planes.data, 1)

    def compress_on_device(self, device: Device, planes: Array) -> Callable[[], list[bytes]]:
        images = planes.reshape(len(planes), -1)
        sizes = device.xp.full(len(images), images.shape[1], np.int32)
        return device.deflate_later(images, sizes, row_bytes=planes.shape[-1])

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        try:
            raw = deflate.zlib_decompress(data, 4 * height * width)  # libdeflate reads these faster than ISA-L does
        except deflate.DeflateError as error:
            raise DamagedStoreError(f"a field does not decompress: {error}") from None
        if len(raw) != 4 * height * width:
            raise DamagedStoreError("a field has the wrong size")
        planes = np.frombuffer(raw, np.uint8).reshape(2, 2, height, width)
        for low, high, component in zip(*planes[:, :, *crop], out):
            _join_bytes(low, high, step_px, component)

    def check(self, data: Encoded) -> None:
        inflate(data)

    def bytes_per_pixel(self, detail: float) -> float:
        return min(0.46 * detail**0.3, 3)


def _join_bytes(low: np.ndarray, high: np.ndarray, step: float, out: np.ndarray) -> None:
    """The float32 product of `step` and the int16 values with these bytes, in one pass if `step` is a power of two."""
    import cv2

    fraction, exponent = math.frexp(step)
    unit = math.ldexp(1, exponent - 1)
    centred = (low ^ np.uint8(128)).view(np.int8)  # low - 128: OpenCV wants both planes signed
    cv2.addWeighted(centred, unit, high.view(np.int8), 256 * unit, 128 * unit, dst=out, dtype=cv2.CV_32F)
    if fraction != 0.5:
        out *= np.float32(2 * fraction)
