"""What the mapping node publishes with `occupancy`: a laser scan of what is there now, and the occupancy grid."""

import time
from array import array

import numpy as np
from nav_msgs.msg import OccupancyGrid
from rclpy.time import Time
from sensor_msgs.msg import LaserScan
from std_msgs.msg import Header

from esvo_py.data import Array, Finding, MapView, State
from esvo_py.depth.occupancy import SCAN_BEAMS, OccupancyMapper, warm_up
from esvo_py.depth.shared import LEAST_DISPARITY_PX
from esvo_py.depth.stage import UNPOSED, DepthStage
from esvo_py.depth.submaps import UNKNOWN, Grid, OccupancyMap, Submap
from esvo_py.errors import ResultsError
from esvo_py.evaluation.trajectory import poses_at
from esvo_py.ros.follower import Follower
from esvo_py.ros.node import LATCHED
from esvo_py.ros.wire import Parcel, Setup

GRID_PERIOD_S = 1.0  # Nav2's global costmap is updated about this often
GRID_LOAD = 0.05  # of the depth thread's time, at most: a large grid comes less often, so that scans do not wait


class Navigation:
    """`update` belongs to the node's main thread, and `publish` to its depth thread."""

    def __init__(self, node: Follower) -> None:
        self._node, self._inbox = node, node.internal_inbox("corrections", LATCHED)
        self._scan = node.create_publisher(LaserScan, "scan", 5)
        self._grid = node.create_publisher(OccupancyGrid, "occupancy", LATCHED)
        self._mapper: OccupancyMapper | None = None
        self._earlier: list[Submap] = []  # from before a jump in time or a new calibration
        self._corrections: Parcel | None = None  # rows of time and T_map_world, from the slam node
        self._shown: tuple[object, ...] | None = None  # what the last grid was made of
        self._resets, self._grid_due_s = 0, 0.0
        warm_up()

    def update(self) -> None:
        """Takes the slam node's newest corrections."""
        for parcel, _ in self._node.parcels(self._inbox):
            self._corrections = parcel

    def submaps(self) -> list[Submap]:
        """All since the last reset."""
        return self._earlier + (self._mapper.submaps() if self._mapper else [])

    @property
    def findings(self) -> list[Finding]:
        """For the end of the run: until then, a missing floor or map is a state that may pass."""
        return self._mapper.findings if self._mapper and not self._earlier else []

    def publish(self, setup: Setup, stage: DepthStage, frame: Parcel, view: MapView, world_frame: str | None) -> None:
        """`world_frame` is None while the camera has yet to be found in a saved map."""
        assert stage.occupancy
        if stage.occupancy is not self._mapper:
            self._earlier = [] if frame.resets > self._resets else self.submaps()
            self._mapper, self._resets = stage.occupancy, frame.resets
        stamp = Time(nanoseconds=frame.stamp_ns).to_msg()
        if self._scan.get_subscription_count() and (image := stage.image()):
            rectified = setup.rig.rectified
            T_base_rect = setup.T_base_left @ rectified.T_left_rect
            T_world_rect = T_base_rect if view.state == State.WAITING else view.T_world_rect
            ranges = stage.occupancy.scan(image, T_world_rect, T_base_rect, posed=view.state not in UNPOSED)
            header = Header(stamp=stamp, frame_id=setup.base_frame)
            self._scan.publish(_scan_message(header, ranges, rectified.focal_times_baseline / LEAST_DISPARITY_PX))
        if world_frame and time.monotonic() >= self._grid_due_s:
            began_s = time.monotonic()
            self._publish_grid(Header(stamp=stamp, frame_id=world_frame), stage.occupancy.voxel_m)
            self._grid_due_s = began_s + max(GRID_PERIOD_S, (time.monotonic() - began_s) / GRID_LOAD)

    def _publish_grid(self, header: Header, voxel_m: float) -> None:
        """Only if it has changed. The first is a single unknown cell, as Nav2 does not start without a grid."""
        submaps, corrections = self.submaps(), self._corrections
        parts = submaps[-1] if submaps else None, corrections
        if self._shown and all(new is old for new, old in zip(parts, self._shown)):
            return
        self._shown, grid = parts, Grid(np.full((1, 1), UNKNOWN, np.int8), np.zeros(3), voxel_m)
        rows = corrections.content if corrections and corrections.resets >= self._resets else np.empty((0, 8))
        if submaps:
            try:
                grid = OccupancyMap(submaps, lambda t: poses_at(rows, t) if len(rows) else np.eye(4)).grid()
            except ResultsError as error:
                self._node.complain("map_full", str(error))
                return
        message = OccupancyGrid(header=header, data=array("b", grid.cells.tobytes()))
        message.info.map_load_time, message.info.resolution = header.stamp, float(grid.resolution_m)
        message.info.height, message.info.width = grid.cells.shape
        corner = message.info.origin.position
        corner.x, corner.y, corner.z = grid.origin.tolist()
        self._grid.publish(message)


def _scan_message(header: Header, ranges: Array, furthest_m: float) -> LaserScan:
    step = 2 * np.pi / SCAN_BEAMS
    angles = {"angle_min": -np.pi, "angle_max": np.pi - step, "angle_increment": step}
    return LaserScan(header=header, range_max=furthest_m, ranges=array("f", ranges.tobytes()), **angles)
