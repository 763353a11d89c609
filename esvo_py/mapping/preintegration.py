"""Pre-integration: sums the IMU's samples between two keyframes into one change of rotation, velocity and position."""

from typing import NamedTuple

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.edges import rotate
from esvo_py.numerics.jit import kernel
from esvo_py.numerics.small_matrices import product, turn_by

ROTATION, VELOCITY, POSITION = slice(0, 3), slice(3, 6), slice(6, 9)  # rows of the Jacobian and of the covariance
SCALE_ERROR = 0.005  # of a cheap IMU's gains, and between its axes
PROBE = 1e-5  # the step of the finite differences, in rad/s, m/s² and rad


class Preintegrated(NamedTuple):
    """In the rectified frame at the start, and without gravity."""

    R: Array
    velocity: Array
    position: Array
    jacobian: Array  # (9, 9): rotation, velocity and position by gyro bias, accel bias and a turn of the mounting
    covariance: Array  # (9, 9)


def preintegrate(
    rows: Array, span_us: tuple[float, float], R_rect_imu: Array, biases: Array, variance: Array
) -> Preintegrated:
    """`rows` and `variance` are an ImuStream's, and cover the span. The biases are in the rectified frame."""
    R, changes, jacobian = _with_jacobian(rows, span_us, R_rect_imu, biases)
    span_s, period_s = (span_us[1] - span_us[0]) * 1e-6, (rows[-1, 0] - rows[0, 0]) * 1e-6 / (len(rows) - 1)
    gyro, accel = variance.reshape(2, 3).mean(1) * period_s  # spectral densities
    turned, force = np.arccos(min((R.trace() - 1) / 2, 1)), np.linalg.norm(changes[:3]) / span_s
    rotation = gyro * span_s + (SCALE_ERROR * turned) ** 2
    velocity = accel * span_s + rotation * (force * span_s) ** 2 / 3  # a tilt lets gravity leak in
    blocks = np.array(
        [[rotation, 0, 0], [0, velocity, velocity * span_s / 2], [0, velocity * span_s / 2, velocity * span_s**2 / 3]]
    )
    return Preintegrated(R, changes[:3], changes[3:], jacobian, np.kron(blocks, np.eye(3)))


@kernel
def _with_jacobian(
    rows: Array, span_us: tuple[float, float], R_rect_imu: Array, biases: Array
) -> tuple[Array, Array, Array]:
    R, changes = _integrate(rows, span_us, R_rect_imu, biases)
    jacobian = np.empty((9, 9))
    for k in range(9):
        probe, mounting = np.zeros(9), R_rect_imu.T.copy()
        probe[k] = PROBE
        turn_by(mounting, -probe[6], -probe[7], -probe[8])  # so R_rect_imu turns from the left
        other_R, other = _integrate(rows, span_us, mounting.T.copy(), biases + probe[:6])
        turn = product(R.T.copy(), other_R)
        for i in range(3):
            jacobian[i, k] = turn[(i + 2) % 3, (i + 1) % 3] / PROBE
        for i in range(6):
            jacobian[3 + i, k] = (other[i] - changes[i]) / PROBE
    return R, changes, jacobian


@kernel
def _integrate(rows: Array, span_us: tuple[float, float], R_rect_imu: Array, biases: Array) -> tuple[Array, Array]:
    """By the midpoint rule, with readings that change linearly between samples."""
    R, changes, reading = np.eye(3), np.zeros(6), np.empty(6)
    for k in range(len(rows) - 1):
        start_us, end_us = max(rows[k, 0], span_us[0]), min(rows[k + 1, 0], span_us[1])
        if end_us <= start_us:
            continue
        dt = (end_us - start_us) * 1e-6
        share = (start_us - rows[k, 0] + (end_us - start_us) / 2) / (rows[k + 1, 0] - rows[k, 0])
        for i in range(6):
            reading[i] = rows[k, 1 + i] + share * (rows[k + 1, 1 + i] - rows[k, 1 + i])
        wx, wy, wz = rotate(R_rect_imu, reading[0], reading[1], reading[2])
        ax, ay, az = rotate(R_rect_imu, reading[3], reading[4], reading[5])
        wx, wy, wz = (wx - biases[0]) * dt / 2, (wy - biases[1]) * dt / 2, (wz - biases[2]) * dt / 2
        turn_by(R, wx, wy, wz)
        force = rotate(R, ax - biases[3], ay - biases[4], az - biases[5])
        turn_by(R, wx, wy, wz)
        for i in range(3):
            changes[3 + i] += (changes[i] + force[i] * dt / 2) * dt
            changes[i] += force[i] * dt
    return R, changes
