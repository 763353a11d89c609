"""Calibrations and settings files, as written by tools and as edited by people."""

import argparse
from dataclasses import replace
from pathlib import Path

import cv2
import event_files as files
import numpy as np
import pytest

from esvo_py.cli.options import add_recording_arguments, parameters_from
from esvo_py.errors import CalibrationError, RecordingError, SettingsError
from esvo_py.io.calibration import load_rig, write_kalibr
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import open_recording
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.settings import Settings

PLAIN = files.plain_rig()
RIG = replace(
    PLAIN,
    left=replace(PLAIN.left, distortion=np.array([-0.3, 0.1, 1e-5, 0, 0.01])),
    T_right_left=transform(rotation(np.array([0.01, -0.03, 0.02])), np.array([-0.1, 0.002, 0.003])),
    imu_shift_s=0.004,
)
EVENTS = files.random_events(100)


def assert_same_pair(rig, expected=RIG):
    assert np.allclose(rig.T_right_left, expected.T_right_left, atol=1e-9)
    for camera, other in zip(rig.cameras, expected.cameras):
        assert (camera.size, camera.model) == (other.size, other.model)
        assert np.allclose(camera.K, other.K)
        assert np.allclose(np.trim_zeros(camera.distortion, "b"), np.trim_zeros(other.distortion, "b"))


def edited(folder, change):
    write_kalibr(RIG, folder / "camchain.yaml")
    (folder / "camchain.yaml").write_bytes(change((folder / "camchain.yaml").read_text()).encode())
    return folder / "camchain.yaml"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("1.0e-05", "1e-5"),
        lambda text: "%YAML:1.0\n---\n" + text.replace("  ", "\t"),
        lambda text: text.replace("220.0", "'220'").replace("radtan", "Radtan"),
    ],
)
def test_kalibr_as_people_save_it(tmp_path, change):
    rig = load_rig(edited(tmp_path, change))
    assert_same_pair(rig)
    assert np.allclose(rig.T_left_imu, RIG.T_left_imu)
    assert rig.imu_shift_s == 0.004


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("intrinsics", "intrinsic", "no entry 'intrinsics'"),
        ("220.0", "220,0", "intrinsics has 5 numbers"),
        ("220.0", "abc", "wrong form"),
        ("220.0", ".nan", "not finite"),
        ("pinhole", "omni", "omni"),
        ("radtan", "fov", "fov"),
        ("[346, 260]", "[4000, 3000]", "4000x3000"),
        ("[346, 260]", "[346, 260", "line"),
        ("-0.1]", "-100.0]", "baseline is 100"),
        ("cam1", "cam0", "'cam0' is given twice"),
        ("cam1", "imu", "two cameras"),
        ("0.004", ".inf", "timeshift"),
    ],
)
def test_a_faulty_calibration_gets_one_line_that_names_it(tmp_path, old, new, message):
    with pytest.raises(CalibrationError, match=f"camchain.yaml.*{message}") as caught:
        load_rig(edited(tmp_path, lambda text: text.replace(old, new)))
    assert "\n" not in str(caught.value)


def test_opencv_file_storage(tmp_path):
    storage = cv2.FileStorage(str(tmp_path / "stereo.yml"), cv2.FILE_STORAGE_WRITE)
    matrices = RIG.left.K, RIG.left.distortion, RIG.right.K, RIG.right.distortion, *np.hsplit(RIG.T_right_left[:3], [3])
    for name, matrix in zip(("M1", "D1", "M2", "D2", "R", "T"), matrices):
        storage.write(name, matrix.copy())
    storage.release()
    assert_same_pair(load_rig(tmp_path))
    assert load_rig(tmp_path, (320, 240)).left.size == (320, 240)


@pytest.mark.parametrize("name", ["a.bag", "a"])
@pytest.mark.parametrize("offset", [(-0.1, 0, 0), (0, -0.1, 0.01)])
def test_camera_info_gives_the_pair_without_an_imu(tmp_path, name, offset):
    rig = replace(RIG, T_right_left=transform(RIG.T_right_left[:3, :3], np.array(offset)))
    with open_recording(files.write_bag(tmp_path / name, EVENTS, EVENTS, rig=rig)) as recording:
        assert_same_pair(recording.rig(), rig)
        assert recording.rig().T_left_imu is None


def test_a_file_beside_a_bag_adds_the_imu_and_one_that_differs_is_named(tmp_path):
    with open_recording(files.write_bag(tmp_path / "a.bag", EVENTS, EVENTS, rig=RIG)) as recording:
        write_kalibr(PLAIN, tmp_path / "camchain.yaml")
        assert_same_pair(recording.rig(), files.plain_rig())
        assert "camchain.yaml and the bag's CameraInfo differ" in recording.findings[0].message
        write_kalibr(RIG, tmp_path / "camchain.yaml")
        assert np.allclose(recording.rig().T_left_imu, RIG.T_left_imu)


def test_rig_for_names_what_is_missing(tmp_path):
    with open_recording(files.write_bag(tmp_path / "a.bag", EVENTS, EVENTS)) as recording:
        with pytest.raises(CalibrationError, match="--calibration"):
            rig_for(recording, None)
        with pytest.raises(CalibrationError, match="not a file"):
            rig_for(recording, tmp_path / "vga.yaml")
        write_kalibr(files.plain_rig((640, 480)), tmp_path / "vga.yaml")
        with pytest.raises(CalibrationError, match="346x260 but the calibration is for 640x480"):
            rig_for(recording, tmp_path / "vga.yaml")
    with open_recording(files.write_columns(tmp_path / "a.h5", EVENTS)) as recording:
        with pytest.raises(RecordingError, match="one camera only"):
            rig_for(recording, None)
        assert rig_for(recording, None, mono=True).left.size == (640, 480)


def settings(folder, text, *flags):
    (folder / "config.yaml").write_bytes(text.encode())
    parser = argparse.ArgumentParser()
    add_recording_arguments(parser)
    words = ["in", "--output", "out", "--config", str(folder / "config.yaml"), *flags]
    return parameters_from(parser.parse_args(words)).settings


def test_settings_flat_or_as_ros_parameters(tmp_path):
    expected = Settings(mapper="dense", edge_points=900)
    assert settings(tmp_path, "\ufeffmapper: dense\r\nedge_points: 900\r\n") == expected
    assert settings(tmp_path, "/**:\n  ros__parameters: {mapper: dense, edge_points: 900, publish_tf: no}") == expected
    assert settings(tmp_path, "mapper: dense", "--mapper", "rays", "--no-imu") == Settings(mapper="rays", use_imu=False)
    assert settings(tmp_path, "map_points: 1e6") == Settings(map_points=1_000_000)
    assert settings(tmp_path, "") == Settings()
    assert settings(tmp_path, (Path(__file__).parents[2] / "config/esvo.yaml").read_text()) == Settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("edge_point: 900", "nearest is 'edge_points'"),
        ("/**:\n  ros__parameters:\n    use_imo: false", "nearest is 'use_imu'"),
        ("edge_points: many", "expected a value like 5000"),
        ("edge_points=900", "name: value"),
        ("a: {mapper: rays}\nb: {mapper: dense}", "both"),
        ("a: &a {b: *a}", "YAML"),
    ],
)
def test_faulty_settings(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message):
        settings(tmp_path, text)
