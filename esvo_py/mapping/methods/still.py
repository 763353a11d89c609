"""Block matching from a still rig. Whatever makes events is moving, so there is no map: depth is where events are."""

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame
from esvo_py.jit import kernel
from esvo_py.mapping import matching
from esvo_py.mapping.methods import Poses
from esvo_py.mapping.methods.shared import at_events, pixels_of
from esvo_py.rig import Rectified

LONGEST_DECAY_S = 0.025  # a mostly quiet image gets a long decay, whose trails would match anywhere along their length
BLUR_PX, PATCH_HALF_PX = 0.8, 9
LEAST_SCORE, LEAST_MARGIN = 0.45, 0.03
MOST_MATCHES, KEPT_MATCHES = 1500, 100
MEMORY_S = 2.0  # how long a match helps to steady later ones; its weight falls linearly
REACH = 0.2  # in focal lengths
SAME_THING_PX = 3.0
DOUBT_PX = 5.0  # how far a match may be moved, times what its score lacks of 1


class Still:
    """Gives a depth to the pixels that fired in a frame's last slice."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified = rectified
        self._recent = np.empty((0, 4), np.float32)  # u, v, disparity, weight
        self._t_us = 0

    def step(self, frame: Frame, poses: Poses) -> DepthImage:
        """Matches a bounded sample of the fresh events."""
        _, pixels = pixels_of(frame.slices[-1].left, self._rectified.size)
        pixels = pixels[:: len(pixels) // MOST_MATCHES + 1]
        border = PATCH_HALF_PX + 1  # so that things are matched as they enter the view
        left, right = (np.pad(_sharpened(surface, frame.decay_s), border) for surface in (frame.left, frame.right))
        widest = matching.widest_disparity(self._rectified.size[0])
        disparity, score, margin = matching.match(left, right, pixels + border, -1, widest, 0, PATCH_HALF_PX).T
        clear = (score > LEAST_SCORE) & (margin > LEAST_MARGIN)
        found = np.column_stack([pixels, disparity, np.ones_like(score)])[clear].astype(np.float32)

        self._recent[:, 3] -= (frame.t_us - self._t_us) * 1e-6 / MEMORY_S
        self._recent = np.concatenate([self._recent[self._recent[:, 3] > 0], found[:: len(found) // KEPT_MATCHES + 1]])
        self._t_us = frame.t_us
        doubt = DOUBT_PX * (1 - score[clear])
        pull = pull_of_neighbours(found, self._recent.T.copy(), REACH * self._rectified.K[0, 0])
        steadied = disparity[clear] + np.clip(pull, -doubt, doubt)
        return at_events(frame, pixels[clear], steadied, self._rectified, PATCH_HALF_PX, 1)


def _sharpened(surface: Array, decay_s: float) -> Array:
    levels = np.arange(256).astype(np.int8) / 127
    table = 127 * np.sign(levels) * np.minimum(np.abs(levels), 1) ** max(decay_s / LONGEST_DECAY_S, 1)
    return cv2.GaussianBlur(cv2.LUT(surface.view(np.uint8), table.astype(np.float32)), (0, 0), BLUR_PX).astype(np.int8)


@kernel
def pull_of_neighbours(found: Array, recent: Array, reach_px: float) -> Array:
    """How far the mean of the recent matches (4, n) that are near in place and disparity lies from each new one."""
    pull, scale, zero = np.empty(len(found), np.float32), np.float32(reach_px**-2), np.float32(0)
    for k in range(len(found)):
        total, weights = zero, np.float32(1e-6)
        for i in range(recent.shape[1]):
            du, dv, difference = recent[0, i] - found[k, 0], recent[1, i] - found[k, 1], recent[2, i] - found[k, 2]
            weight = recent[3, i] * max(np.float32(1) - (du * du + dv * dv) * scale, zero)
            weight = weight if abs(difference) < np.float32(SAME_THING_PX) else zero
            total, weights = total + weight * difference, weights + weight
        pull[k] = total / weights
    return pull
