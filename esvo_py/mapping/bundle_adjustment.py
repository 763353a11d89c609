"""Kernels of the bundle adjustment: the edge residuals of landmarks, and the Schur complement that eliminates them.

An observation is a point on the line where one camera saw one landmark at one keyframe. Its residual is its distance
from the landmark's projected line. Residuals get Student-t weights, so that an outlier cannot drag the solution.
docs/equations.md has the mathematics.
"""

import math
from typing import Any

import numpy as np

from esvo_py.data import Array
from esvo_py.mapping.landmarks import PROVEN, USUAL_LAG_PX, tangent_in, to_camera
from esvo_py.mapping.states import VISUAL
from esvo_py.numerics import edges as e
from esvo_py.numerics.jit import inline, kernel

OBSERVATION = np.dtype(
    [
        ("u", "<f4"),  # px from the principal point
        ("v", "<f4"),
        ("weight", "<f4"),  # 1/px²; 0 where there is no observation
        ("polarity", "<f4"),  # the mean of its events, -1 to 1
        ("flow", "<f4"),  # along the normal, px/s
    ]
)

DEGREES_OF_FREEDOM = 3.0  # of Student's t; tails this heavy suit events that were paired with the wrong edge
LAG_WEIGHT = 1 / 0.2**2  # 1/px²: how far a landmark's lag strays from the usual one
SHIFT_DAMPING = 1.0  # 1/px²: keeps a landmark with poor observations from leaping
POSE_DAMPING = 1e-3  # of a landmark's damping, when poses are solved for; more would tie the window to the world
LEAST_DISPARITY_PX = 0.02  # keeps a landmark in front of the camera
NO_KEYFRAME = -1

# Columns of a linearised observation. The derivatives are by shift, rho and lag; by the pose; by the misalignment.
RESIDUAL, WEIGHT, KEYFRAME, SIDE, BY_LANDMARK, BY_POSE, BY_MISALIGNMENT = 0, 1, 2, 3, 4, 7, 13
ROW_SIZE = BY_MISALIGNMENT + e.MISALIGNMENT_TERMS

Views = tuple[Array, Array, Array]  # each keyframe's T_rect_world, the misalignment, and the pinhole


@kernel
def linearise(landmark: Any, observations: Array, views: Views, rows: Array) -> int:
    """Fills `rows` with one landmark's observations, which are (keyframe, side), and returns their number."""
    T_rect_world, misalignment, pinhole = views
    focal, n = pinhole[0], 0
    for k in range(len(observations)):
        if observations[k, 0].weight == 0 and observations[k, 1].weight == 0:
            continue
        X, Y, Z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world[k], landmark, 0.0)
        dx, dy, dz = tangent_in(T_rect_world[k], landmark, (ax, ay, az), (ox, oy, oz))
        scale = 1 / max(Z, 0.05)
        for side in range(2):
            seen = observations[k, side]
            if seen.weight == 0:
                continue
            offset, rho = side * pinhole[3], landmark.rho * scale
            x, y = X * scale - offset * rho, Y * scale
            nx, ny = dy - y * dz, x * dz - dx + landmark.slope * offset
            length = 1 / math.sqrt(nx * nx + ny * ny + 1e-12)
            nx, ny = nx * length, ny * length
            residual = nx * (seen.u - focal * x) + ny * (seen.v - focal * y) - seen.polarity * landmark.lag
            if side:
                basis = e.misalignment_basis(x, y, nx, ny, seen.flow, seen.polarity)
                for j in range(e.MISALIGNMENT_TERMS):
                    rows[n, BY_MISALIGNMENT + j] = basis[j]
                    residual -= basis[j] * misalignment[j]
            by_pose = e.pose_jacobian(x, y, rho, nx, ny, offset)
            for j in range(6):
                rows[n, BY_POSE + j] = focal * by_pose[j]
            rows[n, BY_LANDMARK] = focal * scale * (nx * (ax - x * az) + ny * (ay - y * az))
            rows[n, BY_LANDMARK + 1] = focal * scale * (nx * (ox - offset - x * oz) + ny * (oy - y * oz))
            rows[n, BY_LANDMARK + 2] = seen.polarity
            rows[n, WEIGHT] = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM / seen.weight + residual * residual)
            rows[n, RESIDUAL], rows[n, KEYFRAME], rows[n, SIDE] = residual, k, side
            n += 1
    return n


@kernel
def factorise(landmark: Any, rows: Array, focal: float, damping: float, without: int, L: Array) -> None:
    """Solves half way for the landmark's shift, rho and lag, from all rows but those of the keyframe `without`.

    `L` (3, 4) receives the Cholesky factor of the normal equations, and L⁻¹ times their right side.
    """
    # The first stereo match is a prior on rho while the landmark is young; later it only damps the step.
    residual = (landmark.matched_rho - landmark.rho) * (landmark.confirmed < PROVEN)
    prior = damping / (1 / landmark.matched_weight + residual * residual / DEGREES_OF_FREEDOM)
    h00, h10, h11, h20, h21, h22 = damping * SHIFT_DAMPING * focal * focal, 0.0, prior, 0.0, 0.0, LAG_WEIGHT
    b0, b1, b2 = 0.0, prior * residual, LAG_WEIGHT * (USUAL_LAG_PX - landmark.lag)
    for n in range(len(rows)):
        weight, residual = rows[n, WEIGHT] * (rows[n, KEYFRAME] != without), rows[n, RESIDUAL]
        j0, j1, j2 = rows[n, BY_LANDMARK], rows[n, BY_LANDMARK + 1], rows[n, BY_LANDMARK + 2]
        w0, w1, w2 = weight * j0, weight * j1, weight * j2
        h00, h10, h11 = h00 + w0 * j0, h10 + w1 * j0, h11 + w1 * j1
        h20, h21, h22 = h20 + w2 * j0, h21 + w2 * j1, h22 + w2 * j2
        b0, b1, b2 = b0 + w0 * residual, b1 + w1 * residual, b2 + w2 * residual
    L[0, 0] = math.sqrt(h00)
    L[1, 0], L[2, 0] = h10 / L[0, 0], h20 / L[0, 0]
    L[1, 1] = math.sqrt(max(h11 - L[1, 0] ** 2, 1e-12))
    L[2, 1] = (h21 - L[2, 0] * L[1, 0]) / L[1, 1]
    L[2, 2] = math.sqrt(max(h22 - L[2, 0] ** 2 - L[2, 1] ** 2, 1e-12))
    L[0, 3], L[1, 3], L[2, 3] = forward(L, b0, b1, b2)


@inline
def forward(L: Array, a: float, b: float, c: float) -> tuple[float, float, float]:
    """L⁻¹ (a, b, c)."""
    a /= L[0, 0]
    b = (b - L[1, 0] * a) / L[1, 1]
    return a, b, (c - L[2, 0] * a - L[2, 1] * b) / L[2, 2]


@inline
def state_of(rows: Array, n: int, j: int) -> Any:
    """The index of the state that row n's j-th derivative is by, counting from BY_POSE."""
    return np.uint64(6 * rows[n, KEYFRAME] + j if j < 6 else VISUAL - e.MISALIGNMENT_TERMS + j - 6)


@inline
def derivatives_of(rows: Array, n: int) -> int:
    """How many derivatives row n has from BY_POSE on: only the right camera has a misalignment."""
    return 6 + e.MISALIGNMENT_TERMS if rows[n, SIDE] else 6


@kernel
def couple(rows: Array, L: Array, without: int, scale: float, B: Array) -> None:
    """Fills B (3, VISUAL + 1) with `scale` L⁻¹ times the landmark's rows of the joint normal equations."""
    for axis in range(3):
        B[axis, VISUAL] = scale * L[axis, 3]
    for n in range(len(rows)):
        weight = scale * rows[n, WEIGHT] * (rows[n, KEYFRAME] != without)
        a, b, c = forward(L, rows[n, BY_LANDMARK], rows[n, BY_LANDMARK + 1], rows[n, BY_LANDMARK + 2])
        for j in range(derivatives_of(rows, n)):
            at, w = state_of(rows, n, j), weight * rows[n, BY_POSE + j]
            B[0, at] += w * a
            B[1, at] += w * b
            B[2, at] += w * c


@kernel
def refine_landmarks(landmarks: Array, slots: Array, observations: Array, views: Views, newest: int) -> Array:
    """Moves each landmark to fit its observations, given the poses. Returns its residuals (n, 2) at `newest`."""
    rows, L, pinhole = np.empty((2 * observations.shape[1], ROW_SIZE)), np.empty((3, 4)), views[2]
    residuals = np.full((len(slots), 2), np.inf)
    for i, slot in enumerate(slots):
        landmark = landmarks[slot]
        for _ in range(4):
            n = linearise(landmark, observations[slot], views, rows)
            factorise(landmark, rows[:n], pinhole[0], 1.0, NO_KEYFRAME, L)
            lag = L[2, 3] / L[2, 2]
            rho = (L[1, 3] - L[2, 1] * lag) / L[1, 1]
            shift = (L[0, 3] - L[1, 0] * rho - L[2, 0] * lag) / L[0, 0]
            landmark.shift, landmark.lag = landmark.shift + shift, landmark.lag + lag
            landmark.rho = max(landmark.rho + rho, LEAST_DISPARITY_PX / (pinhole[0] * pinhole[3]))
            if L[0, 3] ** 2 + L[1, 3] ** 2 + L[2, 3] ** 2 < 4:  # the step was within two standard deviations
                break
        for row in range(n):
            if rows[row, KEYFRAME] == newest:
                by = rows[row, BY_LANDMARK:]
                change = by[0] * shift + by[1] * rho + by[2] * lag
                residuals[i, int(rows[row, SIDE])] = abs(rows[row, RESIDUAL] - change)
        if n:
            # With the lag held: the tracker only asks where events will fall while the motion goes on as it is.
            a, b = 1 / L[0, 0], 1 / L[1, 1]
            c = -L[1, 0] * a * b
            landmark.covariance[0], landmark.covariance[1], landmark.covariance[2] = a * a + c * c, b * c, b * b
    return residuals


@kernel
def schur_complement(landmarks: Array, slots: Array, observations: Array, views: Views) -> tuple[Array, Array]:
    """With the landmarks eliminated, the normal equations of the poses and the misalignment are A - BᵀB.

    Returns A's upper triangle and B. The last column is the right side.
    """
    A, B = np.zeros((VISUAL + 1, VISUAL + 1)), np.zeros((3 * len(slots), VISUAL + 1))
    rows, L = np.empty((2 * observations.shape[1], ROW_SIZE)), np.empty((3, 4))
    for i, slot in enumerate(slots):
        landmark, count = landmarks[slot], linearise(landmarks[slot], observations[slot], views, rows)
        factorise(landmark, rows[:count], views[2][0], POSE_DAMPING, NO_KEYFRAME, L)
        couple(rows[:count], L, NO_KEYFRAME, math.sqrt(landmark.weight), B[3 * i : 3 * i + 3])
        for n in range(count):
            pose, terms = state_of(rows, n, 0), state_of(rows, n, 6)
            for j in range(derivatives_of(rows, n)):
                at, w = state_of(rows, n, j), landmark.weight * rows[n, WEIGHT] * rows[n, BY_POSE + j]
                A[at, VISUAL] += w * rows[n, RESIDUAL]
                if j < 6:
                    for m in range(6):
                        A[at, pose + np.uint64(m)] += w * rows[n, BY_POSE + m]
                if rows[n, SIDE]:
                    for m in range(e.MISALIGNMENT_TERMS):
                        A[at, terms + np.uint64(m)] += w * rows[n, BY_MISALIGNMENT + m]
    return A, B


@kernel
def departing_rows(landmarks: Array, slots: Array, observations: Array, views: Views, keyframe: int) -> Array:
    """What one keyframe's observations add to the others, as rows of unit variance for the marginalisation prior.

    Each is conditioned on its landmark as the other keyframes know it, so nothing is counted twice.
    """
    departing, done = np.zeros((2 * len(slots), VISUAL + 1)), 0
    rows, L, B = np.empty((2 * observations.shape[1], ROW_SIZE)), np.empty((3, 4)), np.empty((3, VISUAL + 1))
    for slot in slots:
        landmark, count = landmarks[slot], linearise(landmarks[slot], observations[slot], views, rows)
        factorise(landmark, rows[:count], views[2][0], POSE_DAMPING, keyframe, L)
        B[:] = 0
        couple(rows[:count], L, keyframe, 1.0, B)
        la = lb = lc = 0.0  # the left observation's part in the landmark's uncertainty, which the right one shares
        for n in range(count):
            if rows[n, KEYFRAME] != keyframe:
                continue
            a, b, c = forward(L, rows[n, BY_LANDMARK], rows[n, BY_LANDMARK + 1], rows[n, BY_LANDMARK + 2])
            shared, row, before = a * la + b * lb + c * lc, departing[done], departing[max(done - 1, 0)]
            sigma = math.sqrt(1 / rows[n, WEIGHT] + max(a * a + b * b + c * c - shared * shared, 0.0))
            scale = math.sqrt(landmark.weight) / sigma
            for at in range(VISUAL + 1):
                row[at] = -scale * (a * B[0, at] + b * B[1, at] + c * B[2, at]) - shared / sigma * before[at]
            row[VISUAL] += scale * rows[n, RESIDUAL]
            for j in range(derivatives_of(rows, n)):
                row[state_of(rows, n, j)] += scale * rows[n, BY_POSE + j]
            la, lb, lc, done = a / sigma, b / sigma, c / sigma, done + 1
    return departing[:done]
