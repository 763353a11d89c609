"""Tells whether events really lie on the map's edges, or only fall near them by chance."""

import math

from esvo_py.tracking.vision import Pairing

OVER_CHANCE = 1.3
SIGMAS = 3.0
MOST_COUNTED = 300  # so that a flood of events is forgotten as soon as a trickle


class Lock:
    """Counts of paired events that fade by `memory` with each slice."""

    def __init__(self, memory: float) -> None:
        self._memory, self._most = memory, MOST_COUNTED * (1 - memory)
        self._paired = self._by_chance = 0.0

    def add(self, pairing: Pairing) -> None:
        """Counts one more slice."""
        share = min(self._most / (pairing.paired + 1), 1)
        self._paired = self._memory * self._paired + share * pairing.paired
        self._by_chance = self._memory * self._by_chance + share * pairing.by_chance

    def __bool__(self) -> bool:
        return self._paired > OVER_CHANCE * self._by_chance + SIGMAS * math.sqrt(self._by_chance + 4)
