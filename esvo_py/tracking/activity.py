"""Tells a resting camera's own motion, which stirs the whole view, from a passer-by, who stirs a part of it."""

from dataclasses import replace

import numpy as np

from esvo_py.data import Array, Slice

TILES = 8  # a side; a passer-by fills a few
MEMORY = 0.9  # from slice to slice, so about 0.1 s
BUSY, BUSY_EVENTS = 2.0, 6.0  # a tile is busy above this multiple of the usual count, plus these events
WIDESPREAD = 0.6  # of the image: more than passers-by usually fill


class Activity:
    """How many events each tile of both images has had lately."""

    def __init__(self, size: tuple[int, int]) -> None:
        self._tiles_per_px = TILES / np.array(size, np.float32)
        self._counts = np.zeros((2, TILES * TILES))

    def calm_part(self, piece: Slice, edge_pixels: Array) -> Slice:
        """Counts the slice, and returns it without the tiles that are far busier than those of most edges."""
        homes, kept = self._tiles(edge_pixels), []
        for counts, events in zip(self._counts, (piece.left, piece.right)):
            tiles = self._tiles(events)
            counts[:] = MEMORY * counts + np.bincount(tiles, minlength=len(counts))
            kept.append(events[counts[tiles] < BUSY * np.median(counts[homes]) + BUSY_EVENTS])
        return replace(piece, left=kept[0], right=kept[1])

    @property
    def widespread(self) -> bool:
        """Whether most tiles have their share of the events that noise does not explain."""
        excess = self._counts[0] - np.percentile(self._counts[0], 15)
        return bool(np.mean(excess > 0.15 * excess.mean()) > WIDESPREAD)

    def _tiles(self, pixels: Array) -> Array:
        column, row = (pixels[:, :2] * self._tiles_per_px).astype(int).clip(0, TILES - 1).T
        return row * TILES + column
