"""The mapping node's second thread, which makes, publishes and saves depth, so that no pose and no map waits for it."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from threading import Lock

from sensor_msgs.msg import CameraInfo, Image, PointCloud2

from esvo_py.data import Array, MapView
from esvo_py.depth.stage import DepthStage
from esvo_py.numerics.geometry import apply
from esvo_py.ros import cdr
from esvo_py.ros.follower import Follower
from esvo_py.ros.navigation import Navigation
from esvo_py.ros.wire import Parcel, Setup


@dataclass(frozen=True)
class Outputs:
    """The frames in which what is made of one view is published."""

    points_frame: str
    T_points_rect: Array
    grid_frame: str | None  # None while the camera has yet to be found in a saved map


class DepthWorker:
    """Always takes the newest view; those that it had no time for are counted as `shed depth frames`.

    Hold `busy` to read the depth stage from another thread.
    """

    def __init__(self, node: Follower) -> None:
        self.busy, self.seconds = Lock(), 0.0
        self._node, self._thread = node, ThreadPoolExecutor(1, "depth")
        self.navigation = Navigation(node) if node.parameters.occupancy else None
        self._jobs: list[Future[None]] = []
        self._depth = node.create_publisher(Image, "depth/image", 2)
        self._confidence = node.create_publisher(Image, "depth/confidence", 2)
        self._info = node.create_publisher(CameraInfo, "depth/camera_info", 2)
        self._points = node.create_publisher(PointCloud2, "points", 1)

    def offer(self, setup: Setup, stage: DepthStage, frame: Parcel, view: MapView | None, outputs: Outputs) -> None:
        """Returns at once. Raises what an earlier view raised."""
        for job in list(self._jobs):
            if job.cancel():  # it had not begun
                self._node.dropped["shed depth frames"] += 1
            elif job.done():
                job.result()
            else:
                continue
            self._jobs.remove(job)
        self._jobs.append(self._thread.submit(self._work, setup, stage, frame, view, outputs))

    def wait(self) -> None:
        """Returns when all that was offered is done."""
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.result()

    def _work(self, setup: Setup, stage: DepthStage, frame: Parcel, view: MapView | None, outputs: Outputs) -> None:
        results, rectified, began_s = self._node.results, setup.rig.rectified, time.thread_time()
        watched = [publisher.get_subscription_count() for publisher in (self._depth, self._confidence, self._points)]
        with self.busy:
            stage.step(view)
            depth = stage.image() if any(watched) or (results and results.saves_depth) else None
            shown = (depth or stage.preview()) if results and results.wants_frame(frame.t_us) else None
        if self.navigation and view:
            self.navigation.publish(setup, stage, frame, view, outputs.grid_frame)
        self.seconds += time.thread_time() - began_s
        if depth and watched[0]:
            self._depth.publish(cdr.image(frame.stamp_ns, setup.rect_frame, depth.depth))
        if depth and watched[1] and depth.confidence is not None:
            self._confidence.publish(cdr.image(frame.stamp_ns, setup.rect_frame, depth.confidence))
        if depth and watched[2]:
            points = apply(outputs.T_points_rect, stage.seen_points())
            self._points.publish(cdr.cloud(frame.stamp_ns, outputs.points_frame, points))
        if self._info.get_subscription_count():
            self._info.publish(cdr.camera_info(frame.stamp_ns, setup.rect_frame, rectified.size, rectified.K))
        if results:
            with self._node.saving():
                results.add_frame(frame.content, shown)
                if depth and view:
                    results.add_depth(depth, view.T_world_rect, rectified)
