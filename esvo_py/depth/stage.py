"""The depth stage: the mapper's view of each frame in; depth images out. No pose ever waits for it."""

from dataclasses import replace

import numpy as np

from esvo_py.calibration.alignment import realigned
from esvo_py.data import Array, DepthImage, MapView, State
from esvo_py.depth import create
from esvo_py.depth.drawing import draw_edges
from esvo_py.mapping.cloud import Cloud
from esvo_py.numerics.geometry import apply
from esvo_py.rig import Rig
from esvo_py.settings import Settings

POINTS_PER_IMAGE = 5000


class DepthStage:
    """`poses` is as for the Mapper. Views may be skipped, so a slow method can run in a thread of its own."""

    def __init__(self, rig: Rig, settings: Settings, poses: str) -> None:
        self._rectified, self._poses = rig.rectified, poses
        self._method = create(settings.mapper, rig.rectified, still=poses == "static")
        self._view: MapView | None = None
        self._image: DepthImage | None = None
        self._fresh = False
        self.makes_cloud = self._method is not None and poses != "tracked"  # then there are no landmarks
        self.cloud = Cloud(settings.map_points, rig.baseline_m / 10)
        self.points = np.empty((0, 3))  # of the last image, in the world

    def step(self, view: MapView | None) -> None:
        """Takes the view of a frame, or None for a frame whose pose is unknown."""
        self._view, self._fresh = view, view is not None and view.state == State.HOLDING
        if not (view and view.poses and self._method):
            return
        if image := self._method.step(realigned(view.frame, view.row_shift_px), view.poses):
            self._image, self._fresh = image, True
            if self.makes_cloud:
                self._keep_points(image, view.T_world_rect)

    def image(self) -> DepthImage | None:
        """The depth at the last view, or None if its pose is unknown or the method made no image of it."""
        if self._view is None:
            return None
        if self._method:
            return replace(self._image, t_us=self._view.frame.t_us) if self._image and self._fresh else None
        return DepthImage(self._view.frame.t_us, draw_edges(self._view.edges, self._rectified.pinhole))

    def _keep_points(self, image: DepthImage, T_world_rect: Array) -> None:
        """The clouds are made of measured pixels. A still rig keeps nothing old."""
        if self._poses != "static":
            self.cloud.add(self.points)
        v, u = np.nonzero(image.depth > 0 if image.confidence is None else image.confidence > 0)
        v, u = (index[:: len(index) // POINTS_PER_IMAGE + 1] for index in (v, u))
        rays = np.column_stack([u, v, np.ones(len(u))]) @ np.linalg.inv(self._rectified.K).T
        self.points = apply(T_world_rect, rays * image.depth[v, u, None])
