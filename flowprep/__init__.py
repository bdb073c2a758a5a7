"""Multi-stride, corrected optical flow for action recognition."""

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
    from flowprep.store import open_store

__version__ = "0.2.0.dev0"
__all__ = ["FlowprepError", "copy", "correct", "extract", "ls", "occlusion", "open_store", "optical_flow", "remove"]

# Imported on first use, so that `flowprep --help` and trainers do not pay for Dask or Numba.
_HOMES = {
    "copy": "flowprep.manage.copying",
    "correct": "flowprep.correction",
    "extract": "flowprep.pipeline.extraction",
    "ls": "flowprep.manage.listing",
    "occlusion": "flowprep.occluding",
    "open_store": "flowprep.store",
    "optical_flow": "flowprep.methods.arrays",
    "remove": "flowprep.manage.removing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'flowprep' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
