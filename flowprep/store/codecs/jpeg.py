"""The lossy codecs: flow and frames as JPEG files, each behind a checksum."""

import struct

import cv2
import numpy as np
from isal import isal_zlib

from flowprep.errors import DamagedStoreError
from flowprep.slicing import ceil_div
from flowprep.store.codecs.base import Codec, Crop, Encoded, FlowCodec

_FLOW_QUALITY, _RGB_QUALITY = 90, 95
_BLOCK_PX = 8
_RANGES = struct.Struct("<4f")  # per component, in steps: the value of grey level 0, and the size of a level


class _SealedJpeg(Codec):
    name = "jpeg"
    is_lossless = False

    def check(self, data: Encoded) -> None:
        _unsealed(data)


class JpegFlow(_SealedJpeg, FlowCodec):
    def encode(self, item: np.ndarray) -> bytes:
        steps = _unshuffle(item[0], item[1])
        _, height, width = steps.shape
        # v starts on a JPEG block of its own, so that the components do not bleed into each other.
        image, ranges = np.empty((2, ceil_div(height, _BLOCK_PX) * _BLOCK_PX, width), np.uint8), []
        for component, levels in zip(steps, image):
            low, high = cv2.minMaxLoc(component)[:2]
            level = max(1.0, (high - low) / 255)
            low = level * round(low / level)  # still pixels then lie on a level, and stay still
            cv2.addWeighted(component, 1 / level, component, 0, -low / level, dst=levels[:height], dtype=cv2.CV_8U)
            levels[height:] = levels[height - 1]
            ranges += [low, level]
        return _sealed(_RANGES.pack(*ranges) + _to_jpeg(image.reshape(-1, width), _FLOW_QUALITY))

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        payload = _unsealed(data)
        ranges = _RANGES.unpack_from(payload)
        image = _from_jpeg(payload[_RANGES.size :], cv2.IMREAD_GRAYSCALE).reshape(2, -1, width)
        for levels, low, level, component in zip(image, ranges[::2], ranges[1::2], out):
            cropped = levels[:height][crop]
            cv2.addWeighted(cropped, level * step_px, cropped, 0, low * step_px, dst=component, dtype=cv2.CV_32F)

    def bytes_per_pixel(self, detail: float) -> float:
        return min(0.08 * detail**0.2, 0.25)


class JpegFrames(_SealedJpeg):
    """An item is (H, W, 3) uint8 RGB."""

    def encode(self, item: np.ndarray) -> bytes:
        return _sealed(_to_jpeg(cv2.cvtColor(item, cv2.COLOR_RGB2BGR), _RGB_QUALITY))

    def decode(self, data: Encoded, step_px: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
        cv2.cvtColor(_from_jpeg(_unsealed(data), cv2.IMREAD_COLOR)[crop], cv2.COLOR_BGR2RGB, dst=out)

    def jpeg_file(self, data: Encoded) -> bytes:
        """The JPEG file inside an encoded frame."""
        return bytes(_unsealed(data))

    def bytes_per_pixel(self, detail: float) -> float:
        return 0.3


def _unshuffle(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    steps = np.empty((*low.shape, 2), np.uint8)
    for component in range(2):
        cv2.merge([low[component], high[component]], dst=steps[component])
    return steps.view("<i2")[..., 0]


def _to_jpeg(image: np.ndarray, quality: int) -> bytes:
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def _from_jpeg(data: memoryview, flags: int) -> np.ndarray:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        raise DamagedStoreError("a JPEG does not decode")
    return image


def _sealed(payload: bytes) -> bytes:
    """JPEG has no checksum of its own, as deflate has."""
    return isal_zlib.crc32(payload).to_bytes(4, "little") + payload


def _unsealed(data: Encoded) -> memoryview:
    payload = memoryview(data)[4:]
    if not payload or isal_zlib.crc32(payload) != int.from_bytes(data[:4], "little"):
        raise DamagedStoreError("a JPEG does not match its checksum")
    return payload
