"""Writes a bag that any ROS tool reads: dvs_msgs/EventArray, Imu, CameraInfo and PoseStamped."""

from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from esvo_py.data import Array, Grey
from esvo_py.errors import RecordingError
from esvo_py.io.camchain import kalibr_text
from esvo_py.io.encodings import CDR_EVENT, CDR_LEAD, ROS1_EVENT
from esvo_py.io.readers.bag import CAMCHAIN_TOPIC
from esvo_py.rig import Rig

SIDES = ("left", "right")
EVENT_ARRAY = "dvs_msgs/msg/EventArray"


class BagWriter:
    """A ROS 2 bag's folder (MCAP), or a ROS 1 file. `side` is LEFT or RIGHT."""

    def __init__(self, path: Path, ros1: bool = False) -> None:
        if Path(path).exists():
            raise RecordingError(f"{path} exists already; choose another name")
        self._ros1 = ros1
        self._store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
        time = "time" if ros1 else "builtin_interfaces/Time"
        event = f"uint16 x\nuint16 y\n{time} ts\nbool polarity"
        array = "std_msgs/Header header\nuint32 height\nuint32 width\ndvs_msgs/Event[] events"
        self._store.register(get_types_from_msg(event, "dvs_msgs/msg/Event") | get_types_from_msg(array, EVENT_ARRAY))
        self._serialize = self._store.serialize_ros1 if ros1 else self._store.serialize_cdr
        self._writer: Any = (
            rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin.MCAP)
        )
        self._connections: dict[str, Any] = {}
        self._writer.open()

    def __enter__(self) -> "BagWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def events(self, side: int, t_us: int, size: tuple[int, int], events: Array) -> None:
        """One packet of EVENT records, stamped `t_us`."""
        if len(events) and not 0 <= events["t"].min() <= events["t"].max() < 2**31 * 10**6:
            raise RecordingError("a bag cannot hold times before 0 or after 2038; write HDF5 instead")
        records = np.zeros(len(events), ROS1_EVENT if self._ros1 else CDR_EVENT)
        records["x"], records["y"], records["p"] = events["x"], events["y"], events["p"]
        records["sec"], records["nsec"] = np.divmod(events["t"] * 1000, 10**9)
        body = records.view(np.uint8)
        if not self._ros1 and len(events):
            body = body[CDR_LEAD:]
            body[:4] = np.array([events["x"][0], events["y"][0]], "<u2").view(np.uint8)
        empty = self._message(EVENT_ARRAY, t_us, SIDES[side], size[1], size[0], [])
        raw = b"".join((empty[:-4], len(events).to_bytes(4, "little"), body.data))
        self._write(f"/{SIDES[side]}/events", EVENT_ARRAY, t_us, raw)

    def grey(self, frame: Grey) -> None:
        """A grey frame, under the name that a DAVIS's driver gives it."""
        kind, side, (height, width) = "sensor_msgs/msg/Image", SIDES[frame.side], frame.image.shape
        raw = self._message(kind, frame.t_us, side, height, width, "mono8", 0, width, frame.image.ravel())
        self._write(f"/{side}/image_raw", kind, frame.t_us, raw)

    def imu(self, samples: Array) -> None:
        """IMU records, a message each."""
        kind, unknown = "sensor_msgs/msg/Imu", np.zeros(9)
        no_orientation = self._geometry("Quaternion", 0, 0, 0, 1), np.array([-1.0, *unknown[1:]])
        for t_us, gyro, accel in samples.tolist():
            readings = self._geometry("Vector3", *gyro), unknown, self._geometry("Vector3", *accel), unknown
            self._write("/imu", kind, t_us, self._message(kind, t_us, "imu", *no_orientation, *readings))

    def camera_info(self, side: int, t_us: int, rig: Rig) -> None:
        """One camera's calibration, which with the other's gives the rig without its IMU."""
        kind, camera, rectified = "sensor_msgs/msg/CameraInfo", rig.cameras[side], rig.rectified
        model, distortion = camera.model, np.asarray(camera.distortion, float)
        if model == "radtan":
            model = "plumb_bob" if len(distortion) <= 5 else "rational_polynomial"
            distortion = np.pad(distortion, (0, max(5 - len(distortion), 0)))
        P = np.column_stack([rectified.K, (-side * rectified.focal_times_baseline, 0, 0)])
        matrices = (np.asarray(matrix, float).ravel() for matrix in (camera.K, rectified.R_rect[side], P))
        whole = self._make("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False)
        raw = self._message(kind, t_us, SIDES[side], *camera.size[::-1], model, distortion, *matrices, 0, 0, whole)
        self._write(f"/{SIDES[side]}/camera_info", kind, t_us, raw)

    def camchain(self, t_us: int, rig: Rig) -> None:
        """The whole calibration as Kalibr's YAML, since CameraInfo has no place for the IMU's mounting."""
        kind = "std_msgs/msg/String"
        self._write(CAMCHAIN_TOPIC, kind, t_us, bytes(self._serialize(self._make(kind, kalibr_text(rig)), kind)))

    def pose(self, t_us: int, position: Array, quaternion: Array) -> None:
        """The left camera's true pose; the quaternion is x, y, z, w."""
        kind = "geometry_msgs/msg/PoseStamped"
        pose = self._geometry("Pose", self._geometry("Point", *position), self._geometry("Quaternion", *quaternion))
        self._write("/groundtruth/pose", kind, t_us, self._message(kind, t_us, "world", pose))

    def _make(self, kind: str, *fields: Any) -> Any:
        return self._store.types[kind](*fields)

    def _geometry(self, name: str, *fields: Any) -> Any:
        return self._make(f"geometry_msgs/msg/{name}", *fields)

    def _message(self, kind: str, t_us: int, frame: str, *fields: Any) -> bytes:
        stamp = self._make("builtin_interfaces/msg/Time", *divmod(int(t_us) * 1000, 10**9))
        header = self._make("std_msgs/msg/Header", *([0] if self._ros1 else []), stamp, frame)
        return bytes(self._serialize(self._make(kind, header, *fields), kind))

    def _write(self, topic: str, kind: str, t_us: int, raw: bytes) -> None:
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(topic, kind, typestore=self._store)
        self._writer.write(self._connections[topic], int(t_us) * 1000, raw)
