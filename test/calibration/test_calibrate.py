"""`esvo calibrate` from three numbers, against the simulator's true rig."""

import re
from dataclasses import replace

import cv2
import event_files as files
import numpy as np
import pytest
from scenarios import WAVED, play, recording

from esvo_py.cli.main import main
from esvo_py.io.calibration import load_rig
from esvo_py.numerics.geometry import rotation_vector

GUESS = "--focal", "207", "--lens", "radtan", "--baseline", "0.147"  # the truth is near 199 and 0.15


def saved(folder, imu_ahead_us=0, count=None):
    left, right, imu = files.gather(recording(**WAVED)[1][:count])
    imu = files.shifted(imu, imu_ahead_us)
    np.save(folder / "left.npy", left)
    np.save(folder / "right.npy", right)
    np.savetxt(folder / "imu.txt", np.column_stack([imu["t"] / 1e6, imu["gyro"], imu["accel"]]), "%.6f")
    return [str(folder / "left.npy"), "--size", "240", "180"]


def angle_deg(A, B):
    return np.degrees(np.linalg.norm(rotation_vector(A[:3, :3] @ B[:3, :3].T)))


def test_three_numbers_become_a_calibration_that_tracks(tmp_path, capsys):
    (simulation, chunks), output = recording(**WAVED), tmp_path / "camchain.yaml"
    assert main(["calibrate", *saved(tmp_path, imu_ahead_us=15_000), *GUESS, "--output", str(output)]) == 0
    found, true, said = load_rig(output), simulation.true_rig, capsys.readouterr().out
    for camera, true_camera in zip(found.cameras, true.cameras):
        assert np.abs(camera.K - true_camera.K).max() < 1.5
        assert camera.distortion[0] == pytest.approx(true_camera.distortion[0], abs=0.01)
    assert angle_deg(found.T_right_left, true.T_right_left) < 0.2
    assert found.baseline_m == pytest.approx(true.baseline_m, rel=0.02)
    assert angle_deg(found.T_left_imu, true.T_left_imu) < 1
    assert found.imu_shift_s == pytest.approx(0.015, abs=0.002)

    focal, sigma = map(float, re.search(r"left focal length +(\S+) \+-([\d.]+)", said).groups())
    assert abs(focal - true.left.K[0, 0]) < 3 * sigma < 4
    assert cv2.imread(str(tmp_path / "camchain-rectified.png")).shape[1] > 2 * 240
    assert play(simulation, chunks, rig=replace(found, imu_shift_s=found.imu_shift_s - 0.015)).ate_cm() < 1.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*GUESS, "--output", "earlier.yaml"), "exists; choose another"),
        ((*GUESS[:4], "--output", "new.yaml"), "all of --focal, --lens and --baseline"),
        ((*GUESS, "--output", "new.yaml", "--duration", "600"), "at most 60"),
        ((*GUESS, "--output", "new.yaml"), "wave the rig for longer"),
    ],
)
def test_a_refusal_names_its_cause_and_touches_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "earlier.yaml").write_text("earlier")
    words, contents = saved(tmp_path, count=10), lambda: {path: path.read_bytes() for path in tmp_path.iterdir()}
    before = contents()
    assert main(["calibrate", *words, *arguments]) == 1
    assert message in capsys.readouterr().err
    assert contents() == before
