"""The map: places, and the constraints between them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.geometry import apply, inverse, rigid
from esvo_py.slam import edgelets as el
from esvo_py.slam.places import Place
from esvo_py.slam.pose_graph import Constraint, Kind, PoseGraph

MOST_PLACES = 5000  # about 4 km of corridor, and 110 MB
NEIGHBOUR_HOPS = 4  # constraints between a place and the furthest one whose edges may be seen from it
MOST_NEIGHBOURS = 8
KNOWN_VOXEL = 0.1  # of the depth: a later visit adds cloud points only in voxels of this size that are still empty


@dataclass(eq=False)
class PlaceMap:
    """Places are numbered in the order in which they were made."""

    focal_times_baseline: float  # of the rig that began it
    places: dict[int, Place] = field(default_factory=dict)
    constraints: list[Constraint] = field(default_factory=list)
    broken: set[Constraint] = field(default_factory=set)  # the loops that the last optimisation outvoted

    def copy(self) -> "PlaceMap":
        """A map that can be changed without changing this one. Arrays are shared, and never written to."""
        places = {number: replace(place) for number, place in self.places.items()}
        return PlaceMap(self.focal_times_baseline, places, list(self.constraints), set(self.broken))

    def poses(self, numbers: Collection[int]) -> Array:
        """T_map_place of each, (n, 4, 4)."""
        return np.array([self.places[number].T_map_place for number in numbers]).reshape(-1, 4, 4)

    def between(self, a: int, b: int) -> Array:
        """T_a_b as the map has it now."""
        return inverse(self.places[a].T_map_place) @ self.places[b].T_map_place

    def edgelets(self, numbers: Collection[int], frame: int) -> Array:
        """The edgelets of several places, in the frame of one."""
        return np.concatenate([el.transformed(self.between(frame, n), self.places[n].edgelets) for n in numbers])

    def links(self) -> dict[int, list[int]]:
        """For each place, those that a measurement ties to it."""
        links = defaultdict(list)
        for c in self.constraints:
            if c.kind != Kind.GUESS and c not in self.broken:
                links[c.a].append(c.b)
                links[c.b].append(c.a)
        return links

    def cloud(self, numbers: Collection[int]) -> Array:
        """The cloud of these places, (n, 3) in the map."""
        parts = [apply(self.places[n].T_map_place, self.places[n].cloud) for n in numbers]
        return np.concatenate([np.empty((0, 3)), *parts])

    def thin_cloud(self, most: int) -> None:
        """If the cloud has more than `most` points, keeps three quarters of that many, evenly spread."""
        total = sum(len(place.cloud) for place in self.places.values())
        if total > most:
            for place in self.places.values():
                place.cloud = el.evenly(place.cloud, len(place.cloud) * most * 3 // (4 * total))

    def move(self, numbers: Collection[int], T_new_old: Array) -> None:
        """Moves places rigidly. The guesses that tie them to the rest give way."""
        for number in numbers:
            self.places[number].T_map_place = rigid(T_new_old @ self.places[number].T_map_place)
        self.constraints = [
            replace(c, T_a_b=self.between(c.a, c.b)) if c.kind == Kind.GUESS else c for c in self.constraints
        ]

    def revise_odometry(self, steps: dict[int, Array]) -> None:
        """Lets the constraints between successive places follow better poses, given as steps in the places' frames."""
        self.constraints = [
            replace(c, T_a_b=inverse(steps[c.a]) @ c.T_a_b @ steps[c.b])
            if c.kind != Kind.LOOP and c.b == c.a + 1 and c.a in steps and c.b in steps
            else c
            for c in self.constraints
        ]

    def optimise(self, free: Collection[int], new: Collection[Constraint] = ()) -> None:
        """Moves the `free` places to fit the constraints best. The `new` loops are tried even if they do not fit."""
        constraints = [c for c in self.constraints if c.a in free or c.b in free]
        if not constraints:
            return
        rows = {number: row for row, number in enumerate(sorted({n for c in constraints for n in (c.a, c.b)}))}
        is_free, has_gravity = np.array([(n in free, self.places[n].has_gravity) for n in rows]).T
        graph = PoseGraph(constraints, rows, is_free, has_gravity)
        poses, holding = graph.optimise(self.poses(rows), np.array([c in new for c in constraints]))
        for number, T_map_place in zip(rows, poses):
            self.places[number].T_map_place = T_map_place.copy()
        self.broken = self.broken - set(constraints) | {c for c, holds in zip(constraints, holding) if not holds}

    def merge(self, number: int, twin: int) -> Array:
        """Removes a place, and hands its constraints and what is new in its cloud to a twin. Returns T_twin_place."""
        T_twin_place, kept = self.between(twin, number), self.places[twin]
        known = apply(inverse(kept.T_map_place), self.cloud(neighbours(self.links(), twin, {number})))
        points, voxel_m = apply(T_twin_place, self.places.pop(number).cloud), KNOWN_VOXEL * kept.depth_m
        is_new = ~np.isin(el.voxel_keys(points, voxel_m), el.voxel_keys(known, voxel_m))
        kept.cloud = np.concatenate([kept.cloud, points[is_new]], dtype=np.float32)

        own = [c for c in self.constraints if number in (c.a, c.b)]
        at_twin = [c for c in self.constraints if twin in (c.a, c.b) and c not in own and c not in self.broken]
        handed = [(c if c.b == number else c.reversed()) for c in own if c not in self.broken]
        by_neighbour: dict[int, Constraint] = {}
        for c in at_twin + [c.moved_to(twin, inverse(T_twin_place)) for c in handed if c.a != twin]:
            neighbour = c.a + c.b - twin
            by_neighbour[neighbour] = by_neighbour[neighbour].fused(c) if neighbour in by_neighbour else c
        gone = {*own, *at_twin}
        self.constraints = [c for c in self.constraints if c not in gone] + list(by_neighbour.values())
        self.broken -= gone
        return T_twin_place


def neighbours(links: dict[int, list[int]], number: int, barred: Collection[int]) -> list[int]:
    """A place and the nearest ones in the graph, without passing through those that are barred."""
    hops = {number: 0}
    found = [number]
    for place in found:  # breadth first: the list grows as places are found
        for other in links[place]:
            if other not in hops and other not in barred and hops[place] < NEIGHBOUR_HOPS:
                hops[other] = hops[place] + 1
                found.append(other)
    return found[:MOST_NEIGHBOURS]
