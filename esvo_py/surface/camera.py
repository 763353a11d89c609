"""One camera's time surface."""

import numpy as np

from esvo_py.data import EVENT, Array
from esvo_py.rig import Rig
from esvo_py.surface import kernels
from esvo_py.surface.kernels import FLAG_BITS

FRESH_SHARE = 0.07  # the decay is the time that this share of the pixels took to fire
LONG_AGO_US = 60_000_000  # stamps have 28 bits, so the origin moves on this often
HOT_HZ, HOT_CHECK_US = 60, 250_000
PROBES = 2000
SIFTED_PER_KEPT = 1.4

# In a flood of events (a slice), flicker is only probed for now and then, until it turns out to be a good part of it.
FLOOD, FLOOD_FLICKER, PROBE_US, PROBE_EVERY_US = 15_000, 0.2, 30_000, 250_000


class CameraSurface:
    """Keeps each pixel's latest event, and the events that have not been used yet."""

    def __init__(self, rig: Rig, side: int) -> None:
        camera, rectified = rig.cameras[side], rig.rectified
        width, height = camera.size
        self._to_rectified = camera.to_rectified(rectified.R_rect[side], rectified.K)
        x, y = np.rint(32 * np.array(camera.from_rectified(rectified.R_rect[side], rectified.K, rectified.size)))
        inside = (x >= 0) & (x < 32 * (width - 1)) & (y >= 0) & (y < 32 * (height - 1))
        x, y = (np.where(inside, axis, 0).astype(np.uint32) for axis in (x, y))
        self._sources = (y // 32 * width + x // 32) << 10 | x % 32 << 5 | y % 32
        self._stamps, self._runs = np.zeros((2, height, width), np.int32)
        self._image = np.zeros((height, width), np.int8)
        self._probes = np.sort(np.random.default_rng(0).integers(width * height, size=PROBES))
        self._origin_us = self._hot_check_us = -(2**62)
        self.waiting: list[Array] = []
        self._picked, self._stride, self._flickers = np.empty(0, EVENT), 1, False
        self.hot_pixels = 0

    def absorb(self, t_us: int, most: int) -> int:
        """Brings the surface up to `t_us`, and sets aside enough events to `sample` the `most`.

        Returns how many events lay outside the sensor.
        """
        pieces = []
        while self.waiting and (cut := kernels.count_before(self.waiting[0], t_us)):
            events = self.waiting.pop(0)
            pieces.append(events[:cut])
            if cut < len(events):
                self.waiting.insert(0, events[cut:])
        count = sum(map(len, pieces))
        if (shift := t_us - self._origin_us) > LONG_AGO_US:
            self._stamps -= min(shift, 3 * LONG_AGO_US) << FLAG_BITS
            np.maximum(self._stamps, -LONG_AGO_US << FLAG_BITS, out=self._stamps)
            self._origin_us = t_us
        careful = count < FLOOD or self._flickers or t_us % PROBE_EVERY_US < PROBE_US
        self._stride = max(round(count / (SIFTED_PER_KEPT * most)), 1)
        self._picked, outside, done = np.empty(-(-count // self._stride), EVENT), 0, 0
        for events in pieces:
            outside += kernels.absorb(events, self._origin_us, self._stamps, self._runs, careful)
            kernels.pick(events, done, self._stride, self._picked)
            done += len(events)
        if t_us - self._hot_check_us >= HOT_CHECK_US:
            self.hot_pixels = kernels.mark_hot(self._stamps, self._runs, HOT_HZ * HOT_CHECK_US // 10**6)
            self._hot_check_us = t_us
        return outside

    def fresh_age_us(self, t_us: int) -> int:
        """How long the newest FRESH_SHARE of the pixels took to fire."""
        rank = round(PROBES * FRESH_SHARE)
        return t_us - self._origin_us - kernels.ranked_time(self._stamps, self._probes, rank, -LONG_AGO_US)

    def sample(self, t_us: int, window_us: int, most: int) -> tuple[Array, Array]:
        """Up to `most` filtered events as a Slice holds them, and estimated counts of good, lone and flicker events."""
        kept, lone, flicker = kernels.sift(self._picked, self._origin_us, self._stamps, window_us)
        self._flickers = flicker > FLOOD_FLICKER * (len(kept) + lone)
        rows = kernels.spread(self._picked, kept, most, t_us, self._to_rectified)
        return rows, self._stride * np.array([len(kept), lone, flicker])

    def render(self, t_us: int, decay_us: float) -> Array:
        """The rectified surface as a Frame holds it."""
        kernels.render(self._stamps, t_us - self._origin_us, decay_us, self._image)
        return kernels.rectify(self._image, self._sources)
