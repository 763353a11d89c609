"""Encoders and writers for messages and event files, made from the formats' descriptions, to test the readers on."""

import struct
from functools import partial

import h5py
import hdf5plugin
import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from esvo_py.data import EVENT, IMU
from esvo_py.io.bag_writer import BagWriter
from esvo_py.io.recording import open_recording
from esvo_py.numerics.geometry import from_quaternion, transform
from esvo_py.rig import Camera, Rig
from esvo_py.sync.queues import join

EPOCH_US = 1_700_000_000_000_000
SIZE = (346, 260)
SIDES = ("left", "right")
PACKET_TYPE = "event_camera_msgs/msg/EventPacket"


def _store(ros1):
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)
    head = "std_msgs/Header header\nuint32 height\nuint32 width\n"
    event = "uint16 x\nuint16 y\nbuiltin_interfaces/Time ts\nbool polarity"
    packet = "uint64 seq\nuint64 time_base\nstring encoding\nbool is_bigendian\nuint8[] events"
    store.register(
        get_types_from_msg(event, "dvs_msgs/msg/Event")
        | get_types_from_msg(head + "dvs_msgs/Event[] events", "dvs_msgs/msg/EventArray")
        | get_types_from_msg(head + packet, PACKET_TYPE)
    )
    return store


STORES = {ros1: _store(ros1) for ros1 in (False, True)}


def make_events(rows):
    return np.array([tuple(row) for row in rows], EVENT)


def random_events(count, seconds=1.0, start_us=EPOCH_US, seed=0, size=SIZE):
    rng, events = np.random.default_rng(seed), np.zeros(count, EVENT)
    events["t"] = start_us + np.sort(rng.integers(0, seconds * 1e6, count))
    events["t"][0] = start_us
    events["x"], events["y"], events["p"] = (rng.integers(0, top, count) for top in (*size, 2))
    return events


def steady_imu(seconds, start_us=EPOCH_US):
    samples = np.zeros(round(200 * seconds), IMU)
    samples["t"], samples["gyro"], samples["accel"] = start_us + 5000 * np.arange(len(samples)), 0.25, (0, -9.75, 0)
    return samples


def shifted(records, by_us):
    records = records.copy()
    records["t"] += by_us
    return records


def plain_rig(size=SIZE):
    camera = Camera(size, np.array([[220.0, 0, size[0] / 2], [0, 221, size[1] / 2], [0, 0, 1]]), "radtan", np.zeros(4))
    T_left_imu = transform(from_quaternion([0.1, 0.2, 0.3, 0.9]), np.array([0.01, 0.02, 0.03]))
    return Rig(camera, camera, transform(np.eye(3), np.array([-0.1, 0, 0])), T_left_imu)


def gather(chunks):
    """Left, right and IMU of all chunks."""
    chunks = list(chunks)
    return [join([getattr(chunk, name) for chunk in chunks]) for name in (*SIDES, "imu")]


def read_all(path, right=None, rig=None, **span):
    """Left, right, IMU, and the findings' messages by kind."""
    with open_recording(path, right) as recording:
        if rig:
            recording.calibrate(rig)
        return *gather(recording.chunks(**span)), {finding.kind: finding.message for finding in recording.findings}


def serialise(kind, ros1, t_us, *fields, frame="cam", seq=0):
    store = STORES[ros1]
    stamp = store.types["builtin_interfaces/msg/Time"](*divmod(int(t_us) * 1000, 10**9))
    header = store.types["std_msgs/msg/Header"](*[seq] * ros1, stamp, frame)
    return bytes((store.serialize_ros1 if ros1 else store.serialize_cdr)(store.types[kind](header, *fields), kind))


def array_message(events, ros1=False, t_us=0, size=SIZE, **header):
    """Serialised by rosbags, one object an event."""
    event, time = (STORES[ros1].types[name] for name in ("dvs_msgs/msg/Event", "builtin_interfaces/msg/Time"))
    objects = [event(x, y, time(*divmod(t * 1000, 10**9)), bool(p)) for t, x, y, p in events.tolist()]
    return serialise("dvs_msgs/msg/EventArray", ros1, t_us, size[1], size[0], objects, **header)


def packet_message(encoding, words, seq=0, t_us=0, base_us=0, ros1=False, frame="cam", size=SIZE):
    fields = size[1], size[0], seq, base_us * 1000, encoding, False, words.view(np.uint8)
    return serialise(PACKET_TYPE, ros1, t_us, *fields, frame=frame)


def imu_message(sample, ros1=False, frame="imu"):
    vector, turn = (STORES[ros1].types[f"geometry_msgs/msg/{name}"] for name in ("Vector3", "Quaternion"))
    fields = turn(0, 0, 0, 1), np.ones(9), vector(*sample["gyro"]), np.ones(9), vector(*sample["accel"]), np.ones(9)
    return serialise("sensor_msgs/msg/Imu", ros1, sample["t"], *fields, frame=frame)


def _runs(rows, length):
    """Groups (t, line, along, p) that can share a vector word: (t, line, first, p, mask)."""
    runs = []
    for t, line, along, p in rows:
        if (
            runs
            and (*runs[-1][:2], runs[-1][3]) == (t, line, p)
            and runs[-1][4].bit_length() <= along - runs[-1][2] < length
        ):
            runs[-1][4] |= 1 << along - runs[-1][2]
        else:
            runs.append([t, line, along, p, 1])
    return runs


def evt3_words(events):
    words = []
    for t, y, x, p, mask in _runs(events[["t", "y", "x", "p"]].tolist(), 32):
        words += [0x8000 | t >> 12 & 0xFFF, 0x6000 | t & 0xFFF, y]
        vector = [0x3000 | p << 11 | x, 0x4000 | mask & 0xFFF, 0x5000 | mask >> 12 & 0xFF, 0x4000 | mask >> 20]
        words += [0x2000 | p << 11 | x] if mask == 1 else vector
    return np.array(words, "<u2")


def libcaer_cmp_words(events, base_us):
    words = []
    for t, x, y, p, mask in _runs(events.tolist(), 16):
        words += [t - base_us >> 12, 0x1000 | t - base_us & 0xFFF, 0x2000 | x]
        words += (
            [0x3000 | p << 11 | y] if mask == 1 else [0x4000 | p << 11 | y, 0x5000 | mask & 0xFF, 0x5000 | mask >> 8]
        )
    return np.array(words, "<u2")


def libcaer_words(events, base_us):
    return np.array(
        [(t - base_us) % 2**31 << 32 | x << 17 | y << 2 | p << 1 | 1 for t, x, y, p in events.tolist()], "<u8"
    )


def mono_words(events, base_us):
    return np.array([p << 63 | y << 48 | x << 32 | (t - base_us) * 1000 for t, x, y, p in events.tolist()], "<u8")


def evt2_words(events):
    pairs = [(8 << 28 | t >> 6 & 0xFFFFFFF, p << 28 | (t & 63) << 22 | x << 11 | y) for t, x, y, p in events.tolist()]
    return np.array(pairs, "<u4").ravel()


def evt21_words(events, legacy=False):
    pairs = []
    for t, y, x, p, mask in _runs(events[["t", "y", "x", "p"]].tolist(), 32):
        pairs += [(0, 8 << 28 | t >> 6 & 0xFFFFFFF), (mask, p << 28 | (t & 63) << 22 | x << 11 | y)]
    return np.array(pairs, "<u4")[:, :: -1 if legacy else 1]


def dat_words(events):
    return np.array([p << 60 | y << 46 | x << 32 | t % 2**32 for t, x, y, p in events.tolist()], "<u8")


def write_prophesee(path, encoding, events):
    headers = {
        "evt2": b"% evt 2.0\n% geometry 346x260\n",
        "evt3": b"% format EVT3;height=260;width=346\n% end\n",
        "evt21": b"% evt 2.1\n% format EVT21;height=260;width=346\n% end\n",
        "legacy": b"% format EVT21;height=260;width=346;endianness=legacy\n% end\n",
        "dat": b"% Version 2\n% Width 346\n% Height 260\n\x0c\x08",
    }
    words = {"evt2": evt2_words, "evt3": evt3_words, "dat": dat_words, "evt21": evt21_words}
    path.write_bytes(headers[encoding] + words.get(encoding, partial(evt21_words, legacy=True))(events).tobytes())
    return path


def packets(events, ends_us):
    """(end, events before it) for each of `ends_us`."""
    return list(zip(map(int, ends_us), np.split(events, np.searchsorted(events["t"], ends_us))))


def write_messages(path, messages, storage="MCAP", compression=None):
    """Rows of (time, topic, type, bytes) as a bag; ROS 1 if the path says so."""
    ros1 = path.suffix == ".bag"
    if ros1:
        writer = rosbag1.Writer(path)
        writer.chunk_threshold = 1 << 15
        if compression:
            writer.set_compression(rosbag1.Writer.CompressionFormat[compression])
    else:
        writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
        if compression:
            writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connections = {}
        for t_us, topic, kind, raw in sorted(messages, key=lambda row: row[0]):
            if topic not in connections:
                digest = {"md5sum": "0" * 32} if ros1 else {"rihs01": "RIHS01_" + "0" * 64}
                connections[topic] = writer.add_connection(topic, kind, msgdef="bool unused", **digest)
            writer.write(connections[topic], int(t_us) * 1000, raw)
    return path


def write_bag(path, left, right, imu=None, ends_us=None, rig=None, truth=()):
    """Through the project's own writer, in packets that end at `ends_us`."""
    if ends_us is None:
        ends_us = np.arange(min(left["t"][0], right["t"][0]), max(left["t"][-1], right["t"][-1]) + 10_001, 10_000)
    with BagWriter(path, path.suffix == ".bag") as writer:
        for side in (0, 1) if rig else ():
            writer.camera_info(side, ends_us[0], rig)
        streams = (packets(records, ends_us) for records in (left, right, np.empty(0, IMU) if imu is None else imu))
        for (end_us, left_part), (_, right_part), (_, samples) in zip(*streams):
            writer.imu(samples)
            writer.events(0, end_us, SIZE, left_part)
            writer.events(1, end_us, SIZE, right_part)
        for row in truth:
            writer.pose(round(row[0] * 1e6), row[1:4], row[4:])
    return path


def write_aedat4(path, cameras):
    """Uncompressed FlatBuffers, laid out by hand."""
    nodes = "".join(
        f'<node name="{i}" path="/outInfo/{i}/"><attr key="typeIdentifier" type="string">EVTS</attr>'
        f'<node name="info" path="/outInfo/{i}/info/"><attr key="sizeX" type="int">{SIZE[0]}</attr>'
        f'<attr key="sizeY" type="int">{SIZE[1]}</attr></node></node>'
        for i in range(len(cameras))
    )
    xml = f'<dv version="2.0"><node name="outInfo" path="/outInfo/">{nodes}</node></dv>'.encode()
    header = struct.pack("<I4s5H2xiII", 20, b"IOHE", 10, 8, 0, 0, 4, 12, 4, len(xml)) + xml + b"\0"
    parts = [b"#!AER-DAT4.0\r\n", struct.pack("<I", len(header)), header]
    for i, events in enumerate(cameras):
        for part in np.array_split(events, 5):
            body = struct.pack("<I4s3H2xiII", 16, b"EVTS", 6, 8, 4, 8, 4, len(part)) + part.tobytes()
            parts += [struct.pack("<III", i, len(body) + 4, len(body)), body]
    path.write_bytes(b"".join(parts))
    return path


def write_columns(path, events, offset=None, packing=None):
    """The layout of DSEC, TUM-VIE and VECtor."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        t = events["t"] if offset is None else (events["t"] - offset).astype(np.uint32)
        for name, column in zip("txyp", (t, events["x"], events["y"], events["p"])):
            file.create_dataset(f"events/{name}", data=column, **(packing or hdf5plugin.Blosc("zstd")))
        if offset is not None:
            file["t_offset"] = offset
    return path
