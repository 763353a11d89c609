"""A disparity for each event from a cooperative network, in which matches of one disparity support each other."""

import math

import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Poses
from esvo_py.depth.shared import clear_peak, depth_image, fresh_events, mask_of, median_filter, pixels_of
from esvo_py.mapping.matching import widest_disparity
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

CELL_PX, REACH_CELLS = 8, 2  # nodes support each other over 40 px, about the size of a thing at arm's length
COINCIDENCE_S = 0.005  # how far apart in time two real pixels fire for the same edge
MEMORY_S = 0.15  # the time constant of a node's activity: longer is steadier, but lags behind an approach
EXCITATION = 2.0  # the best supported disparity's drive is raised by this multiple of itself
INHIBITION = 0.5  # of one event's drive, taken evenly from all disparities of its cell
LEAST_SUPPORT = 1.0  # in events: one alone cannot win
MOST_RIVALRY = 0.8  # of the best peak, which the second best must stay below
MEDIAN_RADIUS_PX = 4  # half a cell


class Cooperative:
    """Has a node for each cell of the left image and each disparity. It uses no poses."""

    needs_poses = False

    def __init__(self, rectified: Rectified) -> None:
        width, height = rectified.size
        self._rectified = rectified
        self._nodes = np.zeros((height // CELL_PX + 1, width // CELL_PX + 1, widest_disparity(width) + 1), np.float32)
        self._right_s = np.full((2, height, width), -np.inf, np.float32)  # the latest OFF and ON event, from the frame
        self._t_us = 0

    def step(self, frame: Frame, poses: Poses) -> DepthImage:
        """Every event goes through the network; the image shows those of the last slice."""
        elapsed_s, self._t_us = (frame.t_us - self._t_us) * 1e-6, frame.t_us
        self._nodes *= math.exp(-elapsed_s / MEMORY_S)
        self._nodes[self._nodes < 1e-6] = 0  # subnormal numbers are slow
        self._right_s -= elapsed_s
        for piece in frame.slices:
            end_s = (piece.t_us - frame.t_us) * 1e-6
            events, pixels = pixels_of(piece.right, self._rectified.size)
            self._right_s[(events[:, 3] > 0).astype(int), pixels[:, 1], pixels[:, 0]] = events[:, 2] + end_s
            events, pixels = pixels_of(piece.left, self._rectified.size)
            disparity = cooperate(self._nodes, self._right_s, events, pixels, end_s)
        found = np.zeros(frame.left.shape, np.float32)
        found[pixels[:, 1], pixels[:, 0]] = disparity
        wanted = mask_of(fresh_events(frame, self._rectified.size)[1], found.shape, 1)
        return depth_image(frame.t_us, *median_filter(found, wanted, MEDIAN_RADIUS_PX, 1), self._rectified)


@kernel
def cooperate(nodes: Array, right_s: Array, events: Array, pixels: Array, end_s: float) -> Array:
    """Feeds left events to the network in turn. Returns each one's disparity, or NaN if no node clearly wins.

    Right events near the row drive the nodes, the more the closer in time. Neighbours of the same disparity
    excite a node, and the other disparities on its line of sight inhibit it.
    """
    rows, columns, count = nodes.shape
    found = np.full(len(events), np.nan, np.float32)
    support, drive, one = np.empty(count, np.float32), np.empty(count, np.float32), np.float32(1)
    for k in range(len(events)):
        u, v, t = pixels[k, 0], pixels[k, 1], np.float32(events[k, 2] + end_s)
        row, column = v // CELL_PX, u // CELL_PX
        support[:], drive[:] = 0, 0
        for j in range(max(row - REACH_CELLS, 0), min(row + REACH_CELLS + 1, rows)):
            for i in range(max(column - REACH_CELLS, 0), min(column + REACH_CELLS + 1, columns)):
                for d in range(count):
                    support[d] += nodes[j, i, d]
        for y in range(max(v - 1, 0), min(v + 2, right_s.shape[1])):
            times = right_s[int(events[k, 3] > 0), y]
            for d in range(min(count, u + 1)):
                gap = (t - times[np.uint64(u - d)]) * np.float32(1 / COINCIDENCE_S)
                drive[d] += one / (one + gap * gap)
        gain, total = np.float32(EXCITATION / (support.max() + 1)), one
        for d in range(count):
            drive[d] *= one + gain * support[d]
            total += drive[d]
        inhibition = np.float32(INHIBITION / count)
        for d in range(count):
            nodes[row, column, d] = max(nodes[row, column, d] + drive[d] / total - inhibition, np.float32(0))
            support[d] += drive[d] / total
        found[k] = clear_peak(support, LEAST_SUPPORT, MOST_RIVALRY)
    return found
