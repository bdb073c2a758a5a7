"""Multi-stride, corrected optical flow for action recognition.

    report = flowprep.extract("videos/", "flow/", strides=[1, 4], progress=True)
    store = flowprep.open_store("flow/")
    fields = store[store.videos[0]].flow(stride=4)[:10]  # (10, 2, H, W) float32, in pixels
    images = flowprep.flow_to_image(fields)  # (10, H, W, 3) uint8

For training:

    from flowprep.train import FlowClips  # clips as tensors
    from flowprep.loading import ClipSampler  # the same as NumPy arrays, without PyTorch
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowprep.errors import FlowprepError

if TYPE_CHECKING:
    from flowprep.correction import correct
    from flowprep.manage.copying import copy
    from flowprep.manage.listing import ls
    from flowprep.manage.removing import remove
    from flowprep.methods.arrays import optical_flow
    from flowprep.occluding import occlusion
    from flowprep.pipeline.extraction import extract
    from flowprep.plots.wheel import flow_to_image
    from flowprep.store import open_store

__version__ = "0.2.0.dev0"
__all__ = [
    "FlowprepError",
    "copy",
    "correct",
    "extract",
    "flow_to_image",
    "ls",
    "occlusion",
    "open_store",
    "optical_flow",
    "remove",
]

# Imported on first use, so that `flowprep --help` and trainers do not pay for Dask or Numba.
_HOMES = {
    "copy": "flowprep.manage.copying",
    "correct": "flowprep.correction",
    "extract": "flowprep.pipeline.extraction",
    "flow_to_image": "flowprep.plots.wheel",
    "ls": "flowprep.manage.listing",
    "occlusion": "flowprep.occluding",
    "open_store": "flowprep.store",
    "optical_flow": "flowprep.methods.arrays",
    "remove": "flowprep.manage.removing",
}


def __dir__() -> list[str]:
    """What `dir`, `help` and completion show: the public names, imported or not."""
    return [*__all__, *(name for name in globals() if name.startswith("__"))]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flowprep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
