"""One sensor's records: checked, put in time order, and joined across restarts of the sensor's clock.

Every rule looks at the records alone, so the result does not depend on how they were split into packets.
"""

from collections.abc import Callable

import numpy as np

from esvo_py.data import EVENT, Array
from esvo_py.errors import RecordingError
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import MAX_SIDE_PX

DISORDER_US = 50_000  # a record may come this late and still be sorted into place; drivers' packets are shorter
MAX_GAP_US = 600_000_000  # a longer step forward is a leap of the clock, not a pause
GAP_US = 500_000  # even a still camera gives noise more often than this
MAX_EVENTS_PER_S = 200_000_000  # of one camera; several times the fastest sensor's sustained rate
WITNESSES = 8  # records that must agree before a jump in time is believed, or disagree before it is rejected
NEVER, FOREVER = -(1 << 62), 1 << 62
LARGEST_US = 1 << 60  # differences of times below this cannot overflow
REASONS = ("outside", "backward", "stray", "not_finite")  # why a record is dropped
OUTSIDE, BACKWARD, STRAY, NOT_FINITE = range(4)
UNDECIDED, BELIEVED, REJECTED = range(3)  # verdicts on a jump
MARKED = NEVER - 1  # replaces the time of a record that has been counted as dropped


def join(parts: list[Array]) -> Array:
    """Record arrays end to end. NumPy would copy them field by field, so they are viewed as plain words."""
    return parts[0] if len(parts) == 1 else np.concatenate([p.view(np.int64) for p in parts]).view(parts[0].dtype)


class Queue:
    """Takes batches of EVENT or IMU, which it may change. Drops what cannot be right, and hands out the rest in order.

    When the sensor's clock steps back or leaps, `on_restart` gets the first and the latest stamp of the new stretch,
    and returns the shift to add to the stamps from then on.
    """

    def __init__(self, dtype: np.dtype, size: tuple[int, int] | None, on_restart: Callable[[int, int], int]) -> None:
        self.newest_us, self.shift_us, self.ended = NEVER, 0, False
        self.dropped = np.zeros(len(REASONS), np.int64)
        self._on_restart, self._nothing = on_restart, np.empty(0, dtype)
        self._is_events = dtype == EVENT
        self._limits = (size or (MAX_SIDE_PX, MAX_SIDE_PX)) if self._is_events else (1 << 16, 1 << 16)
        self._parts: list[Array] = []  # in time order, none empty
        self._undecided = self._nothing  # from a jump in time on, until enough records have followed to judge it
        self._newest_stamp_us, self._held = NEVER, 0

    @property
    def complete_us(self) -> int:
        """No record before this time is still to come."""
        return FOREVER if self.ended else self.newest_us - DISORDER_US

    @property
    def next_us(self) -> int:
        """The time of the first record that has not been taken."""
        return int(self._parts[0]["t"][0]) if self._parts else FOREVER

    @property
    def in_doubt(self) -> bool:
        """Whether the latest records await a verdict."""
        return len(self._undecided) > 0

    def add(self, batch: Array, longest_gap_us: int = MAX_GAP_US) -> None:
        """A step forward of more than `longest_gap_us` counts as a leap of the clock."""
        if not self._is_events and not (finite := np.isfinite(batch["gyro"]) & np.isfinite(batch["accel"])).all():
            batch = batch[finite.all(1)]
            self.dropped[NOT_FINITE] += len(finite) - len(batch)
        rest, restarted = join([self._undecided, batch]) if self.in_doubt else batch, True
        while restarted:
            words = rest.view(np.int64).reshape(-1, rest.itemsize // 8)
            kept, judged, in_order, restarted, self._newest_stamp_us = _screen(
                words, *self._limits, self.ended, self._newest_stamp_us, longest_gap_us, self.dropped
            )
            self._keep(rest[:kept], in_order)
            rest = rest[judged:]
            if restarted:
                self._newest_stamp_us = int(rest["t"][0])
                self.shift_us = self._on_restart(self._newest_stamp_us, int(rest["t"][-1]))
        self._undecided = rest
        if (self._held + len(rest)) * 10**6 > MAX_EVENTS_PER_S * max(self.newest_us - self.next_us, DISORDER_US):
            self._undecided = self._nothing
            raise RecordingError(
                f"a camera has over {MAX_EVENTS_PER_S // 10**6} million events a second; check the unit of its times"
            )

    def add_ordered(self, records: Array, until_us: int) -> None:
        """Takes records that another queue has handed out, and the time up to which they complete the stream."""
        self._keep(records, in_order=True)
        self.newest_us = until_us

    def end(self) -> None:
        """Says that no more records will come."""
        self.ended = True
        self.add(self._nothing)

    def take(self, until_us: int) -> list[Array]:
        """Removes the records before `until_us`. Returns them as the parts that they came in, none of them empty."""
        taken = []
        while self.next_us < until_us:
            part = self._parts.pop(0)
            count = len(part) if part["t"][-1] < until_us else int(part["t"].searchsorted(until_us))
            taken.append(part[:count])
            self._held -= count
            if count < len(part):
                self._parts.insert(0, part[count:])
        return taken

    def _keep(self, records: Array, in_order: bool) -> None:
        if not len(records):
            return
        self._held += len(records)
        if self.shift_us:
            records["t"] += self.shift_us
        if not in_order or records["t"][0] < self.newest_us:
            earliest, parts = records["t"].min(), [records]
            while self._parts and self._parts[-1]["t"][-1] > earliest:
                parts.insert(0, self._parts.pop())
            records = join(parts)
            records = records.take(np.argsort(records["t"], kind="stable"))
        self._parts.append(records)
        self.newest_us = max(int(records["t"][-1]), self.newest_us)


@inline
def _sides_with(t: int, jumped: int, newest: int) -> bool:
    """Whether a time continues the one that jumped, rather than the stream before the jump."""
    return jumped - DISORDER_US <= t <= jumped + MAX_GAP_US and abs(t - jumped) < abs(t - newest)


@inline
def _judge_jump(words: Array, i: int, newest: int, ended: bool) -> tuple[int, int]:
    """The verdict on the jump at record `i`, and how far it looked.

    A jump is believed once the stream has run on from it for DISORDER_US, so that no single packet can cause one.
    """
    jumped, agreeing, against = words[i, 0], 0, 0
    for j in range(i + 1, len(words)):
        t = words[j, 0]
        if _sides_with(t, jumped, newest):
            agreeing, against = agreeing + 1, max(against - 1, 0)
            if agreeing >= WITNESSES and t >= jumped + DISORDER_US:
                return BELIEVED, j
        elif t != MARKED:
            against += 1
            if against >= WITNESSES:
                return REJECTED, j
    if not ended:
        return UNDECIDED, len(words)
    harmless = newest == NEVER or 0 < jumped - newest <= GAP_US  # a very short stream, or a sparse one
    return BELIEVED if harmless and against <= agreeing else REJECTED, len(words)


@inline
def _plainly_good(words: Array, width: int, height: int, newest: int) -> bool:
    """Whether all events are on the sensor and follow each other closely, as nearly always. It vectorises."""
    step = words[0] - newest
    faults = step | (DISORDER_US - step)  # a fault makes one of these terms negative
    for i in range(len(words) // 2 - 1):
        step = words[2 * i + 2] - words[2 * i]
        faults |= step | (DISORDER_US - step)
    for i in range(len(words) // 2):
        place = words[2 * i + 1]
        faults |= (width - 1 - (place & 0xFFFF)) | (height - 1 - (place >> 16 & 0xFFFF))
    return faults >= 0


@kernel
def _screen(
    words: Array, width: int, height: int, ended: bool, newest: int, longest_gap_us: int, dropped: Array
) -> tuple[int, int, bool, bool, int]:
    """Moves the good records to the front, up to a restart of the clock or a jump that cannot be judged yet.

    `words` has a row of int64 per record: its time and then, for an event, x and y in the low 32 bits. Returns the
    number kept, the number judged, whether they are in order, whether a restart follows, and the newest time.
    """
    if len(words) and words.shape[1] == 2 and _plainly_good(words.reshape(-1), width, height, newest):
        return len(words), len(words), True, False, words[-1, 0]
    kept, in_order = 0, True
    for i in range(len(words)):
        t = words[i, 0]
        if t == MARKED:
            continue
        if words[i, 1] & 0xFFFF >= width or words[i, 1] >> 16 & 0xFFFF >= height:
            dropped[OUTSIDE] += 1
            continue
        if not -LARGEST_US < t < LARGEST_US:
            dropped[STRAY] += 1
            continue
        if abs(t - newest) > DISORDER_US:
            verdict, end = _judge_jump(words, i, newest, ended)
            if verdict == UNDECIDED:
                return kept, i, in_order, False, newest
            if verdict == REJECTED:  # its companions go with it, or each would be judged in turn
                for j in range(i, end):
                    if _sides_with(words[j, 0], t, newest) and words[j, 0] <= t + DISORDER_US:
                        words[j, 0] = MARKED
                        dropped[BACKWARD if t < newest else STRAY] += 1
                continue
            if newest != NEVER and not 0 < t - newest <= longest_gap_us:
                return kept, i, in_order, True, newest
        in_order &= t >= newest
        newest = max(newest, t)
        if kept != i:
            for column in range(words.shape[1]):
                words[kept, column] = words[i, column]
        kept += 1
    return kept, len(words), in_order, False, newest
