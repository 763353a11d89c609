"""Checks poses that come from outside against the events."""

import math

from esvo_py.data import FRAME_US, Array, Finding

SETTLING_US = JUDGED_US = 2_000_000  # of motion: a slow rig's first landmarks take this long to be confirmed
LEAST_FLOW = 0.02  # focal lengths a second; a slower rig confirms few landmarks, whatever its poses
LEAST_PROVEN = 0.25  # of the landmarks in view; the right poses give 0.35 to 0.7, and wrong ones under 0.2

MISFIT = Finding(
    "poses_misfit",
    "the events do not fit the given poses, so the map is nearly empty: they must be the left camera's optical frame "
    "(x right, y down, z forward) in the world, in metres, with the quaternion's scalar last, and on the cameras' "
    "clock to within some milliseconds; or else the calibration is wrong, or most of the scene moves",
)


class PoseCheck:
    """Under wrong poses, landmarks are made as usual but are not found again where they should be."""

    def __init__(self) -> None:
        self._moved_us, self._proven, self._frames = 0, 0.0, 0

    def add(self, twist: Array, rho: Array, proven: Array) -> None:
        """Takes a frame's twist and, for each landmark in view, its inverse depth and whether it is proven."""
        typical_rho = float(rho.mean()) if len(rho) else 0.0
        if math.hypot(*twist[:3] * typical_rho, *twist[3:]) > LEAST_FLOW:
            self._moved_us += FRAME_US
            if self._moved_us > SETTLING_US:
                self._proven, self._frames = self._proven + proven.sum() / max(len(proven), 1), self._frames + 1

    @property
    def findings(self) -> list[Finding]:
        """Judged over the whole run so far."""
        return [MISFIT] if self._frames * FRAME_US >= JUDGED_US and self._proven < LEAST_PROVEN * self._frames else []
