"""What an IMU should read, given the filter's state, and how a reading corrects that state."""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel
from esvo_py.tracking import kalman as k

GATE = 40.0  # on the normalised innovation squared of a reading's six values


@kernel
def average(rows: Array, variance: Array) -> tuple[float, Array, Array, float]:
    """Of an ImuStream's rows: the mean time, the mean values, their standard deviations, and the force's strength."""
    t_us, values, sigma = 0.0, np.zeros(6), np.empty(6)
    for row in rows:
        t_us += (row[0] - rows[0, 0]) / len(rows)
        for i in range(6):
            values[i] += row[1 + i] / len(rows)
    for i in range(6):
        sigma[i] = math.sqrt(variance[i] / len(rows))
    return rows[0, 0] + t_us, values, sigma, math.sqrt(values[3] ** 2 + values[4] ** 2 + values[5] ** 2)


@kernel
def update(
    x: Array, R: Array, P: Array, mounting: tuple[Array, Array], values: Array, sigma: Array, later_s: float
) -> None:
    """Corrects the filter with a reading of `later_s` after its time. `mounting` is a turn (6, 6) and the lever."""
    (turn, lever), reading, spread = mounting, np.zeros(6), np.zeros(6)
    for i in range(6):
        # Looking back along the angular acceleration would amplify the gyro's noise without bound.
        variance = (later_s * x[k.ANGULAR_ACCELERATION + i]) ** 2 if i < 3 and later_s < 0 else 0.0
        for j in range(6):
            reading[i] += turn[i, j] * values[j]
            variance += (turn[i, j] * sigma[j]) ** 2
        spread[i] = math.sqrt(variance)
    rows, before = linearise(x, R, lever, reading, max(later_s, 0.0), spread), P.copy()
    step, nis = k.condition(P, rows)
    if nis > GATE:  # a knock that the motion model did not expect
        knock = max(abs(rows[3, -1] * spread[3]), abs(rows[4, -1] * spread[4]), abs(rows[5, -1] * spread[5]))
        for i in range(P.size):
            P.flat[i] = before.flat[i]
        for i in range(3):
            P[k.RATE + i, k.RATE + i] += (rows[i, -1] * spread[i]) ** 2
            P[k.ACCELERATION + i, k.ACCELERATION + i] += knock**2
        step = k.condition(P, rows)[0]
    k.take_step(x, R, step)


@kernel
def linearise(x: Array, R: Array, lever: Array, reading: Array, later_s: float, sigma: Array) -> Array:
    """Six rows for `kalman.condition`, for an IMU that sits at `lever` in the camera's frame."""
    rate, spin_up = x[k.RATE :], x[k.ANGULAR_ACCELERATION :]
    force, swing = np.zeros(3), np.zeros(3)
    for i in range(3):
        swing[i] = rate[(i + 1) % 3] * lever[(i + 2) % 3] - rate[(i + 2) % 3] * lever[(i + 1) % 3]
        for j in range(3):
            force[i] += R[j, i] * (x[k.ACCELERATION + j] - x[k.GRAVITY + j])
    rows = np.zeros((6, k.SIZE + 1))
    for i in range(3):
        gyro, accel, a, b = rows[i], rows[3 + i], (i + 1) % 3, (i + 2) % 3  # a and b index cross products
        gyro[k.RATE + i], gyro[k.ANGULAR_ACCELERATION + i], gyro[k.GYRO_BIAS + i] = 1, later_s, 1
        gyro[-1] = reading[i] - rate[i] - later_s * spin_up[i] - x[k.GYRO_BIAS + i]
        for j in range(3):
            accel[k.ACCELERATION + j], accel[k.GRAVITY + j] = R[j, i], -R[j, i]
        accel[k.ANGLE + a], accel[k.ANGLE + b], accel[k.ACCEL_BIAS + i] = -force[b], force[a], 1
        accel[k.ANGULAR_ACCELERATION + a], accel[k.ANGULAR_ACCELERATION + b] = lever[b], -lever[a]
        turning = rate[a] * (swing[b] - later_s * force[b]) - rate[b] * (swing[a] - later_s * force[a])
        accel[-1] = reading[3 + i] - force[i] - turning - (spin_up[a] * lever[b] - spin_up[b] * lever[a])
        accel[-1] -= x[k.ACCEL_BIAS + i]
    for i in range(6):
        for j in range(k.SIZE + 1):
            rows[i, j] /= sigma[i]
    return rows
