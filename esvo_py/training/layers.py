"""The building blocks of the networks. Channels come in multiples of eight, which fill a processor's vectors."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """With batch normalisation, which the export folds into the weights, and a ReLU."""
    conv = nn.Conv2d(inputs, outputs, size, stride, dilation * (size // 2), dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def doubled(image: Tensor) -> Tensor:
    """Bilinear upsampling."""
    return F.interpolate(image, scale_factor=2.0, mode="bilinear")


class Residual(nn.Module):
    """Adds one convolution to its input."""

    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.change = convolution(channels, channels, dilation=dilation)[:2]

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.change(x))


class UNet(nn.Module):
    """Halves the image for each width after the first, and comes back. The small levels are cheap, so they are deep."""

    def __init__(self, widths: Sequence[int], depths: Sequence[int]) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.down = nn.ModuleList(
            nn.Sequential(convolution(fine, coarse, stride=2), *(Residual(coarse) for _ in range(depth)))
            for (fine, coarse), depth in zip(steps, depths)
        )
        self.narrow = nn.ModuleList(convolution(coarse, fine, 1)[:2] for fine, coarse in steps)
        self.up = nn.ModuleList(Residual(fine) for fine, _ in steps)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for narrow, up in reversed(list(zip(self.narrow, self.up))):
            x = up(skips.pop() + doubled(narrow(x)))
        return x
