"""The one place where a recording's records are checked and put in time order.

Every rule looks at the records alone, so the result does not depend on how they were split into packets.
"""

from collections.abc import Iterator

import numpy as np

from esvo_py.data import EVENT, Array
from esvo_py.errors import RecordingError
from esvo_py.io.encodings import join
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import MAX_SIDE_PX

DISORDER_US = 50_000  # a record may come this late and still be sorted into place
MAX_GAP_US = 600_000_000
MAX_EVENTS_PER_S = 200_000_000  # of one camera
EVENT_WITNESSES, IMU_WITNESSES = 4096, 16  # a record that leaps ahead is believed if most of the next so many agree
NEVER, FOREVER = -(1 << 62), 1 << 62
REASONS = ("outside", "backward", "stray", "not_finite")
OUTSIDE, BACKWARD, STRAY, NOT_FINITE = range(4)


class Queue:
    """Reads a stream of EVENT or IMU as far as needed, drops what cannot be right, and hands out the rest in order."""

    def __init__(
        self, batches: Iterator[Array], dtype: np.dtype = EVENT, size: tuple[int, int] | None = None, shift_us: int = 0
    ) -> None:
        self.newest_us, self.ended = NEVER, False
        self.dropped = np.zeros(len(REASONS), np.int64)
        self._batches, self._shift_us, self._nothing = batches, shift_us, np.empty(0, dtype)
        self._is_events, self._size = dtype == EVENT, size or (MAX_SIDE_PX, MAX_SIDE_PX)
        self._parts: list[Array] = []  # in time order, none empty
        self._undecided, self._held = self._nothing, 0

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
        batch = next(self._batches, self._nothing)
        self.ended = batch is self._nothing
        records, in_order = self._screen(batch)
        self._held += len(records)
        if not in_order:
            earliest, parts = records["t"].min(), [records]
            while self._parts and self._parts[-1]["t"][-1] > earliest:
                parts.insert(0, self._parts.pop())
            records = join(parts)
            records = records.take(np.argsort(records["t"], kind="stable"))
        if len(records):
            self._parts.append(records)
            self.newest_us = int(records["t"][-1])
        if self._held * 10**6 > MAX_EVENTS_PER_S * max(self.newest_us - self.next_us, DISORDER_US):
            raise RecordingError(
                f"a camera has over {MAX_EVENTS_PER_S // 10**6} million events a second; check the unit of its times"
            )

    def take(self, until_us: int) -> Array:
        """Removes and returns the records before `until_us`."""
        taken = []
        while self.next_us < until_us:
            part = self._parts.pop(0)
            count = int(part["t"].searchsorted(until_us))
            taken.append(part[:count])
            self._held -= count
            if count < len(part):
                self._parts.insert(0, part[count:])
        return join(taken or [self._nothing])

    def _screen(self, batch: Array) -> tuple[Array, bool]:
        """The records to keep, and whether they follow the earlier ones in order."""
        if self._shift_us:
            batch["t"] += self._shift_us
        if not self._is_events and not (finite := np.isfinite(batch["gyro"]) & np.isfinite(batch["accel"])).all():
            batch = batch[finite.all(1)]
            self.dropped[NOT_FINITE] += len(finite) - len(batch)
        records = join([self._undecided, batch]) if len(self._undecided) else batch
        words = records.view(np.int64).reshape(-1, records.itemsize // 8)
        limits = (*self._size, EVENT_WITNESSES) if self._is_events else (1 << 16, 1 << 16, IMU_WITNESSES)
        kept, judged, in_order = _screen(words, *limits, self.ended, self.newest_us, self.dropped)
        self._undecided = records[judged:]
        return records[:kept], in_order


@inline
def _is_stray(words: Array, i: int, witnesses: int) -> bool:
    votes, t, end = 0, words[i, 0], min(i + witnesses, len(words))
    for j in range(i + 1, end, 1 + (end - i) // 64):
        votes += -1 if t - DISORDER_US <= words[j, 0] <= t + MAX_GAP_US else 1
    return votes > 0


@kernel
def _screen(
    words: Array, width: int, height: int, witnesses: int, ended: bool, newest: int, dropped: Array
) -> tuple[int, int, bool]:
    """Moves the good records to the front. Returns their number, the number judged, and whether they are in order.

    `words` has a row of int64 per record: its time and then, for an event, x and y in the low 32 bits.
    """
    kept, in_order = 0, True
    for i in range(len(words)):  # nearly always, all are plainly good
        t, place = words[i, 0], words[i, 1]
        if (np.uint64(t - newest) > DISORDER_US) | (place & 0xFFFF >= width) | (place >> 16 & 0xFFFF >= height):
            break
        newest, kept = t, i + 1
    for i in range(kept, len(words)):
        t = words[i, 0]
        if words[i, 1] & 0xFFFF >= width or words[i, 1] >> 16 & 0xFFFF >= height:
            dropped[OUTSIDE] += 1
            continue
        if t < newest - DISORDER_US or t <= NEVER // 2:
            dropped[BACKWARD] += 1
            continue
        if t > newest + DISORDER_US:
            if i + witnesses > len(words) and not ended:
                return kept, i, in_order
            if t > (FOREVER // 2 if newest == NEVER else newest + MAX_GAP_US) or _is_stray(words, i, witnesses):
                dropped[STRAY] += 1
                continue
        in_order &= t >= newest
        newest = max(newest, t)
        if kept != i:
            for column in range(words.shape[1]):
                words[kept, column] = words[i, column]
        kept += 1
    return kept, len(words), in_order
