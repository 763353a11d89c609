"""The slam node alone, fed with the keyframes of a ring of corridors as the mapping node would send them."""

import signal

import numpy as np
import pytest
from corridors import LAP_M, RIG, building, drive

pytest.importorskip("rclpy")

from geometry_msgs.msg import PoseArray, PoseWithCovarianceStamped
from std_msgs.msg import UInt8MultiArray

from esvo_py.io.results import PLACES, read_summary
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import read_saved_map, write_saved_map
from esvo_py.numerics.geometry import R_BODY_OPTICAL, inverse, transform
from esvo_py.ros.frames import mounted
from esvo_py.ros.main import BAD_INPUT
from esvo_py.ros.node import LATCHED
from esvo_py.ros.wire import Parcel, Setup, pack, unpack

SCENE = building()
LAP = drive(SCENE, 0, LAP_M + 8)


class Mapping:
    """Starts a slam node and stands in for the other nodes, in a namespace that no earlier node has left traces in."""

    def __init__(self, robot, namespace, **parameters):
        self._robot, self._prefix, self.corrections, self.answers = robot, f"{namespace}/internal", [], []
        self._setup, self._keyframes, self._save = (
            robot.node.create_publisher(UInt8MultiArray, f"{self._prefix}/{name}", qos)
            for name, qos in (("setup", LATCHED), ("keyframes", 100), ("save", 1))
        )
        self._setup.publish(pack(Setup(RIG, mounted([0] * 6), "map", "odom", "base_link", "left", "rect")))
        self._listen("correction", LATCHED, self.corrections)
        self._listen("saved", 10, self.answers)
        robot.start("slam", namespace, **parameters)
        robot.until(lambda: robot.status(f"{namespace}/slam").get("ready") == "True", 180)
        robot.until(lambda: self._keyframes.get_subscription_count() and self._save.get_subscription_count())

    def _listen(self, name, qos, heard):
        self._robot.node.create_subscription(
            UInt8MultiArray, f"{self._prefix}/{name}", lambda raw: heard.append(unpack(raw).content), qos, raw=True
        )

    def send(self, keyframes, T_last_heard=None):
        """Returns the correction after the last of them."""
        for keyframe in keyframes:
            self._keyframes.publish(pack(Parcel(0, keyframe.t_us, (keyframe, None, np.eye(3), T_last_heard))))
            self._robot.more(self.corrections, 1)
        return self.corrections[-1]

    def save(self, path):
        self._save.publish(pack(Parcel(0, 0, str(path))))
        return self._robot.more(self.answers, 1)[-1][1]


def error_m(T_map_world, run):
    """Of the run's last pose, in the map that LAP makes."""
    T_map_rect = transform(R_BODY_OPTICAL) @ inverse(LAP.truth[0]) @ run.truth[-1]
    return np.linalg.norm((T_map_world @ run.keyframes[-1].T_world_rect - T_map_rect)[:3, 3])


def test_an_initial_pose_is_believed_and_a_restarted_node_closes_the_loop_in_its_old_map(robot, tmp_path):
    mapping = Mapping(robot, "/first", output=str(tmp_path))
    half, places = len(LAP.keyframes) // 2, robot.listen(PoseArray, "/first/places", LATCHED)
    assert np.array_equal(mapping.send(LAP.keyframes[:half]), np.eye(4))

    hints, hint = robot.node.create_publisher(PoseWithCovarianceStamped, "/initialpose", 1), PoseWithCovarianceStamped()
    robot.until(hints.get_subscription_count)
    hint.header.frame_id, hint.pose.pose.position.x = "map", 5.0
    hints.publish(hint)
    T_map_world = robot.more(mapping.corrections, 1)[-1]
    assert np.allclose(T_map_world, transform(np.eye(3), np.array([5.0, 0, 0])))

    assert "cannot write" in mapping.save(tmp_path / "nowhere" / "copy.npz")
    assert mapping.save(tmp_path / "copy.npz") == ""
    count = len(read_saved_map(tmp_path).places)
    robot.until(lambda: places and len(places[-1].poses) == count)
    with ResultsWriter(tmp_path, "launch"):  # as a launch file holds the run open
        robot.stop("slam", signal.SIGKILL)
        mapping = Mapping(robot, "/again", output=str(tmp_path))
    assert np.allclose(mapping.send(LAP.keyframes[half : half + 10], T_map_world), T_map_world)
    assert error_m(np.eye(4), LAP) > 0.5
    assert error_m(inverse(T_map_world) @ mapping.send(LAP.keyframes[half + 10 :]), LAP) < 0.15
    assert robot.stop("slam") == 0
    assert len(read_saved_map(tmp_path).places) > 1.5 * count
    assert "slam_restarted" in [finding["kind"] for finding in read_summary(tmp_path)["findings"]]


def test_in_a_saved_map_there_is_no_map_frame_until_a_place_is_recognised(robot, tmp_path):
    write_saved_map(tmp_path / PLACES, LAP.through().map_to_save(np.eye(3)))
    before, run = (tmp_path / PLACES).read_bytes(), drive(SCENE, 20, 26, seed=1, aside_m=0.3)
    mapping = Mapping(robot, "/later", map=str(tmp_path))
    assert mapping.send(run.keyframes[:3]) is None
    assert "waiting for a place of the saved map" in robot.status("slam")["message"]
    assert error_m(mapping.send(run.keyframes[3:]), run) < 0.15
    robot.until(lambda: robot.status("slam")["localised"] == "True")
    assert robot.stop("slam") == 0
    assert (tmp_path / PLACES).read_bytes() == before


def test_a_missing_map_ends_the_node(robot, tmp_path):
    robot.start("slam", map=str(tmp_path))
    assert robot.processes.pop("slam").wait(60) == BAD_INPUT
