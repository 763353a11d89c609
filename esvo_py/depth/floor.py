"""Finds the floor: a nearly level plane below the camera, with surfaces on it and next to nothing beneath it.

A bare floor makes no events, but the feet of walls, doors and furniture lie on it, so it is found from those alone.
"""

from dataclasses import dataclass

import numpy as np

from esvo_py.data import Array

SAMPLES = 3000  # bounds the cost
BENEATH_COST = 4.0  # a point beneath the floor cancels this many on it, so a table top is no floor
FEWEST_POINTS = 8  # of net support; fewer may be false matches
TILT_STEPS_DEG = 8.0, 2.5, 0.8  # a search of 7 by 7 tilts at each step: up to 30 degrees, and to 6 cm at 4 m
# The feet of walls fit many tilts, so only open floor, with nothing above it, may tilt the plane.
TILT_GAIN, FEWEST_TO_TILT = 1.5, 50  # a new tilt needs this many times the old one's support, and this much at least
FEET_PERCENT = 15  # of the points on the plane lie below the floor's level: most are the lowest parts of upright things
LEVELS = 200  # voxels below the camera that are searched
CLEARANCE_VOXELS = 2.5  # what is lower than this cannot be told from the floor
OBSTACLE_HEIGHT_M = 1.8  # below any door's lintel
HEADROOM_M = 0.5  # above the camera, for a robot that is taller than that, or flies


@dataclass(frozen=True)
class Floor:
    """The plane on which `up @ point` equals `level`."""

    up: Array  # a unit vector
    level: float

    def heights(self, points: Array) -> Array:
        """Of points (n, 3), in metres."""
        return points @ self.up - self.level

    def beneath(self, points: Array) -> Array:
        """The points of the floor that lie straight below these."""
        return points - self.heights(points)[:, None] * self.up

    def obstacle_heights(self, camera: Array, voxel_m: float) -> tuple[float, float]:
        """Between these two heights, a surface is in a robot's way."""
        return CLEARANCE_VOXELS * voxel_m, max(OBSTACLE_HEIGHT_M, float(self.heights(camera)) + HEADROOM_M)


def find_floor(points: Array, camera: Array, up: Array, voxel_m: float) -> Floor | None:
    """From measured surface points (n, 3), and the last floor's normal `up`. None if too few points bear one out."""
    points = (points - camera) / voxel_m
    is_open = _open(points)
    points, is_open = (values[:: len(values) // SAMPLES + 1] for values in (points, is_open))
    known = best = _best_plane(points, is_open, up[None])
    tilts = np.mgrid[-3:4, -3:4].reshape(2, -1).T @ np.linalg.svd(up[None])[2][1:]
    for step in np.radians(TILT_STEPS_DEG):
        normals = best[1] + step * tilts
        best = _best_plane(points, is_open, normals / np.linalg.norm(normals, axis=1, keepdims=True))
    normals = np.array([best[1]] if best[0] > max(TILT_GAIN * known[0], FEWEST_TO_TILT) else [(0, 0, 1), up])
    support, up, depth = _best_plane(points, np.ones(len(points)), normals)
    return Floor(up, float(up @ camera - depth * voxel_m)) if support >= FEWEST_POINTS else None


def _open(points: Array) -> Array:
    """Which points, given in voxels, lie in a column of 2 by 2 voxels whose points are all within 3 of one height."""
    _, column = np.unique(np.floor(points[:, :2] / 2) @ (1, 2**20), return_inverse=True)
    lowest, highest = np.full(len(points), np.inf), np.full(len(points), -np.inf)
    np.minimum.at(lowest, column, points[:, 2])
    np.maximum.at(highest, column, points[:, 2])
    return highest[column] - lowest[column] < 3


def _best_plane(points: Array, supports: Array, normals: Array) -> tuple[float, Array, float]:
    """The support, normal and depth below the origin of the best plane with one of these normals. Units are voxels.

    Every point counts against a plane above it, but only those that `supports` marks count for one.
    """
    depths = -normals @ points.T
    levels = np.clip(np.floor(depths), 0, LEVELS - 1).astype(int) + LEVELS * np.arange(len(normals))[:, None]
    supporting, every = (  # the numbers at each level or below it
        np.bincount(levels.ravel(), weights, LEVELS * len(normals)).reshape(-1, LEVELS)[:, ::-1].cumsum(1)[:, ::-1]
        for weights in (np.tile(supports, len(normals)), None)
    )
    # A plane owns three levels. Level 0 also holds all that is above the camera, and is left out.
    support = supporting[:, 1:-3] - supporting[:, 4:] - BENEATH_COST * every[:, 4:]
    normal, level = np.unravel_index(support.argmax(), support.shape)
    owned = depths[normal][(depths[normal] >= level + 1) & (depths[normal] < level + 4)]
    depth = np.percentile(owned, 100 - FEET_PERCENT) if len(owned) else 0.0
    return float(support[normal, level]), normals[normal], float(depth)
