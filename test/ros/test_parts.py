"""What the nodes are made of, without processes."""

import fcntl
import os
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from esvo_py.data import IMU, Frame, Motion, Slice, State
from esvo_py.errors import EsvoError, SettingsError
from esvo_py.numerics.geometry import inverse, moved, rotation, rotation_vector, transform
from esvo_py.rig import Camera, Rig
from esvo_py.ros import cdr
from esvo_py.ros.frames import base_motion, in_zeroed_odom, matrix_of, mounted, zeroing
from esvo_py.ros.graph import private_environment
from esvo_py.ros.host import reclaim_shared_memory
from esvo_py.ros.parameters import Parameters, read_parameters
from esvo_py.ros.wire import Parcel, pack, unpack
from esvo_py.settings import Settings

SIZE = 64, 48
CAMERA = Camera(SIZE, np.array([[60.0, 0, 32], [0, 60, 24], [0, 0, 1]]), "radtan", np.zeros(4))
RIG = Rig(CAMERA, CAMERA, transform(np.eye(3), np.array([-0.1, 0, 0])))
POSE = transform(rotation(np.array([0.3, -0.2, 0.9])), np.array([1.0, 2, 3]))
MOTION = Motion(5, State.HOLDING, POSE, np.eye(4), np.array([1, -2, 0.5, 0.3, 0.7, -1]), np.eye(6), np.eye(6))


def test_stage_data_survives_the_wire():
    rows = np.arange(12, dtype=np.float32).reshape(3, 4)
    piece = Slice(10**15, rows, rows[:0], np.ones(3, IMU), 0.5)
    surface = np.arange(-7, 8, dtype=np.int8).reshape(3, 5)
    back = unpack(pack(Parcel(2, 7, (Frame(7, surface, surface.T, 0.1, (piece,)), MOTION, RIG))))
    frame, motion, rig = back.content
    assert (back.run, motion.state, frame.slices[0].t_us, rig.left.size) == (2, State.HOLDING, 10**15, SIZE)
    for array, sent in ((frame.right, surface.T), (frame.slices[0].left, rows), (frame.slices[0].imu, piece.imu)):
        assert array.dtype == sent.dtype
        assert np.array_equal(array, sent)
        assert array.flags.writeable
        assert array.flags.aligned


@given(st.integers(0, 600), st.binary(max_size=4), st.booleans())
def test_a_damaged_message_gives_a_value_or_a_clear_error(at, junk, cut):
    raw = pack(MOTION)
    try:
        value = unpack(raw[:at] + junk + (b"" if cut else raw[at + len(junk) :]))
    except EsvoError:
        return
    assert isinstance(value, Motion)


def test_rclpy_reads_the_bytes_that_we_write():
    read = pytest.importorskip("rclpy.serialization").deserialize_message
    from geometry_msgs.msg import PoseStamped
    from nav_msgs.msg import Odometry
    from nav_msgs.msg import Path as Trail
    from sensor_msgs.msg import CameraInfo, Image, PointCloud2
    from std_msgs.msg import UInt8MultiArray

    for frame in ("a", "odom", "kameraö1"):
        odometry = read(cdr.odometry(3_000_000_004, frame, "b", POSE, np.eye(6), MOTION.twist, 2 * np.eye(6)), Odometry)
        assert (odometry.header.stamp.sec, odometry.header.stamp.nanosec, odometry.header.frame_id) == (3, 4, frame)
        assert np.allclose(matrix_of(odometry.pose.pose.position, odometry.pose.pose.orientation), POSE)
        assert (odometry.twist.twist.angular.y, odometry.twist.covariance[35]) == (0.7, 2)
        assert read(cdr.pose(0, frame, POSE), PoseStamped).pose.position.z == 3
        assert read(cdr.path(frame, [(0, [1, 2, 3, 0, 0, 0, 1])] * 2), Trail).poses[1].pose.position.y == 2
        image = read(cdr.image(0, frame, np.ones((2, 3), np.float32)), Image)
        assert (image.height, image.width, image.step, len(image.data)) == (2, 3, 12, 24)
        info = read(cdr.camera_info(0, frame, SIZE, CAMERA.K), CameraInfo)
        assert (info.width, info.k[2], info.p[6], info.roi.do_rectify) == (64, 32, 24, False)
        cloud = read(cdr.cloud(0, frame, np.eye(3)[:2]), PointCloud2)
        assert (cloud.width, cloud.fields[2].offset, cloud.is_dense) == (2, 8, True)
        assert np.frombuffer(cloud.data, "<f4").tolist() == [1, 0, 0, 0, 1, 0]
    assert bytes(read(pack(MOTION), UInt8MultiArray).data) == pack(MOTION)[16:]


def test_the_default_mounting_looks_forward_and_a_positive_pitch_looks_down():
    assert np.allclose(mounted([0] * 6)[:3, :3] @ (0, 0, 1), (1, 0, 0))
    assert np.allclose(mounted([0, 0, 0, 0, np.pi / 2, 0])[:3, :3] @ (0, 0, 1), (0, 0, -1))


def test_the_base_twist_and_covariance_match_finite_differences():
    T_base_left, dt = mounted([0.3, -0.1, 0.5, 0.1, 0.2, 0.3]), 1e-6
    error = np.array([1, 2, -1, 0.5, -2, 1.0])
    doubts = np.outer(error, error), np.outer(MOTION.twist, MOTION.twist)
    motion = Motion(0, State.TRACKING, POSE, np.eye(4), MOTION.twist, *doubts)
    T, pose_covariance, twist, twist_covariance = base_motion(motion, T_base_left)

    step = inverse(T) @ moved(POSE, dt * MOTION.twist) @ inverse(T_base_left)
    assert np.allclose(twist, np.r_[step[:3, 3], rotation_vector(step[:3, :3])] / dt, atol=1e-4)
    assert np.allclose(twist_covariance, np.outer(twist, twist))
    off = transform(rotation(dt * error[3:]) @ POSE[:3, :3], POSE[:3, 3] + dt * error[:3]) @ inverse(T_base_left)
    base_error = np.r_[(off - T)[:3, 3] / dt, error[3:]]
    assert np.allclose(pose_covariance, np.outer(base_error, base_error), atol=1e-4)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ({"mounting": (1.0, 2.0)}, "six numbers"),
        ({"base_frame": "odom"}, "three different"),
        ({"rate": 0.0}, "expected 0.01 to 100"),
        ({"odom_fram": "x"}, "the nearest is 'odom_frame'"),
    ],
)
def test_bad_parameters_are_refused_with_the_reason(bad, reason):
    with pytest.raises(SettingsError, match=reason):
        Parameters.from_mapping(bad)


def test_the_parameter_file_holds_every_setting_at_its_default():
    document = yaml.safe_load((Path(__file__).parents[2] / "config" / "esvo.yaml").read_text())
    assert document["/**"]["ros__parameters"] == {spec.name: spec.default for spec in fields(Settings)}


def test_a_robots_parameter_file_is_read_as_people_save_it(tmp_path):
    path = tmp_path / "robot.yaml"
    path.write_bytes(
        b"\xef\xbb\xbf/**:\r\n  ros__parameters:\r\n    mounting: [1, 0, 5e-1, 0, 0, 0]\r\n    rate: 2\r\n"
    )
    assert Parameters.from_mapping(read_parameters(path)) == Parameters(mounting=(1, 0, 0.5, 0, 0, 0), rate=2.0)


def test_two_launches_get_different_domains_on_this_machine(monkeypatch):
    monkeypatch.setenv("FASTDDS_DEFAULT_PROFILES_FILE", "robot.xml")
    with private_environment() as one, private_environment() as other:
        assert one["ROS_DOMAIN_ID"] != other["ROS_DOMAIN_ID"]
        assert one["ROS_AUTOMATIC_DISCOVERY_RANGE"] == "LOCALHOST"
        assert "FASTDDS_DEFAULT_PROFILES_FILE" not in one


def test_only_the_shared_memory_of_dead_processes_is_reclaimed(tmp_path):
    names = ["fastdds_" + "a" * 16, "fastrtps_" + "b" * 16, "fastdds_" + "c" * 16, "fastdds_port7411", "faster"]
    for name in (name + ending for name in names for ending in ("", "_el")):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 0))
    with (tmp_path / f"{names[2]}_el").open() as alive:
        fcntl.flock(alive, fcntl.LOCK_EX)
        reclaim_shared_memory(tmp_path)
    assert {path.name.removesuffix("_el") for path in tmp_path.iterdir()} == set(names[2:])


def test_zeroing_keeps_the_tilt_and_turns_the_covariance():
    T, covariance = in_zeroed_odom(zeroing(POSE), POSE, np.diag([1.0, 0, 0, 0, 0, 0]))
    assert np.allclose([*T[:3, 3], T[1, 0]], 0)
    assert np.allclose(T[2, :3], POSE[2, :3])
    assert np.allclose(np.linalg.eigh(covariance)[1][:3, -1] ** 2, zeroing(POSE)[:3, 0] ** 2)
