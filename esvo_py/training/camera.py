"""Imperfect event cameras that watch a batch of scenes, and the filter that the first stage puts on their events."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from esvo_py.surface.kernels import TILE_PX
from esvo_py.training.painter import sampled
from esvo_py.training.scenes import Scenes

STEPS = 28  # rendered images in a unit of time
MOST_BURST = 3  # events of one pixel in one step


class Events(NamedTuple):
    """One camera's events in all scenes. Pixels are rectified, and times are those of `Scenes`."""

    scene: Tensor
    u: Tensor
    v: Tensor
    t: Tensor
    polarity: Tensor

    def where(self, chosen: Tensor) -> "Events":
        indices = chosen.nonzero()[:, 0]
        return Events(*(column[indices] for column in self))


class StereoCamera:
    """Each scene gets a rig of its own. Its two cameras are alike, and not the same."""

    def __init__(self, scenes: Scenes) -> None:
        self._scenes, draw = scenes, scenes.draw
        self._plain = draw.chance(0.35)  # no lens to undo, so events lie on whole pixels
        self._rounded = draw.chance(0.05 + 0.3 * scenes.still)  # rectified by the recorder, to whole pixels
        self._pitch = draw.scale(0.93, 1.45)  # of the sensor's pixels in the rectified image
        self._contrast, self._off_ratio = draw.scale(0.07, 0.33), draw.scale(0.7, 1.9)
        self._mismatch, self._blur = draw.uniform(0.03, 0.3), draw.uniform(-0.8, 1).relu()
        self._speed, self._dark_is_slow = draw.scale(0.6, 20), draw.chance(0.5)  # over the time of a step
        self._noise = draw.scale(1e-4, 2e-2)  # events a pixel a step
        self._jitter = draw.scale(0.03, 1) / STEPS
        self._memory, self._support = draw.uniform(0.3, 0.9), 2.5 * draw.chance(0.9)
        self._quota = draw.scale(0.03, 1)  # events a pixel a step that the busiest tiles keep
        self._kept = torch.where(draw.chance(0.75), 1.0, draw.scale(0.15, 1))
        self._frame_step = -(draw.uniform(0, 2.5) * scenes.still).floor()  # poses can only update what is at rest
        self._gain, self._gamma, self._grain = draw.scale(0.5, 1.3), draw.scale(0.5, 1.1), draw.scale(0.002, 0.025)

    def record(self, side: int, future_steps: int) -> tuple[Events, Tensor]:
        """The events from time -1 on, and a grey frame of about now."""
        scenes, draw = self._scenes, self._scenes.draw
        u, v = self._lattice()
        seen_v = v + side * draw.normal() * draw.scale(0.03, 0.5)  # the calibration is a little off
        on = self._contrast * draw.normal(0.1).exp() * (self._mismatch * draw.white()).exp()
        off = on * self._off_ratio * (draw.normal(0.1) + self._mismatch * draw.white()).exp()
        blur, speed = self._blur * draw.uniform(0.6, 1), self._speed * draw.normal(0.15).exp()

        brightness, layers = scenes.render(u, seen_v, -1.0, side, None)
        level = brightness.log()
        reference = level + on * (torch.rand_like(level) - 0.5)
        recent, found, grey = torch.zeros_like(level), [], brightness
        for step in range(1 - STEPS, future_steps + 1):
            brightness, layers = scenes.render(u, seen_v, step / STEPS, side, layers)
            brightness = torch.lerp(brightness, _sum_of_nine(brightness) / 9, blur)
            grey = torch.where(self._frame_step == step, brightness, grey)
            follow = 1 - (-speed * torch.where(self._dark_is_slow, 2.5 * brightness, 1.0)).exp()
            before, level = level, torch.lerp(level, brightness.log(), follow)
            threshold = torch.where(level > reference, on, -off)
            crossed = ((level - reference) / threshold).floor()
            first = (reference + threshold - before) / (level - before)  # the share of the step until it fires
            reference = reference + crossed * threshold

            chance = torch.rand_like(level)
            noise = (chance < self._noise) & (crossed == 0)
            polarity = torch.where(noise, torch.where(chance < 0.6 * self._noise, 1.0, -1.0), threshold.sign())
            count = crossed.clamp(max=MOST_BURST) + noise
            recent = torch.where(count > 0, polarity, recent * self._memory)
            pixels = self._filtered(count, polarity, recent).flatten().long()
            at = torch.repeat_interleave(pixels)
            start = first.flatten()[at].nan_to_num().clamp(0, 1)
            later = torch.rand_like(start) * (count.flatten()[at] > 1)
            found.append((at, (step - 1 + start + later * (1 - start)) / STEPS, polarity.flatten()[at]))

        at, t, polarity = (torch.cat(column) for column in zip(*found))
        scene = at // u[0].numel()
        t = t + self._jitter.flatten()[scene] * torch.rand_like(t) + side * draw.normal(0.1 / STEPS).flatten()[scene]
        places = (torch.where(self._rounded, axis.round(), axis).flatten()[at] for axis in (u, v))
        return Events(scene, next(places), next(places), t, polarity), self._frame(grey, u, v)

    def _lattice(self) -> tuple[Tensor, Tensor]:
        """Where the sensor's pixels lie in the rectified image."""
        draw = self._scenes.draw
        x, y, turn = draw.u - draw.size[0] / 2, draw.v - draw.size[1] / 2, draw.normal(0.01)
        u, v = draw.u + (self._pitch - 1) * x + turn * y, draw.v + (self._pitch - 1) * y - turn * x
        u, v = u + draw.normal(3), v + draw.normal(3)
        return torch.where(self._plain, draw.u, u), torch.where(self._plain, draw.v, v)

    def _filtered(self, count: Tensor, polarity: Tensor, recent: Tensor) -> Tensor:
        """As a Slice: without events that lack two recent neighbours of their polarity, and thinned where busy."""
        on, off = (_sum_of_nine((sign * recent > 0.3).float()) for sign in (1, -1))
        count = count * (torch.where(polarity > 0, on, off) > self._support)
        busy = F.interpolate(F.avg_pool2d(count[:, None], TILE_PX), size=count.shape[1:])[:, 0]
        share = (self._quota / (busy + 1e-6)).clamp(max=1) * self._kept
        return (count * share + torch.rand_like(count)).floor()

    def _frame(self, brightness: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Rectified, with the camera's own exposure, gloss and noise."""
        draw = self._scenes.draw
        gloss = (
            draw.noise(draw.scale(40, 200)) * draw.scale(0.003, 0.06) + draw.normal() * draw.scale(0.01, 0.2)
        ).exp()
        grey = ((brightness * self._gain * gloss) ** self._gamma + self._grain * draw.white()).clamp(0.004, 1)
        x, y = draw.u - u[:, :1, :1], draw.v - v[:, :1, :1]  # the lattice is a similarity, so this inverts it
        a, b = ((image[:, :1, -1:] - image[:, :1, :1]) / (draw.size[0] - 1) for image in (u, v))
        return sampled(grey[:, None], (a * x + b * y) / (a * a + b * b), (a * y - b * x) / (a * a + b * b))


def _sum_of_nine(images: Tensor) -> Tensor:
    return 9 * F.avg_pool2d(images[:, None], 3, 1, 1, count_include_pad=False)[:, 0]
