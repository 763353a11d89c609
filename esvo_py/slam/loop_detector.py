"""Decides when to look for the camera in the map, and when to believe the answer."""

from collections.abc import Collection, Sequence

import numpy as np

from esvo_py.data import Array
from esvo_py.slam.place_map import PlaceMap
from esvo_py.slam.places import travel
from esvo_py.slam.pose_graph import Constraint
from esvo_py.slam.recognition import Match, Query

NEAR = 1.0  # of travel: places further apart share too little of their view to be compared
WORST_DRIFT = 0.1  # of the way: where no place is within this of the camera, there is no loop to look for
PATIENCE = 4  # places in a row without a loop, after which the camera has left the known path
EAGER_SEARCHES = 8  # in a row, which may follow each other at once while there is another piece to be joined
SEARCH_US = 1_200_000  # between later ones; a search costs as much as ten places that are only followed


class LoopDetector:
    """Searches until two places agree on where they are, then follows the known path. It serves one piece of path."""

    def __init__(self, place_map: PlaceMap) -> None:
        self._map = place_map
        self._unconfirmed: Constraint | None = None
        self._misses = PATIENCE  # places since the last loop that held
        self._searches = self._next_search_us = 0

    @property
    def following(self) -> bool:
        """Whether a recent loop says where the camera is, so that the next one needs no search."""
        return self._misses < PATIENCE

    @property
    def eager(self) -> bool:
        """Whether each new place is still searched for in the other pieces."""
        return self._searches < EAGER_SEARCHES

    def detect(self, number: int, t_us: int, query: Query, old: Sequence[int], ways_m: Array) -> list[Constraint]:
        """The loops that the newest place brings. `ways_m` is how far the camera has gone since each `old` place."""
        place, was_following = self._map.places[number], self.following
        self._misses += 1
        if not old:
            return []
        T_old_place = np.linalg.inv(self._map.poses(old)) @ place.T_map_place
        apart = travel(T_old_place, place.depth_m)
        elsewhere = np.array([self._map.places[n].piece != place.piece for n in old])
        row = int(np.where(elsewhere & was_following, np.inf, apart).argmin())
        predicted = Match(old[row], T_old_place[row])

        if was_following:
            match = query.follow(predicted) if apart[row] < NEAR else None
            return [query.measure(number, match)] if match else []
        within_reach = apart < NEAR + WORST_DRIFT * ways_m / place.depth_m
        expected = self._expected(number, query.barred)
        due = expected or (self.eager and elsewhere.any()) or t_us >= self._next_search_us
        if not (due and (elsewhere | within_reach).any()):
            return []
        self._searches, self._next_search_us = self._searches + 1, t_us + SEARCH_US
        match = query.search([expected] if expected else [predicted] if within_reach.any() else [], old)
        if match is None:
            return []
        earlier, self._unconfirmed = self._unconfirmed, query.measure(number, match)
        return [earlier, self._unconfirmed] if earlier and expected and query.agree(match, expected) else []

    def confirm(self) -> None:
        """Says that the pose graph has accepted the last loop."""
        self._unconfirmed, self._misses, self._searches = None, 0, 0

    def _expected(self, number: int, recent: Collection[int]) -> Match | None:
        """Where the camera is if the unconfirmed loop is true."""
        loop = self._unconfirmed
        if loop is None or loop.b not in recent:
            return None
        return Match(loop.a, loop.T_a_b @ self._map.between(loop.b, number))
