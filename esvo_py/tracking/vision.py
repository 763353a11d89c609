"""Corrects the filter's pose and velocity together by aligning a slice's events with the map's edges."""

import math
from dataclasses import dataclass

import numpy as np

from esvo_py import edges as e
from esvo_py.data import Array, EdgeMap
from esvo_py.geometry import inverse
from esvo_py.jit import kernel
from esvo_py.tracking.filter import POSITION, RATE, VELOCITY, MotionFilter

DEGREES_OF_FREEDOM = 4.0
EDGE_VARIANCE = 0.15**2  # what no number of events averages away, in pixels squared
NARROWEST_GATE_PX, WIDEST_GATE_PX = 1.5, 5.0
PULL = 0.7  # pairing with the nearest edge inside a gate shows only this share of a pose error
DECOYS = 400
ITERATIONS = 3
INFLATION = 3.0  # a point's own error repeats from slice to slice, so its events say less than they seem to


@dataclass(frozen=True)
class Pairing:
    """Events paired with edges: one row for each edge and camera that had any."""

    jacobians: Array  # (n, 12): pixels per step of the pose and of the twist, in the camera's frame
    distances: Array
    variances: Array
    say: Array
    events: int
    paired: float  # each event counts by the say of its edge
    by_chance: float  # how many events would have been paired with a wrong map


@kernel
def measurements(edges: Array, seen: Array, sums: Array, side: int, pinhole: Array) -> Array:
    """Rows of 12 derivatives, the mean distance of the edge's events, and its variance."""
    focal, offset = pinhole[0], side * pinhole[3]
    rows, n = np.empty((len(edges), 15)), 0
    for i in range(len(edges)):
        count = sums[i, e.COUNT]
        if count > 0:
            x, y = (seen[i, e.U] - pinhole[1]) / focal, (seen[i, e.V] - pinhole[2]) / focal
            by_pose = e.pose_jacobian(x, y, np.float64(seen[i, e.RHO]), seen[i, e.NX], seen[i, e.NY], offset)
            for k in range(6):
                rows[n, k], rows[n, 6 + k] = focal * by_pose[k], focal * by_pose[k] * sums[i, e.SUM_T] / count
            by_rho = focal * offset * seen[i, e.NX]
            unsure = edges[i, e.VARIANCE] + by_rho * by_rho * edges[i, e.RHO_VARIANCE]
            rows[n, 12], rows[n, 13] = sums[i, e.SUM_R] / count, e.EVENT_VARIANCE / count + EDGE_VARIANCE + unsure
            rows[n, 14] = edges[i, e.SAY]
            n += 1
    return rows[:n]


def flow(motion: MotionFilter, edge_map: EdgeMap) -> float:
    """How fast a typical edge moves, in focal lengths a second."""
    velocity, rate = motion.x[VELOCITY], motion.x[RATE]
    return math.hypot(*velocity * edge_map.edges[:, e.RHO].mean(), *rate)


def doubt_px(motion: MotionFilter, edge_map: EdgeMap, pinhole: Array) -> tuple[float, float]:
    """How unsure the filter is of a typical edge's position, in pixels, and of its flow, in pixels a second."""
    rho = edge_map.edges[:, e.RHO].mean()
    position, angle, velocity, rate = motion.P.diagonal()[:12].reshape(4, 3).mean(1)
    return pinhole[0] * np.sqrt(position * rho**2 + angle), pinhole[0] * np.sqrt(velocity * rho**2 + rate)


def pair(motion: MotionFilter, edge_map: EdgeMap, events: list[Array], at_s: float, pinhole: Array) -> Pairing:
    """Pairs both cameras' events with the map, given the filter's state at `at_s` on the events' scale of time."""
    T_rect_map, twist = inverse(motion.T_odom_rect) @ edge_map.T_odom_rect, motion.twist
    position_px, flow = doubt_px(motion, edge_map, pinhole)
    gate_px = min(max(2.5 * position_px, NARROWEST_GATE_PX), WIDEST_GATE_PX)
    rows, counts = [], []
    for side in (0, 1):
        seen = e.project(edge_map.edges, T_rect_map, twist, side, pinhole, edge_map.misalignment)
        sums = np.zeros((len(seen), e.SUM_COLUMNS), np.float32)
        e.observe(seen, events[side], at_s, gate_px, 2 * flow, pinhole, sums, DECOYS)
        counts.append(edge_map.edges[:, e.SAY] @ sums)
        rows.append(measurements(edge_map.edges, seen, sums, side, pinhole))
    table, (paired, by_chance) = np.concatenate(rows), (counts[0] + counts[1])[[e.COUNT, e.BY_CHANCE]].tolist()
    return Pairing(table[:, :12] * PULL, *table[:, 12:].T, len(events[0]) + len(events[1]), paired, by_chance)


def align(motion: MotionFilter, pairing: Pairing) -> None:
    """An iterated Kalman update in which each edge is weighted as if its error followed Student's t."""
    to_camera = np.eye(12)
    to_camera[POSITION, POSITION] = to_camera[VELOCITY, VELOCITY] = motion.R.T
    cross = motion.P[:, :12] @ to_camera.T
    prior, J = to_camera @ cross[:12], pairing.jacobians
    errors = pairing.distances
    for _ in range(ITERATIONS):
        weighted = J.T * (
            pairing.say * (DEGREES_OF_FREEDOM + 1) / INFLATION / (DEGREES_OF_FREEDOM * pairing.variances + errors**2)
        )
        information = weighted @ J
        mixing = np.linalg.inv(np.eye(12) + information @ prior)
        pull = mixing @ (weighted @ pairing.distances)
        errors = pairing.distances - J @ (prior @ pull)
    motion.correct(cross @ pull, motion.P - cross @ mixing @ information @ cross.T)
    motion.surprise = float(
        pull[:6] @ np.linalg.solve(information[:6, :6] + 1e-6 * np.eye(6), weighted[:6] @ pairing.distances)
    )
