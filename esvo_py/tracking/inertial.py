"""Feeds the IMU to the filter, for as long as it agrees with the cameras."""

import math

import numpy as np

from esvo_py.data import Array, Finding
from esvo_py.rig import Rig
from esvo_py.tracking import filter as f
from esvo_py.tracking import kalman
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.imu_model import LEAST_NOISE, integrate, linearise

G = 9.81
TRIAL_SLICES, LONGEST_TRIAL_SLICES = 50, 3000
GATE = 40.0  # on the squared normalised innovation of six values
SPIKE = np.repeat([1.0, 10.0], 3)
MOST_PROTEST = 6.0  # the cameras' mean surprise; it is about 1 with a sound IMU
LARGEST_BIAS = np.repeat([0.15, 1.5], 3)
FLIPS = np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])  # drivers differ in the signs of the axes
CALM = 0.03  # rad/s
TURNING = 0.15
SILENT_US = 200_000


class Inertial:
    """The samples of a slice are integrated into one mean turn rate and one mean force, and measured as such.

    The IMU starts on trial, where it is only compared with what the cameras saw, and goes back there when it disagrees.
    """

    def __init__(self, rig: Rig) -> None:
        self._mounted = rig.T_left_imu is not None
        T_left_imu = np.eye(4) if rig.T_left_imu is None else rig.T_left_imu
        T_rect_imu = rig.rectified.T_left_rect.T @ T_left_imu
        self._R, self._lever = T_rect_imu[:3, :3].copy(), T_rect_imu[:3, 3].copy()
        self._noise, self._recent = 100 * LEAST_NOISE, np.full((2, 6), np.nan)
        self._trial: list[Array] = []
        self._trial_slices, self._surprises, self._protest, self._last_us = TRIAL_SLICES, 0, 0.0, 0
        self.in_use, self._failed_trials = False, 0
        self.finding: Finding | None = None

    def up(self, samples: Array) -> Array | None:
        """The direction against gravity in the camera's frame, if the samples could be those of a calm rig."""
        if not (self._mounted and len(samples)):
            return None
        force = self._R @ samples["accel"].mean(0)
        return force if abs(np.linalg.norm(force) - G) < 0.3 * G else None

    def turning(self, motion: MotionFilter, samples: Array) -> bool:
        """Whether a trusted gyroscope says, in every sample, that the rig is not at rest."""
        rates = samples["gyro"] @ self._R.T - motion.x[f.GYRO_BIAS]
        return self.in_use and len(rates) > 1 and bool((np.linalg.norm(rates, axis=1) > TURNING).all())

    def restart(self) -> None:
        """Goes back on trial, for a new filter that knows neither biases nor gravity."""
        self.in_use, self._trial = False, []

    def update(self, motion: MotionFilter, samples: Array, seeing: bool) -> None:
        """Takes one slice's samples. `seeing` says that the cameras are keeping the filter right."""
        t_us = motion.t_us
        if not len(samples):
            if self.in_use and t_us - self._last_us > SILENT_US:
                self._set_aside("imu_stopped", "the IMU fell silent; check its driver and its cable")
            return
        if not self._mounted:
            self._set_aside(
                "imu_unmounted", "the IMU is not used; give a calibration that has its mounting (T_cam_imu)"
            )
            return
        self._last_us = t_us
        reading, later_s = integrate(samples, t_us, self._R, self._recent, self._noise)
        if self.in_use:
            self._measure(motion, reading, later_s, len(samples))
        elif seeing:
            self._try_out(motion, reading)

    def _measure(self, motion: MotionFilter, reading: Array, later_s: float, samples: int) -> None:
        sigma = np.sqrt((self._noise + LEAST_NOISE) / samples)
        rows, P = linearise(motion.x, motion.R, self._lever, reading, later_s, sigma), motion.P.copy()
        step, surprise = kalman.condition(P, rows)

        # One surprising reading is a spike. Several in a row are a knock that the filter did not expect.
        self._surprises = self._surprises + 1 if surprise > GATE else 0
        if not self._surprises:
            motion.correct(step, P)
        elif ((miss := np.abs(rows[:, -1] * sigma)) > SPIKE).any():
            self.finding = Finding("imu_spikes", "single IMU samples are far off and are left out; check its cable")
        elif self._surprises > 1:
            motion.loosen(f.RATE, miss[:3])
            motion.loosen(f.ACCELERATION, miss[3:].max())
            motion.correct(kalman.condition(motion.P, rows)[0], motion.P)

        surprise = motion.surprise / (1 + math.hypot(*reading[:3]))  # a sound IMU also surprises more in fast turns
        self._protest += 0.05 * (min(surprise, 3 * MOST_PROTEST) - self._protest)
        biased = (np.abs(motion.x[f.GYRO_BIAS.start : f.ACCEL_BIAS.stop]) > LARGEST_BIAS).any()
        if biased or self._protest > MOST_PROTEST or self._surprises > TRIAL_SLICES // 2:
            self._set_aside("imu_disagrees", "the IMU disagreed with the cameras and was set aside; check its axes")
            self._trial_slices = min(8 * self._trial_slices, LONGEST_TRIAL_SLICES)
            motion.loosen(f.MOTION, np.repeat([0.005, 0.002, 0.1, 0.05, 1, 1], 3))

    def _try_out(self, motion: MotionFilter, reading: Array) -> None:
        self._trial.append(np.concatenate([reading, motion.x[f.RATE]]))
        if len(self._trial) < self._trial_slices:
            return
        gyro, accel, seen = np.split(np.array(self._trial), 3, axis=1)
        self._trial = []
        turned, miss = (np.median(np.linalg.norm(v, axis=1)) for v in (seen, gyro - seen))
        force = np.median(np.linalg.norm(accel, axis=1))
        flipped = np.linalg.norm(FLIPS * gyro.mean(0) - seen.mean(0), axis=1)
        contradicted = miss > 0.06 + 0.2 * turned or flipped[0] > CALM + 2 * flipped.min()
        self._failed_trials = self._failed_trials + 1 if contradicted else 0
        if not G / 3 < force < 3 * G:  # a racing drone does pull 2 g
            self._set_aside("imu_units", f"the IMU was set aside: it reads {force:.3g} for gravity; it must give m/s²")
        elif self._failed_trials > 1:  # once may be the fault of a young map
            cause = "it must give rad/s" if miss > 10 * turned else "check its axes against the calibration"
            self._set_aside("imu_disagrees", f"the IMU was set aside: it does not turn as the cameras do; {cause}")
        elif not contradicted and (flipped.argmin() == 0 or turned < CALM):
            self.in_use, self._surprises, self._protest = True, 0, 0.0
            motion.forget(f.IMU_ERRORS)
            motion.x[f.GRAVITY] = -motion.R @ accel.mean(0)

    def _set_aside(self, kind: str, message: str) -> None:
        self.in_use, self.finding = False, Finding(kind, message)
