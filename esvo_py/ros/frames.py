"""From the camera's motion to the robot's (REP 103 and 105), and transforms read from TF."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from esvo_py.data import Array, Motion
from esvo_py.numerics.geometry import R_BODY_OPTICAL, from_quaternion, inverse, rotation, skew, transform


def mounted(mounting: Sequence[float]) -> Array:
    """T_base_left from x, y, z, roll, pitch, yaw; all zeros is a level camera that looks forward."""
    values = np.array(mounting, float)
    roll, pitch, yaw = map(rotation, np.diag(values[3:]))
    return transform(yaw @ pitch @ roll @ R_BODY_OPTICAL, values[:3])


def base_motion(motion: Motion, T_base_left: Array) -> tuple[Array, Array, Array, Array]:
    """The base's pose in odom and its covariance; its twist in its own frame and that one's covariance."""
    T_odom_base = motion.T_odom_left @ inverse(T_base_left)
    lever = np.eye(6)
    lever[:3, 3:] = skew(motion.T_odom_left[:3, 3] - T_odom_base[:3, 3])
    adjoint = np.zeros((6, 6))
    adjoint[:3, :3] = adjoint[3:, 3:] = R = T_base_left[:3, :3]
    adjoint[:3, 3:] = skew(T_base_left[:3, 3]) @ R
    pose_covariance = lever @ motion.pose_covariance @ lever.T
    return T_odom_base, pose_covariance, adjoint @ motion.twist, adjoint @ motion.twist_covariance @ adjoint.T


def zeroing(T_odom_base: Array) -> Array:
    """T_zeroed_odom: the odom frame moved to the base and turned to its heading. Its z axis stays up."""
    heading = math.atan2(T_odom_base[1, 0], T_odom_base[0, 0])
    return inverse(transform(rotation(np.array([0, 0, heading])), T_odom_base[:3, 3]))


def in_zeroed_odom(T_zeroed_odom: Array, T_odom_base: Array, covariance: Array) -> tuple[Array, Array]:
    """A pose and its covariance, in the frame that `zeroing` gives."""
    turn = np.zeros((6, 6))
    turn[:3, :3] = turn[3:, 3:] = T_zeroed_odom[:3, :3]
    return T_zeroed_odom @ T_odom_base, turn @ covariance @ turn.T


def matrix_of(position: Any, q: Any) -> Array:
    """The transform of a message's position and quaternion."""
    return transform(from_quaternion(np.array([q.x, q.y, q.z, q.w])), np.array([position.x, position.y, position.z]))


def nanoseconds(stamp: Any) -> int:
    """Of a builtin_interfaces/Time."""
    return int(stamp.sec * 10**9 + stamp.nanosec)


class Tree:
    """The latest transform of each TF edge, which is all that a mounting or a live pose needs."""

    def __init__(self) -> None:
        self._edges: dict[str, tuple[str, Array]] = {}

    def add(self, transforms: Iterable[Any]) -> None:
        """Takes in geometry_msgs/TransformStamped."""
        for edge in transforms:
            T = matrix_of(edge.transform.translation, edge.transform.rotation)
            self._edges[edge.child_frame_id] = edge.header.frame_id, T

    def lookup(self, target: str, source: str) -> Array | None:
        """T_target_source, or None while the two are not connected."""
        (root, T_root_target), (other_root, T_root_source) = self._climb(target), self._climb(source)
        return inverse(T_root_target) @ T_root_source if root == other_root else None

    def _climb(self, frame: str) -> tuple[str, Array]:
        T = np.eye(4)
        for _ in self._edges:  # bounded, in case the edges form a loop
            if frame not in self._edges:
                break
            frame, step = self._edges[frame]
            T = step @ T
        return frame, T
