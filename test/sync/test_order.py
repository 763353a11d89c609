"""Order, stray stamps, and clocks."""

import event_files as files
import numpy as np
import pytest
from event_files import EPOCH_US, SIZE, read_all
from hypothesis import given
from hypothesis import strategies as st

from esvo_py.data import IMU
from esvo_py.errors import RecordingError
from esvo_py.io.encodings import join
from esvo_py.io.recording import open_recording
from esvo_py.sync.clock import HostClock
from esvo_py.sync.queues import FOREVER, REASONS, Queue

CLEAN = files.random_events(12_000, start_us=0)


def screened(records, cuts=()):
    """Takes whatever is complete after each batch, as a recording does."""
    queue, parts = Queue(iter(np.split(records.copy(), sorted(cuts))), records.dtype, SIZE), []
    while not queue.ended:
        queue.pull()
        parts.append(queue.take(min(queue.complete_us, FOREVER)))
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
    queue = Queue(batch.copy() for _ in range(1000))
    with pytest.raises(RecordingError, match="200 million events a second"):
        [queue.pull() for _ in range(60)]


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
        errors.append(host_us - clock.shift_us(host_us) - sensor_us)
    assert np.abs(errors[50:]).max() < 1000
    assert clock.shift_us(sensor_us) == 0
    clock.observe(host_us, sensor_us + 10**9)  # one stray event
    assert abs(host_us - clock.shift_us(host_us) - sensor_us) < 1000
