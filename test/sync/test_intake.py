"""Live packets on their way to slices, without processes."""

from collections import Counter

import numpy as np
import pytest

from esvo_py.data import EVENT, LEFT, RIGHT
from esvo_py.errors import CalibrationError
from esvo_py.io.messages import CLOUD_TYPE, encode_events
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Camera, Rig
from esvo_py.ros.intake import Feed, Intake
from esvo_py.ros.timing import BUDGET_S, Budget, Latency, RosClock
from esvo_py.settings import Settings

SIZE = 64, 48
CAMERA = Camera(SIZE, np.array([[60.0, 0, 32], [0, 60, 24], [0, 0, 1]]), "radtan", np.zeros(4))
RIG = Rig(CAMERA, CAMERA, transform(np.eye(3), np.array([-0.1, 0, 0])))


@pytest.mark.parametrize("skew", [100e-6, -100e-6])
def test_stamps_stay_on_ros_time_through_an_hour_of_skew(skew):
    clock, rng, worst_us = RosClock(), np.random.default_rng(0), 0
    for sensor_us in range(0, 3600 * 10**6, 100_000):
        true_us = 1_700_000_000 * 10**6 + round(sensor_us * (1 + skew))
        clock.observe(true_us + round(rng.exponential(2000)), sensor_us)
        error_us = abs(clock.stamp_ns(sensor_us) // 1000 - true_us)
        worst_us = max(worst_us, error_us) if sensor_us > 10**7 else 0
    assert worst_us < 1500  # against 360 ms of drift


@pytest.mark.parametrize("load", [0.2, 5])
def test_a_hiccup_sheds_nothing_and_overload_stays_near_the_present(load):
    budget, now_s, taken, shed, lags = Budget(), 0.0, 0, 0, []
    for turn in range(300):
        now_s = max(now_s, (taken + 1) / 1000) + 0.15 * (turn == 100)
        backlog = int(now_s * 1000 + 1e-6) - taken
        handled = len(range(0, backlog, budget.stride(backlog, backlog / 1000)))
        budget.spent(handled, load * handled / 1000)
        now_s, taken, shed = now_s + load * handled / 1000, taken + backlog, shed + backlog - handled
        lags.append(now_s - (taken - backlog) / 1000)
    assert shed / taken == pytest.approx(max(1 - 1 / load, 0), abs=0.02)
    assert max(lags[110:]) < 2.5 * BUDGET_S


def test_latency_quantiles():
    latency = Latency()
    latency.add(range(0, 20_000_000, 10_000))
    assert latency.milliseconds() == pytest.approx({"median": 10, "p99": 20})


class Packets:
    """Feeds an Intake a packet a millisecond."""

    def __init__(self):
        self.dropped, self.wall_ms, self.slices = Counter(), 0, []
        self.intake = Intake(RIG, Settings(), self.dropped)
        self.intake.feeds = {side: Feed(CLOUD_TYPE) for side in (LEFT, RIGHT)}

    def send(self, milliseconds, sides=(LEFT, RIGHT), right_ms=0, size=SIZE):
        first = len(self.slices)
        for ms in milliseconds:
            self.wall_ms += 1
            for side in sides:
                t_us = 1000 * (ms + side * right_ms)
                raw = encode_events(np.array([(t_us, ms % 64, 5, 1)], EVENT), size, t_us + 1000, self.wall_ms)
                self.intake.add(side, raw, self.wall_ms * 10**6)
            self.slices += [piece for piece, _ in self.intake.advance()]
        return [piece.t_us // 1000 for piece in self.slices[first:]]


def test_a_slice_closes_with_the_packet_that_ends_it():
    packets = Packets()
    assert packets.send(range(20)) == [10, 20]
    assert packets.slices[1].arrivals_ns == (*(ms * 10**6 for ms in range(11, 21) for _ in "lr"), 20 * 10**6)


def test_far_future_packets_do_not_block_a_stream_from_zero():
    packets = Packets()
    packets.send(range(10**9, 10**9 + 5))
    assert packets.send(range(100))[-5:] == [60, 70, 80, 90, 100]


def test_a_stray_packet_costs_neither_the_map_nor_a_slice():
    packets = Packets()
    packets.send(range(50))
    packets.send([10**9], [LEFT])
    assert packets.send(range(50, 100)) == [60, 70, 80, 90, 100]
    assert (packets.intake.run, packets.dropped["packets out of time"]) == (0, 1)


def test_a_jump_back_starts_a_new_run_and_a_long_gap_is_skipped():
    packets = Packets()
    packets.send(range(5000, 5050))
    assert packets.send(range(30)) == [10, 20, 30]
    assert packets.slices[-1].run > packets.slices[0].run
    assert packets.send(range(30_000, 30_030)) == [30_010, 30_020, 30_030]
    stamps = [piece.stamp_ns for piece in packets.slices]
    assert stamps == sorted(stamps)


def test_a_silent_camera_is_not_waited_for():
    packets = Packets()
    packets.send(range(20))
    assert packets.send(range(20, 2020), [LEFT]) == list(range(30, 1971, 10))
    assert packets.send(range(2020, 2040)) == list(range(1980, 2041, 10))
    assert packets.intake.run == 0


@pytest.mark.parametrize("right_ms", [2000, -2000])
def test_cameras_two_seconds_apart_are_named_and_not_paired(right_ms):
    packets = Packets()
    assert packets.send(range(5000, 5100), right_ms=right_ms) == []
    assert f"2.000 s {'ahead of' if right_ms > 0 else 'behind'}" in packets.intake.offset_finding()[0].message


def test_cameras_joined_on_either_side_of_a_wrap_are_paired():
    serialize = pytest.importorskip("rclpy.serialization").serialize_message
    EventPacket = pytest.importorskip("event_camera_msgs.msg").EventPacket
    intake = Intake(RIG, Settings(), Counter())
    intake.feeds = {side: Feed("event_camera_msgs/msg/EventPacket") for side in (LEFT, RIGHT)}
    for ms in range(16_770, 16_830):
        for side in (LEFT, RIGHT)[: 1 + (ms > 16_780)]:
            words = np.array([0x8000 | 1000 * ms >> 12 & 0xFFF, 0x6000 | 1000 * ms & 0xFFF, 5, 0x2005], "<u2")
            packet = EventPacket(seq=ms, encoding="evt3", events=words.tobytes())
            packet.header.stamp.sec, packet.header.stamp.nanosec = divmod(ms * 10**6, 10**9)
            intake.add(side, serialize(packet), ms * 10**6)
    assert [piece.t_us for piece, _ in intake.advance()] == [16_790_000, 16_800_000, 16_810_000, 16_820_000]


def test_a_sensor_of_another_size_is_refused():
    with pytest.raises(CalibrationError, match="640x480 but the calibration is for 64x48"):
        Packets().send([0], size=(640, 480))
