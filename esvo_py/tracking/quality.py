"""Judges from the pairing of events whether tracking is good, the camera is coming to rest, or it is blind."""

import math
from collections import deque
from itertools import islice
from statistics import median

from esvo_py.tracking import filter as f
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.vision import Evidence

# Paired events must exceed what the null probes find by this factor, and by this many Poisson standard deviations.
OVER_CHANCE, SIGMAS = 1.3, 3.0
# A passer-by's edges sweep over the map's, which is luckier than noise, but only briefly and for a few events.
WAKING_OVER_CHANCE, WAKING_SLICES, WAKING_EVENTS = 2.2, 6, 80
MEMORIES = 0.6, 0.95  # from slice to slice: a quick judgement, and a patient one for faint motion
FAINTEST_STRUCTURE = 0.03  # with less, what falls on the edges is the remains of flicker
FADED_STRUCTURE = 0.26  # with less, the events are mostly noise, and so cannot be a passer-by's
MOST_COUNTED = 300  # so that a flood of events is forgotten as soon as a trickle

# Without an IMU, a silence is a stop only if the camera was seen to slow down before it. Any other is a blackout.
REST_FLOW = 0.02  # focal lengths a second: about 5 px/s, under which edges hardly fire
BRAKED = 0.6  # of the greatest flow in the last PACE_SLICES that were tracked well
PACE_SLICES = 60  # about as long as braking takes
LATEST_SLICES = 15  # whose median is the latest flow; the last few rest on a handful of events
COLLAPSED = 0.25  # of the steady rate of events on the map: no braking loses them so fast
MANY_EVENTS = 100  # on the map in a slice; fewer can vanish by chance
SLACK = 1.5  # the speed may exceed what the events suggest by this factor


class QualityMonitor:
    """The tracking quality: whether more events have lately fallen on the map's edges than chance explains."""

    def __init__(self) -> None:
        self._counts = [Evidence(0, 0) for _ in MEMORIES]
        self.good = self.weak = False
        self._streak = 0

    def add(self, evidence: Evidence, structure: float, resting: bool = False) -> None:
        """Counts one more slice. Quality is `good` if this slice shows it, and `weak` if at least their sum does."""
        for k, (memory, (paired, by_chance)) in enumerate(zip(MEMORIES, self._counts)):
            share = min(MOST_COUNTED * (1 - memory) / (evidence.paired + 1), 1)
            paired, by_chance = (
                memory * paired + share * evidence.paired,
                memory * by_chance + share * evidence.by_chance,
            )
            self._counts[k] = Evidence(paired, by_chance)
        over_chance = WAKING_OVER_CHANCE if resting and structure > FADED_STRUCTURE else OVER_CHANCE
        quick, patient = (n > over_chance * chance + SIGMAS * math.sqrt(chance + 4) for n, chance in self._counts)
        self.good = quick and evidence.paired > over_chance * evidence.by_chance + 8
        self._streak = self._streak + 1 if evidence.paired > evidence.by_chance else 0
        lasting = not resting or self._streak >= WAKING_SLICES or (self.good and evidence.paired > WAKING_EVENTS)
        self.weak = (quick or patient) and lasting and structure > FAINTEST_STRUCTURE


class Pace:
    """Edges fire in proportion to their flow, so the rate of events says how the camera's speed changes."""

    def __init__(self) -> None:
        # Events a slice, beyond chance: now, lately, and when the quality was last good.
        self._events = self._steady_events = self._good_events = 0.0
        self.cut_off = False  # whether a steady stream ended from one slice to the next, as only a blackout does
        self._flows: deque[float] = deque([0.0], PACE_SLICES)

    def add(self, evidence: Evidence, flow: float, measured: bool) -> None:
        """Takes one slice's evidence and the filter's flow, which only counts if the slice has `measured` it."""
        events = max(evidence.paired - evidence.by_chance, 0)
        if events > COLLAPSED * self._steady_events:
            self.cut_off = False
        elif self._events > max(BRAKED * self._steady_events, MANY_EVENTS):
            self.cut_off = True
        self._events += 0.3 * (events - self._events)
        self._steady_events += 0.05 * (self._events - self._steady_events)
        if measured and not self.collapsed and events > COLLAPSED * self._steady_events:
            self._good_events = self._events
            self._flows.append(flow)

    @property
    def slowing(self) -> bool:
        """Whether a silence now would mean that the camera has stopped."""
        latest = median(islice(reversed(self._flows), LATEST_SLICES))
        return not self.cut_off and latest < max(REST_FLOW, BRAKED * max(self._flows))

    @property
    def collapsed(self) -> bool:
        """Whether the events have ended abruptly."""
        return self._events < COLLAPSED * self._steady_events

    def bound(self, motion: MotionFilter, flow: float) -> None:
        """Clamps the velocity when the event rate falls, or a braking camera would seem to go on, or to reverse."""
        most = SLACK * self._flows[-1] * (self._events + 1) / (self._good_events + 1)
        if flow > most:
            motion.x[f.TWIST] *= most / flow
            motion.x[f.ACCELERATIONS] = 0
