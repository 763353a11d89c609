"""The depth stage: the mapper's view of each frame in; depth images and occupancy out. No pose ever waits for it."""

from collections import deque
from dataclasses import replace

import numpy as np

from esvo_py.calibration.alignment import realigned
from esvo_py.data import Array, DepthImage, Finding, MapView, State
from esvo_py.depth import create
from esvo_py.depth.block import map_image
from esvo_py.depth.dense import Dense
from esvo_py.depth.movers import Movers
from esvo_py.depth.occupancy import PERIOD_US, OccupancyMapper
from esvo_py.depth.shared import measured_points
from esvo_py.mapping.cloud import Cloud
from esvo_py.numerics.geometry import apply
from esvo_py.rig import Rig
from esvo_py.settings import Settings

POINTS_PER_IMAGE = 5000  # in a cloud: about as many as the block mapper has landmarks
# Motion is judged against the second of the earlier views: 100 ms ago, in which a slow walker crosses a few pixels.
# The first one after a start will not do, as the still world's edges have not all fired by then.
EARLIER_VIEWS = 3
UNPOSED = State.WAITING, State.LOST


class DepthStage:
    """`poses` is as for the Mapper. Views may be skipped, so a slow method can run in a thread of its own."""

    def __init__(self, rig: Rig, settings: Settings, poses: str) -> None:
        self._rectified, self._static = rig.rectified, poses == "static"
        self._method = create(settings, rig.rectified, self._static)
        self.findings: list[Finding] = getattr(self._method, "findings", [])
        self._movers = Movers(rig.rectified)
        self.occupancy = OccupancyMapper(rig.rectified) if settings.occupancy else None
        own_dense = settings.mapper not in ("dense", "learned")
        self._dense = Dense(rig.rectified, PERIOD_US) if settings.occupancy and own_dense else None
        self._views: deque[MapView] = deque(maxlen=EARLIER_VIEWS + 1)  # without a gap in which the pose was unknown
        self._made: DepthImage | None = None  # the method's latest
        self._image: DepthImage | None = None  # of the last view, once it has been asked for
        self.makes_cloud = self._static or (self._method is not None and poses != "tracked")  # there are no landmarks
        self.cloud = Cloud(settings.map_points, rig.baseline_m / 10)
        self.points = np.empty((0, 3))  # if it makes the cloud: of the last image, in the world

    def step(self, view: MapView | None) -> None:
        """Takes the view of a frame, or None for a frame that cannot be used."""
        self._image = None
        if view is None or (self._views and (view.state in UNPOSED) != (self._views[-1].state in UNPOSED)):
            self._views.clear()
            self._made = None
        if self.occupancy and view and view.state == State.LOST:
            self.occupancy.finish_submap()
        if view is None:
            return
        self._views.append(view)
        made, frame = None, realigned(view.frame, view.right_shift_px) if self._method or self._dense else view.frame
        if self._method and (view.poses or not self._method.needs_poses):
            made = self._method.step(frame, view.poses)
            self._made = made or self._made
        if self.occupancy and view.poses and not self._static:
            dense = self._dense.step(frame, view.poses) if self._dense else made
            if dense and self.occupancy.is_due(dense.t_us):
                self.occupancy.add(self._seen_movers().removed_from(dense), view.T_world_rect)
        if self._static:  # a still rig keeps nothing old
            self.points = apply(view.T_world_rect, self.seen_points()) if self.image() else self.points
        elif self.makes_cloud and made and view.poses:
            self.cloud.add(self.points)
            self.points = apply(view.T_world_rect, measured_points(made, self._rectified, POINTS_PER_IMAGE))

    def image(self) -> DepthImage | None:
        """The depth at the last view, with whatever moves. None if the method has no image due at this frame."""
        if self._image or not self._views:
            return self._image
        view = self._views[-1]
        if self._method and not self._method.needs_poses:
            return self._made if self._made and self._made.t_us == view.frame.t_us else None
        if still := self._still_image(view):
            self._image = self._seen_movers().join(still)
        return self._image

    def preview(self) -> DepthImage | None:
        """For the report's pictures. Under way it leaves out what moves, which costs ten times the rest."""
        return self._still_image(self._views[-1]) if self._views and self._views[-1].poses else self.image()

    def seen_points(self) -> Array:
        """A sample (n, 3) of the measured pixels of `image`, in the rectified left camera's frame."""
        image = self.image()
        return measured_points(image, self._rectified, POINTS_PER_IMAGE) if image else np.empty((0, 3))

    def _seen_movers(self) -> Movers:
        self._movers.look(self._views[-1], self._views[1] if len(self._views) > 2 else None)
        return self._movers

    def _still_image(self, view: MapView) -> DepthImage | None:
        """The depth of the still world. It is empty while the pose is unknown, as the view then has no edges."""
        if self._method and view.poses:
            return self._made if self._made and self._made.t_us == view.frame.t_us else None
        if self._made and view.state == State.HOLDING:
            return replace(self._made, t_us=view.frame.t_us)
        return map_image(view, self._rectified)
