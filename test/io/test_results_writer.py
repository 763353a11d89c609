"""The one results writer, and the folder that it writes into."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import esvo_py
from esvo_py.cli.main import main
from esvo_py.data import DepthImage, Finding, Quality, State
from esvo_py.errors import ResultsError
from esvo_py.io import results
from esvo_py.io.results_folder import UNFINISHED, OutputFolder
from esvo_py.io.results_writer import EMPTY_SUMMARY, ResultsWriter
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.rig import Rectified
from esvo_py.tracking.given import standing

START_US = 1_700_000_000_000_001
RECTIFIED = Rectified((32, 24), np.array([[30.0, 0, 16], [0, 30, 12], [0, 0, 1]]), 0.1, (np.eye(3), np.eye(3)))
ALONG_Y = transform(np.eye(3), np.array([0, 1.0, 0]))


def motion(k, state=State.TRACKING):
    return replace(standing(START_US + 10_000 * k), T_odom_left=ALONG_Y, state=state, quality=Quality(0.75, 0.25, 300))


def add_depth(writer, k, rectified=RECTIFIED):
    writer.add_depth(DepthImage(START_US + 10_000 * k, np.ones(rectified.size[::-1], np.float32)), ALONG_Y, rectified)


def write_run(folder, mark):
    with ResultsWriter(folder, "run") as writer:
        writer.add_motion(motion(0))
        writer.note(recording=mark)


def test_the_last_of_several_writers_joins_their_shares(tmp_path):
    tracking, mapping = ResultsWriter(tmp_path, "tracking"), ResultsWriter(tmp_path, "mapping", save_depth=True)
    with pytest.raises(ResultsError, match="another run"):
        ResultsWriter(tmp_path, "tracking")
    tracking.add_motion(motion(0))
    tracking.level(rotation(np.array([np.pi / 2, 0, 0])))
    for points in ([[0, 1.0, 0]], [[0, 2.0, 0]]):  # the mapping node is restarted
        add_depth(mapping, 0)
        mapping.set_map(np.array(points))
        mapping.note(dropped={"shed frames": 2})
        mapping.add_findings([Finding("gap", "silent")])
        mapping.close()
        mapping = ResultsWriter(tmp_path, "mapping", save_depth=True)
    mapping.close()
    assert not (tmp_path / "summary.json").exists()
    tracking.close()

    result = esvo_py.load(tmp_path)
    assert list(result.summary) == list(EMPTY_SUMMARY)
    assert (result.summary["dropped"], result.findings) == ({"shed frames": 4}, [Finding("gap", "silent")])
    assert np.allclose(result.points, [[0, 0, 1], [0, 0, 2]])
    assert np.allclose(result.poses[0, :3, 3], (0, 0, 1))
    assert np.allclose(result.depth_at(result.t[0]).T_world_rect, result.poses[0], atol=1e-6)
    assert (tmp_path / "trajectory.txt").read_text().startswith("1700000000.000001 ")
    assert (tmp_path / "depth.part2.h5").exists()
    assert not list(tmp_path.glob(".*"))
    with ResultsWriter(tmp_path, "tracking") as later:
        assert later.folder == tmp_path / "run2"


def test_a_correction_bends_poses_and_depth_and_lost_poses_are_told_apart(tmp_path):
    states = ["waiting", "tracking", "lost", "lost", "holding", "holding", "holding"]
    with ResultsWriter(tmp_path, "run", save_depth=True) as writer:
        for k, state in enumerate(states):
            writer.add_motion(motion(k, State(state)))
        add_depth(writer, 5)
        add_depth(writer, 6, replace(RECTIFIED, size=(40, 24)))
        writer.correct(np.array([40_000, 60_000]) + START_US, np.array([np.eye(4), transform(np.eye(3), 4.0)]))
    result = esvo_py.load(tmp_path)
    assert np.allclose(result.poses[:, 0, 3], [0, 0, 0, 0, 2, 4], atol=1e-3)
    assert result.depth_at(result.t[4]).T_world_rect[0, 3] == pytest.approx(2, abs=1e-3)
    assert (result.states.tolist(), result.quality["state"].tolist()) == (states[1:], states)
    assert result.quality[["inlier_share", "residual_px", "landmarks"]][1].tolist() == (0.75, 0.25, 300)
    assert result.summary["state_seconds"] == {"waiting": 0.01, "tracking": 0.01, "lost": 0.02, "holding": 0.03}
    lines = (tmp_path / "trajectory.txt").read_text().splitlines()
    assert [line[:6] for line in lines[1:5]] == ["# lost", "170000", "170000", "# meas"]
    with h5py.File(tmp_path / "depth.part2.h5") as file:
        assert file["depth"].shape == (1, 24, 40)


def test_earlier_results_stay_until_the_new_are_accepted_and_other_files_always_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with OutputFolder(tmp_path, "refuse") as output:
        write_run(output.working, "old")
    (tmp_path / "picture.png").touch()
    with pytest.raises(ResultsError, match="--overwrite"):
        OutputFolder(tmp_path, "refuse")
    for mark in ("failed", "new"):
        with OutputFolder(tmp_path, "replace") as output:
            with pytest.raises(ResultsError, match="another run"):
                OutputFolder(tmp_path, "replace")
            write_run(output.working, mark)
            assert results.read_summary(tmp_path)["recording"] == "old"
            if mark == "new":
                output.accept()
    assert results.read_summary(tmp_path)["recording"] == "new"
    assert len(results.read_poses(tmp_path / "trajectory.txt")) == len(results.read_quality(tmp_path)) == 1
    assert {path.name for path in tmp_path.iterdir()} & {"notes.txt", "picture.png", UNFINISHED} == {"notes.txt"}


def test_a_killed_run_neither_blocks_its_folder_nor_is_overwritten(tmp_path):
    script = """
import os, pathlib, sys
from esvo_py.io.results_folder import OutputFolder
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.tracking.given import standing
held = OutputFolder(folder := pathlib.Path(sys.argv[1]), "refuse"), ResultsWriter(folder, "run")
held[1].add_motion(standing(5))
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    with OutputFolder(tmp_path, "keep") as output:
        write_run(output.working, "next")
    assert results.read_summary(tmp_path / "run2")["recording"] == "next"
    assert results.read_poses(tmp_path / "trajectory.txt")[:, 0].tolist() == [5e-6]


def test_a_folder_of_format_1_opens_whole_and_a_newer_one_is_refused(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "old")
    result = esvo_py.load(folder)
    assert (result.summary["format_version"], len(result.t), len(result.points), len(result.depth_t)) == (1, 37, 4, 7)
    assert (set(result.states), len(result.quality)) == ({"tracking"}, 0)
    depth = result.depth_at(result.t[-1])
    assert np.allclose(depth.T_world_rect[:3, 3], result.poses_at(depth.t)[:3, 3])
    assert main(["eval", str(folder), "--truth", str(folder / "groundtruth.txt")]) == 0
    assert "5.62 cm" in capsys.readouterr().out  # as that version printed
    assert "data:image/png" in (folder / "report.html").read_text("utf-8")

    (folder / "summary.json").write_text(json.dumps({"format_version": results.FORMAT_VERSION + 1}))
    with pytest.raises(ResultsError, match="newer"):
        esvo_py.load(folder)
