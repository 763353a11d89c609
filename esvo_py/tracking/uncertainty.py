"""Turns the filter's state into a Motion's pose, twist and covariances, with the errors that the filter cannot see."""

import math

import numpy as np

from esvo_py.data import SLICE_US, Array
from esvo_py.numerics.jit import kernel
from esvo_py.numerics.small_matrices import product, turn_by
from esvo_py.rig import Rectified
from esvo_py.tracking import kalman as k
from esvo_py.tracking.filter import MotionFilter

# The filter takes the map as right. These are the map's own errors.
DRIFT = 0.005  # of the way moved and turned: what bare corridors show
DISPARITY_ERROR_PX = 0.15  # of a usual calibration; all landmarks share it, so it is an error of scale
MAP_CREEP = 0.003  # m/s and rad/s: the map shifts at this rate as it is refined
SETTLING_S = 0.1  # two frames, after which bundle adjustment has mended the first stereo matches
BIAS_SETTLING_S = 0.2  # the twist takes longer, since the first estimates of the IMU's biases rest on those matches
WALKING_SPEED = 1.0  # m/s


class Uncertainty:
    """Odometry's error only grows: with the way moved, and with every stretch that was moved blind."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified = rectified
        self._position_drift_m = self._attitude_drift = self._unsettled = 0.0
        self._inherited = np.zeros((6, 6))

    def inherit(self, pose_covariance: Array) -> None:
        """Keeps the covariance of a pose that a new map was anchored at, which the new filter takes as exact."""
        self._inherited = self._inherited + pose_covariance

    def start(self, speed_sigma: float) -> None:
        """Allows for a new map's velocity, and the way that it misjudges, until it has settled."""
        self._unsettled = speed_sigma / math.sqrt(3)
        self.inherit(np.diag(np.repeat([(SETTLING_S * self._unsettled) ** 2, 0], 3)))

    def stray(self) -> None:
        """Allows for one slice in which the pose is doubted, as when it may have followed a passer-by."""
        self._position_drift_m += WALKING_SPEED * SLICE_US * 1e-6

    def report(self, motion: MotionFilter, ahead_s: float, depth_m: float) -> tuple[Array, Array, Array, Array]:
        """T_odom_left, the twist and their covariances, `ahead_s` after the filter's time. Call once a slice."""
        T_odom_left, twist, covariance = _extrapolate(motion.x, motion.R, motion.P, ahead_s, self._rectified.R_rect[0])
        speed, rate = math.hypot(*(values := twist.tolist())[:3]), math.hypot(*values[3:])
        scale_error = math.hypot(DRIFT, DISPARITY_ERROR_PX * depth_m / self._rectified.focal_times_baseline)
        linear, angular = (
            math.hypot(scale_error * speed, DRIFT * rate * depth_m),
            DRIFT * math.hypot(rate, speed / depth_m),
        )
        self._position_drift_m += linear * SLICE_US * 1e-6
        self._attitude_drift += angular * SLICE_US * 1e-6
        self._unsettled *= math.exp(-SLICE_US * 1e-6 / BIAS_SETTLING_S)
        sigma = (
            self._position_drift_m,
            self._attitude_drift,
            math.hypot(linear, MAP_CREEP, self._unsettled),
            math.hypot(angular, MAP_CREEP, self._unsettled / depth_m),
        )
        return T_odom_left, twist, *_widened(covariance, sigma, self._inherited)


@kernel
def _extrapolate(x: Array, R: Array, P: Array, ahead_s: float, R_rect_left: Array) -> tuple[Array, Array, Array]:
    """T_odom_left and the twist in the left frame, `ahead_s` after the filter's time; and their joint covariance."""
    T_odom_left, twist, ahead = np.zeros((4, 4)), np.zeros(6), R.copy()
    turn_by(ahead, ahead_s * x[k.RATE], ahead_s * x[k.RATE + 1], ahead_s * x[k.RATE + 2])
    R_odom_left, axes = product(ahead, R_rect_left), np.zeros((12, k.SIZE))  # from the state to the pose and twist
    T_odom_left[3, 3] = 1
    for i in range(3):
        T_odom_left[i, 3], axes[i, i] = x[k.POSITION + i] + ahead_s * x[k.VELOCITY + i], 1
        for j in range(3):
            T_odom_left[i, j], axes[k.ANGLE + i, k.ANGLE + j] = R_odom_left[i, j], R[i, j]
            axes[k.VELOCITY + i, k.VELOCITY + j], axes[k.RATE + i, k.RATE + j] = R_odom_left[j, i], R_rect_left[j, i]
    for i in range(6):
        for j in range(6):
            turn = axes[k.VELOCITY + i, k.VELOCITY + j]
            axes[k.VELOCITY + i, k.ACCELERATION + j] = ahead_s * turn
            twist[i] += turn * (x[k.VELOCITY + j] + ahead_s * x[k.ACCELERATION + j])
    return T_odom_left, twist, product(axes, product(axes, P).T.copy())


@kernel
def _widened(covariance: Array, sigma: tuple[float, ...], inherited: Array) -> tuple[Array, Array]:
    """The pose's and the twist's part of their covariance, with the errors of position, attitude, speed and rate."""
    of_pose, of_twist = np.empty((6, 6)), np.empty((6, 6))
    for i in range(6):
        for j in range(6):
            of_pose[i, j] = covariance[i, j] + inherited[i, j] + (i == j) * sigma[i // 3] ** 2
            of_twist[i, j] = covariance[6 + i, 6 + j] + (i == j) * sigma[2 + i // 3] ** 2
    return of_pose, of_twist
