"""From packets, as drivers and networks deliver them, through the synchroniser to slices. Needs no ROS."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from esvo_py.data import EVENT, LEFT, RIGHT, SLICE_US, Array, Finding, Grey
from esvo_py.errors import CalibrationError
from esvo_py.io import encodings
from esvo_py.io.messages import ARRAY, CLOUD, CLOUD_TYPE, LAYOUTS, PACKET_ENCODINGS, EventDecoder
from esvo_py.rig import Rig
from esvo_py.ros.timing import RosClock
from esvo_py.ros.wire import Parcel
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.sync.clock import SEPARATE_US
from esvo_py.sync.live import MOST_IMU_AHEAD_US, Pacer
from esvo_py.sync.queues import REASONS
from esvo_py.sync.synchroniser import INERTIAL, Batch, Synchroniser
from esvo_py.sync.watch import StereoWatch, compile_watch

SIDES = "left", "right"
NAMES = "the left camera", "the right camera", "the IMU"
DAY_US = 86_400_000_000
REWIND_US = 200_000  # a player's or a simulator's time that goes back by more has started over


class Feed:
    """One camera's packets."""

    def __init__(self, type_name: str) -> None:
        self.type_name, self.decoder, self.events = type_name, EventDecoder(type_name), 0
        data, nothing = np.frombuffer(b"", np.uint8), np.zeros(0, encodings.PACKET)
        self.decoder.decode_many(data, np.zeros((0, 2), np.int64))  # compiles now, not on the first packet
        for name in {CLOUD: ["mono"], ARRAY: ["cdr_array"]}.get(LAYOUTS[type_name], PACKET_ENCODINGS):
            encodings.decode(name, data, nothing, encodings.new_state())


class Intake:
    """Closes a slice as soon as both cameras have passed its end.

    A new run, with a new map, begins on request, when a recording starts over, and when the first comparison of the
    cameras brings a correction so large that the map so far is wrong. A camera's clock may jump without one.
    """

    def __init__(self, rig: Rig, settings: Settings, dropped: Counter[str]) -> None:
        self.feeds: dict[int, Feed] = {}
        self.surfaces, self.run = TimeSurfaces(rig, settings), 0
        self._rig, self._settings, self._dropped = rig, settings, dropped
        self._packets: deque[tuple[int, int, int]] = deque(maxlen=1000)  # end, the pacer's time after it, arrival
        self._sim_ns = self._ros_offset_us = 0
        self._connect(None)

    def attach(self, side: int, type_name: str) -> None:
        """Says which type of message a camera sends. The player's packets have been through a synchroniser already."""
        self.feeds[side] = Feed(type_name)
        if type_name != CLOUD_TYPE and not self._synchroniser.watch:
            self._synchroniser.watch = StereoWatch(self._rig)
            Synchroniser(list(NAMES), [None, None]).add(LEFT, Batch(np.zeros(1, EVENT)))  # compiles
            compile_watch()

    def reset(self) -> None:
        """Starts a new run. What is known about the clocks is kept."""
        self.run += 1
        self._new_surfaces()

    def add(self, side: int, raw: bytes, arrival_ns: int, sim_ns: int | None = None) -> None:
        """Takes a packet with its arrival by the system clock, and the simulated time if that is ROS time."""
        feed, (width, height) = self.feeds[side], self._rig.cameras[side].size
        events, decoder = feed.decoder.decode(raw), feed.decoder
        feed.events += len(events)
        if (sensor := decoder.size) and sensor != (width, height):
            raise CalibrationError(
                f"the {SIDES[side]} camera is {sensor[0]}x{sensor[1]} but the calibration is for {width}x{height}; "
                "give this rig's calibration"
            )
        from_player, before_us = feed.type_name == CLOUD_TYPE, self._synchroniser.sensors[side].newest_us
        back_us = before_us - decoder.stamp_us if from_player else (self._sim_ns - (sim_ns or 0)) // 1000
        self._sim_ns = sim_ns or 0
        if back_us > REWIND_US:
            self._connect(self._synchroniser.watch and StereoWatch(self._rig))
            self.reset()

        synchroniser, pacer, skips = self._synchroniser, self._pacer, self._pacer.skips
        camera, before_us = synchroniser.sensors[side], synchroniser.sensors[side].queue.newest_us
        if from_player:
            camera.queue.add_ordered(events, decoder.stamp_us)
        else:
            synchroniser.add(side, Batch(events, decoder.host_stamp_us(events), arrival_ns // 1000))
        if camera.queue.newest_us == before_us:
            return
        pacer.update()
        if pacer.skips > skips:
            self._new_surfaces()  # or every slice of the silence would have to be made
        if pacer.until_us is None:
            return
        end_us = camera.newest_us
        if end_us >= synchroniser.sensors[1 - side].newest_us:
            ros_us = (arrival_ns if sim_ns is None else sim_ns) // 1000
            # /clock comes in coarse steps and lags after a seek. Header stamps are on the same clock, or nonsense.
            by_header = sim_ns is not None and (sim_ns == 0 or abs(decoder.stamp_us - ros_us) < DAY_US)
            self._clock.observe(decoder.stamp_us if by_header else ros_us, end_us)
        self._packets.append((max(end_us, pacer.until_us), pacer.until_us, arrival_ns))

    def add_imu(self, samples: Array, arrival_ns: int | None = None) -> None:
        """Takes IMU records, and when the newest arrived, which tells by whose clock they are stamped."""
        if self._synchroniser.watch:
            self._synchroniser.add(INERTIAL, Batch(samples, None, arrival_ns and arrival_ns // 1000))
        elif self._pacer.until_us is not None:  # the player's
            self.surfaces.add_imu(samples[np.abs(samples["t"] - self._pacer.until_us) < MOST_IMU_AHEAD_US])

    def add_grey(self, frame: Grey) -> None:
        """Takes a frame that is stamped by the cameras' clock or by ROS time."""
        if (now_us := self._pacer.until_us) is not None:
            by_ros = abs(frame.t_us - now_us) > SEPARATE_US
            self.surfaces.grey.add([replace(frame, t_us=frame.t_us - by_ros * self._ros_offset_us)])

    def advance(self) -> Iterator[tuple[Parcel, Parcel | None]]:
        """The slices that have become complete, each with the frame that it completes, if any."""
        watch = self._synchroniser.watch
        trusted, upheavals = (watch.agreed, watch.upheavals) if watch else (True, 0)
        if (chunk := self._pacer.chunk()) is None:
            return
        self._count_dropped()
        self.surfaces.add(LEFT, chunk.left)
        self.surfaces.add(RIGHT, chunk.right)
        self.surfaces.add_imu(chunk.imu)
        for piece, frame in self.surfaces.advance(chunk.until_us):
            t_us, stamp_ns = piece.t_us, self._clock.stamp_ns(piece.t_us)
            self._ros_offset_us = stamp_ns // 1000 - t_us
            closed_ns = next(arrival for _, until_us, arrival in self._packets if until_us >= t_us)
            arrivals = (*(arrival for end_us, _, arrival in self._packets if end_us <= t_us), closed_ns)
            self._packets = deque((packet for packet in self._packets if packet[0] > t_us), self._packets.maxlen)
            drawn = frame and replace(frame, left_surface=frame.left, right_surface=frame.right)
            framed = Parcel(self.run, t_us, drawn, stamp_ns) if drawn else None
            yield Parcel(self.run, t_us, piece, stamp_ns, arrivals), framed
        if watch and watch.upheavals > upheavals and not trusted:
            self.reset()

    @property
    def slice_due_ns(self) -> int:
        """When, by the system clock, a driver's packets should close the next slice; 0 if that is not known."""
        if self._pacer.until_us is None or not self._synchroniser.watch:  # the player sends whole slices
            return 0
        arrival_us = min(camera.arrival_us or 0 for camera in self._synchroniser.sensors[:INERTIAL])
        return 1000 * (arrival_us + SLICE_US - self._pacer.until_us % SLICE_US)

    def offset_finding(self) -> list[Finding]:
        """What is wrong with the sensors' clocks and with the pair, and has been corrected if it can be."""
        return self._synchroniser.corrections

    @property
    def clock_summary(self) -> dict[str, Any]:
        """The corrections of clocks and polarity that are in use."""
        return self._synchroniser.summary

    def _connect(self, watch: StereoWatch | None) -> None:
        """Starts the time line anew."""
        self._synchroniser = Synchroniser(list(NAMES), [camera.size for camera in self._rig.cameras], self._rig, watch)
        self._pacer, self._clock = Pacer(self._synchroniser), RosClock()
        self._packets.clear()

    def _new_surfaces(self) -> None:
        self._dropped.update(self.surfaces.dropped)
        self.surfaces = TimeSurfaces(self._rig, self._settings)

    def _count_dropped(self) -> None:
        for sensor, what in zip(self._synchroniser.sensors, ("events", "events", "IMU samples")):
            if sensor.late or sensor.queue.dropped.any():
                counts = dict(zip(REASONS, sensor.queue.dropped.tolist()))
                self._dropped[f"late {what}"] += sensor.late
                self._dropped[f"{what} out of time"] += counts["backward"] + counts["stray"]
                self._dropped["events outside the sensor"] += counts["outside"]
                self._dropped["IMU samples that are not finite"] += counts["not_finite"]
                sensor.late, sensor.queue.dropped[:] = 0, 0
