"""A bag with grey frames: a still rig before a wall on which hardly anything moves."""

import cv2
import numpy as np

from esvo_py.data import EVENT, LEFT, RIGHT, Grey
from esvo_py.io.bag_writer import BagWriter
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Camera, Rig

START_US = 1_700_000_000_000_000


def side_by_side(size=(160, 128), focal=150.0):
    K = np.array([[focal, 0, (size[0] - 1) / 2], [0, focal, (size[1] - 1) / 2], [0, 0, 1]])
    camera = Camera(size, K, "radtan", np.zeros(4))
    return Rig(camera, camera, transform(np.eye(3), np.array([-0.1, 0, 0])))


def wall(size, disparity, grain=3):
    """What the left and the right camera see of it."""
    rng, (width, height) = np.random.default_rng(0), size
    coarse = rng.integers(40, 220, (height // grain, (width + disparity) // grain), np.uint8)
    image = cv2.resize(coarse, (width + disparity, height), interpolation=cv2.INTER_CUBIC)
    return image[:, :width].copy(), image[:, disparity:].copy()


def write_bag(path, disparity, ros1=False, late_us=0, seconds=0.6):
    """Each camera has one event every 10 ms, and a frame every 20 ms, which is stamped `late_us` too late."""
    rig, rng = side_by_side(), np.random.default_rng(0)
    with BagWriter(path, ros1) as bag:
        bag.camchain(START_US, rig)
        for t_us in range(START_US, START_US + round(seconds * 1e6), 10_000):
            for side, image in zip((LEFT, RIGHT), wall(rig.left.size, disparity)):
                bag.events(side, t_us, rig.left.size, np.array([(t_us, *rng.integers(128, size=2), 1)], EVENT))
                if t_us % 20_000 == 0:
                    bag.grey(Grey(t_us + late_us * side, side, image))
    return rig
