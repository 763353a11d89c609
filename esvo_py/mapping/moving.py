"""Finds the parts of the image whose events do not move with the world: people, vehicles, propellers.

The events of a static edge gather on its predicted line. Something that moves by itself sweeps its edges through the
whole gate, whatever landmarks lie there, so its events scatter as if they were uniform. That does not depend on the
pose being exactly right, because each landmark's mean residual is taken out first.
"""

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.edges import tiles_of
from esvo_py.numerics.jit import kernel

COLUMNS = 20  # of square tiles; a person 4 m away is about one wide
MEMORY = 0.5  # from frame to frame; a walker crosses a tile in two or three
STATIC_SCATTER = 0.4  # of the uniform scatter: what static edges show, until the image says otherwise
STATIC_QUANTILE = 0.25  # of the tiles; at least this share of the view is taken to be static
LEAST_EVENTS = 12.0  # in a tile; noise, which is uniform too, gives fewer
SIGMAS = 3.0  # by which a tile must exceed the static scatter


class MovingMask:
    """A coarse grid over the rectified left image, True where something moves."""

    def __init__(self, pinhole: Array) -> None:
        self._pinhole = pinhole
        self.mask = np.zeros((max(round(COLUMNS * pinhole[5] / pinhole[4]), 1), COLUMNS), bool)
        self._sums = np.zeros((*self.mask.shape, 2))  # degrees of freedom, and the scatter that they carry

    def update(self, edges: Array, sums: Array, gate_px: float) -> Array:
        """Takes EDGE records and one frame's EVENT_SUMS (2, n) of them. Returns which lie under the new mask."""
        tiles = tiles_of(edges, self.mask.shape, self._pinhole)
        self._sums *= MEMORY
        _add_scatter(tiles, sums, gate_px**2 / 3, self._sums.reshape(-1, 2))
        blurred = cv2.GaussianBlur(self._sums, (3, 3), 0)
        freedom, scatter = blurred[..., 0], blurred[..., 1]
        ratio, busy = scatter / (freedom + 1e-6), freedom > LEAST_EVENTS
        ratios = sorted(ratio[busy].tolist() + [STATIC_SCATTER] * 8)
        static = ratios[int(STATIC_QUANTILE * len(ratios))]
        self.mask = busy & (ratio > (1 + static) / 2)
        if self.mask.any():
            # The blur has averaged about four tiles' events, and one uniform event's scatter has a variance of 0.8.
            self.mask &= ratio - static > SIGMAS * np.sqrt(0.8 / (4 * freedom + 1e-6))
        return self.mask.take(tiles)

    def covers(self, edges: Array) -> Array:
        """Which of these EDGE records lie under the mask."""
        return self.mask.take(tiles_of(edges, self.mask.shape, self._pinhole))


@kernel
def _add_scatter(tiles: Array, sums: Array, uniform_variance: float, totals: Array) -> None:
    for side in range(2):
        for i in range(len(tiles)):
            count = max(sums[side, i].count, 1)
            totals[tiles[i], 0] += count - 1
            totals[tiles[i], 1] += (sums[side, i].rr - sums[side, i].r ** 2 / count) / uniform_variance
