"""The matching cost of two signed event images, for square cells of the left one, and its semi-global aggregation."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel

FAINTEST = 0.03  # of full brightness: fainter pixels add nothing to a correlation, and are skipped


def padded(image: Array, cell: int) -> Array:
    """The image with zeros below and to the right, up to whole cells."""
    return np.pad(image, [(0, -side % cell) for side in image.shape])


@kernel
def correlate(left: Array, right: Array, active: Array, cell: int, disparities: int, noise: float) -> Array:
    """Normalised cross-correlation (rows, columns, disparities), over a window of 3 by 3 cells around each active one.

    The images are `padded`, and lie within -1 to 1. `noise` is added to the product of the two windows' energies, so
    that a few stray events do not score high. The score is 0 where the cell would leave the right image.
    """
    (rows, columns), width = active.shape, left.shape[1]
    products = np.zeros((rows + 2, columns + 2, disparities), np.float32)  # with a border of empty cells
    left_energy = np.zeros((rows + 2, columns + 2), np.float32)
    right_energy = np.zeros((rows + 2, width + 4 * cell), np.float32)  # of columns, from right to left
    for v in range(rows * cell):
        mirrored, energy = right[v, ::-1].copy(), right_energy[v // cell + 1, cell + 1 :]  # so that loops run forwards
        for k in range(width):
            energy[k] += mirrored[k] * mirrored[k]
        for u in range(width):
            value = left[v, u]
            if abs(value) > FAINTEST:
                sums, candidates = products[v // cell + 1, u // cell + 1], mirrored[width - 1 - u :]
                left_energy[v // cell + 1, u // cell + 1] += value * value
                for d in range(min(u + 1, disparities)):
                    sums[d] += value * candidates[d]

    scores = np.zeros((rows, columns, disparities), np.float32)
    running, windows = np.empty(width + 4 * cell), np.empty(width + cell, np.float32)
    for row in range(rows):
        total = 0.0
        for k in range(len(running)):  # as a loop, because NumPy's sums take seconds to compile
            total += right_energy[row, k] + right_energy[row + 1, k] + right_energy[row + 2, k]
            running[k] = total
        for k in range(len(windows)):
            windows[k] = running[k + 3 * cell] - running[k]
        for column in range(columns):
            own = np.float32(0)
            for j in range(3):
                for i in range(3):
                    own += left_energy[row + j, column + i]
            if own == 0 or not active[row, column]:
                continue
            end = (column + 1) * cell
            count, score, theirs = min(end, disparities), scores[row, column], windows[width - end :]
            for j in range(row, row + 3):
                a, b, c = products[j, column], products[j, column + 1], products[j, column + 2]
                for d in range(count):
                    score[d] += a[d] + b[d] + c[d]
            for d in range(count):
                score[d] /= np.sqrt(own * theirs[d] + np.float32(noise))
    return scores


@kernel
def aggregate(scores: Array, step_penalty: float, jump_penalty: float) -> Array:
    """Semi-global matching along four paths, with scores in place of costs: the sums of the best paths' scores.

    Scores must not be negative. A path pays `step_penalty` to change its disparity by one, and `jump_penalty` for more.
    """
    rows, columns, count = scores.shape
    total, step, jump = np.zeros_like(scores), np.float32(step_penalty), np.float32(-jump_penalty)
    # For each line, the scores of the paths that end at the last cell, less their best. The ends stay out of reach.
    paths, new = np.empty((max(rows, columns), count + 2), np.float32), np.empty(count, np.float32)
    for vertical in (False, True):
        for backwards in (False, True):
            paths[:], paths[:, 0], paths[:, -1] = 0, -1e9, -1e9
            for j in range(rows):
                for i in range(columns):
                    row, column = (rows - 1 - j, columns - 1 - i) if backwards else (j, i)
                    path, score, sums = paths[column if vertical else row], scores[row, column], total[row, column]
                    for d in range(count):
                        new[d] = score[d] + max(max(path[d + 1], jump), max(path[d], path[d + 2]) - step)
                    # The best is never negative, so the bits can be compared as integers, which vectorises.
                    top = np.int32(0)
                    for bits in new.view(np.int32):
                        top = max(top, bits)
                    best = np.int32(top).view(np.float32)
                    for d in range(count):
                        path[d + 1] = new[d] - best
                        sums[d] += new[d] - best
    return total
