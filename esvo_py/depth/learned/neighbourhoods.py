"""What the ray network reads: each cell's neighbourhood in the volume of ray density, around its best plane."""

import numpy as np

from esvo_py.data import Array
from esvo_py.depth.shared import PEAK_HALF_WIDTH
from esvo_py.numerics.jit import kernel

REACH_CELLS, REACH_PLANES = 3, 4  # 28 px across, and 2 px of disparity to either side
SUMMARY = 4  # numbers about the cell itself
FEATURES = (2 * REACH_CELLS + 1) ** 2 * (2 * (2 * REACH_PLANES + 1) + 1) + SUMMARY


@kernel
def neighbourhoods(volume: Array, smooth: Array, best: Array, cells: Array) -> Array:
    """FEATURES for each of the cells (n, 2), given as row and column.

    `volume` is (rows, columns, planes, 2): the root of the fused focus and of the left camera's. `smooth` is the fused
    focus, blurred across cells, and `best` its best plane. All is relative to the cell's own peak.
    """
    rows, columns, planes, _ = volume.shape
    features = np.zeros((len(cells), FEATURES), np.float32)
    for n in range(len(cells)):
        row, column = cells[n]
        scores, plane, own = smooth[row, column], best[row, column], features[n]
        peak, rival = scores[plane] + np.float32(1e-9), np.float32(0)
        for k in range(1, planes - 1):
            if abs(k - plane) > PEAK_HALF_WIDTH and scores[k] >= max(scores[k - 1], scores[k + 1]):
                rival = max(rival, scores[k])
        own[0], own[1], own[2], own[3] = np.log(peak) / 2, 4 * rival / peak, 8 * scores.mean() / peak, plane / 40
        at, gain = SUMMARY, 1 / np.sqrt(peak)
        for y in range(row - REACH_CELLS, row + REACH_CELLS + 1):
            for x in range(column - REACH_CELLS, column + REACH_CELLS + 1):
                if 0 <= y < rows and 0 <= x < columns:
                    for k in range(2 * REACH_PLANES + 1):
                        there = min(max(plane - REACH_PLANES + k, 0), planes - 1)
                        for kind in range(2):
                            own[at + 2 * k + kind] = min(volume[y, x, there, kind] * gain, 6)
                    apart = (best[y, x] - plane) / 8
                    strength = min(smooth[y, x, best[y, x]] / peak, 1)
                    own[at + 4 * REACH_PLANES + 2] = strength * min(max(apart, -1), 1)
                at += 4 * REACH_PLANES + 3
    return features
