"""Notices when the cameras alone cannot tell the world from what moves in it.

A tracker that has been drawn onto passers-by still pairs many events, so its quality looks good. But then most of the
edges that stereo finds elsewhere fail to move with the pose, and the few that do leave the velocity loose.
"""

LEAST_PROVEN_SHARE = 0.45  # of the map's edges; in a static scene, about three quarters prove
LOOSE_SPEED_SIGMA = 0.09  # m/s; twice what a sparse but static scene gives
LEAST_STRUCTURE = 0.5  # in noisier events, edges fail to prove because they were noise
PATIENCE_SLICES = 50  # a new map takes half as long to prove


class Doubt:
    """`raised` after half a second more of bad signs than of good ones, and until the good ones have made up for it."""

    def __init__(self) -> None:
        self._balance, self.raised = 0, False

    def add(self, proven_share: float, speed_sigma: float, structure: float, imu_confirms: bool) -> None:
        """Takes one tracked slice."""
        unproven = proven_share < LEAST_PROVEN_SHARE and structure > LEAST_STRUCTURE
        bad = unproven and speed_sigma > LOOSE_SPEED_SIGMA and not imu_confirms
        self._balance = min(max(self._balance + (1 if bad else -1), 0), PATIENCE_SLICES)
        self.raised = self._balance == PATIENCE_SLICES or (self.raised and self._balance > 0)
