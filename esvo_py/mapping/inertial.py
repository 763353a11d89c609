"""The IMU's part in the bundle adjustment: its states, its factors, and the verdict on whether it is right."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from esvo_py.calibration.baseline import BaselineCheck
from esvo_py.calibration.imu import NAMED_DELAY_S, ImuCheck, delay_findings
from esvo_py.data import Array, Finding, ImuEstimate
from esvo_py.mapping import states as s
from esvo_py.mapping.preintegration import POSITION, ROTATION, VELOCITY, Preintegrated, preintegrate
from esvo_py.mapping.prior import Prior
from esvo_py.numerics.edges import is_distant
from esvo_py.numerics.geometry import rotation, rotation_vector, skew, transform
from esvo_py.numerics.imu import DISTANT_GYRO_BIAS_SIGMA, GYRO_BIAS_SIGMA, G, ImuStream
from esvo_py.rig import Rig

KEPT_US = 12_000_000  # of samples: the longest blind stretch that a factor bridges
LONGEST_HOLE_US = 45_000  # between two samples; a frame that was never received leaves a longer one

# What is known of the states at the start: m/s², rad, m/s², s.
ACCEL_BIAS_SIGMA, MOUNTING_SIGMA, GRAVITY_SIGMA, DELAY_SIGMA = 0.1, 0.01, 2.0, 0.01
# How far they drift in a second, for a cheap MEMS sensor that warms up.
GYRO_BIAS_WALK, ACCEL_BIAS_WALK, DELAY_WALK = 3e-4, 5e-3, 1e-4
REST_SIGMA = np.repeat([0.003, 0.05, 0.03], 3)  # of gyro bias, gravity and velocity, by a second of a cheap IMU
GRAVITY_NORM_SIGMA = 0.02  # m/s², over the Earth
POSE_JITTER_PX = 0.1  # a keyframe's pose is its events' mean, which is this far from the pose at its own time

GATE = 40.0  # on a factor's normalised innovation squared, which has six degrees of freedom
STRIKES = 3  # a factor beyond the gate is one, and each within it takes a third of one away
PROVEN_STRIKE = 0.25  # against an IMU that has proven itself, a passer-by is the likelier cause
PROVEN_FACTORS = 20  # in a row, before gravity is believed for good

SET_ASIDE = Finding(
    "imu_disagrees",
    "the IMU and the cameras disagree, and the IMU is set aside until they agree again: its mounting (T_cam_imu) or "
    "its clock may be wrong, or the cameras may be following something that moves",
)


class Waypoint(NamedTuple):
    """One end of an IMU factor."""

    t_us: int
    T_world_rect: Array
    twist: Array  # in the rectified frame
    states: Array = s.POSES[:0]  # the indices of its pose, if it is a keyframe


class InertialStates:
    """Velocity, biases, gravity, and the IMU's mounting and delay.

    A factor is linear in all of them but for small angles, so it goes into the prior at once, and only the newest
    velocity and biases need to be kept.
    """

    def __init__(self, rig: Rig, prior: Prior) -> None:
        self._prior, self._pinhole = prior, rig.rectified.pinhole
        self._stream, self._rows = ImuStream(), [np.empty((0, 7))]
        self._check, self._baseline = ImuCheck(rig), BaselineCheck(rig.baseline_m)
        T_rect_imu = rig.rectified.T_left_rect.T @ (np.eye(4) if rig.T_left_imu is None else rig.T_left_imu)
        self._R_rect_imu, self._lever = T_rect_imu[:3, :3].copy(), T_rect_imu[:3, 3].copy()
        self._x = np.zeros(s.SIZE)  # only the inertial entries are used, and the mounting's stay zero
        self._velocities = s.VELOCITY_A, s.VELOCITY_B  # of the keyframe before the newest, and of the newest
        self._trusted, self._started, self._chained = rig.T_left_imu is not None, False, False
        self._strikes, self._agreed, self._mounting_sigma = 0.0, 0, MOUNTING_SIGMA
        self._on_probation = True  # until it has agreed for a while, or has had to start the run amid moving things
        self._suspect = False  # its last factor was doubtful so early that the tracker should do without it for now
        self._at_rest: Array | None = None
        self._newest: Waypoint | None = None
        self._proven_gravity: Array | None = None

    def add_samples(self, samples: Array) -> None:
        """Takes IMU records on the cameras' clock."""
        self._rows.append(self._stream.clean(samples))
        if len(self._rows) > 100:
            self._samples()

    def start_from_rest(self, gyro_bias: Array, gravity: Array) -> None:
        """Takes what the IMU read at a rest just before the first keyframe. The tracker's velocity is then sound."""
        self._at_rest, self._on_probation = np.concatenate([gyro_bias, gravity]), False

    def estimate(self, covariance: Array, now: Waypoint | None) -> ImuEstimate:
        """For the tracker. `covariance` is that of the window's states, and `now` a pose soon after a new keyframe."""
        states, errors, velocity = None, np.r_[s.GYRO_BIAS, s.ACCEL_BIAS, s.GRAVITY], self._velocities[1]
        shared = np.eye(12)
        if now and self._chained and self._newest and (rows := self._between(self._newest, now)) is not None:
            gained = self._newest.T_world_rect[:3, :3] @ self._preintegrate(rows, self._newest, now).velocity
            gained += self._x[s.GRAVITY] * (now.t_us - self._newest.t_us) * 1e-6
            states = np.r_[self._x[velocity] + gained - self._imu_velocity(now), self._x[errors]]
            # The tracker takes the mounting and the keyframe's attitude as they are, so condition on them.
            wanted = np.r_[velocity, errors, s.MOUNTING, self._newest.states[3:]]
            shared = np.linalg.inv(np.linalg.inv(covariance[np.ix_(wanted, wanted)])[:12, :12])
        usable, delay_s = self._trusted and not self._suspect, float(self._x[s.IMU_DELAY[0]])
        return ImuEstimate(usable, self._R_rect_imu, delay_s, states, shared, self.up, self.in_question)

    def calibrated(self, rig: Rig) -> Rig:
        """The rig with the IMU's mounting and delay as they are estimated, unless the IMU is set aside."""
        if not self._trusted:
            return rig
        T_left_imu = rig.rectified.T_left_rect @ transform(self._R_rect_imu, self._lever)
        return replace(rig, T_left_imu=T_left_imu, imu_shift_s=rig.imu_shift_s + float(self._x[s.IMU_DELAY[0]]))

    @property
    def trusted(self) -> bool:
        """False while the mounting is unknown, or the cameras contradict the IMU."""
        return self._trusted

    @property
    def in_question(self) -> bool:
        """Whether it is in use, but has yet to prove itself or has just been contradicted."""
        return self._started and (self._on_probation or self._strikes > 0)

    @property
    def up(self) -> Array | None:
        """The unit vector against gravity in the world, if it is known."""
        gravity = self._x[s.GRAVITY] if self._started and self._agreed else self._proven_gravity
        return None if gravity is None else -gravity / np.linalg.norm(gravity)

    @property
    def findings(self) -> list[Finding]:
        """What has been wrong with the IMU's calibration."""
        found = self._check.findings + self._baseline.findings
        found += delay_findings(float(self._x[s.IMU_DELAY[0]])) if self._trusted else []
        return [SET_ASIDE] if self._strikes >= STRIKES and not (found or self._trusted) else found

    def factor(self, before: Waypoint, after: Waypoint, depth_m: float) -> Array | None:
        """Nine rows of unit variance that tie two keyframes together, or None if the IMU has nothing to say."""
        self._velocities = self._velocities[::-1]
        self._prior.restart(self._velocities[1])
        chained, self._chained = self._chained, False
        if (rows := self._between(before, after)) is None:
            return None
        self._check.add(before.t_us, after.t_us, before.T_world_rect[:3, :3].T @ after.T_world_rect[:3, :3])
        if self._check.believed:
            T_before, T_after = (w.T_world_rect @ transform(np.eye(3), self._lever) for w in (before, after))
            sums = self._preintegrate(rows, before, after)
            self._baseline.add(
                (before.t_us, after.t_us), np.linalg.solve(T_before, T_after), sums, self._x[s.ACCEL_BIAS]
            )
        if self._baseline.findings:  # the IMU is right, but not in the units of the map
            self._trusted = self._started = False
            return None
        if not self._trusted:
            self._reconsider(self._samples())
            return None
        force = before.T_world_rect[:3, :3] @ self._R_rect_imu @ rows[:, 4:].mean(0)
        if not self._started and not self._start(force, is_distant(1 / depth_m, self._pinhole)):
            return None
        span_s, drifting = (after.t_us - before.t_us) * 1e-6, np.r_[s.GYRO_BIAS, s.ACCEL_BIAS, s.IMU_DELAY]
        self._prior.diffuse(drifting, span_s * np.repeat([GYRO_BIAS_WALK, ACCEL_BIAS_WALK, DELAY_WALK], (3, 3, 1)) ** 2)
        for waypoint, velocity in list(zip((before, after), self._velocities))[chained:]:
            self._x[velocity] = self._imu_velocity(waypoint)
        if self._at_rest is not None:
            self._prior.add(self._rest_rows(self._at_rest, before))
            self._at_rest = None
        return self.linearise(before, after, rows, depth_m)

    def linearise(self, before: Waypoint, after: Waypoint, rows: Array, depth_m: float) -> Array:
        """The factor of these samples at the present estimate. A row is a Jacobian, then measured less predicted."""
        x, biases = self._x, np.r_[s.GYRO_BIAS, s.ACCEL_BIAS]
        sums = self._preintegrate(rows, before, after)
        (R0, p0), (R1, p1) = ((w.T_world_rect[:3, :3], w.T_world_rect[:3] @ (*self._lever, 1)) for w in (before, after))
        (v0, v1), dt, g, eye = self._velocities, (after.t_us - before.t_us) * 1e-6, x[s.GRAVITY], np.eye(3)

        J = np.zeros((9, s.SIZE + 1))
        J[ROTATION, -1] = rotation_vector(R1.T @ R0 @ sums.R)
        J[VELOCITY, -1] = R0 @ sums.velocity - (x[v1] - x[v0] - g * dt)
        J[POSITION, -1] = R0 @ sums.position - (p1 - p0 - x[v0] * dt - g * dt * dt / 2)
        J[ROTATION, before.states[3:]], J[ROTATION, after.states[3:]] = -R1.T @ R0, eye
        J[VELOCITY, before.states[3:]] = R0 @ skew(sums.velocity)
        J[POSITION, before.states] = np.hstack([-R0, R0 @ skew(sums.position + self._lever)])
        J[POSITION, after.states] = np.hstack([R1, -R1 @ skew(self._lever)])
        J[VELOCITY, v0], J[VELOCITY, v1], J[POSITION, v0] = -eye, eye, -dt * eye
        J[VELOCITY, s.GRAVITY], J[POSITION, s.GRAVITY] = -dt * eye, -dt * dt / 2 * eye
        by_imu = sums.jacobian
        J[:, np.r_[biases, s.MOUNTING]] = -np.vstack([by_imu[ROTATION], R0 @ by_imu[VELOCITY], R0 @ by_imu[POSITION]])
        # With more delay, the samples are those of slightly earlier poses. The twists say which, free of IMU noise.
        J[:, s.IMU_DELAY[0]] = -J[:, before.states] @ before.twist - J[:, after.states] @ after.twist

        jitter = POSE_JITTER_PX / self._pinhole[0] * np.repeat([1, 0, depth_m], 3)
        return np.linalg.solve(np.linalg.cholesky(sums.covariance + np.diag(jitter**2)), J)

    def gravity_row(self) -> Array:
        """The measurement that gravity's strength is G. It is not linear, so it stays out of the prior."""
        row, strength = np.zeros(s.SIZE + 1), np.linalg.norm(self._x[s.GRAVITY])
        if self._started:
            row[s.GRAVITY], row[-1] = self._x[s.GRAVITY] / strength, G - strength
        return row / GRAVITY_NORM_SIGMA

    def judge(self, nis: float, nothing_moves: bool) -> bool:
        """Whether to use the last factor, given its normalised innovation squared.

        An IMU that has hardly agreed yet gets no second chance, unless moving things may have misled the cameras.
        """
        untried = self._on_probation and self._agreed < PROVEN_FACTORS // 2
        self._chained, self._suspect = nis < GATE, untried and nothing_moves and nis > GATE / 2
        if self._chained:
            self._strikes, self._agreed = max(self._strikes - 1 / 3, 0), self._agreed + 1
        else:
            self._strikes += STRIKES if nothing_moves and untried else 1 if self._on_probation else PROVEN_STRIKE
        if self._strikes >= STRIKES:
            self._trusted = self._started = False
        elif self._agreed >= PROVEN_FACTORS and not self._strikes:
            self._proven_gravity, self._on_probation = self._x[s.GRAVITY], False
        return self._chained

    def take(self, step: Array, newest: Waypoint) -> None:
        """Moves the states. `newest` is the newest keyframe after the same step."""
        self._newest = newest
        self._x[s.INERTIAL] += step[s.INERTIAL]
        if abs(self._x[s.IMU_DELAY[0]]) > NAMED_DELAY_S:  # so far out, its prior and its first factors were wrong
            self._prior.diffuse(s.IMU_DELAY, step[s.IMU_DELAY[0]] ** 2 + 1e-12)
        self._R_rect_imu = rotation(self._x[s.MOUNTING]) @ self._R_rect_imu
        self._x[s.MOUNTING] = 0

    def _start(self, force: Array, distant: bool) -> bool:
        """Forgets the IMU's errors. The mean force in the world is a first guess of gravity."""
        self._started = bool(G / 3 < np.linalg.norm(force) < 3 * G)
        if self._started:
            self._x[s.GYRO_BIAS] = self._x[s.ACCEL_BIAS] = self._strikes = self._agreed = 0
            self._x[s.GRAVITY] = -G * force / np.linalg.norm(force)
            gyro_sigma = DISTANT_GYRO_BIAS_SIGMA if distant else GYRO_BIAS_SIGMA
            sigma = np.inf, np.inf, gyro_sigma, ACCEL_BIAS_SIGMA, self._mounting_sigma, GRAVITY_SIGMA
            self._prior.restart(s.INERTIAL, np.append(np.repeat(sigma, 3), DELAY_SIGMA))
        return self._started

    def _rest_rows(self, at_rest: Array, first: Waypoint) -> Array:
        rows = np.zeros((9, s.SIZE + 1))
        rows[np.arange(9), np.r_[s.GYRO_BIAS, s.GRAVITY, self._velocities[0]]] = 1
        rows[3:6, s.ACCEL_BIAS] = -first.T_world_rect[:3, :3]  # at rest it passes for gravity
        rows[:6, -1] = at_rest - self._x[np.r_[s.GYRO_BIAS, s.GRAVITY]]
        return rows / REST_SIGMA[:, None]

    def _reconsider(self, samples: Array) -> None:
        """An IMU that was set aside comes back once some mounting and delay explain how the cameras turn."""
        if fit := self._check.fit(samples, self._R_rect_imu):
            self._R_rect_imu, self._x[s.IMU_DELAY], self._trusted = fit.R_rect_imu, fit.delay_s, True
            self._mounting_sigma = max(fit.sigma_rad, MOUNTING_SIGMA)

    def _span_us(self, before: Waypoint, after: Waypoint) -> tuple[float, float]:
        delay_us = 1e6 * float(self._x[s.IMU_DELAY[0]])
        return before.t_us + delay_us, after.t_us + delay_us

    def _between(self, before: Waypoint, after: Waypoint) -> Array | None:
        """The samples that cover the time between, or None if they have a hole."""
        samples = self._samples()
        first, last = samples[:, 0].searchsorted(self._span_us(before, after))
        rows = samples[max(first - 1, 0) : last + 1]
        covered = 0 < first < last < len(samples) and np.diff(rows[:, 0]).max() <= LONGEST_HOLE_US
        return rows if covered else None

    def _preintegrate(self, rows: Array, before: Waypoint, after: Waypoint) -> Preintegrated:
        biases = self._x[np.r_[s.GYRO_BIAS, s.ACCEL_BIAS]]
        return preintegrate(rows, self._span_us(before, after), self._R_rect_imu, biases, self._stream.variance)

    def _imu_velocity(self, waypoint: Waypoint) -> Array:
        return waypoint.T_world_rect[:3, :3] @ (waypoint.twist[:3] + skew(waypoint.twist[3:]) @ self._lever)

    def _samples(self) -> Array:
        rows = np.concatenate(self._rows)
        self._rows = [rows[rows[:, 0].searchsorted(rows[-1, 0] - KEPT_US) :] if len(rows) else rows]
        return self._rows[0]
