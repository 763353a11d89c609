"""Depth for most pixels: semi-global matching of motion-compensated event images, fused over time and filled in."""

import cv2
import numpy as np

from esvo_py.data import LEFT, Array, DepthImage, Frame, Poses
from esvo_py.depth.completion import complete
from esvo_py.depth.correlation import aggregate, correlate, padded
from esvo_py.depth.fusion import DepthFilter
from esvo_py.depth.history import History
from esvo_py.depth.shared import (
    AGREEMENT_PX,
    PEAK_HALF_WIDTH,
    depth_image,
    fresh_events,
    grown,
    image_flow,
    parabola_peak,
    splat,
    spread,
)
from esvo_py.mapping import matching
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import Rectified

PERIOD_US = 100_000  # between images
LONGEST_US = 1_000_000  # of events in one image: faint texture needs this long to show, and poses drift little in it
TRAVEL_BASELINES = 1.0  # up to this way, 1 px of error in the last image's disparity blurs an edge by under 1 px
RAYS_PER_PIXEL = 4  # bounds the cost; more hardly sharpen the images
BLUR_PX = 0.7  # joins single events into edges
HALF_BRIGHT = 0.2  # events per pixel that are drawn at half of full scale, so faint texture counts beside outlines
HALF_BARRIER = 2.0  # events per pixel of an edge that half stops a surface from being filled in across it

PROBES, PROBE_HALF_PX = 400, 7  # block matches that find the nearest thing: their number, and half their side
CLEAR_SCORE, CLEAR_MARGIN = 0.7, 0.1  # a probe with this correlation, and this lead over its rival, is seldom wrong
SPARE_SHARE, SPARE_PX = 1.5, 8  # the search goes this much nearer than the probes found anything

COLUMNS, SMALLEST_CELL_PX = 150, 3  # of matching cells: larger ones fatten outlines, smaller ones hold too few events
NOISE_ENERGY = 2.0  # in brightness to the fourth power: keeps a window with a few stray events from scoring high
WIDE_CELLS, WIDE_SHARE = 1.5, 0.3  # a wider window gives this share of the score, for texture that is too faint
STEP_PENALTY, JUMP_PENALTY = 0.2, 2.0  # in correlations: a slope is cheap, and a jump needs two cells' evidence
LEAST_SCORE, LEAST_MARGIN = 0.25, 0.5  # a cell's own correlation; and its lead over any rival, summed over four paths
SPECKLE_CELLS, SPECKLE_STEP_PX = 12, 1.5  # one false match spreads over a window of nine cells

WINDOW_PX = 3.0  # the sigma of the Lucas-Kanade window
NOISE = 0.003  # in brightness squared: the residual that even a perfect match leaves
CELL_VARIANCE = 2.0  # px², of a cell's match where Lucas-Kanade does no better
LEAST_BRIGHTNESS = 0.05  # fainter pixels are the blur around an event, not the event
HALO_PX, HALO_SHARE = 6, 0.1  # a pixel this much fainter than an edge this near has only that edge's disparity
DRIFT_PX2_S = 1.0  # a good estimate is forgotten after 4 s; successive images share events, so it is generous


class Dense:
    """Keeps at most one measured point for each pixel. Filled pixels are made anew for every image."""

    needs_poses = True

    def __init__(self, rectified: Rectified, period_us: int = PERIOD_US) -> None:
        self._rectified, self._history = rectified, History(rectified, LONGEST_US, period_us)
        self._filled = np.zeros(rectified.size[::-1], np.float32)
        self._filter = DepthFilter(self._filled.shape, rectified.K, rectified.focal_times_baseline, DRIFT_PX2_S)

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The confidence is exactly 0 at the pixels that were filled in."""
        if not self._history.add(frame, poses):
            return None
        left, right, activity = self._event_images(poses[frame.t_us][1])
        _, pixels = fresh_events(frame, self._rectified.size)
        self._filter.predict(frame.t_us, poses[frame.t_us][0])
        if len(pixels):
            self._filter.update(*_refine(left, right, _semi_global(left, right, _search_range(left, right, pixels))))
        disparity, variance = self._filter.estimates["disparity"], self._filter.estimates["variance"]
        variance = np.where(disparity > 0, variance, np.float32(np.inf))
        if disparity.any():
            self._filled, trusted = complete(disparity, variance, activity)
            disparity = self._filled * trusted
        return depth_image(frame.t_us, disparity, variance, self._rectified)

    def _event_images(self, twist_now: Array) -> list[Array]:
        """Left and right, from -1 to 1; and the left one without polarity, from 0 to 1.

        The last image's depth is close enough to undo the motion.
        """
        counts, pinhole = np.zeros((3, *self._filled.shape), np.float32), self._rectified.pinhole
        most, furthest_m = RAYS_PER_PIXEL * self._filled.size, TRAVEL_BASELINES * self._rectified.baseline_m
        for twist, *sides in self._history.rays(most, furthest_m):
            for side, rays in enumerate(sides):
                accumulate(rays, self._filled, side, twist, twist_now, pinhole, counts)
        blurred = (cv2.GaussianBlur(image, (0, 0), BLUR_PX) for image in counts)
        halves = HALF_BRIGHT, HALF_BRIGHT, HALF_BARRIER
        return [image / (np.abs(image) + half) for image, half in zip(blurred, halves)]


def _search_range(left: Array, right: Array, pixels: Array) -> int:
    """How many disparities are worth searching, by block matching at a few pixels."""
    probes, widest = pixels[:: len(pixels) // PROBES + 1].copy(), left.shape[1] // 4
    a, b = ((127 * image).astype(np.int8) for image in (left, right))
    disparity, score, margin = matching.match(a, b, probes, -1, widest, 0, PROBE_HALF_PX).T
    nearest = np.percentile(np.append(disparity[(score > CLEAR_SCORE) & (margin > CLEAR_MARGIN)], 0), 99)
    return 8 * int(np.ceil(min(SPARE_SHARE * nearest + SPARE_PX, widest) / 8))  # whole vectors of floats


def _semi_global(left: Array, right: Array, disparities: int) -> Array:
    """A disparity for each pixel, the same over a cell, or 0."""
    (height, width), cell = left.shape, max(round(left.shape[1] / COLUMNS), SMALLEST_CELL_PX)
    left, right = padded(left, cell), padded(right, cell)
    every = np.ones(np.floor_divide(left.shape, cell), np.uint8)
    scores = np.maximum(correlate(left, right, every, cell, disparities, NOISE_ENERGY), 0)
    wide = scores * np.float32(WIDE_SHARE / (1 - WIDE_SHARE))
    spread(wide, np.full(every.shape, np.exp(-1 / WIDE_CELLS), np.float32))
    scores += wide
    scores *= 1 - WIDE_SHARE
    disparity = winners(scores, aggregate(scores, STEP_PENALTY, JUMP_PENALTY), cell)
    sixteenths = (16 * disparity).astype(np.int16)
    cv2.filterSpeckles(sixteenths, 0, SPECKLE_CELLS, 16 * SPECKLE_STEP_PX)
    return (disparity * (sixteenths > 0)).repeat(cell, 1).repeat(cell, 0)[:height, :width]


def _refine(left: Array, right: Array, coarse: Array) -> tuple[Array, Array]:
    """One Lucas-Kanade step at each pixel of an edge. Returns disparities, 0 elsewhere, and their variances."""
    u, v = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in left.shape[::-1]))
    matched = coarse > 0
    a, b = left, cv2.remap(right, u - coarse, v, cv2.INTER_LINEAR)
    slope_a, slope_b = (cv2.Sobel(image, -1, 1, 0, ksize=1, scale=0.5) * matched for image in (a, b))
    slope = (slope_a + slope_b) / 2
    terms = slope * (slope * coarse + b - a), slope * slope, slope_a * slope_b, (b - a) ** 2 * matched
    gradient, hessian, texture, residual = (cv2.GaussianBlur(term, (0, 0), WINDOW_PX) for term in terms)
    fine = gradient / (hessian + 1e-7)
    variance = (residual + NOISE) / np.maximum(texture, 1e-7)
    good = (np.abs(fine - coarse) < AGREEMENT_PX) & (variance < CELL_VARIANCE)
    strength = np.abs(a) / (1 - np.abs(a))  # in proportion to the count of events
    on_edge = matched & (a * b > LEAST_BRIGHTNESS**2) & (strength > HALO_SHARE * grown(strength, HALO_PX))
    return np.where(good, fine, coarse) * on_edge, np.where(good, variance, np.float32(CELL_VARIANCE))


@kernel
def winners(scores: Array, total: Array, cell: int) -> Array:
    """Each cell's best disparity. 0 if its own score is low, it has a rival, or it fails the left-right check."""
    rows, columns, count = scores.shape
    found = np.zeros((rows, columns), np.float32)
    claims, claimed = np.empty(columns, np.float32), np.empty(columns, np.float32)
    for row in range(rows):
        claims[:] = 0  # for each cell of the right image: the best score that leads to it, and that one's disparity
        for column in range(columns):
            sums, best, rival = total[row, column], int(np.argmax(total[row, column])), np.float32(-np.inf)
            if not (0 < best < min(count - 1, (column - 1) * cell) and scores[row, column, best] > LEAST_SCORE):
                continue
            for d in range(count):
                rival = max(rival, sums[d] if abs(d - best) > PEAK_HALF_WIDTH else rival)
            if sums[best] - rival > LEAST_MARGIN:
                found[row, column] = best + parabola_peak(sums[best - 1], sums[best], sums[best + 1])
                there = column - (best + cell // 2) // cell
                if scores[row, column, best] > claims[there]:
                    claims[there], claimed[there] = scores[row, column, best], best
        for column in range(columns):
            best = round(found[row, column])
            if best and abs(claimed[column - (best + cell // 2) // cell] - best) > cell:
                found[row, column] = 0
    return found


@kernel
def accumulate(
    rays: Array, guess: Array, side: int, twist: Array, twist_now: Array, pinhole: Array, counts: Array
) -> None:
    """Adds events where their camera would see them now, if the left disparities were `guess`.

    An edge's polarity flips with the direction of its motion, so a rig that turns back would cancel its own events.
    Each event is therefore weighted by the cosine between its motion and one direction, which makes the sum the
    brightness gradient along that direction. It lies halfway between the rows, along which stereo searches, and the
    present motion, which most events share. `counts` has those sums for left and right, then the plain left count.
    """
    _, height, width = counts.shape
    focal, cx, cy, scale = pinhole[0], pinhole[1], pinhole[2], 1 / (pinhole[0] * pinhole[3])
    for k in range(len(rays)):
        ray = rays[k]
        u, v = ray.u, ray.v
        for _ in range(3):
            d = guess[min(max(int(v), 0), height - 1), min(max(int(u), 0), width - 1)]
            u, v = ray.u + d * ray.u_step, ray.v + d * ray.v_step
        x, y, rho = (u - cx) / focal, (v - cy) / focal, max(d, 1) * scale
        u -= side * d
        if 0 <= u < width - 1 and 0 <= v < height - 1:
            du, dv = flow_direction(twist, x, y, rho)
            now_u, now_v = flow_direction(twist_now, x, y, rho)
            cosine = (du * (abs(now_u) + 1) + dv * (now_v if now_u > 0 else -now_v)) / np.sqrt(2 + 2 * abs(now_u))
            splat(counts[side], u, v, ray.polarity * cosine)
            if side == LEFT:
                counts[2, int(v + 0.5), int(u + 0.5)] += 1


@inline
def flow_direction(twist: Array, x: float, y: float, rho: float) -> tuple[float, float]:
    """The unit vector along which a still point moves in the image."""
    du, dv = image_flow(twist, x, y, rho)
    length = np.sqrt(du * du + dv * dv) + 1e-9
    return du / length, dv / length
