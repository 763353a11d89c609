"""An error-state Kalman filter over the rectified left camera's motion and the IMU's errors.

Accelerations are part of the state, so the IMU is one more measurement and the filter runs the same without it.
"""

from copy import copy

import numpy as np

from esvo_py.data import Array
from esvo_py.geometry import rotation, transform

# Linear quantities and gravity are in the odom frame, angular ones in the camera's, biases in the camera's axes too.
POSITION, ANGLE, VELOCITY, RATE, ACCELERATION, ANGULAR_ACCELERATION, GYRO_BIAS, ACCEL_BIAS, GRAVITY = (
    slice(k, k + 3) for k in range(0, 27, 3)
)
POSE, TWIST, ACCELERATIONS, MOTION, IMU_ERRORS = slice(0, 6), slice(6, 12), slice(12, 18), slice(0, 18), slice(18, 27)
SIZE = 27

START_SIGMA = np.repeat([1e-4, 1e-4, 1.0, 1.0, 2.0, 2.0, 0.02, 0.1, 10.0], 3)
LEAST_JERK = np.repeat([0.3, 0.3], 3) ** 2  # spectral densities, in (m/s³)² s and (rad/s³)² s
MOST_JERK = np.repeat([20.0, 80.0], 3) ** 2
JERK_MEMORY_S = 0.2
JERK_GAIN = 2.0
STARTLING = 5.0
BRAKING_S = 0.4
REST_SIGMA = 0.02
IMU_DRIFT = np.repeat([1e-4, 2e-3, 2e-3], 3) ** 2


class MotionFilter:
    """Jerk is white noise whose strength follows how much the accelerations have had to be corrected lately."""

    def __init__(self, T_odom_rect: Array, t_us: int, sigma: Array) -> None:
        """`sigma` is the uncertainty of position, angle, velocity and turn rate."""
        self.R, self.t_us = T_odom_rect[:3, :3], t_us
        self.x = np.zeros(SIZE)  # the ANGLE part stays zero; R holds the attitude
        self.x[POSITION] = T_odom_rect[:3, 3]
        self.P = np.diag(START_SIGMA**2)
        self.P[:12, :12] = np.diag(np.repeat(sigma, 3) ** 2)
        self._jerk = np.repeat([4.0, 15.0], 3) ** 2
        self._corrected = np.zeros(6)
        self.surprise = 0.0  # the squared normalised innovation of the cameras' last pose

    @property
    def T_odom_rect(self) -> Array:
        """The pose."""
        return transform(self.R, self.x[POSITION])

    @property
    def twist(self) -> Array:
        """Linear and angular velocity in the camera's frame."""
        return np.concatenate([self.x[VELOCITY] @ self.R, self.x[RATE]])

    def __copy__(self) -> "MotionFilter":
        twin = object.__new__(MotionFilter)
        twin.__dict__ = {name: copy(value) for name, value in vars(self).items()}
        return twin

    def twist_covariance(self, ahead_s: float) -> Array:
        """Of the linear velocity in odom and the angular one in the camera's frame, a moment after `t_us`."""
        return self.P[TWIST, TWIST] + ahead_s**2 * self.P[ACCELERATIONS, ACCELERATIONS]

    def predict(self, t_us: int) -> None:
        """Moves the state on at constant accelerations."""
        dt, self.t_us = (t_us - self.t_us) * 1e-6, t_us
        strength = (self._corrected**2).reshape(2, 3).mean(1).repeat(3) * JERK_GAIN
        self._jerk *= min(max(self.surprise / STARTLING, 1), 2)
        self._jerk += (strength - self._jerk * min(dt, JERK_MEMORY_S)) / JERK_MEMORY_S
        self._jerk, self._corrected, self.surprise = np.minimum(self._jerk, MOST_JERK), np.zeros(6), 0.0

        F, Q = np.eye(SIZE), np.zeros((SIZE, SIZE))
        F[MOTION, MOTION] = _per_axis([[1, dt, dt**2 / 2], [0, 1, dt], [0, 0, 1]], np.ones(6))
        spread = [[dt**4 / 20, dt**3 / 8, dt**2 / 6], [dt**3 / 8, dt**2 / 3, dt / 2], [dt**2 / 6, dt / 2, 1]]
        Q[MOTION, MOTION] = _per_axis(spread, dt * (self._jerk + LEAST_JERK))
        Q[IMU_ERRORS, IMU_ERRORS] = np.diag(dt * IMU_DRIFT)
        self.x = F @ self.x
        turn = self._absorb_angle()
        F[ANGLE, ANGLE] = turn.T
        self.P = F @ self.P @ F.T + Q

    def brake(self, t_us: int) -> None:
        """Moves the state on while its velocity dies away, so that a blind prediction cannot run off."""
        fading = np.exp((self.t_us - t_us) * 1e-6 / BRAKING_S)
        self.forget(ACCELERATIONS)
        self.P[TWIST, TWIST] += np.diag(self.x[TWIST] ** 2 * (1 - fading**2))
        self.x[TWIST] *= fading
        self.predict(t_us)

    def rest(self, t_us: int) -> None:
        """Stands still until `t_us`, ready to move off."""
        self.forget(slice(TWIST.start, ACCELERATIONS.stop))
        self.P[TWIST, TWIST] = REST_SIGMA**2 * np.eye(6)
        self.t_us = t_us

    def update(self, H: Array, innovation: Array, noise: Array) -> None:
        """A measurement with Jacobian `H` and covariance `noise`."""
        PH = self.P @ H.T
        gain = np.linalg.solve(H @ PH + noise, PH.T).T
        self.correct(gain @ innovation, self.P - gain @ PH.T)

    def correct(self, step: Array, P: Array) -> None:
        """Adds an error state and takes on its covariance."""
        self.x, self.P = self.x + step, (P + P.T) / 2
        self._corrected += step[ACCELERATIONS]
        self._absorb_angle()

    def loosen(self, part: slice, sigma: Array | float) -> None:
        """Adds uncertainty to part of the state."""
        self.P[part, part] += np.eye(part.stop - part.start) * np.square(sigma)

    def forget(self, part: slice) -> None:
        """Returns part of the state to zero and to its first uncertainty."""
        self.x[part] = self.P[part] = self.P[:, part] = 0
        self.P[part, part] = np.diag(START_SIGMA[part] ** 2)

    def _absorb_angle(self) -> Array:
        turn = rotation(self.x[ANGLE])
        self.R, self.x[ANGLE] = self.R @ turn, 0
        return turn


def _per_axis(coupling: list[list[float]], scales: Array) -> Array:
    """The 18x18 matrix that couples pose, twist and accelerations alike on each of the six axes."""
    return (np.array(coupling)[:, None, :, None] * np.diag(scales)[:, None]).reshape(18, 18)
