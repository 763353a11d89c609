"""Depth from where events' rays cross: MC-EMVS (Ghosh and Gallego 2022), read out by a tiny network.

With one camera it is EMVS (Rebecq et al. 2018). The read-out is after DERD-Net (Hitzges, Ghosh and Gallego 2025).
"""

import math

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Poses
from esvo_py.depth.history import RAY, History
from esvo_py.depth.learned.model import Model
from esvo_py.depth.learned.neighbourhoods import neighbourhoods
from esvo_py.depth.shared import depth_image, median_filter, parabola_peak, splat
from esvo_py.mapping.matching import widest_disparity
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

PERIOD_US, LONGEST_US = 200_000, 1_000_000  # between images; and of events in one, before the poses drift
RAYS_PER_PIXEL = 1.0  # bounds the cost; more rays hardly sharpen the peaks
TRAVEL_BASELINES = 3  # a longer way would need finer planes
FIRST_STEP_PX, GROWTH = 0.5, 0.02  # planes lie half a pixel of disparity apart, or 2 % if that is more
CELL_PX, BLUR_CELLS = 4, 1.25  # focus is summed over about 12 px, a few edges' worth
LEAST_FOCUS = 0.005  # in rays squared per pixel: below this the network is not asked
MOST_ERROR = 0.042  # of the depth: a cell whose expected error is larger stays unknown
MEDIAN_RADIUS_PX, FEWEST = 4, 8  # pixels that must agree: an edge that crosses the window gives about 18


class Rays:
    """The volume of planes stands in the left camera's latest view, and is read along that camera's rays."""

    needs_poses = True

    def __init__(self, rectified: Rectified, model: Model, still: bool) -> None:
        self._rectified, self._model, self._history = rectified, model, History(rectified, LONGEST_US, PERIOD_US)

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The network says how far from a cell's best plane the surface lies, and how large its error will be."""
        if not self._history.add(frame, poses):
            return None
        most, furthest_m = int(RAYS_PER_PIXEL * frame.left.size), TRAVEL_BASELINES * self._rectified.baseline_m
        _, *sides = zip(*self._history.rays(most, furthest_m))
        left, right = (np.concatenate([piece.view(np.float32) for piece in rays]).view(RAY) for rays in sides)
        volume = Volume(left, right, self._rectified.size)
        rows, columns = volume.cells.T
        offset, log_error = self._model.run(features=volume.neighbourhoods(volume.cells))
        disparity, error = np.zeros((2, *volume.best.shape), np.float32)
        disparity[rows, columns] = plane_disparity(volume.peaks(volume.cells) + offset)
        error[rows, columns] = np.exp(log_error)
        found = volume.draw(disparity * (error < MOST_ERROR * disparity))
        found, _ = median_filter(found, found > 0, MEDIAN_RADIUS_PX, FEWEST)
        variance = 2 * np.square(error.repeat(CELL_PX, 0).repeat(CELL_PX, 1)[: found.shape[0], : found.shape[1]])
        return depth_image(frame.t_us, found, variance, self._rectified)


class Volume:
    """How well rays are in focus, for each cell and plane. `cells` (n, 2) are those with an edge: row and column."""

    def __init__(self, left: Array, right: Array, size: tuple[int, int]) -> None:
        """Sweeps the planes, one at a time so that the counts stay in the processor's cache."""
        self._left, self._size = left, size
        planes = math.ceil(math.asinh(widest_disparity(size[0]) * GROWTH / FIRST_STEP_PX) / GROWTH)
        grid, cameras = (size[1] // CELL_PX + 1, size[0] // CELL_PX + 1), [left, right] if right.size else [left]
        counts = np.zeros((len(cameras), *np.multiply(grid, CELL_PX)), np.float32)
        focus = np.empty((planes, 2, *grid), np.float32)
        for k, disparity in enumerate(plane_disparity(np.arange(planes))):
            for rays, image in zip(cameras, counts):
                vote(rays, disparity, image)
            focus[k] = take_focus(counts[0], counts[-1])
        self._smooth = np.stack([cv2.GaussianBlur(fused, (0, 0), BLUR_CELLS) for fused in focus[:, 0]], -1)
        self._roots, self.best = np.sqrt(focus.transpose(2, 3, 0, 1), order="C"), self._smooth.argmax(-1)
        inner = (self.best > 0) & (self.best < planes - 1) & (self._smooth.max(-1) > LEAST_FOCUS)
        self.pixels = np.argwhere(self.draw(plane_disparity(self.best).astype(np.float32) * inner) > 0)
        has_edge = np.zeros(grid, bool)
        has_edge[tuple(self.pixels.T // CELL_PX)] = True
        self.cells = np.argwhere(has_edge)

    def neighbourhoods(self, cells: Array) -> Array:
        """The network's input for each of these cells."""
        return neighbourhoods(self._roots, self._smooth, self.best, np.ascontiguousarray(cells))

    def peaks(self, cells: Array) -> Array:
        """Each cell's plane of best focus, with the fraction that a parabola gives."""
        rows, columns = cells.T
        best = self.best[rows, columns]
        before, peak, after = (self._smooth[rows, columns, best + step] for step in (-1, 0, 1))
        return (best + parabola_peak(before, peak, after)).astype(np.float32)

    def draw(self, disparity: Array) -> Array:
        """An image of the pixels where the left rays meet their cell's disparity."""
        return draw(self._left, disparity, *self._size[::-1])


def plane_disparity(plane: Array) -> Array:
    """In pixels; the plane may have a fraction."""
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
