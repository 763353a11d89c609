"""Tries a provisional map, made from one stereo pair, on the slices since it was made."""

import math
from collections import deque
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from esvo_py.data import SLICE_US, Array, EdgeMap, Slice
from esvo_py.numerics.edges import tiles_of
from esvo_py.numerics.geometry import transform
from esvo_py.numerics.imu import DISTANT_GYRO_BIAS_SIGMA
from esvo_py.rig import Rectified
from esvo_py.tracking import filter as f
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.inertial import Inertial, Reading
from esvo_py.tracking.quality import QualityMonitor
from esvo_py.tracking.vision import Vision

FEWEST_EDGES = 30  # five for each degree of freedom
TRIAL_SLICES = 3  # at least: enough to find the velocity and then to check it
LONGEST_TRIAL_US = 300_000  # of slices after the map; a later mapper's map is tried on no more
START_PX = 0.1  # the standard deviation of the position: the map was made from there
# The standard deviations of the way that the image moves in one decay. A wide search finds fast motion, but in a dense
# texture it can settle on a false one. So a narrow one is made too, and the wide one must explain clearly more events.
START_TRAILS_PX, WIDE_LEAD = (3.0, 16.0), 1.15
STRIPS = 12  # upright, of the image. People and vehicles fill some, and leave others silent if the rig is at rest
GRID = 5, 8  # rows and columns, for the cover of the whole image
FORWARDS = 3.0  # times the speed sideways, in a corridor
CORRIDOR_DEPTHS = 2.5  # at least, from its near edges to its far ones
LEAST_WIDTH, LEAST_AREA = 0.8, 0.82  # shares of the strips and of the grid; five people close by reach only the first

History = deque[tuple[Slice, Reading | None]]


class Cover(IntEnum):
    """How much of the view a provisional map fills. The more, the less likely that it lies on things that move."""

    PART = 0
    WIDTH = 1
    WHOLE = 2


class Trial(NamedTuple):
    """A filter that tracks well on a provisional map."""

    motion: MotionFilter
    vision: Vision
    monitor: QualityMonitor

    def anchored_at(self, T_odom_rect: Array, t_us: int) -> "Trial":
        """Moves the trial so that it is at this position at `t_us`, or the way moved in it would be a jump in odom."""
        self.motion.predict(t_us)
        back = T_odom_rect[:3, 3] - self.motion.x[f.POSITION]
        self.motion.x[f.POSITION] += back
        return self._replace(vision=self.vision.moved(transform(np.eye(3), back)))


class Starter:
    """Tries the latest provisional map on the tracker's `history` of slices."""

    def __init__(self, rectified: Rectified, inertial: Inertial, history: History) -> None:
        self._rectified, self._inertial, self._history = rectified, inertial, history
        self.offer: EdgeMap | None = None

    def due(self, t_us: int) -> EdgeMap | None:
        """Hands out the offer once there are enough slices to try it on."""
        offer = self.offer
        if offer is None or t_us < offer.t_us + TRIAL_SLICES * SLICE_US:
            return None
        self.offer = None
        return offer

    def try_map(self, offer: EdgeMap, guide: MotionFilter | None, needed: Cover) -> Trial | None:
        """The trial, if it tracks well. A `guide` is a filter that has followed the IMU, and knows the velocity.

        A moving thing would fit as well as the world does, so the map must also have the `needed` cover.
        """
        if cover(offer, self._rectified, forwards=True) < needed:
            return None
        vision, trials = Vision(offer, self._rectified.pinhole), []
        slices = [(piece, read) for piece, read in self._history if 0 < piece.t_us - offer.t_us < LONGEST_TRIAL_US]
        for trail_px in START_TRAILS_PX[:1] if guide else START_TRAILS_PX:
            sigma = np.array([START_PX, trail_px / offer.decay_s]) / self._rectified.K[0, 0]
            motion = MotionFilter(offer.T_odom_rect, offer.t_us, np.outer(sigma, (0.5 / vision.typical_rho, 1)).ravel())
            if vision.distant:
                motion.gyro_bias_sigma = DISTANT_GYRO_BIAS_SIGMA
            if guide:
                motion.continue_from(guide)
                vision.defer_to_imu(settled=False)
            trials.append(_follow(Trial(motion, vision, QualityMonitor()), slices, self._inertial))
        best = trials[-1][1] if trials[-1][0] > WIDE_LEAD * trials[0][0] else trials[0][1]
        x, y, z = best.motion.twist[:3]
        covered = cover(offer, self._rectified, forwards=z > FORWARDS * math.hypot(x, y)) >= needed
        return best if best.monitor.good and covered else None


def _follow(trial: Trial, slices: list[tuple[Slice, Reading | None]], inertial: Inertial) -> tuple[float, Trial]:
    """Tracks the slices. Also returns how many events beyond chance the last two of them paired."""
    explained = []
    for piece, reading in slices:
        evidence, _ = trial.vision.follow(trial.motion, piece)
        if not piece.is_empty:
            trial.monitor.add(evidence, piece.structure)
            explained.append(evidence.paired - evidence.by_chance)
        inertial.update(trial.motion, reading)
    return sum(explained[-2:]), trial


def spans_the_width(offer: EdgeMap, rectified: Rectified) -> bool:
    """Whether edges move all across the part of the image that both cameras see."""
    return bool(_active_strips(offer, rectified)[1:].mean() > LEAST_WIDTH)


def cover(offer: EdgeMap, rectified: Rectified, forwards: bool) -> Cover:
    """Edges that stream outwards on both sides, as in a corridor, count as the whole view.

    Two people who walk apart do that too, but they are about equally far away.
    """
    strips, (far, near) = _active_strips(offer, rectified), np.percentile(offer.edges["rho"], (5, 95))
    if forwards and strips[: STRIPS // 4].any() and strips[-STRIPS // 4 :].any() and near > CORRIDOR_DEPTHS * far:
        return Cover.WHOLE
    if not spans_the_width(offer, rectified):
        return Cover.PART
    return Cover.WHOLE if (_counts(offer, GRID, rectified)[:, 1:] > 0).mean() > LEAST_AREA else Cover.WIDTH


def _active_strips(offer: EdgeMap, rectified: Rectified) -> Array:
    counts = _counts(offer, (1, STRIPS), rectified)[0]
    return counts > max(0.15 * counts.mean(), 2)  # noise alone gives a stray match or two


def _counts(offer: EdgeMap, shape: tuple[int, int], rectified: Rectified) -> Array:
    return np.bincount(tiles_of(offer.edges, shape, rectified.pinhole), minlength=math.prod(shape)).reshape(shape)
