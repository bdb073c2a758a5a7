"""The trainers, and `FlowClips`, the PyTorch data set of stored flow. PyTorch is imported only by what needs it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowprep.loading.pytorch import FlowClips

__all__ = ["FlowClips"]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flowprep.train' has no attribute {name!r}")
    try:
        return getattr(import_module("flowprep.loading.pytorch"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(f"{name} needs PyTorch: pip install 'flowprep[train]'", name="torch") from None
