"""Two-stream's temporal network: CNN-M-2048 on stacked flow (Simonyan and Zisserman, 2014)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class ResponseNorm(nn.Module):
    """`nn.LocalResponseNorm(5, 1e-4, 0.75, 2)` with its sum as a convolution, which is several times as fast."""

    band: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        band = torch.ones(channels, channels).triu(-2).tril(2) * (1e-4 / 5 / 2)
        self.register_buffer("band", band[:, :, None, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * (functional.conv2d(x * x, self.band).log1p() * -0.75).exp() * 2**-0.75


class TemporalNet(nn.Module):
    """Takes (N, fields, 2, crop, crop) flow in -1..1. `shrink` divides every width."""

    def __init__(self, classes: int, shrink: int = 1, dropout: float = 0.9, fields: int = 10, crop: int = 224) -> None:
        super().__init__()
        first, second, third, wide, narrow = (width // shrink for width in (96, 256, 512, 4096, 2048))
        pool = nn.MaxPool2d(3, stride=2, ceil_mode=True)
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(2 * fields, first, 7, stride=2), nn.ReLU(), ResponseNorm(first), pool),
            *(nn.Conv2d(first, second, 5, stride=2, padding=1), nn.ReLU(), pool),
            *(nn.Conv2d(second, third, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(third, third, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(third, third, 3, padding=1), nn.ReLU(), pool),
            nn.Flatten(),
        )
        with torch.no_grad():
            flat = self.convolutions(torch.zeros(1, 2 * fields, crop, crop)).shape[1]
        self.hidden = nn.Sequential(
            nn.Linear(flat, wide), nn.ReLU(), nn.Dropout(dropout), nn.Linear(wide, narrow), nn.ReLU()
        )
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(narrow, classes))
        # With no batch normalisation, PyTorch's default weights would shrink weak flow to less than the biases.
        for layer in (*self.convolutions, *self.hidden):
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.bias)

    def features(self, flow: Tensor) -> Tensor:
        """(N, 2048 / shrink)."""
        stacked = (flow - flow.mean(dim=(3, 4), keepdim=True)).flatten(1, 2)
        return self.hidden(self.convolutions(stacked.contiguous(memory_format=torch.channels_last)))

    def forward(self, flow: Tensor) -> Tensor:
        return self.classifier(self.features(flow))
