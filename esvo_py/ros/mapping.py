"""The mapping node: frames and poses in; the tracker's map, depth, clouds and map.ply out."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from sensor_msgs.msg import PointCloud2
from std_srvs.srv import Trigger

from esvo_py.data import FRAME_US, Array, Finding, MapView, Motion, State
from esvo_py.errors import EsvoError
from esvo_py.io.camchain import to_kalibr
from esvo_py.io.results import write_map
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.mapping.stage import Mapper
from esvo_py.ros import cdr
from esvo_py.ros.depth_worker import DepthWorker, Outputs
from esvo_py.ros.follower import Follower
from esvo_py.ros.node import LATCHED
from esvo_py.ros.robot_poses import RobotPoses
from esvo_py.ros.slam_link import SlamLink
from esvo_py.ros.wire import Anchor, Parcel, Setup
from esvo_py.settings import LIVE_POSES

PATIENCE_NS = 150_000_000  # for a frame's poses
MAP_PERIOD_NS = 2_000_000_000
QUEUED_FRAMES = 16


class MappingNode(Follower):
    """Maps along the tracker's poses or, alone, along those of the robot or a file. It skips to the newest frame."""

    def __init__(self) -> None:
        super().__init__("mapping")
        self._mapper: Mapper | None = None
        self._earlier_points = np.empty((0, 3))  # of the maps before a jump in time or a new calibration
        self._waiting: deque[tuple[Parcel, int]] = deque(maxlen=QUEUED_FRAMES)
        self._newest: Parcel | None = None
        self._tracked: deque[Parcel] = deque(maxlen=QUEUED_FRAMES)
        self._given = RobotPoses(self) if self.parameters.poses else None
        self.slam = SlamLink(self)
        self._anchor: Anchor | None = None
        self._R_level = np.eye(3)
        self._posed, self._stepped_s = False, 0.0
        self._stamp_ns = self._map_sent_ns = self._map_listeners = 0

        self._map = self.create_publisher(PointCloud2, "map", LATCHED)
        self._depth = DepthWorker(self)
        self._send_edges = self.internal_sender("edges", LATCHED)
        self.create_service(Trigger, "save_map", self._save_map)
        self.compile()
        self._frames = self.internal_inbox("frames", 4)
        self._poses = self._given.inbox if self._given else self.internal_inbox("motions", 10)
        self.wakers = [self._frames, self._poses] if self._poses else [self._frames]
        self._send_edges(Parcel(-1, 0, (None, None)))  # tells a new tracker that there is no earlier pose to go on from

    def start(self, setup: Setup, reset: bool) -> None:
        kept = np.empty((0, 3)) if reset else self._global_points()
        self._earlier_points = kept[:: len(kept) // self.parameters.map_points + 1]
        source = {"": "tracked", "static": "static"}.get(self.parameters.poses, "given")
        self._mapper = Mapper(setup.rig, self.parameters.settings, source)
        if self._given:
            self._given.restart()

    def tick(self) -> None:
        super().tick()
        self.slam.update()
        if self._depth.navigation:
            self._depth.navigation.update()
        listeners = self._map.get_subscription_count()
        due = listeners > self._map_listeners or abs(self._stamp_ns - self._map_sent_ns) >= MAP_PERIOD_NS
        if self.setup and self._stamp_ns and listeners and due:
            self._map.publish(cdr.cloud(self._stamp_ns, self._world_frame(self.setup), self._cloud()[0]))
            self._map_sent_ns = self._stamp_ns
        self._map_listeners = listeners

    def work(self) -> None:
        frames = self.parcels(self._frames)
        self.update_setup()
        self._waiting.extend(frames)
        self._newest = frames[-1][0] if frames else self._newest
        if self._given:
            self._given.update(self.setup, self._newest)
        else:
            self._tracked.extend(parcel for parcel, _ in self.parcels(self._poses))
        if not self.setup:
            return
        lockstep = self.parameters.lockstep
        overdue_ns = 0 if lockstep else time.time_ns() - PATIENCE_NS
        due = [k for k, (frame, came_ns) in enumerate(self._waiting) if came_ns < overdue_ns or self._covered(frame)]
        frames = [self._waiting.popleft() for _ in range(due[-1] + 1 if due else 0)]
        for frame, _ in frames if lockstep else frames[-1:]:
            if frame.content.left.shape[::-1] != self.setup.rig.rectified.size:
                continue  # it is of the calibration before
            self.dropped["shed frames"] += self.follow(self.setup, frame, FRAME_US)
            self._step(self.setup, frame)

    def ready(self) -> bool:
        return self._mapper is not None and self.connected(*self.wakers)

    def status(self) -> tuple[str, dict[str, Any], list[Finding]]:
        if self._mapper is None:
            return "time_surface to have a calibration", {}, []
        values = {
            "local points": len(self._local_points()),
            "map points": len(self._global_points()),
            "misalignment px": round(self._mapper.misalignment_px, 2),
        }
        awaited = "" if self._posed else f"poses from {self.parameters.poses or 'tracking'}"
        silent = time.monotonic() - self._stepped_s > 1
        return "events from time_surface" if silent else awaited, values, self._mapper.findings

    def spin(self) -> None:
        try:
            super().spin()
        finally:
            self._depth.wait()

    def finish(self, results: ResultsWriter) -> None:
        results.set_map(self._global_points())
        if navigation := self._depth.navigation:
            results.set_occupancy(navigation.submaps())
            results.add_findings(navigation.findings)
        if self._mapper and self._newest:
            self.slam.send(self._newest, None, self._R_level, self._local_points())
        results.note(stage_seconds={"mapping": self.stage_seconds, "depth": self._depth.seconds})
        if self._mapper:
            estimated = to_kalibr(self._mapper.estimated_rig)
            results.note(misalignment_px=self._mapper.misalignment_px, calibration={"estimated": estimated})

    def _covered(self, frame: Parcel) -> bool:
        """Whether the frame's poses have come, or never will."""
        if self._given:
            return self._given.covers(frame)
        return any(parcel.run == frame.run and parcel.t_us >= frame.t_us for parcel in self._tracked)

    def _motions(self, frame: Parcel) -> Sequence[Motion]:
        if self._given:
            return self._given.motions(frame)
        if self._tracked:
            _, self._R_level, anchor = self._tracked[-1].content
            self._anchor = anchor or self._anchor
        matching = (parcel for parcel in self._tracked if (parcel.run, parcel.t_us) == (frame.run, frame.t_us))
        return next((list(parcel.content[0]) for parcel in matching), [])

    def _step(self, setup: Setup, frame: Parcel) -> None:
        assert self._mapper
        motions = self._motions(frame)
        self._posed = self.parameters.poses == "static" or any(motion.state != State.WAITING for motion in motions)
        with self.timed():
            edge_map = self._mapper.step(frame.content, motions)
        if edge_map and not (edge_map.epoch or self._posed):  # the base, not the camera, starts at the origin
            edge_map = replace(edge_map, T_odom_rect=setup.T_base_left @ setup.rig.rectified.T_left_rect)
        self._send_edges(Parcel(frame.run, frame.t_us, (edge_map, self._anchor)))
        if self._mapper.keyframe:
            self.slam.send(frame, self._mapper.keyframe, self._R_level)
        with self.timed():
            view = self._mapper.view()
        self._depth.offer(setup, self._mapper.depth_stage, frame, view, self._outputs(setup, view))
        if self.parameters.lockstep:
            self._depth.wait()
        if self.results and self._given:
            with self.saving():
                for motion in motions:
                    self.results.add_motion(motion)
        if self._posed:
            self._stamp_ns = frame.stamp_ns
        self._stepped_s = time.monotonic()

    def _outputs(self, setup: Setup, view: MapView | None) -> Outputs:
        """Where another node owns the robot's TF, our world is not linked to it, but the camera is."""
        given, T_map_world = self.parameters, self.slam.T_map_world
        linked = given.poses or (given.publish_tf and given.publish_map_tf)
        grid_frame = None if T_map_world is None else self._world_frame(setup)
        if view and view.state != State.WAITING and T_map_world is not None and linked:
            return Outputs(self._world_frame(setup), T_map_world @ view.T_world_rect, grid_frame)
        return Outputs(setup.left_frame, setup.rig.rectified.T_left_rect, grid_frame)

    def _world_frame(self, setup: Setup) -> str:
        return setup.odom_frame if self.parameters.poses in LIVE_POSES else setup.map_frame

    def _local_points(self) -> Array:
        assert self._mapper
        with self._depth.busy if self._mapper.depth_stage.makes_cloud else nullcontext():
            return self._mapper.local_points()

    def _global_points(self) -> Array:
        if self._mapper is None:
            return self._earlier_points
        with self._depth.busy if self._mapper.depth_stage.makes_cloud else nullcontext():  # then no tracker waits
            points = self._mapper.global_points()
        return np.concatenate([self._earlier_points, points]) if len(self._earlier_points) else points

    def _cloud(self) -> tuple[Array, Array]:
        """The whole map as the slam node has corrected it, if it has, and the rotation that levels it."""
        corrected = self.slam.cloud(self._local_points() if self._mapper else np.empty((0, 3)))
        return corrected or (self._global_points(), self._R_level)

    def _save_map(self, _: Any, response: Any) -> Any:
        folder = self.results.folder if self.results else Path.cwd()
        path = folder.absolute() / f"map-{datetime.now():%Y%m%d-%H%M%S-%f}.ply"
        try:
            self.slam.save(path.with_suffix(".npz"))
            self.slam.update()
            points, R_level = self._cloud()
            write_map(path, points @ R_level.T)
            response.success, response.message = True, str(path)
        except EsvoError as error:
            response.success, response.message = False, str(error)
        return response
