"""Two cameras and an IMU on one clock. Files, arrays and live packets all pass through here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from esvo_py.data import EVENT, IMU, LEFT, RIGHT, Array, Chunk, Finding
from esvo_py.rig import Rig
from esvo_py.sync.clock import SEPARATE_US, SYNC_ADVICE, WRAP_US, HostClock, describe_offset, whole_wraps_us
from esvo_py.sync.offset import Line
from esvo_py.sync.queues import DISORDER_US, FOREVER, GAP_US, MAX_GAP_US, NEVER, REASONS, Queue, join
from esvo_py.sync.watch import TICK_US, StereoWatch

INERTIAL = 2  # the streams are LEFT, RIGHT and this
SEAM_US = 10_000  # between two stretches of a clock, so that the other sensors' stretches do not overlap either
NUDGE_US = 1000  # an event that a change of the offset makes this late is moved up, not dropped
LEAST_HOST_OFFSET_US = 5000  # below this, a driver's delay hides which clock an IMU is on
SUSPECT_US = 20_000  # two drivers' least delays differ by less than this
NO_EVENTS, NO_SAMPLES = np.empty(0, EVENT), np.empty(0, IMU)
ADVICE = {
    "outside": "lie outside the sensor; check the sensor's size, and that pixels count from 0",
    "backward": f"come over {DISORDER_US // 1000} ms late; check the sensor's driver",
    "stray": "are stamped far from those around them; check the sensor's driver",
    "not_finite": "are not finite; check the sensor's driver",
}


class Batch(NamedTuple):
    """Records of one sensor and, where they are known, two times of the last packet by the computer's clock."""

    records: Array  # EVENT or IMU, as sent; the synchroniser may change them
    header_us: int | None = None  # when the driver had it
    arrival_us: int | None = None  # when the recorder or the node had it


@dataclass
class Sensor:
    """One stream. A record's time is its stamp, plus its queue's shift, less `lead_us`."""

    name: str
    queue: Queue
    lead_us: int = 0
    header_clock: HostClock = field(default_factory=HostClock)
    arrival_clock: HostClock = field(default_factory=HostClock)
    arrival_us: int | None = None  # of the packet that held the newest record
    arrived_us: int = NEVER  # the queue's newest time then
    waited_us: int | None = None  # from then until the packet in hand
    handed_us: int = NEVER  # the time of the last record that was handed out
    restarts: int = 0
    late: int = 0  # records whose time had been handed out already

    @property
    def newest_us(self) -> int:
        """The time of the newest record; NEVER before the first."""
        return NEVER if self.queue.newest_us == NEVER else self.queue.newest_us - self.lead_us

    @property
    def next_us(self) -> int:
        """The time of the first record that waits; FOREVER if there is none."""
        return FOREVER if self.queue.next_us == FOREVER else self.queue.next_us - self.lead_us


class Synchroniser:
    """Times are the left camera's until its clock restarts; from then on they are shifted so that they keep rising.

    With a `watch`, the right camera's clock and polarity are corrected. A stream without a name is absent.
    """

    def __init__(
        self,
        names: list[str],
        sizes: list[tuple[int, int] | None],
        rig: Rig | None = None,
        watch: StereoWatch | None = None,
    ) -> None:
        self.sensors = [
            Sensor(name, Queue(dtype, size, partial(self._restart, index)))
            for index, (name, dtype, size) in enumerate(zip(names, (EVENT, EVENT, IMU), [*sizes, None]))
        ]
        self.done_us = NEVER  # everything before this has been handed out
        self.watch = watch
        self.hints_us: list[int] = []  # suspected offsets of the right camera's clock
        self._gross_us = 0  # the part of the right camera's lead that was found without the watch
        # An IMU that stamps late has the samples of a slice after the slice's end, so they are handed out earlier.
        self._imu_ahead_us = max(round(rig.imu_shift_s * 1e6), 0) if rig else 0
        self._start_us, self._imu_on_host = NEVER, False
        self._camera_beside_imu = HostClock()  # the left camera's arrival clock, observed whenever the IMU's is
        self._notes: dict[str, Finding] = {}

    def add(self, index: int, batch: Batch) -> None:
        """Takes the next records of the stream LEFT, RIGHT or INERTIAL."""
        sensor, (records, header_us, arrival_us) = self.sensors[index], batch
        queue, before_us = sensor.queue, sensor.queue.newest_us
        waited_us = 0 if arrival_us is None or sensor.arrival_us is None else arrival_us - sensor.arrival_us
        sensor.waited_us = waited_us if 0 < waited_us < MAX_GAP_US else None
        queue.add(records, MAX_GAP_US if sensor.waited_us is None else sensor.waited_us + SEPARATE_US)
        if queue.newest_us == before_us or queue.in_doubt:
            return
        sensor.arrival_us, sensor.arrived_us = arrival_us, queue.newest_us
        if header_us is not None:
            sensor.header_clock.observe(header_us, queue.newest_us)
        if arrival_us is not None:
            sensor.arrival_clock.observe(arrival_us, queue.newest_us)
        camera = self.sensors[LEFT]
        if index == INERTIAL and arrival_us is not None and camera.arrival_us is not None:
            is_first = not self._camera_beside_imu.known
            self._camera_beside_imu.observe(camera.arrival_us, camera.queue.newest_us)
            if is_first:
                self._follow_imu()

    def complete_us(self, index: int) -> int:
        """As far as this stream goes, chunks can be taken up to this time."""
        sensor = self.sensors[index]
        if sensor.queue.ended or sensor.queue.newest_us == NEVER:
            return sensor.queue.complete_us
        return sensor.queue.complete_us - sensor.lead_us - (self._imu_ahead_us if index == INERTIAL else 0)

    def shift_camera(self, side: int, by_us: int) -> None:
        """Moves a camera's times back, to remove an offset that is too large for the events to show."""
        if side == RIGHT:
            self._gross_us += by_us
            self._follow_watch(self.done_us)
        else:
            self.sensors[LEFT].lead_us += by_us
        if self.watch and self.done_us != NEVER:
            self.watch.forget()

    def skip(self, until_us: int) -> None:
        """Drops what lies before a time, unseen."""
        self._follow_watch(until_us)
        for sensor in self.sensors:
            sensor.queue.take(until_us + sensor.lead_us)
        self.done_us = until_us

    def take(self, until_us: int, fill: Callable[[int], int] = lambda _: FOREVER) -> Chunk:
        """The records since the last `take` or `skip`.

        `fill` is asked to add the records up to a time. It returns the end of the recording, once that is known.
        """
        left, right, imu = self._take_parts(until_us, fill)
        return Chunk(join(left or [NO_EVENTS]), join(right or [NO_EVENTS]), join(imu or [NO_SAMPLES]), self.done_us)

    def take_uncopied(self, until_us: int, fill: Callable[[int], int]) -> list[Chunk]:
        """The same as several chunks, which spares joining the packets. Only the last one moves `until_us` on."""
        before_us, (left, right, imu) = self.done_us, self._take_parts(until_us, fill)
        *earlier, last = list(zip_longest(left, right, fillvalue=NO_EVENTS)) or [(NO_EVENTS, NO_EVENTS)]
        chunks = [Chunk(*pair, NO_SAMPLES, before_us) for pair in earlier]
        return [*chunks, Chunk(*last, join(imu or [NO_SAMPLES]), self.done_us)]

    @property
    def summary(self) -> dict[str, Any]:
        """The corrections that are in use."""
        left, right, imu = self.sensors
        return {
            "right_ahead_s": (right.lead_us - left.lead_us) / 1e6,
            "right_drift_ppm": round(self.watch.line.drift * 1e6, 1) if self.watch else 0.0,
            "right_polarity_inverted": bool(self.watch and self.watch.inverted),
            "imu_ahead_s": (imu.lead_us - left.lead_us) / 1e6,
            "clock_restarts": max(sensor.restarts for sensor in self.sensors),
        }

    @property
    def corrections(self) -> list[Finding]:
        """What is wrong with the clocks and the pair, and has been corrected if it can be."""
        found = [note for note in self._notes.values() if note.kind != "gap"]
        if offset_us := self.sensors[RIGHT].lead_us - self.sensors[LEFT].lead_us:
            if offset_us % WRAP_US == 0:
                outcome = "these are whole wraps of its counter, and are corrected"
            elif self.watch and (self.watch.agreed or self.watch.line.offset_us):
                drift = f", with a drift of {self.watch.line.drift * 1e6:.0f} ppm" if self.watch.line.drift else ""
                outcome = f"this is corrected{drift}, but it is more exact to {SYNC_ADVICE}"
            else:
                outcome = f"this is corrected only roughly, so {SYNC_ADVICE}"
            found.append(Finding("time_offset", f"{describe_offset(offset_us)}; {outcome}"))
        return found + (self.watch.findings if self.watch else [])

    @property
    def findings(self) -> list[Finding]:
        """The corrections, the gaps, and the records that were left out."""
        dropped = [
            Finding(reason, f"{count} records of {sensor.name} are left out: they {ADVICE[reason]}")
            for sensor in self.sensors
            for reason, count in zip(REASONS, sensor.queue.dropped.tolist())
            if count
        ]
        return self.corrections + [note for note in self._notes.values() if note.kind == "gap"] + dropped

    def _take_parts(self, until_us: int, fill: Callable[[int], int]) -> list[list[Array]]:
        """Each stream's records, in parts."""
        self._start_us = self.done_us if self._start_us == NEVER else self._start_us
        streams: list[list[Array]] = [[], [], []]
        while True:
            end_us = min((self.done_us // TICK_US + 1) * TICK_US, until_us)
            until_us = min(until_us, fill(end_us))
            end_us = min(end_us, until_us)
            for index, parts in enumerate(self._take_corrected(end_us)):
                streams[index] += self._without_late(index, parts, end_us)
            self.done_us = end_us
            if end_us % TICK_US == 0:
                self._tick()
            if end_us >= until_us:
                return streams

    def _take_corrected(self, end_us: int) -> list[list[Array]]:
        left, right, _ = streams = [
            sensor.queue.take(end_us + sensor.lead_us + ahead_us)
            for sensor, ahead_us in zip(self.sensors, (0, 0, self._imu_ahead_us))
        ]
        for sensor, parts in zip(self.sensors, streams):
            for part in parts if sensor.lead_us else ():
                part["t"] -= sensor.lead_us
        if self.watch:
            for part in right if self.watch.inverted else ():
                part["p"] ^= 1
            self.watch.add(left, right, end_us)
        return streams

    def _without_late(self, index: int, parts: list[Array], end_us: int) -> list[Array]:
        """Late IMU samples are still of use, as long as their times rise."""
        sensor = self.sensors[index]
        from_us = sensor.handed_us if index == INERTIAL else self.done_us
        if parts and parts[0]["t"][0] < from_us:
            records = join(parts)
            late = int(records["t"].searchsorted(from_us if index == INERTIAL else from_us - NUDGE_US))
            np.maximum(records["t"], from_us, out=records["t"])
            sensor.late, parts = sensor.late + late, [records[late:]] * (late < len(records))
        self._note_gap(sensor, int(parts[0]["t"][0]) if parts else end_us)
        sensor.handed_us = int(parts[-1]["t"][-1]) if parts else sensor.handed_us
        return parts

    def _tick(self) -> None:
        self._follow_imu()
        if watch := self.watch:
            left, right, _ = self.sensors
            hints_us = self.hints_us
            for a, b in ((left.header_clock, right.header_clock), (left.arrival_clock, right.arrival_clock)):
                if a.known and b.known:
                    hints_us = [a.offset_us - b.offset_us + left.lead_us, *hints_us]
                    self._note_suspicion(hints_us[0] - right.lead_us, watch)
                    break
            watch.tick(self.done_us, [hint_us - self._gross_us for hint_us in hints_us])
            self._follow_watch(self.done_us)

    def _note_suspicion(self, ahead_us: int, watch: StereoWatch) -> None:
        """Names an offset that the packets' times suggest, for as long as the motion lets the events show none."""
        self._notes.pop("suspicion", None)
        if watch.sideways and not watch.settled and abs(ahead_us) > SUSPECT_US:
            what = f"going by the packets' times, {describe_offset(ahead_us)}, which would make the scale wrong"
            advice = f"motion along the baseline cannot show it, so tilt the rig up and down, or {SYNC_ADVICE}"
            self._notes["suspicion"] = Finding("time_offset", f"{what}; {advice}")

    def _follow_watch(self, now_us: int) -> None:
        line = self.watch.line if self.watch else Line()
        self.sensors[RIGHT].lead_us = self._gross_us + (line.offset_us if now_us == NEVER else line.at(now_us))

    def _follow_imu(self) -> None:
        """Tells which clock stamps the IMU from when its samples arrive, and maps that clock to the left camera's."""
        camera, _, imu = self.sensors
        if not self._camera_beside_imu.known:
            return
        # Whatever arrives together was measured together, give or take the drivers' delays.
        ahead_us = self._camera_beside_imu.offset_us - imu.arrival_clock.offset_us
        host_us = camera.header_clock.offset_us  # how far the computer's clock is ahead of the camera's
        self._imu_on_host |= abs(host_us) > LEAST_HOST_OFFSET_US and abs(ahead_us - host_us) < abs(ahead_us)
        if self._imu_on_host and abs(ahead_us - host_us) < SEPARATE_US:
            imu.lead_us = host_us + camera.lead_us
        elif abs(ahead_us) > SEPARATE_US:
            imu.lead_us, self._imu_on_host = ahead_us + camera.lead_us, False
            message = f"the IMU's clock is {ahead_us / 1e6:+.1f} s off the cameras', so it is timed by its arrival"
            self._notes["imu"] = Finding("imu_clock", f"{message}; stamp it by the cameras' or the computer's clock")
        else:
            imu.lead_us, self._imu_on_host = camera.lead_us, False
            self._notes.pop("imu", None)

    def _restart(self, index: int, first_us: int, latest_us: int) -> int:
        """The shift that joins a new stretch of a sensor's clock, with these stamps so far, to its last one."""
        sensor = self.sensors[index]
        queue, step_us = sensor.queue, first_us + sensor.queue.shift_us - sensor.queue.newest_us
        covered_us = queue.newest_us - sensor.arrived_us + latest_us - first_us  # by records, while the host waited
        pause_us = 0 if sensor.waited_us is None else sensor.waited_us - covered_us
        shift_us = queue.newest_us + (pause_us if pause_us > SEAM_US and latest_us >= first_us else SEAM_US) - first_us
        # Sensors that share a clock restart together, and must get exactly the same shift.
        for other in (other for other in self.sensors if other is not sensor and other.queue.newest_us != NEVER):
            shared_us = other.queue.shift_us - other.lead_us + sensor.lead_us
            shared_us += whole_wraps_us(shift_us - shared_us)
            if abs(shared_us - shift_us) < GAP_US and first_us + shared_us > queue.newest_us - DISORDER_US // 2:
                shift_us = shared_us
                break
        sensor.restarts += 1
        self._notes[f"restart {index}"] = Finding(
            "clock_restart",
            f"the clock of {sensor.name} jumps by {step_us / 1e6:+.3f} s"
            f"{f' (jump {sensor.restarts})' if sensor.restarts > 1 else ''}; all is used, "
            f"and {shift_us / 1e6:+.6f} s is added to its stamps from {first_us / 1e6:.6f} on",
        )
        if self.watch and index != INERTIAL:
            self.watch.forget()
        return shift_us

    def _note_gap(self, sensor: Sensor, next_us: int) -> None:
        heard_us = max(sensor.handed_us, self._start_us)
        if sensor.name and next_us - heard_us > GAP_US:
            when = f"for {(next_us - heard_us) / 1e6:.1f} s from {(heard_us - self._start_us) / 1e6:.1f} s on"
            message = f"{sensor.name} is silent {when}; check its cable, its clock and the recorder's load"
            self._notes[f"gap {sensor.name}"] = Finding("gap", message)
