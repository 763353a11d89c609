"""Saves the work of aligning a slice whose pose the filter already knows about as well as the events could say."""

import math

from esvo_py.data import SLICE_US, Quality, Slice
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.vision import Evidence, Vision

MOST_SKIPPED = 3  # slices in a row, with an IMU; without one, a single slice
SURE_PX = 0.25  # the most by which a skipped slice's edges may be uncertain: a sixth of the narrowest gate
PLENTY = 40  # events beyond chance on the map, in the last slice that was aligned
STEADY = 0.7  # a slice whose number of events has changed by more than this ratio may show a stop or a blackout
EXPECTED_NIS = 6.0  # of a pose's correction; a larger one says that the prediction is not to be trusted


class Thrift:
    """A slice that is skipped is only predicted, and takes the evidence and quality of the last one that was not."""

    def __init__(self) -> None:
        self._last = Evidence(0, 0), Quality()
        self._events = self._last_us = self._allowance = 0

    def follow(self, vision: Vision, motion: MotionFilter, piece: Slice) -> tuple[Evidence, Quality]:
        """As `Vision.follow`."""
        events, unbroken = len(piece.left) + len(piece.right), piece.t_us - self._last_us == SLICE_US
        self._last_us = piece.t_us
        if self._allowance and unbroken and STEADY * self._events < events < self._events / STEADY:
            position_px, flow_px = vision.sigma_px(motion)
            if math.hypot(position_px, flow_px * SLICE_US * 1e-6) < SURE_PX:
                self._allowance -= 1
                motion.predict(piece.t_us - SLICE_US // 2)
                return self._last
        evidence, _ = self._last = vision.follow(motion, piece)
        sound = evidence.paired - evidence.by_chance > PLENTY and motion.nis < EXPECTED_NIS and not vision.checks_imu
        self._events, self._allowance = events, sound * (MOST_SKIPPED if motion.knows_gravity else 1)
        return self._last
