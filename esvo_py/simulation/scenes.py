"""Scenes made of textured rectangles. World z is up, and lengths are in metres."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

import cv2
import numpy as np
import skimage.data
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from esvo_py.data import Array

PHOTOS = ("astronaut", "camera", "coffee", "chelsea", "coins", "rocket", "page", "text")
X, Y = np.eye(3)[:2]


@dataclass
class Scene:
    """Each rectangle is a corner and two perpendicular edges, seen from the side of their cross product."""

    rng: Generator
    texel: float
    feature: float  # the typical size of a poster or a window
    clutter: float  # features per `feature` squared
    rectangles: list[Array] = field(default_factory=list)
    textures: list[Array] = field(default_factory=list)

    def add(self, corner: Any, across: Array, up: Array, clutter: float = 1.0, grain: float = 0.06) -> None:
        """One rectangle with a fresh texture."""
        self.rectangles.append(np.array([corner, across, up], float))
        self.textures.append(self._paint(float(np.linalg.norm(across)), float(np.linalg.norm(up)), clutter, grain))

    def add_box(self, base: Any, size: Any, yaw: float = 0.0, hollow: bool = False, **look: float) -> None:
        """Four sides and a lid above the point `base`. A hollow box is seen from inside."""
        a, b, c = Rotation.from_euler("z", yaw).apply(np.diag(size))
        o = np.asarray(base, float) - a / 2 - b / 2
        for corner, across, up in ((o, a, c), (o + a + b, -a, c), (o + b, -b, c), (o + a, b, c), (o + c, a, b)):
            self.add(corner + across if hollow else corner, -across if hollow else across, up, **look)

    def _paint(self, width: float, height: float, clutter: float, grain: float) -> Array:
        rng = self.rng
        w, h = (max(8, int(side / self.texel)) for side in (width, height))
        speckle = sum(cv2.resize(rng.normal(0, 0.6, (h // n + 2, w // n + 2)), (w, h)) for n in (3, 8, 24))
        image = np.clip(rng.uniform(70, 180) * np.exp(grain * speckle), 8, 255).astype(np.uint8)
        for _ in range(rng.poisson(self.clutter * clutter * width * height / self.feature**2)):
            sw, sh = (np.exp(rng.normal(0, 0.5, 2)) * self.feature / self.texel / 2 + 4).astype(int)
            x, y, shade, kind = int(rng.integers(w)), int(rng.integers(h)), rng.uniform(20, 250), rng.random()
            if kind < 0.25:
                patch = image[y : y + 2 * sh, x : x + 2 * sw]
                picture = cv2.resize(_photo(rng.choice(PHOTOS)), (2 * sw, 2 * sh), interpolation=cv2.INTER_AREA)
                patch[:] = 25 + 0.85 * picture[: patch.shape[0], : patch.shape[1]]
            elif kind < 0.70:
                cv2.rectangle(image, (x, y), (x + sw, y + sh), shade, -1)
            elif kind < 0.85:
                cv2.ellipse(image, (x, y), (sw // 2, sh // 2), rng.uniform(0, 180), 0, 360, shade, -1, cv2.LINE_AA)
            else:
                dx, dy = rng.normal(0, 2 * sw, 2).astype(int)
                cv2.line(image, (x, y), (x + dx, y + dy), shade, max(2, sh // 8), cv2.LINE_AA)
        return image


@cache
def _photo(name: str) -> Array:
    image = getattr(skimage.data, name)()
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def room(rng: Generator, clutter: float = 0.8) -> Scene:
    """A hall of 8 by 8 m with a ring of boxes."""
    scene = Scene(rng, texel=0.005, feature=0.55, clutter=clutter)
    scene.add_box((0.5, 0, 0), (8, 8, 3.2), hollow=True)
    scene.add((-3.5, -4, 0), 8 * X, 8 * Y, clutter=0.6, grain=0.12)
    for angle in np.linspace(-np.pi, np.pi, 16, endpoint=False) + rng.uniform(-0.15, 0.15, 16):
        place = rng.uniform(2.3, 3.1) * np.array([np.cos(angle), np.sin(angle), 0])
        scene.add_box(place, rng.uniform((0.3, 0.3, 0.4), (0.7, 0.7, 1.7)), rng.uniform(0, 3), clutter=3)
    return scene


def desk(rng: Generator) -> Scene:
    """An office with small things on a table."""
    scene = Scene(rng, texel=0.002, feature=0.25, clutter=0.45)
    scene.add_box((0.8, 0, 0), (4.4, 5, 2.6), hollow=True)
    scene.add((-1.4, -2.5, 0), 4.4 * X, 5 * Y, clutter=0.3)
    scene.add_box((1.8, 0, 0), (1.0, 2.6, 0.75), clutter=2)
    for y in np.linspace(-1.1, 1.1, 8):
        size = rng.uniform((0.06, 0.1, 0.1), (0.2, 0.3, 0.55))
        scene.add_box((rng.uniform(1.45, 2.15), y, 0.75), size, rng.uniform(-0.6, 0.6), clutter=6)
    return scene


def street(rng: Generator) -> Scene:
    """170 m of buildings, trees and parked cars along `road_centre`, under a blank sky."""
    scene = Scene(rng, texel=0.03, feature=1.3, clutter=0.9)
    for x in range(-10, 170, 30):
        scene.add((x, -40, 0), 30 * X, 80 * Y, clutter=0.12, grain=0.16)
    for x in range(-5, 170, 13):
        for side in (-1, 1):
            house, tree = road_centre(x) + side * rng.uniform(14, 17), road_centre(x + 6) + side * 6.5
            scene.add_box((x, house, 0), (11, 8, rng.uniform(7, 16)), grain=0.15)
            scene.add_box((x + 6, tree, 0), (0.25, 0.25, 6))
            scene.add_box((x + 6, tree, 3.5), rng.uniform(2.5, 5, 3), rng.uniform(0, 3), clutter=0, grain=0.7)
            if rng.random() < 0.6:
                scene.add_box((x, road_centre(x) + side * 5, 0), (4.2, 1.8, 1.5), clutter=3)
    return scene


def hall(rng: Generator) -> Scene:
    """A bare hall of 30 by 16 m, with pillars and crates on both sides of the x axis."""
    scene = Scene(rng, texel=0.015, feature=1.0, clutter=0.35)
    scene.add_box((12, 0, 0), (30, 16, 6), hollow=True)
    scene.add((-3, -8, 0), 30 * X, 16 * Y, clutter=0.3)
    for x in range(3, 27, 4):
        for side in (-1, 1):
            scene.add_box((x, 4.5 * side, 0), (0.4, 0.4, 6))
            scene.add_box((x + 2, side * rng.uniform(2, 6), 0), rng.uniform(0.6, 1.5, 3), rng.uniform(0, 3), clutter=4)
    return scene


def corridor(rng: Generator) -> Scene:
    """32 m along the x axis and 2.2 m wide, with plain walls, a few posters, and a door every 4 m."""
    scene = Scene(rng, texel=0.008, feature=0.5, clutter=0.2)
    scene.add_box((14, 0, 0), (32, 2.2, 2.6), hollow=True, grain=0.03)
    scene.add((-2, -1.1, 0), 32 * X, 2.2 * Y, clutter=0.3)
    for x in range(1, 30, 2):
        scene.add_box((x, 1.1 if x % 4 == 1 else -1.1, 0), (0.9, 0.1, 2.05), clutter=2)
    return scene


def town(rng: Generator) -> Scene:
    """160 by 100 m of ground with low houses, to be seen from the air."""
    scene = Scene(rng, texel=0.06, feature=3.0, clutter=0.8)
    scene.add((-40, -50, 0), 160 * X, 100 * Y, grain=0.15)
    for x, y in rng.uniform((-20, -35), (100, 35), (30, 2)):
        scene.add_box((x, y, 0), rng.uniform((4, 4, 2), (10, 10, 7)), rng.uniform(0, 3))
    return scene


def paving(rng: Generator) -> Scene:
    """16 by 6 m of 12 cm stones, which differ only a little in shade, between dark joints."""
    scene, stone_px, joint_px = Scene(rng, texel=0.005, feature=1.0, clutter=0), 24, 3
    scene.add((-3, -3, 0), 16 * X, 6 * Y)
    row, column = np.ogrid[: scene.textures[0].shape[0], : scene.textures[0].shape[1]]
    shades = rng.normal(160, 6, (row.size // stone_px + 1, column.size // stone_px + 1)).astype(np.uint8)
    joints = (row % stone_px < joint_px) | (column % stone_px < joint_px)
    scene.textures[0] = np.where(joints, np.uint8(60), shades[row // stone_px, column // stone_px])
    return scene


def road_centre(x: Array | float) -> Array:
    """The road's y at x."""
    return 5 * np.sin(np.asarray(x) / 18)
