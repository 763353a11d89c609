"""What Nav2 and PX4 need: real nodes on a rig that has not moved since they started, and the manual's bridge."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from walker import walk

pytest.importorskip("rclpy")

from nav_msgs.msg import OccupancyGrid, Odometry
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import LaserScan, PointCloud2

from esvo_py.numerics.geometry import transform
from esvo_py.ros import cdr
from esvo_py.ros.frames import nanoseconds
from esvo_py.ros.node import LATCHED
from esvo_py.simulation.folder import CALIBRATION, bag_path, write_simulation


def test_a_walker_crosses_the_scan_of_a_rig_that_has_never_moved(robot, tmp_path, monkeypatch):
    simulation, chunks = walk()
    monkeypatch.setattr(simulation, "chunks", lambda: iter(chunks))
    write_simulation(simulation, tmp_path)
    scans, odometry = robot.listen(LaserScan, "/esvo/scan"), robot.listen(Odometry, "/esvo/odometry")
    clouds, grids = robot.listen(PointCloud2, "/esvo/points"), robot.listen(OccupancyGrid, "/esvo/occupancy", LATCHED)
    given = {"recording": str(bag_path(tmp_path)), "calibration": str(tmp_path / CALIBRATION), "occupancy": True}
    for name in ("time_surface", "tracking", "mapping", "slam"):
        robot.start(name, **given, lockstep=True)
    robot.until(lambda: robot.status("mapping").get("ready") == "False", 300)  # it has compiled, and awaits the rig
    robot.start("player", **given, lockstep=True)
    player = robot.processes.pop("player")
    robot.until(lambda: player.poll() is not None and len(scans) >= 38, 120)

    assert odometry[0].pose.pose.position.x == 0
    assert nanoseconds(odometry[0].header.stamp) <= nanoseconds(scans[0].header.stamp)
    assert (scans[0].header.frame_id, grids[0].header.frame_id) == ("base_link", "map")
    ranges = np.array([scan.ranges for scan in scans])
    bearings = scans[0].angle_min + scans[0].angle_increment * np.arange(ranges.shape[1])
    on_walker = np.abs(ranges * np.cos(bearings) - simulation.distance_m) < 0.12
    left_m = [np.mean(y[on]) for y, on in zip(ranges * np.sin(bearings), on_walker) if on.sum() >= 10]
    assert len(left_m) >= 12  # it is in view for 20 frames, and wholly so for 8
    assert left_m[0] > 0.2 > -0.2 > left_m[-1]
    assert np.isnan(ranges[:5]).all()
    assert np.isnan(ranges[-3:]).all()
    assert max(cloud.width for cloud in clouds) > 1000
    assert clouds[-1].width == 0


def test_the_manuals_px4_bridge_gives_forward_right_down(monkeypatch):
    class VehicleOdometry(SimpleNamespace):
        POSE_FRAME_FRD, VELOCITY_FRAME_BODY_FRD = 2, 3

    monkeypatch.setitem(sys.modules, "px4_msgs.msg", SimpleNamespace(VehicleOdometry=VehicleOdometry))
    monkeypatch.setitem(sys.modules, "message_filters", SimpleNamespace(Subscriber=None, TimeSynchronizer=None))
    names, manual = {"__name__": "bridge"}, (Path(__file__).parents[2] / "docs" / "navigation.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)

    facing_left = transform(Rotation.from_euler("z", 90, degrees=True).as_matrix(), np.array([1.0, 2, 3]))
    variances = np.diag([1.0, 2, 3, 4, 5, 6])
    raw = cdr.odometry(1_500_000_000, "odom", "base_link", facing_left, variances, np.arange(1.0, 7), variances)
    sent = names["to_px4"](deserialize_message(raw, Odometry), 257)
    assert (sent.timestamp_sample, sent.reset_counter) == (1_500_000, 1)
    assert (sent.position, sent.velocity, sent.angular_velocity) == ([1, -2, -3], [1, -2, -3], [4, -5, -6])
    assert Rotation.from_quat(np.roll(sent.q, -1)).apply([1, 0, 0]) == pytest.approx([0, -1, 0])
    assert (sent.position_variance, sent.velocity_variance) == ([1, 2, 3], [1, 2, 3])
    assert sent.orientation_variance == pytest.approx([5, 4, 6])
