"""Keyframes of a ring of corridors, made from lines in space without any events, with an odometry that drifts."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from esvo_py.data import EDGE, Keyframe
from esvo_py.numerics.geometry import R_BODY_OPTICAL, apply, inverse, moved, rotation, transform
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.slam.stage import Slam

CAMERA = Camera((346, 260), np.array([[226.0, 0, 173], [0, 226, 130], [0, 0, 1]]), "radtan", np.zeros(4))
RIG = Rig(CAMERA, CAMERA, transform(np.eye(3), np.array([-0.1, 0, 0])))
RADIUS_M, HALF_WIDTH_M, DOORS = 7.0, 1.2, 16
LAP_M = 2 * np.pi * RADIUS_M
STEP_M, STEP_US = 0.2, 200_000


def building(seed=0, posters=130):
    """Points on lines, and their tangents. The doors are all alike and evenly spaced; the posters differ."""
    rng, lines = np.random.default_rng(seed), []
    for side in (-1, 1):
        for s in np.arange(DOORS) * LAP_M / DOORS:
            corners = [(s, 0), (s, 2.1), (s + 0.9, 2.1), (s + 0.9, 0)]
            lines += [(side, a, b) for a, b in pairwise(corners)]
    for _ in range(posters):
        side, corners = rng.choice((-1, 1)), rng.uniform((0, 0.3), (LAP_M, 2)) + rng.normal(0, 0.2, (3, 2))
        lines += [(side, corners[k - 1], corners[k]) for k in range(3)]
    points, tangents = [], []
    for side, a, b in lines:
        s, z = np.linspace(a, b, int(np.hypot(*np.subtract(a, b)) / 0.04) + 2).T
        radius = RADIUS_M + side * HALF_WIDTH_M
        points.append(np.column_stack([radius * np.cos(s / RADIUS_M), radius * np.sin(s / RADIUS_M), z]))
        tangents.append(np.gradient(points[-1], axis=0))
    return np.concatenate(points), np.concatenate(tangents)


def true_pose(s, aside_m=0.0, turned_deg=0.0):
    """T_building_rect after `s` metres of the ring."""
    angle, radius = s / RADIUS_M, RADIUS_M + aside_m
    heading = rotation(np.array([0, 0, angle + np.pi / 2 + np.radians(turned_deg)]))
    return transform(heading @ R_BODY_OPTICAL, np.array([radius * np.cos(angle), radius * np.sin(angle), 0.7]))


def edges_in_view(scene, T_building_rect, rng):
    """Seven in ten of the lines' points within 4 m, with noise."""
    points, tangents = apply(inverse(T_building_rect), scene[0]), scene[1] @ T_building_rect[:3, :3]
    z = points[:, 2]
    seen = (z > 0.5) & (z < 4) & (np.abs(points[:, 0]) < 0.75 * z) & (np.abs(points[:, 1]) < 0.57 * z)
    seen &= rng.random(len(z)) < 0.7
    rho, tangents = 1 / z[seen], tangents[seen]
    rays = points[seen, :2] * rho[:, None]
    along = tangents[:, :2] - rays * tangents[:, 2:]
    length = np.linalg.norm(along, axis=1)
    edges = np.zeros(len(rho), EDGE)
    edges["x"], edges["y"] = (rays + rng.normal(0, 0.3 / 226, rays.shape)).T
    edges["nx"], edges["ny"] = along[:, 1] / length, -along[:, 0] / length
    edges["rho"], edges["slope"] = rho + rng.normal(0, 0.004, len(rho)), -rho * tangents[:, 2] / length
    edges["rho_variance"] = 0.004**2
    return edges


@dataclass
class Drive:
    """The keyframes of one run, and the true pose of each."""

    keyframes: list
    truth: np.ndarray

    def through(self, saved=None, **settings):
        """The stage, after it has had every keyframe."""
        slam = Slam(RIG, Settings(**settings), saved)
        for keyframe in self.keyframes:
            slam.step(keyframe)
        slam.finish()
        return slam

    def positions(self, slam=None):
        """Of the keyframes, in the stage's map, or else in the odometry's world."""
        poses = np.array([keyframe.T_world_rect for keyframe in self.keyframes])
        if slam is None:
            return poses[:, :3, 3]
        times, corrections = slam.corrections()
        now = [keyframe.t_us for keyframe in self.keyframes]
        blended = np.column_stack([np.interp(now, times, entry) for entry in corrections.reshape(-1, 16).T])
        return (blended.reshape(-1, 4, 4) @ poses)[:, :3, 3]

    def errors_m(self, slam=None, first_visit=None):
        """Of each keyframe's position. The map's frame is that of the first visit's start."""
        T_building_map = (first_visit or self).truth[0] @ inverse(transform(R_BODY_OPTICAL))
        return np.linalg.norm(apply(T_building_map, self.positions(slam)) - self.truth[:, :3, 3], axis=1)


def drive(scene, start_m, end_m, drift=1.0, dark=(0, 0), imu=True, seed=0, bridged=False, **offset):
    """Over the `dark` metres there are no keyframes, and after them the odometry is a metre and ten degrees off.

    It then begins a new piece, unless it believes to have `bridged` the gap.
    """
    rng, keyframes, truth = np.random.default_rng(seed), [], []
    T_world_rect, before, piece = transform(R_BODY_OPTICAL), true_pose(start_m, **offset), 0
    for step, s in enumerate(np.arange(start_m, end_m, STEP_M)):
        now = true_pose(s, **offset)
        bias = drift * (step > 0) * STEP_M * np.array([0, -0.008, 0, 0, 0.0015, 0])
        T_world_rect, before = moved(T_world_rect @ inverse(before) @ now, bias), now
        if dark[0] < s < dark[1]:
            continue
        if 0 < dark[1] <= s and not piece:
            T_world_rect, piece = moved(T_world_rect, np.array([0.6, 0, 0.8, 0, 0.17, 0])), 1
        edges = edges_in_view(scene, now, rng)
        retired = (np.column_stack([edges["x"], edges["y"], np.ones(len(edges))]) / edges["rho"][:, None])[::20]
        up = now[2, :3] if imu else None
        keyframes.append(
            Keyframe(
                len(keyframes), step * STEP_US, 0 if bridged else piece, T_world_rect, edges, up, retired.astype("f4")
            )
        )
        truth.append(now)
    return Drive(keyframes, np.array(truth))
