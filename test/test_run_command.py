"""`esvo run` loses nothing and ignores nothing."""

import math
import signal
import subprocess
import sys

import pytest
from scenarios import recording

import esvo_py
from esvo_py.cli.main import main
from esvo_py.io.results import read_map, read_poses, read_summary
from esvo_py.pipeline import Pipeline
from esvo_py.simulation.folder import CALIBRATION, POSES, bag_path, write_simulation


@pytest.fixture(scope="module")
def sequence(tmp_path_factory):
    write_simulation(recording(seconds=1)[0], folder := tmp_path_factory.mktemp("sequence"))
    return folder


def words(sequence, output, *flags):
    return list(
        map(str, ("run", bag_path(sequence), "--output", output, "--calibration", sequence / CALIBRATION, *flags))
    )


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_good_results_survive_a_failed_run_and_being_used_as_input(sequence, tmp_path, capsys):
    assert main(words(sequence, tmp_path)) == 0
    good = contents(tmp_path)
    assert main(words(sequence, tmp_path, "--overwrite", "--poses", tmp_path / "trajectory.txt")) == 1
    assert "is an input" in capsys.readouterr().err
    assert main(words(sequence, tmp_path, "--overwrite", "--duration", 0.03)) == 1
    assert "no pose was found in 0.03 s" in capsys.readouterr().err
    assert contents(tmp_path) == good
    assert main(words(sequence, tmp_path, "--overwrite", "--duration", 0.6)) == 0
    assert read_summary(tmp_path)["duration_s"] == pytest.approx(0.6, abs=0.02)
    assert {path.name for path in tmp_path.iterdir()} == set(good)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_every_file(sequence, tmp_path, monkeypatch, number):
    step, end_us = Pipeline.step, recording(seconds=1)[1][-1].until_us

    def interrupted(pipeline, piece, frame):
        if pipeline.rig.left.size == (240, 180) and piece.t_us > end_us - 300_000:  # and not the warm-up's rig
            signal.raise_signal(number)
        return step(pipeline, piece, frame)

    monkeypatch.setattr(Pipeline, "step", interrupted)
    assert main(words(sequence, tmp_path)) == 130
    assert 30 < len(read_poses(tmp_path / "trajectory.txt")) < 75
    assert len(read_map(tmp_path / "map.ply")) > 10
    assert {"summary.json", "report.html"} < set(contents(tmp_path))


def test_a_limit_on_file_size_leaves_files_that_open(sequence, tmp_path):
    limit = 8 * math.prod(recording(seconds=1)[0].rig.rectified.size) + 120_000  # room for a few sparse images
    script = f"import resource as r, runpy; r.setrlimit(r.RLIMIT_FSIZE, ({limit},) * 2); runpy.run_module('esvo_py')"
    assert main(words(sequence, tmp_path / "compiled", "--save-depth")) == 0
    command = [sys.executable, "-B", "-c", script, *words(sequence, tmp_path, "--save-depth")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot write" in done.stderr
    result = esvo_py.load(tmp_path)
    assert 0 < len(result.depth_t) < 17
    assert result.depth_at(result.depth_t[-1]).metres.ndim == result.points.ndim == 2


def test_the_file_then_set_then_the_flags(sequence, tmp_path):
    (tmp_path / "robot.yaml").write_text(
        f"calibration: {sequence / CALIBRATION}\nposes: {sequence / POSES}\nsave_depth: true\n"
        f"output: {tmp_path / 'out'}\nedge_points: 900\nmap_points: 2000\nduration: 0.9\n"
    )
    flags = "--config", tmp_path / "robot.yaml", "--set", "edge_points=1e3", "--set", "duration=0.7", "--duration", 0.5
    assert main(["run", str(bag_path(sequence)), *map(str, flags)]) == 0
    result = esvo_py.load(tmp_path / "out")
    assert [result.summary["settings"][name] for name in ("edge_points", "map_points")] == [1000, 2000]
    assert result.summary["calibration"]["source"] == str(sequence / CALIBRATION)
    assert result.summary["duration_s"] == pytest.approx(0.5, abs=0.02)
    assert len(result.depth_t) > 5
    assert result.poses[0, :3, 3] == pytest.approx(read_poses(sequence / POSES)[0, 1:4], abs=0.05)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--set", "edge_points"], "KEY=VALUE"),
        (["--set", "edge_point=900"], "the nearest is 'edge_points'"),
        (["--set", "use_imu=perhaps"], "expected a value like True"),
        (["--set", "mounting=[[1]]"], "nested"),
        (["--poses", "odometry"], "live robot"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(sequence, tmp_path, capsys, flags, cause):
    assert main(words(sequence, tmp_path / "out", *flags)) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("level", ["a{n}: &a{n} {{x: *a{m}, y: *a{m}}}", "a{n}: &a{n} [*a{m}, *a{m}]"])
def test_nested_aliases_are_refused(sequence, tmp_path, capsys, level):
    levels = ["a0: &a0 {}", *(level.format(n=n, m=n - 1) for n in range(1, 9))]
    (tmp_path / "bomb.yaml").write_text("\n".join(levels))
    assert main(words(sequence, tmp_path / "out", "--config", tmp_path / "bomb.yaml")) == 1
    assert "nested" in capsys.readouterr().err


def test_rerun_is_asked_for_by_name_where_it_is_missing(sequence, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "rerun", None)
    monkeypatch.delitem(sys.modules, "esvo_py.evaluation.viewer", raising=False)
    assert main(words(sequence, tmp_path / "out", "--rerun", "file")) == 1
    assert "[rerun]" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_rerun_recording_holds_the_run(sequence, tmp_path):
    pytest.importorskip("rerun", reason="it is in the extra [rerun]")
    assert main(words(sequence, tmp_path, "--rerun", "file")) == 0
    written = (tmp_path / "run.rrd").read_bytes()
    assert all(name in written for name in (b"map/camera/left", b"map/cloud", b"map/path", b"quality/landmarks"))
