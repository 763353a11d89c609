"""Turns the filter's state into a Motion's pose, twist and covariances, with the errors that the filter cannot see."""

import math

import numpy as np

from esvo_py.data import SLICE_US, Array
from esvo_py.numerics.geometry import moved
from esvo_py.rig import Rectified
from esvo_py.tracking import filter as f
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
        T_left_rect = self._rectified.T_left_rect
        T_odom_left = moved(motion.T_odom_rect, ahead_s * motion.twist) @ T_left_rect.T
        axes = np.eye(12, 18)  # from the state to a Motion's pose and twist
        axes[f.ANGLE, f.ANGLE], axes[f.RATE, f.RATE] = motion.R, T_left_rect[:3, :3]
        axes[f.VELOCITY, f.VELOCITY] = T_odom_left[:3, :3].T
        axes[f.TWIST, f.ACCELERATIONS] = ahead_s * axes[f.TWIST, f.TWIST]
        twist, covariance = axes[f.TWIST] @ motion.x[f.MOTION], axes @ motion.P[f.MOTION, f.MOTION] @ axes.T

        speed, rate = math.hypot(*twist[:3].tolist()), math.hypot(*twist[3:].tolist())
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
        covariance.flat[::13] += np.square(sigma).repeat(3)
        return T_odom_left, twist, covariance[f.POSE, f.POSE] + self._inherited, covariance[f.TWIST, f.TWIST]
