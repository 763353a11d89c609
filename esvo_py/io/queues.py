"""The one place where a recording's records are checked and put in time order.

Every rule looks at the records alone, so the result does not depend on how they were split into packets.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from esvo_py.data import EVENT, IMU, Array
from esvo_py.io.encodings import join
from esvo_py.jit import inline, kernel
from esvo_py.rig import MAX_SIDE_PX

DISORDER_US = 50_000  # a record may come this late and still be sorted into place
MAX_GAP_US = 600_000_000
WITNESSES, WITNESS_STEP = 4096, 64  # an event that leaps ahead is believed if most of those after it agree
NEVER, FOREVER = -(1 << 62), 1 << 62
TALLY = np.dtype([(name, "<i8") for name in ("newest", "outside", "backward", "stray")])


class Queue:
    """Reads a stream as far as needed, and hands it out in order."""

    dtype: np.dtype

    def __init__(self, batches: Iterator[Array]) -> None:
        self.newest_us, self.ended = NEVER, False
        self._batches = batches
        self._parts: list[Array] = []  # in time order, none empty

    @property
    def complete_us(self) -> int:
        """Everything before this time has been read."""
        return FOREVER if self.ended else self.newest_us - DISORDER_US

    @property
    def next_us(self) -> int:
        """The time of the first record that has been read and not taken."""
        return int(self._parts[0]["t"][0]) if self._parts else FOREVER

    def pull(self) -> None:
        """Reads one more batch."""
        batch = next(self._batches, None)
        self.ended = batch is None
        records, in_order = self._screen(np.empty(0, self.dtype) if batch is None else batch)
        if not in_order:
            earliest, parts = records["t"].min(), [records]
            while self._parts and self._parts[-1]["t"][-1] > earliest:
                parts.insert(0, self._parts.pop())
            records = self._join(parts)
            records = records.take(np.argsort(records["t"], kind="stable"))
        if len(records):
            self._parts.append(records)
            self.newest_us = int(records["t"][-1])

    def take(self, until_us: int) -> Array:
        """Removes and returns the records before `until_us`."""
        taken = []
        while self.next_us < until_us:
            part = self._parts.pop(0)
            count = part["t"].searchsorted(until_us)
            taken.append(part[:count])
            if count < len(part):
                self._parts.insert(0, part[count:])
        return self._join(taken)

    def _screen(self, batch: Array) -> tuple[Array, bool]:
        """The records to keep, and whether they follow the earlier ones in order."""
        raise NotImplementedError

    def _join(self, parts: list[Array]) -> Array:
        raise NotImplementedError


class EventQueue(Queue):
    """Drops events outside the sensor, far in the past or far in the future, and adds `shift_us` to the rest."""

    dtype = EVENT

    def __init__(self, batches: Iterator[Array], size: tuple[int, int] | None, shift_us: int = 0) -> None:
        super().__init__(batches)
        self._size, self._shift_us = size or (MAX_SIDE_PX, MAX_SIDE_PX), shift_us
        self._undecided = np.empty(0, EVENT)
        self._tally = np.array([(NEVER, 0, 0, 0)], TALLY)

    @property
    def dropped(self) -> Counter[str]:
        """Events by reason."""
        return +Counter({name: int(self._tally[name][0]) for name in ("outside", "backward", "stray")})

    def _screen(self, batch: Array) -> tuple[Array, bool]:
        if self._shift_us:
            batch["t"] += self._shift_us
        events = join([self._undecided, batch]) if len(self._undecided) else batch
        kept, judged, in_order = _screen_events(events, *self._size, self.ended, self._tally)
        self._undecided = events[judged:]
        return events[:kept], in_order

    def _join(self, parts: list[Array]) -> Array:
        return join(parts)


class ImuQueue(Queue):
    """Drops samples that are not finite or not near the cameras' time, `around_us`, which the reader keeps current."""

    dtype = IMU

    def __init__(self, batches: Iterator[Array], around_us: int) -> None:
        super().__init__(batches)
        self.around_us, self.dropped = around_us, 0

    def _screen(self, batch: Array) -> tuple[Array, bool]:
        usable = np.isfinite(batch["gyro"] + batch["accel"]).all(1) & (batch["t"] < self.around_us + MAX_GAP_US)
        samples = batch[usable]
        newest = np.maximum.accumulate(np.concatenate(([self.newest_us], samples["t"])))[:-1]
        in_order = bool((samples["t"] >= newest).all())
        if not in_order:
            samples = samples[samples["t"] >= newest - DISORDER_US]
        self.dropped += len(batch) - len(samples)
        return samples, in_order or not len(samples)

    def _join(self, parts: list[Array]) -> Array:
        return np.frombuffer(bytearray().join(part.tobytes() for part in parts), IMU)


@inline
def _is_stray(events: Array, i: int) -> bool:
    votes, t = 0, events[i].t
    for j in range(i + 1, min(i + WITNESSES, len(events)), 1 + min(len(events) - i, WITNESSES) // WITNESS_STEP):
        votes += -1 if t - DISORDER_US <= events[j].t <= t + MAX_GAP_US else 1
    return votes > 0


@kernel
def _screen_events(events: Array, width: int, height: int, ended: bool, tallies: Array) -> tuple[int, int, bool]:
    """Moves the good events to the front. Returns their number, the number judged, and whether they are in order."""
    tally = tallies[0]
    kept, judged, newest, in_order = 0, len(events), tally.newest, True
    for i in range(len(events)):
        t = events[i].t
        if events[i].x >= width or events[i].y >= height:
            tally.outside += 1
            continue
        if t < newest - DISORDER_US:
            tally.backward += 1
            continue
        if t > newest + DISORDER_US:
            if i + WITNESSES > len(events) and not ended:
                judged = i
                break
            if abs(t) >= FOREVER // 2 or (newest != NEVER and t > newest + MAX_GAP_US) or _is_stray(events, i):
                tally.stray += 1
                continue
        in_order &= t >= newest
        newest = max(newest, t)
        if kept != i:
            events[kept] = events[i]
        kept += 1
    tally.newest = newest
    return kept, judged, in_order
