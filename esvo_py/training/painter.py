"""Random numbers, shapes and textures, for a whole batch of images at once. No photograph is used."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def blurred(images: Tensor, radius: int) -> Tensor:
    """Two box filters of (n, h, w), which together are close to a Gaussian."""
    side, x = 2 * radius + 1, F.pad(images[:, None], (2 * radius,) * 4, "replicate")
    for window in ((1, side), (side, 1)) * 2:
        x = F.avg_pool2d(x, window, 1)
    return x[:, 0]


def sampled(images: Tensor, u: Tensor, v: Tensor, mode: str = "bilinear") -> Tensor:
    """Images (n, c, h, w) at the pixels (n, rows, columns), mirrored beyond their borders."""
    height, width = images.shape[2:]
    grid = torch.stack([u * (2 / (width - 1)) - 1, v * (2 / (height - 1)) - 1], -1)
    return F.grid_sample(images, grid, mode, "reflection", align_corners=True)


class Painter:
    """Draws from PyTorch's generator. Numbers have the shape (n, 1, 1), and images (n, height, width)."""

    def __init__(self, n: int, size: tuple[int, int], device: torch.device) -> None:
        self.n, self.size, self.device = n, size, device
        u, v = torch.meshgrid(*(torch.arange(float(side), device=device) for side in size), indexing="xy")
        self.u, self.v = u[None], v[None]

    def uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self.n, 1, 1, device=self.device)

    def scale(self, low: float, high: float) -> Tensor:
        """Uniform in its logarithm."""
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, sigma: float = 1.0) -> Tensor:
        return sigma * torch.randn(self.n, 1, 1, device=self.device)

    def chance(self, probability: float | Tensor) -> Tensor:
        return self.uniform(0, 1) < probability

    def white(self) -> Tensor:
        """Independent normal noise at each pixel."""
        return torch.randn(self.n, *self.size[::-1], device=self.device)

    def axes(self, upright: float = 0.5) -> tuple[Tensor, Tensor]:
        """Coordinates about a random point. With the chance `upright` they are nearly level, as in rooms."""
        square = self.normal(0.06) + self.chance(0.5) * (math.pi / 2)
        angle = torch.where(self.chance(upright), square, self.uniform(0, 2 * math.pi))
        x, y = self.u - self.uniform(0, self.size[0]), self.v - self.uniform(0, self.size[1])
        return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()

    def noise(self, grain_px: Tensor, stretch: Tensor | float = 1.0, mode: str = "bicubic") -> Tensor:
        """Smooth noise with a sigma near 1."""
        x, y = self.axes()
        lattice = torch.randn(self.n, 1, 160, 160, device=self.device)
        return sampled(lattice, 80 + x / (grain_px * stretch), 80 + y / grain_px, mode)[:, 0]

    def fractal(self) -> Tensor:
        """Noise at five scales, from gravel to clouds, and sometimes streaked like wood."""
        slope, stretch = self.uniform(-0.5, 0.8), torch.where(self.chance(0.3), self.scale(1, 12), 1.0)
        finest = self.scale(1.2, 3)
        weights = F.normalize(torch.stack([2.4 ** (k * slope) for k in range(5)]), dim=0)
        return (weights * torch.stack([self.noise(finest * 2.4**k, stretch) for k in range(5)])).sum(0)

    def shape(self, radius_px: Tensor, wobble: Tensor) -> Tensor:
        """About the distance inside a box, an ellipse, a wedge or a thin bar, whose outline `wobble` bends."""
        x, y = self.axes()
        x = x + self.normal(0.25) * self.chance(0.4) * y
        y = y + self.normal(0.3) * self.chance(0.25) * x * x / radius_px
        thin = self.chance(0.2)
        long = radius_px * torch.where(thin, self.uniform(1, 4), self.scale(0.6, 1.8))
        short = torch.where(thin, self.scale(0.8, 8), radius_px * self.scale(0.4, 1.2))
        short = (short * (1 + self.uniform(-1, 1) * self.chance(0.4) * x / long)).clamp(min=0.01)
        box = torch.minimum(long - x.abs(), short - y.abs())
        ellipse = (1 - torch.hypot(x / long, y / short)) * torch.minimum(short, long)
        return torch.where(self.chance(0.6), box, ellipse) + wobble * short.clamp(max=25) * ~thin

    def texture(self) -> Tensor:
        """The logarithm of a surface's brightness: grain, blotches, cracks, print, tiles and posters, or nothing."""
        fractal, patches = self.fractal(), self.noise(self.scale(25, 150))
        uneven = (patches * self.uniform(0, 0.8)).exp()
        image = self.fractal() * self.scale(0.015, 0.4) * uneven * self.chance(0.92)
        image += (8 * (fractal - self.uniform(0, 1.8))).sigmoid() * self.normal(0.5) * self.chance(0.25)
        lines = self.noise(self.scale(8, 60)) + 0.15 * fractal
        image += (-((lines / self.scale(0.02, 0.1)) ** 2)).exp() * self.normal(0.5) * self.chance(0.15)
        letters = self.noise(self.scale(1.5, 8), self.scale(0.5, 3), "nearest") > 0.5
        image += letters * (patches > self.uniform(0, 1.5)) * self.normal(0.6) * self.chance(0.2)
        image += self._tiles() * self.normal(0.4) * self.chance(0.15)

        clutter, radius = self.uniform(-0.3, 1.3), self.scale(4, 40)
        wobble = self.noise(self.scale(6, 40)) * 0.3
        for _ in range(20):
            cover = (self.shape(radius * self.scale(0.4, 2), wobble * self.chance(0.2)) + 0.5).clamp(0, 1)
            poster = self.normal(0.6) + fractal * self.scale(0.05, 0.5) * self.chance(0.3)
            image = torch.lerp(image, poster, cover * (self.uniform(0, 1) < clutter))
        return image + self.noise(self.scale(60, 300)) * self.scale(0.02, 0.3)

    def _tiles(self) -> Tensor:
        """A motif that repeats, and so matches at wrong disparities too."""
        (x, y), period = self.axes(0.7), self.scale(5, 50)
        motif = torch.randn(self.n, 1, 6, 6, device=self.device)
        return sampled(motif, x / period % 1 * 5, y / (period * self.scale(0.5, 4)) % 1 * 5)[:, 0]
