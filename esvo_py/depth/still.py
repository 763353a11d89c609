"""Block matching from a still rig. Whatever makes events is moving, so there is no map: depth is where events are."""

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Poses
from esvo_py.depth.shared import at_events, pixels_of
from esvo_py.mapping import matching
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

LONGEST_DECAY_S = 0.04  # a mostly quiet image gets a long decay, whose trails would match anywhere along their length
BLUR_PX, PATCH_HALF_PX = 0.4, 9
LEAST_SCORE, LEAST_MARGIN = 0.3, 0.03
MOST_MATCHES = 1500
REACH = 0.2  # in focal lengths
SAME_THING_PX = 3.0
DOUBT_PX = 5.0  # how far a match may be moved, times what its score lacks of 1


class Still:
    """Gives a depth to the pixels that fired in a frame's last slice. Nothing is kept from earlier frames."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified = rectified

    def step(self, frame: Frame, poses: Poses) -> DepthImage:
        """Matches a bounded sample of the fresh events."""
        _, pixels = pixels_of(frame.slices[-1].left, self._rectified.size)
        pixels = pixels[:: len(pixels) // MOST_MATCHES + 1]
        border = PATCH_HALF_PX + 1  # so that things are matched as they enter the view
        left, right = (np.pad(_sharpened(surface, frame.decay_s), border) for surface in (frame.left, frame.right))
        widest = matching.widest_disparity(self._rectified.size[0])
        disparity, score, margin = matching.match(left, right, pixels + border, -1, widest, 0, PATCH_HALF_PX).T
        clear = (score > LEAST_SCORE) & (margin > LEAST_MARGIN)
        found = np.array([*pixels[clear].T, disparity[clear]], np.float32)
        doubt = DOUBT_PX * (1 - score[clear])
        pull = pull_of_neighbours(found, REACH * self._rectified.K[0, 0])
        steadied = disparity[clear] + np.clip(pull, -doubt, doubt)
        return at_events(frame, pixels[clear], steadied, self._rectified, PATCH_HALF_PX, 1)


def _sharpened(surface: Array, decay_s: float) -> Array:
    levels = np.arange(256).astype(np.int8) / 127
    table = 127 * np.sign(levels) * np.minimum(np.abs(levels), 1) ** max(decay_s / LONGEST_DECAY_S, 1)
    return cv2.GaussianBlur(cv2.LUT(surface.view(np.uint8), table.astype(np.float32)), (0, 0), BLUR_PX).astype(np.int8)


@kernel
def pull_of_neighbours(found: Array, reach_px: float) -> Array:
    """For matches (3, n) of u, v and disparity: how far from each lies the mean of those near it in all three."""
    pull, scale, zero = np.empty(found.shape[1], np.float32), np.float32(reach_px**-2), np.float32(0)
    for k in range(len(pull)):
        total = weights = zero
        for i in range(len(pull)):
            du, dv, difference = found[0, i] - found[0, k], found[1, i] - found[1, k], found[2, i] - found[2, k]
            weight = max(np.float32(1) - (du * du + dv * dv) * scale, zero)
            weight = weight if abs(difference) < np.float32(SAME_THING_PX) else zero
            total, weights = total + weight * difference, weights + weight
        pull[k] = total / weights
    return pull
