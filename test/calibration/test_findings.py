"""A rig that is not as its calibration says is named, and corrected where the events allow it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from scenarios import WAVED, play, recording

from esvo_py.data import State
from esvo_py.numerics.geometry import rotation, rotation_vector, transform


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
