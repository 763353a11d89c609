"""Notices when the cameras alone cannot be believed, above all when they cannot tell the world from what moves.

A tracker that has been drawn onto passers-by still pairs many events, so its quality looks good. But then most of the
edges that stereo finds elsewhere fail to move with the pose, and the few that do leave the velocity loose.
"""

from esvo_py.data import Slice
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.vision import Vision

LEAST_PROVEN_SHARE = 0.45  # of the map's edges; in a static scene, about three quarters prove
LOOSE_SPEED_SIGMA = 0.09  # m/s; twice what a sparse but static scene gives
LEAST_STRUCTURE = 0.5  # in noisier events, edges fail to prove because they were noise
FASTEST_FLOW, OLDEST_MAP_US = 1.0, 150_000  # focal lengths a second; beyond either, edges leave before they prove
PATIENCE_SLICES = 50  # a new map takes half as long to prove


class Doubt:
    """`raised` after half a second more of bad signs than of good ones, and until the good ones have made up for it."""

    def __init__(self) -> None:
        self._balance, self.raised = 0, False

    def add(self, bad: bool) -> None:
        """Takes the sign of one tracked slice."""
        self._balance = min(max(self._balance + (1 if bad else -1), 0), PATIENCE_SLICES)
        self.raised = self._balance == PATIENCE_SLICES or (self.raised and self._balance > 0)


def looks_misled(vision: Vision, motion: MotionFilter, piece: Slice) -> bool:
    """Whether few edges have proven although they had the chance, and the velocity is loose."""
    unproven = vision.proven_count < LEAST_PROVEN_SHARE * len(vision) and motion.speed_sigma > LOOSE_SPEED_SIGMA
    had_time = vision.flow(motion) < FASTEST_FLOW and piece.t_us - vision.t_us < OLDEST_MAP_US
    return unproven and had_time and piece.structure > LEAST_STRUCTURE
