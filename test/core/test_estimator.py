"""The estimator's mathematics against finite differences, textbook formulas and exact motion."""

import itertools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from esvo_py.data import EDGE, IMU, Keyframe, Revision
from esvo_py.mapping import bundle_adjustment as ba
from esvo_py.mapping import landmarks
from esvo_py.mapping import states as s
from esvo_py.mapping.inertial import InertialStates, Waypoint
from esvo_py.mapping.preintegration import preintegrate
from esvo_py.mapping.prior import Prior
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import inverse, moved, rotation, transform
from esvo_py.numerics.imu import G, ImuStream
from esvo_py.rig import Camera, Rig
from esvo_py.slam.smoother import Smoother
from esvo_py.tracking import imu_model, kalman

PINHOLE = np.array([200.0, 160, 120, 0.1, 320, 240])
GRAVITY = np.array([0, 0, -G])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def derivatives(function, size, step=1e-6):
    """Central differences at zero, one column for each of the arguments' entries."""
    return np.stack([(function(step * unit) - function(-step * unit)) / (2 * step) for unit in np.eye(size)], -1)


def covariance(rng, size):
    root = rng.normal(size=(size, size))
    return root @ root.T / size + 0.1 * np.eye(size)


@pytest.mark.parametrize("side", [0, 1])
def test_the_edge_residuals_jacobian_by_the_pose(side):
    edge = np.array([(0.4, -0.3, 0.5, 0.6, 0.8, 0.1, 0, 0, 0, 1)], EDGE)

    def seen(step):
        return e.project(edge, inverse(moved(np.eye(4), step)), np.zeros(6), side, PINHOLE, np.zeros(9))[0]

    u, v, rho, nx, ny, *_ = seen(np.zeros(6)).tolist()
    expected = derivatives(lambda step: np.dot((nx, ny), seen(step)[["u", "v"]].tolist()), 6, 1e-3)
    jacobian = e.pose_jacobian((u - 160) / 200, (v - 120) / 200, rho, nx, ny, side * 0.1)
    assert 200 * np.array(jacobian) == pytest.approx(expected, abs=0.05)


OBSERVERS = 0, 1, 3, 13  # keyframes, of both groups


class Scene:
    """Landmarks that four keyframes have observed exactly."""

    def __init__(self, rng, count):
        angles = rng.uniform(0, 2 * np.pi, count)
        rays, normals = rng.uniform(-0.4, 0.4, (count, 2)), np.column_stack([np.cos(angles), np.sin(angles)])
        self.landmarks = landmarks.new_landmarks(rays, normals, rng.uniform(0.2, 0.6, count), 1.0, np.eye(4), 200)
        self.landmarks["confirmed"], self.slots = landmarks.PROVEN, np.arange(count)
        self.poses = [moved(np.eye(4), rng.normal(0, 0.04, 6)) for _ in range(s.KEYFRAMES)]
        self.observations = ba.no_observations(count)
        edges = landmarks.view(self.landmarks, np.eye(4), PINHOLE)[1]
        for k, side in itertools.product(OBSERVERS, (0, 1)):
            seen = e.project(edges, inverse(self.poses[k]), np.zeros(6), side, PINHOLE, np.zeros(9))
            made = np.zeros(count, ba.OBSERVATION)
            made["polarity"], made["flow"], made["weight"] = rng.choice((-1, 1), count), rng.normal(0, 50, count), 25
            for axis, normal, centre in (("u", "nx", 160), ("v", "ny", 120)):
                made[axis] = seen[axis] - centre + made["polarity"] * seen["lag"] * seen[normal]
            ba.of_keyframe(self.observations, k)[:, side] = made.view(np.float32).reshape(count, -1)

    def views(self, step):
        """After a step of the visual states."""
        poses = [inverse(moved(T, part)) for T, part in zip(self.poses, step[s.POSES].reshape(-1, 6))]
        return ba.views_of(np.array(poses), step[s.MISALIGNMENT], PINHOLE)

    def rows(self, slot, step, own_step=(0, 0, 0)):
        changed, rows = self.landmarks.copy(), np.zeros(ba.ROWS)
        for name, change in zip(("shift", "rho", "lag"), own_step):
            changed[name] += change
        ba.linearise(changed[slot], self.observations[slot], self.views(step), rows)
        return np.concatenate([ba.of_keyframe(rows[None], k)[0] for k in OBSERVERS])


def test_bundle_adjustments_jacobians(rng):
    scene, still = Scene(rng, 1), np.zeros(s.VISUAL)
    rows = scene.rows(0, still)
    assert rows[:, ba.RESIDUAL] == pytest.approx(0, abs=1e-3)
    by_landmark = -derivatives(lambda own: scene.rows(0, still, own)[:, ba.RESIDUAL], 3)
    assert rows[:, ba.BY_LANDMARK : ba.WEIGHT] == pytest.approx(by_landmark, abs=0.02)
    by_states = -derivatives(lambda step: scene.rows(0, step)[:, ba.RESIDUAL], s.VISUAL)
    for row, keyframe, expected in zip(rows, np.repeat(OBSERVERS, 2), by_states):
        assert row[ba.BY_POSE : ba.BY_MISALIGNMENT] == pytest.approx(expected[s.pose_of(keyframe)], abs=0.3)
        assert row[ba.BY_MISALIGNMENT : ba.BY_LANDMARK] == pytest.approx(expected[s.MISALIGNMENT], abs=1e-3)


def test_the_schur_complement_finds_a_displaced_keyframe_despite_wrong_depths(rng):
    scene, step = Scene(rng, 200), np.zeros(s.VISUAL)
    scene.landmarks["rho"] += rng.normal(0, 0.002, 200)
    step[s.pose_of(3)] = 2e-4 * np.array([3, -2, 3, 1, -1, 2])
    A, B = ba.schur_complement(scene.landmarks, scene.slots, scene.observations, scene.views(step))
    system, free = A - B.T @ B, s.pose_of(3)
    assert np.linalg.solve(system[np.ix_(free, free)], system[free, -1]) == pytest.approx(-step[free], abs=2e-5)


def test_a_departing_keyframe_leaves_what_it_knew_and_no_more(rng):
    scene = Scene(rng, 50)
    arguments = scene.landmarks, scene.slots, scene.observations, scene.views(np.zeros(s.VISUAL))

    def information():
        A, B = ba.schur_complement(*arguments)
        return A - B.T @ B

    whole, rows = information(), ba.departing_rows(*arguments, 1)
    ba.of_keyframe(scene.observations, 1)[..., ba.CERTAINTY] = 0
    assert information() + rows.T @ rows == pytest.approx(whole, abs=1e-6 * whole.max())


def test_the_prior_walks_and_marginalises_as_a_covariance_does(rng):
    prior, P, mean, part = Prior(6), covariance(rng, 6), rng.normal(size=6), np.array([1, 4])
    prior.add_products(np.column_stack([np.eye(6), mean]).T @ np.linalg.inv(P) @ np.column_stack([np.eye(6), mean]))
    prior.diffuse(part, 0.3)
    P[part, part] += 0.3
    assert np.column_stack(prior.solve()) == pytest.approx(np.column_stack([mean, P]))
    prior.restart(part, 2.0)
    P[part] = P[:, part] = mean[part] = 0
    P[part, part] = 4
    assert np.column_stack(prior.solve()) == pytest.approx(np.column_stack([mean, P]), abs=1e-3)


def test_the_compressed_sequential_update_is_the_kalman_update(rng):
    P, columns, weights = covariance(rng, kalman.SIZE), rng.normal(size=(13, 80)), rng.uniform(0.1, 2, 80)
    H = np.pad(columns[:12].T, ((0, 0), (0, kalman.SIZE - 12)))
    gain = P @ H.T @ np.linalg.inv(H @ P @ H.T + np.diag(1 / weights))
    expected = P - gain @ H @ P
    step, _ = kalman.condition(P, kalman.compress(columns, weights))
    assert step == pytest.approx(gain @ columns[12], abs=1e-9)
    assert np.allclose(P, expected, atol=1e-9)


def test_the_covariance_is_propagated_by_the_motions_jacobian(rng):
    x, R, P = rng.normal(0, 0.5, kalman.SIZE), rotation(rng.normal(size=3)), covariance(rng, kalman.SIZE)
    angle = slice(kalman.ANGLE, kalman.ANGLE + 3)
    x[angle] = 0

    def propagated(error, P):
        state, attitude = x + error, R @ rotation(error[angle])
        state[angle] = 0
        kalman.propagate(state, attitude, P, 0.01, 0.8, (0.0, 0.0), np.zeros(9))
        return state, attitude

    def error_after(error):
        state, attitude = propagated(error, P.copy())
        state[angle] = Rotation.from_matrix(propagated(0 * error, P.copy())[1].T @ attitude).as_rotvec()
        return state

    F = derivatives(error_after, kalman.SIZE)
    expected = F @ P @ F.T
    propagated(np.zeros(kalman.SIZE), P)
    assert np.allclose(P, expected, atol=2e-4)


def test_the_filters_imu_jacobian(rng):
    x, R, lever = rng.normal(size=kalman.SIZE), rotation(rng.normal(size=3)), np.array([0.05, -0.1, 0.02])
    x[kalman.RATE : kalman.RATE + 3] = 0  # the centripetal force is in the prediction, but too small to learn from

    def rows(error):
        attitude = R @ rotation(error[kalman.ANGLE : kalman.ANGLE + 3])
        return imu_model.linearise(x + error, attitude, lever, np.zeros(6), 0.0, np.ones(6))

    expected = -derivatives(lambda error: rows(error)[:, -1], kalman.SIZE)
    assert rows(np.zeros(kalman.SIZE))[:, :-1] == pytest.approx(expected, abs=1e-6)


RATE, START_VELOCITY, ACCELERATION = np.array([0.5, -0.8, 0.3]), np.array([1.0, 0, 0.3]), np.array([0.4, 1.5, -0.7])


def steady_motion(t_s):
    """The pose and the twist under a constant rate of turn and a constant acceleration."""
    R = rotation(RATE * t_s)
    twist = np.concatenate([(START_VELOCITY + ACCELERATION * t_s) @ R, RATE])
    return transform(R, START_VELOCITY * t_s + ACCELERATION * t_s**2 / 2), twist


def steady_samples(period_us):
    samples = np.zeros(500_000 // period_us, IMU)
    samples["t"], samples["gyro"] = np.arange(len(samples)) * period_us, RATE
    samples["accel"] = [(ACCELERATION - GRAVITY) @ steady_motion(t_us / 1e6)[0][:3, :3] for t_us in samples["t"]]
    return samples


@pytest.mark.parametrize("period_us", [1000, 10_000])
def test_preintegration_is_exact_for_a_steady_motion(period_us):
    rows = ImuStream().clean(steady_samples(period_us))
    sums = preintegrate(rows, (0.0, 203_000.0), np.eye(3), np.zeros(6), np.ones(6))
    assert np.allclose(sums.R, rotation(RATE * 0.203), atol=1e-9)
    assert sums.velocity == pytest.approx((ACCELERATION - GRAVITY) * 0.203, abs=1e-4)
    assert sums.position == pytest.approx((ACCELERATION - GRAVITY) * 0.203**2 / 2, abs=1e-4)


def test_the_imu_factors_jacobian():
    camera = Camera((320, 240), np.array([[200.0, 0, 160], [0, 200, 120], [0, 0, 1]]), "radtan", np.zeros(4))
    T_rect_imu = transform(np.eye(3), np.array([0.05, -0.1, 0.02]))
    rig, samples = Rig(camera, camera, transform(np.eye(3), np.array([-0.1, 0, 0])), T_rect_imu), steady_samples(1000)
    truth = np.zeros(s.SIZE)
    truth[s.GRAVITY], truth[s.VELOCITY_A], truth[s.VELOCITY_B] = (
        GRAVITY,
        *(START_VELOCITY + ACCELERATION * [[0.1], [0.3]]),
    )

    def factor(step):
        states, ends = InertialStates(rig, Prior(s.SIZE)), []
        for k, t_us in enumerate((100_000, 300_000)):
            T_world_imu, twist = steady_motion(t_us / 1e6)
            twist[:3] -= np.cross(RATE, T_rect_imu[:3, 3])
            pose = moved(T_world_imu @ inverse(T_rect_imu), step[s.pose_of(k)])
            ends.append(Waypoint(t_us, pose, twist, s.pose_of(k)))
        states.take(truth + step, ends[1])
        return states.linearise(*ends, ImuStream().clean(samples), 3.0)

    rows = factor(np.zeros(s.SIZE))
    assert rows[:, -1] == pytest.approx(0, abs=0.01)
    checked = np.r_[s.pose_of(0), s.pose_of(1), s.INERTIAL[:-1]]  # the delay is checked on recordings
    expected = -derivatives(lambda step: factor(step @ np.eye(s.SIZE)[checked])[:, -1], len(checked))
    assert rows[:, checked] == pytest.approx(expected, abs=1e-3 * np.abs(expected).max())


def test_hindsight_moves_departed_keyframes_with_their_neighbours():
    def at(x):
        return transform(np.eye(3), np.array([x, 0.0, 0]))

    smoother, second = Smoother(), 10**6
    windows = [{0: 0}, {0: 0, 1: 1}, {0: 0, 1: 1, 2: 2}, {0: 0, 2: 2.2, 3: 3.3}]  # the last one finds a larger scale
    for k, window in enumerate(windows):
        poses, live = np.array([at(x) for x in window.values()]), at(window[k] - k)
        revision = Revision(np.array(list(window)) * second, poses, at(k), np.array([k * second + 1]), live[None])
        smoother.add(Keyframe(k, k * second, 0, poses[-1], np.empty(0, EDGE), None, np.empty((0, 3)), revision))
    hindsight = smoother.hindsight()
    assert [T[0, 3] for T in hindsight.keyframes.values()] == pytest.approx([0, 0.1, 0.2, 0])
    assert np.interp([1.5e6, 3.5e6], hindsight.t_us, hindsight.T_revised_live[:, 0, 3]) == pytest.approx([0.15, 0])
