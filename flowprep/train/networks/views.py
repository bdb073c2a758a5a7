"""Testing a flow network on one video: how many views it gets, and the mean over them.

The views are those of `flowprep.loading`. They are cut on the network's device, since 250 of them take a gigabyte.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowprep.loading.framing import Framing
from flowprep.loading.timing import Timing, distinct_rows
from flowprep.loading.views import fixed_crops
from flowprep.train.networks.loop import mixed_precision, probabilities
from flowprep.train.networks.recipe import BOUND_PX, Network, Recipe

_MOST_CLIPS = 10
_TWO_STREAM_CLIPS = 25


class Clips(NamedTuple):
    flow: Tensor  # (N, 2, H, W), resized and in -1..1: every field that a clip has, once
    rows: Tensor  # (clips, fields): each clip's positions in `flow`


def plan_clips(recipe: Recipe, fields: int, *, thorough: bool) -> tuple[np.ndarray, np.ndarray]:
    """Which of a sample's `fields` to read, and each clip's positions among those. A short sample loops."""
    if thorough and recipe.network == "two-stream":
        clips = _TWO_STREAM_CLIPS
    else:
        clips = min(_MOST_CLIPS, math.ceil(fields / recipe.fields * (2 if thorough else 1)))
    different = Timing(recipe.fields).count_starts(fields)
    return distinct_rows(Timing(recipe.fields, clips=min(clips, different)).choose(fields, None))


def as_input(recipe: Recipe, flow: np.ndarray) -> Tensor:
    """(N, 2, H, W) flow in pixels, which may be overwritten, resized and bounded as in training."""
    placement = Framing(recipe.short_side).place_whole(flow.shape[3], flow.shape[2])
    return torch.from_numpy(placement.of_flow(flow, BOUND_PX))


def classify(network: Network, recipe: Recipe, clips: Clips, multi_label: bool) -> np.ndarray:
    """(classes,) probabilities. Two-stream sees the corners, the centre and their mirror images; I3D the centre."""
    views = _views(recipe, clips, next(network.parameters()).device, everywhere=recipe.network == "two-stream")
    return _mean(lambda flow: probabilities(network(flow), multi_label), views)


def pooled_features(network: Network, recipe: Recipe, clips: Clips) -> np.ndarray:
    return _mean(network.features, _views(recipe, clips, next(network.parameters()).device, everywhere=False))


@torch.inference_mode()
def _mean(function: Callable[[Tensor], Tensor], batches: Iterator[Tensor]) -> np.ndarray:
    outputs = []
    for batch in batches:
        with mixed_precision(batch.device):
            outputs.append(function(batch).float())
    return torch.cat(outputs).mean(dim=0).cpu().numpy()


def _views(recipe: Recipe, clips: Clips, device: torch.device, *, everywhere: bool) -> Iterator[Tensor]:
    flow = clips.flow.to(device)
    for crop in fixed_crops(5 if everywhere else 1, (flow.shape[3], flow.shape[2]), (recipe.crop, recipe.crop)):
        for rows in clips.rows.split(recipe.schedule.batch):
            batch = flow[:, :, crop.rows, crop.columns][rows]
            yield batch
            if everywhere and recipe.flip:
                mirrored = batch.flip(-1)
                mirrored[:, :, 0].neg_()
                yield mirrored
