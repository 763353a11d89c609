"""Things that move in a scene."""

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from esvo_py.data import Array
from esvo_py.rig import Camera
from esvo_py.simulation.scenes import Scene

BOARD_DISTANCE_M, BOARD_SWING_M, BOARD_HZ = 1.0, 0.35, 0.23
LANES_M, WALK_M = (1.2, 2.1), 2.5  # people keep to one x each, and walk this far to either side of y = 0
BOB_M, STEPS_HZ = 0.02, 1.8


class Board:
    """A busy square that travels ahead of the left camera, covers a share of its image and swings across it."""

    def __init__(self, camera: Camera, share: float, rng: Generator) -> None:
        self.scene = Scene(rng, texel=0.002, feature=0.15, clutter=1.5)  # in the left camera's frame
        if share:
            corner = camera.K[:2, 2] + np.sqrt(share * camera.size[0] * camera.size[1]) / 2
            side = 2 * BOARD_DISTANCE_M * camera.undistort(corner).mean()
            self.scene.add((-side / 2, side / 2, BOARD_DISTANCE_M), np.array([side, 0, 0]), np.array([0, -side, 0]))

    def at(self, t: Array, position: Array, rotation: Rotation) -> Array:
        """Its rectangles (n, 0 or 1, 3, 3) in the world, given n times in seconds and the left camera's poses."""
        in_left = _repeated(self.scene, len(t))
        phase = 2 * np.pi * BOARD_HZ * t
        in_left[:, :, 0] += BOARD_SWING_M * np.column_stack([np.sin(phase), 0.3 * np.cos(phase), 0 * t])[:, None]
        in_world = np.einsum("nij,nkej->nkei", rotation.as_matrix(), in_left)
        in_world[:, :, 0] += position[:, None]
        return in_world


class People:
    """Boxes of a person's size, in patterned clothes, that walk to and fro along y."""

    def __init__(self, count: int, rng: Generator) -> None:
        self.scene = Scene(rng, texel=0.004, feature=0.2, clutter=1.0)
        for x in np.linspace(*LANES_M, count):
            self.scene.add_box((x, 0, 0), (0.2, rng.uniform(0.4, 0.55), rng.uniform(1.55, 1.9)))
        each = rng.uniform((0.7, 0), (1.4, 2 * np.pi), (count, 2))
        self._speeds_m_s, self._phases = np.repeat(each, len(self.scene.rectangles) // max(count, 1), axis=0).T

    def at(self, t: Array) -> Array:
        """Their rectangles (n, k, 3, 3) in the world, at n times in seconds."""
        rectangles = _repeated(self.scene, len(t))
        rectangles[:, :, 0, 1] += WALK_M * np.sin(np.outer(t, self._speeds_m_s / WALK_M) + self._phases)
        rectangles[:, :, 0, 2] += BOB_M * np.sin(2 * np.pi * STEPS_HZ * t[:, None] + self._phases)
        return rectangles


def _repeated(scene: Scene, count: int) -> Array:
    return np.tile(np.reshape(scene.rectangles, (-1, 3, 3)), (count, 1, 1, 1))
