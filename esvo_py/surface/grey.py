"""Grey frames, as a DAVIS gives them beside its events: paired and rectified for the depth methods."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from esvo_py.data import Array, Finding, Grey
from esvo_py.rig import Rig

OLDEST_US = 150_000  # a frame at 10 Hz and its read-out; by then things that move are elsewhere
PAIR_US = 10_000  # the most between a left and a right frame, for the same reason
KEPT = 16  # of each camera, to bridge their different delays
PATIENCE = 40  # frames that may come without one pair being usable


class GreyFrames:
    """Frames that cannot be used leave the events to do the work alone."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._queues: tuple[deque[Grey], ...] = deque(maxlen=KEPT), deque(maxlen=KEPT)
        self._unused = 0

    def add(self, frames: Iterable[Grey]) -> None:
        """Takes frames as the sensors gave them."""
        for frame in frames:
            self._unused += 1
            if frame.image.shape[::-1] == self._rig.cameras[frame.side].size:
                self._queues[frame.side].append(frame)

    def pair(self, t_us: int) -> tuple[Grey, ...]:
        """The latest left and right frame up to a time, rectified; or nothing."""
        lefts, rights = ([frame for frame in queue if 0 <= t_us - frame.t_us <= OLDEST_US] for queue in self._queues)
        pairs = [(left, right) for left in lefts for right in rights if abs(left.t_us - right.t_us) <= PAIR_US]
        if not pairs:
            return ()
        self._unused = 0
        return tuple(map(self._rectified, pairs[-1]))

    @property
    def findings(self) -> list[Finding]:
        """Says so if frames come and are of no use."""
        needs = f"both cameras' frames at the sensor's size, within {PAIR_US // 1000} ms, on the events' clock"
        message = f"the grey frames are not used, as that takes {needs}; correct that, or give --no-frames"
        return [Finding("frames_unused", message)] if self._unused > PATIENCE else []

    @cached_property
    def _maps(self) -> list[tuple[Array, Array]]:
        rectified = self._rig.rectified
        return [c.from_rectified(R, rectified.K, rectified.size) for c, R in zip(self._rig.cameras, rectified.R_rect)]

    def _rectified(self, frame: Grey) -> Grey:
        """Only pixels beyond the sensor are 0."""
        x, y = self._maps[frame.side]
        image = cv2.remap(np.maximum(frame.image, 1), x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return replace(frame, image=image * cv2.remap(np.ones_like(frame.image), x, y, cv2.INTER_NEAREST))
