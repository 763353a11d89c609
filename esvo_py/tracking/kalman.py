"""The arithmetic of the motion filter. The kernels change the state `x`, the attitude `R` and the covariance `P`."""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel
from esvo_py.numerics.small_matrices import product, turn_by

# Where each 3-vector starts in the state. Linear ones and gravity are in the odom frame, the rest in the camera's.
POSITION, ANGLE, VELOCITY, RATE, ACCELERATION, ANGULAR_ACCELERATION, GYRO_BIAS, ACCEL_BIAS, GRAVITY = range(0, 27, 3)
SIZE = 27


@kernel
def absorb_angle(x: Array, R: Array) -> None:
    """Moves the state's small ANGLE into the attitude."""
    turn_by(R, x[ANGLE], x[ANGLE + 1], x[ANGLE + 2])
    x[ANGLE] = x[ANGLE + 1] = x[ANGLE + 2] = 0


@kernel
def take_step(x: Array, R: Array, step: Array) -> None:
    """Adds a step to the state."""
    for i in range(SIZE):
        x[i] += step[i]
    absorb_angle(x, R)


@kernel
def propagate(x: Array, R: Array, P: Array, dt: float, fading: float, jerk: tuple[float, float], drift: Array) -> None:
    """Accelerations that shrink by `fading`, with white jerk (linear, angular) and drifting IMU errors."""
    F = np.zeros((SIZE, SIZE))
    for i in range(SIZE):
        F[i, i] = 1
    for i in range(6):
        F[i, i + 6], F[i + 6, i + 12], F[i, i + 12] = dt, dt, dt * dt / 2
        x[i] += dt * x[i + 6] + dt * dt / 2 * x[i + 12]
        x[i + 6] += dt * x[i + 12]
        x[i + 12], F[i + 12, i + 12] = fading * x[i + 12], fading
    turn = np.eye(3)
    turn_by(turn, x[ANGLE], x[ANGLE + 1], x[ANGLE + 2])
    absorb_angle(x, R)
    for i in range(3):
        for j in range(3):
            F[ANGLE + i, ANGLE + j] = turn[j, i]
    spread = product(F, product(F, P).T.copy())
    for i in range(SIZE):
        for j in range(SIZE):
            P[i, j] = (spread[i, j] + spread[j, i]) / 2
    reach = dt * dt / 2, dt, 1.0  # of a jerk into pose, twist and acceleration
    for i in range(6):
        for a in range(3):
            for b in range(3):
                P[i + 6 * a, i + 6 * b] += jerk[i // 3] * dt * reach[a] * reach[b] / (5 - a - b)
    for i in range(len(drift)):
        P[GYRO_BIAS + i, GYRO_BIAS + i] += drift[i] * dt


@kernel
def condition(P: Array, rows: Array) -> tuple[Array, float]:
    """Conditions P on measurements of unit variance, one at a time. A row is a Jacobian, then its innovation.

    Returns the step of the state, and the squared normalised innovation of the first six rows.
    """
    step, gain, nis = np.zeros(SIZE), np.empty(SIZE), 0.0
    for m in range(len(rows)):
        innovation, variance = rows[m, -1], 1.0
        gain[:] = 0
        for k in range(rows.shape[1] - 1):
            innovation -= rows[m, k] * step[k]
            for i in range(SIZE):
                gain[i] += rows[m, k] * P[k, i]
        for k in range(rows.shape[1] - 1):
            variance += rows[m, k] * gain[k]
        for i in range(SIZE):
            step[i] += gain[i] * innovation / variance
            for j in range(SIZE):
                P[i, j] -= gain[i] * gain[j] / variance
        nis += (m < 6) * innovation * innovation / variance
    return step, nis


@kernel
def compress(columns: Array, weights: Array) -> Array:
    """Turns many weighted measurements into as many rows for `condition` as there are unknowns, by Cholesky.

    `columns` has one measurement a column: its derivatives, then its innovation.
    """
    size = len(columns) - 1
    rows = np.zeros((size, size + 1))
    for i in range(size):
        for j in range(i, size + 1):
            total = 0.0
            for n in range(len(weights)):
                total += weights[n] * columns[i, n] * columns[j, n]
            floor = 1e-9 * total
            for k in range(i):
                total -= rows[k, i] * rows[k, j]
            if j == i and total <= floor:  # nothing measures this unknown
                break
            rows[i, j] = math.sqrt(total) if j == i else total / rows[i, i]
    return rows
