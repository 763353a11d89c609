"""The second stage: frames and poses in; the tracker's map, depth images and clouds out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from esvo_py.calibration.alignment import Survey, misalignment_findings, turned_rig
from esvo_py.calibration.poses import PoseCheck
from esvo_py.data import (
    FRAME_US,
    SLICE_US,
    Array,
    DepthImage,
    EdgeMap,
    Finding,
    Frame,
    Keyframe,
    MapView,
    Motion,
    Poses,
    Revision,
    State,
)
from esvo_py.depth.stage import DepthStage
from esvo_py.mapping.block import BlockMapper
from esvo_py.mapping.cloud import Cloud
from esvo_py.mapping.inertial import Waypoint
from esvo_py.mapping.weights import surest
from esvo_py.numerics import edges as e
from esvo_py.numerics.geometry import R_BODY_OPTICAL, inverse, rigid, rotate_twist, transform
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.tracking.given import standing

RESURVEY_US = 250_000  # between two surveys of the pair, unless the tracker waits for the first verdict
CALM_RESURVEY_US = 1_000_000  # the same while nothing speaks against the pair
SILENT_SHARE = 0.1  # of the left camera's events; a right camera with fewer is silent, and there is nothing to compare


class Mapper:
    """`poses` is "tracked" (the mapper corrects them), "given" (it trusts them) or "static" (the rig stands still)."""

    def __init__(self, rig: Rig, settings: Settings, poses: str = "tracked") -> None:
        self._rig, self._rectified, self._poses = rig, rig.rectified, poses
        self._use_imu = settings.use_imu and poses == "tracked"
        self._cloud = Cloud(settings.map_points, rig.baseline_m / 10)
        self._block = BlockMapper(rig, settings, self._cloud, poses_fixed=poses != "tracked")
        self.depth_stage = DepthStage(rig, settings, poses)
        self.keyframe: Keyframe | None = None  # the one that the last step made
        self._T_odom_rect = transform(R_BODY_OPTICAL) @ rig.rectified.T_left_rect
        self._T_world_odom = np.eye(4)
        self._changes: list[tuple[int, Array]] = []  # of T_world_odom, since the last keyframe
        self._epoch = self._gaps = self._resurvey_us = 0
        self._posed: tuple[Frame, State, Poses] | None = None  # what the last frame's view is made of
        self._survey, self._pose_check = Survey(), PoseCheck()
        self._ever_doubted = False

    def step(self, frame: Frame, motions: Sequence[Motion]) -> EdgeMap | None:
        """Takes a frame and the motions of its slices. Returns the tracker's next map, if there is a new one."""
        self._posed = self.keyframe = None
        for piece in frame.slices if self._use_imu else ():
            self._block.window.inertial.add_samples(piece.imu)
        has_edges = any(piece.has_edges for piece in frame.slices[-2:])
        if has_edges:
            self._check_pair(frame)
        if self._survey.findings:
            return None
        if self._poses == "tracked":  # without a pose, depth still shows what moves
            self._posed = frame, State.LOST if self._epoch else State.WAITING, {}
            if not self._survey.passed:
                return None
        if self._poses == "static":
            motions = [standing(piece.t_us) for piece in frame.slices]

        self._block.window.rested_us += SLICE_US * sum(motion.state == State.HOLDING for motion in motions)
        doubted = bool(motions) and motions[-1].doubted
        self._ever_doubted |= doubted
        motions = [replace(motion, state=State.TRACKING) if motion.doubted else motion for motion in motions]
        last = motions[-1] if motions and motions[-1].t_us == frame.t_us else None
        if last and last.state != State.WAITING:
            self._follow(frame, last)
        if last is None or last.state in (State.WAITING, State.LOST):
            if has_edges and self._poses == "tracked":
                return self._edge_map(frame, self._block.provisional_edges(frame, np.zeros(6)), True)
            return None
        tracked = [m for m in motions if last.state == m.state == State.TRACKING and m.epoch == last.epoch]
        poses = {motion.t_us: self._pose(motion) for motion in tracked}
        if tracked and not self.depth_stage.makes_cloud:
            correction = self._block.step(frame, poses)
            if has_edges and self._poses == "given":
                self._pose_check.add(last.twist, self._block.edges["rho"], self._block.proven)
            if self._block.keyframe:
                self._correct(frame.t_us, rigid(correction @ self._T_world_odom))
                self._hand_out(self._block.keyframe)
                poses = {motion.t_us: self._pose(motion) for motion in tracked}
        self._posed = frame, State.LOST if doubted else last.state, poses
        return self._edge_map(frame, self._block.edges, False) if tracked and self._poses == "tracked" else None

    def view(self) -> MapView | None:
        """What `depth_stage.step` takes for the last frame; None if the pair has a fault or a given pose is missing."""
        if self._posed is None:
            return None
        (frame, state, poses), T_world_rect = self._posed, self._T_world_odom @ self._T_odom_rect
        edges = self._block.trusted_edges(T_world_rect)
        edges = edges[:0] if state in (State.WAITING, State.LOST) else edges
        return MapView(frame, state, T_world_rect, poses, edges, e.centre_shift(self._block.window.misalignment))

    def depth(self) -> DepthImage | None:
        """The depth at the last view that `depth_stage` was given, or None if it has no image of it."""
        return self.depth_stage.image()

    def keep_keyframes_dense(self) -> None:
        """For a caller that wants as many observations as there can be, at the cost of time."""
        self._block.dense_keyframes = True

    def observed(self, keyframe: Keyframe) -> tuple[Array, Array, Array, Array]:
        """The measurements behind the keyframe that the last step made; see `BlockMapper.observed`."""
        return self._block.observed(keyframe.T_world_rect)

    def local_points(self) -> Array:
        """The points that are still being refined: (n, 3), in the world."""
        return self.depth_stage.points if self.depth_stage.makes_cloud else self._block.local_points()

    def global_points(self) -> Array:
        """The whole map, of bounded size: (n, 3), in the world."""
        cloud = self.depth_stage.cloud if self.depth_stage.makes_cloud else self._cloud
        return cloud.including(self.local_points())

    @property
    def misalignment_px(self) -> float:
        """How far below the left image's rows the right image's lie, at the centre. It is corrected for."""
        return float(e.centre_shift(self._block.window.misalignment)[1])

    @property
    def estimated_rig(self) -> Rig:
        """The calibration with the cameras' rotation, and the IMU's mounting and delay, as they are estimated now."""
        return self._block.window.inertial.calibrated(turned_rig(self._rig, self._block.window.misalignment))

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the rig."""
        if misfit := self._pose_check.findings:  # what is estimated under such poses means nothing
            return self._survey.findings + misfit
        found = self._survey.findings + self._block.window.inertial.findings + self.depth_stage.findings
        if self._gaps:
            what = f"the old map was not found again after {self._gaps} loss(es) of tracking"
            found.append(Finding("not_recovered", f"{what}; the path may be off by the way moved blind"))
        if not self._ever_doubted:  # a map of moving things also bends the estimate of the rig
            found += misalignment_findings(e.centre_shift(self._block.window.misalignment), self._rectified.K[0, 0])
        edges = self._block.edges
        if len(edges) and e.is_distant(rho := float(np.median(edges["rho"])), self._rectified.pinhole):
            what = f"the median disparity is {rho * self._rectified.focal_times_baseline:.1f} px"
            what += ", so depth and scale are unsure, and poses count as lost unless an IMU confirms them"
            found.append(Finding("short_baseline", f"{what}; widen the baseline"))
        return found

    def _check_pair(self, frame: Frame) -> None:
        left, right = np.sum([(len(piece.left), len(piece.right)) for piece in frame.slices], axis=0)
        if frame.t_us < self._resurvey_us or right < SILENT_SHARE * left:
            return
        passed, misalignment = self._survey.passed, self._block.window.misalignment
        self._survey.add(frame, self.misalignment_px)
        if self._survey.passed and not passed and abs(self._survey.row_shift_px - self.misalignment_px) > 1:
            misalignment[e.PITCH] = self._survey.row_shift_px - misalignment[e.ROW_SHIFT]  # less is found by refining
        if self._survey.passed or self._survey.findings or self._poses != "tracked":
            self._resurvey_us = frame.t_us + (CALM_RESURVEY_US if self._survey.calm else RESURVEY_US)

    def _hand_out(self, keyframe: Keyframe) -> None:
        changed_us, changes = map(np.array, zip(*self._changes))
        T_odom_rect = inverse(self._T_world_odom) @ keyframe.T_world_rect
        revision = Revision(*self._block.window.poses(), T_odom_rect, changed_us, changes)
        self.keyframe, self._changes = replace(keyframe, revision=revision if self._poses == "tracked" else None), []

    def _follow(self, frame: Frame, motion: Motion) -> None:
        """Notes the pose. If tracking has started afresh, ties it to the old map, or else begins a new one."""
        self._T_odom_rect = motion.T_odom_left @ self._rectified.T_left_rect
        if not self._epoch:
            self._epoch = motion.epoch
            if not self._changes:
                self._correct(motion.t_us - FRAME_US, motion.T_world_odom)
            if motion.at_rest is not None:
                gyro_bias, gravity = motion.at_rest.reshape(2, 3)
                self._block.window.inertial.start_from_rest(gyro_bias, self._T_world_odom[:3, :3] @ gravity)
        elif motion.epoch != self._epoch and motion.state == State.TRACKING:
            self._epoch = motion.epoch
            had_map = len(self._block.edges) > 0
            correction = self._block.recover(frame, *self._pose(motion))
            if correction is None:
                self._gaps += had_map
            else:
                self._correct(frame.t_us, rigid(correction @ self._T_world_odom))

    def _correct(self, t_us: int, T_world_odom: Array) -> None:
        self._T_world_odom = T_world_odom
        self._changes.append((t_us, T_world_odom))

    def _pose(self, motion: Motion) -> tuple[Array, Array]:
        T_world_rect = self._T_world_odom @ motion.T_odom_left @ self._rectified.T_left_rect
        return T_world_rect, rotate_twist(self._rectified.R_rect[0], motion.twist)

    def _edge_map(self, frame: Frame, edges: Array, provisional: bool) -> EdgeMap:
        misalignment = self._block.window.misalignment
        poses = self._T_odom_rect, self._T_world_odom
        now = None
        if self.keyframe and self._posed and (t_us := frame.t_us - 2 * SLICE_US) in self._posed[2]:
            now = Waypoint(t_us, *self._posed[2][t_us])  # the newest pose that a late IMU's samples still cover
        imu = self._block.window.inertial.estimate(self._block.window.covariance, now)
        kept = surest(edges, np.zeros(len(edges), bool) if provisional else self._block.moving.covers(edges))
        edges, proven = edges.take(kept), np.zeros(len(kept), bool) if provisional else self._block.proven[kept]
        return EdgeMap(frame.t_us, edges, *poses, misalignment, frame.decay_s, self._epoch, provisional, imu, proven)
