"""One camera's time surface."""

import cv2
import numpy as np

from esvo_py.data import EVENT, Array
from esvo_py.rig import Rig
from esvo_py.surface import kernels
from esvo_py.surface.kernels import FLAG_BITS, FLICKER, HOT

cv2.setNumThreads(1)  # its idle threads spin, and the other core has the other stages to run

FRESH_SHARE = 0.07  # the decay is the time that this share of the pixels took to fire
LONG_AGO_US = 60_000_000  # stamps have 28 bits, so the origin moves on this often
HOT_HZ, HOT_CHECK_US = 60, 250_000
PROBES = 4000
SIFTED_PER_KEPT = 3


class CameraSurface:
    """Keeps each pixel's latest event, and the events that have not been used yet."""

    def __init__(self, rig: Rig, side: int) -> None:
        camera, rectified = rig.cameras[side], rig.rectified
        width, height = camera.size
        self._to_rectified = camera.to_rectified(rectified.R_rect[side], rectified.K)
        self._from_rectified = cv2.convertMaps(
            *camera.from_rectified(rectified.R_rect[side], rectified.K, rectified.size), cv2.CV_16SC2
        )
        self._state = np.zeros((height, width, 2), np.int32)
        self._image = np.full((height, width), 128, np.uint8)
        self._probes = 2 * np.sort(np.random.default_rng(0).integers(width * height, size=PROBES))
        self._origin_us = self._hot_check_us = -(2**62)
        self.waiting: list[Array] = []
        self.hot_pixels = 0

    def take(self, t_us: int) -> Array:
        """Removes the waiting events before `t_us` and returns them."""
        pieces = []
        while self.waiting and self.waiting[0]["t"][-1] < t_us:
            pieces.append(self.waiting.pop(0))
        if self.waiting and (cut := kernels.count_before(self.waiting[0], t_us)):
            pieces.append(self.waiting[0][:cut])
            self.waiting[0] = self.waiting[0][cut:]
        if len(pieces) == 1:
            return pieces[0]
        # NumPy copies plain words many times faster than records.
        return np.concatenate([np.empty(0, np.int64), *(piece.view(np.int64) for piece in pieces)]).view(EVENT)

    def absorb(self, events: Array, t_us: int) -> int:
        """Brings the surface up to `t_us`; returns how many events lay outside the sensor."""
        if (shift := t_us - self._origin_us) > LONG_AGO_US:
            stamps = self._state[..., 0]
            stamps -= min(shift, 3 * LONG_AGO_US) << FLAG_BITS
            np.maximum(stamps, -LONG_AGO_US << FLAG_BITS, out=stamps)
            self._origin_us = t_us
        outside = kernels.absorb(events, self._origin_us, self._state)
        if t_us - self._hot_check_us >= HOT_CHECK_US:
            self.hot_pixels = kernels.mark_hot(self._state, HOT_HZ * HOT_CHECK_US // 10**6)
            self._hot_check_us = t_us
        return outside

    def fresh_age_us(self, t_us: int) -> int:
        """How long the newest FRESH_SHARE of the pixels took to fire."""
        latest = self._state.take(self._probes)
        latest[latest & (FLICKER | HOT) != 0] = -LONG_AGO_US << FLAG_BITS
        rank = round(PROBES * (1 - FRESH_SHARE))
        return t_us - self._origin_us - (int(np.partition(latest, rank)[rank]) >> FLAG_BITS)

    def sample(self, events: Array, t_us: int, window_us: int, most: int) -> tuple[Array, Array]:
        """Up to `most` filtered events as a Slice holds them, and estimated counts of good, lone and flicker events."""
        stride = len(events) // (SIFTED_PER_KEPT * most) + 1
        kept, lone, flicker = kernels.sift(events, stride, self._origin_us, self._state, window_us)
        rows = kernels.spread(events, kept, most, t_us, self._to_rectified)
        return rows, stride * np.array([len(kept), lone, flicker])

    def render(self, t_us: int, decay_us: float) -> Array:
        """The rectified surface as a Frame holds it."""
        kernels.render(self._state, t_us - self._origin_us, decay_us, self._image)
        rectified = cv2.remap(self._image, *self._from_rectified, cv2.INTER_LINEAR, borderValue=(128,))
        return np.bitwise_xor(rectified, 128, out=rectified).view(np.int8)
