"""Chooses and weighs the edges that give the pose, so that one moving thing cannot take it over.

Such a thing is usually near and fills a compact part of the image. Near landmarks have the most leverage on
translation, and a rich texture has the most landmarks, so left alone it would outvote the background.
"""

import numpy as np

from esvo_py.data import Array
from esvo_py.mapping.landmarks import PROVEN
from esvo_py.numerics import edges as e
from esvo_py.rig import Rectified

TILE = 0.1  # in focal lengths: about the width of a person 4 m away
NEAR, NEAREST = 1.3, 3.0  # times the background's inverse depth: where the weight starts and stops falling
BACKGROUND_SHARE = 0.33  # of the image's area lies at least as far away as the background
POWER = 3  # leverage grows with the square of the inverse depth; this more than undoes it
FAR_DISPARITY_PX = 3.0  # the background counts as no further than this, or nothing would be left to measure translation
MOST_EDGES = 700  # that the tracker gets; more cost time and gain no accuracy


def surest(edges: Array, left_out: Array) -> Array:
    """The indices, in order, of the edges for the tracker."""
    clear = np.flatnonzero(~left_out)
    if len(clear) <= MOST_EDGES:
        return clear
    # The newest edges are all that covers a part of the scene just come into view, so luck has a part too.
    luck = (np.arange(1, len(clear) + 1) * 40503 & 65535).astype(np.float32)  # by the golden ratio, so evenly spread
    doubt = luck * (edges["variance"][clear] + np.float32(0.1))
    return clear[doubt < np.partition(doubt, MOST_EDGES)[MOST_EDGES]]


def pose_weights(edges: Array, confirmed: Array, rectified: Rectified) -> Array:
    """Each edge's weight on the pose: less in a crowd, much less if nearer than the background, and less while new."""
    if not len(edges):
        return np.empty(0)
    column, row = (e.rays(edges) / TILE + 32).clip(0, 63).astype(int).T
    tiles = 64 * row + column
    counts, sums = np.bincount(tiles), np.bincount(tiles, edges["rho"])
    used = counts > 0
    by_area = np.sort(sums[used] / counts[used])
    background = max(by_area[int(BACKGROUND_SHARE * len(by_area))], FAR_DISPARITY_PX / rectified.focal_times_baseline)
    nearness = (edges["rho"] / (NEAR * background)).clip(1, NEAREST)
    crowding = np.maximum(counts[tiles] / (2 * np.median(counts[used])), 1)
    return 1 / (crowding * nearness ** np.where(confirmed < PROVEN, POWER + 2, POWER))
