"""Dense depth from the left camera alone, by a recurrent network that has learnt one site (after Distil-E2D)."""

from dataclasses import replace

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, Finding, Frame, Poses
from esvo_py.depth.history import History, at_rest
from esvo_py.depth.learned.model import Model
from esvo_py.depth.learned.stacks import FEWEST_EVENTS, Stacker
from esvo_py.errors import ModelError
from esvo_py.rig import Rectified

PERIOD_US, LONGEST_US = 100_000, 500_000  # between images; and of events in one
WIDTH_PX = 128  # of the network's input: one camera tells the shape of a place, and no fine detail
STATE_CHANNELS, STATE_PX = 32, 8  # the network's memory has a cell for every so many pixels
SAME_LENS = 0.03  # the share by which the field of view may differ from that of the training


def field_of_view(rectified: Rectified) -> Array:
    """The width and the height in focal lengths."""
    return np.divide(rectified.size, rectified.K[0, 0])


class MonoInput:
    """The left camera's stacks at the network's size. It takes no poses, so motion leaves trails."""

    def __init__(self, rectified: Rectified) -> None:
        self.stacker = Stacker(rectified, WIDTH_PX / rectified.size[0])
        self._history, self._guess = History(rectified, LONGEST_US, PERIOD_US), np.zeros((1, 1), np.float32)

    def step(self, frame: Frame) -> Array | None:
        """(1, channels, height, width), if an image is due."""
        frame = replace(frame, slices=tuple(replace(piece, right=piece.right[:0]) for piece in frame.slices))
        return self.stacker.stacks(self._history, self._guess)[:1] if self._history.add(frame, at_rest(frame)) else None


class Mono:
    """Nothing is measured, so every pixel has the confidence 0 of one that is filled in."""

    needs_poses = False

    def __init__(self, rectified: Rectified, model: Model, still: bool) -> None:
        trained = np.array(model.about["field_of_view"].split(), float)
        if np.abs(field_of_view(rectified) / trained - 1).max() > SAME_LENS:
            raise ModelError(f"{model.path} was trained for another lens or sensor; train a model with this rig")
        self._size, self._model, self._input = rectified.size, model, MonoInput(rectified)
        self._state = np.zeros((1, STATE_CHANNELS, *np.floor_divide(self._input.stacker.shape, STATE_PX)), np.float32)
        valid = f"it holds only where {model.about['site']} was recorded, with the camera mounted as it was then"
        self.findings = [Finding("site_model", f"depth comes from a model of one site: {valid}")]

    def step(self, frame: Frame, poses: Poses) -> DepthImage | None:
        """Without events there is no depth."""
        if (stacks := self._input.step(frame)) is None:
            return None
        log_depth, self._state = self._model.run(stacks=stacks, state=self._state)
        (width, height), seen = self._input.stacker.size, self._input.stacker.counts[0] >= FEWEST_EVENTS
        depth = np.exp(cv2.resize(log_depth[0, 0, :height, :width], self._size))
        return DepthImage(frame.t_us, depth if seen else depth * np.float32(np.nan), np.zeros_like(depth))
