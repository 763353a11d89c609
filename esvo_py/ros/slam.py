"""The slam node: keyframes in; the correction of `map` to `odom`, the corrected cloud and the saved map out.

No pose waits for it: the tracking node goes on publishing with the last correction that it has heard.
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseArray, PoseWithCovarianceStamped
from sensor_msgs.msg import PointCloud2

from esvo_py.data import Array, Finding, Keyframe
from esvo_py.errors import ResultsError
from esvo_py.evaluation.trajectory import rows_of
from esvo_py.io.results import PLACES
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import check_rig, read_saved_map, write_saved_map, write_slam_results
from esvo_py.numerics.geometry import inverse
from esvo_py.ros import cdr
from esvo_py.ros.follower import Follower
from esvo_py.ros.frames import matrix_of, zeroing
from esvo_py.ros.node import LATCHED
from esvo_py.ros.slam_link import QUEUED_KEYFRAMES
from esvo_py.ros.wire import Parcel, Setup
from esvo_py.slam.place_map import PlaceMap
from esvo_py.slam.registration import warm_up
from esvo_py.slam.stage import Slam

SAVE_PERIOD_S = 30.0  # what a power cut loses at most
SHOW_PERIOD_S = 2.0  # between two clouds, which may hold megabytes
DOTS_PER_LOOP = 20  # loops are drawn as a cloud, which needs no further message package


class SlamNode(Follower):
    """Keeps one map through jumps in time, new calibrations and restarts of the other nodes."""

    def __init__(self) -> None:
        super().__init__("slam")
        source = self.parameters.path("map")
        self._saved = read_saved_map(source) if source else None
        self._left_behind: PlaceMap | None = None  # by an earlier slam node of this run
        if self.results and (self.results.folder / PLACES).exists():
            self._left_behind = read_saved_map(self.results.folder)
        self._slam: Slam | None = None
        self._last: Keyframe | None = None  # as the mapper sent it
        self._piece = self._resets = self._stamp_ns = 0
        self._R_level = np.eye(3)
        self._T_world_left: Array | None = None
        self._local_points: Array | None = None
        self._saved_s = self._shown_s = time.monotonic()
        self._unsaved = self._unshown = False

        self._send_correction = self.internal_sender("correction", LATCHED)
        self._send_cloud = self.internal_sender("cloud", LATCHED)
        self._send_corrections = self.internal_sender("corrections", LATCHED)  # over time, for the occupancy grid
        self._answer = self.internal_sender("saved", 10)
        self._places = self.create_publisher(PoseArray, "places", LATCHED)
        self._loops = self.create_publisher(PointCloud2, "loops", LATCHED)
        self.create_subscription(PoseWithCovarianceStamped, "/initialpose", self._take_initial_pose, 1)
        warm_up()
        self._motions = self.internal_inbox("motions", 1)  # read only for /initialpose
        self._keyframes, self._saves = (
            self.internal_inbox("keyframes", QUEUED_KEYFRAMES),
            self.internal_inbox("save", 1),
        )
        self.wakers = [self._keyframes, self._saves]

    def start(self, setup: Setup, reset: bool) -> None:
        if self._saved:
            check_rig(self._saved, setup.rig)
        if reset or self._slam is None:
            self._slam = Slam(setup.rig, self.parameters.settings, self._left_behind or self._saved)
            self._unshown = True

    def tick(self) -> None:
        super().tick()
        now_s = time.monotonic()
        if self._slam and self.results and self._unsaved and now_s > self._saved_s + SAVE_PERIOD_S:
            self._saved_s, self._unsaved = now_s, False
            with self.saving():
                self._save(self._slam, self.results.folder / PLACES)
        if self._slam and self.setup and self._unshown and now_s > self._shown_s + SHOW_PERIOD_S:
            self._show(self._slam, self.setup)

    def work(self) -> None:
        parcels, requests = self.parcels(self._keyframes), self.parcels(self._saves)
        if self.setup:
            for parcel, _ in parcels:
                self._step(self.setup, parcel)
        for request, _ in requests:
            self._answer(Parcel(0, 0, (request.content, self._save_on_request(Path(request.content)))))

    def ready(self) -> bool:
        return self._slam is not None and self.connected(self._keyframes)

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        if self._slam is None:
            return "time_surface to have a calibration", {}, []
        # Being unlocalised is a state that may pass. Only at the end is it a finding.
        findings = [finding for finding in self._slam.findings if finding.kind != "not_localised"]
        awaited = "" if self._in_map(self._slam) else "a place of the saved map to come into view"
        return awaited, self._slam.figures(), findings

    def finish(self, results: ResultsWriter) -> None:
        if self._slam:
            with self.timed():
                self._slam.finish(self._local_points)
            results.add_findings(self._slam.findings)
            write_slam_results(results, self._slam, self._R_level)
        results.note(stage_seconds={"slam": self.stage_seconds})

    def _in_map(self, slam: Slam) -> bool:
        return slam.localised or self._saved is None

    def _step(self, setup: Setup, parcel: Parcel) -> None:
        keyframe, self._local_points, self._R_level, T_last_heard = parcel.content
        if keyframe is None:
            return
        if self._last and parcel.resets > self._resets:
            self.start(setup, reset=True)
        assert self._slam
        if self._last is None and T_last_heard is not None:
            self._resume(self._slam, T_last_heard)
        self._left_behind = None
        # A new mapper counts its keyframes and pieces from 0 again, and has none of the old landmarks.
        if self._last and (keyframe.id <= self._last.id or keyframe.piece != self._last.piece):
            self._piece += 1
        self._last, self._resets, self._stamp_ns = keyframe, parcel.resets, parcel.stamp_ns
        with self.timed():
            self._slam.step(replace(keyframe, piece=self._piece))
        self._publish_correction(self._slam)

    def _resume(self, slam: Slam, T_last_heard: Array) -> None:
        """Goes on from where an earlier slam node of this run had put the camera, if there was one."""
        if self._left_behind or not np.array_equal(T_last_heard, slam.T_map_world):
            slam.resume(T_last_heard)
            self.complain("slam_restarted", "the slam node has restarted; the poses before that lack its corrections")

    def _publish_correction(self, slam: Slam) -> None:
        self._send_correction(Parcel(0, 0, slam.T_map_world if self._in_map(slam) else None))
        self._unsaved = self._unshown = True

    def _show(self, slam: Slam, setup: Setup) -> None:
        self._shown_s, self._unshown = time.monotonic(), False
        cloud = None
        if slam.corrects or self._saved:
            points = slam.points() if self._in_map(slam) else slam.map.cloud(slam.mapped_places())
            cloud = points.astype(np.float32), slam.levelling(self._R_level) if self._in_map(slam) else np.eye(3)
        self._send_cloud(Parcel(0, 0, cloud, resets=self._resets))
        if self.parameters.occupancy and slam.corrects:
            t_us, T_map_world = slam.corrections()
            self._send_corrections(Parcel(0, 0, rows_of(t_us / 1e6, T_map_world), resets=self._resets))
        self._places.publish(cdr.poses(self._stamp_ns, setup.map_frame, slam.map.poses(slam.mapped_places())))
        lines = slam.loop_lines() if self._in_map(slam) else np.empty((0, 2, 3))
        dots = np.linspace(lines[:, 0], lines[:, 1], DOTS_PER_LOOP).reshape(-1, 3)
        self._loops.publish(cdr.cloud(self._stamp_ns, setup.map_frame, dots))

    def _save(self, slam: Slam, path: Path) -> None:
        if (place_map := slam.map_to_save(self._R_level)).places:
            write_saved_map(path, place_map)

    def _save_on_request(self, path: Path) -> str:
        """Why it failed, or nothing."""
        if self._slam is None or self.setup is None:
            return ""
        self._slam.finish()
        self._show(self._slam, self.setup)
        try:
            self._save(self._slam, path)
            if self.results:
                self._save(self._slam, self.results.folder / PLACES)
        except ResultsError as error:
            return str(error)
        return ""

    def _take_initial_pose(self, message: PoseWithCovarianceStamped) -> None:
        """Takes the base's position and heading. Its tilt is better known than RViz or a person can give it."""
        if self._slam is None or self.setup is None:
            return
        with np.errstate(invalid="ignore"):
            T_map_base = matrix_of(message.pose.pose.position, message.pose.pose.orientation)
        if message.header.frame_id not in ("", self.setup.map_frame) or not np.isfinite(T_map_base).all():
            what = f"/initialpose was ignored; expected a finite pose with a quaternion, in {self.setup.map_frame}"
            self.complain("initial_pose", what)
            return
        for parcel, _ in self.parcels(self._motions):
            if anchor := parcel.content[2]:
                self._T_world_left = anchor.T_world_odom @ anchor.T_odom_left
        T_world_base = np.eye(4) if self._T_world_left is None else self._T_world_left @ inverse(self.setup.T_base_left)
        self._slam.hint(inverse(zeroing(T_map_base)) @ zeroing(T_world_base))
        self._publish_correction(self._slam)
