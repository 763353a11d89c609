"""One graph of real processes behind cameras that behave as metavision_driver does. Each test leaves it running."""

import json
import signal
import subprocess
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("event_camera_msgs.msg", reason="scripts/messages builds it")

from diagnostic_msgs.msg import DiagnosticArray
from live_cameras import Cameras
from nav_msgs.msg import Odometry
from nav_msgs.msg import Path as Trail
from rcl_interfaces.srv import DescribeParameters, SetParameters
from rclpy.parameter import Parameter
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage

from esvo_py.io.camchain import write_kalibr
from esvo_py.io.results import read_map, read_poses
from esvo_py.numerics.geometry import rotation_vector
from esvo_py.ros.frames import Tree, matrix_of, mounted, nanoseconds
from esvo_py.ros.graph import command
from esvo_py.ros.main import BAD_INPUT
from esvo_py.ros.node import ALL_LATCHED, LATCHED

MOUNTING = [0.2, 0.05, 0.4, 0.0, 0.1, 0.3]
SLOW_MAPPER = """
import time
from esvo_py.mapping.stage import Mapper
from esvo_py.ros.main import main
step = Mapper.step
Mapper.step = lambda *arguments: time.sleep(0.2) or step(*arguments)
main("mapping")
"""
STUCK_DEPTH = """
import threading
from esvo_py.depth.stage import DepthStage
from esvo_py.ros.main import main
step = DepthStage.step
DepthStage.step = lambda *a: step(*a) if threading.current_thread().name == "MainThread" else threading.Event().wait()
main("mapping")
"""


@pytest.fixture(scope="module")
def parameters(recorded, tmp_path_factory):
    output = tmp_path_factory.mktemp("live")
    return {"calibration": str(recorded.calibration), "mounting": MOUNTING, "output": str(output)}


@pytest.fixture(scope="module")
def cameras(robot, recorded, parameters):
    """The nodes start against the flow of data, before there is any."""
    robot.listen(Odometry, "/esvo/odometry")
    robot.listen(DiagnosticArray, "/esvo/quality")
    for name in ("mapping", "tracking", "time_surface"):
        robot.start(name, **parameters)
    cameras = Cameras(robot, recorded)
    cameras.sending[0] = True
    robot.until(lambda: int(robot.status("time_surface").get("left events per second", 0)), 180)
    robot.until(lambda: "state" in robot.status("tracking") and "map points" in robot.status("mapping"), 180)
    cameras.said_of_one = robot.status("time_surface")["message"]
    cameras.sending[1] = True
    robot.until(lambda: robot.status("tracking").get("state") == "tracking")
    return cameras


@pytest.fixture
def odometry(robot, cameras):
    """All that was published. Whatever a test does, the poses go on, and without a jump."""
    messages = robot.heard["/esvo/odometry"]
    robot.more(messages, 10)
    first = len(messages) - 1
    yield messages
    robot.heard["/diagnostics"].clear()
    robot.until(lambda: robot.status("tracking").get("state") == "tracking")
    robot.more(messages, 10)
    for before, after in pairwise(messages[first:]):
        step = np.linalg.inv(pose(before)) @ pose(after)
        seconds = (nanoseconds(after.header.stamp) - nanoseconds(before.header.stamp)) / 1e9
        assert seconds > 0
        assert np.linalg.norm(step[:3, 3]) < 0.15
        assert np.linalg.norm(rotation_vector(step[:3, :3])) < 0.15


def pose(odometry):
    return matrix_of(odometry.pose.pose.position, odometry.pose.pose.orientation)


def quality(robot, index=-1):
    return {entry.key: entry.value for entry in robot.heard["/esvo/quality"][index].status[0].values}


def saved_map(robot):
    return read_map(Path(robot.call(Trigger, "/esvo/save_map").message))


def replace_mapper(robot, parameters, script):
    robot.stop("mapping", signal.SIGKILL)
    python, _, _, *words = command("mapping", parameters)
    robot.processes["mapping"] = subprocess.Popen([python, "-c", script, *words], env=robot.environment)
    await_report(robot, "mapping")


def await_report(robot, name):
    """Returns once a node that has just been started has spoken."""
    now_ns, reports = time.time_ns(), robot.heard["/diagnostics"]
    robot.until(
        lambda: any(nanoseconds(r.header.stamp) > now_ns and name in r.status[0].name for r in reports[-9:]), 120
    )


def test_it_says_which_camera_it_awaits(cameras):
    assert cameras.said_of_one == "waiting for right events on /esvo/right/events"


def test_odometry_begins_at_the_origin_and_each_pose_has_its_quality(robot, odometry):
    first = odometry[0]
    assert np.allclose(pose(first), np.eye(4))
    assert (first.twist.twist.linear.x, first.twist.twist.angular.z) == (0, 0)
    assert min(first.pose.covariance[0], first.twist.covariance[0]) >= 1e6
    assert (quality(robot, 0)["state"], quality(robot, 0)["reset_count"]) == ("waiting", "0")
    assert quality(robot).keys() == {"state", "inlier_share", "residual_px", "landmarks", "reset_count"}
    stamps = {nanoseconds(message.header.stamp) for message in robot.heard["/esvo/quality"]}
    assert all(nanoseconds(message.header.stamp) in stamps for message in odometry[-10:-5])


def test_a_second_launch_is_refused(robot, parameters, odometry):
    second = subprocess.Popen(command("tracking", parameters), env=robot.environment, stderr=subprocess.PIPE, text=True)
    robot.until(lambda: second.poll() is not None)
    assert second.returncode == BAD_INPUT
    assert "/esvo/tracking runs already" in second.communicate()[1]
    assert not robot.node.count_subscribers("/esvo/left/camera_info")


def test_odometry_follows_the_base_across_a_time_wrap(robot, recorded, cameras, odometry):
    robot.until(lambda: cameras.ms > 3000)
    assert (odometry[0].header.frame_id, odometry[0].child_frame_id) == ("odom", "base_link")
    assert np.linalg.norm(pose(odometry[0])[:3, 3]) < 0.1
    assert abs(nanoseconds(robot.more(odometry, 1)[-1].header.stamp) - time.time_ns()) < 5e9

    cameras_moved = [(pose(message) @ mounted(MOUNTING))[:3, 3] for message in odometry]
    reach, true_reach = (
        np.linalg.norm(p - p[0], axis=1).max() for p in (np.array(cameras_moved), recorded.truth[:, 1:4])
    )
    assert reach == pytest.approx(true_reach, rel=0.25)
    for covariance in (odometry[-1].pose.covariance, odometry[-1].twist.covariance):
        assert np.linalg.eigvalsh(covariance.reshape(6, 6)).min() > 0


def test_tf_depth_and_clouds_fit_together(robot, recorded, odometry):
    topics = {"depth/image": Image, "depth/camera_info": CameraInfo, "left/time_surface": Image, "path": Trail}
    topics |= {"points": PointCloud2, "map": PointCloud2}
    heard = {
        topic: robot.listen(kind, f"/esvo/{topic}", LATCHED if topic == "map" else 1) for topic, kind in topics.items()
    }
    tf, static = robot.listen(TFMessage, "/tf"), robot.listen(TFMessage, "/tf_static", ALL_LATCHED)
    robot.until(lambda: all(heard.values()) and tf and static)
    depth, info, tree = heard["depth/image"][-1], heard["depth/camera_info"][-1], Tree()
    for subscription in list(robot.node.subscriptions)[3:]:
        robot.node.destroy_subscription(subscription)

    tree.add([*static[0].transforms, *tf[-1].transforms])
    assert tree.lookup("map", depth.header.frame_id) is not None
    assert np.allclose(tree.lookup("base_link", "esvo_left_optical"), mounted(MOUNTING))
    assert (depth.encoding, depth.width, depth.height) == ("32FC1", info.width, info.height)
    assert np.allclose(info.k.reshape(3, 3), recorded.rig.rectified.K)
    assert 1 < np.nanmedian(np.frombuffer(depth.data, np.float32)) < 8
    assert heard["points"][-1].width > 100
    assert heard["map"][-1].header.frame_id == heard["path"][-1].header.frame_id == "map"
    assert float(robot.until(lambda: robot.status("tracking").get("latency from all packets, median ms"))) > 0


def test_parameters_are_described_and_guarded(robot, odometry):
    (about,) = robot.call(DescribeParameters, "/esvo/mapping/describe_parameters", names=["edge_points"]).descriptors
    assert about.description
    assert about.integer_range[0].from_value == 500
    change = [Parameter("edge_points", value=1).to_parameter_msg()]
    (result,) = robot.call(SetParameters, "/esvo/mapping/set_parameters", parameters=change).results
    assert not result.successful
    assert result.reason


def test_reset_drops_the_map_and_is_counted(robot, cameras, odometry):
    before, count = saved_map(robot), int(quality(robot)["reset_count"])
    assert len(before) > 100
    assert robot.call(Trigger, "/esvo/reset").success
    robot.until(lambda: int(quality(robot)["reset_count"]) > count)
    robot.until(lambda: len(saved_map(robot)) > 0)
    assert not {*map(bytes, before)} & {*map(bytes, saved_map(robot))}
    assert len(saved_map(robot)) < len(before)


def test_when_the_events_stop_it_says_so_and_odometry_can_be_zeroed(robot, cameras):
    messages = robot.heard["/esvo/odometry"]
    robot.until(lambda: np.linalg.norm(pose(messages[-1])[:3, 3]) > 0.3)
    cameras.paused = True
    robot.until(lambda: robot.status("tracking")["state"] == quality(robot)["state"] == "silent")
    count, first = int(quality(robot)["reset_count"]), len(messages)
    assert robot.call(Trigger, "/esvo/zero_odometry").success
    cameras.paused = False
    robot.until(lambda: len(messages) > first + 5)
    assert np.linalg.norm(pose(messages[first])[:3, 3]) < 0.05
    assert abs(pose(messages[first])[1, 0]) < 0.05  # no heading
    assert int(quality(robot)["reset_count"]) > count


def test_lost_packets_are_counted(robot, cameras, odometry):
    before, cameras.loss = int(robot.status("time_surface").get("lost packets", 0)), 0.05
    cameras.play(1)
    robot.until(lambda: int(robot.status("time_surface").get("lost packets", 0)) > before + 50)
    robot.more(odometry, 20)
    cameras.loss = 0


def test_poses_go_on_while_one_camera_is_silent(robot, cameras, odometry):
    cameras.sending[1] = False
    robot.until(lambda: "right events" in robot.status("time_surface")["message"])
    robot.more(odometry, 150)
    cameras.sending[1] = True


@pytest.mark.parametrize("name", ["time_surface", "tracking", "mapping"])
def test_a_killed_node_is_replaced(robot, cameras, parameters, odometry, name):
    def position_variance():
        robot.until(lambda: quality(robot)["state"] == "tracking")
        return min(sum(message.pose.covariance[:15:7]) for message in robot.more(odometry, 20))

    variance = position_variance()
    robot.stop(name, signal.SIGKILL)
    cameras.sending = [name != "tracking"] * 2  # or its first poses could go out before it has found the listener
    robot.start(name, **parameters)
    await_report(robot, name)
    cameras.sending = [True, True]
    now_ns = time.time_ns()
    robot.until(lambda: nanoseconds(odometry[-1].header.stamp) > now_ns)
    robot.more(odometry, 5)
    assert name != "tracking" or position_variance() > 0.9 * variance  # a new tracker is no surer than the old one


def test_a_depth_method_that_never_returns_delays_no_map(robot, cameras, parameters, odometry):
    replace_mapper(robot, parameters, STUCK_DEPTH)
    robot.until(lambda: int(robot.status("mapping").get("shed depth frames", 0)) > 20)
    robot.until(lambda: int(robot.status("mapping")["local points"]) > 100)


def test_a_slow_mapper_sheds_frames_while_tracking_goes_on(robot, cameras, parameters, odometry):
    replace_mapper(robot, parameters, SLOW_MAPPER)
    before = int(robot.status("mapping").get("shed frames", 0))
    robot.until(lambda: int(robot.status("mapping").get("shed frames", 0)) > before + 20)


def test_another_calibration_and_then_signals_leave_whole_files(robot, recorded, cameras, parameters, tmp_path):
    robot.until(lambda: len(saved_map(robot)) > 100)
    robot.stop("time_surface")
    points = len(saved_map(robot))
    wider = replace(recorded.rig.left, distortion=recorded.rig.left.distortion * 0.8)
    write_kalibr(rig := replace(recorded.rig, left=wider), tmp_path / "other.yaml")
    assert rig.rectified.size != recorded.rig.rectified.size
    robot.start("time_surface", **parameters | {"calibration": str(tmp_path / "other.yaml")})
    robot.more(robot.heard["/esvo/odometry"], 80)
    for name, number in (("tracking", signal.SIGINT), ("mapping", signal.SIGTERM), ("time_surface", signal.SIGINT)):
        assert robot.stop(name, number) == 0
    output = Path(parameters["output"])
    assert len(read_poses(output / "trajectory.txt")) > 10
    assert len(read_map(output / "map.ply")) >= 0.9 * points
    assert set(json.loads((output / "summary.json").read_text())["nodes"]) == {"time_surface", "tracking", "mapping"}
    assert (output / "report.html").exists()
    assert not [*output.glob(".*"), *output.glob("run*")]
