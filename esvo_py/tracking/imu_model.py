"""What an IMU should read, given the filter's state."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel
from esvo_py.tracking import kalman as k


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
