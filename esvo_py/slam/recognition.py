"""Decides where in the map a query is, and declines if the answer could be another.

Buildings repeat themselves: at the wrong one of two identical doors, three quarters of the edges may fit. So a pose
is judged by the edges that no rival pose explains. At the true place, the posters and boxes beside the door fit too.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import apply, inverse
from esvo_py.slam import edgelets as el
from esvo_py.slam import registration, retrieval
from esvo_py.slam.place_map import PlaceMap, neighbours
from esvo_py.slam.places import VOXEL
from esvo_py.slam.pose_graph import Constraint, Kind, covariance

MOST_QUERY_EDGELETS, FEWEST_QUERY_EDGELETS = 300, 60
RETRIEVED, RIVALS = 5, 5  # places that are searched, and other poses that the best one must beat
LEAST_VOTES = 0.5  # share of the query; below it no pose is refined
LEAST_INLIERS = 0.45  # share of the query
LEAST_DISTINCTIVE, FEWEST_DISTINCTIVE = 0.4, 20  # share and number of the edgelets that no rival explains
LEAST_LEAD = 3  # over any rival, in edgelets that one pose alone explains: on paving, every pose has some
FINE_BIN = 0.02  # of the depth: the Hough bin that looks for patterns too fine for the usual one
AS_WELL = 0.92  # of the best pose's inliers
SAME_POSE = 2 * registration.HOUGH_BIN  # of the depth: poses that put the edges nearer than this are one answer
CORRELATED_EDGELETS = 25  # share one error: they lie on one edge, and were triangulated from the same poses
LOOP_SIGMAS = 0.004, np.radians(0.15)  # of the depth, and in radians: what no number of edgelets averages away


@dataclass(frozen=True)
class Match:
    """A pose of the query in the frame of a place."""

    place: int
    T_place_query: Array


class Query:
    """What the camera has seen over its last few places, to be found among the places that are not `barred`."""

    def __init__(self, place_map: PlaceMap, edgelets: Array, depth_m: float, barred: Collection[int]) -> None:
        self._map, self._all, self._depth_m, self.barred = place_map, edgelets, depth_m, barred
        self._edgelets = el.thinned(edgelets, 2 * VOXEL * depth_m, MOST_QUERY_EDGELETS)
        self._links = place_map.links()
        self._targets: dict[int, Array] = {}

    def follow(self, guess: Match) -> Match | None:
        """Refines a pose that is known to be about right; None if the edges do not bear it out."""
        if len(self._edgelets) < FEWEST_QUERY_EDGELETS:
            return None
        match, inliers = self._refine(guess)
        return match if inliers.mean() >= LEAST_INLIERS and self.agree(match, guess) else None

    def search(self, guesses: Sequence[Match], among: Sequence[int]) -> Match | None:
        """The one pose that fits, near the guesses or at the places `among` that look most like the query."""
        if len(self._edgelets) < FEWEST_QUERY_EDGELETS:
            return None
        coarse = registration.HOUGH_BIN, registration.HOUGH_YAWS
        proposals = [found for guess in [*guesses, *self._retrieve(among)] for found in self._propose(guess, *coarse)]
        proposals.sort(key=lambda proposal: -proposal[0])
        if not proposals or proposals[0][0] < LEAST_VOTES:
            return None
        best, inliers = self._refine(proposals[0][1])
        if inliers.mean() < LEAST_INLIERS:
            return None
        fits = [inliers]
        for inliers in self._rivals(best, [match for _, match in proposals[1:]]):
            fits.append(inliers)
            if np.count_nonzero(fits[0] & ~np.any(fits[1:], axis=0)) < FEWEST_DISTINCTIVE:
                break  # more rivals can only make it worse
        return best if stands_out(np.array(fits)) and not self._can_slide(best, fits[0].mean()) else None

    def measure(self, number: int, match: Match) -> Constraint:
        """The loop to the query's own place, from that place's edgelets alone, so that no two loops share any."""
        place, target = self._map.places[number], self._target(match.place)
        fit = registration.refine(place.edgelets, target, match.T_place_query, place.depth_m, registration.FINE)
        uncertainty = CORRELATED_EDGELETS * np.linalg.inv(fit.information) + covariance(LOOP_SIGMAS, place.depth_m)
        return Constraint(match.place, number, fit.T_target_query, np.linalg.inv(uncertainty), Kind.LOOP)

    def agree(self, one: Match, other: Match, within: float = SAME_POSE) -> bool:
        """Whether two matches put the query's edges at the same place in the map, `within` a share of the depth."""
        T = inverse(one.T_place_query) @ self._map.between(one.place, other.place) @ other.T_place_query
        points = self._edgelets[:, el.POSITION]
        same_piece = self._map.places[one.place].piece == self._map.places[other.place].piece
        return same_piece and np.median(np.linalg.norm(apply(T, points) - points, axis=1)) < within * self._depth_m

    def _target(self, place: int) -> Array:
        """The map's edgelets about a place, in its frame."""
        if place not in self._targets:
            self._targets[place] = self._map.edgelets(neighbours(self._links, place, self.barred), place)
        return self._targets[place]

    def _rivals(self, best: Match, proposals: list[Match]) -> Iterator[Array]:
        """The inliers of each distinct pose that the proposals lead to, other than the best."""
        tried = [best]
        for proposal in proposals:
            if len(tried) <= RIVALS and not any(self.agree(proposal, other) for other in tried):
                rival, inliers = self._refine(proposal)
                if not any(self.agree(rival, other) for other in tried):
                    tried.append(rival)
                    yield inliers

    def _can_slide(self, best: Match, share: float) -> bool:
        """Whether a pose just beside the best fits about as well, as it does on paving or between bare uprights."""
        beside = (self._refine(match, registration.FINE) for _, match in self._propose(best, FINE_BIN, np.zeros(1)))
        return any(fit.mean() > AS_WELL * share and not self.agree(match, best, 2 * FINE_BIN) for match, fit in beside)

    def _propose(self, guess: Match, bin_size: float, yaws: Array) -> list[tuple[float, Match]]:
        target, bin_m = self._target(guess.place), bin_size * self._depth_m
        found = registration.propose(self._edgelets, target, guess.T_place_query, bin_m, yaws)
        return [(votes, Match(guess.place, T)) for votes, T in found]

    def _refine(self, guess: Match, schedule: tuple = registration.COARSE_TO_FINE) -> tuple[Match, Array]:
        target = self._target(guess.place)
        fit = registration.refine(self._edgelets, target, guess.T_place_query, self._depth_m, schedule)
        return Match(guess.place, fit.T_target_query), fit.inliers

    def _retrieve(self, among: Sequence[int]) -> list[Match]:
        """The most similar places, without those that say the same as a better one."""
        if not among:
            return []
        similarity, poses = retrieval.search(self._all, self._depth_m, [self._map.places[n].words for n in among])
        found: list[Match] = []
        for row in np.argsort(-similarity, kind="stable")[: 4 * RETRIEVED]:
            match = Match(among[row], poses[row])
            if len(found) < RETRIEVED and not any(self.agree(match, other, registration.REACH / 2) for other in found):
                found.append(match)
        return found


def stands_out(inliers: Array) -> bool:
    """Whether the first of several poses is the true one, given which edgelets each explains, (poses, edgelets)."""
    alone = (inliers & (inliers.sum(0) == 1)).sum(1)
    unexplained_by_rivals = np.count_nonzero(~inliers[1:].any(0))
    needed = FEWEST_DISTINCTIVE, LEAST_DISTINCTIVE * unexplained_by_rivals, LEAST_LEAD * alone[1:].max(initial=0)
    return bool(alone[0] >= max(needed))
