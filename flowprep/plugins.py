"""What a package needs to add a flow method of its own. docs/own-method.md shows how."""

from flowprep.methods.base import Params
from flowprep.methods.numpy_method import NumpyMethod
from flowprep.methods.torch_method import TorchMethod
from flowprep.methods.weights import ModelParams

__all__ = ["ModelParams", "NumpyMethod", "Params", "TorchMethod"]
