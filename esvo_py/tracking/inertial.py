"""Feeds the IMU to the tracker's filter. The mapper calibrates it, and says whether it is to be trusted."""

from typing import NamedTuple

import numpy as np

from esvo_py.data import SLICE_US, Array, Finding, ImuEstimate, Slice
from esvo_py.numerics.imu import G, ImuStream
from esvo_py.rig import Rig
from esvo_py.tracking import filter as f
from esvo_py.tracking import imu_model, kalman
from esvo_py.tracking.filter import MotionFilter

SILENT_US = 200_000  # longer than any driver holds its samples back
FURTHEST_US = 40_000  # from a reading to the filter's time; the motion model does not reach further
FORCE_MEMORY = 0.02  # from slice to slice, of the mean strength of the specific force
LEAST_SPEED_SIGMA = 0.01  # m/s, of the mapper's velocity, which is some slices old when it arrives


class Reading(NamedTuple):
    """The mean of one slice's samples."""

    t_us: float  # as the IMU stamped it
    values: Array  # rate of turn and specific force, in the IMU's axes
    sigma: Array


class Inertial:
    """Each slice's samples are one measurement of the filter's rate of turn and acceleration."""

    def __init__(self, rig: Rig) -> None:
        T_rect_imu = rig.rectified.T_left_rect.T @ (np.eye(4) if rig.T_left_imu is None else rig.T_left_imu)
        self._lever, self._stream = T_rect_imu[:3, 3].copy(), ImuStream()
        self._turn, self._delay_us = np.kron(np.eye(2), T_rect_imu[:3, :3]), 0.0  # into the rectified frame
        self._trusted, self._heard, self._heard_us = rig.T_left_imu is not None, False, 0
        self._force, self._readings = 0.0, 0
        self._early = np.empty((0, 7))  # samples of an IMU whose clock is behind, whose moment is yet to come
        self._findings: dict[str, Finding] = {}

    @property
    def in_use(self) -> bool:
        """Whether there is an IMU that is sending, in the right units, and not contradicted."""
        return self._trusted and self._heard and G / 3 < self._force < 3 * G  # a racing drone does pull 2 g

    @property
    def findings(self) -> list[Finding]:
        """What has been wrong with the samples."""
        if self._stream.spikes > 2:
            self._name("imu_spikes", "single IMU samples are far off and are left out; check its cable")
        return list(self._findings.values())

    def read(self, piece: Slice) -> Reading | None:
        """Call once for each slice, in order."""
        rows = self._stream.clean(piece.imu)
        if self._delay_us < -SLICE_US or len(self._early):
            rows = np.concatenate([self._early, rows])
            rows, self._early = np.split(rows, [rows[:, 0].searchsorted(piece.t_us + self._delay_us)])
        if not len(rows):
            if self._heard and piece.t_us - self._heard_us > SILENT_US:
                self._heard = False
                self._name("imu_stopped", "the IMU fell silent; check its driver and its cable")
            return None
        t_us, values, sigma, force = imu_model.average(rows, self._stream.variance)
        self._heard, self._heard_us, self._readings = True, piece.t_us, self._readings + 1
        self._force += max(FORCE_MEMORY, 1 / self._readings) * (force - self._force)
        if self._readings * FORCE_MEMORY > 1 and not G / 3 < self._force < 3 * G:
            self._name("imu_units", f"the IMU was set aside: it reads {self._force:.3g} for gravity; it must give m/s²")
        return Reading(t_us, values, sigma)

    def in_camera(self, values: Array) -> Array:
        """A reading's values in the rectified frame."""
        return self._turn @ values

    def follow(self, estimate: ImuEstimate, motion: MotionFilter, R_odom_world: Array) -> None:
        """Takes on the mapper's calibration, and its biases and gravity as one more measurement."""
        self._delay_us = estimate.delay_s * 1e6
        self._trusted = estimate.trusted and self._delay_us < FURTHEST_US  # later samples come after their poses
        self._turn[:3, :3] = self._turn[3:, 3:] = estimate.R_rect_imu
        motion.knows_gravity &= self._trusted
        if motion.knows_gravity and estimate.states is not None:
            axes = np.eye(9)
            axes[6:, 6:] = R_odom_world
            motion.replace(f.IMU_ERRORS, axes @ estimate.states[3:], axes @ estimate.covariance[3:, 3:] @ axes.T)
            # The filter takes its map as exact, so it is too sure of its velocity: a difference is its own error.
            difference, rows = R_odom_world @ estimate.states[:3], np.zeros((3, kalman.SIZE + 1))
            motion.loosen(f.VELOCITY, difference)
            rows[:, f.VELOCITY], rows[:, -1] = np.eye(3), difference
            rows /= np.sqrt(estimate.covariance[:3, :3].trace() / 3 + LEAST_SPEED_SIGMA**2)
            motion.correct(kalman.condition(motion.P, rows)[0], motion.P)

    def update(self, motion: MotionFilter, reading: Reading | None) -> None:
        """Corrects the filter with a reading of about its own time."""
        if reading is None or not self.in_use:
            return
        if abs(later_us := reading.t_us - self._delay_us - motion.t_us) > FURTHEST_US:
            return
        if not motion.knows_gravity:
            motion.start_imu(self.in_camera(reading.values))
        mounting = self._turn, self._lever
        imu_model.update(motion.x, motion.R, motion.P, mounting, reading.values, reading.sigma, later_us * 1e-6)

    def _name(self, kind: str, message: str) -> None:
        self._findings.setdefault(kind, Finding(kind, message))
