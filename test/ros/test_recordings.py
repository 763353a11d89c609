"""Recordings through real processes: `esvo launch`, and a foreign player with its own clock."""

import json
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np
import pytest

pytest.importorskip("rclpy")

from nav_msgs.msg import Odometry
from rosbags.rosbag2 import Reader
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import CameraInfo, PointCloud2

from esvo_py.cli.main import main
from esvo_py.evaluation.trajectory import poses_at, score_trajectory
from esvo_py.io.results import read_map, read_poses, read_summary
from esvo_py.numerics.geometry import inverse
from esvo_py.ros import cdr
from esvo_py.ros.frames import matrix_of, mounted, nanoseconds
from esvo_py.ros.graph import command
from esvo_py.ros.main import BAD_INPUT
from esvo_py.ros.node import TFMessage


def launch_words(recorded, output, *more):
    return ["launch", str(recorded.bag), "--calibration", str(recorded.calibration), "--output", str(output), *more]


def test_in_lockstep_the_graph_reproduces_the_offline_result(recorded, tmp_path):
    flags = "--save-depth", "--duration", "2"
    assert main(["run", *launch_words(recorded, tmp_path / "run", *flags)[1:]]) == 0
    assert main(launch_words(recorded, tmp_path / "graph", *flags, "--lockstep", "--rate", "100")) == 0
    offline, graph = (
        {
            "files": sorted(path.name for path in folder.iterdir()),
            "summary": read_summary(folder),
            "poses": read_poses(folder / "trajectory.txt"),
            "map": read_map(folder / "map.ply"),
        }
        for folder in (tmp_path / "run", tmp_path / "graph")
    )
    assert graph["files"] == offline["files"]
    assert list(graph["summary"]) == list(offline["summary"])
    for key in ("settings", "calibration", "states", "state_seconds", "imu_in_use", "findings"):
        assert graph["summary"][key] == offline["summary"][key]
    assert set(graph["summary"]["stage_seconds"]) == set(offline["summary"]["stage_seconds"])
    assert len(offline["poses"]) > 150
    np.testing.assert_allclose(graph["poses"], offline["poses"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(graph["map"], offline["map"], atol=1e-4)
    with h5py.File(tmp_path / "run/depth.h5") as expected, h5py.File(tmp_path / "graph/depth.h5") as found:
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


def test_one_process_tracks_at_the_players_pace_and_its_results_are_kept(recorded, tmp_path, capsys):
    output = tmp_path / "a 'résult': #1"
    assert main(launch_words(recorded, output, "--rate", "0.3", "--one-process")) == 0
    score = score_trajectory(read_poses(output / "trajectory.txt"), recorded.truth)
    assert score.ate_m < 0.05
    assert score.coverage > 0.6
    assert len(read_map(output / "map.ply")) > 100
    summary = json.loads((output / "summary.json").read_text())
    assert 0 < summary["latency_ms"]["all packets"]["median"] <= summary["latency_ms"]["all packets"]["p99"]
    assert summary["imu_in_use"]

    assert main(launch_words(recorded, output)) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(launch_words(recorded, output, "--overwrite", "--start", "99")) == 1
    assert json.loads((output / "summary.json").read_text()) == summary


def test_ctrl_c_keeps_the_results_and_leaves_no_process(recorded, tmp_path):
    words = launch_words(recorded, tmp_path, "--rate", "0.1")
    launcher, trajectory = subprocess.Popen([sys.executable, "-m", "esvo_py", *words]), tmp_path / "trajectory.txt"
    try:
        while launcher.poll() is None and not (trajectory.exists() and trajectory.stat().st_size > 1000):
            time.sleep(0.1)
        children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    finally:
        launcher.send_signal(signal.SIGINT)
    assert launcher.wait(120) == 0
    assert len(children) == 5
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)
    assert 10 < len(read_poses(trajectory)) < 280
    assert {"map.ply", "summary.json", "report.html"} < {path.name for path in tmp_path.iterdir()}


def test_a_node_refuses_a_bad_parameter_in_one_line(robot):
    done = subprocess.run(command("mapping", {"edge_points": 3}), env=robot.environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (BAD_INPUT, "mapping: edge_points is 3; expected 500 to 20000\n")


class ForeignPlayer:
    """Loops a bag as `ros2 bag play --clock --loop` does: reliable, dvs_msgs, CameraInfo, and the robot's odometry."""

    def __init__(self, robot, recorded, EventArray):
        kinds = {"events": EventArray, "camera_info": CameraInfo}
        self._publishers = {
            f"/{side}/{name}": robot.node.create_publisher(kind, f"/rig/{side}/{name}", 10)
            for side in ("left", "right")
            for name, kind in kinds.items()
        }
        self._clock = robot.node.create_publisher(Clock, "/clock", 1)
        self._odometry = robot.node.create_publisher(Odometry, "/rig/wheels", 10)
        with Reader(recorded.bag) as bag:
            self._messages = [(c.topic, t, bytes(raw)) for c, t, raw in bag.messages() if c.topic in self._publishers]
        self._robot, self._truth, self._tf = robot, recorded.truth, None
        robot.in_background(self._play)

    def start_tf(self):
        self._tf = self._tf or self._robot.node.create_publisher(TFMessage, "/tf", 10)

    def _play(self):
        while self._robot.alive:
            for topic, t_ns, raw in self._messages:
                self._publishers[topic].publish(raw)
                if topic == "/left/events" and t_ns % 20_000_000 == 0 and self._robot.alive:
                    clock = Clock()
                    clock.clock.sec, clock.clock.nanosec = divmod(t_ns, 10**9)
                    self._clock.publish(clock)
                    T = poses_at(self._truth, np.array([t_ns / 1e9]))[0] @ inverse(mounted([0] * 6))
                    self._odometry.publish(cdr.odometry(t_ns, "odom", "base_link", T, np.zeros(78)))
                    if self._tf:
                        self._tf.publish(cdr.transforms(t_ns, [("odom", "base_link", T)]))
                    time.sleep(0.04)


@pytest.fixture(scope="module")
def player(robot, recorded):
    EventArray = pytest.importorskip("dvs_msgs.msg", reason="scripts/messages builds it").EventArray
    robot.start("time_surface", "/rig", use_sim_time=True)
    robot.until(lambda: robot.status("time_surface")["message"].startswith("waiting for calibration"), 180)
    return ForeignPlayer(robot, recorded, EventArray)


def test_a_looping_bag_on_simulated_time_gives_odometry_without_a_jump(robot, recorded, player):
    odometry = robot.listen(Odometry, "/rig/odometry")
    for name in ("tracking", "mapping"):
        robot.start(name, "/rig", use_sim_time=True, publish_tf=False)
    clouds = robot.listen(PointCloud2, "/rig/points", 1)

    def seconds():
        return np.array([nanoseconds(message.header.stamp) / 1e9 for message in odometry])

    robot.until(lambda: clouds and clouds[-1].width > 100, 180)
    odometry.clear()
    robot.until(lambda: (np.diff(seconds()[:-50]) < -1).any(), 120)
    assert np.abs(np.diff(seconds())).min() > 0.005
    assert np.abs(seconds() - recorded.truth[:, 0].mean()).max() < 1.6
    poses = [matrix_of(message.pose.pose.position, message.pose.pose.orientation) for message in odometry]
    assert max(np.abs(after - before).max() for before, after in pairwise(poses)) < 0.2
    assert not robot.node.count_publishers("/tf")
    assert clouds[-1].header.frame_id == "rig_left_optical"
    assert 1 < np.median(np.concatenate([np.frombuffer(cloud.data, "<f4")[2::3] for cloud in clouds])) < 8
    for name in ("tracking", "mapping"):
        assert robot.stop(name) == 0


@pytest.mark.parametrize("source", ["odometry", "tf"])
def test_mapping_runs_alone_on_the_robots_poses(robot, recorded, player, source):
    clouds = robot.heard["/rig/points"] or robot.listen(PointCloud2, "/rig/points", 1)
    words = [*command("mapping", {"use_sim_time": True, "poses": source}, "/rig"), "-r", "odometry:=wheels"]
    robot.processes["mapping"] = subprocess.Popen(words, env=robot.environment)
    player.start_tf()
    robot.until(lambda: robot.node.count_subscribers("/rig/wheels" if source == "odometry" else "/tf"), 120)
    clouds.clear()
    cloud = robot.until(lambda: clouds and clouds[-1].width > 100 and clouds[-1], 120)
    assert robot.stop("mapping") == 0
    assert cloud.header.frame_id == "odom"

    corner, a, b = np.load(recorded.calibration.with_name("rectangles.npy")).transpose(1, 0, 2)
    offsets = np.frombuffer(cloud.data, "<f4").reshape(-1, 1, 3) - corner
    nearest = sum(((offsets * side).sum(2) / (side * side).sum(1)).clip(0, 1)[..., None] * side for side in (a, b))
    assert np.median(np.linalg.norm(offsets - nearest, axis=2).min(1)) < 0.15
