"""A flow network's shape, input and training schedule, and pretrained weights for it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from flowprep.errors import FlowprepError
from flowprep.methods.weights import read_state_dict
from flowprep.store import Sample, Store
from flowprep.train.cache import file_digest
from flowprep.train.networks.i3d import I3d, inflate
from flowprep.train.networks.loop import Schedule
from flowprep.train.networks.temporal import TemporalNet
from flowprep.train.workspace import Workspace

BOUND_PX = 20.0
Network = I3d | TemporalNet
_LEAST_SHORT_SIDE_PX = 48  # CNN-M pools anything smaller down to nothing


@dataclass(frozen=True)
class Recipe:
    network: str
    shrink: int  # divides every width
    fields: int  # in a clip
    short_side: int
    dropout: float
    schedule: Schedule
    flip: bool = True
    pretrained: str | None = None  # the digest of the first weights

    @property
    def crop(self) -> int:
        return self.short_side * 7 // 8

    def build(self, classes: int) -> Network:
        if self.network == "i3d":
            return I3d(classes, self.shrink, self.dropout)
        return TemporalNet(classes, self.shrink, self.dropout, self.fields, self.crop)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Recipe":
        return replace(cls(**stored), schedule=Schedule(**stored["schedule"]))


# Each with its epochs and its least steps. Its schedule has the most steps.
_PRESETS = {
    ("two-stream", "full"): (Recipe("two-stream", 1, 10, 256, 0.9, Schedule(80_000, 256, "sgd", 1e-2)), 2000, 2000),
    ("two-stream", "small"): (
        Recipe("two-stream", 4, 10, 128, 0.5, Schedule(80_000, 32, "adam", 1e-3, 0.05)),
        200,
        1000,
    ),
    ("i3d", "full"): (Recipe("i3d", 1, 64, 256, 0.5, Schedule(110_000, 8, "sgd", 1e-2, 1e-7)), 100, 1000),
    ("i3d", "small"): (Recipe("i3d", 4, 16, 128, 0.5, Schedule(80_000, 32, "adam", 2e-3, 0.05)), 100, 300),
}


@dataclass(frozen=True)
class NetworkOptions:
    """What a user can say about a flow network. None is the preset's value."""

    network: str = "i3d"
    model_size: str = "full"
    weights: Path | None = None
    steps: int | None = None
    batch: int | None = None
    rate: float | None = None
    flip: bool = True

    def recipe(self, store: Store, training: Iterable[Sample]) -> Recipe:
        """The preset, fitted to the number and frame size of the `training` samples."""
        if (self.network, self.model_size) not in _PRESETS:
            raise FlowprepError(f"there is no {self.model_size} {self.network}; use full or small, two-stream or i3d")
        if self.weights and self.network != "i3d":
            raise FlowprepError("--weights is an I3D checkpoint; leave it out, or use the i3d network")
        recipe, epochs, least_steps = _PRESETS[self.network, self.model_size]
        videos = [store[sample.video] for sample in training]
        batch = self.batch or recipe.schedule.batch
        steps = self.steps or min(recipe.schedule.steps, max(least_steps, math.ceil(epochs * len(videos) / batch)))
        rate = self.rate or recipe.schedule.rate / (10 if self.weights else 1)
        if self.model_size == "small":  # enlarging frames would cost time and show nothing more
            stored = max(min(video.width, video.height) for video in videos)
            recipe = replace(recipe, short_side=max(_LEAST_SHORT_SIDE_PX, min(recipe.short_side, stored)))
        schedule = replace(recipe.schedule, steps=steps, batch=batch, rate=rate)
        return replace(
            recipe, schedule=schedule, flip=self.flip, pretrained=file_digest(self.weights) if self.weights else None
        )

    def check(self, work: Workspace) -> None:
        """Fail now, and not once a run exists, if the options or the weights do not fit."""
        recipe = self.recipe(work.store, work.samples(work.protocol.splits[0].train[:1]))
        if self.weights:
            self.build(recipe, len(work.protocol.classes))

    def build(self, recipe: Recipe, classes: int) -> Network:
        """The network before training. Its class layer is always new."""
        network = recipe.build(classes)
        if self.weights:
            wanted = {key: value for key, value in network.state_dict().items() if not key.startswith("logits.")}
            network.load_state_dict(_fitted(self.weights, wanted), strict=False)
        return network


def _fitted(path: Path, wanted: dict[str, Tensor]) -> dict[str, Tensor]:
    """The checkpoint's tensor for each of `wanted`. 2D kernels are inflated."""
    found = read_state_dict(path)
    fitted = {}
    for key, like in wanted.items():
        if key.endswith("num_batches_tracked"):  # the published checkpoints are older than this counter
            continue
        if key not in found:
            raise FlowprepError(f"{path} has no {key}; --weights needs the key names of piergiaj/pytorch-i3d")
        fitted[key] = inflate(found[key], like.shape[2]) if (found[key].ndim, like.ndim) == (4, 5) else found[key]
        if fitted[key].shape != like.shape:
            remedy = "give the flow checkpoint" if found[key].shape[1:2] == (3,) else "check --model-size"
            raise FlowprepError(f"{path} has {key} of {tuple(found[key].shape)}, not {tuple(like.shape)}; {remedy}")
    return fitted
