"""torchvision's RAFT, rearranged for inference. The flow is the same but for rounding.

A frame is encoded once for all its pairs, the context is convolved once for all iterations, and only the last
iteration's flow is enlarged. Nothing is kept between calls, so threads can share one network.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class RaftNetwork(nn.Module):
    """Its maps have one **cell** for each 8x8 pixels."""

    def __init__(self, raft: Any) -> None:
        super().__init__()
        update = raft.update_block
        self.feature_encoder, self.context_encoder = raft.feature_encoder, raft.context_encoder
        self.motion_encoder, self.flow_head = update.motion_encoder, update.flow_head
        self.mask_predictor = raft.mask_predictor
        self.levels, self.radius = raft.corr_block.num_levels, raft.corr_block.radius
        hidden = update.hidden_state_size
        context = raft.context_encoder.conv.out_channels - hidden
        self.channels = [raft.feature_encoder.conv.out_channels, hidden, context]
        self.units: Any = nn.ModuleList(_GatedUnit(unit, hidden, context) for unit in update.recurrent_block.children())
        for weight in self.parameters():
            if weight.ndim == 4:  # the layout that convolutions work in, which spares converting at every layer
                weight.data = weight.data.to(memory_format=torch.channels_last)

    def encode(self, frames: Tensor) -> Tensor:
        """From (N, 3, H, W) frames in [-1, 1] to (N, H / 8, W / 8, channels): features, hidden state and context."""
        frames = frames.contiguous(memory_format=torch.channels_last)
        hidden, context = self.context_encoder(frames).split(self.channels[1:], dim=1)
        return torch.cat([self.feature_encoder(frames), hidden.tanh(), context.relu()], dim=1).permute(0, 2, 3, 1)

    def forward(self, first: Tensor, second: Tensor, iterations: int) -> Tensor:
        """(N, 2, H, W) flow in pixels between encoded frames."""
        features, hidden, context = first.permute(0, 3, 1, 2).split(self.channels, dim=1)
        other_features = second.permute(0, 3, 1, 2)[:, : self.channels[0]]
        correlations = _Correlations(features, other_features, self.levels, self.radius)
        context_terms = [unit.of_context(context) for unit in self.units]
        flow = torch.zeros_like(features[:, :2])  # in cells
        for _ in range(iterations):
            motion = self.motion_encoder(flow, correlations.around(flow))
            for unit, context_term in zip(self.units, context_terms):
                hidden = unit(hidden, motion, context_term)
            flow = flow + self.flow_head(hidden)
        return self._enlarged(8 * flow, hidden)

    def _enlarged(self, flow: Tensor, hidden: Tensor) -> Tensor:
        """From cells to pixels. In the large model, a pixel takes a learned mean of the 3x3 cells around its own."""
        if self.mask_predictor is None:
            return functional.interpolate(flow, scale_factor=8, mode="bilinear", align_corners=True)
        count, _, rows, columns = flow.shape
        shares = self.mask_predictor(hidden).reshape(count, 1, 9, 64, rows, columns).softmax(dim=2)
        neighbours = functional.unfold(flow, 3, padding=1).view(count, 2, 9, 1, rows, columns)
        return functional.pixel_shuffle((shares * neighbours).sum(dim=2).flatten(1, 2), 8)


class _GatedUnit(nn.Module):
    """A convolutional GRU. Its convolutions are linear, so the context's share is split off, and two gates are one."""

    def __init__(self, unit: Any, hidden_channels: int, context_channels: int) -> None:
        super().__init__()
        layers = (unit.convz, unit.convr, unit.convq)
        weight = torch.cat([layer.weight for layer in layers])
        on_hidden, on_context, on_motion = weight.tensor_split([hidden_channels, hidden_channels + context_channels], 1)
        changing = torch.cat([on_hidden, on_motion], dim=1)
        self.padding, self.gate_channels = unit.convz.padding, 2 * hidden_channels
        self.context_weight = nn.Parameter(on_context)
        self.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
        self.gates_weight = nn.Parameter(changing[: self.gate_channels])
        self.candidate_weight = nn.Parameter(changing[self.gate_channels :])

    def of_context(self, context: Tensor) -> Tensor:
        """What `context` and the biases add to the gates and the candidate, in every iteration."""
        return functional.conv2d(context, self.context_weight, self.bias, padding=self.padding)

    def forward(self, hidden: Tensor, motion: Tensor, context_term: Tensor) -> Tensor:
        for_gates, for_candidate = context_term.tensor_split([self.gate_channels], dim=1)
        inputs = torch.cat([hidden, motion], dim=1)
        gates = functional.conv2d(inputs, self.gates_weight, padding=self.padding)
        update, reset = gates.add_(for_gates).sigmoid_().chunk(2, dim=1)
        inputs[:, : hidden.shape[1]].mul_(reset)
        candidate = functional.conv2d(inputs, self.candidate_weight, padding=self.padding)
        return hidden.lerp(candidate.add_(for_candidate).tanh_(), update)


class _Correlations:
    """How alike each cell of one frame is to each cell of another, which is halved from level to level."""

    def __init__(self, first: Tensor, second: Tensor, levels: int, radius: int) -> None:
        _, channels, rows, columns = first.shape
        queries = first.flatten(2).transpose(1, 2) / math.sqrt(channels)
        ys, xs = (torch.arange(side, device=first.device) for side in (rows, columns))
        self.cells = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=-1)
        steps = torch.arange(-radius, radius + 1, device=first.device)
        window = torch.cartesian_prod(steps, steps)  # (dx, dy), in the order that the weights were trained on
        self.levels = []
        for level in range(levels):
            # Pooling the features gives what pooling the far larger volume would.
            second = functional.avg_pool2d(second, 2) if level else second
            height, width = second.shape[2:]
            volume = (queries @ second.flatten(2)).view(-1, 1, height, width)
            # grid_sample has -1 and 1 at the outer edges. With align_corners it would go to cuDNN, and its batch limit.
            per_cell = torch.tensor([2 / width, 2 / height], device=first.device)
            self.levels.append((volume, per_cell / 2**level, (window + 0.5) * per_cell - 1))

    def around(self, flow: Tensor) -> Tensor:
        """(N, levels × window, rows, columns): each level in a window around where `flow` takes each cell."""
        count, _, rows, columns = flow.shape
        targets = (self.cells + flow.permute(0, 2, 3, 1)).reshape(-1, 1, 1, 2)
        windows = [
            functional.grid_sample(volume, offsets + targets * scale, align_corners=False)
            for volume, scale, offsets in self.levels
        ]
        return torch.cat(windows, dim=-1).view(count, rows, columns, -1).permute(0, 3, 1, 2)
