"""Calibrations and settings files, as written by tools and as edited by people."""

import argparse
from dataclasses import replace
from pathlib import Path

import cv2
import dataset_folders
import event_files as files
import numpy as np
import pytest
import yaml

from esvo_py.cli.options import add_recording_arguments, parameters_from
from esvo_py.errors import CalibrationError, RecordingError, SettingsError
from esvo_py.io.calibration import load_rig
from esvo_py.io.camchain import to_kalibr, write_kalibr
from esvo_py.io.inputs import rig_for
from esvo_py.io.recording import open_recording
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.rig import Rig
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
        ("173.0", "462.0", "principal point"),
        ("0.004", ".inf", "timeshift"),
    ],
)
def test_a_faulty_calibration_gets_one_line_that_names_it(tmp_path, old, new, message):
    with pytest.raises(CalibrationError, match=f"camchain.yaml.*{message}") as caught:
        load_rig(edited(tmp_path, lambda text: text.replace(old, new)))
    assert "\n" not in str(caught.value)


def test_aliases_may_repeat_but_not_multiply(tmp_path):
    assert_same_pair(load_rig(edited(tmp_path, lambda text: f"{text}a: &a 1\nb: [{'*a, ' * 99}]")))
    bomb = "".join(f"k{i + 1}: &k{i + 1} [*k{i}, *k{i}]\n" for i in range(8))
    for more in (f"k0: &k0 [{'1, ' * 1000}]\n{bomb}", "k: &k [*k]"):
        with pytest.raises(CalibrationError, match="aliases are nested"):
            load_rig(edited(tmp_path, lambda text, more=more: text + more))


def test_openvins_places_each_camera_on_the_imu(tmp_path):
    chain = to_kalibr(RIG)
    for camera in chain.values():
        camera["T_imu_cam"] = np.linalg.inv(camera.pop("T_cam_imu")).tolist()
        camera.pop("T_cn_cnm1", None)
    rig = load_rig(edited(tmp_path, lambda _: "%YAML:1.0\n" + yaml.dump(chain)))
    assert_same_pair(rig)
    assert np.allclose(rig.T_left_imu, RIG.T_left_imu)


@pytest.mark.parametrize(("left", "right"), [("davis/left", "davis/right"), ("cam_a", "cam_b")])
@pytest.mark.parametrize("exchanged", [False, True])
def test_rostopic_says_which_of_kalibrs_cameras_is_the_left(tmp_path, left, right, exchanged):
    backwards = Rig(RIG.right, RIG.left, np.linalg.inv(RIG.T_right_left), RIG.T_right_left @ RIG.T_left_imu)
    chain = to_kalibr(backwards if exchanged else RIG)
    for camera, name in zip(chain.values(), (right, left) if exchanged else (left, right)):
        camera["rostopic"] = f"/{name}/image_raw"
    path = edited(tmp_path, lambda _: yaml.dump(chain))
    rows = [(1, f"/{name}/events", "dvs_msgs/msg/EventArray", files.array_message(EVENTS)) for name in (left, right)]
    with open_recording(files.write_messages(tmp_path / "a", rows)) as recording:
        rig = rig_for(recording, path)
    assert_same_pair(rig)
    assert np.allclose(rig.T_left_imu, RIG.T_left_imu)


@pytest.mark.parametrize("model", ["radtan", "equidistant"])
def test_inivation_dv_xml(tmp_path, model):
    left, right = replace(PLAIN.left, model=model), replace(PLAIN.right, model=model, distortion=np.ones(4))
    rig = replace(RIG, left=left, right=right)
    storage = cv2.FileStorage(str(tmp_path / "stereo.xml"), cv2.FILE_STORAGE_WRITE)
    for name, camera in zip(("DAVIS346_00000499", "DAVIS346_00000198"), rig.cameras):
        storage.startWriteStruct(name, cv2.FileNode_MAP)
        storage.write("camera_matrix", camera.K)
        storage.write("distortion_coefficients", camera.distortion[:, None])
        storage.write("image_width", 346)
        storage.write("image_height", 260)
        storage.endWriteStruct()
    storage.write("R", rig.T_right_left[:3, :3].copy())
    storage.write("T", 1000 * rig.T_right_left[:3, 3:])
    storage.write("use_fisheye_model", int(model == "equidistant"))
    storage.release()
    assert_same_pair(load_rig(tmp_path), rig)


def test_dsec_as_downloaded_gets_its_imu(tmp_path):
    events, imu, name = files.random_events(3000), files.steady_imu(4, files.EPOCH_US - 3_000_000), "zurich_city_04"
    dataset_folders.write_dsec(tmp_path, events, events, None, RIG, None)
    for old, new in (("events/left", "events_left"), ("events/right", "events_right"), ("calibration",) * 2):
        (tmp_path / old).rename(tmp_path / f"{name}_a_{new}")
    drive, mountings = tmp_path / "lidar_imu/data" / name, tmp_path / "lidar_imu/imu_calibration"
    for folder in (drive, mountings):
        folder.mkdir(parents=True)
    rows = [(sample["t"], "/imu/data", "sensor_msgs/msg/Imu", files.imu_message(sample, True)) for sample in imu]
    files.write_messages(drive / "lidar_imu.bag", rows)
    (mountings / "cam0_to_imu0.yaml").write_text(yaml.dump({"T_cam0_imu0": RIG.T_left_imu.tolist()}))
    with open_recording(tmp_path / f"{name}_a_events_left") as recording:
        assert np.allclose(rig_for(recording, None).T_left_imu, RIG.T_left_imu)
        assert np.array_equal(files.gather(recording.chunks())[2], imu[600:])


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
