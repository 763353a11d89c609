"""Corrects the filter's pose and velocity together by aligning a slice's events with the map's edges."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from esvo_py.data import SLICE_US, Array, EdgeMap, Slice
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import inverse
from esvo_py.numerics.jit import kernel
from esvo_py.tracking import filter as f
from esvo_py.tracking import kalman
from esvo_py.tracking.filter import MotionFilter

MOST_EDGES, DECOYS = 700, 200
NARROWEST_GATE_PX, WIDEST_GATE_PX = 1.5, 5.0
STEP_DOUBT_PX, MOST_STEPS = 0.5, 10
EDGE_VARIANCE = 0.15**2  # what no number of events averages away, in pixels squared
PULL = 0.7  # pairing inside a gate shows only this share of a pose error
INFLATION = 3.0  # an edge's own error repeats from slice to slice, so its events say less than they seem to
DEGREES_OF_FREEDOM, ITERATIONS = 4.0, 3

# Rows of a table of measurements, after the 12 derivatives by pose and twist.
DISTANCE, VARIANCE, SAY = 12, 13, 14


class Evidence(NamedTuple):
    """How many events found an edge, and how many would have in a wrong map. Each counts by the say of its edge."""

    paired: float
    by_chance: float


class Vision:
    """The surest edges of one map, ready to be aligned with slices."""

    def __init__(self, edge_map: EdgeMap, pinhole: Array) -> None:
        edges = edge_map.edges
        if len(edges) > MOST_EDGES:
            # The newest edges are all that covers a part of the scene just come into view, so luck has a part too.
            luck = np.arange(1, len(edges) + 1) * 0.618034 % 1
            edges = edges.take(np.sort(np.argpartition(luck * (edges["variance"] + 0.1), MOST_EDGES)[:MOST_EDGES]))
        self._edges, self._map, self._pinhole = edges, edge_map, pinhole
        self.typical_rho = float(np.mean(edges["rho"]))

    @cached_property
    def pixels(self) -> Array:
        """Where the left camera saw the edges when the map was made."""
        return e.rays(self._edges) * self._pinhole[0] + self._pinhole[1:3]

    def flow(self, motion: MotionFilter) -> float:
        """How fast a typical edge moves, in focal lengths a second."""
        twist = motion.x[f.TWIST].tolist()
        return math.hypot(self.typical_rho * math.hypot(*twist[:3]), *twist[3:])

    def follow(self, motion: MotionFilter, piece: Slice) -> Evidence:
        """Brings the filter to the slice in one step, or in several short ones while the velocity is unsure."""
        steps = min(int(self._doubt_px(motion)[1] * SLICE_US * 1e-6 / STEP_DOUBT_PX) + 1, MOST_STEPS)
        step_s, paired, by_chance = SLICE_US * 1e-6 / steps, 0.0, 0.0
        for k in range(-steps, 0):
            motion.predict(piece.t_us + round((k + 0.5) * step_s * 1e6))
            table, evidence = self._pair(motion, piece, (k + 0.5) * step_s, step_s)
            step, P, motion.surprise = align(table, motion.P)
            motion.correct(step, P)
            paired, by_chance = paired + evidence.paired, by_chance + evidence.by_chance
        return Evidence(paired, by_chance)

    def watch(self, motion: MotionFilter, piece: Slice) -> Evidence:
        """Pairs the slice's events without moving the filter."""
        return self._pair(motion, piece, -SLICE_US * 0.5e-6, SLICE_US * 1e-6)[1]

    def _doubt_px(self, motion: MotionFilter) -> tuple[float, float]:
        """How unsure the filter is of a typical edge's position, in pixels, and of its flow, in pixels a second."""
        variances, focal = motion.P.diagonal()[:12].tolist(), self._pinhole[0]
        position, angle, velocity, rate = (sum(variances[k : k + 3]) / 3 for k in (0, 3, 6, 9))
        rho_squared = self.typical_rho**2
        return focal * math.sqrt(position * rho_squared + angle), focal * math.sqrt(velocity * rho_squared + rate)

    def _pair(self, motion: MotionFilter, piece: Slice, at_s: float, span_s: float) -> tuple[Array, Evidence]:
        T_rect_map, twist = inverse(motion.T_odom_rect) @ self._map.T_odom_rect, motion.twist
        position_px, flow_doubt = self._doubt_px(motion)
        gate_px = min(max(2.5 * position_px, NARROWEST_GATE_PX), WIDEST_GATE_PX)
        seen, sums = [], np.zeros((2, len(self._edges)), e.EVENT_SUMS)
        for side, events in enumerate((piece.left, piece.right)):
            seen.append(e.project(self._edges, T_rect_map, twist, side, self._pinhole, self._map.misalignment))
            e.observe(seen[side], events, (at_s, span_s), (gate_px, 2 * flow_doubt), DECOYS, self._pinhole, sums[side])
        table, paired, by_chance = tabulate(self._edges, (seen[0], seen[1]), sums, motion.R, self._pinhole)
        return table, Evidence(paired, by_chance)


@kernel
def tabulate(
    edges: Array, seen: tuple[Array, Array], sums: Array, R: Array, pinhole: Array
) -> tuple[Array, float, float]:
    """A table with one column for each edge and camera that had events, and the two figures of an Evidence."""
    focal, n, paired, by_chance = pinhole[0], 0, 0.0, 0.0
    for side in range(2):
        for i in range(len(edges)):
            n += sums[side, i].count > 0
            paired += edges[i].weight * sums[side, i].count
            by_chance += edges[i].weight * sums[side, i].by_chance
    table, n = np.empty((SAY + 1, n)), 0
    for side in range(2):
        view, offset = seen[side], side * pinhole[3]
        for i in range(len(edges)):
            count = sums[side, i].count
            if count > 0:
                x, y = (view[i].u - pinhole[1]) / focal, (view[i].v - pinhole[2]) / focal
                by = e.pose_jacobian(x, y, np.float64(view[i].rho), view[i].nx, view[i].ny, offset)
                by_pose = e.rotate(R, by[0], by[1], by[2]) + by[3:]  # the filter's translation is in odom
                for k in range(6):
                    table[k, n] = PULL * focal * by_pose[k]
                    table[6 + k, n] = table[k, n] * sums[side, i].t / count
                unsure = edges[i].variance + (focal * offset * view[i].nx) ** 2 * edges[i].rho_variance
                table[DISTANCE, n], table[SAY, n] = sums[side, i].r / count, edges[i].weight
                table[VARIANCE, n] = e.EVENT_VARIANCE / count + EDGE_VARIANCE + unsure
                n += 1
    return table, paired, by_chance


@kernel
def align(table: Array, prior: Array) -> tuple[Array, Array, float]:
    """An iterated Kalman update with Student-t weights. Returns the step, the covariance and the surprise."""
    step, weights = np.zeros(kalman.SIZE), np.empty(table.shape[1])
    for _ in range(ITERATIONS):
        errors = table[DISTANCE].copy()
        for k in range(12):
            for n in range(len(errors)):
                errors[n] -= table[k, n] * step[k]
        for n in range(len(errors)):
            scale = DEGREES_OF_FREEDOM * table[VARIANCE, n] + errors[n] * errors[n]
            weights[n] = table[SAY, n] * (DEGREES_OF_FREEDOM + 1) / INFLATION / scale
        P = prior.copy()
        step, surprise = kalman.condition(P, kalman.compress(table[: DISTANCE + 1], weights))
    return step, P, surprise
