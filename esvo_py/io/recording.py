"""Any recording as chunks of events and IMU samples, in time order and on one clock."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from esvo_py.data import FRAME_US, IMU, LEFT, RIGHT, Array, Chunk, Finding
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io.formats import open_source
from esvo_py.io.readers.arrays import source_of_arrays
from esvo_py.io.source import Source, Stream
from esvo_py.rig import Rig
from esvo_py.sync import clock
from esvo_py.sync.queues import DISORDER_US, FOREVER, REASONS, Queue

GAP_US = 500_000  # even a still camera gives noise more often than this
APART_US = 10_000_000  # cameras that start this far apart and never overlap have separate clocks
MOST_OUTSIDE = 0.05  # of the first events, for a calibration to be this sensor's
DROPPED = {
    "outside": "lie outside the sensor; check the sensor's size, and that pixels count from 0",
    "backward": f"run over {DISORDER_US // 1000} ms back in time; if the sensor restarted, split the recording there",
    "stray": "are stamped far from those around them; if they are many, split the recording where its clock leaps",
    "not_finite": "are not finite; check the sensor's driver",
}

Step = tuple[list[Array], int, bool]  # each queue's records, when the step ends, and whether it is the last


def open_recording(path: Path, right: Path | None = None) -> "Recording":
    """Opens a file or a dataset's folder. `right` is the right camera's file, if that is separate."""
    with ExitStack() as stack:
        return Recording(open_source(Path(path), Path(right) if right else None, stack), stack)


def open_in_memory(left: Any, right: Any, imu: Any = None) -> "Recording":
    """Arrays as a recording, with the same checks and corrections as a file. See `io.readers.arrays` for layouts."""
    return Recording(source_of_arrays(left, right, imu), ExitStack())


class Recording:
    """Times are on the left camera's clock. `findings` grows as chunks are read."""

    def __init__(self, source: Source, stack: ExitStack) -> None:
        self.names = tuple(camera.name for camera in source.cameras)
        self.sizes = tuple(camera.size for camera in source.cameras)
        self._source, self._offset_us = source, 0  # of the right camera's clock over the left one's
        self._firsts = [_first_us(Queue(camera.read(0), size=camera.size)) for camera in source.cameras]
        self._rig_to_watch: Rig | None = None
        self._verdict: Future[list[Finding]] | None = None
        if len(self._spans()) == 2:
            self._join_clocks()
        self._stack = stack.pop_all()

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def has_events(self) -> bool:
        """False for a bag of poses alone, for example."""
        return bool(self._spans())

    @property
    def first_us(self) -> int:
        """The time of the first event."""
        return min((first for first, _ in self._spans()), default=0)

    @property
    def last_us(self) -> int:
        """About the time of the last event: as well as it is known without reading them all."""
        return max((last for _, last in self._spans()), default=0)

    @property
    def judging(self) -> bool:
        """Whether `findings` would have to wait for the comparison of the cameras' clocks."""
        return self._verdict is not None and not self._verdict.done()

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the part that has been read."""
        verdict = self._verdict.result() if self._verdict else []
        return list((self._source.findings | {finding.kind: finding for finding in verdict}).values())

    def rig(self) -> Rig | None:
        """The calibration in or beside the recording."""
        return self._source.rig()

    def truth(self) -> Array | None:
        """TUM rows of the left event camera, if the recording has them."""
        return self._source.truth()

    def calibrate(self, rig: Rig) -> None:
        """Checks that `rig` fits, takes the sensors' sizes from it, and compares the cameras' clocks with its help.

        Measuring an offset in time to correct it means reading the start twice. That is done if the cameras start
        at different times; otherwise `chunks` measures as it goes, and names what it finds.
        """
        for stream, camera in zip(self._source.cameras, rig.cameras):
            self._check_size(stream, *camera.size)
        self.sizes = tuple(camera.size for camera in rig.cameras[: len(self.sizes)])
        if len(self._spans()) == 2:
            late_us = self._firsts[RIGHT] - self._offset_us - self._firsts[LEFT]
            if abs(late_us) > clock.LEAST_OFFSET_US // 2 or self._offset_us % clock.WRAP_US:
                self._measure_offset(rig, late_us)
            else:
                self._rig_to_watch = rig

    def chunks(self, start_s: float = 0.0, duration_s: float | None = None, step_us: int = FRAME_US) -> Iterator[Chunk]:
        """From `start_s` after the first event. Chunks end on multiples of `step_us`, and the last after its events."""
        if not 0 <= start_s < 1e9 or not (duration_s is None or 0 < duration_s < math.inf):
            raise RecordingError(f"the start is {start_s} s and the duration {duration_s} s; expected positive times")
        if not self.has_events:
            raise RecordingError("the recording holds no events; `esvo info` shows what it does hold")
        from_us = self.first_us + round(start_s * 1e6)
        end_us = from_us + round(duration_s * 1e6) if duration_s else FOREVER
        queues = [*self._cameras(from_us), self._imu(from_us)]
        return self._watched(_steps(queues, from_us, end_us, step_us), queues, from_us)

    def _watched(self, steps: Iterator[Step], queues: list[Queue], from_us: int) -> Iterator[Chunk]:
        """Makes chunks, and notes what is wrong with them."""
        names, heard = [*(*self.names, "")[:2], self._source.imu.name if self._source.imu else ""], [from_us] * 3
        meter = clock.OffsetMeter(self._rig_to_watch) if self._rig_to_watch else None
        for records, until_us, is_last in steps:
            for index, (name, queue, some) in enumerate(zip(names, queues, records)):
                if name:
                    self._report_faults(name, queue, heard[index], int(some["t"][0]) if len(some) else until_us)
                    heard[index] = int(some["t"][-1]) if len(some) else heard[index]
            if meter and not meter.full:
                meter.add(LEFT, records[LEFT])
                meter.add(RIGHT, records[RIGHT])
                if meter.full or is_last:  # the verdict takes long enough to stall a player
                    self._verdict = self._stack.enter_context(ThreadPoolExecutor(1)).submit(meter.findings)
            yield Chunk(records[LEFT], records[RIGHT], records[-1], until_us)

    def _spans(self) -> list[tuple[int, int]]:
        starts = zip(self._firsts, (0, self._offset_us), self._source.cameras)
        return [(t - offset, t - offset + camera.duration_us) for t, offset, camera in starts if t != FOREVER]

    def _check_size(self, stream: Stream, width: int, height: int) -> None:
        """A format that stores no size is judged by its first events."""
        mismatch = f"but the calibration is for {width}x{height}; give this rig's calibration with --calibration"
        if stream.size and stream.size != (width, height):
            raise CalibrationError(f"{stream.name} is {stream.size[0]}x{stream.size[1]} {mismatch}")
        if not stream.size and (events := next(filter(len, stream.read(0)), None)) is not None:
            x, y = events["x"], events["y"]
            message = f"{stream.name} has pixels up to ({x.max()}, {y.max()}) {mismatch}"
            if ((x >= width) | (y >= height)).mean() > MOST_OUTSIDE:
                raise CalibrationError(message)
            if len(events) > 10_000 and x.max() < 0.8 * width and y.max() < 0.8 * height:  # or the rest is dark
                self._source.report("size", stream.name, message)

    def _join_clocks(self) -> None:
        """Removes a gross offset, going by the packets' header stamps or else by when the cameras start."""
        left, right = (camera.host_offset_us for camera in self._source.cameras)
        if left is not None and right is not None and abs(left - right) > clock.SEPARATE_US:
            difference_us, certain = left - right, True
        else:
            difference_us = self._firsts[RIGHT] - self._firsts[LEFT]
            starts, ends = zip(*self._spans())
            certain = max(starts) > min(ends) and abs(difference_us) > APART_US
        self._offset_us = clock.whole_wraps_us(difference_us) or difference_us * certain
        if self._offset_us % clock.WRAP_US:
            self._report_offset(f"this is corrected only roughly, so {clock.SYNC_ADVICE}")
        elif self._offset_us:
            self._report_offset("these are whole wraps of its counter, and are corrected")

    def _measure_offset(self, rig: Rig, late_us: int) -> None:
        """`late_us` is how much later the right camera starts. Beyond the meter's reach it is tried as the offset."""
        reach_us = min(clock.BINS * clock.BIN_US, *(last - first for first, last in self._spans())) // 4
        for tried_us in (0, late_us) if abs(late_us) > reach_us else (0,):
            self._offset_us += tried_us
            meter, from_us = clock.OffsetMeter(rig), max(first for first, _ in self._spans())
            for (left, right), _, _ in _steps(self._cameras(from_us), from_us, FOREVER, FRAME_US):
                meter.add(LEFT, left)
                meter.add(RIGHT, right)
                if meter.full:
                    break
            offset_us = meter.offset_us(late_us - tried_us)
            if offset_us is not None:
                self._offset_us += offset_us
                if offset_us or tried_us:
                    self._report_offset(f"this is corrected, but not its drift, so {clock.SYNC_ADVICE}")
                return
            self._offset_us -= tried_us
        if abs(late_us) > GAP_US:
            message = f"the cameras start {abs(late_us) / 1e6:.1f} s apart, and their events do not show whether"
            self._source.report("time_offset", "start", f"{message} their clocks agree; {clock.SYNC_ADVICE}")

    def _report_offset(self, outcome: str) -> None:
        self._source.report("time_offset", "", f"{clock.describe_offset(self._offset_us)}; {outcome}")

    def _cameras(self, from_us: int) -> list[Queue]:
        queues = [
            Queue(camera.read(max(from_us + offset - first - DISORDER_US, 0)), size=size, shift_us=-offset)
            for camera, size, first, offset in zip(self._source.cameras, self.sizes, self._firsts, (0, self._offset_us))
        ]
        return queues if len(queues) == 2 else [*queues, Queue(iter(()))]

    def _imu(self, from_us: int) -> Queue:
        imu, skip_us = self._source.imu, 0
        if imu and from_us > self.first_us:
            skip_us = max(from_us - _first_us(Queue(imu.read(0), IMU)) - DISORDER_US, 0)
        return Queue(imu.read(skip_us) if imu else iter(()), IMU)

    def _report_faults(self, name: str, queue: Queue, heard_us: int, next_us: int) -> None:
        for reason, count in zip(REASONS, queue.dropped.tolist()):
            if count:
                self._source.report(reason, name, f"{count} records of {name} are left out: they {DROPPED[reason]}")
        if next_us - heard_us > GAP_US:
            when = f"for {(next_us - heard_us) / 1e6:.1f} s from {(heard_us - self.first_us) / 1e6:.1f} s on"
            self._source.report(
                "gap", name, f"{name} is silent {when}; check its cable, its clock and the recorder's load"
            )


def _first_us(queue: Queue) -> int:
    while not queue.ended and queue.next_us > queue.complete_us:
        queue.pull()
    return queue.next_us


def _steps(queues: list[Queue], now: int, end_us: int, step_us: int) -> Iterator[Step]:
    """The first two queues are the cameras. The start is found at once, so that a bad one is refused at once."""
    _fill(queues, now, discard=True)
    for queue in queues:
        queue.take(now)
    if _last_us(queues) < now:
        raise RecordingError("the recording ends before the given start; give an earlier one")

    def steps(now: int, end_us: int) -> Iterator[Step]:
        while now < end_us:
            now = min((now // step_us + 1) * step_us, end_us)
            _fill(queues, now)
            end_us = min(end_us, _last_us(queues) + 1)
            now = min(now, end_us)
            yield [queue.take(now) for queue in queues], now, now == end_us

    return steps(now, end_us)


def _last_us(queues: list[Queue]) -> int:
    return max(queue.newest_us if queue.ended else FOREVER for queue in queues[:2])


def _fill(queues: list[Queue], until_us: int, discard: bool = False) -> None:
    """Always reads the stream that is furthest behind, so that those in one file pass through it together."""
    while (queue := min(queues, key=lambda queue: queue.complete_us)).complete_us < until_us:
        queue.pull()
        if discard:
            queue.take(min(until_us, queue.complete_us))
