"""Any recording as chunks of events and IMU samples, in time order and on one clock."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import deepcopy
from pathlib import Path
from statistics import median
from typing import Any

from esvo_py.data import FRAME_US, LEFT, RIGHT, Array, Chunk, Finding
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io.calibration import same_cameras
from esvo_py.io.formats import open_source
from esvo_py.io.images import with_grey
from esvo_py.io.readers.arrays import source_of_arrays
from esvo_py.io.source import Source, Stream
from esvo_py.rig import Rig
from esvo_py.sync.clock import SEPARATE_US, SYNC_ADVICE, whole_wraps_us
from esvo_py.sync.queues import DISORDER_US, FOREVER, GAP_US
from esvo_py.sync.reading import Reader
from esvo_py.sync.synchroniser import INERTIAL, Synchroniser
from esvo_py.sync.watch import TICK_US, StereoWatch

APART_US = 10_000_000  # cameras of unknown duration that start this far apart have separate clocks
MOST_OUTSIDE = 0.05  # of the first events, for a calibration to be this sensor's
CLEARLY_BETTER = 0.03  # in the cameras' agreement (ZNCC); rows that are a pixel apart cost more
SURVEY_US = 4_000_000, 12_000_000  # the start is read ahead for so long beyond the last doubt, and for at most so long


def open_recording(path: Path, right: Path | None = None) -> "Recording":
    """Opens a file or a dataset's folder. `right` is the right camera's file, if that is separate."""
    with ExitStack() as stack:
        return Recording(open_source(Path(path), Path(right) if right else None, stack), stack)


def open_in_memory(left: Any, right: Any, imu: Any = None) -> "Recording":
    """Arrays as a recording, with the same checks and corrections as a file. See `io.readers.arrays` for layouts."""
    return Recording(source_of_arrays(left, right, imu), ExitStack())


class Recording:
    """Times are on the left camera's clock, as the synchroniser continues it. `findings` grows as chunks are read."""

    def __init__(self, source: Source, stack: ExitStack) -> None:
        self.names = tuple(camera.name for camera in source.cameras)
        self.sizes = tuple(camera.size for camera in source.cameras)
        self._source, self._gross_us = source, 0  # the right camera's clock less the left one's, roughly
        self._rig: Rig | None = None
        self._surveyed: dict[int, StereoWatch] = {}  # by start
        self.rig_source = ""
        reader = self._reader()
        self._firsts = [reader.first_us(side) for side in (LEFT, RIGHT)]  # each by its own clock
        if len(self._spans()) == 2:
            self._gross_us = self._gross_offset_us()
        self._synchroniser = self._reader().synchroniser  # from then on, that of the latest `chunks`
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
    def findings(self) -> list[Finding]:
        """What is wrong with the part that has been read."""
        return [*self._source.findings.values(), *self._synchroniser.findings]

    @property
    def clock_summary(self) -> dict[str, Any]:
        """The corrections of clocks and polarity at the end of the part that has been read."""
        return self._synchroniser.summary

    def rig(self) -> Rig | None:
        """The calibration in or beside the recording. `rig_source` then says which it is."""
        candidates: list[tuple[Rig, object]] = []
        errors = []
        for find in (self._source.rig_beside, self._own_rig):
            try:
                candidates += filter(None, [find()])
            except CalibrationError as error:  # drivers publish a placeholder when they are not calibrated
                errors.append(error)
        if errors and not candidates:
            raise errors[-1]
        if len(candidates) == 2 and same_cameras(candidates[0][0], candidates[1][0]):
            candidates.sort(key=lambda candidate: candidate[0].T_left_imu is None)
        elif len(candidates) == 2:
            # Someone put the file there on purpose, so it is used unless the events clearly prefer the other.
            beside, own = (self._agreement(rig) for rig, _ in candidates)
            (_, used), (_, unused) = candidates = candidates[:: -1 if own > beside + CLEARLY_BETTER else 1]
            message = f"{used} and {unused} differ; the first is used, unless --calibration names another"
            self._source.report("calibration", "", message)
        elif errors and candidates[0][1] == self._source.rig_name:
            self._source.report("calibration", "", f"{self._source.rig_name} is used, because {errors[0]}")
        self.rig_source = str(candidates[0][1]) if candidates else ""
        return candidates[0][0] if candidates else None

    def truth(self) -> Array | None:
        """TUM rows of the left event camera, if the recording has them."""
        rows = self.poses()
        if rows is not None and self.truth_doubt:
            raise RecordingError(self.truth_doubt)
        return rows

    def poses(self) -> Array | None:
        """The same, even if `truth_doubt` then says that they may be of another body."""
        return self._source.truth()

    @property
    def truth_doubt(self) -> str:
        """Why the poses cannot be taken as the left camera's; empty if they can."""
        return self._source.truth_doubt

    def calibrate(self, rig: Rig) -> None:
        """Checks that `rig` fits and takes the sensors' sizes from it. `chunks` then compares the cameras with it."""
        for stream, camera in zip(self._source.cameras, rig.cameras):
            self._check_size(stream, *camera.size)
        self.sizes = tuple(camera.size for camera in rig.cameras[: len(self.sizes)])
        self._rig, self._surveyed = rig, {}

    def chunks(
        self,
        start_s: float = 0.0,
        duration_s: float | None = None,
        step_us: int = FRAME_US,
        grey: bool = False,
        joined: bool = True,
    ) -> Iterator[Chunk]:
        """From `start_s` after the first event. Chunks end on multiples of `step_us`, and the last after its events.

        Without `joined`, a step may come as several chunks, which is quicker in a flood of events.
        """
        if not 0 <= start_s < 1e9 or not (duration_s is None or 0 < duration_s < math.inf):
            raise RecordingError(f"the start is {start_s} s and the duration {duration_s} s; expected positive times")
        if not self.has_events:
            raise RecordingError("the recording holds no events; `esvo info` shows what it does hold")
        from_us = self.first_us + round(start_s * 1e6)
        end_us = from_us + round(duration_s * 1e6) if duration_s else FOREVER
        if self._rig and len(self._spans()) == 2 and from_us not in self._surveyed:
            self._surveyed = {from_us: self._survey(self._rig, from_us)}  # kept, so that a player can loop at once
        reader = self._reader_at(from_us, deepcopy(self._surveyed.get(from_us)))
        self._synchroniser = reader.synchroniser
        chunks, frames = reader.chunks(end_us, step_us, joined), self._source.grey if grey else []
        return with_grey(chunks, [read(from_us - self.first_us) for read in frames], from_us) if frames else chunks

    def _spans(self) -> list[tuple[int, int]]:
        starts = zip(self._firsts, (0, self._gross_us), self._source.cameras)
        return [(t - offset, t - offset + camera.duration_us) for t, offset, camera in starts if t != FOREVER]

    def _check_size(self, stream: Stream, width: int, height: int) -> None:
        """A format that stores no size is judged by its first events."""
        mismatch = f"but the calibration is for {width}x{height}; give this rig's calibration with --calibration"
        if stream.size and stream.size != (width, height):
            raise CalibrationError(f"{stream.name} is {stream.size[0]}x{stream.size[1]} {mismatch}")
        if not stream.size and (events := next(filter(len, (b.records for b in stream.read(0))), None)) is not None:
            x, y = events["x"], events["y"]
            message = f"{stream.name} has pixels up to ({x.max()}, {y.max()}) {mismatch}"
            if ((x >= width) | (y >= height)).mean() > MOST_OUTSIDE:
                raise CalibrationError(message)
            in_corner = max(x.min() / width, y.min() / height) < 0.1 and max(x.max() / width, y.max() / height) < 0.8
            if len(events) > 10_000 and in_corner:  # or the rest is dark
                self._source.report("size", stream.name, message)

    def _gross_offset_us(self) -> int:
        """An offset of over a second, going by the packets' header stamps or else by when the cameras start."""
        cameras = self._source.cameras
        left, right = (camera.host_offset_us for camera in cameras)
        if left is not None and right is not None and abs(left - right) > SEPARATE_US:
            return whole_wraps_us(left - right) or left - right
        late_us, (starts, ends) = self._firsts[RIGHT] - self._firsts[LEFT], zip(*self._spans())
        least_us = SEPARATE_US if all(camera.duration_us for camera in cameras) else APART_US
        return whole_wraps_us(late_us) or (late_us if max(starts) > min(ends) and abs(late_us) > least_us else 0)

    def _own_rig(self) -> tuple[Rig, object] | None:
        return (rig, self._source.rig_name) if (rig := self._source.rig()) else None

    def _agreement(self, rig: Rig) -> float:
        """How well the cameras match at the start under a calibration; -1 if it is not for these sensors."""
        try:
            for stream, camera in zip(self._source.cameras, rig.cameras):
                self._check_size(stream, *camera.size)
        except CalibrationError:
            return -1
        if len(self._spans()) < 2:
            return 0
        sizes, self.sizes = self.sizes, tuple(camera.size for camera in rig.cameras)
        scores, self.sizes = self._survey(rig, self.first_us).scores, sizes
        return median(scores or [0])

    def _survey(self, rig: Rig, from_us: int) -> StereoWatch:
        """Reads the start ahead, so that the corrections which a robot would find there hold from the first event."""
        watch, late_us = StereoWatch(rig), self._firsts[RIGHT] - self._gross_us - self._firsts[LEFT]
        both_us = max(from_us, *(first for first, _ in self._spans()))
        for chunk in self._reader_at(from_us, watch).chunks(both_us + SURVEY_US[1], FRAME_US, joined=False):
            enough = watch.agreed and chunk.until_us >= max(both_us, watch.tried_us) + SURVEY_US[0]
            if chunk.until_us % TICK_US == 0 and (watch.settled or enough) and not watch.on_trial:
                break
        if abs(late_us) > GAP_US and not (watch.agreed or watch.line.offset_us):
            message = f"the cameras start {abs(late_us) / 1e6:.1f} s apart, and their events do not show whether"
            self._source.report("time_offset", "start", f"{message} their clocks agree; {SYNC_ADVICE}")
        return watch

    def _reader_at(self, from_us: int, watch: StereoWatch | None) -> Reader:
        """Seeks if the clocks run steadily. Otherwise a time can only be found by reading up to it."""
        reader, streams = self._reader(watch), [stream for stream in self._streams() if stream]
        firsts_us = [reader.first_us(index) for index in (LEFT, RIGHT, INERTIAL)]
        if from_us - min(firsts_us) > SEPARATE_US and all(stream.is_steady() for stream in streams):
            reader = self._reader(watch, [max(from_us - first_us - 2 * DISORDER_US, 0) for first_us in firsts_us])
        reader.skip(from_us)
        if reader.last_us < from_us:
            raise RecordingError("the recording ends before the given start; give an earlier one")
        return reader

    def _reader(self, watch: StereoWatch | None = None, skips_us: Sequence[int] = (0, 0, 0)) -> Reader:
        streams = self._streams()
        names, sizes = [stream.name if stream else "" for stream in streams], [*self.sizes, None, None][:2]
        synchroniser = Synchroniser(names, sizes, self._rig, watch)
        synchroniser.shift_camera(RIGHT, self._gross_us)
        if watch:
            synchroniser.hints_us = [self._firsts[RIGHT] - self._firsts[LEFT]]
        return Reader(synchroniser, [stream.read(us) if stream else iter(()) for stream, us in zip(streams, skips_us)])

    def _streams(self) -> list[Stream | None]:
        return [*[*self._source.cameras, None, None][:2], self._source.imu]
