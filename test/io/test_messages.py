"""The message decoders, against encoders, against rosbags' serialiser, and against rubbish."""

import struct
from contextlib import suppress

import event_files as files
import numpy as np
import pytest
from event_files import EPOCH_US, PACKET_TYPE, SIZE
from hypothesis import given
from hypothesis import strategies as st

from esvo_py.data import EVENT
from esvo_py.errors import RecordingError
from esvo_py.io import encodings
from esvo_py.io.messages import CLOUD_TYPE, EVENT_TYPES, PACKET_ENCODINGS, EventDecoder, decode_imu, encode_events
from esvo_py.sync.queues import join

ARRAY_TYPE = "dvs_msgs/msg/EventArray"
frames = st.text("abc", max_size=9)  # each length pads differently


@st.composite
def streams(draw, start_us=0):
    """Bursts of neighbouring events, so that vector words occur."""
    burst = st.tuples(st.integers(0, 50_000), st.integers(0, 2000), st.integers(0, 2000), st.booleans(), st.booleans())
    rows, t = [], start_us
    for (step, x, y, p, down), places in draw(
        st.lists(st.tuples(burst, st.sets(st.integers(0, 40), max_size=9)), max_size=12)
    ):
        t += step
        rows += [(t, x + k * (not down), y + k * down, p) for k in sorted(places)]
    return files.make_events(rows)


@given(streams(EPOCH_US), st.booleans(), frames)
def test_event_arrays(events, ros1, frame):
    decoder = EventDecoder(ARRAY_TYPE, ros1)
    assert np.array_equal(decoder.decode(files.array_message(events, ros1, EPOCH_US + 7, frame=frame)), events)
    assert (decoder.size, decoder.stamp_us) == (SIZE, EPOCH_US + 7)


@pytest.mark.parametrize("package", ["dvs_msgs", "prophesee_event_msgs", "dv_ros_msgs", "dv_ros2_msgs"])
def test_every_equivalent_type_name_is_accepted(tmp_path, package):
    events = files.random_events(50)
    message = EPOCH_US, "/events", f"{package}/msg/EventArray", files.array_message(events, ros1=True)
    assert np.array_equal(files.read_all(files.write_messages(tmp_path / "a.bag", [message]))[0], events)


@pytest.mark.parametrize("encoding", ["mono", "libcaer", "libcaer_cmp"])
@given(events=streams(EPOCH_US), ros1=st.booleans(), frame=frames)
def test_packets_with_a_time_base(encoding, events, ros1, frame):
    words = getattr(files, f"{encoding}_words")(events, EPOCH_US)
    raw = files.packet_message(encoding, words, base_us=EPOCH_US, ros1=ros1, frame=frame)
    assert np.array_equal(EventDecoder(PACKET_TYPE, ros1).decode(raw), events)


def test_libcaer_wraps_inside_a_message():
    events = files.random_events(100, start_us=EPOCH_US + 2**31 - 500_000)
    raw = files.packet_message("libcaer", files.libcaer_words(events, EPOCH_US), base_us=EPOCH_US)
    assert np.array_equal(EventDecoder(PACKET_TYPE).decode(raw), events)


@given(streams(2**24 - 60_000), st.lists(st.integers(0, 200), max_size=6))
def test_evt3_split_anywhere(events, cuts):
    events = join([files.make_events([(2**24 - 60_000, 0, 0, 0)]), events])
    decoder, parts = EventDecoder(PACKET_TYPE), np.split(files.evt3_words(events), sorted(cuts))
    decoded = [decoder.decode(files.packet_message("evt3", words, seq)) for seq, words in enumerate(parts)]
    assert np.array_equal(join(decoded), events)


@pytest.mark.parametrize(("encoding", "wrap_us"), [("evt2", 2**34), ("dat", 2**32)])
@given(events=streams())
def test_file_encodings_across_their_wrap(encoding, wrap_us, events):
    events = files.shifted(join([np.zeros(1, EVENT), events]), wrap_us - 60_000)
    assert np.array_equal(decode_words(encoding, getattr(files, f"{encoding}_words")(events).tobytes()), events)


def decode_words(encoding, data):
    packet = np.zeros(1, encodings.PACKET)
    packet["end"] = len(data)
    return encodings.decode(encoding, np.frombuffer(data, np.uint8), packet, encodings.new_state())


def test_evt3_counts_three_wraps_and_no_small_step_back():
    events = files.random_events(600, seconds=60, start_us=0)
    events["t"][300] = events["t"][299] - 9000
    assert np.array_equal(decode_words("evt3", files.evt3_words(events).tobytes()), events)


def test_evt3_ignores_padding_status_and_trigger_words():
    events = files.random_events(100, start_us=0)
    words = files.evt3_words(events)
    padded = np.insert(words, np.arange(0, len(words), 3), np.resize([0x9999, 0x7001, 0xA101, 0xEFFF, 0xF123], 134))
    assert np.array_equal(decode_words("evt3", padded.tobytes()), events)


def test_evt3_recovers_from_a_corrupt_time_word():
    events = files.random_events(100, start_us=5_000_000)
    words = np.insert(files.evt3_words(events), 200, 0x8FF0)
    assert np.array_equal(decode_words("evt3", words.tobytes()), events)


@pytest.mark.parametrize("kept", [slice(None, None, 2), slice(None, None, 399)])
def test_evt3_keeps_time_across_lost_packets(kept):
    """Every second packet is lost, or 40 s of them."""
    sent = list(enumerate(files.packets(files.random_events(4000, 40, 0), np.arange(1, 401) * 100_000)))[kept]
    decoder = EventDecoder(PACKET_TYPE)
    for seq, (end_us, events) in sent:
        raw = files.packet_message("evt3", files.evt3_words(events), seq, EPOCH_US + end_us)
        assert np.array_equal(decoder.decode(raw), events)
    assert decoder.lost_packets == sent[-1][0] + 1 - len(sent)


@given(streams(EPOCH_US), st.integers(0, 2**40))
def test_own_packets_are_valid_point_clouds(events, seq):
    raw, decoder = encode_events(events, SIZE, EPOCH_US + 5, seq), EventDecoder(CLOUD_TYPE)
    assert np.array_equal(decoder.decode(raw), events)
    decoder.decode(encode_events(events, SIZE, EPOCH_US + 9, seq + 3))
    assert (decoder.size, decoder.stamp_us, decoder.lost_packets) == (SIZE, EPOCH_US + 9, 2)
    cloud = files.STORES[False].deserialize_cdr(raw, CLOUD_TYPE)
    assert len(cloud.data) == cloud.row_step == cloud.width * cloud.point_step == 8 * (len(events) + 3)


def test_own_packets_refuse_times_that_do_not_fit():
    with pytest.raises(RecordingError, match="span under 4 s"):
        encode_events(files.random_events(10, seconds=60), SIZE, 0, 0)


@given(st.booleans(), frames)
def test_imu(ros1, frame):
    samples = files.steady_imu(0.005)
    assert np.array_equal(decode_imu(files.imu_message(samples[0], ros1, frame), ros1), samples)
    with pytest.raises(RecordingError, match="not a whole"):
        decode_imu(files.imu_message(samples[0], ros1, frame)[:200], ros1)


@pytest.mark.parametrize("ros1", [False, True])
def test_a_claim_of_a_billion_events_is_refused(ros1):
    raw = files.array_message(np.empty(0, EVENT), ros1)[:-4] + struct.pack("<I", 10**9) + bytes(64)
    with pytest.raises(RecordingError, match="not a whole"):
        EventDecoder(ARRAY_TYPE, ros1).decode(raw)


def test_limits_and_unknown_encodings_are_named():
    with pytest.raises(RecordingError, match="60000x480; the limit is 2048"):
        EventDecoder(ARRAY_TYPE).decode(files.array_message(np.empty(0, EVENT), size=(60000, 480)))
    with pytest.raises(RecordingError, match="over 20000000 events"):
        EventDecoder(PACKET_TYPE).decode(files.packet_message("evt3", np.full(2_000_000, 0x4FFF, "<u2")))
    with pytest.raises(RecordingError, match=r"'evt4'.*evt3"):
        EventDecoder(PACKET_TYPE).decode(files.packet_message("evt4", np.zeros(2, "<u2")))
    with pytest.raises(RecordingError, match="not an event message"):
        EventDecoder("sensor_msgs/msg/Image")


@pytest.mark.parametrize("encoding", ["mono", "libcaer", "libcaer_cmp", "evt3", "evt2", "dat"])
@given(data=st.binary(max_size=400))
def test_any_payload_stays_in_bounds(encoding, data):
    assert len(decode_words(encoding, b"\0\x80\0\x60" + data)) <= 6 * len(data) + 1


def test_damaged_messages_stay_in_bounds():
    """Kernels run with bounds checks here, so a stray access would raise IndexError."""
    rng, events, decoded = np.random.default_rng(0), files.random_events(5, start_us=0), 0
    for ros1 in (False, True):
        whole = [files.array_message(events, ros1), encode_events(events, SIZE, 0, 0)]
        whole += [files.packet_message(name, files.evt3_words(events), ros1=ros1) for name in PACKET_ENCODINGS]
        for _ in range(1500):
            raw = np.frombuffer(whole[rng.integers(len(whole))], np.uint8).copy()
            raw[rng.integers(len(raw), size=2)] = rng.choice([0, 1, 127, 128, 255], 2)
            for kind in EVENT_TYPES[0], ARRAY_TYPE, CLOUD_TYPE:
                with suppress(RecordingError):
                    decoded += len(EventDecoder(kind, ros1).decode(raw[: rng.integers(3 * len(raw))].tobytes()))
    assert decoded > 1000
