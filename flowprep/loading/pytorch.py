"""`ClipSampler` as a PyTorch data set. Users import it as `flowprep.train.FlowClips`."""

from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from flowprep.loading.sampler import ClipSampler, Item


class FlowClips(ClipSampler, Dataset[Any]):
    __doc__ = f"""A PyTorch data set whose arrays are tensors. Without a `seed`, it follows PyTorch's generator.

    {ClipSampler.__doc__}"""

    def __getitem__(self, item: int) -> Any:
        if get_worker_info() is not None:
            cv2.setNumThreads(0)  # OpenCV's threads do not survive a fork, and the workers fill the cores
        return super().__getitem__(item)

    def _new_counter(self) -> torch.Tensor:
        return torch.zeros((), dtype=torch.int64).share_memory_()  # so that persistent workers see it change

    def _new_seed(self) -> int:
        return int(torch.randint(2**62, ()))

    def _delivered(self, clip: Item) -> Item:
        return {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in clip.items()
        }
