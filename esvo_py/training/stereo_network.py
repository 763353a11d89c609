"""Dense stereo with event concentration (after Nam et al. 2022), small enough for one processor core."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from esvo_py.depth.learned.stacks import CHANNELS, LENGTHS, LEVEL_PX, LEVELS
from esvo_py.training.layers import Residual, UNet, convolution, doubled

CELL_PX = 4  # of the cost volume
FEATURES, HIDDEN = 16, 32  # channels at half and at a quarter of the image's size
PEAK_LEVELS = 2  # the coarse disparity is the mean within this of the best level, so that two surfaces never blend
TAPS = 3  # the refinement sees the correlation this many levels to either side
MOST_TRUST = 16.0  # what a correlation of 1 may add to the logarithm of its level's likelihood
FAINT_GREY = 0.02  # of full scale: detail of this contrast is drawn at half strength, so faint texture counts


class Estimate(NamedTuple):
    """All in pixels. The first two have the input's size."""

    disparity: Tensor
    log_error: Tensor  # the logarithm of the expected absolute error
    logits: Tensor  # for each cell and each level of disparity


class Concentration(nn.Module):
    """Weighs the stacks into one image: short ones where long ones are smeared, and long ones where events are few."""

    def __init__(self) -> None:
        super().__init__()
        self.weigh = nn.Sequential(
            nn.Conv2d(len(LENGTHS) * CHANNELS, 8, 2, 2),
            nn.ReLU(inplace=True),
            convolution(8, 16, stride=2),
            Residual(16, dilation=2),
            nn.Conv2d(16, len(LENGTHS), 1),
        )

    def forward(self, stacks: Tensor) -> Tensor:
        weights = self.weigh(stacks).softmax(1).to(stacks.dtype)
        weights = F.interpolate(weights, scale_factor=float(CELL_PX), mode="bilinear")
        return (stacks.unflatten(1, (len(LENGTHS), CHANNELS)) * weights[:, :, None]).sum(1, dtype=stacks.dtype)


class StereoNetwork(nn.Module):
    """Without `concentrate`, the stacks have equal weights."""

    def __init__(self, concentrate: bool = True) -> None:
        super().__init__()
        self.concentration = Concentration() if concentrate else None
        self.from_events = nn.Conv2d(CHANNELS, FEATURES, 4, 2, 1, bias=False)
        self.from_grey = nn.Conv2d(2, FEATURES, 4, 2, 1, bias=False)
        self.features = nn.Sequential(nn.BatchNorm2d(FEATURES), nn.ReLU(inplace=True), Residual(FEATURES))
        self.describe = nn.Conv2d(FEATURES, FEATURES, 3, padding=1)
        self.context = nn.Sequential(nn.Conv2d(FEATURES, HIDDEN, 4, 2, 1), nn.ReLU(inplace=True))
        self.squeeze = convolution(2 * LEVELS + HIDDEN, HIDDEN, 1)
        self.aggregate = UNet((HIDDEN, 64, 96, 128), (1, 2, 2))
        self.score = nn.Conv2d(HIDDEN, LEVELS, 1)
        self.trust = nn.Conv2d(HIDDEN, 2, 1)
        self.gather = convolution(2 * HIDDEN + 16, HIDDEN, 1)
        self.refine = UNet((HIDDEN, 48, 64), (0, 1))
        self.correct = nn.Conv2d(HIDDEN, 8, 1)
        self.blend = nn.Conv2d(2 * HIDDEN, 9 * CELL_PX**2, 1)

    def forward(self, stacks: Tensor, grey: Tensor) -> Estimate:
        """Takes stacks (2n, lengths * CHANNELS, h, w) and grey frames (2n, 1, h, w): all left ones, then all right.

        Grey runs from 0 to 1, and is all 0 if there is no frame.
        """
        if self.concentration:
            events = self.concentration(stacks)
        else:
            events = stacks.unflatten(1, (len(LENGTHS), CHANNELS)).mean(1)
        detail = grey - F.avg_pool2d(F.pad(grey, (2, 2, 2, 2), "replicate"), 5, 1)
        grey = torch.cat([grey, detail / (detail.abs() + FAINT_GREY)], 1)
        features = self.features(self.from_events(events) + self.from_grey(grey))
        volume, context = correlation(*self.describe(features).chunk(2)), self.context(features.chunk(2)[0])

        wide = widened(volume)
        hidden = self.aggregate(self.squeeze(torch.cat([volume, wide, context], 1)))
        in_own, in_wide = (MOST_TRUST * self.trust(hidden).sigmoid()).chunk(2, 1)
        logits = self.score(hidden).float() + in_own * volume + in_wide * wide

        start, certainty = peak(logits.detach())
        clues = torch.cat([around(volume, start), relief(start), certainty, torch.log1p(start) / 4], 1)
        hidden = self.refine(self.gather(torch.cat([hidden, context, clues.to(hidden.dtype)], 1)))
        change = self.correct(hidden).float()
        blend = self.blend(torch.cat([hidden, context], 1))
        return Estimate(*upsampled(start + change[:, :1], change[:, 1:2], blend), logits)


def correlation(left: Tensor, right: Tensor) -> Tensor:
    """The cost volume (n, LEVELS, h / 2, w / 2) of descriptors (n, channels, h, w), over cells of 2 by 2 of them.

    A matrix product compares whole rows. Reading its result with a longer stride then cuts out the diagonal band.
    """
    n, channels, height, width = left.shape
    left, right = (x * torch.rsqrt((x * x).mean(1, keepdim=True) + 0.1).to(x.dtype) for x in (left, right))
    left = left.reshape(n, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 5, 1, 3).flatten(3)
    right = F.pad(right, (LEVELS - 1, 0)).reshape(n, channels, height // 2, 2, -1).transpose(1, 2).flatten(2, 3)
    products = (left / (4 * channels)) @ torch.cat([right[..., :-1], right[..., 1:]], 2)
    band = F.pad(products.flatten(2), (0, width)).reshape(n, height // 2, width // 2, -1)[..., :LEVELS]
    return band.flip(3).permute(0, 3, 1, 2)


def widened(volume: Tensor) -> Tensor:
    """The sum of the volume's means over 2, 4 and 8 cells, in which faint texture stands out."""
    means = [F.avg_pool2d(volume, 2)]
    for _ in range(2):
        means.append(F.avg_pool2d(means[-1], 2))
    return doubled(means[0] + doubled(means[1] + doubled(means[2]))).to(volume.dtype)


def peak(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean disparity near the most likely level, and the probability that lies there."""
    offsets = torch.arange(-PEAK_LEVELS, PEAK_LEVELS + 1, device=logits.device)
    likely = logits.permute(0, 2, 3, 1).softmax(3)
    levels = likely.argmax(3, keepdim=True).clamp(PEAK_LEVELS, LEVELS - 1 - PEAK_LEVELS) + offsets
    near = likely.gather(3, levels)
    mass = near.sum(3)
    return (LEVEL_PX * (near * levels).sum(3) / mass)[:, None], mass[:, None]


def around(volume: Tensor, disparity: Tensor) -> Tensor:
    """The correlation at whole levels to either side of a disparity, interpolated."""
    level = disparity / LEVEL_PX
    below, offsets = level.floor(), torch.arange(-TAPS, TAPS + 2, device=volume.device)[:, None, None]
    taps = volume.gather(1, (below.long() + offsets).clamp(0, LEVELS - 1)).float()
    return 2 * (taps[:, :-1] + (level - below) * (taps[:, 1:] - taps[:, :-1]))


def relief(disparity: Tensor) -> Tensor:
    """How each cell differs from its four neighbours and from three wider means, with jumps made harmless."""
    padded = F.pad(disparity, (1, 1, 1, 1), "replicate")
    others = [padded[..., 1:-1, :-2], padded[..., 1:-1, 2:], padded[..., :-2, 1:-1], padded[..., 2:, 1:-1]]
    for radius in (1, 3, 6):
        side, padded = 2 * radius + 1, F.pad(disparity, (radius,) * 4, "replicate")
        others.append(F.avg_pool2d(F.avg_pool2d(padded, (1, side), 1), (side, 1), 1))
    difference = torch.cat(others, 1) - disparity
    return 2 * difference / (difference.abs() + 1)


def upsampled(disparity: Tensor, log_error: Tensor, blend: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel is a learned mean of the nine cells around it (Teed and Deng 2020), so outlines stay sharp."""
    height, width = disparity.shape[2:]
    weights = blend.float().clamp(-20, 20).exp().unflatten(1, (9, CELL_PX**2))
    total, images = weights.sum(1), []
    for cells in (disparity, log_error):
        padded = F.pad(cells, (1, 1, 1, 1), "replicate")
        nine = torch.stack([padded[..., j : j + height, i : i + width] for j in range(3) for i in range(3)], 1)
        images.append(F.pixel_shuffle((weights * nine).sum(1) / total, CELL_PX))
    return images[0], images[1]
