"""Small rules that keep the tracker from fooling itself."""

from dataclasses import replace

import numpy as np
from scenarios import play, recording

from esvo_py.data import EDGE, EdgeMap
from esvo_py.numerics.edges import PROJECTION
from esvo_py.tracking import start, thrift
from esvo_py.tracking.silence import silent_edges
from esvo_py.tracking.vision import Vision


def test_a_prediction_of_rest_does_not_make_silence_certain():
    seen, counts = np.zeros(200, PROJECTION), np.repeat([3.0, 0.0], 100).astype(np.float32)
    seen["nx"][:100] = seen["ny"][100:] = seen["rho"] = 1
    seen["flow_u"] = seen["flow_v"] = 0.01  # far too slow for the events of the upright edges
    assert not len(silent_edges(seen, counts, 0.01)[0])
    seen["flow_u"] = seen["flow_v"] = 50
    assert silent_edges(seen, counts, 0.01)[0].tolist() == list(range(100, 200))


def test_two_people_who_walk_apart_are_no_corridor():
    rectified, edges = recording()[0].rig.rectified, np.zeros(200, EDGE)
    edges["x"], edges["rho"] = np.repeat([-0.35, 0.35], 100) * rectified.size[0] / rectified.K[0, 0], 0.6
    people = EdgeMap(0, edges, np.eye(4), np.eye(4), np.zeros(9), 0.1, 0, True)
    corridor = replace(people, edges=edges.copy())
    corridor.edges["rho"][::2] = 0.15
    assert start.cover(people, rectified, forwards=True) == start.Cover.PART
    assert start.cover(corridor, rectified, forwards=True) == start.Cover.WHOLE


def test_skipping_slices_saves_work_and_costs_no_accuracy(monkeypatch):
    aligned, follow = [], Vision.follow
    monkeypatch.setattr(Vision, "follow", lambda *arguments: aligned.append(1) or follow(*arguments))
    source = recording(seconds=8)
    thrifty_cm, thrifty = play(*source).ate_cm(), len(aligned)
    monkeypatch.setattr(thrift, "PLENTY", np.inf)
    assert thrifty_cm < play(*source).ate_cm() + 0.15
    assert thrifty < 0.9 * (len(aligned) - thrifty)
