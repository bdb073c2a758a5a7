"""How one field or frame becomes bytes, and back. Everything here releases the GIL for its heavy part."""

import math
import struct

import cv2
import deflate
import numpy as np
from isal import isal_zlib

from flowprep.correction import Correction
from flowprep.devices import Array, Device
from flowprep.devices.cuda.deflate import deflate as deflate_on_gpu
from flowprep.errors import DamagedStoreError

FLOW_CODECS = ("exact", "jpeg")
RGB_CODEC = "jpeg"
DEFAULT_PRECISION_PX = 1 / 16
Crop = tuple[slice, slice]  # rows, columns

_FLOW_QUALITY, _RGB_QUALITY = 90, 95
_RANGES = struct.Struct("<4f")  # per component, in steps: the value of grey level 0, and the size of a level


def step_px(precision: float, correction: Correction, *sides: int) -> float:
    """The quantisation step: finer for γ < 1, which shrinks vectors, but never so fine that int16 would clip."""
    reach = max(*sides, correction.scale if correction.gamma != 1 else 0)
    return max(precision * min(1, correction.gamma), reach / 32767)


def pack_fields(device: Device, codec: str, correction: Correction, flow: Array, step: float) -> Array:
    """The device's share of encoding (N, 2, H, W) flow: correcting, quantising and, on a GPU, deflating."""
    planes = correction.quantise(device, flow, step)
    return deflate_on_gpu(device, planes) if codec == "exact" and device.kind == "cuda" else planes


def encode_field(codec: str, planes: np.ndarray) -> bytes:
    """`planes` is one item of `pack_fields`: (2, 2, H, W) uint8, or a row that holds a finished stream."""
    if planes.ndim == 1:
        return planes[4 : 4 + int.from_bytes(planes[:4].data, "little")].tobytes()
    if codec == "exact":
        return isal_zlib.compress(planes.data, 1)
    steps = _unshuffle(planes[0], planes[1])
    _, height, width = steps.shape
    image, ranges = np.empty((2, _whole_blocks(height), width), np.uint8), []
    for component, levels in zip(steps, image):
        low, high = cv2.minMaxLoc(component)[:2]
        level = max(1.0, (high - low) / 255)
        low = level * round(low / level)  # still pixels then lie on a level, and stay still
        cv2.addWeighted(component, 1 / level, component, 0, -low / level, dst=levels[:height], dtype=cv2.CV_8U)
        levels[height:] = levels[height - 1]
        ranges += [low, level]
    return _sealed(_RANGES.pack(*ranges) + _to_jpeg(image.reshape(-1, width), _FLOW_QUALITY))


def decode_field(codec: str, data: bytes, step: float, height: int, width: int, crop: Crop, out: np.ndarray) -> None:
    """Write the cropped field to `out`, (2, rows, columns) float32, in pixels."""
    if codec == "exact":
        raw = np.frombuffer(_inflate(data, 4 * height * width), np.uint8)
        for low, high, component in zip(*raw.reshape(2, 2, height, width)[:, :, *crop], out):
            _join_bytes(low, high, step, component)
        return
    payload = _unsealed(data)
    ranges = _RANGES.unpack_from(payload)
    image = _from_jpeg(payload[_RANGES.size :], cv2.IMREAD_GRAYSCALE).reshape(2, -1, width)
    for levels, low, level, component in zip(image, ranges[::2], ranges[1::2], out):
        cropped = levels[:height][crop]
        cv2.addWeighted(cropped, level * step, cropped, 0, low * step, dst=component, dtype=cv2.CV_32F)


def encode_frame(rgb: np.ndarray) -> bytes:
    return _sealed(_to_jpeg(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), _RGB_QUALITY))


def decode_frame(data: bytes, crop: Crop, out: np.ndarray) -> None:
    """Write the cropped frame to `out`, (rows, columns, 3) uint8 RGB."""
    cv2.cvtColor(_from_jpeg(_unsealed(data), cv2.IMREAD_COLOR)[crop], cv2.COLOR_BGR2RGB, dst=out)


def check(codec: str, data: bytes) -> None:
    """Raise DamagedStoreError unless an encoded field or frame matches its checksum."""
    if codec == "exact":
        try:
            isal_zlib.decompress(data, bufsize=1 << 20)  # unlike libdeflate, it need not know the size
        except isal_zlib.error as error:  # type: ignore[misc]  # its stub omits the base class
            raise DamagedStoreError(f"a field does not decompress: {error}") from None
    else:
        _unsealed(data)


def frame_jpeg(data: bytes) -> bytes:
    """The JPEG file inside an encoded frame."""
    return bytes(_unsealed(data))


def _inflate(data: bytes, expected_bytes: int) -> bytearray:
    """libdeflate reads flow faster than ISA-L does, and ISA-L writes it faster."""
    try:
        raw = deflate.zlib_decompress(data, expected_bytes)
    except deflate.DeflateError as error:
        raise DamagedStoreError(f"a field does not decompress: {error}") from None
    if len(raw) != expected_bytes:
        raise DamagedStoreError("a field has the wrong size")
    return raw


def _whole_blocks(height: int) -> int:
    """v starts on a JPEG block of its own, so that the components do not bleed into each other."""
    return -(-height // 8) * 8


def _unshuffle(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    steps = np.empty((*low.shape, 2), np.uint8)
    for component in range(2):
        cv2.merge([low[component], high[component]], dst=steps[component])
    return steps.view("<i2")[..., 0]


def _join_bytes(low: np.ndarray, high: np.ndarray, step: float, out: np.ndarray) -> None:
    """The float32 product of `step` and the int16 values with these bytes, in one pass if `step` is a power of two."""
    fraction, exponent = math.frexp(step)
    unit = math.ldexp(1, exponent - 1)
    centred = (low ^ np.uint8(128)).view(np.int8)  # low - 128: OpenCV wants both planes signed
    cv2.addWeighted(centred, unit, high.view(np.int8), 256 * unit, 128 * unit, dst=out, dtype=cv2.CV_32F)
    if fraction != 0.5:
        out *= np.float32(2 * fraction)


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


def _unsealed(data: bytes) -> memoryview:
    payload = memoryview(data)[4:]
    if not payload or isal_zlib.crc32(payload) != int.from_bytes(data[:4], "little"):
        raise DamagedStoreError("a JPEG does not match its checksum")
    return payload
