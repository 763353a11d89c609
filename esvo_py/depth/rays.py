"""Depth from where events' rays cross: EMVS (Rebecq et al. 2018), and MC-EMVS for two (Ghosh and Gallego 2022)."""

import math

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Poses
from esvo_py.depth.history import RAY, History
from esvo_py.depth.shared import clear_peak, depth_image, median_filter, splat
from esvo_py.mapping.matching import widest_disparity
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

PERIOD_US, LONGEST_US = 200_000, 1_000_000  # between images; and of events in one, before the poses drift
RAYS_PER_PIXEL = 0.8  # bounds the cost; more rays hardly sharpen the peaks
TRAVEL_BASELINES = 3  # a longer way would need finer planes
FIRST_STEP_PX, GROWTH = 0.5, 0.02  # planes lie half a pixel of disparity apart, or 2 % if that is more
CELL_PX, BLUR_CELLS = 4, 1.25  # focus is summed over about 12 px, a few edges' worth
LEAST_FOCUS = 0.05  # in rays squared per pixel: noise stays below this
MOST_RIVALRY = 0.45  # of the best peak, which the second best must stay below
WIDEST_PEAK = 10  # planes above half of the best focus; a wider peak means that the rays cross too gently
LEAST_SHARED = 0.4  # of the best focus that the left camera reaches alone
NEWEST_SHARE = 0.5  # of the left rays, which choose the pixels that get a depth
MEDIAN_RADIUS_PX, FEWEST = 4, 14  # pixels that must agree: an edge that crosses the window gives about 18


class Rays:
    """The volume of planes stands in the left camera's latest view, and is read along that camera's newest rays."""

    needs_poses = True

    def __init__(self, rectified: Rectified) -> None:
        self._rectified, self._history = rectified, History(rectified, LONGEST_US, PERIOD_US)
        width, height = rectified.size
        self._planes = math.ceil(math.asinh(widest_disparity(width) * GROWTH / FIRST_STEP_PX) / GROWTH)
        self._cells = height // CELL_PX + 1, width // CELL_PX + 1

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """Sweeps the planes, one at a time so that the counts stay in the processor's cache."""
        if not self._history.add(frame, poses):
            return None
        most, furthest_m = int(RAYS_PER_PIXEL * frame.left.size), TRAVEL_BASELINES * self._rectified.baseline_m
        _, *sides = zip(*self._history.rays(most, furthest_m))
        left, right = (np.concatenate([piece.view(np.float32) for piece in rays]).view(RAY) for rays in sides)
        cameras = [left, right] if right.size else [left]
        counts = np.zeros((len(cameras), *np.multiply(self._cells, CELL_PX)), np.float32)
        volume, alone = np.empty((self._planes, *self._cells), np.float32), np.zeros(self._cells, np.float32)
        for k, disparity in enumerate(_disparity(np.arange(self._planes))):
            for rays, image in zip(cameras, counts):
                vote(rays, disparity, image)
            volume[k], own = (cv2.GaussianBlur(f, (0, 0), BLUR_CELLS) for f in take_focus(counts[0], counts[-1]))
            np.maximum(alone, own, out=alone)
        # What only the left camera sees may still meet a stray edge of the right one, but is less in focus there.
        cells = _disparity(best_planes(volume, np.maximum(LEAST_SHARED * alone, LEAST_FOCUS)))
        found = draw(left[: int(NEWEST_SHARE * len(left))], cells, *frame.left.shape)
        return depth_image(frame.t_us, *median_filter(found, found > 0, MEDIAN_RADIUS_PX, FEWEST), self._rectified)


def _disparity(plane: Array) -> Array:
    return FIRST_STEP_PX / GROWTH * np.sinh(GROWTH * plane)


@kernel
def vote(rays: Array, disparity: float, counts: Array) -> None:
    """Adds each ray's polarity where it crosses one plane, so that rays of unrelated edges tend to cancel."""
    height, width = counts.shape
    d = np.float32(disparity)
    for k in range(len(rays)):
        u, v = rays[k].u + d * rays[k].u_step, rays[k].v + d * rays[k].v_step
        if 0 <= u < width - 1 and 0 <= v < height - 1:
            splat(counts, u, v, rays[k].polarity)


@kernel
def take_focus(left: Array, right: Array) -> Array:
    """Each cell's mean square of the counts' harmonic mean, and of the left counts alone. Clears the counts."""
    height, width = left.shape
    focus, sums = np.zeros((2, height // CELL_PX, width // CELL_PX), np.float32), np.zeros((2, width), np.float32)
    for v in range(height):
        for u in range(width):
            a, b = left[v, u], right[v, u]
            mean = (a * abs(b) + b * abs(a)) / (abs(a) + abs(b) + np.float32(1e-6))  # 0 where the signs differ
            sums[0, u] += mean * mean
            sums[1, u] += a * a
        left[v], right[v] = 0, 0
        if v % CELL_PX == CELL_PX - 1:
            for kind in range(2):
                for cell in range(width // CELL_PX):
                    total = np.float32(0)
                    for i in range(CELL_PX):
                        total += sums[kind, np.uint64(CELL_PX * cell + i)]
                    focus[kind, v // CELL_PX, cell] = total / np.float32(CELL_PX**2)
            sums[:] = 0
    return focus


@kernel
def best_planes(volume: Array, least: Array) -> Array:
    """For each cell, the plane of best focus, with a fraction. NaN where the rays cross too gently or too often."""
    planes = np.full(volume.shape[1:], np.nan, np.float32)
    for row, column in np.ndindex(planes.shape):
        scores = volume[:, row, column].copy()
        plane = clear_peak(scores, float(least[row, column]), MOST_RIVALRY)
        if plane > 0 and np.sum(scores > scores[round(plane)] / 2) <= WIDEST_PEAK:
            planes[row, column] = plane
    return planes


@kernel
def draw(rays: Array, cells: Array, height: int, width: int) -> Array:
    """A disparity image of the pixels where rays meet their cell's disparity."""
    image = np.full((height, width), np.nan, np.float32)
    for k in range(len(rays)):
        d = 0.0
        for refined in (False, True):
            u, v = round(rays[k].u + d * rays[k].u_step), round(rays[k].v + d * rays[k].v_step)
            if not (0 <= u < width and 0 <= v < height and cells[v // CELL_PX, u // CELL_PX] > 0):
                break
            d = cells[v // CELL_PX, u // CELL_PX]
            if refined:
                image[v, u] = d
    return image
