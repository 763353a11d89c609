"""`esvo run` as a user types it."""

import json

import h5py
import numpy as np
import pytest

from esvo_py import offline
from esvo_py.cli.main import main
from esvo_py.evaluation.trajectory import score_trajectory
from esvo_py.io.results import read_map, read_poses


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated") / "davis240"
    assert main(["simulate", "davis240", str(folder), "--seconds", "1.5", "--ros", "1"]) == 0
    return folder


def run(sequence, output, *flags):
    return main(["run", str(sequence / "ros1.bag"), "--output", str(output), *map(str, flags)])


def test_two_runs_give_identical_results(sequence, tmp_path):
    for name in "ab":
        assert run(sequence, tmp_path / name, "--calibration", sequence / "camchain.yaml", "--save-depth") == 0
    for file in ("trajectory.txt", "map.ply"):
        assert (tmp_path / "a" / file).read_bytes() == (tmp_path / "b" / file).read_bytes()
    with h5py.File(tmp_path / "a/depth.h5") as a, h5py.File(tmp_path / "b/depth.h5") as b:
        for name in a:  # LZF packs the same data differently from run to run
            assert a[name][()].tobytes() == b[name][()].tobytes()
    assert (
        score_trajectory(read_poses(tmp_path / "a/trajectory.txt"), read_poses(sequence / "groundtruth.txt")).ate_m
        < 0.01
    )
    summary = json.loads((tmp_path / "a/summary.json").read_text())
    assert summary["state_seconds"]["tracking"] > 1.3
    assert summary["imu_in_use"]
    assert (tmp_path / "a/report.html").stat().st_size > 0


def test_given_poses_put_the_map_in_their_world(sequence, tmp_path):
    assert run(sequence, tmp_path, "--poses", sequence / "groundtruth.txt", "--save-depth") == 0
    assert np.percentile(read_map(tmp_path / "map.ply")[:, 2], 5) == pytest.approx(0, abs=0.05)  # the floor
    with h5py.File(tmp_path / "depth.h5") as depth:
        assert np.diff(depth["t"]) == pytest.approx(0.05, abs=1e-5)


def test_poses_of_another_time_are_an_error(sequence, tmp_path, capsys):
    (tmp_path / "poses.txt").write_text("1 0 0 0 0 0 0 1\n1.1 0 0 0 0 0 0 1\n")
    assert run(sequence, tmp_path / "out", "--poses", tmp_path / "poses.txt") == 1
    assert "clock" in capsys.readouterr().err


def test_earlier_results_are_kept_unless_asked(sequence, tmp_path, capsys):
    (tmp_path / "trajectory.txt").write_text("precious")
    assert run(sequence, tmp_path) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run(sequence, tmp_path, "--overwrite", "--start", 100) == 1
    assert (tmp_path / "trajectory.txt").read_text() == "precious"


def test_a_missing_file_is_one_line(tmp_path, capsys):
    assert run(tmp_path, tmp_path / "out") == 1
    assert capsys.readouterr().err.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_surfaces_made_on_another_core_give_the_same_result(sequence, tmp_path, monkeypatch):
    monkeypatch.setattr(offline, "BATCH_PIXELS", 1)
    for name, events in (("in turn", 10**9), ("overlapped", 0)):
        monkeypatch.setattr(offline, "FLOOD_EVENTS", events)
        assert run(sequence, tmp_path / name) == 0
    for file in ("trajectory.txt", "quality.csv", "map.ply"):
        assert (tmp_path / "in turn" / file).read_bytes() == (tmp_path / "overlapped" / file).read_bytes()
