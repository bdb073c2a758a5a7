"""Loading stored flow for training, and the trainers. PyTorch is imported only by what needs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowprep.train.clips import FlowClips

__all__ = ["FlowClips"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flowprep.train' has no attribute {name!r}")
    try:
        return getattr(import_module("flowprep.train.clips"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"{name} needs PyTorch: pip install 'flowprep[train]'", name="torch") from None
