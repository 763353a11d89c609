"""The second stage: frames and poses in; the tracker's map, depth images and clouds out."""

from collections.abc import Sequence

import numpy as np

from esvo_py import edges as e
from esvo_py.data import Array, DepthImage, EdgeMap, Finding, Frame, Motion, State
from esvo_py.geometry import R_BODY_OPTICAL, rotate_twist, transform
from esvo_py.mapping.alignment import survey
from esvo_py.mapping.block import BlockMapper
from esvo_py.mapping.drawing import draw_edges
from esvo_py.rig import Rig
from esvo_py.settings import Settings

LEAST_STRUCTURE = 0.15  # a frame with less is only noise
MISALIGNED_PX = 0.5
LEAST_DISPARITY_PX = 1.5


class Mapper:
    """`poses` is "tracked" (the mapper corrects them), "given" (it trusts them) or "static" (the rig stands still)."""

    def __init__(self, rig: Rig, settings: Settings, poses: str = "tracked") -> None:
        self._rectified, self._poses = rig.rectified, poses
        self._block = BlockMapper(rig.rectified, settings, poses_fixed=poses != "tracked")
        self._T_odom_rect = transform(R_BODY_OPTICAL) @ rig.rectified.T_left_rect
        self._T_world_odom = np.eye(4)
        self._epoch: int | None = None
        self._frame: Frame | None = None
        self._surveyed = self._swapped = False

    def step(self, frame: Frame, motions: Sequence[Motion]) -> EdgeMap | None:
        """Takes a frame and the motions of its slices. Returns the tracker's next map, if there is a new one."""
        self._frame = None
        has_structure = frame.slices[-1].structure > LEAST_STRUCTURE
        if not self._surveyed and has_structure and (result := survey(frame)):
            shift, self._swapped = result
            self._surveyed = not self._swapped
            self._block.window.misalignment[e.ROW_SHIFT] = shift if abs(shift) > MISALIGNED_PX else 0
        if not self._surveyed:
            return None

        last = motions[-1] if motions and motions[-1].t_us == frame.t_us else None
        if last and last.state != State.WAITING:
            self._follow(last)
        if last is None or last.state in (State.WAITING, State.LOST):
            return self._edge_map(frame, self._block.provisional_edges(frame), True) if has_structure else None

        self._frame = frame
        if last.state == State.HOLDING or not has_structure:
            return None
        T_left_rect, R_rect = self._rectified.T_left_rect, self._rectified.R_rect[0]
        poses = {
            motion.t_us: (self._T_world_odom @ motion.T_odom_left @ T_left_rect, rotate_twist(R_rect, motion.twist))
            for motion in motions
            if motion.state == State.TRACKING and motion.epoch == last.epoch
        }
        self._T_world_odom = self._block.step(frame, poses) @ self._T_world_odom
        return self._edge_map(frame, self._block.edges, False)

    def depth(self) -> DepthImage | None:
        """The depth at the last frame, or None if its pose is unknown."""
        if self._frame is None:
            return None
        edges = self._block.trusted_edges(self._T_world_odom @ self._T_odom_rect)
        return DepthImage(self._frame.t_us, draw_edges(edges, self._rectified.pinhole))

    def local_points(self) -> Array:
        """The points that are still being refined: (n, 3) float32, in the world."""
        return self._block.local_points()

    def global_points(self) -> Array:
        """The whole map, of bounded size: (n, 3) float32, in the world."""
        return self._block.global_points()

    @property
    def misalignment_px(self) -> float:
        """How far below the left image's rows the right image's lie, at the centre. It is corrected for."""
        return float(self._block.window.misalignment[e.ROW_SHIFT] + self._block.window.misalignment[3] * 0)

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the rig."""
        if self._swapped:
            return [Finding("swapped", "left and right are swapped: exchange the two event streams, or their topics")]
        found = []
        if abs(self.misalignment_px) > MISALIGNED_PX:
            message = f"the right image lies {self.misalignment_px:+.1f} px off the left one's rows; calibrate again"
            found.append(Finding("misaligned", message))
        if len(self._block.edges):
            disparity = np.median(self._block.edges[:, e.RHO]) * self._rectified.focal_times_baseline
            if disparity < LEAST_DISPARITY_PX:
                message = (
                    f"the median disparity is {disparity:.1f} px, so depth and scale are unsure; widen the baseline"
                )
                found.append(Finding("short_baseline", message))
        return found

    def _follow(self, motion: Motion) -> None:
        if motion.epoch != self._epoch:
            self._epoch, self._T_world_odom = motion.epoch, motion.T_world_odom
            self._block.start_afresh()
        self._T_odom_rect = motion.T_odom_left @ self._rectified.T_left_rect

    def _edge_map(self, frame: Frame, edges: Array, provisional: bool) -> EdgeMap:
        misalignment = self._block.window.misalignment
        return EdgeMap(frame.t_us, edges, self._T_odom_rect, self._T_world_odom, misalignment, provisional)
