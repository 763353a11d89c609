"""The cameras' clocks and polarity, found from simulated events: in a recording, and from a driver's packets."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial

import event_files as files
import numpy as np
import pytest
import scenarios

from esvo_py.data import LEFT, RIGHT
from esvo_py.io.recording import open_in_memory
from esvo_py.numerics.geometry import rotation, transform
from esvo_py.ros.intake import Intake
from esvo_py.settings import Settings
from esvo_py.simulation.paths import hover
from esvo_py.simulation.simulation import START_US
from esvo_py.sync.agreement import UNMATCHED, Agreement
from esvo_py.sync.offset import Line
from esvo_py.sync.queues import join
from esvo_py.sync.trial import TRIAL_SNAPSHOTS, Trial

LAP_US = 4_000_000


@cache
def _laps(count):
    """The small sequence forth and back, so that it repeats seamlessly."""
    streams = []
    for forth in files.gather(scenarios.recording()[1])[:2]:
        back = forth.take(np.arange(len(forth))[::-1])
        back["t"], back["p"] = 2 * START_US + LAP_US - 1 - back["t"], 1 - back["p"]
        streams.append(join([files.shifted((forth, back)[lap % 2], lap * LAP_US) for lap in range(count)]))
    return streams


def pair(laps=2, offset_us=0, ppm=0, inverted=False):
    """Both streams start together, so that only their content tells an offset."""
    left, right = _laps(laps)
    right = files.shifted(right, offset_us + np.rint((right["t"] - START_US) * ppm / 1e6).astype(int))
    right["p"] ^= inverted
    return [events[events["t"].searchsorted(START_US + max(offset_us, 0)) :] for events in (left, right)]


def read(left, right, rig=None, **span):
    recording = open_in_memory(left, right)
    recording.calibrate(rig or scenarios.recording()[0].rig)
    found = files.gather(recording.chunks(**span))[RIGHT]
    return found, recording.clock_summary, {finding.kind: finding.message for finding in recording.findings}


def live(left, right, delay_us=0, rig=None):
    """A driver's packets every 2 ms. The right ones are sent by their stamps less `delay_us`."""
    intake = Intake(rig or scenarios.recording()[0].rig, Settings(), Counter())
    for side in (LEFT, RIGHT):
        intake.attach(side, files.PACKET_TYPE)
    ends_us, paired = np.arange(left["t"][0] + 2000, left["t"][-1], 2000), []
    for seq, packets in enumerate(zip(files.packets(left, ends_us), files.packets(right, ends_us + delay_us))):
        host_us = packets[LEFT][0]
        for side, (end_us, events) in enumerate(packets):
            base_us = end_us - 1_000_000
            t, x, y, p = (events[name].astype(int) for name in "txyp")
            words = (t - base_us) * 1000 | x << 32 | y << 48 | p << 63
            raw = files.packet_message("mono", words, seq, host_us, base_us, size=(240, 180))
            intake.add(side, raw, 1000 * host_us)
        paired += [min(len(piece.content.left), len(piece.content.right)) > 0 for piece, _ in intake.advance()]
    return intake, paired


@pytest.mark.parametrize("offset_us", [5000, -5000, 20_000, -300_000, 1_500_000])
def test_an_offset_is_measured_and_named(offset_us):
    _, clocks, findings = read(*pair(3, offset_us))
    assert clocks["right_ahead_s"] == pytest.approx(offset_us / 1e6, abs=0.002)
    assert list(findings) == ["time_offset"]
    assert ("ahead of" if offset_us > 0 else "behind") in findings["time_offset"]


@pytest.mark.parametrize("offset_us", [-40_000, 2_000_000, 2**24, 10**15])
def test_a_recording_is_corrected_from_its_first_event(offset_us):
    left, right = pair()
    found, _, _ = read(left, files.shifted(right, offset_us))
    assert len(found) > 0.999 * len(right)
    assert np.abs(found["t"][-len(found) // 2 * 2 :][::1000] - right["t"][-len(found) // 2 * 2 :][::1000]).max() < 3000


def test_drift_is_followed():
    _, clocks, findings = read(*pair(8, ppm=-500))
    assert clocks["right_ahead_s"] == pytest.approx(-0.016, abs=0.002)
    assert clocks["right_drift_ppm"] == pytest.approx(-500, rel=0.3)
    assert "ppm" in findings["time_offset"]


def test_the_correction_does_not_depend_on_the_chunks():
    streams = pair(offset_us=-20_000, ppm=1000)
    assert np.array_equal(read(*streams, step_us=7000)[0], read(*streams, step_us=400_000)[0])


def test_an_inverted_polarity_is_undone_from_the_first_event():
    found, _, findings = read(*pair(1, inverted=True))
    assert np.array_equal(found, pair(1)[RIGHT])
    assert list(findings) == ["polarity"]


def test_identical_streams_are_named():
    assert list(read(pair(1)[LEFT], pair(1)[LEFT])[2]) == ["same_stream"]


@pytest.mark.parametrize("turn_deg", [(0, 0, 0), (0, 0.5, 0), (0.4, 0, 0), (-1, 0, 0), (0, 0, 1)])
def test_a_turned_camera_is_no_clock_offset(turn_deg):
    rig = scenarios.recording()[0].rig
    T_right_left = transform(rotation(np.radians(turn_deg)), np.zeros(3)) @ rig.T_right_left
    assert read(*pair(3), replace(rig, T_right_left=T_right_left))[2] == {}


def test_neither_is_a_region_of_interest_nor_flicker_nor_a_late_start():
    left, right = pair()
    central = [e.compress((abs(e["x"] - 120.0) < 60) & (abs(e["y"] - 90.0) < 45)) for e in (left, right)]
    flashes = [files.random_events(1_000_000, 8, START_US, seed, (240, 180)) for seed in (1, 2)]
    lit = [join([events, more.compress(more["t"] % 10_000 < 2000)]) for events, more in zip((left, right), flashes)]
    lit = [events.take(np.argsort(events["t"], kind="stable")) for events in lit]
    for streams in (central, lit, (left, right[right["t"].searchsorted(START_US + 450_000) :])):
        found, _, findings = read(*streams)
        assert (np.array_equal(found, streams[RIGHT]), findings) == (True, {})


def test_a_late_start_that_the_events_do_not_explain_is_named():
    left, right = files.random_events(50_000, 5), files.shifted(files.random_events(50_000, 5, seed=1), 2_000_000)
    assert "start 2.0 s apart" in read(left, right, files.plain_rig())[2]["time_offset"]


@pytest.mark.parametrize(("offset_us", "inverted"), [(5000, False), (-300_000, True)])
def test_a_robot_gets_the_same_corrections(offset_us, inverted):
    """The packets' times of arrival tell nothing about the smaller offset."""
    intake, paired = live(*pair(3 - inverted, offset_us, inverted=inverted), delay_us=offset_us * inverted)
    assert intake.clock_summary["right_ahead_s"] == pytest.approx(offset_us / 1e6, abs=0.002)
    assert [finding.kind for finding in intake.offset_finding()] == ["time_offset", "polarity"][: 1 + inverted]
    assert np.mean(paired[-200:]) > 0.95
    assert (intake.run > 0) == inverted  # a map made before so large a correction is dropped


def test_an_offset_that_a_rail_hides_is_named_from_the_packets_times():
    rail = partial(hover, reach=(0, 1.5, 0), reach_hz=0.06, turn_deg=(0, 0, 0))
    simulation, chunks = scenarios.recording(path=rail, seconds=3)
    left, right, _ = files.gather(chunks)
    assert live(left, right, rig=simulation.rig)[0].offset_finding() == []
    (finding,) = live(left, files.shifted(right, 60_000), 60_000, simulation.rig)[0].offset_finding()
    assert "ms ahead" in finding.message
    assert "cannot show it" in finding.message


def test_a_thing_that_slides_out_of_one_view_earns_no_correction():
    unmatched, matched = (
        Agreement(score, np.full(50, mismatch), np.full(50, 5.0), np.eye(5), np.zeros(5), sideways=True)
        for score, mismatch in ((-1, UNMATCHED), (0.85, 0.15))
    )
    trial = Trial(Line(0, -250_000))
    for _ in range(TRIAL_SNAPSHOTS):
        trial.add(unmatched, matched)
    assert (trial.won(Line(), agreed=True), trial.won(Line(), agreed=False)) == (False, True)
