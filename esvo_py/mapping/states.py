"""Where each unknown of the window's bundle adjustment lies in its vector of states."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.edges import MISALIGNMENT_TERMS

KEYFRAMES = 16  # in the window, a multiple of eight; the time of a step grows with its square

_SIZES = 6 * KEYFRAMES, MISALIGNMENT_TERMS, 3, 3, 3, 3, 3, 3, 1
SIZE = sum(_SIZES)
(
    POSES,  # for each keyframe a translation (m) and a rotation (rad), both in its own frame
    MISALIGNMENT,  # of the right camera; see `numerics.edges`
    VELOCITY_A,  # of the IMU in the world (m/s); the two take turns as that of the newest keyframe and the one before
    VELOCITY_B,
    GYRO_BIAS,  # in the rectified frame, rad/s
    ACCEL_BIAS,  # in the rectified frame, m/s²
    MOUNTING,  # a small turn of the IMU about the rectified frame's axes, rad
    GRAVITY,  # in the world, m/s²
    IMU_DELAY,  # how much later the IMU stamps a moment than the cameras do, s
) = np.split(np.arange(SIZE), np.cumsum(_SIZES)[:-1])
VISUAL = len(POSES) + len(MISALIGNMENT)  # the first so many states are all that landmarks bear on
INERTIAL = np.arange(VISUAL, SIZE)


def pose_of(keyframe: int) -> Array:
    """The indices of one keyframe's pose."""
    return POSES[6 * keyframe : 6 * keyframe + 6]
