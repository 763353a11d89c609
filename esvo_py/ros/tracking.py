"""The tracking node: slices and maps in; odometry, pose, path, TF and trajectory.txt out."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from nav_msgs.msg import Odometry
from nav_msgs.msg import Path as PathMessage

from esvo_py.data import FRAME_US, SLICE_US, Finding, Motion, State
from esvo_py.io.results import StateLog, TrajectoryWriter
from esvo_py.numerics.geometry import quaternion
from esvo_py.ros import cdr
from esvo_py.ros.follower import Follower
from esvo_py.ros.frames import base_motion
from esvo_py.ros.node import TFMessage
from esvo_py.ros.timing import Budget, Latency
from esvo_py.ros.wire import Parcel, Setup
from esvo_py.tracking.stage import Tracker

PATH_POSES = 1000


class TrackingNode(Follower):
    """Publishes a pose for every slice, from the first map on."""

    def __init__(self) -> None:
        super().__init__("tracking")
        self._tracker: Tracker | None = None
        self._state, self._stepped_s = State.WAITING, 0.0
        self._motions: list[Motion] = []
        self._R_level = np.eye(3)
        self._budget, self._log = Budget(), StateLog()
        self._latencies = {"closing packet": Latency(), "all packets": Latency()}
        self._trail: list[tuple[int, list[float]]] = []
        self._trail_step_ns = self._path_sent_ns = 50_000_000
        self._trajectory = self.output and TrajectoryWriter(self.output, append=True)

        self._odometry = self.create_publisher(Odometry, "odometry", 20)
        self._pose = self.create_publisher(PoseStamped, "pose", 20)
        self._path = self.create_publisher(PathMessage, "path", 1)
        self._tf: Any = TFMessage and self.parameters.publish_tf and self.create_publisher(TFMessage, "/tf", 100)
        self._send_motions = self.internal_sender("motions", 10)
        self.compile()
        self._slices, self._maps = self.internal_inbox("slices", 50), self.internal_inbox("edges", 1)
        self.wakers = [self._slices]

    def start(self, setup: Setup) -> None:
        self._tracker, self._motions = Tracker(setup.rig, self.parameters.settings), []
        self._state = State.WAITING

    def work(self) -> None:
        began_s, backlog = time.monotonic(), self.parcels(self._slices)
        if not backlog or not self.setup:
            return
        stride = self._budget.stride(len(backlog), (time.time_ns() - backlog[0][1]) / 1e9)
        kept = backlog[::-stride][::-1]
        for parcel, _ in kept:
            self.dropped["shed slices"] += self.follow(self.setup, parcel, SLICE_US)
            self._step(self.setup, parcel)
        self._stepped_s = time.monotonic()
        self._budget.spent(len(kept), self._stepped_s - began_s)

    def ready(self) -> bool:
        return self._tracker is not None and self.connected(self._slices, self._maps)

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        if self._tracker is None:
            return "time_surface to have a calibration", {}, []
        values: dict[str, Any] = {"state": self._state.value, "IMU in use": self._tracker.imu_in_use}
        for name, latency in self._latencies.items():
            values |= {f"latency from {name}, {figure} ms": ms for figure, ms in latency.milliseconds().items()}
        findings = list(self._tracker.findings)
        if self._state == State.LOST:
            findings.append(Finding("lost", "tracking was lost, and the pose is a prediction; face some nearby edges"))
        awaited = ""
        if time.monotonic() - self._stepped_s > 0.5:
            awaited = "events from time_surface"
        elif self._state == State.WAITING:
            awaited = "motion in view of both cameras" if self.connected(self._maps) else "the mapping node"
        return awaited, values, findings

    def finish(self, folder: Path) -> dict[str, Any]:
        if self._trajectory:
            self._trajectory.close(self._R_level)
        return {
            **self._log.summary(),
            "imu_in_use": bool(self._tracker and self._tracker.imu_in_use),
            "latency_ms": {name: latency.milliseconds() for name, latency in self._latencies.items()},
        }

    def _step(self, setup: Setup, parcel: Parcel) -> None:
        assert self._tracker
        for offer, _ in self.parcels(self._maps):
            if offer.run == parcel.run and offer.t_us <= parcel.t_us:
                self._tracker.set_map(self.continued(setup, offer.content))
        with self.timed():
            motion = self._tracker.step(parcel.content)
        self._state = motion.state
        if motion.state != State.WAITING:
            self.last = motion
            self._publish(setup, parcel.stamp_ns, motion)
            delays = [time.time_ns() - arrival_ns for arrival_ns in parcel.arrivals_ns]
            self._latencies["closing packet"].add(delays[-1:])
            self._latencies["all packets"].add(delays[:-1])
        self._motions = [*(earlier for earlier in self._motions if earlier.t_us > motion.t_us - FRAME_US), motion]
        if motion.t_us % FRAME_US == 0:
            self._R_level = self._tracker.R_level  # the mapper turns its file by the same
            self._send_motions(Parcel(parcel.run, motion.t_us, (self._motions, self._R_level)))
        if self._trajectory:
            self._log.add(motion)
            if motion.state != State.WAITING:
                self._trajectory.add(motion.t_us, motion.T_world_left)

    def _publish(self, setup: Setup, stamp_ns: int, motion: Motion) -> None:
        to_tf, to_odometry = self._tf and self._tf.get_subscription_count(), self._odometry.get_subscription_count()
        if to_tf or to_odometry:
            odom, base, (T_odom_base, *rest) = (
                setup.odom_frame,
                setup.base_frame,
                base_motion(motion, setup.T_base_left),
            )
            if to_odometry:
                self._odometry.publish(cdr.odometry(stamp_ns, odom, base, T_odom_base, *rest))
            if to_tf:
                edges = [(odom, base, T_odom_base), (setup.map_frame, odom, motion.T_world_odom)]
                self._tf.publish(cdr.transforms(stamp_ns, edges if self.parameters.publish_map_tf else edges[:1]))
        if self._pose.get_subscription_count():
            self._pose.publish(cdr.pose(stamp_ns, setup.map_frame, motion.T_world_left))

        if not self._trail or abs(stamp_ns - self._trail[-1][0]) >= self._trail_step_ns:
            T = motion.T_world_left
            self._trail.append((stamp_ns, [*T[:3, 3].tolist(), *quaternion(T[:3, :3]).tolist()]))
            if len(self._trail) > PATH_POSES:  # the whole way stays in view, ever more coarsely
                self._trail, self._trail_step_ns = self._trail[::2], 2 * self._trail_step_ns
        if abs(stamp_ns - self._path_sent_ns) >= 500_000_000 and self._path.get_subscription_count():
            self._path_sent_ns = stamp_ns
            self._path.publish(cdr.path(setup.map_frame, self._trail))
