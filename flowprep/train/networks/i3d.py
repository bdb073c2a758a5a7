"""The I3D flow network (Carreira and Zisserman, 2017). Its weights have the key names of piergiaj/pytorch-i3d."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

Triple = tuple[int, int, int]
_ONE, _THREE = (1, 1, 1), (3, 3, 3)

# A tuple of six is an inception block's widths; a pair is a max-pool's size and stride.
_BLOCKS: dict[str, tuple] = {
    "Mixed_3b": (64, 96, 128, 16, 32, 32),
    "Mixed_3c": (128, 128, 192, 32, 96, 64),
    "MaxPool3d_4a_3x3": (_THREE, (2, 2, 2)),
    "Mixed_4b": (192, 96, 208, 16, 48, 64),
    "Mixed_4c": (160, 112, 224, 24, 64, 64),
    "Mixed_4d": (128, 128, 256, 24, 64, 64),
    "Mixed_4e": (112, 144, 288, 32, 64, 64),
    "Mixed_4f": (256, 160, 320, 32, 128, 128),
    "MaxPool3d_5a_2x2": ((2, 2, 2), (2, 2, 2)),
    "Mixed_5b": (256, 160, 320, 32, 128, 128),
    "Mixed_5c": (384, 192, 384, 48, 128, 128),
}


def inflate(kernel: Tensor, frames: int) -> Tensor:
    """A 2D kernel (out, in, h, w) as a 3D one that gives the same response to a repeated frame."""
    return kernel[:, :, None].repeat(1, 1, frames, 1, 1) / frames


def _same_padding(x: Tensor, size: Sequence[int], stride: Sequence[int]) -> list[tuple[int, int]]:
    """TensorFlow's "same" padding before and after each axis, which the published weights were trained with."""
    totals = [max(k - (n % s or s), 0) for n, k, s in zip(x.shape[2:], size, stride)]
    return [(total // 2, total - total // 2) for total in totals]


class Unit(nn.Module):
    """Convolution, batch normalisation and ReLU."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(inputs, outputs, size, stride, padding=size // 2 if stride == 1 else 0, bias=False)
        self.bn = nn.BatchNorm3d(outputs, eps=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        if self.conv3d.stride != _ONE:
            padding = _same_padding(x, self.conv3d.kernel_size, self.conv3d.stride)
            x = functional.pad(x, [side for sides in reversed(padding) for side in sides])
        return self.bn(self.conv3d(x)).relu_()


class Pool(nn.Module):
    def __init__(self, size: Triple, stride: Triple) -> None:
        super().__init__()
        self.size, self.stride = size, stride

    def forward(self, x: Tensor) -> Tensor:
        # After a ReLU, zeros never win, so the pool's own padding does, and saves a copy. Rounding up adds the odd one.
        before = [first for first, _ in _same_padding(x, self.size, self.stride)]
        return functional.max_pool3d(x, self.size, self.stride, before, ceil_mode=True)


class Inception(nn.Module):
    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        a, b, c, d, e, f = widths
        self.b0, self.b3b, self.outputs = Unit(inputs, a, 1), Unit(inputs, f, 1), a + c + e + f
        self.b1a, self.b1b = Unit(inputs, b, 1), Unit(b, c, 3)
        self.b2a, self.b2b = Unit(inputs, d, 1), Unit(d, e, 3)

    def forward(self, x: Tensor) -> Tensor:
        pooled = functional.max_pool3d(x, 3, stride=1, padding=1)
        return torch.cat([self.b0(x), self.b1b(self.b1a(x)), self.b2b(self.b2a(x)), self.b3b(pooled)], dim=1)


class I3d(nn.Module):
    """Takes (N, T, 2, H, W) flow in -1..1. `shrink` divides every width."""

    def __init__(self, classes: int, shrink: int = 1, dropout: float = 0.5) -> None:
        super().__init__()
        channels = 192 // shrink
        self._trunk: dict[str, nn.Module] = {
            "Conv3d_1a_7x7": Unit(2, 64 // shrink, 7, stride=2),
            "MaxPool3d_2a_3x3": Pool((1, 3, 3), (1, 2, 2)),
            "Conv3d_2b_1x1": Unit(64 // shrink, 64 // shrink, 1),
            "Conv3d_2c_3x3": Unit(64 // shrink, channels, 3),
            "MaxPool3d_3a_3x3": Pool((1, 3, 3), (1, 2, 2)),
        }
        for name, shape in _BLOCKS.items():
            if len(shape) == 2:
                self._trunk[name] = Pool(*shape)
            else:
                self._trunk[name] = block = Inception(channels, [width // shrink for width in shape])
                channels = block.outputs
        for name, layer in self._trunk.items():
            self.add_module(name, layer)
        self.dropout = nn.Dropout(dropout)
        self.logits = nn.Sequential(OrderedDict(conv3d=nn.Conv3d(channels, classes, 1)))

    def features(self, flow: Tensor) -> Tensor:
        """(N, 1024 / shrink)."""
        return self._steps(flow).mean(dim=(2, 3, 4))

    def forward(self, flow: Tensor) -> Tensor:
        return self.logits(self.dropout(self._steps(flow))).mean(dim=(2, 3, 4))

    def _steps(self, flow: Tensor) -> Tensor:
        """(N, channels, steps, 1, 1): the mean over all positions and each two neighbouring time steps."""
        x = flow.transpose(1, 2).contiguous(memory_format=torch.channels_last_3d)
        for layer in self._trunk.values():
            x = layer(x)
        x = x.mean(dim=(3, 4), keepdim=True)
        return (x[:, :, 1:] + x[:, :, :-1]) / 2 if x.shape[2] > 1 else x
