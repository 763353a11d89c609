"""The mapping node: frames and poses in; the tracker's map, depth, clouds and map.ply out."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from nav_msgs.msg import Odometry
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_srvs.srv import Trigger

from esvo_py.data import FRAME_US, Array, Finding, Motion, State
from esvo_py.errors import EsvoError, SettingsError
from esvo_py.io.results import MAP, DepthWriter, Moments, TrajectoryWriter, read_poses, write_map
from esvo_py.mapping.stage import Mapper
from esvo_py.numerics.geometry import apply, inverse
from esvo_py.ros import cdr
from esvo_py.ros.follower import Follower
from esvo_py.ros.frames import Tree, matrix_of, nanoseconds
from esvo_py.ros.node import ALL_LATCHED, TFMessage, best_effort, take
from esvo_py.ros.wire import Parcel, Setup
from esvo_py.tracking.given import GivenPoses

PATIENCE_NS = 150_000_000  # for a frame's poses
CLOUD_PERIODS_NS = {"points": 100_000_000, "map": 2_000_000_000}
LIVE_POSES = "odometry", "tf"


class MappingNode(Follower):
    """Maps along the tracker's poses or, alone, along those of the robot or a file. It skips to the newest frame."""

    def __init__(self) -> None:
        super().__init__("mapping")
        source = self.parameters.poses
        if source == "tf" and TFMessage is None:
            raise SettingsError("poses is 'tf', but tf2_msgs is not installed; use 'odometry'")
        self._rows = None if source in ("", "static", *LIVE_POSES) else read_poses(Path(source).expanduser())
        self._mapper: Mapper | None = None
        self._waiting: deque[tuple[Parcel, int]] = deque(maxlen=16)
        self._newest: Parcel | None = None
        self._tracked: deque[Parcel] = deque(maxlen=16)
        self._given, self._tree, self._R_level = GivenPoses(), Tree(), np.eye(3)
        self._posed, self._stepped_s = False, 0.0
        self._cloud_sent_ns = dict.fromkeys(CLOUD_PERIODS_NS, 0)
        self._moments = self.output and Moments(self.output)
        given = source not in ("", "static")
        self._trajectory = TrajectoryWriter(self.output, append=True) if self.output and given else None
        self._depth_file: DepthWriter | None = None

        self._clouds = {name: self.create_publisher(PointCloud2, name, 1) for name in CLOUD_PERIODS_NS}
        self._depth = self.create_publisher(Image, "depth/image", 2)
        self._depth_info = self.create_publisher(CameraInfo, "depth/camera_info", 2)
        self._send_map = self.internal_sender("edges", 1)
        self.create_service(Trigger, "save_map", self._save_map)
        self.compile()
        self._frames = self.internal_inbox("frames", 4)
        self.wakers = [self._frames]
        if source == "":
            self.wakers.append(self.internal_inbox("motions", 10))
        elif source == "odometry":
            self.wakers.append(self.inbox(Odometry, "odometry", best_effort(200), raw=False))
        elif source == "tf":
            self.wakers.append(self.inbox(TFMessage, "/tf", best_effort(200), raw=False))
            self.create_subscription(TFMessage, "/tf_static", lambda tf: self._tree.add(tf.transforms), ALL_LATCHED)

    def start(self, setup: Setup) -> None:
        source = self.parameters.poses
        self._mapper = Mapper(
            setup.rig, self.parameters.settings, {"": "tracked", "static": "static"}.get(source, "given")
        )
        self._given = GivenPoses() if self._rows is None else GivenPoses.from_rows(self._rows)
        if self.output and self.parameters.save_depth and not self._depth_file:
            self._depth_file = DepthWriter(self.output, setup.rig.rectified)

    def work(self) -> None:
        frames = self.parcels(self._frames)
        self._waiting.extend(frames)
        self._newest = frames[-1][0] if frames else self._newest
        self._take_poses()
        if not self.setup:
            return
        overdue_ns = time.time_ns() - PATIENCE_NS
        due = [
            k for k, (frame, arrival_ns) in enumerate(self._waiting) if arrival_ns < overdue_ns or self._covered(frame)
        ]
        if due:
            newest = [self._waiting.popleft()[0] for _ in range(due[-1] + 1)][-1]
            self.dropped["shed frames"] += self.follow(self.setup, newest, FRAME_US)
            self._step(self.setup, newest)

    def ready(self) -> bool:
        return self._mapper is not None and self.connected(*self.wakers)

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        if self._mapper is None:
            return "time_surface to have a calibration", {}, []
        values = {
            "local points": len(self._mapper.local_points()),
            "map points": len(self._mapper.global_points()),
            "misalignment px": round(self._mapper.misalignment_px, 2),
        }
        awaited = "" if self._posed else f"poses from {self.parameters.poses or 'tracking'}"
        return (
            "events from time_surface" if time.monotonic() - self._stepped_s > 1 else awaited,
            values,
            self._mapper.findings,
        )

    def finish(self, folder: Path) -> dict[str, Any]:
        for writer in (self._depth_file, self._moments, self._trajectory):
            if writer:
                writer.close()
        write_map(folder / MAP, self._levelled_points())
        return {"misalignment_px": self._mapper.misalignment_px} if self._mapper else {}

    def _take_poses(self) -> None:
        source, setup = self.parameters.poses, self.setup
        for parcel, _ in self.parcels(self.wakers[1]) if source == "" else ():
            self._tracked.append(parcel)
            newest = parcel.content[0][-1]
            self.last = self.last if newest.state == State.WAITING else newest
        for message, _ in take(self.wakers[1]) if source in LIVE_POSES else ():
            if source == "tf":
                self._tree.add(message.transforms)
            if not (setup and self._newest):
                continue
            if source == "odometry":
                header, T_odom_base = (
                    message.header,
                    matrix_of(message.pose.pose.position, message.pose.pose.orientation),
                )
                self._add_pose(setup, self._newest, nanoseconds(header.stamp), T_odom_base)
            for edge in message.transforms if source == "tf" else ():
                if edge.header.frame_id == setup.odom_frame:
                    T = self._tree.lookup(setup.odom_frame, setup.base_frame)
                    self._add_pose(setup, self._newest, nanoseconds(edge.header.stamp), T)

    def _add_pose(self, setup: Setup, frame: Parcel, stamp_ns: int, T_odom_base: Array | None) -> None:
        """Puts a pose on sensor time by the newest frame's two times."""
        if T_odom_base is not None and np.isfinite(T_odom_base).all() and abs(stamp_ns - frame.stamp_ns) < 2e9:
            self._given.add(frame.t_us + (stamp_ns - frame.stamp_ns) // 1000, T_odom_base @ setup.T_base_left)

    def _covered(self, frame: Parcel) -> bool:
        """Whether the frame's poses have come, or never will."""
        if self.parameters.poses == "":
            return any(parcel.run == frame.run and parcel.t_us >= frame.t_us for parcel in self._tracked)
        return self.parameters.poses not in LIVE_POSES or self._given.latest_us >= frame.t_us

    def _motions(self, frame: Parcel) -> Sequence[Motion]:
        for parcel in self._tracked:
            if (parcel.run, parcel.t_us) == (frame.run, frame.t_us):
                motions, self._R_level = parcel.content
                return list(motions)
        return self._given.motions(frame.content)

    def _step(self, setup: Setup, frame: Parcel) -> None:
        assert self._mapper
        motions = self._motions(frame)
        self._posed = self.parameters.poses == "static" or any(motion.state != State.WAITING for motion in motions)
        with self.timed():
            edge_map = self._mapper.step(frame.content, motions)
        if edge_map and not edge_map.epoch:  # the base, not the camera, starts at the origin
            edge_map = replace(edge_map, T_odom_rect=setup.T_base_left @ setup.rig.rectified.T_left_rect)
        if edge_map:
            self._send_map(Parcel(frame.run, frame.t_us, self.continued(setup, edge_map)))
        if self._trajectory:
            for motion in motions:
                self._trajectory.add(motion.t_us, motion.T_world_left)
        self._mapper.depth_stage.step(self._mapper.view())
        self._share_depth(setup, self._mapper, frame)
        self._share_clouds(setup, self._mapper, frame.stamp_ns, motions)
        self._stepped_s = time.monotonic()

    def _share_clouds(self, setup: Setup, mapper: Mapper, stamp_ns: int, motions: Sequence[Motion]) -> None:
        """Where another node owns the robot's TF, our world is not linked to it, but the camera is."""
        given = self.parameters
        world = setup.odom_frame if given.poses in LIVE_POSES else setup.map_frame
        linked = given.poses or (given.publish_tf and given.publish_map_tf)
        for name, points in (("points", mapper.local_points), ("map", mapper.global_points)):
            publisher, due = self._clouds[name], abs(stamp_ns - self._cloud_sent_ns[name]) >= CLOUD_PERIODS_NS[name]
            if not (due and self._posed and publisher.get_subscription_count()):
                continue
            self._cloud_sent_ns[name] = stamp_ns
            if linked or name == "map":
                publisher.publish(cdr.cloud(stamp_ns, world, points()))
            else:
                seen = apply(inverse(motions[-1].T_world_left), points())
                publisher.publish(cdr.cloud(stamp_ns, setup.left_frame, seen))

    def _share_depth(self, setup: Setup, mapper: Mapper, frame: Parcel) -> None:
        watched = self._depth.get_subscription_count()
        kept = self._moments and self._moments.wants(frame.t_us)
        depth = mapper.depth() if watched or kept or self._depth_file else None
        if self._moments:
            self._moments.add(frame.content, depth)
        if depth and self._depth_file:
            self._depth_file.add(depth)
        if depth and watched:
            self._depth.publish(cdr.image(frame.stamp_ns, setup.rect_frame, depth.depth))
        if self._depth_info.get_subscription_count():
            rectified = setup.rig.rectified
            self._depth_info.publish(cdr.camera_info(frame.stamp_ns, setup.rect_frame, rectified.size, rectified.K))

    def _levelled_points(self) -> Array:
        return self._mapper.global_points() @ self._R_level.T if self._mapper else np.empty((0, 3))

    def _save_map(self, _: Any, response: Any) -> Any:
        path = (self.output or Path.cwd()).absolute() / f"map-{datetime.now():%Y%m%d-%H%M%S-%f}.ply"
        try:
            write_map(path, self._levelled_points())
            response.success, response.message = True, str(path)
        except EsvoError as error:
            response.success, response.message = False, str(error)
        return response
