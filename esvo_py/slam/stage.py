"""The SLAM stage: keyframes in; a map of places, and the correction from the mapper's world to that map, out."""

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from esvo_py.data import Array, Finding, Keyframe
from esvo_py.numerics.geometry import apply, inverse, rigid, rotation_between, transform
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.slam import retrieval
from esvo_py.slam.loop_detector import LoopDetector
from esvo_py.slam.place_map import MOST_PLACES, PlaceMap
from esvo_py.slam.places import SPAN, PlaceBuilder, travel
from esvo_py.slam.pose_graph import Constraint, Kind, covariance, vertical
from esvo_py.slam.recognition import Query
from esvo_py.slam.smoother import Hindsight, Smoother

QUERY_PLACES = 3  # are recognised together: about the depth of the scene in travel
RECENT_PLACES = 6  # may share landmarks with the present, so a match with one of them is no loop
ODOMETRY_SIGMAS = 0.006, np.radians(0.25)  # from place to place, in depths and radians; measured in bare corridors
GUESS_SIGMAS = 10.0, 1.0  # across a loss of tracking: no information to speak of
BLIND_POWER = 6  # of the variance: an IMU's error in position grows with the cube of the time
MOST_SHOWN = 200  # loops or places, in a report
PLACES_PER_SOLVE = 25  # on a known path, a map of n places is solved whole at every (n / 25)th loop


@dataclass
class Visit:
    """Ties the trajectory at one moment to a place."""

    t_us: int
    place: int
    T_place_camera: Array  # upright, as a place's frame is
    T_world_camera: Array
    keyframe_us: int  # the time of the keyframe that gave that pose
    loop_to: int | None = None  # the place that was recognised from here


class Slam:
    """Closes loops, joins the pieces that losses of tracking left, and localises in a `saved` map.

    The saved map is copied, and its places stay where they are.
    """

    def __init__(self, rig: Rig, settings: Settings, saved: PlaceMap | None = None) -> None:
        self._focal_times_baseline, self._settings = rig.rectified.focal_times_baseline, settings
        self.map = saved.copy() if saved else PlaceMap(self._focal_times_baseline)
        self.T_map_world = np.eye(4)  # for the present; it changes in steps, when a place is finished
        self.loops = 0  # constraints that recognition has added
        self._first = self._next = max(self.map.places, default=-1) + 1  # places before `_first` were loaded
        self._builder: PlaceBuilder | None = None
        self._previous: PlaceBuilder | None = None
        self._detector = LoopDetector(self.map)
        self._visits: list[Visit] = []
        self._smoother = Smoother()
        self._recent: dict[int, Visit] = {}  # the newest places of this piece of path, oldest first
        self._new_loops: list[Constraint] = []  # those of the recent places
        self._way_m = 0.0
        self._way_at_m: dict[int, float] = {}
        self._unsolved = 0  # loops since the whole graph was solved
        self._found = False  # some of this run has been recognised in the saved map
        self._hinted = False  # `hint` has been called
        self._displaced = False  # and it has cut the path, so the next place begins a piece
        self._refused = False  # the last place that a search recognised contradicts the odometry
        self._full = False

    def step(self, keyframe: Keyframe) -> None:
        """Takes the mapper's next keyframe."""
        self._smoother.add(keyframe)
        if self._builder and self._builder.holds(keyframe, hurry=not self.localised and self._detector.eager):
            self._builder.add(keyframe)
        else:
            self._finish_place()
            self._builder = PlaceBuilder(keyframe, self._focal_times_baseline)

    def finish(self, local_points: Array | None = None) -> None:
        """Brings the map up to the last keyframe, with the mapper's points (n, 3) that have not retired yet."""
        if self._builder and local_points is not None:
            self._builder.add_points(local_points)
        self._finish_place()
        if self._unsolved:
            self._solve(whole=True)

    def revise(self) -> Hindsight | None:
        """Once, after the last `finish`: takes on the mapper's hindsight. `corrections` then start from its world."""
        hindsight = self._smoother.hindsight()
        if hindsight is None:
            return None
        steps: dict[int, Array] = {}  # of each place of this run, in its own frame
        for visit in self._visits:
            T_before = visit.T_world_camera
            visit.T_world_camera = hindsight.keyframes[visit.keyframe_us] @ T_before
            if visit.place >= self._first:
                steps.setdefault(visit.place, inverse(T_before) @ visit.T_world_camera)
        self.map.revise_odometry(steps)
        if self.loops:
            self._solve(whole=True)
        else:
            for number, step in steps.items():
                self.map.places[number].T_map_place = rigid(self.map.places[number].T_map_place @ step)
        return hindsight

    def hint(self, T_map_world: Array) -> None:
        """Says roughly where the world is. A saved map is searched there first; without one, the hint is believed."""
        self.finish()
        self._hinted = True
        if self._found:
            self._displaced = True  # the path so far was placed by measurement, so only what follows is moved
        else:
            self.map.move(self._own(), T_map_world @ inverse(self.T_map_world))
            self._detector = LoopDetector(self.map)
        self.T_map_world = T_map_world

    def resume(self, T_map_world: Array) -> None:
        """Before the first keyframe: believes where an earlier stage, which saved the map, had put the world."""
        self.T_map_world, self._hinted, self._found = T_map_world, True, self._first > 0

    @property
    def localised(self) -> bool:
        """Whether `T_map_world` leads into the saved map. It always does if there is none."""
        if not self._first:
            return True
        lost = self._builder and self._previous and self._builder.first.piece != self._previous.first.piece
        return bool(self._recent) and not (lost or self._displaced) and self._piece(self._next - 1) < self._first

    @property
    def corrects(self) -> bool:
        """Whether the map differs from the mapper's world."""
        return bool(self._visits) and (self.loops > 0 or self._hinted)

    def corrections(self) -> tuple[Array, Array]:
        """Times, and T_map_world at each (n, 4, 4). Interpolated, they bend the trajectory onto the map."""
        t_us = np.array([visit.t_us for visit in self._visits], np.int64)
        since = np.flatnonzero(np.diff(t_us) <= 0).max(initial=-1) + 1  # the last jump back in time
        poses = [self._T_map_camera(visit) @ inverse(visit.T_world_camera) for visit in self._visits[since:]]
        return t_us[since:], np.array(poses).reshape(-1, 4, 4)

    def loop_lines(self) -> Array:
        """For an even sample of the loops, the camera and the place that it recognised, (n, 2, 3) in the map."""
        places, visits = self.map.places, self._visits[:: self.loops // MOST_SHOWN + 1]
        ends = [(self._T_map_camera(v), places[v.loop_to].T_map_place) for v in visits if v.loop_to is not None]
        return np.array(ends).reshape(-1, 2, 4, 4)[:, :, :3, 3]

    def mapped_places(self) -> list[int]:
        """The places that are known to be in the map's frame."""
        return [number for number in self.map.places if number < self._first or not self._astray]

    def points(self) -> Array:
        """The cloud, (n, 3) in the map."""
        points = self.map.cloud(self._own() if self._astray else self.map.places)
        return np.concatenate([points, apply(self.T_map_world, self._builder.points())]) if self._builder else points

    def levelling(self, R_level: Array) -> Array:
        """The rotation that makes the map's z axis vertical. `R_level` does so for the mapper's world."""
        if self._found:
            return np.eye(3)
        upright = [n for n in self._own() if self.map.places[n].has_gravity]
        if not (upright and self.corrects):
            return R_level
        return rotation_between(vertical(self.map.poses(upright)), np.array([0.0, 0, 1]))

    def map_to_save(self, R_level: Array) -> PlaceMap:
        """A levelled copy of the map. A run that was never localised adds nothing to the saved map."""
        result = self.map.copy()
        if not self._astray:
            result.move(result.places, transform(self.levelling(R_level)))
        else:
            result.places = {number: result.places[number] for number in self.mapped_places()}
            result.constraints = [c for c in result.constraints if c.a < self._first]
        return result

    @property
    def findings(self) -> list[Finding]:
        """What the user should know about the map."""
        found = []
        if self._astray:
            what = "no place of the saved map was recognised, so the poses are not in its frame and it is not extended"
            found.append(Finding("not_localised", f"{what}; move along a mapped path, facing the way it was mapped"))
        elif not self.localised:
            what = "the saved map was not recognised again after a loss of tracking, a restart or a new initial pose"
            found.append(Finding("not_localised", f"{what}, so the poses since then are only guessed"))
        if self._refused:
            what = "a place was recognised far from where the odometry puts it, and was not believed"
            found.append(Finding("loop_refused", f"{what}; either two places look the same, or the path is wrong"))
        if self._full:
            what = f"the map has reached {MOST_PLACES} places, so no loop can be closed with a later one"
            found.append(Finding("map_full", f"{what}; map the area in parts"))
        return found

    def figures(self) -> dict[str, int]:
        """`pieces` counts the stretches of this run whose poses relative to each other are only guessed."""
        pieces = len({self._piece(number) for number in self._own()})
        return {"localised": self.localised, "places": len(self.map.places), "loops": self.loops, "pieces": pieces}

    def _finish_place(self) -> None:
        builder, self._builder = self._builder, None
        if builder is None:
            return
        number = self._add_place(builder)
        if loops := self._recognise(number, builder.first.t_us):
            self._close(loops)
        if len(self._recent) > RECENT_PLACES:
            self._retire(self._recent.pop(min(self._recent)))
        self.map.thin_cloud(self._settings.map_points)

    def _add_place(self, builder: PlaceBuilder) -> int:
        number, previous = self._next, self._previous
        place = self.map.places[number] = builder.build(rigid(self.T_map_world @ builder.T_world_place))
        place.piece = number
        if previous or self._found:
            if previous and previous.first.piece == builder.first.piece and not self._displaced:
                place.piece, kind, sigmas = self._piece(number - 1), Kind.ODOMETRY, ODOMETRY_SIGMAS
            else:
                kind, sigmas = Kind.GUESS, GUESS_SIGMAS
                self._end_piece(previous)
            T_previous_place = self.map.between(number - 1, number)
            # A step of over two places was made without keyframes, on the IMU alone.
            spans = max(float(travel(T_previous_place, place.depth_m)) / (2 * SPAN), 1) if kind == Kind.ODOMETRY else 1
            information = np.linalg.inv(covariance(sigmas, place.depth_m) * spans**BLIND_POWER)
            self.map.constraints.append(Constraint(number - 1, number, T_previous_place, information, kind))
            self._way_m += float(np.linalg.norm(T_previous_place[:3, 3]))
        self._visits.append(Visit(builder.first.t_us, number, np.eye(4), builder.T_world_place, builder.first.t_us))
        self._recent[number] = self._visits[-1]
        self._way_at_m[number], self._previous, self._next = self._way_m, builder, number + 1
        return number

    def _end_piece(self, last: PlaceBuilder | None) -> None:
        """Holds the correction until the piece's last keyframe, so that only the gap takes up the guess's error."""
        if last and last.last.t_us > last.first.t_us:
            self._visits.append(replace(self._visits[-1], t_us=last.last.t_us, loop_to=None))
        self._recent, self._detector, self._displaced = {}, LoopDetector(self.map), False

    def _recognise(self, number: int, t_us: int) -> list[Constraint]:
        window = list(self._recent)[-QUERY_PLACES:]
        edgelets = self.map.edgelets(window, number)
        depth_m = median(self.map.places[n].depth_m for n in window)
        self.map.places[number].words = retrieval.describe(edgelets, depth_m)
        barred = set(self._recent if self._settings.close_loops else self._own())
        old = [n for n in self.map.places if n not in barred]
        ways_m = self._way_m - np.array([self._way_at_m.get(n, 0.0) for n in old])
        return self._detector.detect(number, t_us, Query(self.map, edgelets, depth_m, barred), old, ways_m)

    def _close(self, loops: list[Constraint]) -> None:
        newest, following = loops[-1], self._detector.following
        if self._piece(newest.a) != self._piece(newest.b):
            self._join(newest)
        fresh = [loop for loop in loops if loop not in self._new_loops]
        self.map.constraints += fresh
        self._new_loops = [loop for loop in self._new_loops if loop.b in self._recent] + fresh
        self._unsolved += 1
        self._solve(whole=not following or self._unsolved * PLACES_PER_SOLVE > len(self.map.places))
        self._refused = newest in self.map.broken and not following
        if newest not in self.map.broken:
            self._detector.confirm()
            self.loops += len(loops)
            for loop in loops:
                self._recent[loop.b].loop_to = loop.a

    def _join(self, loop: Constraint) -> None:
        """Moves the younger of two pieces onto the older one. On first finding the saved map, the whole run moves."""
        older, younger = sorted((self._piece(loop.a), self._piece(loop.b)))
        loop = loop if self._piece(loop.b) == younger else loop.reversed()
        T_new_old = self.map.places[loop.a].T_map_place @ loop.T_a_b @ inverse(self.map.places[loop.b].T_map_place)
        members = [n for n in self.map.places if self._piece(n) == younger]
        self.map.move(self._own() if older < self._first and not self._found else members, T_new_old)
        self._found |= older < self._first
        for number in members:
            self.map.places[number].piece = older

    def _solve(self, whole: bool) -> None:
        free = set(self._own() if whole else self._recent)
        if not self._found:
            free.discard(self._first)  # nothing else says where the map is
        self.map.optimise(free, self._new_loops)
        self._unsolved *= not whole
        last = self._visits[-1]
        self.T_map_world = self._T_map_camera(last) @ inverse(last.T_world_camera)

    def _retire(self, visit: Visit) -> None:
        """Merges a place into an older one that has the same view, so that another lap does not grow the map."""
        number, full = visit.place, len(self.map.places) > MOST_PLACES
        if not (full or self._detector.following):
            return
        older = [n for n in self.map.places if n < number and self._piece(n) == self._piece(number)]
        place = self.map.places[number]
        apart = travel(inverse(place.T_map_place) @ self.map.poses(older), place.depth_m)
        if not older or (apart.min() > SPAN and not full):
            return
        self._full |= bool(apart.min() > SPAN)
        visit.place = older[apart.argmin()]
        visit.T_place_camera = self.map.merge(number, visit.place)
        del self._way_at_m[number]

    @property
    def _astray(self) -> bool:
        """Whether there is a saved map, and none of this run has been found in it."""
        return self._first > 0 and not self._found

    def _own(self) -> list[int]:
        return [number for number in self.map.places if number >= self._first]

    def _piece(self, number: int) -> int:
        return self.map.places[number].piece

    def _T_map_camera(self, visit: Visit) -> Array:
        return self.map.places[visit.place].T_map_place @ visit.T_place_camera
