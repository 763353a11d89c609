"""Joins a depth image of the still world with instantaneous stereo on whatever moves."""

import cv2
import numpy as np

from esvo_py.data import Array, DepthImage, MapView, State
from esvo_py.depth.fusion import FORGOTTEN_SIGMA_PX, DepthFilter, reprojection
from esvo_py.depth.instant import InstantStereo
from esvo_py.depth.shared import AGREEMENT_PX, confidence_of, depth_image, fresh_events, grown, mask_of
from esvo_py.numerics.geometry import inverse
from esvo_py.rig import Rectified

REST_PX_S = 2.0  # below this image motion the world's own edges hardly fire, so whatever fires is moving
WINDOW_CELLS = 5  # the side of the window whose events decide whether a cell moves
LEAST_BRIGHTNESS = 30  # of 127: an earlier surface this bright held an edge there, not a trail
TOLERANCE_PX, TOLERANCE_SHARE = 1.0, 0.15  # of the predicted image motion, for errors of depth and of the poses
NEW_SHARE, FEWEST_NEW = 0.45, 20  # of a window's events: a still scene's noise stays well below both
NEARER_SHARE = 0.1  # of the depth: one thing is in front of another if nearer by this, and by AGREEMENT_PX
MAP_REACH_CELLS = 4  # the map explains a match if it has something as near within this
MOVING_SIGMA = 0.1  # of the depth: a less certain match may only seem to move because it is wrong
UNMAPPED_SIGMA = 0.015  # of the depth: a less certain match of a still thing waits for the map, which does better
VACATED_S = 1.0  # of travel: by then the mapper has dropped the landmarks that it had put on a moving thing


class Movers:
    """Brings an image of the still world up to date with what fires now."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified, self._stereo = rectified, InstantStereo(rectified)
        # Where things have moved. Its clock stops at rest, when the mapper learns nothing.
        drift_px2_s = FORGOTTEN_SIGMA_PX**2 / VACATED_S
        self._vacated = DepthFilter(self._stereo.grid, self._stereo.K, rectified.focal_times_baseline, drift_px2_s)
        self._t_us = self._travelled_us = 0

    def join(self, still: DepthImage, view: MapView, earlier: MapView | None) -> DepthImage:
        """What moves hides what lies behind it, and erases what the map had made of it.

        `earlier` is the view of about 100 ms before, if there is one.
        """
        cells = self._stereo.match(view.frame, view.T_world_rect)
        events, pixels = fresh_events(view.frame, self._rectified.size)
        mapped = np.nan_to_num(self._rectified.focal_times_baseline / still.depth)
        disparity, variance = cells["disparity"].copy(), cells["variance"].copy()
        behind = disparity - np.maximum(NEARER_SHARE * disparity, AGREEMENT_PX)

        moving = np.zeros(disparity.shape, bool)
        if earlier:
            moving = self._mostly(pixels, self._new(events, pixels, disparity, view, earlier))
        moving &= variance < np.square(MOVING_SIGMA * disparity)
        resting = self._at_rest(view, float(disparity.max()))
        unmapped = behind > grown(self._to_cells(mapped), MAP_REACH_CELLS)
        shown = resting | moving | unmapped & (variance < np.square(UNMAPPED_SIGMA * disparity))

        self._travelled_us += 0 if resting and view.state != State.LOST else view.frame.t_us - self._t_us
        self._t_us = view.frame.t_us
        self._vacated.predict(self._travelled_us, view.T_world_rect)
        self._vacated.update(disparity * moving, variance)
        gone = np.abs(mapped - self._to_pixels(self._vacated.estimates["disparity"])) < AGREEMENT_PX
        gone |= mapped < self._to_pixels(behind * shown)

        # A slice holds a sample of the events. Under way the outline is drawn thin, as the background fires too.
        fired = mask_of(pixels, mapped.shape, 2 if resting else 1)
        now = self._to_pixels(disparity * shown) * fired
        image = depth_image(still.t_us, now, self._to_pixels(variance), self._rectified)
        kept = np.flatnonzero(~gone & (mapped > 0) & (now == 0))
        image.depth.flat[kept], confidence_of(image).flat[kept] = (
            still.depth.flat[kept],
            confidence_of(still).flat[kept],
        )
        return image

    def _at_rest(self, view: MapView, largest_disparity: float) -> bool:
        """A rig whose motion is unknown counts as resting: there is no map then, so all that fires is shown."""
        if view.frame.t_us not in view.poses:
            return True
        speed, turn = np.linalg.norm(view.poses[view.frame.t_us][1].reshape(2, 3), axis=1)
        return bool(self._rectified.K[0, 0] * turn + largest_disparity * speed / self._rectified.baseline_m < REST_PX_S)

    def _new(self, events: Array, pixels: Array, disparity: Array, view: MapView, earlier: MapView) -> Array:
        """Which events had no edge of their polarity in the earlier surface, where a still thing would have been."""
        rectified, (u, v), cell = self._rectified, pixels.T, self._stereo.cell_px
        step = inverse(earlier.T_world_rect) @ view.T_world_rect
        P = reprojection(step, rectified.K, rectified.focal_times_baseline)
        matched = disparity[v // cell, u // cell]
        then = P @ np.array([*events[:, :2].T, np.ones(len(u)), matched])
        then = (then[:2] / np.maximum(then[2], 1e-6)).T
        testable = ((then >= 0) & (then < np.subtract(rectified.size, 1))).all(1) & (matched > 0)
        u, v = np.rint(then * testable[:, None]).astype(int).T
        surface = earlier.frame.left
        dark = surface > -LEAST_BRIGHTNESS, surface < LEAST_BRIGHTNESS  # for OFF and for ON events
        off, on = (cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_C, 3)[v, u] for mask in dark)
        tolerance_px = TOLERANCE_PX + TOLERANCE_SHARE * np.linalg.norm(then - events[:, :2], axis=1)
        return testable & (np.where(events[:, 3] > 0, on, off) > tolerance_px)

    def _mostly(self, pixels: Array, chosen: Array) -> Array:
        """The cells in whose window most events are chosen ones."""
        counts = np.zeros((2, *self._stereo.grid), np.float32)
        np.add.at(counts, (chosen.astype(int), *(pixels[:, ::-1] // self._stereo.cell_px).T), 1)
        others, own = (cv2.boxFilter(count, -1, (WINDOW_CELLS, WINDOW_CELLS), normalize=False) for count in counts)
        return (own > NEW_SHARE * (own + others)) & (own >= FEWEST_NEW)

    def _to_cells(self, image: Array) -> Array:
        """Each cell's largest value."""
        cell = self._stereo.cell_px
        return cv2.dilate(image, np.ones((cell, cell), np.uint8), anchor=(0, 0))[::cell, ::cell].copy()

    def _to_pixels(self, cells: Array) -> Array:
        (width, height), cell = self._rectified.size, self._stereo.cell_px
        return cells.repeat(cell, 1).repeat(cell, 0)[:height, :width]
