"""From two streams of packets, as drivers and networks deliver them, to slices on one clock. Needs no ROS."""

from collections import Counter, deque
from collections.abc import Iterator
from threading import Thread

import numpy as np

from esvo_py.data import EVENT, LEFT, RIGHT, Array, Finding
from esvo_py.errors import CalibrationError
from esvo_py.io import encodings
from esvo_py.io.messages import ARRAY, CLOUD, CLOUD_TYPE, LAYOUTS, PACKET_ENCODINGS, EventDecoder
from esvo_py.rig import Rig
from esvo_py.ros.timing import JUMP_US, MAX_GAP_US, Progress, RosClock
from esvo_py.ros.wire import Parcel
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.sync.clock import SYNC_ADVICE, WRAP_US, HostClock, OffsetMeter, describe_offset

SIDES = "left", "right"
DAY_US = 86_400_000_000
MAX_LEAD_US = 50_000  # a camera that is further behind the other is not waited for


class Feed:
    """One camera's packets."""

    def __init__(self, type_name: str) -> None:
        self.type_name, self.decoder, self.progress = type_name, EventDecoder(type_name), Progress()
        self.events = 0
        self.stamp_lead_us: int | None = None  # header stamp less sensor time
        self._shift_us = 0
        data, nothing = np.frombuffer(b"", np.uint8), np.zeros(0, encodings.PACKET)
        self.decoder.decode_many(data, np.zeros((0, 2), np.int64))  # compiles now, not on the first packet
        for name in {CLOUD: ["mono"], ARRAY: ["cdr_array"]}.get(LAYOUTS[type_name], PACKET_ENCODINGS):
            encodings.decode(name, data, nothing, encodings.new_state())

    def decode(self, raw: bytes, other: "Feed | None") -> tuple[Array, int | None]:
        """A packet's events in time order, and the time up to which it completes the stream, if it tells."""
        events = self.decoder.decode(raw)
        self.events += len(events)
        if self.type_name == CLOUD_TYPE:  # the player's packets are in order, and stamped with their end
            return events, self.decoder.stamp_us
        t = events["t"]
        if (t[1:] < t[:-1]).any():
            events = events.take(np.argsort(t, kind="stable"))
            events = events[np.abs(events["t"] - events["t"][len(t) // 2]) < JUMP_US]
        if not len(events):
            return events, None

        # Two cameras joined on either side of a wrap count differently; their header stamps tell.
        last_us = int(events["t"][-1])
        if other and other.stamp_lead_us is not None:
            lag_us = self.decoder.stamp_us - last_us - other.stamp_lead_us
            wraps_us = round(lag_us / WRAP_US) * WRAP_US
            if abs(lag_us - wraps_us) < JUMP_US:
                self._shift_us = wraps_us
        if self._shift_us:
            events["t"] += self._shift_us
        self.stamp_lead_us = self.decoder.stamp_us - last_us - self._shift_us
        return events, last_us + self._shift_us


class OffsetWatch:
    """Looks for a small offset between the cameras' clocks, again and again until the events give an answer."""

    def __init__(self, rig: Rig) -> None:
        self.findings: list[Finding] = []
        self._rig = rig
        self._meter: OffsetMeter | None = OffsetMeter(rig)
        OffsetMeter(rig).add(LEFT, np.zeros(1, EVENT))  # compiles

    def add(self, side: int, events: Array) -> None:
        """The verdict takes too long for the thread that makes slices."""
        if meter := self._meter:
            meter.add(side, events)
            if meter.full:
                self._meter = None
                Thread(target=self._judge, args=[meter]).start()

    def _judge(self, meter: OffsetMeter) -> None:
        if (offset_us := meter.offset_us()) is None:
            self._meter = OffsetMeter(self._rig)
        elif offset_us:
            self.findings = meter.findings()


class Intake:
    """Closes a slice as soon as both cameras have passed its end, and starts a new run when time jumps back."""

    def __init__(self, rig: Rig, settings: Settings, dropped: Counter[str]) -> None:
        self.feeds: dict[int, Feed] = {}
        self.surfaces, self.run = TimeSurfaces(rig, settings), 0
        self._rig, self._settings, self._dropped = rig, settings, dropped
        self._clock, self._header_clock = RosClock(), HostClock()
        self._watch: OffsetWatch | None = None
        self._until_us: int | None = None
        self._packets: deque[tuple[int, int, int]] = deque(maxlen=1000)  # end, `_until_us` after it, arrival

    def attach(self, side: int, type_name: str) -> None:
        """Says which type of message a camera sends. The player has checked its recording's clocks itself."""
        self.feeds[side] = Feed(type_name)
        if type_name != CLOUD_TYPE and not self._watch:
            self._watch = OffsetWatch(self._rig)

    def reset(self) -> None:
        """Starts a new run."""
        self.run += 1
        self._start_afresh()
        self._clock = RosClock()
        for feed in self.feeds.values():
            feed.progress = Progress()

    def add(self, side: int, raw: bytes, arrival_ns: int, sim_ns: int | None = None) -> None:
        """Takes a packet with its arrival by the system clock, and the simulated time if that is ROS time."""
        feed, size = self.feeds[side], self._rig.cameras[side].size
        events, end_us = feed.decode(raw, self.feeds.get(1 - side))
        if (sensor := feed.decoder.size) and sensor != size:
            raise CalibrationError(
                f"the {SIDES[side]} camera is {sensor[0]}x{sensor[1]} but the calibration is for {size[0]}x{size[1]}; "
                "give this rig's calibration"
            )
        if end_us is None:
            return
        before_us = feed.progress.t_us
        if not feed.progress.accepts(end_us, arrival_ns):
            self._dropped["packets out of time"] += 1
            return
        if before_us is not None and end_us < before_us - JUMP_US:
            self.reset()
            feed.progress.accepts(end_us, arrival_ns)
        ends = self._ends()
        if self._until_us is None and (len(ends) < 2 or abs(ends[LEFT] - ends[RIGHT]) > JUMP_US):
            return  # nothing starts without a pair
        if self._until_us is not None and end_us - self._until_us > MAX_GAP_US:
            self._start_afresh()  # or every slice of the gap would have to be made
            return
        self.surfaces.add(side, events)
        if self._watch:
            self._watch.add(side, events)
        if end_us == max(ends):
            stamp_us = feed.decoder.stamp_us
            self._header_clock.observe(stamp_us, end_us)
            ros_us = (arrival_ns if sim_ns is None else sim_ns) // 1000
            # /clock comes in coarse steps and lags after a seek. Header stamps are on the same clock, or nonsense.
            by_header = sim_ns is not None and (sim_ns == 0 or abs(stamp_us - ros_us) < DAY_US)
            self._clock.observe(stamp_us if by_header else ros_us, end_us)
        self._until_us = max(min(ends), max(ends) - MAX_LEAD_US)
        self._packets.append((max(end_us, self._until_us), self._until_us, arrival_ns))

    def add_imu(self, samples: Array) -> None:
        """Takes IMU records, stamped by the cameras' clock or by the host's."""
        if self._until_us is not None:
            samples["t"] -= self._header_clock.shift_us(int(samples["t"][-1]))
            near = np.abs(samples["t"] - self._until_us) < 5 * MAX_GAP_US
            if not near.all():
                self._dropped["IMU samples out of time"] += int((~near).sum())
                samples = samples[near]
            self.surfaces.add_imu(samples)

    def advance(self) -> Iterator[tuple[Parcel, Parcel | None]]:
        """The slices that have become complete, each with the frame that it completes, if any."""
        if self._until_us is None:
            return
        for piece, frame in self.surfaces.advance(self._until_us):
            t_us, stamp_ns = piece.t_us, self._clock.stamp_ns(piece.t_us)
            closed_ns = next(arrival for _, until_us, arrival in self._packets if until_us >= t_us)
            arrivals = (*(arrival for end_us, _, arrival in self._packets if end_us <= t_us), closed_ns)
            self._packets = deque((packet for packet in self._packets if packet[0] > t_us), self._packets.maxlen)
            framed = Parcel(self.run, t_us, frame, stamp_ns) if frame else None
            yield Parcel(self.run, t_us, piece, stamp_ns, arrivals), framed

    def offset_finding(self) -> list[Finding]:
        """For cameras that are both sending: whether their clocks differ."""
        ends = self._ends()
        if len(ends) == 2 and abs(lead_us := ends[RIGHT] - ends[LEFT]) > JUMP_US:
            return [Finding("time_offset", f"{describe_offset(lead_us)}, so they cannot be paired; {SYNC_ADVICE}")]
        return self._watch.findings if self._watch else []

    def _ends(self) -> list[int]:
        return [feed.progress.t_us for _, feed in sorted(self.feeds.items()) if feed.progress.t_us is not None]

    def _start_afresh(self) -> None:
        self._dropped.update(self.surfaces.dropped)
        self.surfaces, self._until_us = TimeSurfaces(self._rig, self._settings), None
        self._packets.clear()
