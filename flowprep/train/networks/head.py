"""Two-stream's RGB stream: a linear layer on frozen features."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flowprep.train.networks.loop import Schedule, classification_loss, fit, probabilities, tensor_batches
from flowprep.train.workspace import Workspace

_BATCH, _EPOCHS, _LEAST_STEPS = 64, 50, 300


class Standardise(nn.Module):
    """Flattens (N, channels, steps) features, giving each channel mean 0 and the whole an expected length of 1."""

    centre: Tensor
    spread: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels, 1))
        self.register_buffer("spread", torch.ones(channels, 1))

    def fit(self, features: Tensor) -> None:
        spread, centre = torch.std_mean(features, dim=(0, 2), correction=0)
        floor = 0.01 * spread.mean().item() or 1.0  # a channel that is constant in training must not explode in testing
        self.centre, self.spread = centre[:, None], spread.clamp(min=floor)[:, None] * features[0].numel() ** 0.5

    def forward(self, features: Tensor) -> Tensor:
        return ((features - self.centre) / self.spread).flatten(1)


class Head(nn.Module):
    """Takes (N, channels, steps), and averages the steps."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.standardise, self.linear = Standardise(channels), nn.Linear(channels, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(self.standardise(features.mean(dim=2, keepdim=True)))


def train_head(work: Workspace, features: np.ndarray, positions: np.ndarray, label: str) -> tuple[Head, Path]:
    """The head for the samples at `positions`, and its file."""
    inputs, targets = features[positions].mean(axis=2, keepdims=True), work.protocol.targets[positions]
    schedule = Schedule(max(_LEAST_STEPS, _EPOCHS * len(positions) // _BATCH), _BATCH, "adam", 0.05, 0.01)

    def build() -> Head:
        head = Head(inputs.shape[1], targets.shape[1])
        head.standardise.fit(torch.from_numpy(inputs))
        return head

    def loss(head: Head, rows: Tensor, wanted: Tensor) -> Tensor:
        return classification_loss(head(rows), wanted, work.protocol.multi_label)

    path = work.file("rgb-head", schedule, inputs, work.facts(positions, labels=True))
    batches = tensor_batches([torch.from_numpy(inputs), torch.from_numpy(targets).float()], schedule, work.seed)
    return fit(work, path, label, build, [loss], batches, schedule), path


@torch.inference_mode()
def classify_features(model: nn.Module, features: np.ndarray, multi_label: bool) -> np.ndarray:
    """(N, classes) probabilities from a model of RGB features."""
    device = next(model.parameters()).device
    logits = torch.cat([model(rows.to(device)) for rows in torch.from_numpy(features).split(1024)])
    return probabilities(logits, multi_label).cpu().numpy()
