"""What keeps the pose right among moving things, and honest where it cannot be."""

import numpy as np
import pytest
from scenarios import play, recording

from esvo_py.data import SLICE_US, Chunk, State
from esvo_py.numerics.edges import PROJECTION
from esvo_py.numerics.geometry import inverse, transform
from esvo_py.simulation.sequences import WORN
from esvo_py.tracking.doubt import Doubt
from esvo_py.tracking.silence import silent_edges
from esvo_py.tracking.stillness import Stillness


def test_a_gentle_start_is_felt_through_vibration_and_dated_back():
    rng, sigma, stillness = np.random.default_rng(1), np.repeat([0.014, 0.35], 3), Stillness()
    resting = np.array([0.05, 0, 0, 0, 0, 9.81])
    for k in range(2100):
        push = 0.4 * np.clip((k - 2000) / 15, 0, 1) * np.eye(6)[3]
        stillness.add((k + 1) * SLICE_US, rng.normal(push + resting, sigma), sigma)
        if stillness.moving:
            break
    assert 2000 < k < 2060
    assert stillness.rest.until_us == pytest.approx(2000 * SLICE_US, abs=250_000)
    assert np.all(np.abs(stillness.rest.reading - resting) < 3 * stillness.rest.sigma)


def test_a_rig_that_starts_from_rest_in_a_crowd_follows_the_world():
    run = play(*recording(people=5, stops=((-1, 1.5),), seconds=4, pixels=WORN, cheap_imu=True))
    assert not run.between(0, 1.5)
    assert run.share(State.TRACKING, 2.3) > 0.8
    assert run.ate_cm() < 5


def test_the_pose_covariance_covers_the_error_and_keeps_that_of_a_blind_stretch():
    simulation, chunks = recording()
    blind = [
        Chunk(chunk.left[:0], chunk.right[:0], chunk.imu[:0], chunk.until_us) if 15 <= k < 20 else chunk
        for k, chunk in enumerate(chunks)
    ]
    run = play(simulation, blind)
    motions = run.between(0, 3.99)
    positions, rotations = run.true_pose([motion.t_us for motion in motions])
    T_odom_true = motions[0].T_odom_left @ inverse(transform(rotations[0].as_matrix(), positions[0]))
    errors = [m.T_odom_left[:3, 3] for m in motions] - (positions @ T_odom_true[:3, :3].T + T_odom_true[:3, 3])
    sigmas = np.sqrt([m.pose_covariance.diagonal()[:3] for m in motions])
    assert np.mean(np.abs(errors) < 3 * sigmas) > 0.95
    assert np.median(np.abs(errors) / sigmas) > 0.05
    assert np.linalg.norm(sigmas[-1]) > 2 * np.linalg.norm(sigmas[130])


def test_doubt_needs_lasting_signs_and_lasts_until_they_are_gone():
    def raised_after(slices, bad):
        for _ in range(slices):
            doubt.add(bad)
        return doubt.raised

    doubt = Doubt()
    assert not raised_after(30, True)
    assert raised_after(30, True)
    assert raised_after(30, False)
    assert not raised_after(30, False)


def test_silent_edges_deny_the_flow_across_them():
    seen = np.zeros(200, PROJECTION)
    seen["nx"][:100] = seen["ny"][100:] = 1
    seen["flow_u"], seen["flow_v"] = 100, 50
    counts = np.repeat(np.float32([4, 0]), 100)
    indices, residuals, _ = silent_edges(seen, counts, 0.01)
    assert indices.tolist() == list(range(100, 200))
    assert residuals == pytest.approx(-50)
    assert not len(silent_edges(seen, np.repeat(np.float32([4, 2]), 100), 0.01)[0])
