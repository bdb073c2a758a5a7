"""How one field or frame becomes bytes, and back. Everything here releases the GIL for its heavy part.

Codecs import Numba and OpenCV on first use, so that opening a store loads neither.
"""

from flowprep.errors import FlowprepError
from flowprep.store.codecs.base import WHOLE, Codec, Crop, Encoded, FlowCodec
from flowprep.store.codecs.exact import Exact
from flowprep.store.codecs.figures import Figures
from flowprep.store.codecs.jpeg import JpegFlow, JpegFrames
from flowprep.store.codecs.packed import Packed

__all__ = [
    "DEFAULT_CODEC",
    "FLOW_CODECS",
    "FRAME_CODEC",
    "MOTION_CODEC",
    "WHOLE",
    "Codec",
    "Crop",
    "Encoded",
    "FlowCodec",
    "flow_codec",
]

FLOW_CODECS: dict[str, FlowCodec] = {codec.name: codec for codec in (Packed(), Exact(), JpegFlow())}
DEFAULT_CODEC = Packed.name
FRAME_CODEC = JpegFrames()
MOTION_CODEC = Figures()


def flow_codec(name: str) -> FlowCodec:
    if name not in FLOW_CODECS:
        raise FlowprepError(f"codec is {name!r}; use one of {', '.join(FLOW_CODECS)}")
    return FLOW_CODECS[name]
