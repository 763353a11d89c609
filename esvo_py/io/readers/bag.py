"""Finds the cameras, the IMU, the calibration and the truth among the topics of a bag, which may be many files."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from esvo_py.data import IMU, Array
from esvo_py.errors import RecordingError
from esvo_py.io.calibration import rig_from_camera_infos
from esvo_py.io.messages import CLOUD_TYPE, EVENT_TYPES, EventDecoder, decode_imu
from esvo_py.io.readers import bag_files
from esvo_py.io.readers.bag_files import CHANNEL, DAMAGE, START, BagFile, Block, zstd
from esvo_py.io.source import Source, Stream
from esvo_py.rig import Rig
from esvo_py.sync.clock import HostClock

FILE_KINDS = {
    ".bag": bag_files.Ros1File,
    ".active": bag_files.Ros1File,
    ".mcap": bag_files.McapFile,
    ".db3": bag_files.SqliteFile,
}
SUFFIXES = (*FILE_KINDS, ".zstd")
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
SEEK_MARGIN_US = 1_000_000  # a recorder receives events later than they are stamped
FIRST_PACKETS = 15  # tell a camera's clock, even if a few are stale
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
    return FILE_KINDS[path.suffix.lower()](path, stack)


class Bag:
    """Each topic is read on its own, so that a silent or late one makes no other pile up. They share recent blocks."""

    def __init__(self, files: list[BagFile]) -> None:
        self._files = sorted(files, key=lambda file: [block.first_us for block in file.blocks[:1]])
        self._ros1 = files[0].ros1
        self._types = {name: kind for file in files for name, kind in file.topics.values()}
        self._load = lru_cache(maxsize=8)(self._load_block)
        self._clock = HostClock()  # of the left camera
        self._source = Source([], truth=self._truth)
        if any(file.ros1 != self._ros1 for file in files):
            raise RecordingError(f"{files[0].path.parent} holds both ROS 1 and ROS 2 bags; name one of them")
        for file in files:
            if file.cut:
                self._source.report_cut(file.path)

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
        cameras = [self._camera(topic, is_left=topic == topics[0]) for topic in topics]
        imus = [name for name in self._of_type("sensor_msgs/msg/Imu") if "right" not in name.lower()]
        left = "".join(topics[:1]).split("/")
        imu = max(imus, key=lambda name: sum(a == b for a, b in zip(name.split("/"), left)), default=None)
        self._source.cameras, self._source.rig = cameras, partial(self._rig, topics)
        self._source.imu = Stream(imu, partial(self._imu, imu)) if imu else None
        return self._source

    def _of_type(self, kind: str) -> list[str]:
        return sorted(name for name in self._types if self._types[name] == kind)

    def _camera(self, topic: str, is_left: bool) -> Stream:
        blocks = self._blocks(topic)
        for (file, block, _), (later_file, later, _) in pairwise(blocks):
            if later_file is not file and abs(later.first_us - block.last_us) > 10 * SEEK_MARGIN_US:
                raise RecordingError(f"{file.path} and {later_file.path} are separate recordings; name one of them")
        stream = Stream(topic, partial(self._events, topic, is_left))
        decoder, stamps = EventDecoder(self._types[topic], self._ros1), []  # header stamp, last event's time
        for data, span in ((data, row[None, START:].copy()) for data, table in self._batches(topic) for row in table):
            if len(events := decoder.decode_many(data, span)):
                stamps.append((decoder.stamp_us, int(events["t"][-1])))
            if len(stamps) == FIRST_PACKETS or (stamps and decoder.stamp_us > stamps[0][0] + SEEK_MARGIN_US):
                break
        if stamps:
            stream.size, stream.duration_us = decoder.size, blocks[-1][1].last_us - blocks[0][1].first_us
            host_us, sensor_us = sorted(stamps, key=lambda pair: pair[0] - pair[1])[len(stamps) // 2]
            stream.host_offset_us = host_us - sensor_us if host_us else None
            if is_left:
                self._clock.observe(host_us, sensor_us)
        return stream

    def _blocks(self, topic: str) -> list[tuple[BagFile, Block, list[int]]]:
        found = []
        for file in self._files:
            channels = [channel for channel, (name, _) in file.topics.items() if name == topic]
            found += [(file, block, channels) for block in file.blocks if any(c in block.channels for c in channels)]
        return found

    def _load_block(self, file: BagFile, position: int, length: int) -> tuple[Array, Array]:
        try:
            return file.read(Block(position, length, 0, 0, ()))
        except DAMAGE:
            self._source.report_cut(file.path)
            return bag_files.pack_messages([])

    def _batches(self, topic: str, skip_us: int = 0) -> Iterator[tuple[Array, Array]]:
        """Bytes, and the table of this topic's messages in them. The first are never skipped: EVT3 counts from them."""
        from_us = None
        for file, block, channels in self._blocks(topic):
            if from_us is not None and skip_us and block.last_us < from_us:
                continue
            data, table = self._load(file, block.position, block.length)
            mine = table[:, CHANNEL] == channels[0] if len(channels) == 1 else np.isin(table[:, CHANNEL], channels)
            table = table[mine]
            if not len(table):
                continue
            if from_us is None:
                from_us = block.first_us + skip_us - SEEK_MARGIN_US
            if not file.ros1 and data[table[0, START] :][:4].tobytes() == ZSTD_MAGIC:
                try:
                    rows = [(c, t, bag_files.decompress(data[a:b].tobytes(), "zstd")) for c, t, a, b in table.tolist()]
                except DAMAGE:
                    self._source.report_cut(file.path)
                    continue
                data, table = bag_files.pack_messages(rows)
            yield data, table

    def _events(self, topic: str, is_left: bool, skip_us: int) -> Iterator[Array]:
        decoder, skipped = EventDecoder(self._types[topic], self._ros1), 0
        for index, (data, table) in enumerate(self._batches(topic, skip_us)):
            events = decoder.decode_many(data, table[:, START:].copy())
            if skip_us and index <= 1:
                skipped = decoder.lost_packets
            if lost := max(decoder.lost_packets - skipped, decoder.damaged_packets):
                message = (
                    f"{lost} packets of {topic} are lost or damaged; lower the event rate or record to a faster disk"
                )
                self._source.report("lost_packets", topic, message)
            if is_left and len(events):
                self._clock.observe(decoder.stamp_us, int(events["t"][-1]))
            yield events

    def _imu(self, topic: str, skip_us: int) -> Iterator[Array]:
        for data, table in self._batches(topic, skip_us):
            raws = (data[start:end].tobytes() for start, end in table[:, START:].tolist())
            samples = np.frombuffer(b"".join(decode_imu(raw, self._ros1).tobytes() for raw in raws), IMU).copy()
            samples["t"] -= self._clock.shift_us(int(samples["t"][0]))
            yield samples

    def _objects(self, topic: str) -> Iterator[Any]:
        from rosbags.serde import SerdeError
        from rosbags.typesys import Stores, get_typestore

        store = get_typestore(Stores.ROS1_NOETIC if self._ros1 else Stores.ROS2_HUMBLE)
        parse = store.deserialize_ros1 if self._ros1 else store.deserialize_cdr
        for data, table in self._batches(topic):
            for start, end in table[:, START:].tolist():
                try:
                    yield parse(data[start:end].tobytes(), self._types[topic])
                except (*DAMAGE, SerdeError, AssertionError):
                    raise RecordingError(f"a message on {topic} is damaged; copy the bag again") from None

    def _rig(self, event_topics: list[str]) -> Rig | None:
        topics = [topic.rpartition("/")[0] + "/camera_info" for topic in event_topics]
        infos = [next(self._objects(t), None) for t in topics if t in self._of_type("sensor_msgs/msg/CameraInfo")]
        return rig_from_camera_infos(*infos) if len(infos) == 2 and all(infos) else None

    def _truth(self) -> Array | None:
        topics = [name for name in self._of_type("geometry_msgs/msg/PoseStamped") if CAMERA_POSES.search(name)]
        if not topics:
            return None
        rows = []
        for message in self._objects(min(topics, key=lambda name: "odom" in name)):
            stamp, p, q = message.header.stamp, message.pose.position, message.pose.orientation
            shift_us = self._clock.shift_us(stamp.sec * 1_000_000)
            rows.append((stamp.sec - shift_us / 1e6 + stamp.nanosec / 1e9, p.x, p.y, p.z, q.x, q.y, q.z, q.w))
        return np.array(rows) if rows else None
