"""The occupancy map as a list of rigid submaps, each anchored at a time, so that a closed loop can move them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import ResultsError
from esvo_py.numerics.geometry import apply, inverse, transform

FREE, OCCUPIED, UNKNOWN = 0, 100, -1  # as in nav_msgs/OccupancyGrid
MOST_LATER = 32  # of the submaps that overlap one, the newest so many may clear it; this bounds the cost of many laps
MOST_CELLS = 100_000_000  # of a grid: a square of 500 m at 5 cm

# The surface in one voxel. `point` is in metres from its submap's origin, along the world's axes.
SURFEL = np.dtype(
    [
        ("point", "<f4", 3),
        ("normal", "<f4", 3),  # towards free space
        ("measured", "?"),  # or else filled in
        ("obstacle", "?"),  # it is at a height at which it is in a robot's way
        ("foot", "<f4", 3),  # the point of the floor below it
    ]
)

Correction = Callable[[Array], Array]  # from times in seconds to T_map_world at each: (n, 4, 4), or one for all


@dataclass(frozen=True)
class Submap:
    """What a few metres of travel have seen."""

    t_us: int  # the middle of that travel
    voxel_m: float
    origin: Array  # in the mapper's world: the low corner of the first voxel
    shape: Array  # in voxels
    free_bits: Array  # for each voxel, packed: whether rays have passed through it
    surfels: Array  # SURFEL: one for each occupied voxel
    free_floor: Array  # (n, 3) as a surfel's `foot`: where rays have passed at an obstacle's height

    def is_free(self, points: Array) -> Array:
        """For points (n, 3) in metres from the origin."""
        voxels = np.floor(points / self.voxel_m).astype(np.int64)
        inside = np.asarray(((voxels >= 0) & (voxels < self.shape)).all(1))
        index = np.ravel_multi_index(tuple((voxels * inside[:, None]).T), tuple(self.shape))
        return inside & (self.free_bits[index >> 3] >> (7 - (index & 7)) & 1 > 0)


@dataclass(frozen=True)
class Grid:
    """The floor plan. Cell [row, column] has its low corner at `origin` plus (column, row) times `resolution_m`."""

    cells: Array  # int8: FREE, OCCUPIED or UNKNOWN
    origin: Array  # x, y, and the floor's height
    resolution_m: float


class OccupancyMap:
    """Submaps, oldest first, put where `correction` says. Where they differ, the newer one is believed."""

    def __init__(self, submaps: Sequence[Submap], correction: Correction = lambda _: np.eye(4)) -> None:
        self._submaps, self.voxel_m = submaps, max(submap.voxel_m for submap in submaps)
        T_map_world = correction(np.array([submap.t_us / 1e6 for submap in submaps]))
        self._poses = T_map_world @ np.array([transform(np.eye(3), submap.origin) for submap in submaps])
        halves = np.array([submap.shape * submap.voxel_m / 2 for submap in submaps])
        self._centres = np.einsum("nij,nj->ni", self._poses[:, :3, :3], halves) + self._poses[:, :3, 3]
        self._radii = np.linalg.norm(halves, axis=1)

    def states(self, points: Array) -> Array:
        """FREE, OCCUPIED or UNKNOWN for each of the points (n, 3) in the map. Only what was measured counts."""
        states = np.full(len(points), UNKNOWN, np.int8)
        for submap, T_map_submap in zip(self._submaps, self._poses):
            own, surfels = apply(inverse(T_map_submap), points), submap.surfels
            states[submap.is_free(own)] = FREE
            solid = _voxel_keys(surfels["point"][surfels["measured"]], submap.voxel_m)
            states[np.isin(_voxel_keys(own, submap.voxel_m), solid)] = OCCUPIED
        return states

    def surface(self, most: int) -> Array:
        """Up to `most` points with normals (n, 6) in the map, one for each occupied voxel, measured or filled in."""
        parts = [np.hstack([apply(T, s["point"]), s["normal"] @ T[:3, :3].T]) for s, T in self._standing(False)]
        points = np.concatenate(parts[::-1])
        points = points[np.sort(np.unique(_voxel_keys(points[:, :3], self.voxel_m), return_index=True)[1])]
        return points[:: len(points) // most + 1]

    def grid(self) -> Grid:
        """A measured obstacle blocks its cell. A filled-in wall does so only where no ray has passed."""
        free = np.concatenate([apply(T, submap.free_floor) for submap, T in zip(self._submaps, self._poses)])
        parts = [(apply(T, surfels["foot"]), surfels["measured"]) for surfels, T in self._standing(True)]
        feet, measured = (np.concatenate(part) for part in zip(*parts))
        known = np.concatenate([free, feet]) if len(free) + len(feet) else self._centres
        low = np.floor(known[:, :2].min(0) / self.voxel_m) - 1
        width, height = (np.floor(known[:, :2].max(0) / self.voxel_m) - low + 2).astype(int).tolist()
        if width * height > MOST_CELLS:
            size = f"{width * self.voxel_m:.0f} by {height * self.voxel_m:.0f} m"
            raise ResultsError(f"the occupancy grid would span {size}, over {MOST_CELLS} cells; map the area in parts")

        def marked(points: Array) -> Array:
            mask = np.zeros((height, width), np.uint8)
            column, row = (np.floor(points[:, :2] / self.voxel_m) - low).astype(int).T
            mask[row, column] = 1
            return mask

        cells = np.full((height, width), UNKNOWN, np.int8)
        cells[marked(feet) > 0] = OCCUPIED
        # A submap that a correction has turned no longer has a point in every cell, which closing mends.
        cells[cv2.morphologyEx(marked(free), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8), borderValue=(0,)) > 0] = FREE
        cells[marked(feet[measured]) > 0] = OCCUPIED
        return Grid(cells, np.append(low * self.voxel_m, np.median(known[:, 2])), self.voxel_m)

    def _standing(self, obstacles_only: bool) -> Iterator[tuple[Array, Array]]:
        """Each submap's surfels that no later one has seen through, with T_map_submap."""
        for k, (submap, T_map_submap) in enumerate(zip(self._submaps, self._poses)):
            surfels = submap.surfels.compress(submap.surfels["obstacle"] | (not obstacles_only))
            points, gone = apply(T_map_submap, surfels["point"]), np.zeros(len(surfels), bool)
            overlaps = np.linalg.norm(self._centres - self._centres[k], axis=1) < self._radii + self._radii[k]
            for later in (k + 1 + np.flatnonzero(overlaps[k + 1 :]))[-MOST_LATER:]:
                gone |= self._submaps[later].is_free(apply(inverse(self._poses[later]), points))
            yield surfels.compress(~gone), T_map_submap


def _voxel_keys(points: Array, voxel_m: float) -> Array:
    return np.floor(points / voxel_m).astype(np.int64) @ (1, 2**21, 2**42)


def to_arrays(submaps: Sequence[Submap]) -> dict[str, Array]:
    """The submaps as named arrays, for one process to hand to another."""
    names = [field.name for field in fields(Submap)]
    return {f"submap {k} {name}": np.asarray(getattr(s, name)) for k, s in enumerate(submaps) for name in names}


def from_arrays(arrays: Mapping[str, Any]) -> list[Submap]:
    """The inverse of `to_arrays`; other arrays are ignored."""
    names = [field.name for field in fields(Submap)]
    count = sum(name.startswith("submap ") for name in arrays) // len(names)
    return [Submap(**{name: arrays[f"submap {k} {name}"][()] for name in names}) for k in range(count)]
