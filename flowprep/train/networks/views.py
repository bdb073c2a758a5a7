"""Testing a flow network on one video: evenly spaced clips, each seen in one or more crops."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowprep.store.codecs import WHOLE
from flowprep.train.framing import Framing, Placement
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
    starts = np.unique(np.linspace(0, max(0, fields - recipe.fields), clips).round().astype(np.int64))
    wanted, rows = np.unique((starts[:, None] + np.arange(recipe.fields)) % fields, return_inverse=True)
    return wanted, rows.reshape(len(starts), -1)


def as_input(recipe: Recipe, flow: np.ndarray) -> Tensor:
    """(N, 2, H, W) flow in pixels, which may be overwritten, resized and bounded as in training."""
    size, _ = Framing(recipe.short_side, None, (1.0,), False).sizes(flow.shape[3], flow.shape[2])
    return torch.from_numpy(Placement(WHOLE, *size, False).of_flow(flow)).div_(BOUND_PX).clamp_(-1, 1)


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
    flow, side = clips.flow.to(device), recipe.crop
    bottom, right = flow.shape[2] - side, flow.shape[3] - side
    corners = [(0, 0), (0, right), (bottom, 0), (bottom, right)] if everywhere else []
    for top, left in [(bottom // 2, right // 2), *corners]:
        for rows in clips.rows.split(recipe.schedule.batch):
            batch = flow[:, :, top : top + side, left : left + side][rows]
            yield batch
            if everywhere and recipe.flip:
                mirrored = batch.flip(-1)
                mirrored[:, :, 0].neg_()
                yield mirrored
