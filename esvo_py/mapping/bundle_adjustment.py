"""Kernels of the joint refinement of keyframe poses, points and the right camera's misalignment.

A sighting says where one camera saw one edge at one keyframe, along the edge's normal. Sightings are weighted as if
their errors followed Student's t, so that a wrong one loses its say instead of dragging the depth with it.
"""

import math
from typing import Any

import numpy as np

from esvo_py.data import Array
from esvo_py.mapping.landmarks import USUAL_LAG_PX, to_camera
from esvo_py.numerics import edges as e
from esvo_py.numerics.jit import inline, kernel

# Columns of a sighting. POSITION is along the normal, in pixels from the principal point. An empty one has no WEIGHT.
NX, NY, POSITION, WEIGHT, POLARITY, FLOW = range(6)
SIGHTING_COLUMNS = 6

DEGREES_OF_FREEDOM = 3.0
LAG_WEIGHT = 1 / 0.2**2
SHIFT_WEIGHT = 1.0  # per pixel squared; it only damps the step
LEAST_DISPARITY_PX = 0.02

# Columns of a linearised sighting.
ERROR, ROBUST_WEIGHT, BY_POINT, BY_POSE, BY_MISALIGNMENT, KEYFRAME, SIDE = 0, 1, 2, 5, 11, 19, 20


@kernel
def linearise(
    point: Any, sightings: Array, T_rect_world: Array, misalignment: Array, pinhole: Array, rows: Array, system: Array
) -> int:
    """Fills `rows` with one point's sightings and returns their number.

    `system` (3, 4) receives the Cholesky factor L of the normal equations of shift, rho and lag, and L⁻¹ times their
    right side.
    """
    focal, n = pinhole[0], 0
    miss = (point.matched_rho - point.rho) * (point.confirmed < 3)  # later the first match only damps the step
    prior = point.matched_weight / (1 + point.matched_weight * miss * miss / DEGREES_OF_FREEDOM)
    h00, h10, h11, h20, h21, h22 = SHIFT_WEIGHT * focal * focal, 0.0, prior, 0.0, 0.0, LAG_WEIGHT
    b0, b1, b2 = 0.0, prior * miss, LAG_WEIGHT * (USUAL_LAG_PX - point.lag)
    for k in range(len(sightings)):
        if sightings[k, 0, WEIGHT] == 0 and sightings[k, 1, WEIGHT] == 0:
            continue
        X, Y, Z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world[k], point, 0.0)
        scale = 1 / max(Z, 0.05)
        for side in range(2):
            weight = sightings[k, side, WEIGHT]
            if weight == 0:
                continue
            nx, ny, polarity = sightings[k, side, NX], sightings[k, side, NY], sightings[k, side, POLARITY]
            offset, rho = side * pinhole[3], point.rho * scale
            x, y = X * scale - offset * rho, Y * scale
            error = sightings[k, side, POSITION] - focal * (nx * x + ny * y) - polarity * point.lag
            if side:
                basis = e.misalignment_basis(x, y, nx, ny, sightings[k, side, FLOW])
                for j in range(e.MISALIGNMENT_TERMS):
                    rows[n, BY_MISALIGNMENT + j] = basis[j]
                    error -= basis[j] * misalignment[j]
            by_pose = e.pose_jacobian(x, y, rho, nx, ny, offset)
            for j in range(6):
                rows[n, BY_POSE + j] = focal * by_pose[j]
            by_shift = focal * scale * (nx * (ax - x * az) + ny * (ay - y * az))
            by_rho = focal * scale * (nx * (ox - offset - x * oz) + ny * (oy - y * oz))
            weight *= (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + weight * error * error)
            rows[n, ERROR], rows[n, ROBUST_WEIGHT], rows[n, KEYFRAME], rows[n, SIDE] = error, weight, k, side
            rows[n, BY_POINT], rows[n, BY_POINT + 1], rows[n, BY_POINT + 2] = by_shift, by_rho, polarity
            n += 1
            w0, w1, w2 = weight * by_shift, weight * by_rho, weight * polarity
            h00, h10, h11 = h00 + w0 * by_shift, h10 + w1 * by_shift, h11 + w1 * by_rho
            h20, h21, h22 = h20 + w2 * by_shift, h21 + w2 * by_rho, h22 + w2 * polarity
            b0, b1, b2 = b0 + w0 * error, b1 + w1 * error, b2 + w2 * error
    system[0, 0] = math.sqrt(h00)
    system[1, 0], system[2, 0] = h10 / system[0, 0], h20 / system[0, 0]
    system[1, 1] = math.sqrt(max(h11 - system[1, 0] ** 2, 1e-12))
    system[2, 1] = (h21 - system[2, 0] * system[1, 0]) / system[1, 1]
    system[2, 2] = math.sqrt(max(h22 - system[2, 0] ** 2 - system[2, 1] ** 2, 1e-12))
    system[0, 3], system[1, 3], system[2, 3] = forward(system, b0, b1, b2)
    return n


@inline
def forward(L: Array, a: float, b: float, c: float) -> tuple[float, float, float]:
    """L⁻¹ (a, b, c)."""
    a /= L[0, 0]
    b = (b - L[1, 0] * a) / L[1, 1]
    return a, b, (c - L[2, 0] * a - L[2, 1] * b) / L[2, 2]


@kernel
def refine_points(
    points: Array, slots: Array, sightings: Array, T_rect_world: Array, misalignment: Array, pinhole: Array, newest: int
) -> Array:
    """Moves each point to fit its sightings, given the poses. Returns its errors (n, 2) at keyframe `newest`."""
    rows, L = np.empty((2 * sightings.shape[1], SIDE + 1)), np.empty((3, 4))
    errors = np.full((len(slots), 2), np.inf)
    for i, slot in enumerate(slots):
        point = points[slot]
        for _ in range(4):
            n = linearise(point, sightings[slot], T_rect_world, misalignment, pinhole, rows, L)
            lag = L[2, 3] / L[2, 2]
            rho = (L[1, 3] - L[2, 1] * lag) / L[1, 1]
            shift = (L[0, 3] - L[1, 0] * rho - L[2, 0] * lag) / L[0, 0]
            point.shift, point.lag = point.shift + shift, point.lag + lag
            point.rho = max(point.rho + rho, LEAST_DISPARITY_PX / (pinhole[0] * pinhole[3]))
            if L[0, 3] ** 2 + L[1, 3] ** 2 + L[2, 3] ** 2 < 4:
                break
        for row in range(n):
            if rows[row, KEYFRAME] == newest:
                change = rows[row, BY_POINT] * shift + rows[row, BY_POINT + 1] * rho + rows[row, BY_POINT + 2] * lag
                errors[i, int(rows[row, SIDE])] = abs(rows[row, ERROR] - change)
        if n:
            # With the lag held: the tracker only asks where events will fall while the motion goes on as it is.
            a, b = 1 / L[0, 0], 1 / L[1, 1]
            c = -L[1, 0] * a * b
            point.covariance[0], point.covariance[1], point.covariance[2] = a * a + c * c, b * c, b * b
    return errors


@kernel
def reduce_to_poses(
    points: Array, slots: Array, sightings: Array, T_rect_world: Array, misalignment: Array, pinhole: Array
) -> tuple[Array, Array]:
    """The normal equations of the poses and the misalignment once the points are eliminated are A - BᵀB.

    Returns A's upper triangle and B. The unknowns are six a keyframe, then the misalignment; the last column is the
    right side.
    """
    keyframes = sightings.shape[1]
    terms, size = 6 * keyframes, 6 * keyframes + e.MISALIGNMENT_TERMS + 1
    A, B = np.zeros((size, size)), np.zeros((3 * len(slots), size))
    rows, L = np.empty((2 * keyframes, SIDE + 1)), np.empty((3, 4))
    for i, slot in enumerate(slots):
        n = linearise(points[slot], sightings[slot], T_rect_world, misalignment, pinhole, rows, L)
        say = points[slot].say
        for axis in range(3):
            B[3 * i + axis, size - 1] = L[axis, 3] * math.sqrt(say)
        for row in range(n):
            weight, pose = say * rows[row, ROBUST_WEIGHT], np.uint64(6 * rows[row, KEYFRAME])
            a, b, c = forward(L, rows[row, BY_POINT], rows[row, BY_POINT + 1], rows[row, BY_POINT + 2])
            a, b, c = a / math.sqrt(say), b / math.sqrt(say), c / math.sqrt(say)
            for j in range(6 + e.MISALIGNMENT_TERMS if rows[row, SIDE] else 6):
                at = pose + np.uint64(j) if j < 6 else np.uint64(terms + j - 6)
                w = weight * rows[row, BY_POSE + j]
                B[3 * i, at] += w * a
                B[3 * i + 1, at] += w * b
                B[3 * i + 2, at] += w * c
                A[at, size - 1] += w * rows[row, ERROR]
                if j < 6:
                    for m in range(6):
                        A[at, pose + np.uint64(m)] += w * rows[row, BY_POSE + m]
                if rows[row, SIDE]:
                    for m in range(e.MISALIGNMENT_TERMS):
                        A[at, np.uint64(terms + m)] += w * rows[row, BY_MISALIGNMENT + m]
    return A, B
