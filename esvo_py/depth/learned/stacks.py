"""The networks' input: the latest events as stacks of several lengths, moved to where they would be now.

A stack has three channels. An edge's polarity flips with the direction of its motion, so the first two sum the polarity
times that direction, across and down, which makes them the brightness gradient. The third counts the events.
"""

import math

import numpy as np

from esvo_py.data import Array
from esvo_py.depth.dense import flow_direction
from esvo_py.depth.history import History
from esvo_py.numerics.jit import kernel
from esvo_py.rig import Rectified

LENGTHS = (0.012, 0.07, 0.42, 2.5)  # in events per pixel: from a thin outline, to all that faint texture needs
CHANNELS = 3
TRAVEL_BASELINES = 3.0  # of the oldest events: further back, errors of the last depth image blur the edges
LOOKUPS = 3  # of the fixed-point iteration that finds where a ray meets the last depth image
MULTIPLE_PX = 32  # the sides of a network's input are multiples of this, as it is halved five times
LEVELS, LEVEL_PX = 64, 2  # of the cost volume
FEWEST_EVENTS = 100  # in the longest stack; with fewer, all that a network said would be a guess
SINGLE_EVENT = 0.25  # what one event adds to each of the four pixels that share it


class Stacker:
    """Draws stacks at `scale` times the rectified image's size, padded to whole multiples of MULTIPLE_PX."""

    def __init__(self, rectified: Rectified, scale: float) -> None:
        self._rectified, self.scale = rectified, scale
        self.size = round(rectified.size[0] * scale), round(rectified.size[1] * scale)
        self.shape = tuple(-(-side // MULTIPLE_PX) * MULTIPLE_PX for side in self.size[::-1])
        self.counts = [0, 0]  # of each camera's events in the last stacks
        self._sums = np.zeros((2, *self.shape, CHANNELS), np.float32)
        self._stacks = np.zeros((2, len(LENGTHS), CHANNELS, *self.shape), np.float32)

    def stacks(self, history: History, guess: Array) -> Array:
        """(2 cameras, lengths * CHANNELS, height, width), valid until the next call.

        `guess` is the left disparity in the rectified image. Roughly right is enough to undo the motion.
        """
        pinhole, ends = self._rectified.pinhole, 2 * np.multiply(LENGTHS, math.prod(self.size))
        pieces, counts = history.rays(int(ends[-1]), TRAVEL_BASELINES * self._rectified.baseline_m), [0, 0]
        self._sums[:] = 0
        for k, end in enumerate(ends):
            while sum(counts) < end and (piece := next(pieces, None)):
                twist, *cameras = piece
                for side, rays in enumerate(cameras):
                    accumulate(rays, guess, side, twist, pinhole, self.scale, self._sums[side])
                    counts[side] += len(rays)
            for sums, stacks in zip(self._sums, self._stacks):
                compress(sums.reshape(-1), stacks[k].reshape(CHANNELS, -1))
        self.counts = counts
        return self._stacks.reshape(2, -1, *self.shape)


@kernel
def accumulate(rays: Array, guess: Array, side: int, twist: Array, pinhole: Array, scale: float, sums: Array) -> None:
    """Adds events where their camera would see them now. At rest they count as moving to the right."""
    (height, width), (rows, columns, _) = guess.shape, sums.shape
    focal, cx, cy, baseline = pinhole[0], pinhole[1], pinhole[2], pinhole[3]
    at = np.empty((3, len(rays)), np.float32)
    for k in range(len(rays)):
        at[0, k], at[1, k] = rays[k].u, rays[k].v
    for _ in range(LOOKUPS):  # ray by ray within each pass, so that the lookups need not wait for each other
        for k in range(len(rays)):
            d = guess[np.uint32(min(max(at[1, k], 0), height - 1)), np.uint32(min(max(at[0, k], 0), width - 1))]
            at[0, k], at[1, k], at[2, k] = rays[k].u + d * rays[k].u_step, rays[k].v + d * rays[k].v_step, d
    resting = not twist.any()
    for k in range(len(rays)):
        u, v, d = at[0, k], at[1, k], at[2, k]
        du, dv = flow_direction(twist, (u - cx) / focal, (v - cy) / focal, max(d, 1) / (focal * baseline))
        du, dv = (du + resting) * rays[k].polarity, dv * rays[k].polarity
        u, v = (u - side * d + 0.5) * scale - 0.5, (v + 0.5) * scale - 0.5
        if 0 <= u < columns - 1 and 0 <= v < rows - 1:
            x, y = int(u), int(v)
            for j in range(2):
                for i in range(2):
                    share, row, column = abs(x + 1 - i - u) * abs(y + 1 - j - v), np.uint32(y + j), np.uint32(x + i)
                    sums[row, column, 0] += share * du
                    sums[row, column, 1] += share * dv
                    sums[row, column, 2] += share


@kernel
def compress(sums: Array, stack: Array) -> None:
    """Divides by the root of the count, so that noise has the same strength everywhere."""
    for k in range(stack.shape[1]):
        gain = np.float32(1) / np.sqrt(sums[CHANNELS * k + 2] + np.float32(SINGLE_EVENT))
        for channel in range(CHANNELS):
            stack[channel, k] = sums[CHANNELS * k + channel] * gain
