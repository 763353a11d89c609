"""Standard messages written straight to bytes, several times cheaper than through rclpy's message objects."""

import struct
from collections.abc import Mapping, Sequence

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import quaternion

ENCODINGS = {np.dtype(np.uint8): "mono8", np.dtype(np.float32): "32FC1"}
FIELD_TYPES = {4: 7, 8: 8}  # sensor_msgs/PointField's codes for floats of so many bytes
SINGLE_PRECISION_M = 65_536.0  # within this distance of the origin, float32 is exact to 2 mm


class _Message(bytearray):
    """Little-endian CDR: a 4-byte marker, then each value aligned to its own size."""

    def __init__(self) -> None:
        super().__init__(b"\0\1\0\0")

    def put(self, code: str, *values: float) -> "_Message":
        self.extend(bytes((4 - len(self)) % struct.calcsize(code)) + struct.pack(f"<{len(values)}{code}", *values))
        return self

    def block(self, data: bytes) -> "_Message":
        self.put("I", len(data)).extend(data)
        return self

    def text(self, words: str) -> "_Message":
        return self.block(words.encode() + b"\0")

    def header(self, stamp_ns: int, frame: str) -> "_Message":
        return self.put("i", *divmod(stamp_ns, 10**9)).text(frame)

    def pose(self, T: Array) -> "_Message":
        return self.put("d", *T[:3, 3].tolist(), *quaternion(T[:3, :3]).tolist())


def pose(stamp_ns: int, frame: str, T: Array) -> bytes:
    """geometry_msgs/PoseStamped."""
    return bytes(_Message().header(stamp_ns, frame).pose(T))


def poses(stamp_ns: int, frame: str, transforms: Array) -> bytes:
    """geometry_msgs/PoseArray."""
    message = _Message().header(stamp_ns, frame).put("I", len(transforms))
    for T in transforms:
        message.pose(T)
    return bytes(message)


def path(frame: str, poses: Sequence[tuple[int, list[float]]]) -> bytes:
    """nav_msgs/Path, from stamps with position and quaternion."""
    message = _Message().header(poses[-1][0], frame).put("I", len(poses))
    for stamp_ns, values in poses:
        message.header(stamp_ns, frame).put("d", *values)
    return bytes(message)


def odometry(stamp_ns: int, frame: str, child: str, T: Array, *rest: Array) -> bytes:
    """nav_msgs/Odometry; `rest` is the pose's covariance, the twist and its covariance."""
    values = np.concatenate(rest, axis=None).tolist()
    return bytes(_Message().header(stamp_ns, frame).text(child).pose(T).put("d", *values))


def transforms(stamp_ns: int, edges: Sequence[tuple[str, str, Array]]) -> bytes:
    """tf2_msgs/TFMessage, from (parent, child, T_parent_child)."""
    message = _Message().put("I", len(edges))
    for parent, child, T in edges:
        message.header(stamp_ns, parent).text(child).pose(T)
    return bytes(message)


def image(stamp_ns: int, frame: str, pixels: Array) -> bytes:
    """sensor_msgs/Image, from uint8 or float32."""
    height, width = pixels.shape
    message = _Message().header(stamp_ns, frame).put("I", height, width).text(ENCODINGS[pixels.dtype])
    return bytes(message.put("B", 0).put("I", width * pixels.itemsize).block(pixels.tobytes()))


def camera_info(stamp_ns: int, frame: str, size: tuple[int, int], K: Array) -> bytes:
    """sensor_msgs/CameraInfo of a rectified camera."""
    message = _Message().header(stamp_ns, frame).put("I", *size[::-1]).text("plumb_bob").put("I", 5)
    message.put("d", *np.concatenate([np.zeros(5), K, np.eye(3), np.c_[K, np.zeros(3)]], axis=None).tolist())
    return bytes(message.put("I", *[0] * 6).put("B", 0))


def cloud(stamp_ns: int, frame: str, points: Array) -> bytes:
    """sensor_msgs/PointCloud2, from (n, 3): in float32, which all tools read, unless they lie far out, as in UTM."""
    size = 8 if np.abs(points).max(initial=0) > SINGLE_PRECISION_M else 4
    message = _Message().header(stamp_ns, frame).put("I", 1, len(points), 3)
    for index, axis in enumerate("xyz"):
        message.text(axis).put("I", size * index).put("B", FIELD_TYPES[size]).put("I", 1)
    message.put("B", 0).put("I", 3 * size, 3 * size * len(points)).block(np.asarray(points, f"<f{size}").tobytes())
    return bytes(message.put("B", 1))


def diagnostic(stamp_ns: int, level: int, name: str, text: str, hardware: str, values: Mapping[str, str]) -> bytes:
    """diagnostic_msgs/DiagnosticArray with one status."""
    message = _Message().header(stamp_ns, "").put("I", 1).put("B", level).text(name).text(text).text(hardware)
    message.put("I", len(values))
    for key, value in values.items():
        message.text(key).text(value)
    return bytes(message)
