"""Block matching of two time surfaces by zero-mean normalised cross-correlation (ZNCC)."""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.jit import kernel

# Columns of `match`'s result.
DISPARITY, SCORE, MARGIN = range(3)
NO_MATCH, HOPELESS = -1.0, 0.25  # scores


def widest_disparity(width: int) -> int:
    """Nearer things than this leave too little common view to match."""
    return width // 5


@kernel
def correlate(a: Array, b: Array, u: int, v: int, first: int, v_b: int, half: int, scores: Array) -> None:
    """ZNCC of the patch of `a` at (u, v) with the patches of `b` at (first, v_b), (first + 1, v_b) and so on."""
    n, side = len(scores), 2 * half + 1
    work = np.zeros((3, n + side), np.float32)
    row, sums, squares = work[0], work[1], work[2]
    scores[:] = 0
    total = energy = np.float32(0)
    for j in range(side):
        source = b[v_b - half + j, first - half :]
        for k in range(n + side - 1):
            value = np.float32(source[k])
            row[k] = value
            sums[k] += value
            squares[k] += value * value
        for i in range(side):
            weight = np.float32(a[v - half + j, u - half + i])
            total += weight
            energy += weight * weight
            if weight != 0:
                for k in range(n):
                    scores[k] += weight * row[np.uint64(k + i)]
    share = np.float32(1 / side**2)
    energy -= total * total * share
    box = box_squares = np.float32(0)
    for k in range(side - 1):
        box, box_squares = box + sums[k], box_squares + squares[k]
    for k in range(n):
        box, box_squares = box + sums[k + side - 1], box_squares + squares[k + side - 1]
        spread = max(box_squares - box * box * share, np.float32(1))
        scores[k] = (scores[k] - total * box * share) / math.sqrt(energy * spread + np.float32(1))
        box, box_squares = box - sums[k], box_squares - squares[k]


@kernel
def match(left: Array, right: Array, pixels: Array, lowest: int, highest: int, row_shift: int, half: int) -> Array:
    """For each left (u, v): sub-pixel disparity, its score, and its margin over the next peak.

    The score is NO_MATCH at the image's border, at the ends of the range, and where matching back leads elsewhere.
    """
    height, width = left.shape
    found = np.full((len(pixels), 3), NO_MATCH, np.float32)
    buffer = np.empty(highest - lowest + 1, np.float32)
    for p in range(len(pixels)):
        u, v = int(pixels[p, 0]), int(pixels[p, 1])
        first, last = max(u - highest, half), min(u - lowest, width - 1 - half)
        rows_fit = half <= min(v, v + row_shift) and max(v, v + row_shift) < height - half
        if not (rows_fit and half <= u < width - half and last - first >= 2):
            continue
        scores = buffer[: last - first + 1]
        correlate(left, right, u, v, first, v + row_shift, half, scores)
        best = int(np.argmax(scores))
        if best == 0 or best == last - first or scores[best] < HOPELESS:
            continue
        before, peak, after, rival = scores[best - 1], scores[best], scores[best + 1], np.float32(0)
        for k in range(1, len(scores) - 1):
            if k != best and scores[k] > rival and scores[k] >= max(scores[k - 1], scores[k + 1]):
                rival = scores[k]
        u_right = first + best
        first, last = max(u_right + lowest, half), min(u_right + highest, width - 1 - half)
        scores = buffer[: last - first + 1]
        correlate(right, left, u_right, v + row_shift, first, v, half, scores)
        if abs(first + np.argmax(scores) - u) <= 1:
            found[p, DISPARITY] = u - u_right - (after - before) / (2 * (2 * peak - before - after) + 1e-9)
            found[p, SCORE], found[p, MARGIN] = peak, peak - rival
    return found
