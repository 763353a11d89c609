"""The third stage: slices and maps in; a pose and a velocity for every slice out."""

import math
from collections import deque
from copy import copy
from dataclasses import replace

import numpy as np

from esvo_py.data import SLICE_US, Array, EdgeMap, Finding, Motion, Slice, State
from esvo_py.numerics.geometry import moved, rotation_between, transform
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.tracking import filter as f
from esvo_py.tracking.activity import Activity
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.inertial import Inertial
from esvo_py.tracking.quality import Lock, Pace
from esvo_py.tracking.vision import Vision

UP = np.array([0.0, 0, 1])
FEWEST_EDGES = 30
KEPT_SLICES, TRIAL_SLICES = 30, 3
START_PX, START_TRAIL_PX = 0.1, 4.0  # at a cold start: doubt of the position, and of the way moved in one decay
WAKING_PX = 0.3  # the camera has crept about this far before its events stand out from the noise
PATIENCE_US = 75_000  # without a lock, before tracking ends; a third as long at a stop or amid unknown edges
DEAD_RECKONING_US = 3_000_000

# What the filter cannot see, because it takes the map as right.
DRIFT = 0.005  # of the way moved and turned
DISPARITY_ERROR_PX = 0.07  # shared by all points, so it is an error of scale
MAP_CREEP = 0.003  # m/s and rad/s


class Tracker:
    """Follows the camera in the odom frame, which never jumps; the mapper's corrections go into T_world_odom."""

    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._rectified, self._inertial = rig.rectified, Inertial(rig)
        self._use_imu = settings.use_imu
        self._filter = self._last_good = MotionFilter(np.eye(4), 0, np.ones(4))
        self._vision: Vision | None = None
        self._offer: EdgeMap | None = None
        self._slices: deque[Slice] = deque(maxlen=KEPT_SLICES)
        self._lock, self._pace, self._activity = Lock(), Pace(), Activity(rig.rectified.size)
        self._state, self._epoch, self._T_world_odom = State.WAITING, 0, np.eye(4)
        self._up, self._moved_m, self._turned = UP, 0.0, 0.0

    def set_map(self, edge_map: EdgeMap) -> None:
        """Takes the mapper's latest map."""
        if len(edge_map.edges) < FEWEST_EDGES:
            return
        if edge_map.provisional:
            self._offer = edge_map
        elif edge_map.epoch == self._epoch:
            self._vision, self._T_world_odom = Vision(edge_map, self._rectified.pinhole), edge_map.T_world_odom

    def step(self, piece: Slice) -> Motion:
        """The motion at the end of the slice."""
        piece = piece if self._use_imu else replace(piece, imu=piece.imu[:0])
        if self._slices and piece.t_us - self._slices[-1].t_us > KEPT_SLICES * SLICE_US:
            self._skip_to(piece.t_us - SLICE_US)
        self._slices.append(piece)
        if self._vision and self._state == State.TRACKING:
            self._track(piece, self._vision)
        elif self._vision and self._state == State.HOLDING:
            self._hold(piece, self._vision)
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
        """What has been wrong with the IMU."""
        return [self._inertial.finding] if self._inertial.finding else []

    def _skip_to(self, t_us: int) -> None:
        """Nothing is known of a long gap between slices, so no motion is carried across it."""
        self._slices.clear()
        self._offer = None
        if self._state in (State.TRACKING, State.LOST):
            self._state = State.LOST
            self._filter.rest(t_us)
            self._inertial.restart()

    def _start(self, offer: EdgeMap) -> None:
        """Tries the slices since a provisional map, with the velocity unknown, and takes over if they lock."""
        self._offer, first = None, offer.epoch == 0 and self._state == State.WAITING
        up = self._inertial.up(np.concatenate([piece.imu for piece in self._slices])) if first else None
        level = np.eye(3) if up is None else rotation_between(offer.T_odom_rect[:3, :3] @ up, UP)
        offer = replace(offer, T_odom_rect=transform(level) @ offer.T_odom_rect)
        vision, lock = Vision(offer, self._rectified.pinhole), Lock()
        doubt = np.array([START_PX, START_TRAIL_PX / offer.decay_s]) / self._rectified.K[0, 0]
        trial = MotionFilter(offer.T_odom_rect, offer.t_us, np.outer(doubt, (0.5 / vision.typical_rho, 1)).ravel())
        trial.x[f.TWIST] = self._filter.x[f.TWIST]
        for piece in self._slices:
            if offer.t_us < piece.t_us < offer.t_us + KEPT_SLICES * SLICE_US:
                lock.add(vision.follow(trial, piece), piece.structure)
        if lock.firm:
            if self._state == State.WAITING:  # the way moved during the trial would be a jump in odom
                trial.predict(self._slices[-1].t_us - SLICE_US // 2)
                back = offer.T_odom_rect[:3, 3] - trial.x[f.POSITION]
                trial.x[f.POSITION] += back
                shifted = transform(np.eye(3), back) @ offer.T_odom_rect
                vision = Vision(replace(offer, T_odom_rect=shifted), self._rectified.pinhole)
            self._filter, self._last_good, self._lock, self._vision = trial, copy(trial), lock, vision
            self._state, self._epoch, self._T_world_odom = State.TRACKING, offer.t_us, offer.T_world_odom
            self._up = level @ UP if first else self._up  # an IMU that turns out wrong must not leave the world tilted
            self._inertial.restart()

    def _track(self, piece: Slice, vision: Vision) -> None:
        evidence = vision.follow(self._filter, piece)
        self._lock.add(evidence, piece.structure)
        self._inertial.update(self._filter, piece.imu, seeing=self._lock.firm)
        self._pace.add(evidence, flow := vision.flow(self._filter), piece)
        if self._inertial.in_use:
            self._up = -self._T_world_odom[:3, :3] @ self._filter.x[f.GRAVITY]
        elif not piece.has_edges:
            self._pace.bound(self._filter, flow)
        if self._lock.firm or (self._lock.faint and self._pace.slowing):
            self._last_good = copy(self._filter)
        elif self._filter.t_us - self._last_good.t_us > PATIENCE_US // (
            3 if piece.has_edges or self._pace.slowing else 1
        ):
            self._give_up(piece.t_us)

    def _give_up(self, t_us: int) -> None:
        """Goes back to the last state that the events bore out, and from there rests or coasts."""
        self._filter, self._offer, self._lock = copy(self._last_good), None, Lock()
        self._state = State.HOLDING if self._pace.slowing else State.LOST
        if self._state == State.HOLDING:
            self._filter.rest(t_us)
        for missed in self._slices:
            if missed.t_us > self._filter.t_us + SLICE_US:
                self._coast(missed)

    def _hold(self, piece: Slice, vision: Vision) -> None:
        """The pose stays exactly as it is until the map's edges fire again."""
        self._filter.rest(piece.t_us - SLICE_US // 2)
        calm = self._activity.calm_part(piece, vision.pixels)
        self._lock.add(vision.watch(self._filter, calm), piece.structure, resting=True)
        if self._lock.faint:
            self._filter.loosen(f.POSE, WAKING_PX / self._rectified.K[0, 0] * np.repeat([1 / vision.typical_rho, 1], 3))
            self._state, self._last_good = State.TRACKING, copy(self._filter)
        elif self._inertial.turning(self._filter, piece.imu) or self._everything_moves():
            self._state, self._last_good = State.LOST, copy(self._filter)

    def _everything_moves(self) -> bool:
        return all(piece.has_edges for piece in self._slices) and self._activity.widespread

    def _coast(self, piece: Slice) -> None:
        """Follows the IMU for a while, and otherwise comes to a halt."""
        t_us = piece.t_us - SLICE_US // 2
        if self._inertial.in_use and t_us - self._last_good.t_us < DEAD_RECKONING_US:
            self._filter.predict(t_us)
            self._inertial.update(self._filter, piece.imu, seeing=False)
        else:
            self._filter.brake(t_us)

    def _motion(self, t_us: int) -> Motion:
        """The filter stands in the middle of the slice, so this looks a little ahead."""
        motion, T_left_rect = self._filter, self._rectified.T_left_rect
        ahead_s = 0.0 if self._state == State.WAITING else (t_us - motion.t_us) * 1e-6
        T_odom_left = moved(motion.T_odom_rect, ahead_s * motion.twist) @ T_left_rect.T
        axes = np.eye(12, 18)  # from the state to a Motion's pose and twist
        axes[f.ANGLE, f.ANGLE], axes[f.RATE, f.RATE] = motion.R, T_left_rect[:3, :3]
        axes[f.VELOCITY, f.VELOCITY] = T_odom_left[:3, :3].T
        axes[f.TWIST, f.ACCELERATIONS] = ahead_s * axes[f.TWIST, f.TWIST]
        twist, covariance = axes[f.TWIST] @ motion.x[f.MOTION], axes @ motion.P[f.MOTION, f.MOTION] @ axes.T

        speed, rate = math.hypot(*twist[:3].tolist()), math.hypot(*twist[3:].tolist())
        self._moved_m, self._turned = self._moved_m + speed * SLICE_US * 1e-6, self._turned + rate * SLICE_US * 1e-6
        depth_m = 1 / self._vision.typical_rho if self._vision else 1
        scale_error = DISPARITY_ERROR_PX * depth_m / self._rectified.focal_times_baseline
        creep = math.hypot(scale_error * speed, DRIFT * rate * depth_m, MAP_CREEP), math.hypot(DRIFT * rate, MAP_CREEP)
        covariance.flat[::13] += np.square([DRIFT * self._moved_m, DRIFT * self._turned, *creep]).repeat(3)
        covariances = covariance[f.POSE, f.POSE], covariance[f.TWIST, f.TWIST]
        return Motion(t_us, self._state, T_odom_left, self._T_world_odom, twist, *covariances, self._epoch)
