"""The tracking node: slices and maps in; odometry, pose, path, quality, TF and trajectory.txt out."""

import time
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np
from std_srvs.srv import Trigger

from esvo_py.data import FRAME_US, SLICE_US, EdgeMap, Finding, Motion, Quality, State
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.numerics.geometry import inverse
from esvo_py.ros.follower import Follower
from esvo_py.ros.frames import zeroing
from esvo_py.ros.node import ALL_LATCHED
from esvo_py.ros.pose_topics import SILENT, PoseTopics, standing_in
from esvo_py.ros.timing import Budget, Latency
from esvo_py.ros.wire import Anchor, Parcel, Setup
from esvo_py.tracking.stage import Tracker

SILENT_S = 0.3  # without a slice, before the state is `silent`: Nav2's default tolerance for a transform


class TrackingNode(Follower):
    """Publishes odometry for every slice. Before the first pose, it stands at the origin."""

    def __init__(self) -> None:
        super().__init__("tracking")
        self._tracker: Tracker | None = None
        self._anchor: Anchor | None = None  # None until the mapper has said whether an earlier tracker left one
        self._state, self._quality, self._stepped_s = SILENT, Quality(), 0.0
        self._motions: list[Motion] = []
        self._held: deque[tuple[Parcel, int]] = deque()  # in lockstep: the slices that wait for a map
        self._offers: list[Parcel] = []
        self._map_due = False
        self._budget = Budget()
        self._latencies = {"closing packet": Latency(), "all packets": Latency()}

        self._topics = PoseTopics(self)
        self._send_motions = self.internal_sender("motions", 10)
        self.create_service(Trigger, "zero_odometry", self._zero_odometry)
        self.compile()
        self._slices, self._maps = self.internal_inbox("slices", 50), self.internal_inbox("edges", ALL_LATCHED)
        self.wakers = [self._slices, self._maps] if self.parameters.lockstep else [self._slices]

    def start(self, setup: Setup, reset: bool) -> None:
        self._tracker, self._motions = Tracker(setup.rig, self.parameters.settings), []

    def tick(self) -> None:
        super().tick()
        self._topics.correction.update()
        if self._state != SILENT and time.monotonic() - self._stepped_s > SILENT_S:
            self._state, self._quality, self.report_due = SILENT, Quality(), True
            self._topics.publish_quality(self.get_clock().now().nanoseconds, SILENT, self._quality, self._reset_count())

    def work(self) -> None:
        began_s, backlog = time.monotonic(), self.parcels(self._slices)
        self.update_setup()
        if not self.setup:
            return
        self._take_maps(self.setup)
        if self.parameters.lockstep:
            self._held.extend(backlog)
            while self._held and not self._map_due:
                self._step(self.setup, self._held.popleft()[0])
        elif backlog:
            stride = self._budget.stride(len(backlog), (time.time_ns() - backlog[0][1]) / 1e9)
            kept = backlog[::-stride][::-1]
            for parcel, _ in kept:
                self._step(self.setup, parcel)
            self._budget.spent(len(kept), time.monotonic() - began_s)

    def ready(self) -> bool:
        return self._tracker is not None and self._anchor is not None and self.connected(self._slices)

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        if self._tracker is None:
            return "time_surface to have a calibration", {}, []
        values: dict[str, Any] = {
            "state": self._state,
            "inlier share": round(self._quality.inlier_share, 2),
            "residual px": round(self._quality.residual_px, 2),
            "landmarks": self._quality.landmarks,
            "reset count": self._reset_count(),
            "IMU in use": self._tracker.imu_in_use,
        }
        for name, latency in self._latencies.items():
            values |= {f"latency from {name}, {figure} ms": ms for figure, ms in latency.milliseconds().items()}
        findings = list(self._tracker.findings)
        if self._state == State.LOST:
            findings.append(Finding("lost", "tracking was lost, and the pose is a prediction; face some nearby edges"))
        awaited = ""
        if self._state == SILENT:
            awaited = "events from time_surface"
        elif self._state == State.WAITING:
            awaited = "motion in view of both cameras" if self.connected(self._maps) else "the mapping node"
        return awaited, values, findings

    def finish(self, results: ResultsWriter) -> None:
        latency_ms = {name: latency.milliseconds() for name, latency in self._latencies.items()}
        results.note(stage_seconds={"tracking": self.stage_seconds}, latency_ms=latency_ms)
        if self._tracker:
            results.level(self._tracker.R_level)
            results.note(imu_in_use=self._tracker.imu_in_use)

    def _reset_count(self) -> int:
        return self._anchor.reset_count if self._anchor else 0

    def _take_maps(self, setup: Setup) -> None:
        """The mapper answers each frame with a map or with none, and with the last anchor that it has heard of."""
        for parcel, _ in self.parcels(self._maps):
            edge_map, anchor = parcel.content
            self._anchor = self._anchor or anchor or Anchor(setup.T_base_left, np.eye(4), 0, np.eye(4), 0)
            self._offers = [*self._offers[-1:], parcel] if edge_map else self._offers
            self._map_due = False

    def _continued(self, setup: Setup, edge_map: EdgeMap) -> EdgeMap:
        """Moves a provisional map to the last pose, of which a new or late mapper may not have heard."""
        if not (self._anchor and self._anchor.epoch and edge_map.provisional):
            return edge_map
        last, T_left_rect = self._anchor, setup.rig.rectified.T_left_rect
        edge_map = replace(edge_map, T_odom_rect=last.T_odom_left @ T_left_rect, odom_covariance=last.covariance)
        return replace(edge_map, T_world_odom=last.T_world_odom, epoch=last.epoch)

    def _step(self, setup: Setup, parcel: Parcel) -> None:
        self.dropped["shed slices"] += self.follow(setup, parcel, SLICE_US)
        assert self._tracker
        offers, self._offers = self._offers, []
        for offer in offers:
            if offer.run == parcel.run and offer.t_us <= parcel.t_us:
                self._tracker.set_map(self._continued(setup, offer.content[0]))
        with self.timed():
            motion = self._tracker.step(parcel.content)
        if self._anchor:
            self._publish(setup, parcel, motion, self._anchor)
        self.report_due |= self._state != motion.state
        self._state, self._quality, self._stepped_s = motion.state.value, motion.quality, time.monotonic()
        self._motions = [*(earlier for earlier in self._motions if earlier.t_us > motion.t_us - FRAME_US), motion]
        if motion.t_us % FRAME_US == 0:
            self._send_motions(Parcel(parcel.run, motion.t_us, (self._motions, self._tracker.R_level, self._anchor)))
            self._map_due = True
        if self.results:
            with self.saving():
                self.results.add_motion(motion)

    def _publish(self, setup: Setup, parcel: Parcel, motion: Motion, last: Anchor) -> None:
        if motion.state == State.WAITING:
            self._topics.publish(setup, parcel.stamp_ns, standing_in(motion.t_us, last), last)
            return
        count = last.reset_count + (motion.epoch != last.epoch)  # after a fresh start, some of the way may be missing
        self._anchor = Anchor(
            motion.T_odom_left, motion.T_world_odom, motion.epoch, last.T_zeroed_odom, count, motion.pose_covariance
        )
        self._topics.publish(setup, parcel.stamp_ns, motion, self._anchor)
        delays = [time.time_ns() - arrival_ns for arrival_ns in parcel.arrivals_ns]
        self._latencies["closing packet"].add(delays[-1:])
        self._latencies["all packets"].add(delays[:-1])

    def _zero_odometry(self, _: Any, response: Any) -> Any:
        if self.setup and (last := self._anchor):
            T_zeroed_odom = zeroing(last.T_odom_left @ inverse(self.setup.T_base_left))
            self._anchor = replace(last, T_zeroed_odom=T_zeroed_odom, reset_count=last.reset_count + 1)
        response.success, response.message = (
            True,
            f"odometry is at the origin; the reset count is {self._reset_count()}",
        )
        return response
