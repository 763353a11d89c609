"""Imperfect event pixels: images in, events out."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from esvo_py.data import EVENT, Array
from esvo_py.numerics.jit import kernel

LEVEL, REFERENCE, LAST_S, ON_STEP, OFF_STEP = range(5)  # a pixel's state
MAX_EVENTS_PER_PIXEL = 8  # on average, between two images


@dataclass(frozen=True)
class Pixels:
    """How good a sensor is."""

    contrast: float = 0.22  # the step in log brightness for an ON event
    off_ratio: float = 1.25  # the OFF step over the ON step
    mismatch: float = 0.12  # the steps' relative spread between pixels
    bandwidth_hz: float = 250.0
    refractory_s: float = 3e-4
    jitter_s: float = 2e-4
    noise_hz: float = 0.4  # background events a pixel
    hot_pixels: int = 12
    flicker: float = 0.0  # the log amplitude of 100 Hz lighting on every fourth rectangle
    blur_px: float = 0.0  # the standard deviation of the lens's blur
    slow_below: float = 0.0  # under this grey value, the bandwidth falls in proportion to the light
    stamp_us: int = 1  # time stamps are rounded down to multiples of this


class Sensor:
    """One camera's pixels, settled on a first log image at time zero."""

    def __init__(self, pixels: Pixels, first: Array, rng: Generator) -> None:
        self._pixels, self._rng, self._now_s = pixels, rng, 0.0
        steps = pixels.contrast * rng.uniform(0.9, 1.1) * np.exp(rng.normal(0, pixels.mismatch, (*first.shape, 2)))
        self._hot = rng.integers(first.size, size=pixels.hot_pixels)
        self._hot_hz = rng.uniform(100, 900, pixels.hot_pixels)
        reference = first + rng.uniform(-0.5, 0.5, first.shape) * steps[..., 0]
        self._state = np.dstack([first, reference, np.full(first.shape, -1.0), steps * (1, pixels.off_ratio)])
        self._buffer, self._late = np.empty(MAX_EVENTS_PER_PIXEL * first.size, EVENT), np.empty(0, EVENT)

    def record(self, times: Array, images: Iterable[Array], blind: Array) -> Array:
        """The events since the last call and before times[-1], in order. A `blind` image gives noise alone."""
        pixels, parts = self._pixels, [self._noise(self._now_s, times[-1])]
        for t, image, unseen in zip(times, images, blind):
            speed = np.minimum(np.exp(image) / pixels.slow_below, 1) if pixels.slow_below else 1
            follow = np.full(image.shape, 1 - np.exp(-2 * np.pi * pixels.bandwidth_hz * speed * (t - self._now_s)))
            count = _fire(image, self._state, self._now_s, t - self._now_s, follow, pixels.refractory_s, self._buffer)
            parts.append(self._buffer[: 0 if unseen else count].copy())
            self._now_s = t
        events = np.concatenate(parts, dtype=EVENT)
        events["t"] += self._rng.exponential(pixels.jitter_s * 1e6, len(events)).astype(np.int64)
        events = np.concatenate([self._late, events], dtype=EVENT)
        events = events[np.argsort(events["t"], kind="stable")]
        events, self._late = np.split(events, [np.searchsorted(events["t"], round(times[-1] * 1e6))])
        events["t"] -= events["t"] % pixels.stamp_us
        return events

    def _noise(self, start_s: float, end_s: float) -> Array:
        rng, span, (height, width) = self._rng, end_s - start_s, self._state.shape[:2]
        background = rng.integers(height * width, size=rng.poisson(self._pixels.noise_hz * (height * width) * span))
        where = np.concatenate([background, np.repeat(self._hot, rng.poisson(self._hot_hz * span))])
        events = np.empty(len(where), EVENT)
        events["y"], events["x"] = np.divmod(where, width)
        events["t"], events["p"] = rng.uniform(start_s, end_s, len(where)) * 1e6, rng.random(len(where)) < 0.7
        return events


@kernel
def _fire(image: Array, state: Array, t0: float, dt: float, follow: Array, refractory: float, out: Array) -> int:
    """Moves each pixel's level by its share `follow` towards the log image, firing at each step that it crosses."""
    count = 0
    for y in range(image.shape[0]):
        for x in range(image.shape[1]):
            s = state[y, x]
            before = s[LEVEL]
            s[LEVEL] = level = before + follow[y, x] * (image[y, x] - before)
            while (level - s[REFERENCE] >= s[ON_STEP] or s[REFERENCE] - level >= s[OFF_STEP]) and count < len(out):
                on = level > s[REFERENCE]
                s[REFERENCE] += s[ON_STEP] if on else -s[OFF_STEP]
                t = t0 + dt * min(max((s[REFERENCE] - before) / (level - before + 1e-12), 0.0), 1.0)
                if t - s[LAST_S] >= refractory:
                    s[LAST_S], event = t, out[count]
                    event["t"], event["x"], event["y"], event["p"] = int(t * 1e6), x, y, on
                    count += 1
    return count
