"""Clips of stored flow, for training and testing. docs/loading.md describes them.

`ClipSampler` gives NumPy arrays and needs no PyTorch. `flowprep.train.FlowClips` gives the same clips as tensors.
"""

from flowprep.loading.sampler import ClipSampler

__all__ = ["ClipSampler"]
