"""Cameras without a sync cable, one of them inverted, behind a graph of real processes."""

import json
from dataclasses import replace

import pytest

pytest.importorskip("event_camera_msgs.msg", reason="scripts/messages builds it")

from live_cameras import Cameras
from scenarios import WAVED, looped_packets, recording

from esvo_py.io.camchain import write_kalibr


def test_five_milliseconds_and_an_inverted_polarity_are_corrected_and_reported(robot, recorded, tmp_path):
    simulation, chunks = recording(**WAVED)  # in slow motion, 5 ms are too small a part of a pixel to be told
    write_kalibr(simulation.rig, tmp_path / "rig.yaml")
    recorded, output = replace(recorded, packets=looped_packets(chunks, WAVED["seconds"])), tmp_path / "output"
    nodes = "tracking", "mapping", "time_surface"
    for name in nodes:
        robot.start(name, calibration=str(tmp_path / "rig.yaml"), output=str(output))
    cameras = Cameras(robot, recorded, right_ahead_us=5000, inverted=True)
    robot.until(lambda: "state" in robot.status("tracking") and "map points" in robot.status("mapping"), 180)
    cameras.sending = [True, True]
    robot.until(lambda: {"time_offset", "polarity"} <= robot.status("time_surface").keys(), 120)
    robot.until(lambda: robot.status("tracking")["state"] == "tracking")
    assert [robot.stop(name) for name in nodes] == [0, 0, 0]

    summary = json.loads((output / "summary.json").read_text())
    assert summary["clocks"]["right_ahead_s"] == pytest.approx(0.005, abs=0.002)
    assert {"time_offset", "polarity", "hot_pixels"} <= {finding["kind"] for finding in summary["findings"]}
    assert summary["hot_pixels"]["left"]
