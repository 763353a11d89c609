"""One camera's time surface."""

from collections.abc import Callable
from functools import cache, partial

import cv2
import numpy as np

from esvo_py.data import EVENT, FRAME_US, SLICE_US, Array
from esvo_py.rig import Rig
from esvo_py.surface import kernels
from esvo_py.surface.kernels import FLAG_BITS, TILE_PX
from esvo_py.surface.noise import LONGEST_WINDOW_US, BackgroundActivity, denoise

LONG_AGO_US = 60_000_000  # stamps have 28 bits, so the origin moves on this often
HOT_HZ, HOT_CHECK_US = 60, 250_000  # a pixel that fires this often, and more than its neighbours together, is hot

# A tile's decay is the time in which its edges make this many events a pixel: a trail of a few pixels at any speed.
TRAIL_EVENTS = 0.4
SHORTEST_DECAY_US = 3000
NOISE_IN_TRAIL = 0.4  # noise events a pixel; a longer decay would fill the surface with them
TILE_MEMORY = 2.0  # decays over which a tile's event rate is averaged, so that a trail fades before its decay grows

DENOISED_PER_KEPT = 1.4  # in a flood, only a sample of the events is denoised: this many for each that may be kept
BUSY_TILE = 4  # times the upper quartile; a tile's events beyond that do not count against the others' budget
LEAST_COUNTED_SHARE = 0.25  # which bounds the work that busy tiles cause

# In a flood of events (a slice), flicker is only probed for now and then, until it turns out to be a good part of it.
FLOOD, FLOOD_FLICKER, PROBE_US, PROBE_EVERY_US = 15_000, 0.2, 30_000, 250_000
LEAST_IN_STEP = 0.2  # a lamp turns its pixels on together, and off together; passing stripes do both at every moment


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
        self._tile_hz = np.zeros((height // TILE_PX + 1, width // TILE_PX + 1), np.float32)  # edges' events a pixel
        self._frame_counts, self._frame_slices, self._counted_share = np.zeros_like(self._tile_hz), 0, 1.0
        self._frame_noise, self._noise_hz = 0, 0.0
        self._decays_us = np.full_like(self._tile_hz, SLICE_US)
        self.background, self.decay_us = BackgroundActivity(width * height), float(LONGEST_WINDOW_US)
        self._origin_us = self._hot_check_us = -(2**62)
        self.waiting: list[Array] = []
        self._picked, self._stride, self._flickers = np.empty(0, EVENT), 1, False
        self._stripes = False  # whether what seems to flicker is a texture that passes at the mains' rate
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
        self._stride = max(round(self._counted_share * count / (DENOISED_PER_KEPT * most)), 1)
        whole = self._stride == len(pieces) == 1
        self._picked, outside, done = pieces[0] if whole else np.empty(-(-count // self._stride), EVENT), 0, 0
        for events in pieces:
            outside += kernels.absorb(events, self._origin_us, self._stamps, self._runs, careful)
            if not whole:
                kernels.pick(events, done, self._stride, self._picked)
            done += len(events)
        if t_us - self._hot_check_us >= HOT_CHECK_US:
            self.hot_pixels = kernels.mark_hot(self._stamps, self._runs, HOT_HZ * HOT_CHECK_US // 10**6)
            self._hot_check_us = t_us
        self.background.update(self._stamps, t_us - self._origin_us)
        return outside

    def sample(self, t_us: int, most: int) -> tuple[Array, list[int]]:
        """Up to `most` denoised events as a Slice holds them, and estimated counts of good, noise and flicker ones."""
        if t_us % FRAME_US == 0 and (self._flickers or self._stripes):
            self._stripes = self._in_step() < LEAST_IN_STEP
        if self._stripes:
            self._stamps &= ~kernels.FLICKER
        kept, noise, flicker = denoise(self._picked, self._origin_us, self._stamps, self.background.windows_us)
        self._flickers = flicker > FLOOD_FLICKER * (len(kept) + noise)
        rows = kernels.spread(self._picked, kept, most, t_us, self._to_rectified, self._frame_counts, self._stride)
        self._frame_slices, self._frame_noise = self._frame_slices + 1, self._frame_noise + self._stride * noise
        return rows, [self._stride * count for count in (len(kept), noise, flicker)]

    def hot_list(self) -> list[list[int]]:
        """The x and y of each pixel that is flagged as hot now."""
        return [[x, y] for y, x in np.argwhere(self._stamps & kernels.HOT).tolist()]

    def repeats(self, other: "CameraSurface") -> bool:
        """Whether both have just had the very same events, as when one topic is given for both cameras."""
        alike = len(self._picked) == len(other._picked) > 20 and self._picked[-1].item() == other._picked[-1].item()
        return alike and np.array_equal(self._picked, other._picked)

    def snapshot(self, t_us: int) -> Callable[[], Array]:
        """A function that gives the rectified surface of this moment, as a Frame holds it."""
        self._adapt()
        filled = min(self.background.elapsed_us / self.decay_us, 1)  # a young surface has not gathered all its noise
        rate_hz, on_share = filled * self._noise_hz, self.background.on_share
        noise_hz = rate_hz * (1 - on_share), rate_hz * on_share
        state = self._stamps.copy(), t_us - self._origin_us, self._decays_us, noise_hz
        return cache(partial(_draw, *state, self._sources))

    def _in_step(self) -> float:
        """How far one polarity outnumbers the other in each millisecond's flickering events, from 0 to 1."""
        pixels = self._picked["y"].astype(int) * self._stamps.shape[1] + self._picked["x"]
        events = self._picked.compress(self._stamps.take(pixels, mode="clip") & kernels.FLICKER)
        excess = np.bincount(events["t"] % SLICE_US // 1000, 2.0 * events["p"] - 1)
        return float((np.abs(excess).sum() + 1) / (len(events) + 1))

    def _adapt(self) -> None:
        """Sets the decays and the busy tiles' allowance from the events since the last frame."""
        counts, span_us = self._frame_counts, self._frame_slices * SLICE_US
        busy = BUSY_TILE * (np.partition(counts.ravel(), -counts.size // 4)[-counts.size // 4] + 1)
        self._counted_share = max(float(np.minimum(counts, busy).sum() / (counts.sum() + 1)), LEAST_COUNTED_SHARE)

        rates_hz = cv2.GaussianBlur(counts, (3, 3), 0) * np.float32(1e6 / span_us / TILE_PX**2)
        kept = np.exp(np.float32(-span_us / TILE_MEMORY) / self._decays_us)
        self._tile_hz = np.maximum(kept * self._tile_hz + (1 - kept) * rates_hz, rates_hz / 2)
        # The background's rate includes whatever texture has swept the image lately; the rejected events do not.
        rejected_hz = (self._frame_noise + 1) * 1e6 / span_us / self._stamps.size
        self._noise_hz = min(self.background.rate_hz, rejected_hz / (1 - self.background.passing_share))
        longest_us = min(NOISE_IN_TRAIL / self._noise_hz * 1e6, LONGEST_WINDOW_US)
        decays_us = np.float32(TRAIL_EVENTS * 1e6) / (self._tile_hz + np.float32(1e-6))
        self._decays_us = np.minimum(np.maximum(decays_us, np.float32(SHORTEST_DECAY_US)), np.float32(longest_us))
        weights = self._tile_hz.ravel() + 1e-6
        self.decay_us = float(self._decays_us.ravel() @ weights / weights.sum())
        counts[:] = self._frame_slices = self._frame_noise = 0


def _draw(stamps: Array, now_us: int, decays_us: Array, noise_hz: tuple[float, float], sources: Array) -> Array:
    image = np.zeros(stamps.shape, np.int8)
    decays_us = cv2.resize(decays_us, None, fx=TILE_PX, fy=TILE_PX / kernels.ROWS_PER_DECAY)
    kernels.render(stamps, now_us, decays_us, noise_hz, image)
    return kernels.rectify(image, sources)
