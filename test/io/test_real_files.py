"""Public recordings and calibrations give the values that their own tools give."""

import json
from itertools import pairwise

import numpy as np
import pytest
import yaml
from event_files import read_all

from esvo_py.cli.main import main
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io.calibration import load_rig
from esvo_py.io.recording import open_recording
from esvo_py.numerics.geometry import from_quaternion

EVT3_BAG = (640, 480), 343474, 125183, 7139845, 9218023, 116731888, 80879209
# Size, events, ON, first and last time, sums of x and y.
RECORDINGS = {
    "ros1_eventpacket_evt3": EVT3_BAG,
    "ros2_db3_evt3": EVT3_BAG,
    "ros1_eventarray_legacy_evt3": EVT3_BAG,
    "ros2_db3_libcaer_rollover": ((640, 480), 334331, 181908, 1702309120762236, 1702309122762222, 111651612, 82801007),
    "ros2_mcap_test_events_2": ((346, 260), 571266, 211043, 1744227144732712, 1744227145732708, 118469679, 78763572),
    "ros2_db3_mono_cd": ((640, 480), 100, 50, 0, 99, 34450, 26450),
    "aedat4/aestream_davis.aedat4": ((346, 260), 117667, 72363, 1633953690975950, 1633953691105949, 17676033, 10498046),
    "prophesee/evt2_sample.raw": ((640, 480), 539481, 367855, 1317888, 1367888, 171811022, 110162026),
    "prophesee/evt3_pedestrians.raw": ((1280, 720), 5000, 2894, 5840504, 5885714, 3415152, 1425333),
    "prophesee/evt3_sample.raw": ((1280, 720), 219596, 115532, 11718656, 11727457, 159113225, 85638051),
    "prophesee/ncars_obj_004397_td.dat": (None, 4407, 1671, 0, 99937, 108033, 134194),
}
# Size, model, left fx, baseline.
CALIBRATIONS = {
    "mvsec_indoor_flying": ((346, 260), "equidistant", 226.38019, 0.09988),
    "mvsec_indoor_flying/camchain-imucam-indoor_flying.yaml": ((346, 260), "equidistant", 226.38019, 0.09988),
    "mvsec_indoor_flying/camchain-imucam-indoor_flying_left_ros.yaml": ((346, 260), "equidistant", 226.38019, 0.09988),
    "kalibr_radtan_hku": ((346, 260), "radtan", 249.69341, 0.05969),
    "opencv_vins_esvio": ((346, 260), "radtan", 249.69341, 0.05969),
    "kalibr_radtan_tub": ((346, 260), "radtan", 254.76575, 0.14425),
    "dsec_zurich_city_04_a": ((640, 480), "radtan", 553.46868, 0.59903),
    "tum_vie": ((1280, 720), "equidistant", 1049.58309, 0.11847),
    "vector/small_scale_joint_camera_extrinsic_results.yaml": ((640, 480), "radtan", 327.32749, 0.17025),
    "vector/large_scale_joint_camera_extrinsic_results.yaml": ((640, 480), "radtan", 327.32749, 0.17174),
    "opencv_stereo_davis": ((240, 180), "radtan", 222.92307, 0.19387),
    "esvo/rpg": ((240, 180), "radtan", 196.639, 0.14805),
    "esvo/upenn": ((346, 260), "equidistant", 226.380, 0.09988),
    "esvo/hkust": ((346, 260), "radtan", 263.796, 0.07308),
    "esvo/dsec": ((640, 480), "radtan", 553.469, 0.59903),
    "esvo2/dsec": ((640, 480), "radtan", 553.469, 0.59903),
    "esvo2/vector": ((640, 480), "radtan", 327.32749, 0.17),
    "esvo2/dvx_7.9": ((640, 480), "radtan", 434.948, 0.54860),
    "esvo2/dvx_7.11": ((640, 480), "radtan", 434.178, 0.49671),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_recordings(real_data, name):
    events, _, _, findings = read_all(real_data / "formats" / name)
    with open_recording(real_data / "formats" / name) as recording:
        found = (
            *recording.sizes,
            len(events),
            events["p"].sum(),
            *events["t"][[0, -1]],
            events["x"].sum(),
            events["y"].sum(),
        )
    assert found == RECORDINGS[name]
    assert not findings


def test_aedat4_imu_is_in_si_units(real_data):
    imu = read_all(real_data / "formats/aedat4")[2]
    assert len(imu) == 130
    assert np.linalg.norm(imu["accel"], axis=1).mean() == pytest.approx(9.8, abs=1)


def test_a_bag_of_poses(real_data, capsys):
    assert main(["info", str(real_data / "formats/ros1_dsec_pose_bag"), "--json"]) == 0
    about = json.loads(capsys.readouterr().out)
    assert about["streams"] == []
    assert about["truth"] == pytest.approx({"poses": 6205, "first_us": 36339513459, "last_us": 36965248367}, abs=1)


def test_dsecs_poses_are_the_lidars(real_data, tmp_path):
    """A car drives where its camera looks: along z."""
    (tmp_path / "pose.bag").symlink_to(next((real_data / "formats/ros1_dsec_pose_bag").iterdir()))
    with open_recording(tmp_path / "pose.bag") as recording:
        with pytest.raises(RecordingError, match=r"whose poses.*cam_to_lidar"):
            recording.truth()
        (tmp_path / "calibration").symlink_to(real_data / "calibration/dsec_zurich_city_04_a")
        rows = recording.truth()
    steps = [from_quaternion(a[4:]).T @ (b[1:4] - a[1:4]) for a, b in pairwise(rows)]
    assert np.sum(steps, 0) / np.linalg.norm(np.sum(steps, 0)) == pytest.approx((0, 0, 1), abs=0.06)


@pytest.mark.parametrize(
    "name", ["emp_xie2017/box1.txt", "emp_xie2017/box2.txt", "dikov_edvs/Fan_disp8.dat", "dikov_edvs/movingPersons.dat"]
)
def test_stereo_text(real_data, name):
    table = np.loadtxt(real_data / "stereo" / name, usecols=range(5))
    for side, events in enumerate(read_all(real_data / "stereo" / name)[:2]):
        rows = table[table[:, 4] == side, :4].clip(0)  # OFF may be -1
        assert np.array_equal(
            np.column_stack([events[field] for field in "txyp"]), rows[rows[:, 0].argsort(kind="stable")]
        )


@pytest.mark.parametrize("name", ["slider_depth", "ecd_snippets/poster_6dof", "mvsec_flying1_left_depth"])
def test_mono_text(real_data, name):
    table = np.loadtxt(next((real_data / "mono" / name).glob("events*.txt")))
    events = read_all(real_data / "mono" / name)[0]
    expected = np.rint(table[:, [0, 1, 2, -1]] * (1e6, 1, 1, 1))
    assert (np.abs(np.column_stack([events[field] for field in "txyp"]) - expected) <= (1, 0, 0, 0)).all()


@pytest.mark.parametrize("name", CALIBRATIONS)
def test_calibrations(real_data, name):
    rig, (size, model, fx, baseline_m) = load_rig(real_data / "calibration" / name), CALIBRATIONS[name]
    assert (rig.left.size, rig.left.model) == (size, model)
    assert rig.left.K[0, 0] == pytest.approx(fx, abs=6e-4)
    assert rig.baseline_m == pytest.approx(baseline_m, abs=6e-6)
    assert rig.T_right_left[0, 3] < -0.9 * baseline_m


@pytest.mark.parametrize(
    ("one", "other", "same_imu"),
    [
        ("mvsec_indoor_flying", "esvo2/upenn", True),
        ("dsec_zurich_city_04_a", "esvo/dsec", False),
        ("kalibr_radtan_hku", "opencv_vins_esvio", False),
        ("tum_vie", "esvo2/tum_desk", True),
        ("vector/small_scale_joint_camera_extrinsic_results.yaml", "esvo2/vector", True),
    ],
)
def test_dialects_agree_about_one_rig(real_data, one, other, same_imu):
    a, b = (load_rig(real_data / "calibration" / name) for name in (one, other))
    assert np.allclose(
        a.T_right_left, b.T_right_left, atol=0.03 if "vector" in one else 2e-4
    )  # drawing and measurement
    if same_imu:
        assert np.allclose(a.T_left_imu[:3, :3], b.T_left_imu[:3, :3], atol=0.04)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ros_camera_info_mono", "no stereo"),
        ("ros_camera_info_mono/DSEC.yaml", "two cameras"),
        ("vector", "large_scale.*small_scale"),
    ],
)
def test_one_camera_or_two_rigs_are_refused(real_data, name, message):
    with pytest.raises(CalibrationError, match=message):
        load_rig(real_data / "calibration" / name)


@pytest.mark.parametrize(("index", "side"), [(0, "left"), (1, "right")])
def test_rectification_agrees_with_mvsecs_maps(real_data, index, side):
    folder = real_data / "calibration/mvsec_indoor_flying"
    entry = yaml.safe_load((folder / "camchain-imucam-indoor_flying.yaml").read_text())[f"cam{index}"]
    R, P = np.array(entry["rectification_matrix"]), np.array(entry["projection_matrix"])
    official = np.dstack([np.loadtxt(folder / f"indoor_flying_{side}_{axis}_map.txt") for axis in "xy"])
    assert np.abs(load_rig(folder).cameras[index].to_rectified(R, P[:, :3]) - official).max() < 0.05
