"""The lossy codecs: flow and frames as JPEG files, each behind a checksum."""

from collections.abc import Callable

import numpy as np
from isal import isal_zlib

from flowprep.devices import Array, Device
from flowprep.devices.base import Once
from flowprep.errors import DamagedStoreError
from flowprep.store.codecs.base import Codec, Crop, Encoded, FlowCodec


class _SealedJpeg(Codec):
    name = "jpeg"
    is_lossless = False

    def check(self, data: Encoded) -> None:
        _unsealed(data)


class JpegFlow(_SealedJpeg, FlowCodec):
    def compress_on_host(self, planes: np.ndarray) -> bytes:
        from flowprep.store.codecs.images import encode_field

        return _sealed(encode_field(planes))

    def compress_on_device(self, device: Device, planes: Array) -> Callable[[], list[bytes]]:
        from flowprep.store.codecs.images import encode_fields_later

        payloads = encode_fields_later(device, planes)
        return Once(lambda: list(map(_sealed, payloads())))

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        from flowprep.store.codecs.images import decode_field

        decode_field(_unsealed(data), step_px, height, width, crop, out)

    def bytes_per_pixel(self, detail: float) -> float:
        return min(0.08 * detail**0.2, 0.25)


class JpegFrames(_SealedJpeg):
    """An item is (H, W, 3) uint8 RGB."""

    def encode(self, item: np.ndarray) -> bytes:
        from flowprep.store.codecs.images import encode_frame

        return _sealed(encode_frame(item))

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        from flowprep.store.codecs.images import decode_frame

        decode_frame(_unsealed(data), crop, out)

    def jpeg_file(self, data: Encoded) -> bytes:
        """The JPEG file inside an encoded frame."""
        return bytes(_unsealed(data))

    def bytes_per_pixel(self, detail: float) -> float:
        return 0.3


def _sealed(payload: bytes) -> bytes:
    """JPEG has no checksum of its own, as deflate has."""
    return isal_zlib.crc32(payload).to_bytes(4, "little") + payload


def _unsealed(data: Encoded) -> memoryview:
    payload = memoryview(data)[4:]
    if not payload or isal_zlib.crc32(payload) != int.from_bytes(data[:4], "little"):
        raise DamagedStoreError("a JPEG does not match its checksum")
    return payload
