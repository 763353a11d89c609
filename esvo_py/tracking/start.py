"""Tries a provisional map, made from one stereo pair, on the slices since it was made."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from esvo_py.data import Array, EdgeMap, Slice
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
LONGEST_TRIAL_US = 300_000  # of slices after the map; a later mapper's map is tried on no more
START_PX = 0.1  # the standard deviation of the position: the map was made from there
# The standard deviations of the way that the image moves in one decay. A wide search finds fast motion, but in a dense
# texture it can settle on a false one. So a narrow one is made too, and the wide one must explain clearly more events.
START_TRAILS_PX, WIDE_LEAD = (3.0, 16.0), 1.15
STRIPS = 12  # upright, of the image. People and vehicles fill some, and leave others silent if the rig is at rest
LEAST_COVER = 0.8  # of the strips that both cameras see; five people close by seldom fill more
GRID = 5, 8  # rows and columns, for the cover of the whole image
ROW_DEPTH = 0.5  # the far edges' inverse depth over the near ones'; a room gives less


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
    unless the IMU confirms that the rig moves. An IMU that feels no motion asks for more.
    """
    vision = Vision(offer, rectified.pinhole)
    if len(vision) < FEWEST_EDGES:
        return None
    slices = [(piece, reading) for piece, reading in history if 0 < piece.t_us - offer.t_us < LONGEST_TRIAL_US]
    trials = []
    for trail_px in START_TRAILS_PX[:1] if guide else START_TRAILS_PX:
        sigma = np.array([START_PX, trail_px / offer.decay_s]) / rectified.K[0, 0]
        motion = MotionFilter(offer.T_odom_rect, offer.t_us, np.outer(sigma, (0.5 / vision.typical_rho, 1)).ravel())
        if guide:
            motion.continue_from(guide)
            vision.trust_in_new = 0
        trials.append(_follow(Trial(motion, vision, QualityMonitor()), slices, inertial))
    best = trials[-1][1] if trials[-1][0] > WIDE_LEAD * trials[0][0] else trials[0][1]
    like_the_world = _fills_the_view(offer, best.motion, rectified) and not (
        inertial.in_use and _is_a_row(offer, rectified)
    )
    confirmed = guide is not None or imu_moves or like_the_world
    return best if best.monitor.good and confirmed else None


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


def _fills_the_view(offer: EdgeMap, motion: MotionFilter, rectified: Rectified) -> bool:
    """Whether edges move all across the image, or stream outwards on both sides as in a corridor."""
    active, (x, y, z) = _strips(offer, rectified), motion.twist[:3]
    both_sides = active[: STRIPS // 4].any() and active[-STRIPS // 4 :].any()
    return bool(active[1:].mean() > LEAST_COVER or (both_sides and z > 3 * np.hypot(x, y)))


def _is_a_row(offer: EdgeMap, rectified: Rectified) -> bool:
    """Whether the edges lie at about one distance and leave gaps, as those of people before a silent background do."""
    counts = np.bincount(tiles_of(offer.edges, GRID, rectified.pinhole), minlength=math.prod(GRID)).reshape(GRID)
    far, near = np.percentile(offer.edges["rho"], (15, 85))
    return bool(far > ROW_DEPTH * near and _active(counts[:, 1:]).mean() < LEAST_COVER)


def _active(counts: Array) -> Array:
    return counts > max(0.15 * counts.mean(), 1)  # noise alone gives a stray match


def _strips(offer: EdgeMap, rectified: Rectified) -> Array:
    counts = np.bincount(tiles_of(offer.edges, (1, STRIPS), rectified.pinhole), minlength=STRIPS)
    return _active(counts) & (counts > 2)
