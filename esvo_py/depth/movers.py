"""Joins a depth image of the still world with instantaneous stereo on whatever moves."""

import cv2
import numpy as np

from esvo_py.calibration.alignment import realigned
from esvo_py.data import Array, DepthImage, MapView, State
from esvo_py.depth.fusion import ESTIMATE, FORGOTTEN_SIGMA_PX, DepthFilter
from esvo_py.depth.instant import InstantStereo
from esvo_py.depth.novelty import new_events
from esvo_py.depth.shared import AGREEMENT_PX, confidence_of, depth_image, fresh_events, grown, mask_of
from esvo_py.rig import Rectified

REST_PX_S = 2.0  # below this image motion the world's own edges hardly fire, so whatever fires is moving
WINDOW_CELLS = 5  # the side of the window whose events decide whether a cell moves
NEW_SHARE, FEWEST_NEW = 0.45, 20  # of a window's events: a still scene's noise stays well below both
NEARER_SHARE = 0.1  # of the depth: one thing is in front of another if nearer by this, and by AGREEMENT_PX
MAP_REACH_CELLS = 4  # the map explains a match if it has something as near within this
MOVING_SIGMA = 0.05  # of the depth: a less certain match may only seem to move because it is wrong
UNMAPPED_SIGMA = 0.012  # of the depth: a less certain match of a still thing waits for the map, which does better
VACATED_S = 1.0  # of travel: by then the mapper has dropped the landmarks that it had put on a moving thing


class Movers:
    """Brings an image of the still world up to date with what fires now."""

    def __init__(self, rectified: Rectified) -> None:
        self._rectified, self._stereo = rectified, InstantStereo(rectified)
        # Where things have moved. Its clock stops at rest, when the mapper learns nothing.
        drift_px2_s = FORGOTTEN_SIGMA_PX**2 / VACATED_S
        self._vacated = DepthFilter(self._stereo.grid, self._stereo.K, rectified.focal_times_baseline, drift_px2_s)
        self._travelled_us = 0
        self._view: MapView | None = None  # the last one that was looked at, and what was found in it:
        self._cells = np.zeros(self._stereo.grid, ESTIMATE)
        self._moving, self._resting = np.zeros(self._stereo.grid, bool), True
        self._fired: Array = np.empty((0, 2), np.int32)

    def look(self, view: MapView, earlier: MapView | None) -> None:
        """Matches what fires in a view, and finds what of it moves. `earlier` is the view of about 100 ms before."""
        if view is self._view:
            return
        self._cells = self._stereo.match(realigned(view.frame, view.right_shift_px), view.T_world_rect)
        disparity, variance = self._cells["disparity"].copy(), self._cells["variance"].copy()
        events, self._fired = fresh_events(view.frame, self._rectified.size)
        matched = disparity[tuple(self._fired[:, ::-1].T // self._stereo.cell_px)]
        new = new_events(events, matched, view, earlier, self._rectified) if earlier else np.zeros(len(events), bool)
        self._moving = self._mostly(self._fired, new) & (variance < np.square(MOVING_SIGMA * disparity))
        self._resting = self._at_rest(view, float(disparity.max()))
        if self._view and (view.state == State.LOST or not self._resting):
            self._travelled_us += view.frame.t_us - self._view.frame.t_us
        self._vacated.predict(self._travelled_us, view.T_world_rect)
        self._vacated.update(disparity * self._moving, variance)
        self._view = view

    def join(self, still: DepthImage) -> DepthImage:
        """What moves hides what lies behind it, and erases what the still image had made of it."""
        mapped = np.nan_to_num(self._rectified.focal_times_baseline / still.depth)
        disparity, variance = self._cells["disparity"], self._cells["variance"]
        behind = disparity - np.maximum(NEARER_SHARE * disparity, AGREEMENT_PX)
        unmapped = behind > grown(self._to_cells(mapped), MAP_REACH_CELLS)
        shown = self._resting | self._moving | unmapped & (variance < np.square(UNMAPPED_SIGMA * disparity))
        gone = self._has_moved(mapped) | (mapped < self._to_pixels(behind * shown))

        # A slice holds a sample of the events. Under way the outline is drawn thin, as the background fires too.
        now = self._to_pixels(disparity * shown) * mask_of(self._fired, mapped.shape, 2 if self._resting else 1)
        image = depth_image(still.t_us, now, self._to_pixels(variance), self._rectified)
        kept = np.flatnonzero(~gone & (mapped > 0) & (now == 0))
        image.depth.flat[kept] = still.depth.flat[kept]
        confidence_of(image).flat[kept] = confidence_of(still).flat[kept]
        return image

    def removed_from(self, image: DepthImage) -> DepthImage:
        """The image of the still world alone."""
        gone = self._has_moved(self._rectified.focal_times_baseline / image.depth)
        return DepthImage(image.t_us, np.where(gone, np.float32(np.nan), image.depth), confidence_of(image) * ~gone)

    def _has_moved(self, disparity: Array) -> Array:
        """The pixels that are near, in place and in depth, to where things move or have just moved."""
        moved = grown(self._vacated.estimates["disparity"].copy(), WINDOW_CELLS // 2)
        tolerance = (AGREEMENT_PX + 2 * NEARER_SHARE * moved) * (moved > 0)
        return np.abs(disparity - self._to_pixels(moved)) < self._to_pixels(tolerance)

    def _at_rest(self, view: MapView, largest_disparity: float) -> bool:
        """A rig whose motion is unknown counts as resting: there is no map then, so all that fires is shown."""
        if view.frame.t_us not in view.poses:
            return True
        speed, turn = np.linalg.norm(view.poses[view.frame.t_us][1].reshape(2, 3), axis=1)
        return bool(self._rectified.K[0, 0] * turn + largest_disparity * speed / self._rectified.baseline_m < REST_PX_S)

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
