"""`esvo run` on the demo's circuit, from simulated events to the files."""

from dataclasses import replace

import numpy as np
import pytest

from esvo_py.cli.main import main
from esvo_py.evaluation.trajectory import poses_at, score_trajectory
from esvo_py.io.results import PLACES, TRAJECTORY, read_poses, read_summary
from esvo_py.simulation.folder import CALIBRATION, POSES, bag_path, write_simulation
from esvo_py.simulation.sequences import DAVIS240, SEQUENCES
from esvo_py.simulation.simulation import Simulation


def run(folder, output, *flags):
    inputs = bag_path(folder), "--calibration", folder / CALIBRATION
    return main(["run", *map(str, (*inputs, "--output", output, *flags))])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The recording, with the results of a first run in `first`."""
    folder = tmp_path_factory.mktemp("circuit")
    write_simulation(Simulation(replace(SEQUENCES["demo"], rig=DAVIS240)), folder)
    assert run(folder, folder / "first") == 0
    return folder


def test_the_circuit_closes_a_loop_that_the_report_shows(folder):
    assert read_summary(folder / "first")["slam"]["loops"] >= 2
    assert score_trajectory(read_poses(folder / "first" / TRAJECTORY), read_poses(folder / POSES)).ate_m < 0.02
    assert '"name": "loops"' in (folder / "first" / "report.html").read_text()


def test_a_run_that_starts_elsewhere_is_given_in_the_saved_map(folder, tmp_path):
    before = (folder / "first" / PLACES).read_bytes()
    assert run(folder, tmp_path, "--start", 2.5, "--duration", 3.5, "--map", folder / "first", "--no-loops") == 0
    assert read_summary(tmp_path)["slam"]["localised"]
    again = read_poses(tmp_path / TRAJECTORY)
    first = poses_at(read_poses(folder / "first" / TRAJECTORY), again[:, 0])[:, :3, 3]
    assert np.linalg.norm(first[0]) > 1
    assert np.linalg.norm(again[:, 1:4] - first, axis=1).max() < 0.1
    assert (folder / "first" / PLACES).read_bytes() == before


def test_a_map_is_neither_overwritten_nor_mixed_with_given_poses(folder, tmp_path, capsys):
    assert run(folder, folder / "first", "--overwrite", "--map", folder / "first") == 1
    assert "is an input" in capsys.readouterr().err
    assert run(folder, tmp_path, "--map", folder / "first", "--poses", folder / POSES) == 1
    assert "drop one" in capsys.readouterr().err
