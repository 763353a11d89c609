"""An IMU helps when it is right, and does no harm when it is not."""

from dataclasses import replace

import numpy as np
import pytest
from scenarios import play, recording

from esvo_py.settings import Settings
from esvo_py.simulation.simulation import Simulation


def with_imu(simulation, imu):
    chunks = recording()[1]
    return [replace(c, imu=imu[(imu["t"] >= c.until_us - 100_000) & (imu["t"] < c.until_us)]) for c in chunks]


def changed(**changes):
    """The usual events with another IMU."""
    simulation = Simulation(replace(recording()[0].sequence, **changes))
    return simulation, with_imu(simulation, simulation.imu)


def tilt_deg(run):
    last = run.motions[-1]
    up = (run.pipeline.tracker.R_level @ last.T_world_left[:3, :3])[2]
    return np.degrees(np.arccos(up @ run.true_pose(last.t_us)[1].as_matrix()[2]))


@pytest.fixture(scope="module")
def without_imu_cm():
    return play(*recording(), Settings(use_imu=False)).ate_cm()


def test_any_mounting_and_time_shift_give_a_level_world():
    simulation, _ = changed(imu_euler_deg=(30, 180, 90), imu_offset_m=(0.1, -0.05, -0.08))
    imu = simulation.imu.copy()
    imu["t"] -= 30_000
    run = play(simulation, with_imu(simulation, imu), rig=replace(simulation.rig, imu_shift_s=-0.03))
    assert run.pipeline.tracker.imu_in_use
    assert tilt_deg(run) < 1
    assert run.ate_cm() < 1


@pytest.mark.parametrize(
    ("fault", "finding"),
    [("stops", "imu_stopped"), ("spikes", "imu_spikes"), ("axes", "imu_disagrees"), ("units", "imu_units")],
)
def test_a_faulty_imu_is_named_and_does_no_harm(fault, finding, without_imu_cm):
    run = play(*changed(imu_fault=fault))
    assert finding in run.findings
    assert run.ate_cm() < without_imu_cm + 0.15


def test_samples_that_are_not_finite_are_counted_and_left_out():
    simulation, _ = recording()
    imu = simulation.imu.copy()
    imu["accel"][300:310] = np.nan
    run = play(simulation, with_imu(simulation, imu))
    assert run.pipeline.surfaces.dropped["IMU samples that are not finite"] == 10
    assert run.ate_cm() < 1


def test_an_imu_without_a_mounting_is_named():
    simulation, chunks = recording()
    assert "imu_unmounted" in play(simulation, chunks[:5], rig=replace(simulation.rig, T_left_imu=None)).findings
