"""`import esvo_py`, as a user would."""

import gc
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scenarios import recording

import esvo_py
from esvo_py.evaluation.trajectory import score_trajectory
from esvo_py.io.camchain import to_kalibr, write_kalibr
from esvo_py.numerics.geometry import apply


@pytest.fixture(scope="module")
def simulation():
    return recording(seconds=1)[0]


@pytest.fixture(scope="module")
def arrays():
    chunks = recording(seconds=1)[1]
    return [np.concatenate([getattr(chunk, name) for chunk in chunks]) for name in ("left", "right", "imu")]


@pytest.fixture(scope="module")
def result(simulation, arrays):
    return esvo_py.run(*arrays[:2], simulation.rig, arrays[2])


def rows(events):
    return np.column_stack([events["x"], events["y"], events["t"] / 1e6, 2.0 * events["p"] - 1])


def test_the_import_is_cheap():
    script = "import sys, esvo_py; print([name for name in ('numpy', 'numba', 'cv2') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_poses_depth_and_map_fit_the_truth_and_each_other(simulation, result):
    assert score_trajectory(result.trajectory, simulation.truth).ate_m < 0.01
    assert set(result.states) == {"tracking"}
    assert len(result.quality) > len(result.t) > 80

    between = result.poses_at([result.t[0] - 1, result.t[40], result.t[40:42].mean(), np.nan])
    assert np.isnan(between[[0, 3]]).all()
    assert np.allclose(between[1:3], [result.poses[40], result.poses[40:42].mean(0)], atol=1e-4)

    depth = result.depth_at(result.t[-1])
    true_m = simulation.true_depth(round(depth.t * 1e6), simulation.rig.rectified)
    assert np.nanmedian(np.abs(depth.metres / true_m - 1)) < 0.05
    v, u = (index[::20] for index in np.nonzero(depth.metres > 0))
    seen = np.column_stack([u, v, np.ones(len(u))]) @ np.linalg.inv(depth.K).T * depth.metres[v, u, None]
    assert np.median(np.linalg.norm(apply(depth.T_world_rect, seen)[:, None] - result.points, axis=2).min(1)) < 0.06


def test_another_layout_gives_the_same_result_and_its_folder_lasts_as_long_as_it(simulation, arrays, result):
    left, right, imu = arrays
    columns = {"timestamp": right["t"], "x": right["x"], "y": right["y"], "polarity": right["p"] > 0}
    imu_rows = np.column_stack([imu["t"] / 1e6, imu["gyro"], imu["accel"]])
    other = esvo_py.run(rows(left), columns, to_kalibr(simulation.rig), imu_rows, save_depth=False)
    np.testing.assert_allclose(other.trajectory, result.trajectory, rtol=0, atol=2e-3)
    folder = other.folder
    del other
    gc.collect()
    assert not folder.exists()


def test_poses_in_utm_coordinates_give_an_exact_map(simulation, arrays, tmp_path):
    far = np.array([465_000, 5_247_000, 400])
    near = esvo_py.run(*arrays[:2], simulation.rig, poses=simulation.truth, save_depth=False)
    esvo_py.run(*arrays[:2], simulation.rig, poses=simulation.truth + np.r_[0, far, 0, 0, 0, 0], output=tmp_path)
    points = esvo_py.load(tmp_path).points[::10] - far
    assert np.median(np.linalg.norm(points[:, None] - near.points, axis=2).min(1)) < 0.002


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda left, right: {"left": None}, "does not hold events"),
        (lambda left, right: {"left": rows(left)[:, :3]}, "does not hold events"),
        (lambda left, right: {"right": rows(right) * (3, 3, 1, 1)}, "calibration is for 240x180"),
        (lambda left, right: {"left": right, "right": left}, "swapped"),
        (lambda left, right: {"left": left[:300], "right": right[:300]}, "no pose was found"),
        (lambda left, right: {"left": left[:0], "right": right[:0]}, "no events"),
        (lambda left, right: {"imu": np.zeros((9, 6))}, "t gx gy gz"),
        (lambda left, right: {"calibration": np.eye(3)}, "give a file"),
        (lambda left, right: {"calibration": {"cam0": {}}}, "the calibration"),
        (lambda left, right: {"calibration": "missing.yaml"}, "missing.yaml"),
        (lambda left, right: {"poses": np.eye(4)}, "qx qy qz qw"),
        (lambda left, right: {"maper": "dense"}, "the nearest is 'mapper'"),
    ],
)
def test_wrong_input_is_named(simulation, arrays, change, cause):
    given = {"left": arrays[0], "right": arrays[1], "calibration": simulation.rig} | change(*arrays[:2])
    with pytest.raises(esvo_py.EsvoError, match=cause):
        esvo_py.run(**given)


def test_times_in_another_unit_are_named(result):
    with pytest.raises(esvo_py.EsvoError, match="in seconds"):
        result.poses_at(result.t * 1e6)
    with pytest.raises(esvo_py.EsvoError, match="no depth image near"):
        result.depth_at(0)


def test_the_manuals_example_runs(simulation, arrays, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_kalibr(simulation.rig, tmp_path / "camchain.yaml")
    for name, array in zip(("left", "right", "imu"), arrays):
        np.save(name, array)
    text = (Path(__file__).parents[1] / "docs/python.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert re.search(r"<Result: \d\d poses, \d\d depth images, \d+ points>", capsys.readouterr().out)
