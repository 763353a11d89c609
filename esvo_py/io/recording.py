"""Any recording as chunks of events and IMU samples, in time order and on one clock."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from esvo_py.data import FRAME_US, Array, Chunk, Finding
from esvo_py.errors import RecordingError
from esvo_py.io.formats import open_source
from esvo_py.io.queues import DISORDER_US, FOREVER, MAX_GAP_US, EventQueue, ImuQueue, Queue
from esvo_py.io.source import Source, Stream
from esvo_py.rig import Rig

GAP_US = 500_000  # even a still camera gives noise more often than this
MAX_EVENTS_PER_S = 200_000_000  # of one camera
DROPPED = {
    "outside": "lie outside the sensor; check the sensor's size, and that pixels count from 0",
    "backward": f"are stamped over {DISORDER_US // 1000} ms before earlier ones; if the camera restarted, split the recording there",
    "stray": "are stamped far from those around them; if they are many, split the recording where its clock leaps",
}


def open_recording(path: Path, right: Path | None = None) -> "Recording":
    """Opens a file or a dataset's folder. `right` is the right camera's file, if that is separate."""
    with ExitStack() as stack:
        return Recording(open_source(Path(path), right and Path(right), stack), stack)


class Recording:
    """`last_us` is an estimate for formats that do not store it. `findings` grows as chunks are read."""

    def __init__(self, source: Source, stack: ExitStack) -> None:
        self.names = tuple(camera.name for camera in source.cameras)
        self.sizes = tuple(camera.size for camera in source.cameras)
        self._source, self._shifts = source, [0, 0]
        firsts = [_first_us(camera) for camera in source.cameras]
        spans = [
            (first + shift, first + shift + camera.duration_us)
            for first, shift, camera in zip(firsts, self._shifts, source.cameras)
            if first != FOREVER
        ]
        self.first_us = min((first for first, _ in spans), default=0)
        self.last_us = max((last for _, last in spans), default=0)
        self._firsts, self._empty = firsts, not spans
        self._stack = stack.pop_all()

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the part that has been read."""
        return list(self._source.findings.values())

    def rig(self) -> Rig | None:
        """The calibration in or beside the recording."""
        return self._source.rig()

    def truth(self) -> Array | None:
        """TUM rows of the left event camera, if the recording has them."""
        return self._source.truth()

    def chunks(self, start_s: float = 0.0, duration_s: float | None = None, step_us: int = FRAME_US) -> Iterator[Chunk]:
        """From `start_s` after the first event. Chunks end on multiples of `step_us`, and the last after its events."""
        if not 0 <= start_s < 1e9 or not (duration_s is None or 0 < duration_s < math.inf):
            raise RecordingError(f"the start is {start_s} s and the duration {duration_s} s; expected positive times")
        if self._empty:
            raise RecordingError("the recording holds no events; `esvo info` shows what it does hold")
        now = self.first_us + round(start_s * 1e6)
        end_us = now + round(duration_s * 1e6) if duration_s else FOREVER
        cameras, imu = self._queues(now)
        queues: list[Queue] = [*cameras, imu]
        _fill(queues, now, discard=True)
        if all(camera.ended and camera.newest_us < now for camera in cameras):
            raise RecordingError(f"the recording ends before {start_s:g} s; give an earlier start")
        heard = [now, now]
        while now < end_us:
            now = imu.around_us = min((now // step_us + 1) * step_us, end_us)
            _fill(queues, now)
            if all(camera.ended and camera.newest_us < now for camera in cameras):
                now = end_us = max(camera.newest_us for camera in cameras) + 1
            left, right, samples = (queue.take(now) for queue in queues)
            self._check(cameras, imu, (left, right), heard, now, step_us)
            yield Chunk(left, right, samples, now)

    def _queues(self, from_us: int) -> tuple[list[EventQueue], ImuQueue]:
        cameras = [
            EventQueue(camera.read(max(from_us - shift - first - DISORDER_US, 0)), size, shift)
            for camera, size, first, shift in zip(self._source.cameras, self.sizes, self._firsts, self._shifts)
        ]
        cameras += [EventQueue(iter(()), None) for _ in range(2 - len(cameras))]
        imu = self._source.imu
        return cameras, ImuQueue(imu.read(0) if imu else iter(()), from_us)

    def _check(
        self,
        cameras: list[EventQueue],
        imu: ImuQueue,
        events: tuple[Array, Array],
        heard: list[int],
        now: int,
        step_us: int,
    ) -> None:
        for side, name in enumerate(self.names):
            for reason, count in cameras[side].dropped.items():
                self._report(reason, name, f"{count} events of {name} were dropped because they {DROPPED[reason]}")
            times = events[side]["t"]
            if len(times) > MAX_EVENTS_PER_S * max(step_us, FRAME_US) / 1e6:
                raise RecordingError(
                    f"{name} has over {MAX_EVENTS_PER_S // 10**6} million events a second; check the unit of its times"
                )
            silence = (int(times[0]) if len(times) else now) - heard[side]
            if silence > GAP_US:
                message = (
                    f"{name} is silent for {silence / 1e6:.1f} s from {(heard[side] - self.first_us) / 1e6:.1f} s on"
                )
                self._report("gap", name, f"{message}; check its cable and the recorder's load")
            heard[side] = int(times[-1]) if len(times) else heard[side]
        if imu.dropped:
            message = f"{imu.dropped} IMU samples were dropped because they are not finite or not in time with the rest"
            self._report("imu_samples", "", f"{message}; check the IMU's driver and its clock")

    def _report(self, kind: str, name: str, message: str) -> None:
        self._source.findings[f"{kind} {name}"] = Finding(kind, message)


def _first_us(camera: Stream) -> int:
    queue = EventQueue(camera.read(0), camera.size)
    while not queue.ended and queue.next_us > queue.complete_us:
        queue.pull()
    return queue.next_us


def _fill(queues: list[Queue], until_us: int, discard: bool = False) -> None:
    """Always reads the stream that is furthest behind, so that those in one file pass through it together."""
    while (queue := min(queues, key=lambda queue: queue.complete_us)).complete_us < until_us:
        queue.pull()
        if discard:
            queue.take(min(until_us, queue.complete_us))
