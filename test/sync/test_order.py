"""Order, stray stamps, and clocks."""

from dataclasses import replace

import event_files as files
import numpy as np
import pytest
from event_files import EPOCH_US, SIZE, read_all
from hypothesis import given
from hypothesis import strategies as st

from esvo_py.cli.main import main
from esvo_py.data import EVENT, IMU
from esvo_py.errors import RecordingError
from esvo_py.io.recording import open_in_memory, open_recording
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.sync.clock import HostClock
from esvo_py.sync.queues import FOREVER, REASONS, Queue, join

CLEAN = files.random_events(12_000, start_us=0)


def screened(records, cuts=()):
    """Takes whatever is complete after each batch, as a recording does."""
    queue, parts = Queue(records.dtype, SIZE, lambda first_us, _: queue.newest_us + 1 - first_us), []
    for batch in np.split(records.copy(), sorted(cuts)):
        queue.add(batch)
        parts += queue.take(queue.complete_us)
    queue.end()
    parts += queue.take(FOREVER)
    return join(parts), {reason: count for reason, count in zip(REASONS, queue.dropped.tolist()) if count}


places = st.integers(0, len(CLEAN) - 1)


@given(st.lists(st.tuples(places, st.integers(-200_000, 200_000) | st.integers(-(2**62), 2**62))), st.lists(places))
def test_the_result_is_ordered_and_does_not_depend_on_packets(faults, cuts):
    events = CLEAN.copy()
    for index, by_us in faults:
        events["t"][index] = CLEAN["t"][index] + by_us
    (whole, dropped), (split, split_dropped) = screened(events), screened(events, cuts)
    assert np.array_equal(whole, split)
    assert dropped == split_dropped
    assert (np.diff(whole["t"]) >= 0).all()
    assert len(whole) + sum(dropped.values()) == len(events)


def test_a_step_back_of_3_ms_loses_nothing():
    events = join([CLEAN[:6000], files.shifted(CLEAN[6000:], -3000)])
    found, dropped = screened(events, [6000])
    assert np.array_equal(found, events[np.argsort(events["t"], kind="stable")])
    assert not dropped


@pytest.mark.parametrize("at", [0, 5000])
@pytest.mark.parametrize("ahead_us", [2_000_000, EPOCH_US])
def test_events_from_the_far_future_do_not_block_the_stream(at, ahead_us):
    found, dropped = screened(join([CLEAN[:at], files.shifted(CLEAN[:300], ahead_us), CLEAN[at:]]), [at + 300])
    assert np.array_equal(found, CLEAN)
    assert dropped == {"stray": 300}


def test_a_real_pause_is_kept():
    events = join([CLEAN, files.shifted(CLEAN, 30_000_000)])
    assert np.array_equal(screened(events, range(0, 24_000, 100))[0], events)


@pytest.mark.parametrize("count", [1, 300, 20_000])
@pytest.mark.parametrize("at", [6000, 12_000])
def test_a_packet_stamped_500_s_late_does_not_stretch_the_recording(count, at):
    late = files.random_events(count, 0.03, 500_000_000)
    recording = open_in_memory(join([CLEAN[:at], late, CLEAN[at:]]), CLEAN)
    chunks = list(recording.chunks())
    assert chunks[-1].until_us == CLEAN["t"][-1] + 1
    assert np.array_equal(files.gather(chunks)[0], CLEAN)
    assert [finding.message.split()[0] for finding in recording.findings] == [str(count)]


def test_no_chunks_are_made_of_a_pause_of_minutes():
    events = join([CLEAN, files.shifted(CLEAN, 500_000_000)])
    recording = open_in_memory(events, events)
    chunks = list(recording.chunks())
    assert len(chunks) < 45
    assert np.array_equal(files.gather(chunks)[1], events)
    assert "silent for 499.0 s" in recording.findings[0].message


def write_pair(kind, folder, left, right, imu, true_us):
    """`true_us` are the times by a clock that does not jump, for each of the three."""
    if kind == "text":
        for side, events in zip(files.SIDES, (left, right)):
            np.savetxt(
                folder / f"{side}.txt", np.column_stack([events[name] for name in "txyp"]), "%d", header="t_us x y p"
            )
        np.savetxt(folder / "imu.txt", np.column_stack([imu["t"] / 1e6, imu["gyro"], imu["accel"]]))
        return folder
    rows = [(t, "/imu", "sensor_msgs/msg/Imu", files.imu_message(sample)) for t, sample in zip(true_us[2], imu)]
    for side, events, times in zip(files.SIDES, (left, right), true_us):
        ends_us = EPOCH_US + 10_000 * np.arange(1, 401)
        for seq, (end_us, part) in enumerate(zip(ends_us, np.split(events, times.searchsorted(ends_us)))):
            base_us = int(part["t"][0])
            raw = files.packet_message("mono", files.mono_words(part, base_us), seq, end_us, base_us)
            rows.append((end_us, f"/{side}/events", files.PACKET_TYPE, raw))
    return files.write_messages(folder / "a", rows, kind)


@pytest.mark.parametrize("kind", ["text", "MCAP", "SQLITE3"])
@pytest.mark.parametrize("jump_us", [-2_000_000, 700_000_000, -EPOCH_US])
def test_every_stretch_of_a_clock_is_used(tmp_path, kind, jump_us):
    """The sensors share a clock, so they must still be exactly in step afterwards."""
    sound = [*(files.random_events(16_000, 4, seed=seed) for seed in (1, 2)), files.steady_imu(4)]
    spoilt = [join([r[r["t"] < EPOCH_US + 2e6], files.shifted(r[r["t"] >= EPOCH_US + 2e6], jump_us)]) for r in sound]
    path = write_pair(kind, tmp_path, *spoilt, [records["t"] for records in sound])
    *found, findings = read_all(path)
    assert list(findings) == ["clock_restart"]
    assert np.array_equal(found[0][["x", "y", "p"]], sound[0][["x", "y", "p"]])
    errors_us = [np.unique(records["t"] - true["t"]).tolist() for records, true in zip(found, sound)]
    assert errors_us[0] == errors_us[1] == errors_us[2]
    assert errors_us[0][0] == 0 < errors_us[0][1] <= 10_000

    assert np.array_equal(read_all(path, start_s=3)[1], found[1][found[1]["t"] >= EPOCH_US + 3e6])
    assert main(["convert", str(path), str(tmp_path / "out" / "a.h5")]) == 0
    assert all(map(np.array_equal, read_all(tmp_path / "out" / "a.h5")[:3], found))


@pytest.mark.parametrize("shift_s", [0.013, -0.013])
def test_the_imu_reaches_the_same_slices_whatever_the_chunks(shift_s):
    rig, slices = replace(files.plain_rig(), imu_shift_s=shift_s), []
    for step_us in (1000, 50_000):
        recording, surfaces = open_in_memory(CLEAN, CLEAN, files.steady_imu(1, 0)), TimeSurfaces(rig, Settings())
        recording.calibrate(rig)
        slices.append([])
        for chunk in recording.chunks(step_us=step_us):
            surfaces.add(0, chunk.left)
            surfaces.add_imu(chunk.imu)
            slices[-1] += [piece.imu["t"].tolist() for piece, _ in surfaces.advance(chunk.until_us)]
    assert slices[0] == slices[1]
    assert slices[0][50] == ([502_000, 507_000] if shift_s > 0 else [503_000, 508_000])


def test_bad_imu_samples_are_dropped():
    samples = files.steady_imu(1)
    spoilt = samples.copy()
    spoilt["gyro"][10, 1], spoilt["accel"][20, 0], spoilt["t"][[50, 90]] = np.nan, np.inf, (EPOCH_US + 10**8, 0)
    found, dropped = screened(spoilt, range(200))
    assert found.dtype == IMU
    assert np.array_equal(found, np.delete(samples, [10, 20, 50, 90]))
    assert dropped == {"not_finite": 2, "stray": 1, "backward": 1}


def test_a_recording_names_what_it_leaves_out(tmp_path):
    good = files.shifted(CLEAN, EPOCH_US)
    good[["x", "y"]][100] = SIZE[0] - 1, SIZE[1] - 1
    bad = files.make_events([(good["t"][-1], SIZE[0], 0, 1), (good["t"][-1], 0, SIZE[1], 1), (EPOCH_US, 5, 5, 1)])
    message = EPOCH_US, "/events", "dvs_msgs/msg/EventArray", files.array_message(join([good, bad]))
    left, right, _, findings = read_all(files.write_messages(tmp_path / "a", [message]))
    assert np.array_equal(left, good)
    assert len(right) == 0
    assert findings["outside"].startswith("2 records of /events")
    assert findings["backward"].startswith("1 records of /events")


def test_an_impossible_event_rate_is_refused():
    batch = files.shifted(CLEAN.repeat(20), 0)
    batch["t"] = 5
    queue = Queue(EVENT, None, max)
    with pytest.raises(RecordingError, match="200 million events a second"):
        [queue.add(batch.copy()) for _ in range(60)]


@pytest.mark.parametrize("span", [{"start_s": -1}, {"start_s": float("nan")}, {"duration_s": 0}, {"start_s": 5}])
def test_a_bad_span_is_refused_before_anything_is_read(tmp_path, span):
    np.save(tmp_path / "a.npy", CLEAN)
    with open_recording(tmp_path / "a.npy") as recording, pytest.raises(RecordingError, match="start"):
        recording.chunks(**span)


@pytest.mark.parametrize("step_us", [1000, 33_333])
def test_each_chunk_holds_everything_before_its_end(tmp_path, step_us):
    np.save(tmp_path / "a.npy", CLEAN)
    with open_recording(tmp_path / "a.npy") as recording:
        chunks = list(recording.chunks(step_us=step_us))
    ends = [chunk.until_us for chunk in chunks]
    assert np.cumsum([len(chunk.left) for chunk in chunks]).tolist() == CLEAN["t"].searchsorted(ends).tolist()
    assert set(np.diff(ends[:-1])) == {step_us}


def test_files_on_unrelated_clocks_are_brought_together(tmp_path):
    np.save(tmp_path / "left.npy", CLEAN)
    np.save(tmp_path / "right.npy", files.shifted(CLEAN, EPOCH_US))
    left, right, _, findings = read_all(tmp_path)
    assert np.array_equal(left, right)
    assert "only roughly" in findings["time_offset"]


def test_the_host_clock_follows_100_ppm_for_an_hour():
    rng, clock, errors = np.random.default_rng(0), HostClock(), []
    for sensor_us in range(0, 3_600_000_000, 100_000):
        host_us = EPOCH_US + round(sensor_us * 1.0001)
        clock.observe(host_us + round(rng.exponential(3000)), sensor_us)
        errors.append(host_us - clock.offset_us - sensor_us)
    assert np.abs(errors[50:]).max() < 1000
    clock.observe(host_us, sensor_us + 10**9)  # one stray event
    assert abs(host_us - clock.offset_us - sensor_us) < 1000
