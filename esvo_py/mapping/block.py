"""The block mapper: points are born by block matching, and refined for as long as events confirm them."""

import numpy as np

from esvo_py import edges as e
from esvo_py.data import FRAME_US, SLICE_US, Array, Frame
from esvo_py.geometry import inverse, moved
from esvo_py.mapping import births, points
from esvo_py.mapping.cloud import Cloud
from esvo_py.mapping.methods import Poses
from esvo_py.mapping.neighbours import compare_neighbours
from esvo_py.mapping.recovery import relocate
from esvo_py.mapping.say import share_say
from esvo_py.mapping.window import Window
from esvo_py.rig import Rectified
from esvo_py.settings import Settings

GATE_PX = 1.5
FLOW_DOUBT = 0.1  # of the typical flow
KEYFRAME_TRAVEL_PX, KEYFRAME_US = 6.0, (100_000, 400_000)
LEAST_SPACING_PX = 3.0
BIRTHS_SHARE = 0.15
FITS_PX = 0.5
EXPECTED_EVENTS = 4  # a point that should have had this many and had no sighting is in doubt
BEST_HEALTH = 8
TRUSTED_SIGMA = 0.02  # of the depth


class BlockMapper:
    """Holds the points. Between keyframes it sums how each point's events miss it; a keyframe turns that to account."""

    def __init__(self, rectified: Rectified, settings: Settings, cloud: Cloud, poses_fixed: bool) -> None:
        self._rectified, self._budget, self._poses_fixed = rectified, settings.edge_points, poses_fixed
        capacity = 3 * settings.edge_points
        self._points = np.zeros(capacity, points.POINT)
        self._sums = np.zeros((2, capacity, e.SUM_COLUMNS), np.float32)
        self._since_keyframe: list[tuple[Array, Array]] = []
        self._travel_px, self._spacing_px = 0.0, LEAST_SPACING_PX
        self._cloud = cloud
        self.window = Window(capacity, rectified)
        self._look_from(np.eye(4))

    def step(self, frame: Frame, poses: Poses) -> Array:
        """Takes a frame and the poses of its slices. Returns the correction to apply, from the left, to all poses."""
        self._watch(frame, poses)
        correction = self._make_keyframe() if self._keyframe_is_due() else np.eye(4)
        T_world_rect, twist = poses[frame.t_us]
        self._add_points(frame, correction @ T_world_rect, twist, round(BIRTHS_SHARE * self._budget))
        return correction

    def provisional_edges(self, frame: Frame, twist: Array) -> Array:
        """Edges from this frame alone, for a tracker that has no map. The map is not changed."""
        found = births.fresh_edges(frame.left, LEAST_SPACING_PX, self._budget // 3)
        born = births.triangulate(frame, found, np.eye(4), twist, self.window.misalignment, self._rectified)
        edges = points.view(born, np.eye(4), self._rectified.pinhole)[1]
        edges[:, e.SAY] = share_say(edges, np.zeros(len(edges)), self._rectified)
        return edges

    def recover(self, frame: Frame, T_world_rect: Array, twist: Array) -> Array | None:
        """After a loss, the correction that puts a guessed pose back into the map, or None if nothing fits."""
        self._sums[:], self._since_keyframe, self._travel_px = 0, [], 0.0
        fresh = self.provisional_edges(frame, twist)
        for T_guess in (T_world_rect, self.T_world_rect):
            T_guess_rect = relocate(self.trusted_edges(T_guess), fresh, self._rectified.pinhole)
            if T_guess_rect is not None:
                return T_guess @ T_guess_rect @ inverse(T_world_rect)
        return None

    def start_afresh(self) -> None:
        """Moves every point to the global cloud, because new poses no longer line up with them."""
        self._remove(np.flatnonzero(self._points["health"] > 0))
        self.window.clear()
        self._since_keyframe, self._travel_px = [], 0.0
        self._look_from(self.T_world_rect)

    def trusted_edges(self, T_world_rect: Array) -> Array:
        """The edges whose depth is worth showing, as seen from a pose."""
        slots, edges = points.view(self._points, inverse(T_world_rect), self._rectified.pinhole)
        return edges[self._points["trusted"][slots] > 0]

    def local_points(self) -> Array:
        """The trusted points that are still being refined, in the world."""
        return points.positions(self._points[(self._points["health"] > 0) & (self._points["trusted"] > 0)])

    def _look_from(self, T_world_rect: Array) -> None:
        self.T_world_rect = T_world_rect
        self._slots, self.edges = points.view(self._points, inverse(T_world_rect), self._rectified.pinhole)

    def _project(self, T_world_rect: Array, twist: Array, side: int) -> Array:
        T_rect_map = inverse(T_world_rect) @ self.T_world_rect
        return e.project(self.edges, T_rect_map, twist, side, self._rectified.pinhole, self.window.misalignment)

    def _watch(self, frame: Frame, poses: Poses) -> None:
        """Pairs the frame's events with the points."""
        sums, half_s = np.zeros((2, len(self._slots), e.SUM_COLUMNS), np.float32), SLICE_US * 0.5e-6
        rho = float(np.median(self.edges[:, e.RHO])) if len(self.edges) else 0.0
        for piece in frame.slices:
            if piece.t_us in poses:
                T_world_rect, twist = poses[piece.t_us]
                T_middle = moved(T_world_rect, -half_s * twist)
                flow = self._rectified.K[0, 0] * np.linalg.norm(twist * (rho, rho, rho, 1, 1, 1))
                for side, events in enumerate((piece.left, piece.right)):
                    seen = self._project(T_middle, twist, side)
                    events = e.select(events, -half_s, 2 * half_s, len(events))
                    e.observe(seen, events, GATE_PX, FLOW_DOUBT * flow, 0, self._rectified.pinhole, sums[side])
                self._since_keyframe.append((T_middle, twist))
                self._travel_px += flow * 2 * half_s
        self._sums[:, self._slots] += sums

    def _keyframe_is_due(self) -> bool:
        waited_us = len(self._since_keyframe) * SLICE_US
        soonest_us = FRAME_US if len(self.window) < 6 or self._travel_px > 30 else KEYFRAME_US[0]
        return waited_us >= KEYFRAME_US[1] or (waited_us >= soonest_us and self._travel_px >= KEYFRAME_TRAVEL_PX)

    def _make_keyframe(self) -> Array:
        T_world_rect, twist = self._since_keyframe[len(self._since_keyframe) // 2]
        span_s = len(self._since_keyframe) * SLICE_US * 1e-6
        self._since_keyframe, self._travel_px = [], 0.0
        self._look_from(T_world_rect)
        slots, sums = self._slots, self._sums[:, self._slots]
        self._sums[:] = 0
        if not sums.any():
            return np.eye(4)

        seen = [self._project(T_world_rect, twist, side) for side in (0, 1)]
        typical_rho = float(np.median(self.edges[:, e.RHO]))
        self.window.add(T_world_rect, slots, seen, sums, typical_rho)
        for side in (0, 1):
            points.steer(
                self._points, slots, seen[side], sums[side], inverse(T_world_rect), side, self._rectified.pinhole
            )
        self.window.refine_points(self._points, slots[self._points["confirmed"][slots] < 3])
        T_refined = self.window.refine_poses(self._points, typical_rho, self._poses_fixed)
        alive = np.flatnonzero(self._points["health"] > 0)
        errors = self.window.refine_points(self._points, alive)[np.searchsorted(alive, slots)]
        self._judge(slots, np.array(seen), sums[..., e.COUNT], errors.T, span_s)
        self._trust(*points.view(self._points, inverse(T_refined), self._rectified.pinhole))
        return T_refined @ inverse(T_world_rect)

    def _judge(self, slots: Array, seen: Array, counts: Array, errors: Array, span_s: float) -> None:
        """Credits the points that both cameras confirm, and drops the wrong, the hidden and the forgotten."""
        visible = seen[..., e.RHO] >= 0
        travel_px = np.abs(seen[..., e.NX] * seen[..., e.FLOW_U] + seen[..., e.NY] * seen[..., e.FLOW_V]) * span_s
        rates = [np.median(n[n > 0] / (px[n > 0] + 0.1)) if n.any() else 0 for n, px in zip(counts, travel_px)]
        expected = travel_px * np.array(rates)[:, None]
        fits = errors < FITS_PX
        confirmed = fits[0] & (fits[1] | ~visible[1])
        doubted = (visible & ~fits & (expected > EXPECTED_EVENTS)).any(0)
        health, times = self._points["health"], self._points["confirmed"]
        times[slots] += confirmed
        untried = (times[slots] == 0) & ~doubted
        health[slots] = np.minimum(health[slots] + confirmed - 2 * doubted, BEST_HEALTH)

        gone = self.window.sighting_counts == 0
        gone &= health > 0
        gone[slots] = (health[slots] < 1) | (gone[slots] & untried)
        self._remove(np.flatnonzero(gone))

    def _add_points(self, frame: Frame, T_world_rect: Array, twist: Array, most: int) -> None:
        self._look_from(T_world_rect)
        seen = self._project(T_world_rect, twist, 0)
        in_view = np.count_nonzero(seen[:, e.RHO] >= 0)
        self._spacing_px = max(self._spacing_px * (1.05 if in_view > 0.9 * self._budget else 0.98), LEAST_SPACING_PX)
        fresh = births.RECENT if frame.slices[-1].structure > 0.6 else births.FRESH
        found = births.find_edges(frame.left, seen, self._spacing_px, max(min(most, self._budget - in_view), 0), fresh)
        born = births.triangulate(frame, found, T_world_rect, twist, self.window.misalignment, self._rectified)

        if (lacking := len(born) - np.count_nonzero(self._points["health"] < 1)) > 0:
            worth = np.where(self._points["health"] > 0, self.window.sighting_counts, 255)
            worth[self._slots[seen[:, e.RHO] >= 0]] = 255
            self._remove(np.argsort(worth, kind="stable")[:lacking])
        self._points[np.flatnonzero(self._points["health"] < 1)[: len(born)]] = born
        self._look_from(T_world_rect)
        say = share_say(self.edges, self._points["confirmed"][self._slots], self._rectified)
        self._points["say"][self._slots] = self.edges[:, e.SAY] = say

    def _trust(self, slots: Array, edges: Array) -> None:
        sure = edges[:, e.RHO_VARIANCE] < (TRUSTED_SIGMA * edges[:, e.RHO]) ** 2
        sure &= self._points["confirmed"][slots] > 0
        agreed, doubled = compare_neighbours(edges, sure, self._points["confirmed"][slots], self._rectified.pinhole)
        self._points["trusted"][slots] = agreed & ~doubled
        self._remove(slots[doubled])

    def _remove(self, slots: Array) -> None:
        kept = (self._points["trusted"][slots] > 0) & (
            (self._points["health"][slots] > 0) | (self._points["confirmed"][slots] > 5)
        )
        self._cloud.add(points.positions(self._points[slots[kept]]))
        self._points["health"][slots] = 0
        self._sums[:, slots] = 0
        self.window.forget(slots)
