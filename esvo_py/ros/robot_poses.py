"""The poses along which the mapping node works when there is no tracker: a file's, or the robot's own."""

from pathlib import Path
from typing import Any

import numpy as np
from nav_msgs.msg import Odometry

from esvo_py.data import Array, Motion
from esvo_py.errors import SettingsError
from esvo_py.io.results import read_poses
from esvo_py.ros.frames import Tree, matrix_of, nanoseconds
from esvo_py.ros.node import ALL_LATCHED, EsvoNode, TFMessage, best_effort
from esvo_py.ros.polling import take
from esvo_py.ros.wire import Parcel, Setup
from esvo_py.settings import LIVE_POSES
from esvo_py.tracking.given import GivenPoses

MAX_STAMP_GAP_NS = 2_000_000_000  # a pose further from the newest frame is on another clock


class RobotPoses:
    """Reads the source that the parameter `poses` names. `inbox` is its subscription, if it has one."""

    def __init__(self, node: EsvoNode) -> None:
        self._source = source = node.parameters.poses
        self._rows = None if source in ("static", *LIVE_POSES) else read_poses(Path(source).expanduser())
        self._poses, self._tree = GivenPoses(), Tree()
        self.inbox: Any = None
        if source == "odometry":
            self.inbox = node.inbox(Odometry, "odometry", best_effort(200), raw=False)
        elif source == "tf":
            if TFMessage is None:
                raise SettingsError("poses is 'tf', but tf2_msgs is not installed; use 'odometry'")
            self.inbox = node.inbox(TFMessage, "/tf", best_effort(200), raw=False)
            node.create_subscription(TFMessage, "/tf_static", lambda tf: self._tree.add(tf.transforms), ALL_LATCHED)

    def restart(self) -> None:
        """Forgets the robot's poses, or goes back to the start of the file."""
        self._poses = GivenPoses() if self._rows is None else GivenPoses.from_rows(self._rows)

    def update(self, setup: Setup | None, newest: Parcel | None) -> None:
        """Takes in the poses that have arrived. The newest frame's two times put them on sensor time."""
        for message, _ in take(self.inbox) if self.inbox else ():
            if self._source == "tf":
                self._tree.add(message.transforms)
            if not (setup and newest):
                continue
            if self._source == "odometry":
                pose = message.pose.pose
                self._add(setup, newest, message.header.stamp, matrix_of(pose.position, pose.orientation))
                continue
            for edge in message.transforms:
                if edge.header.frame_id == setup.odom_frame:
                    self._add(setup, newest, edge.header.stamp, self._tree.lookup(setup.odom_frame, setup.base_frame))

    def covers(self, frame: Parcel) -> bool:
        """Whether the frame's poses have come, or never will."""
        return self.inbox is None or self._poses.latest_us >= frame.t_us

    def motions(self, frame: Parcel) -> list[Motion]:
        """Of those of the frame's slices that the poses cover."""
        return self._poses.motions(frame.content)

    def _add(self, setup: Setup, frame: Parcel, stamp: Any, T_odom_base: Array | None) -> None:
        after_ns = nanoseconds(stamp) - frame.stamp_ns
        if T_odom_base is not None and np.isfinite(T_odom_base).all() and abs(after_ns) < MAX_STAMP_GAP_NS:
            self._poses.add(frame.t_us + after_ns // 1000, T_odom_base @ setup.T_base_left)
