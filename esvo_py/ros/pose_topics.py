"""The tracking node's topics: odometry, TF, pose, path and quality."""

from typing import Any

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry, Path

from esvo_py.data import Array, Motion, Quality, State
from esvo_py.numerics.geometry import inverse, quaternion
from esvo_py.ros import cdr
from esvo_py.ros.follower import Follower
from esvo_py.ros.frames import base_motion, in_zeroed_odom
from esvo_py.ros.node import TFMessage
from esvo_py.ros.slam_link import Correction
from esvo_py.ros.wire import Anchor, Setup

PATH_POSES = 1000
PATH_STEP_NS, PATH_PERIOD_NS = 50_000_000, 500_000_000  # between its poses, at first; between its messages
UNKNOWN = 1e6 * np.eye(6)  # the covariance of a pose or a twist that has not been measured
SILENT = "silent"  # the state that is shown once no slices come
OK, WARN, ERROR, STALE = range(4)  # diagnostic_msgs' levels
LEVELS = {"tracking": OK, "holding": OK, "waiting": WARN, "lost": ERROR, SILENT: STALE}


def standing_in(t_us: int, anchor: Anchor) -> Motion:
    """What is published while there is no pose: the last one or the origin, at rest, and marked as unknown."""
    return Motion(t_us, State.WAITING, anchor.T_odom_left, anchor.T_world_odom, np.zeros(6), UNKNOWN, UNKNOWN)


class PoseTopics:
    """Nothing is serialised without a subscriber."""

    def __init__(self, node: Follower) -> None:
        self.correction = Correction(node)
        self._odometry = node.create_publisher(Odometry, "odometry", 20)
        self._quality = node.create_publisher(DiagnosticArray, "quality", 20)
        self._pose = node.create_publisher(PoseStamped, "pose", 20)
        self._path = node.create_publisher(Path, "path", 1)
        self._tf: Any = TFMessage and node.parameters.publish_tf and node.create_publisher(TFMessage, "/tf", 100)
        self._with_map_tf = node.parameters.publish_map_tf
        self._name, self._hardware = node.get_fully_qualified_name(), node.get_namespace()
        self._trail: list[tuple[int, list[float]]] = []
        self._trail_step_ns, self._path_sent_ns = PATH_STEP_NS, 0

    def publish(self, setup: Setup, stamp_ns: int, motion: Motion, anchor: Anchor) -> None:
        """One slice's messages, all with the same stamp."""
        self._publish_odometry(setup, stamp_ns, motion, anchor.T_zeroed_odom)
        self.publish_quality(stamp_ns, motion.state.value, motion.quality, anchor.reset_count)
        if motion.state != State.WAITING and self.correction.T_map_world is not None:
            T_map_left = self.correction.T_map_world @ motion.T_world_left
            if self._pose.get_subscription_count():
                self._pose.publish(cdr.pose(stamp_ns, setup.map_frame, T_map_left))
            self._extend_path(setup, stamp_ns, T_map_left)

    def publish_quality(self, stamp_ns: int, state: str, quality: Quality, reset_count: int) -> None:
        """A diagnostic status, so that no message package is needed."""
        if self._quality.get_subscription_count():
            values = {
                "state": state,
                "inlier_share": f"{quality.inlier_share:.3f}",
                "residual_px": f"{quality.residual_px:.3f}",
                "landmarks": str(quality.landmarks),
                "reset_count": str(reset_count),
            }
            self._quality.publish(cdr.diagnostic(stamp_ns, LEVELS[state], self._name, state, self._hardware, values))

    def _publish_odometry(self, setup: Setup, stamp_ns: int, motion: Motion, T_zeroed_odom: Array) -> None:
        to_tf, to_odometry = self._tf and self._tf.get_subscription_count(), self._odometry.get_subscription_count()
        if not (to_tf or to_odometry):
            return
        T_odom_base, covariance, *twist = base_motion(motion, setup.T_base_left)
        T_odom_base, covariance = in_zeroed_odom(T_zeroed_odom, T_odom_base, covariance)
        odom, base = setup.odom_frame, setup.base_frame
        if to_odometry:
            self._odometry.publish(cdr.odometry(stamp_ns, odom, base, T_odom_base, covariance, *twist))
        if to_tf:
            edges = [(odom, base, T_odom_base)]
            if self._with_map_tf and (T_map_world := self.correction.T_map_world) is not None:
                edges.append((setup.map_frame, odom, T_map_world @ motion.T_world_odom @ inverse(T_zeroed_odom)))
            self._tf.publish(cdr.transforms(stamp_ns, edges))

    def _extend_path(self, setup: Setup, stamp_ns: int, T: Array) -> None:
        if not self._trail or abs(stamp_ns - self._trail[-1][0]) >= self._trail_step_ns:
            self._trail.append((stamp_ns, [*T[:3, 3].tolist(), *quaternion(T[:3, :3]).tolist()]))
            if len(self._trail) > PATH_POSES:  # the whole way stays in view, ever more coarsely
                self._trail, self._trail_step_ns = self._trail[::2], 2 * self._trail_step_ns
        if abs(stamp_ns - self._path_sent_ns) >= PATH_PERIOD_NS and self._path.get_subscription_count():
            self._path_sent_ns = stamp_ns
            self._path.publish(cdr.path(setup.map_frame, self._trail))
