"""The IMU's part in the batch adjustment: a pre-integrated factor from each keyframe to the next."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.transform import Rotation

from esvo_py.calibration.imu import ImuCheck
from esvo_py.calibration.targetless import parameters as p
from esvo_py.calibration.targetless.edge_factors import sparse_rows, student_t
from esvo_py.calibration.targetless.tracks import Tracks
from esvo_py.data import Array
from esvo_py.mapping import inertial
from esvo_py.mapping.preintegration import preintegrate
from esvo_py.numerics.geometry import rotation_vector, transform
from esvo_py.numerics.imu import GYRO_BIAS_SIGMA, G, ImuStream
from esvo_py.rig import Rig

LONGEST_LINK_US = 500_000  # a longer step between keyframes may hold a loss of tracking
SHIFT_PROBE_US = 25_000  # for the derivative by the time shift: long against vibration, short against a hand's motion
LINKS_PER_BIAS = 12  # the biases are constant for this many, which is about two seconds
PROBE = 1e-6  # the step of the finite differences

# The unknowns that one factor depends on.
POSE_0, POSE_1, MOUNTING, GAINS, BIASES = (slice(6 * k, 6 * k + 6) for k in range(5))
VELOCITY_0, VELOCITY_1, GRAVITY, SHIFT, LOCAL = slice(30, 33), slice(33, 36), slice(36, 39), slice(39, 40), 40


class Link(NamedTuple):
    """The IMU's samples from one keyframe to the next, pre-integrated in its own axes."""

    keyframe: int
    sums: Array  # (9,) the changes of rotation, velocity and position
    by_biases: Array
    by_shift: Array
    covariance: Array


def with_mounting(guess: Rig, tracks: Tracks, T_world_left: Array) -> Rig | None:
    """The guess with the IMU's rotation and time shift that explain the cameras' turns.

    If none do, the guess as it is, provided that it has a mounting.
    """
    rows, check, fit = ImuStream().clean(tracks.imu), ImuCheck(replace(guess, T_left_imu=None)), None
    rows[:, 0] -= 1e6 * guess.imu_shift_s
    for k in np.flatnonzero(np.diff(tracks.pieces) == 0) if len(rows) > 2 else ():
        check.add(tracks.t_us[k], tracks.t_us[k + 1], T_world_left[k, :3, :3].T @ T_world_left[k + 1, :3, :3])
        fit = check.fit(rows, fit.R_rect_imu if fit else np.eye(3)) or fit
    if fit is None:
        return None if guess.T_left_imu is None else guess
    lever = 0.0 if guess.T_left_imu is None else guess.T_left_imu[:3, 3]
    return replace(guess, T_left_imu=transform(fit.R_rect_imu, lever), imu_shift_s=guess.imu_shift_s + fit.delay_s)


def imu_links(tracks: Tracks, shift_s: float) -> list[Link]:
    """A link for each step between keyframes that the IMU's samples cover without a hole."""
    stream, t_us = ImuStream(), tracks.t_us + 1e6 * shift_s
    rows, links = stream.clean(tracks.imu), []
    for k in np.flatnonzero((np.diff(tracks.pieces) == 0) & (np.diff(t_us) <= LONGEST_LINK_US)):
        first, last = rows[:, 0].searchsorted((t_us[k] - SHIFT_PROBE_US, t_us[k + 1] + SHIFT_PROBE_US))
        around = rows[max(first - 1, 0) : last + 1]
        if 0 < first < last < len(rows) and np.diff(around[:, 0]).max() <= inertial.LONGEST_HOLE_US:
            spans_us = (t_us[k : k + 2] + SHIFT_PROBE_US * np.array([[0], [-1], [1]])).tolist()
            sums = [preintegrate(around, (a, b), np.eye(3), np.zeros(6), stream.variance) for a, b in spans_us]
            now, earlier, later = (np.r_[rotation_vector(one.R), one.velocity, one.position] for one in sums)
            by_shift = (later - earlier) / (2e-6 * SHIFT_PROBE_US)
            links.append(Link(int(k), now, sums[0].jacobian[:, :6], by_shift, sums[0].covariance))
    return links


class ImuFactors:
    """Its own states follow the rig's and the poses': the velocities, the biases, and gravity in each piece's world."""

    def __init__(
        self, tracks: Tracks, links: list[Link], guess: Rig, states: Array, T_world_left: Array, landmarks: Array
    ) -> None:
        """The last three are the unknowns without the IMU; the links were made with their time shift."""
        assert guess.T_left_imu is not None
        self._T_left_imu, self._shift_s, t_us = guess.T_left_imu, states[p.IMU_SHIFT], tracks.t_us
        self._links, self._sums, self._by_biases, self._by_shift, covariance = map(np.array, zip(*links))
        k, depth_m = self._links, 1 / np.median(np.abs(landmarks[:, 2]))
        self._dt = np.diff(t_us)[k, None] * 1e-6
        jitter = inertial.POSE_JITTER_PX / guess.left.K[0, 0] * np.repeat([1, 0, depth_m], 3)
        self._whitening = np.linalg.inv(np.linalg.cholesky(covariance + np.diag(jitter**2)))

        count, three, six = len(t_us), np.arange(3), np.arange(6)
        self._first = len(states)
        self._biases = self._first + np.arange(6 * (len(k) // LINKS_PER_BIAS + 1)).reshape(-1, 6) + 3 * count
        self._gravities = self._biases.max() + 1 + np.arange(3 * (tracks.pieces[-1] + 1)).reshape(-1, 3)
        self._columns = c = np.empty((len(k), LOCAL), int)
        c[:, POSE_0], c[:, VELOCITY_0] = p.SIZE + 6 * k[:, None] + six, self._first + 3 * k[:, None] + three
        c[:, POSE_1], c[:, VELOCITY_1] = c[:, POSE_0] + 6, c[:, VELOCITY_0] + 3
        c[:, MOUNTING], c[:, GAINS], c[:, SHIFT] = p.MOUNTING, p.GAINS, p.IMU_SHIFT
        c[:, BIASES], c[:, GRAVITY] = (
            self._biases[np.arange(len(k)) // LINKS_PER_BIAS],
            self._gravities[tracks.pieces[k]],
        )

        self.states = np.r_[states, np.zeros(self._gravities.max() + 1 - len(states))]  # with a first guess of its own
        self.states[self._first : self._biases.min()] = np.gradient(T_world_left[:, :3, 3], t_us * 1e-6, axis=0).ravel()
        forces = np.einsum("nij,nj->ni", T_world_left[k, :3, :3] @ self._T_left_imu[:3, :3], self._sums[:, 3:6])
        for piece, gravity in enumerate(self._gravities):
            force = forces[tracks.pieces[k] == piece].sum(0) + 1e-9
            self.states[gravity] = -G * force / np.linalg.norm(force)

    def linearise(self, states: Array, T_world_left: Array) -> tuple[float, sparse.csr_matrix, Array, float]:
        """The cost; rows of unit variance, as a Jacobian and measured less predicted; and the factors' median size."""
        local, ends = states[self._columns], T_world_left[self._links + np.array([[0], [1]])]
        probed = self._residuals(local + PROBE * np.eye(LOCAL + 1, LOCAL)[:, None], ends)
        residual, jacobian = probed[-1], (probed[-1] - probed[:-1]).transpose(1, 2, 0) / PROBE
        squares = np.square(residual).sum(1)
        cost, weight = student_t(squares, 9)
        scale = np.sqrt(weight)[:, None]
        rows = sparse_rows((scale[..., None] * jacobian).reshape(-1, LOCAL), self._columns.repeat(9, 0), len(states))
        priors, expected = self._priors(states)
        return (
            cost + float(expected @ expected) / 2,
            sparse.vstack([rows, priors], "csr"),
            np.r_[(scale * residual).ravel(), expected],
            float(np.sqrt(np.median(squares) / 9)),
        )

    def _residuals(self, local: Array, ends: Array) -> Array:
        """Takes several sets (m, n, LOCAL) of each factor's unknowns. The poses' are steps from `ends` (2, n, 4, 4)."""
        m, n, _ = local.shape
        local, ends = local.reshape(-1, LOCAL), np.tile(ends, (1, m, 1, 1))
        sums, by_shift, dt = (np.tile(values, (m, 1)) for values in (self._sums, self._by_shift, self._dt))
        biases = local[:, BIASES] + local[:, GAINS] * sums[:, :6] / dt  # over one factor, a gain acts as a bias
        sums = sums + (self._by_biases @ biases.reshape(m, n, 6, 1)).reshape(-1, 9)
        sums += by_shift * (local[:, SHIFT] - self._shift_s)

        mounting = Rotation.from_rotvec(local[:, MOUNTING][:, 3:]) * Rotation.from_matrix(self._T_left_imu[:3, :3])
        lever, poses = self._T_left_imu[:3, 3] + local[:, MOUNTING][:, :3], []
        for T, step in zip(ends, (local[:, POSE_0], local[:, POSE_1])):
            turn, R = Rotation.from_rotvec(step[:, 3:]), Rotation.from_matrix(T[:, :3, :3])
            poses.append((turn * R * mounting, turn.apply(T[:, :3, 3] + R.apply(lever)) + step[:, :3]))
        ((R0, p0), (R1, p1)), v0, v1, g = poses, local[:, VELOCITY_0], local[:, VELOCITY_1], local[:, GRAVITY]
        predicted = [
            (R0.inv() * R1).as_rotvec(),
            R0.inv().apply(v1 - v0 - g * dt),
            R0.inv().apply(p1 - p0 - v0 * dt - g * dt * dt / 2),
        ]
        return (self._whitening @ (sums - np.hstack(predicted)).reshape(m, n, 9, 1))[..., 0]

    def _priors(self, states: Array) -> tuple[sparse.csr_matrix, Array]:
        """The biases start small and wander slowly, and gravity has the strength G."""
        sigma = np.repeat([inertial.GYRO_BIAS_WALK, inertial.ACCEL_BIAS_WALK], 3) * np.sqrt(
            self._dt.mean() * LINKS_PER_BIAS
        )
        sigma = np.tile(sigma, len(self._biases))
        sigma[:6] = np.repeat([GYRO_BIAS_SIGMA, inertial.ACCEL_BIAS_SIGMA], 3)
        biases = self._biases.ravel()
        steps = np.column_stack([np.ones(len(biases)), np.where(biases < biases[0] + 6, 0, -1)]) / sigma[:, None]
        walk = sparse_rows(steps, np.column_stack([biases, biases - 6]), len(states))
        strength = np.linalg.norm(states[self._gravities], axis=1)
        directions = states[self._gravities] / strength[:, None]
        norms = sparse_rows(directions / inertial.GRAVITY_NORM_SIGMA, self._gravities, len(states))
        return sparse.vstack([walk, norms]), np.r_[-(walk @ states), (G - strength) / inertial.GRAVITY_NORM_SIGMA]
