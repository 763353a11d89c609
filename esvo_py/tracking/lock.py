"""Tells whether events really lie on the map's edges, or only fall near them by chance."""

import math

from esvo_py.tracking.vision import Pairing

CHANCE = 0.65  # close events per near event when the map is wrong: a half, and more because the nearest edge is taken
SIGMAS = 3.0
LEAST_SHARE = 0.04  # of all events, that must be on edges beyond chance


class Lock:
    """Counts of paired events that fade by `memory` with each slice."""

    def __init__(self, memory: float) -> None:
        self._memory, self._events, self._close, self._near = memory, 0.0, 0.0, 0.0

    def add(self, pairing: Pairing) -> None:
        """Counts one more slice."""
        self._events = self._memory * self._events + pairing.events
        self._close = self._memory * self._close + pairing.close
        self._near = self._memory * self._near + pairing.near

    def __bool__(self) -> bool:
        excess = self._close - CHANCE * self._near
        noise = math.sqrt((CHANCE * (self._close + self._near) + 1) / (1 + self._memory))
        return excess > max(SIGMAS * noise, LEAST_SHARE * self._events)
