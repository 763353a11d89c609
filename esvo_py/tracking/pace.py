"""Reads the speed from the number of events, when there are too few of them to measure it by where they fall."""

from esvo_py.data import EdgeMap, Slice
from esvo_py.tracking import filter as f
from esvo_py.tracking import vision
from esvo_py.tracking.filter import MotionFilter

REST_FLOW = 0.06  # focal lengths a second; a silence after less than this is a stop
FADE_SLICES = 12  # so is one that comes on over this many slices; any other is a blackout
SLACK = 1.5


class Pace:
    """Edges fire in proportion to their flow, so a dwindling stream bounds the speed."""

    def __init__(self) -> None:
        self._events = self._usual_events = self._usual_flow = 0.0
        self._faint_slices = 0

    def is_slowing(
        self, motion: MotionFilter, edge_map: EdgeMap, piece: Slice, pairing: vision.Pairing, inertial: bool
    ) -> bool:
        """Holds the filter's speed to the bound. Returns whether a silence now would mean that the camera has stopped."""
        self._events += 0.3 * (max(pairing.paired - pairing.by_chance, 0) - self._events)
        flow = vision.flow(motion, edge_map)
        if piece.has_edges:
            self._usual_events, self._usual_flow, self._faint_slices = self._events, flow, 0
            return flow < REST_FLOW
        self._faint_slices += self._events > 0.2 * pairing.by_chance + 5
        most = SLACK * self._usual_flow * self._events / (self._usual_events + 1)
        if flow > most and not inertial:
            motion.x[f.TWIST] *= most / flow
            motion.x[f.ACCELERATIONS] = 0
        return self._usual_flow < REST_FLOW or self._faint_slices > FADE_SLICES
