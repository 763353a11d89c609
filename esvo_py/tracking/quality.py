"""Judges from the pairing of events whether the tracker is locked on the map, coming to rest, or blind."""

import math

from esvo_py.data import Slice
from esvo_py.tracking import filter as f
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.vision import Evidence

OVER_CHANCE, SIGMAS = 1.3, 3.0
# A passer-by's edges sweep over the map's, which is luckier than noise, but only briefly and for a few events.
WAKING_OVER_CHANCE, WAKING_SLICES, WAKING_EVENTS = 2.2, 6, 80
MEMORIES = 0.6, 0.95  # from slice to slice: a quick judgement, and a patient one for faint motion
FAINTEST_STRUCTURE = 0.03  # with less, what falls on the edges is the remains of flicker
MOST_COUNTED = 300  # so that a flood of events is forgotten as soon as a trickle

REST_FLOW = 0.06  # focal lengths a second; a silence after less than this is a stop
FADED_STRUCTURE = 0.26  # so is one after the edges have sunk this far into the noise; any other is a blackout
SLACK = 1.5


class Lock:
    """Whether more events have lately fallen on the map's edges than chance explains."""

    def __init__(self) -> None:
        self._counts = [Evidence(0, 0) for _ in MEMORIES]
        self.firm = self.faint = False
        self._streak = 0

    def add(self, evidence: Evidence, structure: float, resting: bool = False) -> None:
        """Counts one more slice. The lock is `firm` if this slice bears it out, and `faint` if only their sum does."""
        for k, (memory, (paired, by_chance)) in enumerate(zip(MEMORIES, self._counts)):
            share = min(MOST_COUNTED * (1 - memory) / (evidence.paired + 1), 1)
            paired, by_chance = (
                memory * paired + share * evidence.paired,
                memory * by_chance + share * evidence.by_chance,
            )
            self._counts[k] = Evidence(paired, by_chance)
        over_chance = WAKING_OVER_CHANCE if resting and structure > FADED_STRUCTURE else OVER_CHANCE
        quick, patient = (n > over_chance * chance + SIGMAS * math.sqrt(chance + 4) for n, chance in self._counts)
        self.firm = quick and evidence.paired > over_chance * evidence.by_chance + 8
        self._streak = self._streak + 1 if evidence.paired > evidence.by_chance else 0
        lasting = not resting or self._streak >= WAKING_SLICES or (self.firm and evidence.paired > WAKING_EVENTS)
        self.faint = (quick or patient) and lasting and structure > FAINTEST_STRUCTURE


class Pace:
    """Edges fire in proportion to their flow, so a dwindling stream bounds a speed that it no longer measures."""

    def __init__(self) -> None:
        self._events = self._usual_events = self._usual_flow = self._usual_structure = 0.0

    def add(self, evidence: Evidence, flow: float, piece: Slice) -> None:
        """Takes one slice with its evidence, and the filter's flow."""
        self._events += 0.3 * (max(evidence.paired - evidence.by_chance, 0) - self._events)
        if piece.has_edges:
            self._usual_events, self._usual_flow = self._events, flow
            self._usual_structure += 0.3 * (piece.structure - self._usual_structure)

    @property
    def slowing(self) -> bool:
        """Whether a silence now would mean that the camera has stopped."""
        return self._usual_flow < REST_FLOW or self._usual_structure < FADED_STRUCTURE

    def bound(self, motion: MotionFilter, flow: float) -> None:
        """Holds the filter's speed to what the events allow, or a braking camera would seem to go on, or reverse."""
        most = SLACK * self._usual_flow * (self._events + 1) / (self._usual_events + 1)
        if flow > most:
            motion.x[f.TWIST] *= most / flow
            motion.x[f.ACCELERATIONS] = 0
