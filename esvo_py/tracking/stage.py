"""The third stage: slices and maps in; a pose and a velocity for every slice out."""

from collections import deque
from copy import copy
from dataclasses import replace

import numpy as np

from esvo_py import edges as e
from esvo_py.data import SLICE_US, Array, EdgeMap, Finding, Motion, Slice, State
from esvo_py.geometry import moved, rotation_between, transform
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.tracking import filter as f
from esvo_py.tracking import vision
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.inertial import Inertial
from esvo_py.tracking.lock import OVER_CHANCE, Lock
from esvo_py.tracking.pace import Pace

UP = np.array([0.0, 0, 1])
FEWEST_EDGES = 30
KEPT_SLICES, TRIAL_SLICES = 30, 3
START_PX, TRAIL_PX, TRANS = 0.1, 4.0, 0.5
STEP_DOUBT_PX, MOST_STEPS = 0.5, 10
PATIENCE_US = 60_000  # without a lock, before tracking ends; half as long if there are edges that do not fit
DEAD_RECKONING_US = 3_000_000
TRACKED_EVENTS = 2000
MAP_ERROR, MAP_CREEP = 0.006, 0.002
DRIFT = 0.003  # of the way moved and turned


class Tracker:
    """Follows the camera in the odom frame, which never jumps; the mapper's corrections go into T_world_odom."""

    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._rectified, self._inertial, self._most_events = rig.rectified, Inertial(rig), settings.events_per_slice
        self._filter = self._last_good = MotionFilter(np.eye(4), 0, np.ones(4))
        self._map: EdgeMap | None = None
        self._offer: EdgeMap | None = None
        self._slices: deque[Slice] = deque(maxlen=KEPT_SLICES)
        self._lock, self._faint_lock = Lock(0.6), Lock(0.95)
        self._state, self._epoch, self._T_world_odom = State.WAITING, 0, np.eye(4)
        self._travelled = np.zeros(6)
        self._up, self._pace = UP, Pace()

    def set_map(self, edge_map: EdgeMap) -> None:
        """Takes the mapper's latest map."""
        if len(edge_map.edges) < FEWEST_EDGES:
            return
        if edge_map.provisional:
            self._offer = edge_map
        elif edge_map.epoch == self._epoch:
            self._map, self._T_world_odom = edge_map, edge_map.T_world_odom

    def step(self, piece: Slice) -> Motion:
        """The motion at the end of the slice."""
        self._slices.append(piece)
        if self._map and self._state == State.TRACKING:
            self._track(piece, self._map)
        elif self._map and self._state == State.HOLDING:
            self._hold(piece, self._map)
        else:
            if self._state == State.LOST:
                self._coast(piece)
            if self._offer and piece.t_us >= self._offer.t_us + TRIAL_SLICES * SLICE_US:
                self._start(self._offer)
        return self._motion(piece.t_us)

    @property
    def imu_in_use(self) -> bool:
        """Whether there is an IMU that agrees with the cameras."""
        return self._inertial.in_use

    @property
    def R_level(self) -> Array:
        """The turn of the world that would make its z axis point up, as far as gravity is known by now."""
        return rotation_between(self._up, UP)

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the IMU."""
        return [self._inertial.finding] if self._inertial.finding else []

    def _start(self, offer: EdgeMap) -> None:
        """Tries the slices since a provisional map, with the velocity unknown, and takes over if they lock."""
        self._offer, first = None, offer.epoch == 0 and self._state == State.WAITING
        up = self._inertial.up(np.concatenate([piece.imu for piece in self._slices])) if first else None
        level = np.eye(3) if up is None else rotation_between(offer.T_odom_rect[:3, :3] @ up, UP)
        offer = replace(offer, T_odom_rect=transform(level) @ offer.T_odom_rect)
        depth = 1 / np.median(offer.edges[:, e.RHO])
        sigma = np.outer((START_PX, TRAIL_PX / offer.decay_s), (depth * TRANS, 1)).ravel() / self._rectified.K[0, 0]
        trial, lock = MotionFilter(offer.T_odom_rect, offer.t_us, sigma), Lock(0.6)
        trial.x[f.TWIST] = self._filter.x[f.TWIST]
        for piece in self._slices:
            if offer.t_us < piece.t_us < offer.t_us + KEPT_SLICES * SLICE_US:
                lock.add(self._follow(trial, piece, offer))
        if lock:
            self._filter, self._last_good, self._lock, self._map = trial, copy(trial), lock, offer
            self._state, self._epoch, self._T_world_odom = State.TRACKING, offer.t_us, offer.T_world_odom
            self._up = level @ UP if first else self._up  # an IMU that turns out wrong must not leave the world tilted
            self._inertial.restart()

    def _track(self, piece: Slice, edge_map: EdgeMap) -> None:
        pairing = self._follow(self._filter, piece, edge_map)
        self._inertial.update(self._filter, piece.imu, seeing=bool(self._lock))
        self._lock.add(pairing)
        self._faint_lock.add(pairing)
        slow = self._pace.is_slowing(self._filter, edge_map, piece, pairing, self._inertial.in_use)
        if (
            (self._lock or self._faint_lock)
            if slow
            else (self._lock and pairing.paired > OVER_CHANCE * pairing.by_chance + 8)
        ):
            self._last_good = copy(self._filter)
            if self._inertial.in_use:
                self._up = -self._T_world_odom[:3, :3] @ self._filter.x[f.GRAVITY]
        elif self._filter.t_us - self._last_good.t_us > PATIENCE_US // (2 if piece.has_edges else 1):
            self._filter, self._offer = copy(self._last_good), None
            self._state = State.HOLDING if slow else State.LOST
            self._lock, self._faint_lock = Lock(0.6), Lock(0.95)
            if slow:
                self._filter.rest(piece.t_us)
            else:
                for missed in self._slices:
                    if missed.t_us > self._filter.t_us + SLICE_US:
                        self._coast(missed)

    def _hold(self, piece: Slice, edge_map: EdgeMap) -> None:
        """The pose stays exactly as it is until the edges fire again."""
        self._filter.rest(piece.t_us - SLICE_US // 2)
        events, pinhole = self._thinned(piece), self._rectified.pinhole
        pairing = vision.pair(self._filter, edge_map, events, -SLICE_US * 0.5e-6, pinhole)
        self._lock.add(pairing)
        self._faint_lock.add(pairing)
        if self._lock or self._faint_lock:
            self._state, self._last_good = State.TRACKING, copy(self._filter)
        elif all(recent.has_edges for recent in self._slices) or self._inertial.turning(self._filter, piece.imu):
            self._state, self._last_good = State.LOST, copy(self._filter)

    def _coast(self, piece: Slice) -> None:
        """Follows the IMU for a while, and otherwise comes to a halt."""
        t_us = piece.t_us - SLICE_US // 2
        if self._inertial.in_use and t_us - self._last_good.t_us < DEAD_RECKONING_US:
            self._filter.predict(t_us)
            self._inertial.update(self._filter, piece.imu, seeing=False)
        else:
            self._filter.brake(t_us)

    def _follow(self, motion: MotionFilter, piece: Slice, edge_map: EdgeMap) -> vision.Pairing:
        """Aligns the slice in one step, or in several short ones while the velocity is unsure."""
        pinhole, events = self._rectified.pinhole, self._thinned(piece)
        flow_doubt = vision.doubt_px(motion, edge_map, pinhole)[1]
        steps = min(int(flow_doubt * SLICE_US * 1e-6 / STEP_DOUBT_PX) + 1, MOST_STEPS)
        step_s = SLICE_US * 1e-6 / steps
        for k in range(-steps, 0):
            motion.predict(piece.t_us + round((k + 0.5) * step_s * 1e6))
            part = [rows[slice(*rows[:, 2].searchsorted((k * step_s, (k + 1) * step_s)))] for rows in events]
            pairing = vision.pair(motion, edge_map, part if steps > 1 else events, (k + 0.5) * step_s, pinhole)
            vision.align(motion, pairing)
        self.pairing = pairing
        return pairing

    def _thinned(self, piece: Slice) -> list[Array]:
        return [np.ascontiguousarray(rows[:: len(rows) // TRACKED_EVENTS + 1]) for rows in (piece.left, piece.right)]

    def _motion(self, t_us: int) -> Motion:
        motion, R_left_rect = self._filter, self._rectified.T_left_rect[:3, :3]
        ahead_s = 0.0 if self._state == State.WAITING else (t_us - motion.t_us) * 1e-6
        T_odom_left = moved(motion.T_odom_rect, ahead_s * motion.twist) @ self._rectified.T_left_rect.T
        pose_axes, twist_axes = np.eye(6), np.zeros((6, 6))
        pose_axes[3:, 3:], twist_axes[:3, :3], twist_axes[3:, 3:] = motion.R, R_left_rect @ motion.R.T, R_left_rect
        twist = twist_axes @ (motion.x[f.TWIST] + ahead_s * motion.x[f.ACCELERATIONS])
        speeds = np.hypot.reduce(twist.reshape(2, 3), axis=1).repeat(3)
        self._travelled += speeds * (SLICE_US * 1e-6)
        pose_covariance = pose_axes @ motion.P[f.POSE, f.POSE] @ pose_axes.T + np.diag((DRIFT * self._travelled) ** 2)
        twist_covariance = twist_axes @ motion.twist_covariance(ahead_s) @ twist_axes.T
        twist_covariance += np.diag((MAP_ERROR * speeds + MAP_CREEP) ** 2)
        return Motion(
            t_us, self._state, T_odom_left, self._T_world_odom, twist, pose_covariance, twist_covariance, self._epoch
        )
