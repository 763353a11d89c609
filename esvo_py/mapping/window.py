"""A window of keyframes, refined together with the points that they saw."""

import numpy as np

from esvo_py.data import Array
from esvo_py.mapping import bundle_adjustment as a
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import inverse, moved
from esvo_py.rig import Rectified

KEYFRAMES = 16
KEPT_RECENT = 3
POINTS_IN_POSE_STEP = 800
FEWEST_SIGHTINGS = 30  # of a keyframe that is worth keeping
SIGHTING_VARIANCE = 0.1**2  # what no number of events averages away, in pixels squared
WIDEST_SCATTER_PX = 0.75  # events that scatter more than this come from more than one edge
GAUGE_WEIGHT = 3.0  # per pixel squared
# Priors in the order of `edges.misalignment_basis`. A shift of cx alone looks too much like scale to be left free.
MISALIGNMENT_SIGMA = np.array([0.01, 0.3, 1.0, 3.0, 1.0, 1.0, 0.3, 1.0])
MISALIGNMENT_STEP = 0.02  # damps each step, so that earlier windows keep a say


class Window:
    """Recent keyframes are close together and old ones far apart, so that the window spans a long baseline."""

    def __init__(self, capacity: int, rectified: Rectified) -> None:
        self._pinhole = rectified.pinhole
        self._T_rect_world = np.tile(np.eye(4), (KEYFRAMES, 1, 1))
        self._order: list[int] = []  # the keyframes in use, oldest first
        self._sightings = np.zeros((capacity, KEYFRAMES, 2, a.SIGHTING_COLUMNS), np.float32)
        self._saw = np.zeros((KEYFRAMES, capacity), bool)
        self.misalignment = np.zeros(e.MISALIGNMENT_TERMS)

    def __len__(self) -> int:
        return len(self._order)

    @property
    def sighting_counts(self) -> Array:
        """For each slot, the number of keyframes that saw it."""
        return self._saw.sum(0, dtype=np.uint8)

    def add(self, T_world_rect: Array, slots: Array, seen: list[Array], sums: Array, typical_rho: float) -> None:
        """Makes a keyframe from each camera's projection of the points in `slots`, and the sums of their events."""
        if len(self) == KEYFRAMES:
            self._drop(self._least_useful(typical_rho))
        keyframe = min(set(range(KEYFRAMES)) - set(self._order))
        self._order.append(keyframe)
        self._T_rect_world[keyframe] = inverse(T_world_rect)
        for side in (0, 1):
            count = np.maximum(sums[side]["count"], 1)
            distance, polarity = sums[side]["r"] / count, sums[side]["polarity"] / count
            scatter = sums[side]["rr"] / count - distance**2
            good = (count > 1) & (scatter < WIDEST_SCATTER_PX**2) & (seen[side]["rho"] >= 0)
            u, v, _, nx, ny, lag, flow_u, flow_v = (seen[side][name] for name in e.PROJECTION.names or ())
            position = nx * (u - self._pinhole[1]) + ny * (v - self._pinhole[2]) + polarity * lag + distance
            weight = 1 / (e.EVENT_VARIANCE / count + SIGHTING_VARIANCE)
            rows = np.column_stack([nx, ny, position, weight, polarity, nx * flow_u + ny * flow_v])
            self._sightings[slots[good], keyframe, side] = rows[good]
            self._saw[keyframe, slots[good]] = True

    def forget(self, slots: Array) -> None:
        """Erases the sightings of points that are gone."""
        self._sightings[slots] = 0
        self._saw[:, slots] = False

    def clear(self) -> None:
        """Drops every keyframe. The misalignment belongs to the rig, so it stays."""
        while self._order:
            self._drop(self._order[0])

    def refine_points(self, points: Array, slots: Array) -> Array:
        """Fits the points to their sightings; returns their errors in pixels at the newest keyframe, (n, 2)."""
        known = self._sightings, self._T_rect_world, self.misalignment, self._pinhole
        return a.refine_points(points, slots, *known, self._order[-1])

    def refine_poses(self, points: Array, typical_rho: float, poses_fixed: bool) -> Array:
        """One Gauss-Newton step on the poses and the misalignment. Returns the newest keyframe's T_world_rect."""
        slots = np.flatnonzero(self.sighting_counts > min(len(self) // 4, 1))
        slots = slots[np.argsort(-points["confirmed"][slots].clip(max=3), kind="stable")][:POINTS_IN_POSE_STEP]
        A, B = a.reduce_to_poses(points, slots, self._sightings, self._T_rect_world, self.misalignment, self._pinhole)
        reduced = np.triu(A) + np.triu(A, 1).T - B.T @ B
        H, b = reduced[:-1, :-1], reduced[:-1, -1]

        # Nothing observes where the whole window stands, so the older keyframes are asked to stay put on average.
        stay = np.full((KEYFRAMES, 6), GAUGE_WEIGHT * self._pinhole[0] ** 2) * np.repeat([typical_rho**2, 1], 3)
        stay[self._order[-1]] *= 0.1
        prior = MISALIGNMENT_SIGMA**-2
        H[np.diag_indices_from(H)] += np.r_[stay.ravel(), prior + MISALIGNMENT_STEP**-2]
        b[-e.MISALIGNMENT_TERMS :] -= prior * self.misalignment
        free = slice(-e.MISALIGNMENT_TERMS if poses_fixed else 0, None)
        step = np.zeros(len(b))
        step[free] = np.linalg.solve(H[free, free], b[free])

        self.misalignment = self.misalignment + step[-e.MISALIGNMENT_TERMS :]
        for k in self._order:
            self._T_rect_world[k] = inverse(moved(inverse(self._T_rect_world[k]), step[6 * k : 6 * k + 6]))
        return inverse(self._T_rect_world[self._order[-1]])

    def _least_useful(self, typical_rho: float) -> int:
        """One that sees almost nothing any more, or else one that is close to others and far from the present."""
        older = self._order[:-KEPT_RECENT]
        counts = np.count_nonzero(self._saw[older], axis=1)
        if counts.min() < FEWEST_SIGHTINGS:
            return older[counts.argmin()]
        T = self._T_rect_world[self._order]
        centres = -np.einsum("kij,ki->kj", T[:, :3, :3], T[:, :3, 3])
        places = np.column_stack([centres * typical_rho, 0.3 * T[:, 2, :3]])
        apart = np.linalg.norm(places[: len(older), None] - places, axis=2) + 1e-4
        crowding = (1 / apart).sum(1) - 1e4  # without itself
        return older[np.argmax(crowding * np.sqrt(apart[:, -1]) / np.sqrt(counts))]

    def _drop(self, keyframe: int) -> None:
        self._order.remove(keyframe)
        self._sightings[self._saw[keyframe], keyframe] = 0
        self._saw[keyframe] = False
