"""Live packets on their way to slices, without processes."""

from collections import Counter

import event_files as files
import numpy as np
import pytest

from esvo_py.data import EVENT, IMU, LEFT, RIGHT
from esvo_py.errors import CalibrationError
from esvo_py.io.messages import CLOUD_TYPE, encode_events
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Camera, Rig
from esvo_py.ros.intake import Intake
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
    """Feeds an Intake a packet a millisecond, as a driver or the player sends them."""

    def __init__(self, kind=files.PACKET_TYPE):
        self.dropped, self.wall_ms, self.slices, self.kind = Counter(), 0, [], kind
        self.intake = Intake(RIG, Settings(), self.dropped)
        for side in (LEFT, RIGHT):
            self.intake.attach(side, kind)

    def send(self, milliseconds, sides=(LEFT, RIGHT), right_ms=0, size=SIZE, imu_ms=None):
        """Returns the ends of the new slices, in ms. `imu_ms` gives a sample's stamp from the two clocks."""
        first = len(self.slices)
        for ms in milliseconds:
            self.wall_ms += 1
            for side in sides:
                t_us = round(1000 * (ms + side * right_ms))
                events = np.array([(t_us, (self.wall_ms + 9 * side) % 64, 5, 1)], EVENT)
                if self.kind == CLOUD_TYPE:
                    raw = encode_events(events, size, t_us + 1000, self.wall_ms)
                else:
                    words = files.mono_words(events, t_us)
                    raw = files.packet_message("mono", words, self.wall_ms, 1000 * self.wall_ms, t_us, size=size)
                self.intake.add(side, raw, self.wall_ms * 10**6)
            if imu_ms and self.wall_ms % 5 == 0:
                sample = np.array([(round(1000 * imu_ms(ms, self.wall_ms)), (ms, 0, 0), (0, 0, 0))], IMU)
                self.intake.add_imu(sample, self.wall_ms * 10**6)
            self.slices += [piece for piece, _ in self.intake.advance()]
        return [piece.t_us // 1000 for piece in self.slices[first:]]

    def imu_errors_ms(self):
        """Each sample holds the camera's time at which it was taken."""
        samples = np.concatenate([piece.content.imu for piece in self.slices])
        return samples["t"] / 1000 - samples["gyro"][:, 0]


def test_a_slice_closes_with_the_players_packet_that_ends_it():
    packets = Packets(CLOUD_TYPE)
    assert packets.send(range(20)) == [10, 20]
    assert packets.slices[1].arrivals_ns == (*(ms * 10**6 for ms in range(11, 21) for _ in "lr"), 20 * 10**6)


def test_a_player_that_starts_over_starts_a_new_run():
    packets = Packets(CLOUD_TYPE)
    packets.send(range(5000, 5050))
    assert packets.send(range(30)) == [10, 20, 30]
    assert packets.slices[-1].run > packets.slices[0].run


def test_a_slice_closes_with_the_first_events_after_it():
    packets = Packets()
    assert packets.send(range(100)) == list(range(10, 100, 10))
    assert packets.send([100]) == [100]


def test_far_future_packets_do_not_block_a_stream_from_zero():
    packets = Packets()
    packets.send(range(10**9, 10**9 + 5))
    assert packets.send(range(101)) == list(range(10, 101, 10))


@pytest.mark.parametrize("stray_ms", [10**9, 500_000, 4000])
def test_a_stray_packet_costs_neither_the_map_nor_a_slice(stray_ms):
    packets = Packets()
    packets.send(range(5000, 5061))
    packets.send([stray_ms], [LEFT])
    assert packets.send(range(5061, 5101)) == [5070, 5080, 5090, 5100]
    assert (packets.intake.run, +packets.dropped) == (0, {"events out of time": 1})


@pytest.mark.parametrize("jump_ms", [-200, -5000, 30_000, 10**9])
def test_a_jump_of_the_clock_keeps_the_map_and_every_record(jump_ms):
    packets = Packets()
    packets.send(range(5000, 5300), imu_ms=lambda ms, _: ms)
    packets.send(range(5300 + jump_ms, 5600 + jump_ms), imu_ms=lambda ms, _: ms)
    assert [piece.t_us // 1000 for piece in packets.slices] == list(range(5010, 5601, 10))
    assert (packets.intake.run, +packets.dropped) == (0, {})
    assert np.unique(packets.imu_errors_ms()).tolist() == sorted([0, 9 - jump_ms])
    assert {finding.kind for finding in packets.intake.offset_finding()} == {"clock_restart"}
    stamps = [piece.stamp_ns for piece in packets.slices]
    assert stamps == sorted(stamps)


def test_a_long_silence_is_skipped():
    packets = Packets()
    packets.send(range(100))
    packets.wall_ms += 29_900
    assert packets.send(range(30_000, 30_061)) == list(range(30_010, 30_061, 10))
    assert (packets.intake.run, packets.intake.offset_finding()) == (0, [])


def test_a_silent_camera_is_not_waited_for():
    packets = Packets()
    packets.send(range(101))
    assert packets.send(range(101, 2101), [LEFT]) == list(range(110, 2051, 10))
    assert packets.send(range(2101, 2201)) == list(range(2060, 2201, 10))
    assert (packets.intake.run, packets.intake.offset_finding()) == (0, [])


@pytest.mark.parametrize("right_ms", [2000, -2000])
def test_cameras_two_seconds_apart_are_paired_by_their_arrival(right_ms):
    packets = Packets()
    assert packets.send(range(5000, 5301), right_ms=right_ms)[-10:] == list(range(5210, 5301, 10))
    assert f"2.000 s {'ahead of' if right_ms > 0 else 'behind'}" in packets.intake.offset_finding()[0].message


def test_a_camera_that_joins_the_others_clock_is_then_exactly_in_step():
    """As a DAVIS does when its master resets it."""
    packets = Packets()
    packets.send(range(5000, 5300), right_ms=2000.4)
    assert packets.send(range(5300, 5601))[-1] == 5600
    left, right, _ = packets.intake._synchroniser.sensors
    assert left.newest_us == right.newest_us


@pytest.mark.parametrize("behind_ms", [-300, 40, 7000])
@pytest.mark.parametrize("clock", ["camera", "host", "own"])
def test_an_imu_on_any_clock_follows_a_camera_that_drifts(behind_ms, clock):
    packets = Packets()
    packets.wall_ms = 10_000
    stamp = {"camera": lambda ms, _: ms, "host": lambda _, wall_ms: wall_ms, "own": lambda _, wall_ms: wall_ms + 9e5}
    packets.send(10_000 - behind_ms + np.arange(3000) * 1.002, imu_ms=stamp[clock])  # 6 ms of drift
    errors_ms = packets.imu_errors_ms()
    assert len(errors_ms) > 570
    assert np.abs(errors_ms).max() < (0.001 if clock == "camera" else 1)
    assert [finding.kind for finding in packets.intake.offset_finding()] == ["imu_clock"] * (clock == "own")


def test_cameras_joined_on_either_side_of_a_wrap_are_paired():
    intake = Packets().intake
    for ms in range(16_770, 16_881):
        for side in (LEFT, RIGHT)[: 1 + (ms > 16_780)]:
            words = np.array([0x8000 | 1000 * ms >> 12 & 0xFFF, 0x6000 | 1000 * ms & 0xFFF, 5, 0x2005], "<u2")
            intake.add(side, files.packet_message("evt3", words, ms, 1000 * ms, size=SIZE), ms * 10**6)
    assert [piece.t_us for piece, _ in intake.advance()] == list(range(16_790_000, 16_880_001, 10_000))


def test_a_sensor_of_another_size_is_refused():
    with pytest.raises(CalibrationError, match="640x480 but the calibration is for 64x48"):
        Packets().send([0], size=(640, 480))
