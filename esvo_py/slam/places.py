"""Gathers keyframes into places. One keyframe of a bare corridor holds too few edges to be recognised."""

from dataclasses import dataclass, field
from statistics import median

import numpy as np

from esvo_py.data import Array, Keyframe
from esvo_py.numerics.geometry import apply, inverse, transform
from esvo_py.slam import edgelets as el

SPAN = 0.35  # of travel: a place ends when the view has changed by about a quarter
HURRIED_US = 700_000  # so that three places fit into the first seconds of motion
VOXEL = 0.02  # of the depth: about the length of one edge
MOST_EDGELETS = 600  # of a place, 22 kB
MOST_FROM_KEYFRAME = 800
WORST_DEPTH_SIGMA = 0.05  # of the typical depth; edgelets beyond it would match anything
MOST_PENDING = 16  # keyframes whose edgelets are kept before they are thinned
CAMERA_UP = np.array([0.0, -1, 0])  # stands in for gravity without an IMU


@dataclass(eq=False)
class Place:
    """A node of the pose graph. Its frame is at its first keyframe's camera, with z up and x the way it faced."""

    T_map_place: Array
    edgelets: Array
    depth_m: float  # the median depth of the scene
    has_gravity: bool  # whether z is known to be vertical, or is only the camera's own up
    cloud: Array  # (n, 3) float32: this place's share of the global cloud
    words: Array = field(default_factory=lambda: np.empty(0, np.int32))  # see `retrieval`
    piece: int = 0  # places of one piece are tied by measurements; between pieces the pose is only a guess


def travel(T_a_b: Array, depth_m: float) -> Array:
    """How far motions (..., 4, 4) change the view: the length in depths of the scene, plus the turn in radians."""
    turn = np.arccos((np.einsum("...ii", T_a_b) / 2 - 1).clip(-1, 1))
    return np.linalg.norm(T_a_b[..., :3, 3], axis=-1) / depth_m + turn


class PlaceBuilder:
    """The place that the camera is in, from its first keyframe on."""

    def __init__(self, first: Keyframe, focal_times_baseline: float) -> None:
        self.first = self.last = first
        self.T_world_place = first.T_world_rect @ _upright(CAMERA_UP if first.up is None else first.up)
        self._focal_times_baseline = focal_times_baseline
        self._edgelets, self._cloud = [el.NONE], [np.empty((0, 3))]
        self._depths_m: list[float] = []
        self.add(first)

    def add(self, keyframe: Keyframe) -> None:
        """Takes in a keyframe's landmarks and cloud points."""
        self.last, T_place_rect = keyframe, inverse(self.T_world_place) @ keyframe.T_world_rect
        self.add_points(apply(keyframe.T_world_rect, keyframe.retired))
        edges = keyframe.edges.compress(keyframe.edges["rho"] > 0)
        if len(edges):
            edges = edges.take(el.evenly(np.arange(len(edges)), MOST_FROM_KEYFRAME))
            self._depths_m.append(1 / float(np.median(edges["rho"])))
            self._edgelets.append(el.transformed(T_place_rect, el.from_edges(edges, self._focal_times_baseline)))
        if len(self._edgelets) > MOST_PENDING:
            self._edgelets, self._depths_m = [self._best_edgelets()], [self.depth_m]

    def add_points(self, points: Array) -> None:
        """Takes in cloud points (n, 3) that are given in the world."""
        self._cloud.append(points[np.isfinite(points).all(1)])

    def points(self) -> Array:
        """This place's share of the cloud, (n, 3) in the world."""
        return np.concatenate(self._cloud)

    def holds(self, keyframe: Keyframe, hurry: bool = False) -> bool:
        """Whether a keyframe still belongs to this place. In a `hurry` to be localised, slow motion ends it sooner."""
        span = SPAN / 3 if hurry and keyframe.t_us - self.first.t_us > HURRIED_US else SPAN
        T_first_now = inverse(self.first.T_world_rect) @ keyframe.T_world_rect
        return keyframe.piece == self.first.piece and bool(travel(T_first_now, self.depth_m) < span)

    @property
    def depth_m(self) -> float:
        """The median depth of the scene; until an edge is seen, that of ten pixels of disparity."""
        return median(self._depths_m) if self._depths_m else self._focal_times_baseline / 10

    def build(self, T_map_place: Array) -> Place:
        """The place as it is so far."""
        cloud = apply(inverse(self.T_world_place), self.points()).astype(np.float32)
        return Place(T_map_place, self._best_edgelets(), self.depth_m, self.first.up is not None, cloud)

    def _best_edgelets(self) -> Array:
        edgelets, depth_m = np.concatenate(self._edgelets), self.depth_m
        certain = np.linalg.norm(edgelets[:, el.DEPTH_SIGMA], axis=1) < WORST_DEPTH_SIGMA * depth_m
        return el.thinned(edgelets[certain & np.isfinite(edgelets).all((1, 2))], VOXEL * depth_m, MOST_EDGELETS)


def _upright(up: Array) -> Array:
    """T_rect_place. A camera that looks steeply up or down takes its heading from its rows."""
    up = up / np.linalg.norm(up)
    left = np.cross(up, (0, 0, 1))
    if np.linalg.norm(left) < 0.5:
        left = up * up[0] - (1, 0, 0)
    left = left / np.linalg.norm(left)
    return transform(np.column_stack([np.cross(left, up), left, up]))
