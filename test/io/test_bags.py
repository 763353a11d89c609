"""Bags of every kind: whole, compressed, split, cut short and damaged."""

import shutil
import sqlite3
import tracemalloc
from collections import Counter
from contextlib import closing
from unittest.mock import Mock

import event_files as files
import numpy as np
import pytest
from event_files import EPOCH_US, PACKET_TYPE, SIZE, read_all
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter

from esvo_py.errors import EsvoError, RecordingError
from esvo_py.io.bag_writer import BagWriter
from esvo_py.io.messages import CLOUD_TYPE, encode_events
from esvo_py.io.readers import ros1 as ros1_reader
from esvo_py.io.recording import open_recording

LEFT, RIGHT = (files.random_events(120_000, 6, seed=seed) for seed in (1, 2))
KINDS = {
    "ros1": ("a.bag", None, None),
    "ros1 bz2": ("a.bag", None, "BZ2"),
    "ros1 lz4": ("a.bag", None, "LZ4"),
    "mcap": ("a", "MCAP", None),
    "mcap zstd chunks": ("a", "MCAP", "STORAGE"),
    "mcap zstd file": ("a", "MCAP", "FILE"),
    "sqlite": ("a", "SQLITE3", None),
    "sqlite zstd messages": ("a", "SQLITE3", "MESSAGE"),
}


def messages(ros1=False, topics=("/event_cam_0/events", "/event_cam_1/events")):
    rows = []
    for topic, events in zip(topics, (LEFT, RIGHT)):
        for seq, (end_us, part) in enumerate(files.packets(events, EPOCH_US + np.arange(1, 61) * 100_000)):
            raw = files.packet_message(
                "mono", files.mono_words(part, end_us - 100_000), seq, end_us, end_us - 100_000, ros1
            )
            rows.append((end_us, topic, PACKET_TYPE, raw))
    return sorted(rows)


MESSAGES = {ros1: messages(ros1) for ros1 in (False, True)}


def write(folder, kind):
    name, storage, compression = KINDS[kind]
    path = files.write_messages(folder / name, MESSAGES[name == "a.bag"], storage, compression)
    return path if path.is_file() else next(path.glob("a*"))


def between(events, start_s, end_s):
    return events[(events["t"] >= EPOCH_US + start_s * 1e6) & (events["t"] < EPOCH_US + end_s * 1e6)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_reads_and_seeks(tmp_path, kind):
    path = write(tmp_path, kind)
    left, right, _, findings = read_all(path.parent)
    assert np.array_equal(left, LEFT)
    assert np.array_equal(right, RIGHT)
    left, right, _, more_findings = read_all(path, start_s=4.5, duration_s=1)
    assert np.array_equal(left, between(LEFT, 4.5, 5.5))
    assert np.array_equal(right, between(RIGHT, 4.5, 5.5))
    assert findings == more_findings == {}


def test_opening_and_seeking_read_few_blocks(tmp_path, monkeypatch):
    path, loaded, read = write(tmp_path, "ros1"), [], ros1_reader.Ros1File.read
    monkeypatch.setattr(ros1_reader.Ros1File, "read", lambda file, block: loaded.append(block) or read(file, block))
    read_all(path)
    every, loaded[:] = len(loaded), []
    with open_recording(path) as recording:
        assert len(loaded) < every / 4
        assert abs(recording.last_us - LEFT["t"][-1]) < 200_000
        next(recording.chunks(start_s=5.5))
    assert len(loaded) < every / 2


def test_memory_stays_flat_while_one_camera_is_silent(tmp_path):
    events = files.random_events(3_000_000, 6)
    path = files.write_bag(tmp_path / "a.bag", events, events[:10], ends_us=EPOCH_US + np.arange(1, 601) * 10_000)
    read_all(path, duration_s=0.1)
    tracemalloc.start()
    with open_recording(path) as recording:
        assert sum(len(chunk.left) for chunk in recording.chunks()) == len(events)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < events.nbytes / 3
    assert "/right/events is silent for 6.0 s" in recording.findings[0].message


@pytest.mark.parametrize("suffix", [".bag", ".mcap"])
def test_split_bags_are_joined_in_time_order(tmp_path, suffix):
    (tmp_path / "all").mkdir()
    for name, rows in (("a_9", MESSAGES[suffix == ".bag"][:50]), ("a_10", MESSAGES[suffix == ".bag"][50:])):
        path = files.write_messages(tmp_path / (name + suffix.replace(".mcap", "")), rows)
        shutil.move(path if path.is_file() else next(path.glob("*.mcap")), tmp_path / "all" / (name + suffix))
    left, right, _, findings = read_all(tmp_path / "all")
    assert np.array_equal(left, LEFT)
    assert np.array_equal(right, RIGHT)
    assert not findings


def test_unrelated_bags_in_one_folder_are_refused(tmp_path):
    for name, by_us in (("a.bag", 0), ("b.bag", 10**9)):
        files.write_bag(tmp_path / name, files.shifted(LEFT[:99], by_us), files.shifted(RIGHT[:99], by_us))
    with pytest.raises(RecordingError, match="separate recordings"):
        open_recording(tmp_path)


def test_a_bag_for_each_camera_with_one_topic_name(tmp_path):
    for name, topic in (("one.bag", "/event_cam_0/events"), ("other.bag", "/event_cam_1/events")):
        files.write_messages(
            tmp_path / name, [(t, "/dvs/events", *rest) for t, on, *rest in MESSAGES[True] if on == topic]
        )
    left, right, _, _ = read_all(tmp_path / "one.bag", tmp_path / "other.bag")
    assert np.array_equal(left, LEFT)
    assert np.array_equal(right, RIGHT)


@pytest.mark.parametrize("kind", ["ros1", "ros1 bz2", "ros1 lz4", "mcap", "mcap zstd chunks"])
def test_a_cut_bag_gives_what_is_whole_and_says_so(tmp_path, kind):
    path = write(tmp_path, kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 7 // 10])
    left, _, _, findings = read_all(path)
    assert len(left) > len(LEFT) / 2
    assert np.array_equal(left, LEFT[: len(left)])
    assert "cut short" in findings["cut"]


def test_a_ros1_bag_whose_last_chunk_was_never_closed(tmp_path):
    """The recorder writes a chunk's lengths, and the index's place, only afterwards."""
    data = bytearray(write(tmp_path, "ros1").read_bytes()[:1_000_000])
    for name, at in ((b"index_pos=", data.find(b"index_pos=")), (b"size=", data.rfind(b"size="))):
        data[at + len(name) : at + len(name) + 8] = bytes(8)
    (tmp_path / "a.bag.active").write_bytes(data)
    left, right, _, findings = read_all(tmp_path / "a.bag.active")
    assert 8 * (len(left) + len(right)) > 970_000
    assert "cut" in findings


@pytest.mark.parametrize(("kind", "advice"), [("sqlite", r"\.recover"), ("mcap zstd file", "zstd")])
def test_other_cut_bags_say_how_to_recover(tmp_path, kind, advice):
    path = write(tmp_path, kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(RecordingError, match=f"cut short.*{advice}"):
        open_recording(path)


@pytest.mark.parametrize("kind", ["ros1", "ros1 lz4", "mcap", "mcap zstd chunks", "sqlite"])
def test_damage_anywhere_loses_no_event_in_silence(tmp_path, kind):
    """Without checksums a changed value cannot be noticed, but a missing event can."""
    name, storage, compression = KINDS[kind]
    ros1, rng, outcomes = name == "a.bag", np.random.default_rng(0), Counter()
    rows = [(EPOCH_US, "/imu", "sensor_msgs/msg/Imu", files.imu_message(files.steady_imu(1)[0], ros1))]
    for k in range(6):
        raw = files.array_message(LEFT[5 * k : 5 * k + 5], ros1)
        rows.append((EPOCH_US + k, f"/cam{k % 2}/events", "dvs_msgs/msg/EventArray", raw))
    path = files.write_messages(tmp_path / name, rows, storage, compression)
    path = path if path.is_file() else next(path.glob("a*"))
    whole = np.frombuffer(path.read_bytes(), np.uint8)
    for _ in range(150):
        data = whole.copy()
        data[rng.choice(np.flatnonzero((whole != 32) & (np.convolve(whole, np.ones(9), "same") > 0)), 3)] = (
            rng.integers(256, size=3)
        )
        path.write_bytes(data[: rng.integers(4 * len(data))])
        try:
            with open_recording(path) as recording:
                if len(recording.names) != 2:  # which odometry refuses
                    continue
                left, right, _ = files.gather(recording.chunks())
                outcomes["whole" if len(left) + len(right) == 30 else "named" if recording.findings else "silent"] += 1
        except EsvoError:
            outcomes["refused"] += 1
    assert outcomes["silent"] == 0
    assert outcomes["whole"] + outcomes["named"] > 15


@pytest.mark.parametrize("bit", [0, 9, 17, 40, 63])
def test_a_flipped_bit_in_an_mcap_records_length_is_named(tmp_path, bit):
    path = write(tmp_path, "mcap")
    data, raw = bytearray(path.read_bytes()), MESSAGES[False][30][3]
    data[data.index(raw) - 30 + bit // 8] ^= 1 << bit % 8  # the length comes before 22 bytes of fields
    path.write_bytes(data)
    left, _, _, findings = read_all(path)
    assert "damaged" in findings["cut"]
    assert np.array_equal(left[-1000:], LEFT[-1000:])


@pytest.mark.parametrize("options", [{"use_chunking": False}, {"repeat_channels": False}, {"chunk_size": 50_000}])
def test_mcap_as_its_own_library_writes_it(tmp_path, options):
    with (tmp_path / "a.mcap").open("wb") as file:
        writer = McapWriter(file, compression=CompressionType.LZ4, **options)
        writer.start("ros2")
        schema = writer.register_schema(PACKET_TYPE, "ros2msg", b"")
        channels = {topic: writer.register_channel(topic, "cdr", schema) for _, topic, *_ in MESSAGES[False][:2]}
        for t_us, topic, _, raw in MESSAGES[False]:
            writer.add_message(channels[topic], 1000 * t_us, raw, 1000 * t_us)
        writer.finish()
    left, right, _, findings = read_all(tmp_path / "a.mcap")
    assert (np.array_equal(left, LEFT), np.array_equal(right, RIGHT), findings) == (True, True, {})


def test_sqlite_after_a_crash_in_a_folder_with_an_odd_name(tmp_path):
    path, folder = write(tmp_path, "sqlite"), tmp_path / "take #2?"
    with closing(sqlite3.connect(path)) as recorder:
        rows = recorder.execute("SELECT * FROM messages WHERE id > 60").fetchall()
        recorder.executescript("DELETE FROM messages WHERE id > 60; PRAGMA journal_mode=WAL")
        recorder.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        recorder.commit()
        shutil.copytree(path.parent, folder)
    assert np.array_equal(read_all(folder)[0], LEFT)


def test_a_failing_disk_is_not_taken_for_damage(tmp_path, monkeypatch):
    with open_recording(write(tmp_path, "ros1")) as recording:
        monkeypatch.setattr(ros1_reader.Ros1File, "part", Mock(side_effect=OSError(5, "Input/output error")))
        with pytest.raises(OSError, match="Input/output"):
            list(recording.chunks())


def test_lost_packets_are_counted_and_empty_ones_pass(tmp_path):
    empty = files.packet_message("mono", np.empty(0, "<u8"), 60)
    rows = [
        *MESSAGES[False][:20],
        *MESSAGES[False][26:],
        (EPOCH_US + 7_000_000, "/event_cam_0/events", PACKET_TYPE, empty),
    ]
    left, _, _, findings = read_all(files.write_messages(tmp_path / "a", rows))
    assert len(left) == len(LEFT) - len(between(LEFT, 1, 1.3))
    assert findings["lost_packets"].startswith("3 packets")


def test_topics_are_found_among_others(tmp_path):
    imu = files.steady_imu(0.1)
    rows = [(EPOCH_US, "/lidar/points", CLOUD_TYPE, b"\0\1\0\0"), (EPOCH_US, "/a/trigger", PACKET_TYPE, b"")]
    for topic, events in (("/davis/right/events", RIGHT[:3000]), ("/davis/left/events", LEFT[:3000])):
        rows.append((EPOCH_US, topic, CLOUD_TYPE, encode_events(events, SIZE, EPOCH_US, 0)))
    for topic, samples in (("/camera/imu", imu[:1]), ("/davis/left/imu", imu), ("/davis/right/imu", imu[:2])):
        rows += [(sample["t"], topic, "sensor_msgs/msg/Imu", files.imu_message(sample)) for sample in samples]
    left, right, samples, _ = read_all(files.write_messages(tmp_path / "a", rows))
    assert np.array_equal(left, LEFT[:3000])
    assert np.array_equal(right, RIGHT[:3000])
    assert np.array_equal(samples, imu)


def test_evt3_cameras_on_either_side_of_a_wrap_with_an_imu_in_host_time(tmp_path):
    start_us, imu = 2**24 - 150_000, files.steady_imu(30, EPOCH_US + 2**24)
    left = files.random_events(30_000, 30, start_us)
    right = left[left["t"] > 2**24]
    rows = [(sample["t"], "/imu", "sensor_msgs/msg/Imu", files.imu_message(sample, True)) for sample in imu]
    for topic, events in (("/left/events", left), ("/right/events", right)):
        for seq, part in enumerate(np.array_split(events, 300)):
            t_us = EPOCH_US + part["t"][-1]
            rows.append(
                (t_us, topic, PACKET_TYPE, files.packet_message("evt3", files.evt3_words(part), seq, t_us, ros1=True))
            )
    path = files.write_messages(tmp_path / "a.bag", rows)
    for start_s in (0, 25):
        *found, findings = read_all(path, start_s=start_s)
        for records, expected in zip(found, (left, right, files.shifted(imu, -EPOCH_US))):
            assert np.array_equal(
                records, expected[(expected["t"] >= start_us + start_s * 1e6) & (expected["t"] <= left["t"][-1])]
            )
        assert list(findings) == ["time_offset"]
        assert "16.777 s behind" in findings["time_offset"]


@pytest.mark.parametrize("name", ["a.bag", "a"])
def test_what_we_write_rosbags_reads(tmp_path, name):
    from rosbags.highlevel import AnyReader

    with AnyReader(
        [files.write_bag(tmp_path / name, LEFT[:500], RIGHT[:500], files.steady_imu(0.01), rig=files.plain_rig())]
    ) as reader:
        objects = [
            (connection.topic, reader.deserialize(raw, connection.msgtype)) for connection, _, raw in reader.messages()
        ]
    rows = [
        (e.ts.sec * 10**6 + e.ts.nanosec // 1000, e.x, e.y, e.polarity)
        for topic, message in objects
        if topic == "/left/events"
        for e in message.events
    ]
    assert rows == LEFT[:500].tolist()


def test_stale_packets_at_the_start_move_neither_a_camera_nor_the_imu(tmp_path):
    imu, ends_us = files.steady_imu(6), EPOCH_US + np.arange(1, 601) * 10_000
    with BagWriter(tmp_path / "a") as writer:
        for _ in range(3):
            writer.events(0, EPOCH_US, SIZE, files.shifted(LEFT[:50], 10**9))
        for (end_us, left), (_, right), (_, samples) in zip(*(files.packets(r, ends_us) for r in (LEFT, RIGHT, imu))):
            writer.events(0, end_us, SIZE, left)
            writer.events(1, end_us, SIZE, right)
            writer.imu(samples)
    *found, findings = read_all(tmp_path / "a")
    assert all(map(np.array_equal, found, (LEFT, RIGHT, imu)))
    assert list(findings) == ["stray"]
