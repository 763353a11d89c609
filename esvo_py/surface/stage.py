"""The first stage: two event streams in; a Slice every 10 ms and a Frame every 50 ms out."""

import math
from collections.abc import Iterator
from operator import add

import numpy as np

from esvo_py.data import FRAME_US, IMU, LEFT, RIGHT, SLICE_US, Array, Finding, Frame, Slice
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.surface.camera import CameraSurface
from esvo_py.surface.grey import GreyFrames
from esvo_py.surface.kernels import count_before

LONGEST_GAP_US = 60_000_000  # slices keep coming through a silence up to this long; a longer one is skipped
KEPT_PER_SIDE_PX = 8  # events a slice; the length of the edges in view grows with the sensor's side
FLICKER_SHARE = 0.03  # of the events, for the light to be named


class TimeSurfaces:
    """Slices end on multiples of SLICE_US of sensor time, so nothing depends on how events were packed."""

    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._cameras = CameraSurface(rig, LEFT), CameraSurface(rig, RIGHT)
        self.grey = GreyFrames(rig)
        self._most = min(settings.events_per_slice, round(KEPT_PER_SIDE_PX * math.sqrt(math.prod(rig.left.size))))
        self._imu = np.empty(0, IMU)
        self._imu_shift_us = round(rig.imu_shift_s * 1e6)
        self._done_us: int | None = None
        self._slices: list[Slice] = []
        self._noise = self._flicker = 0
        self._late = self._outside = self._bad_imu = self._flickering_slices = 0

    def add(self, side: int, events: Array) -> None:
        """Queues one camera's EVENT array, in time order. Events of a slice that has ended are dropped."""
        late = 0 if self._done_us is None else count_before(events, self._done_us)
        self._late += late
        if late < len(events):
            self._cameras[side].waiting.append(np.ascontiguousarray(events[late:]))

    def add_imu(self, samples: Array) -> None:
        """Queues IMU samples, stamped by the IMU's clock."""
        if len(samples):
            good = samples[np.isfinite(samples["gyro"] + samples["accel"]).all(1)]
            good["t"] -= self._imu_shift_us
            self._bad_imu += len(samples) - len(good)
            self._imu = np.concatenate([self._imu.view(np.int64), good.view(np.int64)]).view(IMU)

    def advance(self, until_us: int) -> Iterator[tuple[Slice, Frame | None]]:
        """The slices that end by `until_us`, each with the frame that it completes, if any."""
        while (t_us := self._next_end_us(until_us)) <= until_us:
            self._done_us = t_us
            piece = self._slice(t_us)
            self._slices = [*self._slices[1 - FRAME_US // SLICE_US :], piece]
            yield piece, None if t_us % FRAME_US else self._frame(t_us)

    @property
    def dropped(self) -> dict[str, int]:
        """Counts of what was left out; noise and flicker are estimated from a sample."""
        return {
            "noise events": self._noise,
            "flicker events": self._flicker,
            "late events": self._late,
            "events outside the sensor": self._outside,
            "IMU samples that are not finite": self._bad_imu,
        }

    @property
    def hot_pixels(self) -> dict[str, list[list[int]]]:
        """Each camera's hot pixels as x and y on the sensor, for a driver's mask."""
        return {side: camera.hot_list() for side, camera in zip(("left", "right"), self._cameras)}

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the pixels or the light."""
        found = self.grey.findings
        if hot := sum(camera.hot_pixels for camera in self._cameras):
            found.append(
                Finding(
                    "hot_pixels", f"{hot} hot pixels are ignored; `esvo info` and summary.json list them for a mask"
                )
            )
        if self._flickering_slices > 10**6 // SLICE_US // 4:
            advice = "it is filtered out, but steady lamps or the camera's anti-flicker filter would do better"
            found.append(Finding("flicker", f"the light flickers at 100 or 120 Hz; {advice}"))
        return found

    def _next_end_us(self, until_us: int) -> int:
        first = min((int(camera.waiting[0]["t"][0]) for camera in self._cameras if camera.waiting), default=until_us)
        if self._done_us is None or first - self._done_us > LONGEST_GAP_US:
            return (first // SLICE_US + 1) * SLICE_US
        return self._done_us + SLICE_US

    def _slice(self, t_us: int) -> Slice:
        self._outside += sum(camera.absorb(t_us, self._most) for camera in self._cameras)
        (left, left_counts), (right, right_counts) = (camera.sample(t_us, self._most) for camera in self._cameras)
        if self._cameras[RIGHT].repeats(self._cameras[LEFT]):  # there is no second view, so nothing must start
            right = right[:0]
        good, noise, flicker = map(add, left_counts, right_counts)
        self._noise, self._flicker = self._noise + noise, self._flicker + flicker
        calm = self._decay_us > 3 * SLICE_US  # in fast motion, a fine texture can pass for flicker
        self._flickering_slices += calm and flicker > FLICKER_SHARE * (good + noise) + 20
        due = self._imu["t"].searchsorted(t_us)
        imu, self._imu = self._imu[:due], self._imu[due:]
        return Slice(t_us, left, right, imu, self._structure(good / max(good + noise, 1)))

    @property
    def _decay_us(self) -> float:
        return min(camera.decay_us for camera in self._cameras)

    def _structure(self, supported: float) -> float:
        """The share of events with neighbours, beyond the share that noise of this rate would have."""
        by_chance = max(camera.background.passing_share for camera in self._cameras)
        return float((supported - by_chance) / (1 - by_chance))

    def _frame(self, t_us: int) -> Frame:
        left, right = (camera.snapshot(t_us) for camera in self._cameras)
        slices = tuple(piece for piece in self._slices if piece.t_us > t_us - FRAME_US)
        return Frame(t_us, left, right, self._decay_us * 1e-6, slices, self.grey.pair(t_us))
