"""The third stage: slices and maps in; a pose and a velocity for every slice out."""

from collections import deque
from dataclasses import replace
from itertools import pairwise

import numpy as np

from esvo_py import edges as e
from esvo_py.data import SLICE_US, Array, EdgeMap, Finding, Motion, Slice, State
from esvo_py.geometry import inverse, moved, rotation_between, transform
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.tracking import filter as f
from esvo_py.tracking import vision
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.inertial import Inertial

UP = np.array([0.0, 0, 1])
FEWEST_EDGES = 40
KEPT_SLICES = 30
START_FLOW = 1.5  # how fast the image may be moving at a cold start, in focal lengths a second
STEP_DOUBT_PX, MOST_STEPS = 0.5, 10


class Tracker:
    """Follows the camera in the odom frame, which never jumps; the mapper's corrections go into T_world_odom."""

    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._rectified, self._inertial = rig.rectified, Inertial(rig)
        self._filter, self._t_us = MotionFilter(np.eye(4), 1.0), 0
        self._map: EdgeMap | None = None
        self._offer: EdgeMap | None = None
        self._slices: deque[Slice] = deque(maxlen=KEPT_SLICES)
        self._state, self._epoch, self._T_world_odom = State.WAITING, 0, np.eye(4)
        self.R_level = np.eye(3)

    def set_map(self, edge_map: EdgeMap) -> None:
        """Takes the mapper's latest map."""
        if len(edge_map.edges) < FEWEST_EDGES:
            return
        if edge_map.provisional:
            self._offer = edge_map
        elif self._state != State.WAITING:
            self._map, self._T_world_odom = edge_map, edge_map.T_world_odom

    def step(self, piece: Slice) -> Motion:
        """The motion at the end of the slice."""
        self._slices.append(piece)
        if self._state == State.WAITING and self._offer:
            self._start(self._offer)
        elif self._map:
            self._follow(piece, self._map)
        return self._motion(piece.t_us)

    @property
    def imu_in_use(self) -> bool:
        return self._inertial.in_use

    @property
    def findings(self) -> list[Finding]:
        return [self._inertial.finding] if self._inertial.finding else []

    def _start(self, offer: EdgeMap) -> None:
        self._filter = MotionFilter(offer.T_odom_rect, START_FLOW / offer.edges[:, e.RHO].mean())
        self._map, self._offer, self._t_us, self._epoch = offer, None, offer.t_us, offer.t_us
        for piece in self._slices:
            if piece.t_us > offer.t_us:
                self._follow(piece, offer)
        self._state = State.TRACKING

    def _follow(self, piece: Slice, edge_map: EdgeMap) -> None:
        pinhole = self._rectified.pinhole
        flow_doubt = vision.doubt_px(self._filter, edge_map, pinhole)[1]
        steps = min(int(flow_doubt * SLICE_US * 1e-6 / STEP_DOUBT_PX) + 1, MOST_STEPS)
        for k, (begin_s, end_s) in enumerate(pairwise(np.linspace(-SLICE_US * 1e-6, 0, steps + 1).tolist())):
            at_s = (begin_s + end_s) / 2
            t_us = piece.t_us + round(at_s * 1e6)
            self._filter.predict((t_us - self._t_us) * 1e-6)
            self._t_us = t_us
            if k == steps // 2:
                self._inertial.update(self._filter, piece.imu, t_us, True)
            left, right = (v[slice(*v[:, 2].searchsorted((begin_s, end_s)))] for v in (piece.left, piece.right))
            self.pairing = vision.pair(self._filter, edge_map, (left, right), at_s, pinhole)
            vision.align(self._filter, self.pairing)

    def _motion(self, t_us: int) -> Motion:
        motion, ahead_s = self._filter, (t_us - self._t_us) * 1e-6 * (self._state != State.WAITING)
        R_left_rect = self._rectified.T_left_rect[:3, :3]
        T_odom_left = moved(motion.T_odom_rect, ahead_s * motion.twist) @ self._rectified.T_left_rect.T
        pose_axes, twist_axes = np.eye(6), np.zeros((6, 6))
        pose_axes[3:, 3:], twist_axes[:3, :3], twist_axes[3:, 3:] = motion.R, R_left_rect @ motion.R.T, R_left_rect
        twist = twist_axes @ (motion.x[f.TWIST] + ahead_s * motion.x[f.ACCELERATIONS])
        pose_covariance = pose_axes @ motion.P[f.POSE, f.POSE] @ pose_axes.T
        twist_covariance = twist_axes @ motion.P[f.TWIST, f.TWIST] @ twist_axes.T
        return Motion(
            t_us, self._state, T_odom_left, self._T_world_odom, twist, pose_covariance, twist_covariance, self._epoch
        )
