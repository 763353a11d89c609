"""The tracking stage: slices and maps in; a pose and a velocity for every slice out."""

import math
from collections import deque
from copy import copy
from dataclasses import replace
from itertools import islice

import numpy as np

from esvo_py.data import SLICE_US, Array, EdgeMap, Finding, Motion, Quality, Slice, State
from esvo_py.numerics.geometry import rotation_between, transform
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.tracking import filter as f
from esvo_py.tracking.activity import Activity
from esvo_py.tracking.doubt import Doubt, looks_misled
from esvo_py.tracking.filter import MotionFilter
from esvo_py.tracking.inertial import Inertial, Reading
from esvo_py.tracking.quality import FADED_STRUCTURE, Pace, QualityMonitor
from esvo_py.tracking.start import FEWEST_EDGES, Cover, History, Starter, Trial, spans_the_width
from esvo_py.tracking.states import TRANSITIONS, Trigger
from esvo_py.tracking.stillness import Rest, Stillness
from esvo_py.tracking.thrift import Thrift
from esvo_py.tracking.uncertainty import Uncertainty
from esvo_py.tracking.vision import ENOUGH_PROVEN, Vision

UP = np.array([0.0, 0, 1])
KEPT_SLICES = 30  # for going back over, to try a map
KEPT_READINGS = 150  # slices of the IMU, to coast from the last good pose or from a start that was too gentle to feel
BURST_SLICES = 4  # coarse time stamps leave slices empty; one this soon after edges says nothing
WAKING_PX = 0.3  # the camera has crept about this far before its events stand out from the noise
PATIENCE_US = 75_000  # of poor quality, before tracking ends; a third as long at a stop
INERTIAL_PATIENCE_US = 130_000  # the same with an IMU, which drifts a few millimetres in this time
RESTING_SPEED, RESTING_RATE = 0.05, 0.03  # m/s and rad/s; with an IMU, a silence under both is a stop
BRAKING_SLICES, SPEED_LEFT = 250, 0.3  # a braking, with the time to find the IMU still; a share of the speed before it
MAPS_AT_REST = 12  # that fail to start while the IMU is still, before the rig is taken to rest amid moving things
GLIDING_MAPS = 30  # in a row that span the view, before a rig whose IMU is still is taken to glide at constant speed
GUIDED_US = 700_000  # for this long after its velocity was last sound, the IMU is better than unproven edges
STOPPING_SLICES, FEW_EVENTS = 10, 25  # so many slow slices, each with fewer events on the map than this, are a stop
FALSE_WAKE_US = 700_000  # tracking that ends this soon after a rest, with the IMU still, followed a passer-by
GUIDED_ATTEMPTS = 30  # maps that failed at the IMU's velocity, before maps are also tried without it
USEFUL_SPEED_SIGMA = 1.0  # m/s; dead reckoning that is worse than this is given up


class Tracker:
    """Follows the camera in the odom frame, which never jumps; the mapper's corrections go into T_world_odom."""

    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._rectified, self._use_imu = rig.rectified, settings.use_imu
        self._inertial, self._stillness, self._uncertainty = Inertial(rig), Stillness(), Uncertainty(rig.rectified)
        self._filter = self._last_good = MotionFilter(np.eye(4), 0, np.ones(4))
        self._vision: Vision | None = None
        self._history: History = deque(maxlen=KEPT_SLICES)
        self._starter = Starter(rig.rectified, self._inertial, self._history)
        self._readings: deque[tuple[int, Reading | None]] = deque(maxlen=KEPT_READINGS)
        self._monitor, self._pace, self._activity = QualityMonitor(), Pace(), Activity(rig.rectified.size)
        self._state, self._epoch, self._T_world_odom = State.WAITING, 0, np.eye(4)
        self._up = self._up_without_imu = UP
        self._guided_until_us = self._held_us = self._stopping_slices = 0
        self._at_rest: Array | None = None
        self._speed_proven = False  # by a rest or by a proven map; an IMU cannot tell a wrong speed from the right one
        self._quality, self._maps_at_rest, self._wide_maps, self._attempts = Quality(), 0, 0, 0
        self._speeds: deque[float] = deque(maxlen=BRAKING_SLICES)
        self._thrift, self._doubt, self._doubted_slices = Thrift(), Doubt(), 0

    def set_map(self, edge_map: EdgeMap) -> None:
        """Takes the mapper's latest map."""
        if edge_map.imu and edge_map.epoch == self._epoch:
            self._inertial.follow(edge_map.imu, self._filter, edge_map.T_world_odom[:3, :3].T)
            unlevelled = UP if edge_map.imu.trusted else self._up_without_imu
            self._up = unlevelled if edge_map.imu.up is None else edge_map.imu.up
        if len(edge_map.edges) < FEWEST_EDGES:
            return
        if edge_map.provisional:
            self._starter.offer = edge_map
        elif edge_map.epoch == self._epoch and self._state in (State.TRACKING, State.HOLDING):
            self._vision, self._T_world_odom = Vision(edge_map, self._rectified.pinhole), edge_map.T_world_odom
            if self._vision.proven_count > ENOUGH_PROVEN:
                self._guided_until_us, self._speed_proven = edge_map.t_us + GUIDED_US, True
            self._guide(self._vision, edge_map.t_us)

    def step(self, piece: Slice) -> Motion:
        """The motion at the end of the slice."""
        if self._history and piece.t_us - self._history[-1][0].t_us > KEPT_SLICES * SLICE_US:
            self._change(self._skip_to(piece.t_us - SLICE_US))
        reading = self._inertial.read(piece) if self._use_imu else None
        if reading and self._inertial.in_use:
            self._stillness.add(piece.t_us, reading.values, reading.sigma)
        self._history.append((piece, reading))
        self._readings.append((piece.t_us, reading))
        self._speeds.append(self._filter.speed * self._speed_proven)
        self._quality = Quality()
        act = {
            State.WAITING: self._wait,
            State.TRACKING: self._track,
            State.HOLDING: self._hold,
            State.LOST: self._search,
        }
        self._change(act[self._state](piece, reading))

        doubted = self._doubt.raised and self._state == State.TRACKING
        if doubted and self._vision:
            self._doubted_slices += not self._vision.distant  # the mapper names that cause
            self._uncertainty.stray()
        ahead_s = 0.0 if self._state == State.WAITING else (piece.t_us - self._filter.t_us) * 1e-6
        depth_m = 1 / self._vision.typical_rho if self._vision else 1
        T_odom_left, twist, pose_covariance, twist_covariance = self._uncertainty.report(self._filter, ahead_s, depth_m)
        return Motion(
            piece.t_us,
            State.LOST if doubted else self._state,
            T_odom_left,
            self._T_world_odom,
            twist,
            pose_covariance,
            twist_covariance,
            self._epoch,
            self._quality,
            self._at_rest,
            doubted,
        )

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
        """What has been wrong with the IMU's samples, or with the view."""
        if not self._doubted_slices:
            return self._inertial.findings
        what = f"for {self._doubted_slices * SLICE_US * 1e-6:.1f} s most of the view did not move as one static scene"
        advice = "those poses count as lost; among moving people or vehicles, use an IMU"
        return [*self._inertial.findings, Finding("moving_scene", f"{what}, and {advice}")]

    @property
    def _reckoning(self) -> bool:
        """Whether the IMU can carry the pose."""
        return self._inertial.in_use and self._filter.knows_gravity and self._filter.speed_sigma < USEFUL_SPEED_SIGMA

    def _change(self, trigger: Trigger | None) -> None:
        if trigger:
            self._state = TRANSITIONS[self._state, trigger]
            self._last_good = self._last_good if self._state == State.LOST else copy(self._filter)
            self._vision = None if self._state == State.LOST else self._vision
            self._attempts = 0
            if self._state == State.HOLDING:  # the braking must not wake it
                self._stillness.clear()

    def _guide(self, vision: Vision, t_us: int) -> None:
        if self._reckoning and t_us < self._guided_until_us:
            vision.defer_to_imu(settled=t_us > self._epoch + GUIDED_US)

    def _skip_to(self, t_us: int) -> Trigger | None:
        """Nothing is known of a long gap between slices, so no motion is carried across it."""
        self._history.clear()
        self._starter.offer = None
        if self._state in (State.TRACKING, State.LOST):
            self._filter.skip(t_us)
        return Trigger.BLINDED if self._state == State.TRACKING else None

    def _wait(self, piece: Slice, reading: Reading | None) -> Trigger | None:
        """There is no pose yet. What moves while the IMU is still is not the world, and cannot give the first one."""
        if not (offer := self._starter.due(piece.t_us)):
            return None
        self._wide_maps = self._wide_maps + 1 if spans_the_width(offer, self._rectified) else 0
        self._attempts += 1
        # Passers-by fire far more than noise does, and do not span the view for long. Faint edges need time to fill in.
        faint = piece.structure < FADED_STRUCTURE
        just_left = self._ended_rest(piece.t_us) is not None
        is_world = self._wide_maps >= GLIDING_MAPS or (faint and self._attempts > MAPS_AT_REST and not just_left)
        wary = self._inertial.in_use and not is_world
        offer, amid_movers = self._levelled(offer), wary and self._maps_at_rest >= MAPS_AT_REST
        needed = Cover.PART if self._stillness.moving else Cover.WHOLE if wary else Cover.WIDTH
        if not amid_movers and (trial := self._starter.try_map(offer, None, needed)):
            self._adopt(trial.anchored_at(offer.T_odom_rect, piece.t_us - SLICE_US // 2), offer)
            return Trigger.INITIALISED
        self._maps_at_rest += self._stillness.still and not faint
        if amid_movers and self._set_off(offer, piece.t_us):
            return Trigger.BLINDED
        return None

    def _track(self, piece: Slice, reading: Reading | None) -> Trigger | None:
        assert self._vision
        evidence, self._quality = self._thrift.follow(self._vision, self._filter, piece)
        self._inertial.update(self._filter, reading)
        if piece.is_empty and any(earlier.has_edges for earlier, _ in islice(reversed(self._history), BURST_SLICES)):
            return None
        self._monitor.add(evidence, piece.structure)
        self._pace.add(evidence, flow := self._vision.flow(self._filter), self._monitor.good and piece.has_edges)
        self._doubt.add(
            not self._reckoning and (self._vision.distant or looks_misled(self._vision, self._filter, piece))
        )
        if not self._reckoning and not piece.has_edges:
            self._pace.bound(self._filter, flow)
        stopping = self._reckoning and self._is_slow() and evidence.paired - evidence.by_chance < FEW_EVENTS
        self._stopping_slices = self._stopping_slices + 1 if stopping else max(self._stopping_slices - 2, 0)
        if self._stopping_slices > STOPPING_SLICES:
            self._filter.rest(piece.t_us)
            self._monitor, self._stopping_slices = QualityMonitor(), 0
            return Trigger.STOPPED
        blinded = self._pace.collapsed and not piece.has_edges  # stray events still find edges
        fading = self._pace.slowing or (self._reckoning and not self._pace.collapsed)
        if (self._monitor.good and not blinded) or (self._monitor.weak and fading):
            self._last_good = copy(self._filter)
            return None
        hasty = self._pace.slowing and not piece.has_edges
        patience_us = INERTIAL_PATIENCE_US if self._reckoning else PATIENCE_US // (3 if hasty else 1)
        return self._give_up(piece.t_us) if self._filter.t_us - self._last_good.t_us > patience_us else None

    def _hold(self, piece: Slice, reading: Reading | None) -> Trigger | None:
        """The pose stays exactly as it is until the map's edges fire again, or the IMU feels motion."""
        self._filter.rest(piece.t_us - SLICE_US // 2)
        self._held_us = piece.t_us
        if self._reckoning and (rest := self._ended_rest(piece.t_us)):
            self._filter.leave_rest(rest.until_us, self._inertial.in_camera(rest.reading), rest.sigma)
            self._catch_up()
        if self._vision is None:  # the rest began while lost
            return Trigger.BLINDED if self._stillness.moving or not self._reckoning else None
        calm = self._activity.calm_part(piece, self._vision.pixels)
        self._monitor.add(self._vision.watch(self._filter, calm), piece.structure, resting=True)
        seen = self._monitor.weak and (self._monitor.good or not (self._reckoning and self._stillness.still))
        if self._reckoning and self._speed_proven and self._vision.proven_count <= ENOUGH_PROVEN:
            seen = False  # the map may lie on what moves, so only the IMU can end this rest
        if seen or (self._reckoning and self._stillness.moving):
            waking = WAKING_PX / self._rectified.K[0, 0] * np.repeat([1 / self._vision.typical_rho, 1], 3)
            self._filter.loosen(f.POSE, waking)
            self._guided_until_us = piece.t_us + GUIDED_US
            self._guide(self._vision, piece.t_us)
            return Trigger.WOKE
        everything_moves = all(earlier.has_edges for earlier, _ in self._history) and self._activity.widespread
        return Trigger.BLINDED if everything_moves and not self._reckoning else None

    def _search(self, piece: Slice, reading: Reading | None) -> Trigger | None:
        """Coasts, and tries the mapper's provisional maps: from the IMU's velocity if there is one, and from none."""
        self._coast(piece.t_us, reading)
        if self._reckoning and self._stillness.still and self._is_slow():
            self._filter.rest(piece.t_us)
            return Trigger.STOPPED
        if not (offer := self._starter.due(piece.t_us)):
            return None
        self._attempts += 1
        guided = self._reckoning and self._speed_proven
        for guide in [self._filter] * guided + [None] * (not guided or self._attempts > GUIDED_ATTEMPTS):
            needed = Cover.PART if guide else Cover.WIDTH
            if trial := self._starter.try_map(offer, guide, needed):
                self._uncertainty.inherit(self._filter.pose_covariance)
                self._adopt(trial, offer)
                self._guided_until_us = piece.t_us + GUIDED_US * (guide is not None)
                return Trigger.INITIALISED
        return None

    def _levelled(self, offer: EdgeMap) -> EdgeMap:
        """The very first map defines odom, so it is turned to make z point against the mean specific force."""
        readings = [reading.values for _, reading in self._history if reading]
        if offer.epoch or not (readings and self._inertial.in_use):
            return offer
        mean = self._stillness.rest.reading if self._stillness.rest else np.mean(readings, axis=0)
        level = rotation_between(offer.T_odom_rect[:3, :3] @ self._inertial.in_camera(mean)[3:], UP)
        self._up_without_imu = level @ UP  # an IMU that turns out wrong must not leave the world tilted
        return replace(offer, T_odom_rect=transform(level) @ offer.T_odom_rect)

    def _adopt(self, trial: Trial, offer: EdgeMap) -> None:
        if self._state == State.WAITING and offer.odom_covariance is not None:
            self._uncertainty.inherit(offer.odom_covariance)
        self._uncertainty.start(trial.motion.speed_sigma)
        self._filter, self._monitor, self._vision = trial.motion, trial.monitor, trial.vision
        self._epoch, self._T_world_odom = offer.t_us, offer.T_world_odom

    def _set_off(self, offer: EdgeMap, t_us: int) -> bool:
        """Starts dead reckoning from the rest that has just ended, so that the world can be told from what moves."""
        if not (rest := self._ended_rest(t_us)):
            return False
        reading = self._inertial.in_camera(rest.reading)
        self._filter = MotionFilter.resting(offer.T_odom_rect, rest.until_us, reading, rest.sigma)
        self._T_world_odom, self._at_rest = offer.T_world_odom, self._filter.x[np.r_[f.GYRO_BIAS, f.GRAVITY]]
        self._speed_proven = True
        self._catch_up()
        return True

    def _ended_rest(self, t_us: int) -> Rest | None:
        """The IMU's last rest, if it has ended and its readings since are still kept."""
        rest = self._stillness.rest
        return rest if rest and self._stillness.moving and t_us - rest.until_us < KEPT_READINGS * SLICE_US else None

    def _catch_up(self) -> None:
        """Coasts from the filter's time to the present."""
        for t_us, reading in self._readings:
            if t_us > self._filter.t_us + SLICE_US:
                self._coast(t_us, reading)

    def _give_up(self, t_us: int) -> Trigger:
        """Goes back to the last state that the events bore out, and from there rests or coasts."""
        self._filter, self._monitor = copy(self._last_good), QualityMonitor()
        self._starter.offer = None
        if self._reckoning or not self._pace.slowing:
            self._catch_up()
            never_left = self._stillness.still and t_us - self._held_us < FALSE_WAKE_US
            if not (self._reckoning and (never_left or self._is_slow())):
                return Trigger.BLINDED
        self._filter.rest(t_us)
        return Trigger.STOPPED

    def _is_slow(self) -> bool:
        """A still IMU after a braking means a stop, and what is left of the speed is the filter's error.

        Before the IMU has been still for long enough to tell, less is put down to that error, and in a blackout none.
        The rate of turn is the gyro's mean over a tenth of a second, because motors shake a resting rig.
        """
        if not self._speed_proven and self._history[-1][0].has_edges:
            return False
        errors = self._filter.speed_sigma, SPEED_LEFT * max(self._speeds)
        error = max(errors) if self._stillness.still else 0 if self._pace.cut_off else min(2 * errors[0], errors[1])
        if self._filter.speed > RESTING_SPEED + error:
            return False
        rate = self._inertial.in_camera(self._stillness.recent)[:3] - self._filter.x[f.GYRO_BIAS]
        return math.hypot(*rate) < RESTING_RATE

    def _coast(self, end_us: int, reading: Reading | None) -> None:
        """Follows the IMU through a slice while that is of use, and otherwise comes to a halt."""
        t_us = end_us - SLICE_US // 2
        if self._reckoning:
            self._filter.predict(t_us)
            self._inertial.update(self._filter, reading)
        else:
            self._filter.brake(t_us)
