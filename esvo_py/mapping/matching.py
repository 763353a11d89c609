"""Block matching of two time surfaces by zero-mean normalised cross-correlation (ZNCC)."""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import inline, kernel
from esvo_py.numerics.lanes import LANE_NUMBERS, WIDTH, converted, greatest, load, store, where

# Columns of `match`'s result.
DISPARITY, SCORE, MARGIN = range(3)
NO_MATCH, HOPELESS = -1.0, 0.25  # scores; one under HOPELESS is not worth matching back
STEP = 2 * WIDTH  # places that are correlated together


def widest_disparity(width: int) -> int:
    """Nearer things than this leave too little common view to match."""
    return width // 5


def match(
    left: Array,
    right: Array,
    pixels: Array,
    lowest: int,
    highest: int,
    row_shift: int,
    half: int,
    least_score: float = HOPELESS,
) -> Array:
    """For each left (u, v): sub-pixel disparity, its score, and its margin over the next peak. `half` is 3 or more.

    The score is NO_MATCH at the image's border, at the ends of the range, under `least_score`, and where matching back
    leads elsewhere.
    """
    left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
    return _match(left, right, pixels, (lowest, highest), row_shift, half, least_score)


@kernel
def workspace(half: int, places: int) -> tuple[Array, Array, Array, Array]:
    """For `correlate`: a patch, the strip that it slides along, that strip's column sums, and the scores."""
    side, columns = 2 * half + 1, places + 2 * half + 2 * STEP
    patch, strip = np.zeros((side, side), np.float32), np.zeros((side, columns), np.float32)
    return patch, strip, np.zeros((2, columns), np.float32), np.zeros(columns, np.float32)


@kernel
def correlate(a: Array, b: Array, u: int, v: int, first: int, v_b: int, places: int, work: tuple[Array, ...]) -> int:
    """ZNCC of the patch of `a` at (u, v) with so many patches of `b`: at (first, v_b), (first + 1, v_b) and so on.

    Leaves the scores in the workspace, and returns the index of the best.
    """
    patch, strip, sums, scores = work
    (side, columns), width, lane = strip.shape, a.shape[1], load(LANE_NUMBERS, 0)
    half, length = side // 2, places + side - 1
    patch_sum = patch_squares = 0
    for j in range(side):
        for i in range(side):
            value = int(np.int64(a[np.uint64(v - half + j), np.uint64(u - half + i)]))
            patch[j, i], patch_sum, patch_squares = value, patch_sum + value, patch_squares + value * value
    for start in range(0, length, WIDTH):
        k, column_sum, column_squares = min(start, length - WIDTH), 0.0, 0.0
        for j in range(side):
            values = converted(load(b, (v_b - half + j) * width + first - half + k), np.float32)
            store(strip, j * columns + k, values)
            column_sum, column_squares = column_sum + values, column_squares + values * values
        store(sums, k, column_sum)
        store(sums, columns + k, column_squares)
    for k in range(0, places, STEP):  # two sets of Lanes, so that one's sum need not wait for the other's
        near = far = 0.0
        for j in range(side):
            row_near = row_far = 0.0
            for i in range(side):
                row_near += patch[j, i] * load(strip, j * columns + k + i)
                row_far += patch[j, i] * load(strip, j * columns + k + i + WIDTH)
            near, far = near + row_near, far + row_far
        store(scores, k, near)
        store(scores, k + WIDTH, far)
    share, peaks, best = 1 / side**2, NO_MATCH, 0
    energy = patch_squares - patch_sum * patch_sum * share
    for k in range(0, places, WIDTH):
        box = squares = 0.0
        for i in range(side):
            box, squares = box + load(sums, k + i), squares + load(sums, columns + k + i)
        spread = max(squares - box * box * share, 1)
        score = (load(scores, k) - patch_sum * share * box) / math.sqrt(energy * spread + 1)
        store(scores, k, score)
        better = (score > peaks) & (k + lane < places)
        peaks, best = where(better, score, peaks), where(better, k + lane, best)
    return -greatest(where(peaks >= greatest(peaks), 0 - best, -places))  # the first of equals


@inline
def _next_peak(scores: Array, places: int, best: int) -> float:
    """The highest local maximum but the `best`, or 0."""
    rival = 0.0
    for k in range(1, places - 1, WIDTH):
        score, index = load(scores, k), k + load(LANE_NUMBERS, 0)
        is_peak = (score >= max(load(scores, k - 1), load(scores, k + 1))) & (index != best) & (index < places - 1)
        rival = max(rival, where(is_peak, score, 0))
    return greatest(rival)


@kernel
def _match(
    left: Array, right: Array, pixels: Array, disparities: tuple[int, int], row_shift: int, half: int, least: float
) -> Array:
    (height, width), (lowest, highest) = left.shape, disparities
    found, work = np.full((len(pixels), 3), NO_MATCH, np.float32), workspace(half, highest - lowest + 1)
    scores = work[3]
    for p in range(len(pixels)):
        u, v = int(pixels[p, 0]), int(pixels[p, 1])
        first, last = max(u - highest, half), min(u - lowest, width - 1 - half)
        rows_fit = half <= min(v, v + row_shift) and max(v, v + row_shift) < height - half
        if not (rows_fit and half <= u < width - half and last - first >= 2):
            continue
        best = correlate(left, right, u, v, first, v + row_shift, last - first + 1, work)
        if best == 0 or best == last - first or scores[best] < least:
            continue
        before, peak, after = scores[best - 1], scores[best], scores[best + 1]
        rival, u_right = _next_peak(scores, last - first + 1, best), first + best
        first, last = max(u_right + lowest, half), min(u_right + highest, width - 1 - half)
        if abs(first + correlate(right, left, u_right, v + row_shift, first, v, last - first + 1, work) - u) <= 1:
            found[p, DISPARITY] = u - u_right - (after - before) / (2 * (2 * peak - before - after) + 1e-9)
            found[p, SCORE], found[p, MARGIN] = peak, peak - rival
    return found
