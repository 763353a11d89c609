"""Dense depth from a stereo network on stacks of events, and on grey frames if there are any."""

import math

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Poses
from esvo_py.depth.fusion import DepthFilter
from esvo_py.depth.history import History, at_rest
from esvo_py.depth.learned.grey import grey_now
from esvo_py.depth.learned.model import Model
from esvo_py.depth.learned.stacks import FEWEST_EVENTS, LEVEL_PX, LEVELS, Stacker
from esvo_py.depth.shared import depth_image
from esvo_py.rig import Rectified

PERIOD_US, LONGEST_US = 100_000, 1_000_000  # between images; and of events in one, before the poses drift
MOST_PIXELS = 400_000  # bounds the cost: a larger image is matched at a smaller scale
# A pixel whose expected error is larger than this stays unknown.
MOST_ERROR_PER_M_PX = 0.0045  # metres, over the focal length times the baseline: 10 cm for a usual DAVIS rig
MOST_STILL_ERROR = 0.3  # of the depth, from a still rig, which has too few events to be so choosy
DRIFT_PX2_S = 3.0  # successive images share most of their events, so the earlier one counts for little

PROBE_US = 1_000_000  # between looks at half the scale, which reach twice as near
NEAR_SHARE, NEAR_PX = 0.01, 0.85 * LEVEL_PX * LEVELS  # so many pixels this near make the method keep to half the scale
NEAR_ERROR = 0.04  # of the depth, for a pixel to count as near


class Learned:
    """From a moving rig it fuses its images over time. From a still one it keeps nothing but the events."""

    def __init__(self, rectified: Rectified, model: Model, still: bool) -> None:
        self.needs_poses = not still
        self._rectified, self._model, self._history = rectified, model, History(rectified, LONGEST_US, PERIOD_US)
        scale = min(math.sqrt(MOST_PIXELS / math.prod(rectified.size)), 1.0)
        self._full, self._half = Stacker(rectified, scale), Stacker(rectified, scale / 2)
        self._near, self._probe_us = False, 0
        self.inputs: tuple[Stacker, Array, Array] | None = None  # of the network's last run: stacks and grey frames
        self._last = np.zeros(rectified.size[::-1], np.float32)
        self._filter = DepthFilter(self._last.shape, rectified.K, rectified.focal_times_baseline, DRIFT_PX2_S)

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """The confidence follows from the error that the network expects."""
        if not self._history.add(frame, poses if self.needs_poses else at_rest(frame)):
            return None
        if not self.needs_poses:
            disparity, error = self._match(frame, self._last)
            return self._image(frame.t_us, disparity, 2 * error * error)
        self._filter.predict(frame.t_us, poses[frame.t_us][0])
        expected = self._filter.estimates["disparity"]
        self._last, error = self._match(frame, np.where(expected > 0, expected, self._last))
        self._filter.update(self._last, 2 * error * error)  # the variance of a Laplace distribution
        return self._image(frame.t_us, self._filter.estimates["disparity"], self._filter.estimates["variance"].copy())

    def _image(self, t_us: int, disparity: Array, variance: Array) -> DepthImage:
        most_px = MOST_ERROR_PER_M_PX * np.square(disparity) if self.needs_poses else MOST_STILL_ERROR * disparity
        sure = variance < 2 * np.square(most_px)
        return depth_image(t_us, disparity * sure, variance, self._rectified)

    def _match(self, frame: Frame, guess: Array) -> tuple[Array, Array]:
        """At half the scale for as long as something is too near for the cost volume at the full one."""
        if self._full.size[0] > 2 * NEAR_PX and (self._near or frame.t_us >= self._probe_us):
            disparity, error = self._run(self._half, frame, guess)
            near = (disparity * self._full.scale > NEAR_PX) & (error < NEAR_ERROR * disparity)
            self._near, self._probe_us = near.mean() > NEAR_SHARE, frame.t_us + PROBE_US
            if self._near:
                return disparity, error
        return self._run(self._full, frame, guess)

    def _run(self, stacker: Stacker, frame: Frame, guess: Array) -> tuple[Array, Array]:
        """The disparity and its expected error, in pixels of the rectified image."""
        stacks, (width, height) = stacker.stacks(self._history, guess), stacker.size
        grey, seen = grey_now(frame, self._history, guess, self._rectified, stacker)
        self.inputs = stacker, stacks, grey
        if min(stacker.counts) < FEWEST_EVENTS and seen is None:
            return np.zeros_like(guess), np.ones_like(guess)
        disparity, log_error = (
            cv2.resize(image[0, 0, :height, :width], self._rectified.size, interpolation=cv2.INTER_NEAREST_EXACT)
            for image in self._model.run(stacks=stacks, grey=grey)
        )
        disparity = np.maximum(disparity, 0) / np.float32(stacker.scale)
        return disparity if seen is None else disparity * seen, np.exp(log_error) / np.float32(stacker.scale)
