"""Corrects the filter's pose and velocity together by aligning a slice's events with the map's edges."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from esvo_py.data import SLICE_US, Array, EdgeMap, Quality, Slice
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import inverse
from esvo_py.numerics.jit import inline, kernel
from esvo_py.tracking import kalman
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.silence import silent_edges

NULL_PROBES = 200  # of a slice and camera; they give the events that pair by chance to about a tenth
NARROWEST_GATE_PX, WIDEST_GATE_PX = 1.5, 5.0  # about three of an event's standard deviations; half the edges' spacing
STEP_SIGMA_PX, MOST_STEPS = 0.5, 10  # a slice is split until a step's prediction is this good, into 1 ms at the least
EDGE_VARIANCE = 0.15**2  # what no number of events averages away, in pixels squared
PULL = 0.7  # pairing inside a gate shows only this share of a pose error
INFLATION = 3.0  # an edge's own error repeats from slice to slice, so its variance counts this many times
NEW_WEIGHT, ENOUGH_PROVEN = 0.1, 100  # a new edge may lie on something that moves; beside so many others it counts less
TYPICAL_RADIUS = 0.5  # from the image's centre to an edge, in focal lengths
INLIER_PX = 0.75  # half of the narrowest gate, so half of all chance pairings count as inliers
DEGREES_OF_FREEDOM, ITERATIONS = 4.0, 2  # of Student's t, and of reweighting, which has settled by then

# Rows of a table of measurements, after the 12 derivatives by pose and twist.
RESIDUAL, VARIANCE, WEIGHT = 12, 13, 14


class Evidence(NamedTuple):
    """How many events found an edge, and how many would have in a wrong map. Each counts by the weight of its edge."""

    paired: float
    by_chance: float

    @property
    def credibility(self) -> float:
        """Near 0 if chance explains the pairs, and 1 from twice as many on. A handful of events is believed."""
        return min(max((self.paired + 10) / (self.by_chance + 5) - 1, 0.1), 1) ** 2


class Vision:
    """The edges of one map, ready to be aligned with slices."""

    def __init__(self, edge_map: EdgeMap, pinhole: Array) -> None:
        edges = edge_map.edges
        proven = np.ones(len(edges), bool) if edge_map.proven is None else edge_map.proven
        self._proven, self.proven_count = proven, int(proven.sum())
        self.trust_in_new = NEW_WEIGHT if self.proven_count > ENOUGH_PROVEN else 1.0
        self.heeds_silence, self.checks_imu = True, bool(edge_map.imu and edge_map.imu.in_question)
        self._edges, self._map, self._pinhole = edges, edge_map, pinhole
        self.t_us = edge_map.t_us
        self.typical_rho = float(edges["rho"].sum()) / max(len(edges), 1)

    def defer_to_imu(self, settled: bool) -> None:
        """While the IMU's velocity is sound, edges that may lie on moving things have no say.

        Nor have silent ones, until the view has `settled` after a loss: pixels are slow to wake when the light returns.
        """
        self.trust_in_new, self.heeds_silence = 0, settled

    @cached_property
    def distant(self) -> bool:
        """Whether stereo gives so little depth that the scale is unsure."""
        return e.is_distant(float(np.median(self._edges["rho"])), self._pinhole)

    def __len__(self) -> int:
        return len(self._edges)

    def moved(self, T: Array) -> "Vision":
        """The same map, moved in odom."""
        return Vision(replace(self._map, T_odom_rect=T @ self._map.T_odom_rect), self._pinhole)

    @cached_property
    def pixels(self) -> Array:
        """Where the left camera saw the edges when the map was made."""
        return e.rays(self._edges) * self._pinhole[0] + self._pinhole[1:3]

    def flow(self, motion: MotionFilter) -> float:
        """How fast a typical edge moves, in focal lengths a second."""
        (vx, vy, vz, wx, wy, wz), rho = motion.twist.tolist(), self.typical_rho
        return math.hypot(rho * vx + wy, rho * vy - wx, TYPICAL_RADIUS * rho * vz, TYPICAL_RADIUS * wz)

    def follow(self, motion: MotionFilter, piece: Slice) -> tuple[Evidence, Quality]:
        """Brings the filter to the slice in one step, or in several short ones while the velocity is uncertain."""
        steps = min(int(self.sigma_px(motion)[1] * SLICE_US * 1e-6 / STEP_SIGMA_PX) + 1, MOST_STEPS)
        step_s, paired, by_chance = SLICE_US * 1e-6 / steps, 0.0, 0.0
        for k in range(-steps, 0):
            motion.predict(piece.t_us + round((k + 0.5) * step_s * 1e6))
            table, evidence, (seen, counts) = self._pair(motion, piece, (k + 0.5) * step_s, step_s)
            measured = table.shape[1]
            if self.heeds_silence:
                silent, residuals, sigma = silent_edges(seen, counts, step_s)
                if len(silent):
                    table = np.hstack([table, tabulate_flows(seen[silent], residuals, sigma, motion.R, self._pinhole)])
            if motion.knows_gravity:  # with an IMU to lean on, a flood of unrelated events need not be believed
                table[WEIGHT] *= evidence.credibility
            step, P, motion.nis, inliers, squares = align(table, measured, motion.P)
            motion.correct(step, P)
            paired, by_chance = paired + evidence.paired, by_chance + evidence.by_chance
        quality = Quality(inliers / max(measured, 1), math.sqrt(squares / max(inliers, 1)), min(measured, len(self)))
        return Evidence(paired, by_chance), quality

    def watch(self, motion: MotionFilter, piece: Slice) -> Evidence:
        """Pairs the slice's events without moving the filter."""
        return self._pair(motion, piece, -SLICE_US * 0.5e-6, SLICE_US * 1e-6)[1]

    def sigma_px(self, motion: MotionFilter) -> tuple[float, float]:
        """How uncertain the filter is of a typical edge's position, in pixels, and of its flow, in pixels a second."""
        variances, focal = motion.P.diagonal()[:12].tolist(), self._pinhole[0]
        position, angle, velocity, rate = [sum(variances[k : k + 3]) / 3 for k in (0, 3, 6, 9)]
        rho_squared = self.typical_rho**2
        return focal * math.sqrt(position * rho_squared + angle), focal * math.sqrt(velocity * rho_squared + rate)

    def _pair(
        self, motion: MotionFilter, piece: Slice, at_s: float, span_s: float
    ) -> tuple[Array, Evidence, tuple[Array, Array]]:
        """The table of measurements, the evidence, and the left camera's projections with their event counts."""
        T_rect_map, twist = inverse(motion.T_odom_rect) @ self._map.T_odom_rect, motion.twist
        position_px, flow_sigma = self.sigma_px(motion)
        gate_px = min(max(2.5 * position_px, NARROWEST_GATE_PX), WIDEST_GATE_PX)
        seen, sums = [], np.zeros((2, len(self._edges)), e.EVENT_SUMS)
        for side, events in enumerate((piece.left, piece.right)):
            seen.append(e.project(self._edges, T_rect_map, twist, side, self._pinhole, self._map.misalignment))
            e.observe(
                seen[side], events, (at_s, span_s), (gate_px, 2 * flow_sigma), NULL_PROBES, self._pinhole, sums[side]
            )
        trust = float(self.trust_in_new if self.proven_count > ENOUGH_PROVEN else 1), float(self.trust_in_new)
        table, paired, by_chance = tabulate(
            self._edges, self._proven, trust, (seen[0], seen[1]), sums, motion.R, self._pinhole
        )
        return table, Evidence(paired, by_chance), (seen[0], sums[0]["count"])


@kernel
def tabulate(
    edges: Array,
    proven: Array,
    trust: tuple[float, float],
    seen: tuple[Array, Array],
    sums: Array,
    R: Array,
    pinhole: Array,
) -> tuple[Array, float, float]:
    """A table with one column for each edge and camera that had events, and the two figures of an Evidence.

    `trust` is how much an edge that is not `proven` counts: as evidence, and as a measurement.
    """
    focal, n, paired, by_chance = pinhole[0], 0, 0.0, 0.0
    for side in range(2):
        for i in range(len(edges)):
            n += sums[side, i].count > 0
            weight = edges[i].weight * (1.0 if proven[i] else trust[0])
            paired, by_chance = paired + weight * sums[side, i].count, by_chance + weight * sums[side, i].by_chance
    table, n = np.empty((WEIGHT + 1, n)), 0
    for side in range(2):
        view, offset = seen[side], side * pinhole[3]
        for i in range(len(edges)):
            count = sums[side, i].count
            if count > 0:
                by_pose = _by_pose(view[i], offset, R, pinhole)
                for k in range(6):
                    table[k, n] = PULL * focal * by_pose[k]
                    table[6 + k, n] = table[k, n] * sums[side, i].t / count
                uncertain = edges[i].variance + (focal * offset * view[i].nx) ** 2 * edges[i].rho_variance
                table[RESIDUAL, n] = sums[side, i].r / count
                table[WEIGHT, n] = edges[i].weight * (1.0 if proven[i] else trust[1])
                table[VARIANCE, n] = e.EVENT_VARIANCE / count + EDGE_VARIANCE + uncertain
                n += 1
    return table, paired, by_chance


@kernel
def tabulate_flows(seen: Array, residuals: Array, sigma: float, R: Array, pinhole: Array) -> Array:
    """The same table for measurements of edges' flow along their normals, in the left camera."""
    table = np.zeros((WEIGHT + 1, len(seen)))
    for i in range(len(seen)):
        by_twist = _by_pose(seen[i], 0.0, R, pinhole)
        for k in range(6):
            table[6 + k, i] = pinhole[0] * by_twist[k]
        table[RESIDUAL, i], table[VARIANCE, i], table[WEIGHT, i] = residuals[i], sigma * sigma, 1
    return table


@inline
def _by_pose(view: Any, offset: float, R: Array, pinhole: Array) -> tuple[float, ...]:
    """`pose_jacobian` for the filter, whose translation is in odom."""
    x, y = (view.u - pinhole[1]) / pinhole[0], (view.v - pinhole[2]) / pinhole[0]
    by = e.pose_jacobian(x, y, np.float64(view.rho), view.nx, view.ny, offset)
    return e.rotate(R, by[0], by[1], by[2]) + by[3:]


@kernel
def align(table: Array, measured: int, prior: Array) -> tuple[Array, Array, float, int, float]:
    """An iterated Kalman update with Student-t weights.

    Returns the step, the covariance, the pose's normalised innovation squared, and the number and sum of squared
    residuals of the inliers among the first `measured` columns.
    """
    step, weights = np.zeros(kalman.SIZE), np.empty(table.shape[1])
    for _ in range(ITERATIONS):
        errors = table[RESIDUAL].copy()
        for k in range(12):
            for n in range(len(errors)):
                errors[n] -= table[k, n] * step[k]
        for n in range(len(errors)):
            scale = DEGREES_OF_FREEDOM * table[VARIANCE, n] + errors[n] * errors[n]
            weights[n] = table[WEIGHT, n] * (DEGREES_OF_FREEDOM + 1) / INFLATION / scale
        P = prior.copy()
        step, nis = kalman.condition(P, kalman.compress(table[: RESIDUAL + 1], weights))
    inliers, squares = 0, 0.0
    for error in errors[:measured]:
        inliers, squares = inliers + (abs(error) < INLIER_PX), squares + (abs(error) < INLIER_PX) * error * error
    return step, P, nis, inliers, squares
