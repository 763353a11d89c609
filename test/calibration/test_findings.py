"""A rig that is not as its calibration says is named, and corrected where the events allow it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scenarios import WAVED, play, recording
from scipy.spatial.transform import Rotation

from esvo_py.data import State
from esvo_py.numerics.geometry import R_BODY_OPTICAL, rotation, rotation_vector, transform
from esvo_py.pipeline import Pipeline
from esvo_py.tracking.given import GivenPoses


def message(run, kind):
    (found,) = (finding.message for finding in run.pipeline.findings if finding.kind == kind)
    return found


@pytest.mark.parametrize("axes", ["x", "y", "xy"])
def test_mirrored_views_are_named_and_give_no_pose(axes):
    simulation, chunks = recording()
    mirrored = [replace(chunk, right=chunk.right.copy()) for chunk in chunks[:10]]
    for chunk in mirrored:
        for axis in axes:
            chunk.right[axis] = simulation.rig.right.size[axis == "y"] - 1 - chunk.right[axis]
    run = play(simulation, mirrored)
    assert "mirrored" in message(run, "mirrored")
    assert run.share(State.WAITING) == 1


def test_an_inverted_camera_gives_no_pose_until_the_synchroniser_has_undone_it():
    simulation, chunks = recording()
    inverted = [replace(chunk, right=chunk.right.copy()) for chunk in chunks[:10]]
    for chunk in inverted:
        chunk.right["p"] ^= 1
    run = play(simulation, inverted)
    assert (run.findings - {"hot_pixels"}, run.share(State.WAITING)) == ({"polarity"}, 1)


@pytest.mark.parametrize("yaw_deg", [-1, 0.6])
def test_a_yawed_camera_is_measured_and_corrected(yaw_deg):
    simulation, chunks = recording()
    T_right_left = transform(rotation(np.radians([0, yaw_deg, 0]))) @ simulation.rig.T_right_left
    run = play(simulation, chunks, rig=replace(simulation.rig, T_right_left=T_right_left))
    said_deg = float(re.search(r"([\d.]+) degrees \S+ px\) of yaw", message(run, "misaligned"))[1])
    assert said_deg == pytest.approx(abs(yaw_deg), abs=0.1)
    error = run.pipeline.mapper.estimated_rig.T_right_left @ np.linalg.inv(simulation.true_rig.T_right_left)
    assert np.degrees(np.linalg.norm(rotation_vector(error[:3, :3]))) < 0.15
    assert run.ate_cm(1.5) < 1.5


@pytest.mark.parametrize("factor", [0.6, 1, 1.8])
def test_a_baseline_that_the_imu_contradicts_is_named_with_the_factor(factor):
    simulation, chunks = recording(**WAVED)
    T = simulation.rig.T_right_left
    run = play(simulation, chunks, rig=replace(simulation.rig, T_right_left=transform(T[:3, :3], factor * T[:3, 3])))
    assert run.findings - {"hot_pixels"} == (set() if factor == 1 else {"baseline"})
    if factor != 1:
        assert float(re.search(r"([\d.]+) times", message(run, "baseline"))[1]) == pytest.approx(factor, rel=0.12)


@pytest.mark.parametrize("fault", ["none", "inverted", "scalar first", "body axes", "millimetres", "late"])
def test_given_poses_that_the_events_do_not_fit_are_named(fault):
    simulation, chunks = recording(**WAVED)
    t, position, turn = simulation.truth[:, 0], simulation.truth[:, 1:4], Rotation.from_quat(simulation.truth[:, 4:])
    columns = {
        "none": (t, position, turn.as_quat()),
        "inverted": (t, -turn.inv().apply(position), turn.inv().as_quat()),
        "scalar first": (t, position, np.roll(turn.as_quat(), 1, axis=1)),
        "body axes": (t, position, (turn * Rotation.from_matrix(R_BODY_OPTICAL.T)).as_quat()),
        "millimetres": (t, 1000 * position, turn.as_quat()),
        "late": (t + 0.5, position, turn.as_quat()),
    }
    pipeline = Pipeline(simulation.rig, poses=GivenPoses.from_rows(np.column_stack(columns[fault])))
    assert [step for chunk in chunks for step in pipeline.process(chunk)]
    assert {finding.kind for finding in pipeline.findings} - {"hot_pixels"} == (
        set() if fault == "none" else {"poses_misfit"}
    )
