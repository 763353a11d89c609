"""How well the two cameras agree at one moment, and what that says about a small offset between their clocks.

Each camera's events of a short window are summed into an image. Patches are matched along the rows. What then remains
of their difference is explained, by least squares, as a delay of the right camera and a shift of its rows.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.mapping import matching
from esvo_py.numerics.jit import kernel

PATCHES, HALF_PX = 120, 7  # enough for a steady median; 15 x 15 px holds a few edges
FAINTEST_SHARE = 0.1  # of a strong patch's energy; fainter ones are blank wall, or outside a region of interest
BLUR_PX = 1.0  # events scatter about their edge by about this much
LEAST_DISPARITY_PX = -8  # a camera that is turned by two degrees shows far things at about this
LEAST_SCORE, LEAST_MARGIN = 0.6, 0.05  # ZNCC of a match that is used, and its lead over the next best
MOST_ROW_SHIFT = 6  # px; a camera that is tilted by a degree and a half
FEWEST_EVENTS, FEWEST_MATCHES = 200, 10
USABLE_SCORE = 0.7  # with a lower median ZNCC, many matches are false
UNMATCHED = 1 - LEAST_SCORE  # the mismatch of a patch without a match
MISMATCH_FLOOR = 0.01  # what the sensors' noise leaves even of a perfect match
MOST_SIDEWAYS = 4  # times the vertical flow; beyond it, what seems vertical flow is mostly leaked sideways flow
TERMS = 5  # delay in ms; row shift in px; and how that shift varies with x, y and xy, each from -1 to 1


class Exposure:
    """One camera's rectified events of a time window, weighted by a parabola, and that image's change per ms."""

    def __init__(self, side: int, size: tuple[int, int], start_us: int, length_us: int, stride: int) -> None:
        self.side, self.start_us, self.end_us, self.events = side, start_us, start_us + length_us, 0
        self.stride = stride  # of a flood of events, only every so-many-th is to be added
        self._sums = np.zeros((size[1], size[0], 2), np.float32)

    def add(self, events: Array, to_rectified: Array) -> None:
        """Takes an EVENT array, of which those within the window count."""
        self.events += _splat(events, self.start_us, self.end_us, to_rectified, self._sums)

    def image(self) -> Array:
        """Shape (height, width, 4): the value, and its derivatives by u, by v and by time."""
        value, by_time = cv2.split(cv2.GaussianBlur(self._sums, (5, 5), BLUR_PX))
        by_u, by_v = (cv2.Sobel(value, -1, *axis, ksize=1, scale=0.5) for axis in ((1, 0), (0, 1)))
        return cv2.merge([value, by_u, by_v, by_time])


@dataclass(frozen=True)
class Agreement:
    """The comparison of two images."""

    score: float  # the patches' median ZNCC: about 0.9 for a sound pair, 0.5 or less by chance
    mismatch: Array  # of each patch: 1 - ZNCC at the best sub-pixel disparity, at most UNMATCHED
    disparity: Array  # of the matched patches
    information: Array  # (TERMS, TERMS) and (TERMS,): the normal equations of the terms
    gradient: Array
    sideways: bool  # whether the image moves so nearly along the rows that a delay cannot show


def row_basis(pixels: Array, size: tuple[int, int]) -> Array:
    """How many rows each of the four terms of misalignment moves the right image at `pixels` (..., 2)."""
    x, y = np.moveaxis(2 * pixels / np.array(size, np.float32) - 1, -1, 0)
    return np.stack([np.ones_like(x), x, y, x * y], axis=-1)


def strongest_patches(image: Array) -> Array:
    """The centres (n, 2) of those cells of a grid that hold the most contrast."""
    side = 2 * HALF_PX + 1
    energy = cv2.sqrBoxFilter(image[..., 0], -1, (side, side))[HALF_PX:-HALF_PX:side, HALF_PX:-HALF_PX:side]
    cells = np.argsort(-energy, axis=None, kind="stable")[:PATCHES]
    strong = energy.flat[cells] >= FAINTEST_SHARE * energy.flat[cells[len(cells) // 10]]
    rows, columns = np.unravel_index(cells[strong], energy.shape)
    return (np.column_stack([columns, rows]) * side + HALF_PX).astype(np.int32)


def compare(left: Array, right: Array, pixels: Array, row_shift: int = 0) -> Agreement:
    """Matches the left image's patches at `pixels` in the right image, `row_shift` rows lower."""
    height, width = left.shape[:2]
    widest = matching.widest_disparity(width)
    found = matching.match(_bytes(left), _bytes(right), pixels, LEAST_DISPARITY_PX, widest, row_shift, HALF_PX)
    disparity, score, margin = found.T
    matched, mismatch = score > LEAST_SCORE, np.full(len(pixels), UNMATCHED)
    information, gradient, sideways = np.zeros((TERMS, TERMS)), np.zeros(TERMS), False
    if matched.sum() >= FEWEST_MATCHES:
        products, sideways_flow = _residual_products(left, right, pixels[matched], disparity[matched], row_shift)
        mismatch[matched] = np.clip(products[:, 4, 4] / 2 + MISMATCH_FLOOR, MISMATCH_FLOOR, UNMATCHED)
        weights = (margin[matched] > LEAST_MARGIN) / (2 * mismatch[matched])
        # A delay shows as a row shift, in proportion to the patch's vertical flow. Sideways flow says nothing about
        # it: there a delay looks like another depth.
        by_v, by_time = products[:, [0, 2]], products[:, [1, 3]]
        flow = by_time[:, :, [0, 2]].sum((1, 2)) / (by_v[:, :, [0, 2]].sum((1, 2)) + 1e-9)
        sideways = bool(abs(sideways_flow) > MOST_SIDEWAYS * np.median(np.abs(flow)))
        basis = np.column_stack([flow * (not sideways), row_basis(pixels[matched], (width, height))])
        # The left image's derivative times the right one's: their noise is independent, so it adds no information.
        information = basis.T * (weights * np.maximum(products[:, 0, 2], 0)) @ basis
        gradient = basis.T @ (weights * by_v[:, :, 4].mean(1))
    return Agreement(float(np.median(score)), mismatch, disparity[matched], information, gradient, sideways)


def best_row_shift(left: Array, right: Array, pixels: Array) -> int:
    """How many rows lower the right image fits best, judging by some of the patches."""
    images, widest = (_bytes(left), _bytes(right)), matching.widest_disparity(left.shape[1])

    def fit(shift: int) -> float:
        scores = matching.match(*images, pixels[::4].copy(), LEAST_DISPARITY_PX, widest, shift, HALF_PX)[:, 1]
        return float(np.maximum(scores, LEAST_SCORE).sum())

    return max(sorted(range(-MOST_ROW_SHIFT, MOST_ROW_SHIFT + 1), key=abs), key=fit)


def _bytes(image: Array) -> Array:
    """The values as int8, which the matcher takes, with room for eight standard deviations."""
    value = image[..., 0]
    return np.clip(value * (16 / (float(value[::3, ::3].std()) + 1e-6)), -127, 127).astype(np.int8)


def _residual_products(
    left: Array, right: Array, pixels: Array, disparity: Array, row_shift: int
) -> tuple[Array, float]:
    """For each patch, the 5 x 5 inner products of: left by v and by time, right by v and by time, left less right.

    What a change of the patch's gain, disparity or slant would explain is taken out first (a Schur complement).
    Also returns the median patch's sideways flow, in px a ms.
    """
    dv, du = np.mgrid[-HALF_PX : HALF_PX + 1, -HALF_PX : HALF_PX + 1].reshape(2, 1, -1).astype(np.float32)
    u, v = pixels[:, :1].astype(np.float32) + du, pixels[:, 1:].astype(np.float32) + dv
    a = cv2.remap(left, u, v, cv2.INTER_NEAREST)
    b = cv2.remap(right, u - disparity[:, None], v + row_shift, cv2.INTER_LINEAR)
    a, b = (patches / (np.linalg.norm(patches[..., 0], axis=1)[:, None, None] + 1e-9) for patches in (a, b))
    value, by_u = a[..., 0] + b[..., 0], a[..., 1] + b[..., 1]
    nuisance = [value, by_u, by_u * du, by_u * dv]
    rows = np.stack([*nuisance, a[..., 2], a[..., 3], b[..., 2], b[..., 3], a[..., 0] - b[..., 0]], axis=1)
    products = (rows @ rows.transpose(0, 2, 1)).astype(float)
    explained = np.linalg.solve(products[:, :4, :4] + 1e-6 * np.eye(4), products[:, :4, 4:])
    sideways = np.median((products[:, 1, 5] + products[:, 1, 7]) / (products[:, 1, 1] + 1e-9))
    return products[:, 4:, 4:] - products[:, 4:, :4] @ explained, float(sideways)


@kernel
def _splat(events: Array, start_us: int, end_us: int, to_rectified: Array, sums: Array) -> int:
    """Spreads each event in the window over the four nearest pixels. Returns the number of events."""
    count, half_us = 0, (end_us - start_us) / 2
    for event in events:
        if start_us <= event.t < end_us:
            u, v = to_rectified[event.y, event.x, 0], to_rectified[event.y, event.x, 1]
            if 0 <= u < sums.shape[1] - 1 and 0 <= v < sums.shape[0] - 1:
                sign, phase = 1.0 if event.p else -1.0, (event.t - start_us) / half_us - 1
                value, by_time = sign * (1 - phase * phase), sign * 2000 * phase / half_us
                for row in range(int(v), int(v) + 2):
                    for column in range(int(u), int(u) + 2):
                        share = (1 - abs(u - column)) * (1 - abs(v - row))
                        sums[row, column, 0] += share * value
                        sums[row, column, 1] += share * by_time
                count += 1
    return count
