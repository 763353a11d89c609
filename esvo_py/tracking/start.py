"""Tries a provisional map, made from one stereo pair, on the slices since it was made."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from esvo_py.data import SLICE_US, Array, EdgeMap, Slice
from esvo_py.numerics.edges import tiles_of
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Rectified
from esvo_py.tracking import filter as f
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.inertial import Inertial, Reading
from esvo_py.tracking.quality import QualityMonitor
from esvo_py.tracking.vision import Vision

FEWEST_EDGES = 30  # five for each degree of freedom
TRIAL_SLICES = 3  # at least: enough to find the velocity and then to check it
START_PX, START_TRAIL_PX = 0.1, 16.0  # standard deviations: of the position, and of the way moved in one decay
STRIPS = 12  # upright, of the image. People and vehicles fill some, and leave others silent if the rig is at rest
LEAST_COVER = 0.8  # of the strips that both cameras see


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


def try_map(
    offer: EdgeMap,
    history: Iterable[tuple[Slice, Reading | None]],
    inertial: Inertial,
    rectified: Rectified,
    guide: MotionFilter | None,
    imu_moves: bool,
) -> Trial | None:
    """The trial, if it tracks well. A `guide` is a filter that has followed the IMU, and knows the velocity.

    Without one, a single moving thing would fit as well as the world does. Then the fit must cover much of the view,
    unless the IMU confirms that the rig moves.
    """
    vision, monitor = Vision(offer, rectified.pinhole), QualityMonitor()
    if len(vision) < FEWEST_EDGES:
        return None
    sigma = np.array([START_PX, START_TRAIL_PX / offer.decay_s]) / rectified.K[0, 0]
    motion = MotionFilter(offer.T_odom_rect, offer.t_us, np.outer(sigma, (0.5 / vision.typical_rho, 1)).ravel())
    if guide:
        motion.continue_from(guide)
        vision.trust_in_new = 0
    for piece, reading in history:
        if offer.t_us < piece.t_us < offer.t_us + 30 * SLICE_US:
            evidence, _ = vision.follow(motion, piece)
            if not piece.is_empty:
                monitor.add(evidence, piece.structure)
            inertial.update(motion, reading)
    confirmed = guide is not None or imu_moves or _fills_the_view(offer, motion, rectified)
    return Trial(motion, vision, monitor) if monitor.good and confirmed else None


def _fills_the_view(offer: EdgeMap, motion: MotionFilter, rectified: Rectified) -> bool:
    """Whether edges move all across the image, or stream outwards on both sides as in a corridor."""
    active, (x, y, z) = _strips(offer, rectified), motion.twist[:3]
    both_sides = active[: STRIPS // 4].any() and active[-STRIPS // 4 :].any()
    return bool(active[1:].mean() > LEAST_COVER or (both_sides and z > 3 * np.hypot(x, y)))


def _strips(offer: EdgeMap, rectified: Rectified) -> Array:
    counts = np.bincount(tiles_of(offer.edges, (1, STRIPS), rectified.pinhole), minlength=STRIPS)
    return counts > max(0.15 * counts.mean(), 2)  # noise alone gives a stray match or two
