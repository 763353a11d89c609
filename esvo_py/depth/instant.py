"""Instantaneous stereo: depth at whatever fires now, from one pair of time surfaces. It needs no pose and no map.

The left image is cut into cells, and every cell that has just fired is correlated with the whole of its row in the
right image, so the search reaches as near as the two views overlap.
"""

import cv2
import numpy as np

from esvo_py.data import Array, Frame
from esvo_py.depth.correlation import FAINTEST, correlate, padded
from esvo_py.depth.fusion import DepthFilter
from esvo_py.depth.shared import clear_peak, fresh_events, grown, spread
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

COLUMNS, SMALLEST_CELL_PX = 64, 6  # of cells; a window of 3 by 3 smaller ones holds too few events
LONGEST_DECAY_S = 0.025  # a mostly quiet image gets a long decay, whose trails would match anywhere along their length
BLUR_PX = 0.5  # lets thin edges correlate at disparities between whole pixels
NOISE_ENERGY = 0.1  # in brightness to the fourth power: keeps a window with one or two events from scoring high

# Scores are correlations, up to 1. They may be low, because `pool` removes what the neighbours do not confirm.
SUPPORT_CELLS = 5.0  # how far a disparity's good scores spread, to decide between a cell's rival peaks
SUPPORT_WEIGHT = 1.5  # the best supported disparity's score is raised by this multiple of itself
LEAST_SCORE = 0.2  # chance reaches about this in a window of a few dozen events
MOST_RIVALRY = 0.9  # of the best peak, which the second best must stay below
LEFT_RIGHT_MARGIN = 0.3  # a match fails if another left cell scores this much higher at the same right column
POOL_CELLS, SAME_THING_PX = 8, 3.0  # matches this near in place and in disparity are taken as one thing
LEAST_EVIDENCE = 2.0  # summed scores of a thing's cells; and as much again for each cell's width of disparity
AMPLE_EVIDENCE = 40.0  # what two outlines across the whole pool give; no more is asked, however near the thing
FINEST_SIGMA_PX, SIGMA_PX = 0.15, 2.5  # a match's sigma is the first, plus the second times what its score lacks of 1
MOST_PULL_SIGMAS = 1.5  # how far its neighbours may move a match

SPEED_M_S = 0.2  # one sigma of a thing's speed along the line of sight; the gate and the tails admit several times this
DRIFT_PX2_S = 0.2  # lets far things, whose disparity speed hardly changes, be measured afresh within a second
REACH_CELLS = 2  # how far a thing is followed across the image from one call to the next


class InstantStereo:
    """Remembers the last call's cells, and no more, to steady the next call's."""

    def __init__(self, rectified: Rectified) -> None:
        width, height = self._size = rectified.size
        self.cell_px = cell = max(round(width / COLUMNS), SMALLEST_CELL_PX)
        self.grid = -(-height // cell), -(-width // cell)
        to_grid = np.array([[1, 0, (1 - cell) / 2], [0, 1, (1 - cell) / 2], [0, 0, cell]]) / cell
        self.K = to_grid @ rectified.K
        self._filter = DepthFilter(self.grid, self.K, rectified.focal_times_baseline, DRIFT_PX2_S, SPEED_M_S)

    def match(self, frame: Frame, T_world_rect: Array) -> Array:
        """An ESTIMATE for each cell."""
        left, right = (self._brightness(surface, frame.decay_s) for surface in (frame.left, frame.right))
        active = np.zeros(self.grid, np.uint8)
        u, v = fresh_events(frame, self._size)[1].T
        active[v // self.cell_px, u // self.cell_px] = 1
        scores = correlate(left, right, grown(active, 1), self.cell_px, left.shape[1], NOISE_ENERGY)
        support = np.square(np.maximum(scores, 0))
        spread(support, np.full(self.grid, np.exp(-1 / SUPPORT_CELLS), np.float32))
        disparity, score = best_matches(scores, support, self.cell_px)
        self._filter.predict(frame.t_us, T_world_rect)
        self._filter.update(*pool(disparity, score, self.cell_px), REACH_CELLS)
        return self._filter.estimates

    def _brightness(self, surface: Array, decay_s: float) -> Array:
        """The surface from -1 to 1, with a decay of at most LONGEST_DECAY_S, padded to whole cells."""
        levels = np.arange(256).astype(np.int8) / 127
        table = np.sign(levels) * np.minimum(np.abs(levels), 1) ** max(decay_s / LONGEST_DECAY_S, 1)
        table[np.abs(table) < FAINTEST] = 0
        image = cv2.GaussianBlur(cv2.LUT(surface.view(np.uint8), table.astype(np.float32)), (0, 0), BLUR_PX)
        return padded(image, self.cell_px)


@kernel
def best_matches(scores: Array, support: Array, cell: int) -> tuple[Array, Array]:
    """Each cell's disparity and its score. NaN where it is weak, has a rival, or fails the left-right check."""
    rows, columns, width = scores.shape
    disparity, best_score = np.full((rows, columns), np.nan, np.float32), np.zeros((rows, columns), np.float32)
    total, claims = np.empty(width, np.float32), np.zeros(width, np.float32)
    for row in range(rows):
        claims[:] = 0  # for each right column, from right to left: the best score of any left cell
        for column in range(columns):
            count, score = (column + 1) * cell, scores[row, column]
            for d in range(count):
                claims[np.uint64(width - count + d)] = max(claims[np.uint64(width - count + d)], score[d])
        for column in range(columns):
            count, score, near = (column + 1) * cell, scores[row, column], support[row, column]
            if score[:count].max() < LEAST_SCORE:
                continue
            gain = np.float32(SUPPORT_WEIGHT / near[:count].max())
            for d in range(count):
                total[d] = score[d] * (1 + gain * near[d])
            peak = clear_peak(total[: count - cell // 2], 0.0, MOST_RIVALRY)  # the cell's middle stays in the image
            if peak > 0 and score[round(peak)] > max(
                LEAST_SCORE, claims[width - count + round(peak)] - LEFT_RIGHT_MARGIN
            ):
                disparity[row, column], best_score[row, column] = peak, score[round(peak)]
    return disparity, best_score


@kernel
def pool(disparity: Array, score: Array, cell: int) -> tuple[Array, Array]:
    """Steadies each match by those near it in place and disparity. Returns disparities and their variances.

    A match with few such neighbours is false far more often than it is a thing. The nearer it claims to be, the
    larger a thing would look and the more harm a false one does, so the more neighbours it needs.
    """
    rows, columns = disparity.shape
    pooled, variance = np.zeros_like(disparity), np.zeros_like(disparity)
    for row in range(rows):
        for column in range(columns):
            own, evidence, offset = disparity[row, column], 0.0, 0.0
            if not own > 0:
                continue
            for j in range(max(row - POOL_CELLS, 0), min(row + POOL_CELLS + 1, rows)):
                for i in range(max(column - POOL_CELLS, 0), min(column + POOL_CELLS + 1, columns)):
                    if abs(disparity[j, i] - own) < SAME_THING_PX:
                        evidence += score[j, i]
                        offset += score[j, i] * (disparity[j, i] - own)
            if evidence > min(LEAST_EVIDENCE * (1 + own / cell), AMPLE_EVIDENCE):
                sigma = FINEST_SIGMA_PX + SIGMA_PX * (1 - score[row, column])
                pooled[row, column] = own + min(
                    max(offset / evidence, -MOST_PULL_SIGMAS * sigma), MOST_PULL_SIGMAS * sigma
                )
                variance[row, column] = sigma * sigma
    return pooled, variance
