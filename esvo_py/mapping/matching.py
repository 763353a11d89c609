"""Block matching of two time surfaces by zero-mean normalised cross-correlation (ZNCC)."""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel

# Columns of `match`'s result.
DISPARITY, SCORE, MARGIN = range(3)
NO_MATCH, HOPELESS = -1.0, 0.25  # scores; one under HOPELESS is not worth matching back


def widest_disparity(width: int) -> int:
    """Nearer things than this leave too little common view to match."""
    return width // 5


@kernel
def correlate(a: Array, b: Array, u: int, v: int, first: int, v_b: int, taps: tuple[int, ...], scores: Array) -> None:
    """ZNCC of the patch of `a` at (u, v) with the patches of `b` at (first, v_b), (first + 1, v_b) and so on.

    A patch's side is the length of `taps`. The compiler knows a tuple's length, and unrolls the loops over it.
    """
    n, side, half, f32 = len(scores), len(taps), len(taps) // 2, np.float32
    work = np.zeros((3, n + side), np.float32)
    total = energy = f32(0)
    for j in range(side):
        weights, row = a[v - half + j, u - half :], b[v_b - half + j, first - half :]
        for i in range(side):
            total, energy = total + f32(weights[i]), energy + f32(weights[i]) * f32(weights[i])
        for k in range(n):
            product = work[0, k]
            for i in range(side):
                product += f32(weights[i]) * f32(row[k + i])
            work[0, k] = product
        for k in range(n + side - 1):
            work[1, k] += f32(row[k])
            work[2, k] += f32(row[k]) * f32(row[k])
    share = f32(1 / side**2)
    energy -= total * total * share
    for k in range(n):
        box = squares = f32(0)
        for i in range(side):
            box, squares = box + work[1, k + i], squares + work[2, k + i]
        spread = max(squares - box * box * share, f32(1))
        scores[k] = (work[0, k] - total * box * share) / np.sqrt(energy * spread + f32(1))


def match(left: Array, right: Array, pixels: Array, lowest: int, highest: int, row_shift: int, half: int) -> Array:
    """For each left (u, v): sub-pixel disparity, its score, and its margin over the next peak.

    The score is NO_MATCH at the image's border, at the ends of the range, and where matching back leads elsewhere.
    """
    return _match(left, right, pixels, lowest, highest, row_shift, (0,) * (2 * half + 1))


@kernel
def _match(
    left: Array, right: Array, pixels: Array, lowest: int, highest: int, row_shift: int, taps: tuple[int, ...]
) -> Array:
    half = len(taps) // 2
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
        correlate(left, right, u, v, first, v + row_shift, taps, scores)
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
        correlate(right, left, u_right, v + row_shift, first, v, taps, scores)
        if abs(first + np.argmax(scores) - u) <= 1:
            found[p, DISPARITY] = u - u_right - (after - before) / (2 * (2 * peak - before - after) + 1e-9)
            found[p, SCORE], found[p, MARGIN] = peak, peak - rival
    return found
