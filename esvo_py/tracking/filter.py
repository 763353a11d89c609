"""An error-state Kalman filter over the rectified left camera's motion and the IMU's errors.

Accelerations are part of the state, so the IMU is one more measurement and the filter runs the same without it.
"""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import transform
from esvo_py.tracking import jerk, kalman

POSITION, ANGLE, VELOCITY, RATE, ACCELERATION, ANGULAR_ACCELERATION, GYRO_BIAS, ACCEL_BIAS, GRAVITY = (
    slice(start, start + 3) for start in range(0, kalman.SIZE, 3)
)
POSE, TWIST, ACCELERATIONS, MOTION, IMU_ERRORS = slice(0, 6), slice(6, 12), slice(12, 18), slice(0, 18), slice(18, 27)

# rad/s. It may be larger, as bundle adjustment then finds; allowing for that here would let a travel pass for a turn.
USUAL_GYRO_BIAS = 0.04
# In the state's order and SI units: brisk motion, a cheap IMU's biases, and gravity in any direction.
START_SIGMA = np.repeat([0, 0, 0, 0, 2.0, 2.0, USUAL_GYRO_BIAS, 0.1, 10.0], 3)
IMU_DRIFT = np.repeat([3e-4, 5e-3, 5e-3], 3) ** 2  # a second; more than an IMU's own, since the odom frame drifts too

BRAKING_S = 0.4  # the time constant of a blind prediction's velocity; a hand or a drone changes course within it
REST_SIGMA = 0.04  # m/s and rad/s: the speed that a camera may have reached when its events first show


class MotionFilter:
    """Jerk is white noise, whose strength adapts to the motion."""

    def __init__(self, T_odom_rect: Array, t_us: int, sigma: Array) -> None:
        """`sigma` is the uncertainty of position, angle, velocity and turn rate."""
        self.R, self.t_us = T_odom_rect[:3, :3].copy(), t_us
        self.x = np.zeros(kalman.SIZE)  # the ANGLE part stays zero; R holds the attitude
        self.x[POSITION] = T_odom_rect[:3, 3]
        self.P = np.diag(START_SIGMA**2)
        self.loosen(slice(POSE.start, TWIST.stop), np.repeat(sigma, 3))
        self.nis = 0.0  # the normalised innovation squared of the cameras' last pose
        self.gyro_bias_sigma = USUAL_GYRO_BIAS
        self.knows_gravity = False  # whether the IMU's errors have been started
        self._jerk = jerk.initial()

    @classmethod
    def resting(cls, T_odom_rect: Array, t_us: int, reading: Array, sigma: Array) -> "MotionFilter":
        """A rig at rest, whose IMU's mean reading in the rectified frame then gives the gyro bias and gravity."""
        motion = cls(T_odom_rect, t_us, np.array([0, 0, REST_SIGMA / 10, REST_SIGMA / 10]))
        motion.x[GYRO_BIAS], motion.x[GRAVITY], motion.knows_gravity = reading[:3], -motion.R @ reading[3:], True
        motion.P[IMU_ERRORS, IMU_ERRORS] = np.diag(np.repeat([sigma[:3].max(), 0, sigma[3:].max()], 3) ** 2)
        return motion

    def __copy__(self) -> "MotionFilter":
        twin = object.__new__(MotionFilter)
        twin.__dict__ = vars(self) | {"R": self.R.copy(), "x": self.x.copy(), "P": self.P.copy()}
        twin._jerk = self._jerk.copy()
        return twin

    @property
    def T_odom_rect(self) -> Array:
        """The pose."""
        return transform(self.R, self.x[POSITION])

    @property
    def twist(self) -> Array:
        """Linear and angular velocity in the camera's frame."""
        twist = self.x[TWIST].copy()
        twist[:3] = self.x[VELOCITY].dot(self.R)
        return twist

    @property
    def speed(self) -> float:
        """The length of the velocity."""
        return math.hypot(*self.x[VELOCITY].tolist())

    @property
    def speed_sigma(self) -> float:
        """The standard deviation of the velocity, over all three axes."""
        return math.sqrt(sum(self.P.diagonal()[VELOCITY].tolist()))

    @property
    def pose_covariance(self) -> Array:
        """Of position and rotation, both about odom's axes."""
        axes = np.eye(6)
        axes[ANGLE, ANGLE] = self.R
        return axes @ self.P[POSE, POSE] @ axes.T

    def continue_from(self, other: "MotionFilter") -> None:
        """Takes all but the pose from a filter of a slightly later time."""
        rest, dt = slice(POSE.stop, None), (other.t_us - self.t_us) * 1e-6
        self.x[rest], self.P[rest, rest] = other.x[rest], other.P[rest, rest]
        self.x[TWIST] -= dt * other.x[ACCELERATIONS]
        self.knows_gravity, self._jerk = other.knows_gravity, other._jerk.copy()

    def start_imu(self, reading: Array) -> None:
        """Starts the IMU's errors afresh. The force of this reading, in the rectified frame, is taken for gravity."""
        self.forget(IMU_ERRORS)
        self.P[GYRO_BIAS, GYRO_BIAS] = np.eye(3) * self.gyro_bias_sigma**2
        self.x[GRAVITY], self.knows_gravity = -self.R @ reading[3:], True

    def skip(self, t_us: int) -> None:
        """Stands at `t_us` after a time of which nothing is known, in which the rig may have kept its speed."""
        dt, sigma = (t_us - self.t_us) * 1e-6, np.linalg.norm(self.x[TWIST].reshape(2, 3), axis=1).repeat(3)
        self.rest(t_us)
        self.loosen(POSE, sigma * dt)
        self.knows_gravity = False

    def predict(self, t_us: int) -> None:
        """Moves the state on at its accelerations."""
        dt, self.t_us = (t_us - self.t_us) * 1e-6, t_us
        (densities, fading), self.nis = jerk.adapt(self._jerk, self.x, dt, self.nis, self.knows_gravity), 0.0
        kalman.propagate(self.x, self.R, self.P, dt, fading, densities, IMU_DRIFT)

    def brake(self, t_us: int) -> None:
        """Moves the state on while its velocity dies away, so that a blind prediction cannot run off."""
        fading = math.exp((self.t_us - t_us) * 1e-6 / BRAKING_S)
        self.forget(ACCELERATIONS)
        self.loosen(TWIST, self.x[TWIST] * math.sqrt(1 - fading**2))
        self.x[TWIST] *= fading
        self.predict(t_us)

    def rest(self, t_us: int, sigma: float = REST_SIGMA) -> None:
        """Stands still until `t_us`, ready to move off."""
        self.forget(slice(TWIST.start, ACCELERATIONS.stop))
        self.loosen(TWIST, sigma)
        self.t_us = t_us

    def leave_rest(self, t_us: int, reading: Array, sigma: Array) -> None:
        """Goes back to a rest that ended at `t_us`, where the IMU read only its errors and gravity."""
        self.rest(t_us, REST_SIGMA / 10)
        rows = np.zeros((6, kalman.SIZE + 1))
        rows[:, GYRO_BIAS.start : ACCEL_BIAS.stop], rows[3:, GRAVITY] = np.eye(6), -self.R.T
        rows[:, -1] = reading - rows[:, :-1] @ self.x
        self.correct(kalman.condition(self.P, rows / sigma[:, None])[0], self.P)

    def correct(self, step: Array, P: Array) -> None:
        """Adds a step to the state, and takes on the covariance that goes with it."""
        kalman.take_step(self.x, self.R, step)
        self.P = P

    def loosen(self, part: slice, sigma: Array | float) -> None:
        """Adds uncertainty to part of the state."""
        self.P[part, part] += np.eye(part.stop - part.start) * np.square(sigma)

    def forget(self, part: slice) -> None:
        """Returns part of the state to zero and to its first uncertainty."""
        self.replace(part, 0.0, np.diag(START_SIGMA[part] ** 2))

    def replace(self, part: slice, values: Array | float, covariance: Array) -> None:
        """Sets part of the state to an estimate from elsewhere."""
        self.P[part] = self.P[:, part] = 0
        self.x[part], self.P[part, part] = values, covariance
