"""Kernels of the bundle adjustment: the edge residuals of landmarks, and the Schur complement that eliminates them.

An observation is a point on the line where one camera saw one landmark at one keyframe. Its residual is its distance
from the landmark's projected line. Residuals get Student-t weights, so that an outlier cannot drag the solution.
docs/equations.md has the mathematics. The keyframes are worked on in groups of eight, as Lanes.
"""

import math
from typing import Any

import numpy as np

from esvo_py.data import Array
from esvo_py.mapping.landmarks import PROVEN, USUAL_LAG_PX, tangent_in, to_camera
from esvo_py.mapping.states import KEYFRAMES, MISALIGNMENT, VISUAL, pose_of
from esvo_py.numerics import edges as e
from esvo_py.numerics.jit import inline, kernel, prefetch
from esvo_py.numerics.lanes import WIDTH, Lanes, as_lanes, converted, total

OBSERVATION = np.dtype(
    [
        ("u", "<f4"),  # px from the principal point
        ("v", "<f4"),
        ("weight", "<f4"),  # 1/px²; 0 where there is no observation
        ("polarity", "<f4"),  # the mean of its events, -1 to 1
        ("flow", "<f4"),  # along the normal, px/s
    ]
)
FIELDS = 5
U, V, CERTAINTY, POLARITY, FLOW = range(FIELDS)  # the same fields, by number
GROUPS = KEYFRAMES // WIDTH

DEGREES_OF_FREEDOM = 3.0  # of Student's t; tails this heavy suit events that were paired with the wrong edge
LAG_WEIGHT = 1 / 0.2**2  # 1/px²: how far a landmark's lag strays from the usual one
SHIFT_DAMPING = 1.0  # 1/px²: keeps a landmark with poor observations from leaping
POSE_DAMPING = 1e-3  # of a landmark's damping, when poses are solved for; more would tie the window to the world
LEAST_DISPARITY_PX = 0.02  # keeps a landmark in front of the camera

# Columns of a linearised observation. The derivatives are by the pose; by the misalignment, which only the right camera
# has; and by shift, rho and lag.
RESIDUAL, BY_POSE, BY_MISALIGNMENT = 0, 1, 7
BY_LANDMARK = BY_MISALIGNMENT + e.MISALIGNMENT_TERMS
WEIGHT = BY_LANDMARK + 3
ROWS = GROUPS, 2, WEIGHT + 1, WIDTH  # the shape of one landmark's, for all keyframes and both sides

# Where each keyframe's columns up to BY_LANDMARK belong in the normal equations, whose last column is the right side.
STATE_OF = np.array([[VISUAL, *pose_of(k), *MISALIGNMENT] for k in range(KEYFRAMES)], np.uint64)

Views = tuple[Array, Array, Array]  # from `views_of`


def views_of(T_rect_world: Array, misalignment: Array, pinhole: Array) -> Views:
    """What the kernels need to know of the rig, given each keyframe's pose."""
    return np.ascontiguousarray(T_rect_world.reshape(GROUPS, WIDTH, 4, 4).transpose(0, 2, 3, 1)), misalignment, pinhole


def no_observations(slots: int) -> Array:
    """Room for all observations of so many landmarks."""
    return np.zeros((slots, GROUPS, 2, FIELDS, WIDTH), np.float32)


def of_keyframe(observations: Array, keyframe: int) -> Array:
    """A view (slots, 2 sides, fields) of one keyframe's observations."""
    return observations[:, keyframe // WIDTH, ..., keyframe % WIDTH]


@kernel
def linearise(landmark: Any, observations: Array, views: Views, rows: Array) -> None:
    """Fills ROWS with one landmark's observations. Where there is none, the weight is 0."""
    T_rect_world, misalignment, pinhole = as_lanes(views[0]), views[1], views[2]
    focal, seen, row = pinhole[0], as_lanes(observations), as_lanes(rows)
    for group in range(GROUPS):
        X, Y, Z, ax, ay, az, ox, oy, oz = to_camera(T_rect_world[group], landmark, 0.0)
        dx, dy, dz = tangent_in(T_rect_world[group], landmark, (ax, ay, az), (ox, oy, oz))
        scale = 1 / max(Z, 0.05)
        for side in range(2):
            u, v = converted(seen[group, side, U], np.float64), converted(seen[group, side, V], np.float64)
            polarity = converted(seen[group, side, POLARITY], np.float64)
            offset, rho = side * pinhole[3], landmark.rho * scale
            x, y = X * scale - offset * rho, Y * scale
            nx, ny = dy - y * dz, x * dz - dx + landmark.slope * offset
            length = 1 / math.sqrt(nx * nx + ny * ny + 1e-12)
            nx, ny = nx * length, ny * length
            residual = nx * (u - focal * x) + ny * (v - focal * y) - polarity * landmark.lag
            if side:
                basis = e.misalignment_basis(x, y, nx, ny, converted(seen[group, side, FLOW], np.float64), polarity)
                for j in range(e.MISALIGNMENT_TERMS):
                    row[group, side, BY_MISALIGNMENT + j] = basis[j]
                    residual -= basis[j] * misalignment[j]
            by_pose = e.pose_jacobian(x, y, rho, nx, ny, offset)
            for j in range(6):
                row[group, side, BY_POSE + j] = focal * by_pose[j]
            row[group, side, BY_LANDMARK] = focal * scale * (nx * (ax - x * az) + ny * (ay - y * az))
            row[group, side, BY_LANDMARK + 1] = focal * scale * (nx * (ox - offset - x * oz) + ny * (oy - y * oz))
            row[group, side, BY_LANDMARK + 2], row[group, side, RESIDUAL] = polarity, residual
            certainty = converted(seen[group, side, CERTAINTY], np.float64)
            student = (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM + certainty * residual * residual)
            row[group, side, WEIGHT] = student * certainty


@kernel
def fetch_ahead(landmarks: Array, slots: Array, observations: Array, i: int) -> None:
    """Starts to load what the landmark after the i-th needs, as the slots lie all over the memory."""
    slot, size = slots[min(i + 2, len(slots) - 1)], observations.size // len(observations)
    prefetch(landmarks, slot)
    for at in range(0, size, 16):
        prefetch(observations, slot * size + at)


@kernel
def factorise(landmark: Any, rows: Array, focal: float, damping: float, L: Array) -> None:
    """Solves half way for the landmark's shift, rho and lag.

    `L` (3, 4) receives the Cholesky factor of the normal equations, and L⁻¹ times their right side.
    """
    row = as_lanes(rows)
    h00 = h10 = h11 = h20 = h21 = h22 = b0 = b1 = b2 = 0.0
    for group in range(GROUPS):
        for side in range(2):
            weight, r = row[group, side, WEIGHT], row[group, side, RESIDUAL]
            j0, j1 = row[group, side, BY_LANDMARK], row[group, side, BY_LANDMARK + 1]
            j2 = row[group, side, BY_LANDMARK + 2]
            w0, w1, w2 = weight * j0, weight * j1, weight * j2
            h00, h10, h11 = h00 + w0 * j0, h10 + w1 * j0, h11 + w1 * j1
            h20, h21, h22 = h20 + w2 * j0, h21 + w2 * j1, h22 + w2 * j2
            b0, b1, b2 = b0 + w0 * r, b1 + w1 * r, b2 + w2 * r
    # The first stereo match is a prior on rho while the landmark is young; later it only damps the step.
    residual = (landmark.matched_rho - landmark.rho) * (landmark.confirmed < PROVEN)
    prior = damping / (1 / landmark.matched_weight + residual * residual / DEGREES_OF_FREEDOM)
    L[0, 0] = math.sqrt(total(h00) + damping * SHIFT_DAMPING * focal * focal)
    L[1, 0], L[2, 0] = total(h10) / L[0, 0], total(h20) / L[0, 0]
    L[1, 1] = math.sqrt(max(total(h11) + prior - L[1, 0] ** 2, 1e-12))
    L[2, 1] = (total(h21) - L[2, 0] * L[1, 0]) / L[1, 1]
    L[2, 2] = math.sqrt(max(total(h22) + LAG_WEIGHT - L[2, 0] ** 2 - L[2, 1] ** 2, 1e-12))
    towards_usual = LAG_WEIGHT * (USUAL_LAG_PX - landmark.lag)
    L[0, 3], L[1, 3], L[2, 3] = forward(L, total(b0), total(b1) + prior * residual, total(b2) + towards_usual)


@kernel
def forward(L: Array, a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """L⁻¹ (a, b, c), of Lanes or of plain numbers."""
    a = a * (1 / L[0, 0])
    b = (b - L[1, 0] * a) * (1 / L[1, 1])
    return a, b, (c - L[2, 0] * a - L[2, 1] * b) * (1 / L[2, 2])


@inline
def columns_of(side: int) -> int:
    """How many columns of a camera's row belong to the normal equations."""
    return BY_LANDMARK if side else BY_MISALIGNMENT


@kernel
def couple(rows: Array, L: Array, scale: float, spare: Array, B: Array) -> None:
    """Fills B (3, VISUAL + 1) with `scale` L⁻¹ times the landmark's rows of the joint normal equations.

    `spare` is (GROUPS, 3, BY_LANDMARK, WIDTH), to work in.
    """
    row, coupling = as_lanes(rows), as_lanes(spare)
    for group in range(GROUPS):
        for side in (1, 0):
            weight = scale * row[group, side, WEIGHT]
            j0, j1 = row[group, side, BY_LANDMARK], row[group, side, BY_LANDMARK + 1]
            own = forward(L, weight * j0, weight * j1, weight * row[group, side, BY_LANDMARK + 2])
            for axis in range(3):
                for j in range(BY_POSE, columns_of(side)):
                    product = own[axis] * row[group, side, j]
                    coupling[group, axis, j] = product if side else coupling[group, axis, j] + product
    for axis in range(3):
        for k in range(KEYFRAMES):
            for j in range(6):
                B[axis, 6 * k + j] = spare[k // WIDTH, axis, BY_POSE + j, k % WIDTH]
        for j in range(BY_MISALIGNMENT, BY_LANDMARK):
            shared = 0.0
            for group in range(GROUPS):
                shared += coupling[group, axis, j]
            B[axis, STATE_OF[0, j]] = total(shared)
        B[axis, VISUAL] = scale * L[axis, 3]


@kernel
def refine_landmarks(landmarks: Array, slots: Array, observations: Array, views: Views, newest: int) -> Array:
    """Moves each landmark to fit its observations, given the poses. Returns its residuals (n, 2) at `newest`."""
    rows, L, pinhole = np.empty(ROWS), np.empty((3, 4)), views[2]
    residuals, newest_rows = np.full((len(slots), 2), np.inf), rows[newest // WIDTH, :, :, newest % WIDTH]
    for i, slot in enumerate(slots):
        fetch_ahead(landmarks, slots, observations, i)
        landmark = landmarks[slot]
        for _ in range(4):
            linearise(landmark, observations[slot], views, rows)
            factorise(landmark, rows, pinhole[0], 1.0, L)
            lag = L[2, 3] / L[2, 2]
            rho = (L[1, 3] - L[2, 1] * lag) / L[1, 1]
            shift = (L[0, 3] - L[1, 0] * rho - L[2, 0] * lag) / L[0, 0]
            landmark.shift, landmark.lag = landmark.shift + shift, landmark.lag + lag
            landmark.rho = max(landmark.rho + rho, LEAST_DISPARITY_PX / (pinhole[0] * pinhole[3]))
            if L[0, 3] ** 2 + L[1, 3] ** 2 + L[2, 3] ** 2 < 4:  # the step was within two standard deviations
                break
        for side in range(2):
            row = newest_rows[side]
            if row[WEIGHT]:
                change = row[BY_LANDMARK] * shift + row[BY_LANDMARK + 1] * rho + row[BY_LANDMARK + 2] * lag
                residuals[i, side] = abs(row[RESIDUAL] - change)
        if is_observed(rows):
            # With the lag held: the tracker only asks where events will fall while the motion goes on as it is.
            a, b = 1 / L[0, 0], 1 / L[1, 1]
            c = -L[1, 0] * a * b
            landmark.covariance[0], landmark.covariance[1], landmark.covariance[2] = a * a + c * c, b * c, b * b
    return residuals


@inline
def is_observed(rows: Array) -> bool:
    """Whether any of a landmark's rows has a weight."""
    row, weights = as_lanes(rows), 0.0
    for group in range(GROUPS):
        weights += row[group, 0, WEIGHT] + row[group, 1, WEIGHT]
    return total(weights) > 0


@kernel
def schur_complement(landmarks: Array, slots: Array, observations: Array, views: Views) -> tuple[Array, Array]:
    """With the landmarks eliminated, the normal equations of the poses and the misalignment are A - BᵀB.

    Returns A and B. The last column is the right side.
    """
    B, blocks = np.empty((3 * len(slots), VISUAL + 1)), np.zeros((GROUPS, BY_LANDMARK, BY_LANDMARK, WIDTH))
    rows, L, spare = np.empty(ROWS), np.empty((3, 4)), np.empty((GROUPS, 3, BY_LANDMARK, WIDTH))
    row, block = as_lanes(rows), as_lanes(blocks)  # a keyframe's block is its part of A, below the diagonal
    for i, slot in enumerate(slots):
        fetch_ahead(landmarks, slots, observations, i)
        landmark = landmarks[slot]
        linearise(landmark, observations[slot], views, rows)
        factorise(landmark, rows, views[2][0], POSE_DAMPING, L)
        couple(rows, L, math.sqrt(landmark.weight), spare, B[3 * i : 3 * i + 3])
        for group in range(GROUPS):
            for side in range(2):
                for j in range(columns_of(side)):
                    weighted = landmark.weight * row[group, side, WEIGHT] * row[group, side, j]
                    for m in range(j + 1):
                        block[group, j, m] += weighted * row[group, side, m]
    A = np.zeros((VISUAL + 1, VISUAL + 1))
    for k in range(KEYFRAMES):
        for j in range(BY_LANDMARK):
            for m in range(BY_LANDMARK):
                A[STATE_OF[k, j], STATE_OF[k, m]] += blocks[k // WIDTH, max(j, m), min(j, m), k % WIDTH]
    return A, B


@kernel
def departing_rows(landmarks: Array, slots: Array, observations: Array, views: Views, keyframe: int) -> Array:
    """What one keyframe's observations add to the others, as rows of unit variance for the marginalisation prior.

    Each is conditioned on its landmark as the other keyframes know it, so nothing is counted twice.
    """
    departing, done = np.zeros((2 * len(slots), VISUAL + 1)), 0
    rows, L, spare = np.empty(ROWS), np.empty((3, 4)), np.empty((GROUPS, 3, BY_LANDMARK, WIDTH))
    B, own = np.empty((3, VISUAL + 1)), rows[keyframe // WIDTH, :, :, keyframe % WIDTH]
    for i, slot in enumerate(slots):
        fetch_ahead(landmarks, slots, observations, i)
        landmark = landmarks[slot]
        linearise(landmark, observations[slot], views, rows)
        weights = own[0, WEIGHT], own[1, WEIGHT]
        own[0, WEIGHT] = own[1, WEIGHT] = 0
        factorise(landmark, rows, views[2][0], POSE_DAMPING, L)
        couple(rows, L, 1.0, spare, B)
        la = lb = lc = 0.0  # the left observation's part in the landmark's uncertainty, which the right one shares
        for side in range(2):
            if not weights[side]:
                continue
            a, b, c = forward(L, own[side, BY_LANDMARK], own[side, BY_LANDMARK + 1], own[side, BY_LANDMARK + 2])
            shared, row, before = a * la + b * lb + c * lc, departing[done], departing[max(done - 1, 0)]
            sigma = math.sqrt(1 / weights[side] + max(a * a + b * b + c * c - shared * shared, 0.0))
            scale = math.sqrt(landmark.weight) / sigma
            for at in range(VISUAL + 1):
                row[at] = -scale * (a * B[0, at] + b * B[1, at] + c * B[2, at]) - shared / sigma * before[at]
            for j in range(columns_of(side)):
                row[STATE_OF[keyframe, j]] += scale * own[side, j]
            la, lb, lc, done = a / sigma, b / sigma, c / sigma, done + 1
    return departing[:done]
