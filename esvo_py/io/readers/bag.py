"""Finds the cameras, the IMU, the calibration and the truth among the topics of a bag, which may be many files."""

import re
import shutil
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby, islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from esvo_py.data import IMU, Array, Grey
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io.calibration import from_kalibr, naming, rig_from_camera_infos
from esvo_py.io.documents import parse_document
from esvo_py.io.images import decode_grey
from esvo_py.io.messages import CLOUD_TYPE, EVENT_TYPES, EventDecoder, imu_fields
from esvo_py.io.readers.bag_files import START, TIME_US, BagFile, Damaged, decompress, pack_messages, zstd
from esvo_py.io.readers.ros1 import Ros1File
from esvo_py.io.source import Source, Stream
from esvo_py.rig import Rig
from esvo_py.sync.clock import SEPARATE_US
from esvo_py.sync.synchroniser import Batch

FILE_KINDS = ".bag", ".active", ".mcap", ".db3"
SUFFIXES = (*FILE_KINDS, ".zstd")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
SEEK_MARGIN_US = 1_000_000  # a recorder receives events later than they are stamped
BATCH_US = 100_000  # each batch tells the synchroniser one arrival time, so that it can follow the computer's clock
STEADY_PROBES = 4  # places at which a camera's clock is compared with the recorder's before seeking
FIRST_PACKETS = 15  # tell a camera's clock, even if a few are stale
CAMCHAIN_TOPIC = "/calibration/camchain"  # where `esvo convert` keeps what CameraInfo has no place for
CAMERA_POSES = re.compile(r"left|ground_?truth|^/pose$")  # other poses are a marker's, at an unknown place on the rig


def open_bag(paths: list[Path], stack: ExitStack) -> Source:
    """The files are the parts of one bag, split by time or by topic."""
    return Bag([_open_file(path, stack) for path in paths]).source()


def _open_file(path: Path, stack: ExitStack) -> BagFile:
    if path.suffix == ".zstd" and Path(path.stem).suffix in FILE_KINDS:  # a compressed file cannot be read in parts
        packed, path = path, Path(stack.enter_context(TemporaryDirectory()), path.stem)
        try:
            with zstd.open(packed) as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
        except (EOFError, zstd.ZstdError) as error:
            raise RecordingError(f"{packed} is cut short or damaged ({error}); unpack what is left with zstd") from None
    if path.suffix.lower() not in FILE_KINDS:
        raise RecordingError(f"{path} is not a bag; expected .bag, .mcap or .db3, or one of them as .zstd")
    if path.suffix.lower() in (".bag", ".active"):
        return Ros1File(path, stack)
    from esvo_py.io.readers.ros2 import McapFile, SqliteFile  # their libraries load slowly

    return (McapFile if path.suffix.lower() == ".mcap" else SqliteFile)(path, stack)


class Bag:
    """Each topic is read on its own, so that a silent or late one makes no other pile up."""

    def __init__(self, files: list[BagFile]) -> None:
        self._files = sorted(files, key=lambda file: file.span(list(file.topics)) or (0, 0))
        self._ros1 = files[0].ros1
        self._types = {name: kind for file in files for name, kind in file.topics.values()}
        self._source = Source([], truth=self._truth, rig_name="the bag's CameraInfo")
        if any(file.ros1 != self._ros1 for file in files):
            raise RecordingError(f"{files[0].path.parent} holds both ROS 1 and ROS 2 bags; name one of them")
        self._report_damage()

    def source(self) -> Source:
        """Left sorts before right, as cam0 does before cam1 and master before slave."""
        topics = [
            name
            for name, kind in sorted(self._types.items(), key=lambda item: ("right" in item[0].lower(), item))
            if kind in EVENT_TYPES and "trigger" not in name and (kind != CLOUD_TYPE or name.endswith("events"))
        ]
        if len(topics) > 2:
            sided = [name for name in topics if re.search("left|right", name.lower())]
            if len(sided) != 2:
                raise RecordingError(f"the bag has events on {', '.join(topics)}; keep two with `rosbags-convert`")
            topics = sided
        cameras = [self._camera(topic) for topic in topics]
        imus = [name for name in self._of_type("sensor_msgs/msg/Imu") if "right" not in name.lower()]
        left = "".join(topics[:1]).split("/")
        imu = max(imus, key=lambda name: sum(a == b for a, b in zip(name.split("/"), left)), default=None)
        self._source.cameras, self._source.rig = cameras, partial(self._rig, topics)
        images = self._of_type("sensor_msgs/msg/Image")
        for side, camera in enumerate(cameras):
            if (topic := camera.name.rpartition("/")[0] + "/image_raw") in images:
                self._source.grey.append(partial(self._grey, topic, side))
        if imu:  # a converter that writes one topic after another leaves no useful times of arrival
            spans = [self._span(topic) for topic in (imu, *topics[:1])]
            together = max(first for first, _ in spans) <= min(last for _, last in spans)
            self._source.imu = Stream(imu, partial(self._imu, imu, together))
        return self._source

    def _of_type(self, kind: str) -> list[str]:
        return sorted(name for name in self._types if self._types[name] == kind)

    def _report_damage(self) -> None:
        for file in self._files:
            if file.cut:
                self._source.report_cut(file.path)

    def _parts(self, topic: str) -> list[tuple[BagFile, list[int], tuple[int, int]]]:
        """The files that hold messages of a topic, each with their channels and their span."""
        channels = ((file, [n for n, (name, _) in file.topics.items() if name == topic]) for file in self._files)
        return [(file, numbers, span) for file, numbers in channels if numbers and (span := file.span(numbers))]

    def _span(self, topic: str) -> tuple[int, int]:
        parts = self._parts(topic)
        return (parts[0][2][0], parts[-1][2][1]) if parts else (0, 0)

    def _camera(self, topic: str) -> Stream:
        for (file, _, (_, last_us)), (later, _, (first_us, _)) in pairwise(self._parts(topic)):
            if abs(first_us - last_us) > 10 * SEEK_MARGIN_US:
                raise RecordingError(f"{file.path} and {later.path} are separate recordings; name one of them")
        stream = Stream(topic, partial(self._events, topic), is_steady=partial(self._is_steady, topic))
        decoder, stamps = EventDecoder(self._types[topic], self._ros1), []  # header stamp, last event's time
        for data, span in ((data, row[None, START:].copy()) for data, table in self._batches(topic) for row in table):
            if len(events := decoder.decode_many(data, span)):
                stamps.append((decoder.stamp_us, int(events["t"][-1])))
            if len(stamps) == FIRST_PACKETS or (stamps and decoder.stamp_us > stamps[0][0] + SEEK_MARGIN_US):
                break
        if stamps:
            first_us, last_us = self._span(topic)
            stream.size, stream.duration_us = decoder.size, max(last_us - first_us, 0)
            host_us, sensor_us = sorted(stamps, key=lambda pair: pair[0] - pair[1])[len(stamps) // 2]
            stream.host_offset_us = host_us - sensor_us if host_us else None
        return stream

    def _is_steady(self, topic: str) -> bool:
        """Whether, at a few places, the recorder was running and the camera's clock has kept pace with its clock."""
        first_us, last_us = self._span(topic)
        lags_us = []
        for skip_us in np.linspace(0, max(last_us - first_us, 0), STEADY_PROBES).astype(int).tolist():
            batch = next((batch for batch in self._events(topic, skip_us) if len(batch.records)), None)
            if batch is None or batch.arrival_us is None or batch.arrival_us > first_us + skip_us + SEEK_MARGIN_US:
                return False
            lags_us.append(batch.arrival_us - int(batch.records["t"][-1]))
        return max(lags_us) - min(lags_us) < SEEK_MARGIN_US / 2

    def _batches(self, topic: str, skip_us: int = 0) -> Iterator[tuple[Array, Array]]:
        """Bytes, and the table of this topic's messages in them."""
        from_us = self._span(topic)[0] + skip_us - SEEK_MARGIN_US if skip_us > SEEK_MARGIN_US else None
        for file, channels, _ in self._parts(topic):
            for data, table in file.batches(channels, from_us):
                if not file.ros1 and data[table[0, START] :][:4].tobytes() == ZSTD_MAGIC:
                    try:
                        rows = [(c, t, decompress(data[a:b].tobytes(), "zstd")) for c, t, a, b in table.tolist()]
                    except Damaged:
                        file.cut = True
                        continue
                    data, table = pack_messages(rows)
                if file.cut:
                    self._report_damage()
                start = 0
                for _, messages in groupby(t_us // BATCH_US for t_us in table[:, TIME_US].tolist()):
                    yield data, table[start : (start := start + len(list(messages)))]
        self._report_damage()

    def _events(self, topic: str, skip_us: int) -> Iterator[Batch]:
        decoder = EventDecoder(self._types[topic], self._ros1)
        if skip_us > SEEK_MARGIN_US:  # EVT3 counts the wraps of its clock from the first packets
            for data, table in islice(self._batches(topic), 1):
                decoder.decode_many(data, table[:, START:].copy())
            decoder.skip()
        for data, table in self._batches(topic, skip_us):
            events = decoder.decode_many(data, table[:, START:].copy())
            if lost := max(decoder.lost_packets, decoder.damaged_packets):
                message = (
                    f"{lost} packets of {topic} are lost or damaged; lower the event rate or record to a faster disk"
                )
                self._source.report("lost_packets", topic, message)
            yield Batch(events, decoder.host_stamp_us(events), int(table[-1, TIME_US]))

    def _imu(self, topic: str, with_arrivals: bool, skip_us: int) -> Iterator[Batch]:
        for data, table in self._batches(topic, skip_us):
            raws = (data[start:end].tobytes() for start, end in table[:, START:].tolist())
            samples = np.array([imu_fields(raw, self._ros1) for raw in raws], IMU)
            yield Batch(samples, arrival_us=int(table[-1, TIME_US]) if with_arrivals else None)

    def _grey(self, topic: str, side: int, skip_us: int) -> Iterator[Grey]:
        """A driver that stamps its packets by the computer's clock does so with its frames."""
        host_us = self._source.cameras[0].host_offset_us or 0
        for data, table in self._batches(topic, skip_us):
            for start, end in table[:, START:].tolist():
                frame = decode_grey(data[start:end].tobytes(), side, self._ros1)
                yield replace(frame, t_us=frame.t_us - host_us) if abs(host_us) > SEPARATE_US else frame

    def _objects(self, topic: str) -> Iterator[Any]:
        from rosbags.serde import SerdeError
        from rosbags.typesys import Stores, get_typestore

        store = get_typestore(Stores.ROS1_NOETIC if self._ros1 else Stores.ROS2_HUMBLE)
        parse = store.deserialize_ros1 if self._ros1 else store.deserialize_cdr
        for data, table in self._batches(topic):
            for start, end in table[:, START:].tolist():
                try:
                    yield parse(data[start:end].tobytes(), self._types[topic])
                except (SerdeError, struct.error, ValueError, AssertionError):
                    raise RecordingError(f"a message on {topic} is damaged; copy the bag again") from None

    def _rig(self, event_topics: list[str]) -> Rig | None:
        if CAMCHAIN_TOPIC in self._of_type("std_msgs/msg/String"):
            for message in islice(self._objects(CAMCHAIN_TOPIC), 1):
                self._source.rig_name = f"the bag's {CAMCHAIN_TOPIC}"
                with naming(CAMCHAIN_TOPIC):
                    return from_kalibr(parse_document(message.data.encode(), CAMCHAIN_TOPIC, CalibrationError))
        topics = [topic.rpartition("/")[0] + "/camera_info" for topic in event_topics]
        infos = [next(self._objects(t), None) for t in topics if t in self._of_type("sensor_msgs/msg/CameraInfo")]
        return rig_from_camera_infos(*infos) if len(infos) == 2 and all(infos) else None

    def _truth(self) -> Array | None:
        topics = [name for name in self._of_type("geometry_msgs/msg/PoseStamped") if CAMERA_POSES.search(name)]
        if not topics:
            return None
        rows, topic = [], min(topics, key=lambda name: (name == "/pose", "odom" in name))
        if topic == "/pose":
            self._source.truth_doubt = (
                "nothing says whose poses are on /pose; if they are DSEC's lidar's, put cam_to_lidar.yaml and "
                "cam_to_cam.yaml beside the bag, and if the left camera's, rename the topic to /groundtruth/pose"
            )
        for message in self._objects(topic):
            stamp, p, q = message.header.stamp, message.pose.position, message.pose.orientation
            rows.append((stamp.sec + stamp.nanosec / 1e9, p.x, p.y, p.z, q.x, q.y, q.z, q.w))
        if not rows:
            return None
        poses, cameras = np.array(rows), self._source.cameras
        if cameras and abs(host_us := cameras[0].host_offset_us or 0) > SEPARATE_US:
            first = next(batch for batch in cameras[0].read(0) if len(batch.records)).records["t"][0] / 1e6
            if abs(poses[0, 0] - host_us / 1e6 - first) < abs(poses[0, 0] - first):  # stamped by the computer
                poses[:, 0] -= host_us / 1e6
        return poses
