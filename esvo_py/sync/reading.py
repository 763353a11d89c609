"""Drives the synchroniser from streams that can be read at will: files and arrays."""

from collections.abc import Iterator

from esvo_py.data import LEFT, RIGHT, Chunk
from esvo_py.sync.queues import FOREVER
from esvo_py.sync.synchroniser import INERTIAL, Batch, Synchroniser

LONGEST_SILENCE_US = 60_000_000  # chunks keep coming through a silence of all sensors up to this long
SKIP_US = 1_000_000  # records before the start are dropped in steps of this, which bounds the memory


class Reader:
    """Always reads the stream that is furthest behind, so that those in one file pass through it together."""

    def __init__(self, synchroniser: Synchroniser, streams: list[Iterator[Batch]]) -> None:
        self.synchroniser, self._streams = synchroniser, streams

    @property
    def last_us(self) -> int:
        """The time of the last event; FOREVER until both cameras have been read to their end."""
        cameras = self.synchroniser.sensors[:INERTIAL]
        return max(camera.newest_us if camera.queue.ended else FOREVER for camera in cameras)

    def first_us(self, index: int) -> int:
        """The time of a stream's first record that has not been taken; FOREVER if there is none."""
        sensor = self.synchroniser.sensors[index]
        while not sensor.queue.ended and sensor.queue.next_us > sensor.queue.complete_us:
            self._read(index)
        return sensor.next_us

    def skip(self, until_us: int) -> None:
        """Drops everything before a time."""
        now_us = until_us - 1
        while now_us < until_us:
            now_us = min(min(map(self.first_us, (LEFT, RIGHT, INERTIAL))) + SKIP_US, until_us)
            self._fill(now_us)
            self.synchroniser.skip(now_us)

    def chunks(self, end_us: int, step_us: int, joined: bool = True) -> Iterator[Chunk]:
        """From where `skip` left off. Chunks end on multiples of `step_us`, and the last one just after its events.

        Unless they are `joined`, a step may come as several chunks; see `Synchroniser.take_uncopied`.
        """
        synchroniser = self.synchroniser

        def fill(until_us: int) -> int:
            self._fill(until_us)
            return max(self.last_us, synchroniser.done_us) + 1

        while (now_us := synchroniser.done_us) < min(end_us, self.last_us + 1):
            self._fill(now_us + 1)
            next_us = min(sensor.next_us for sensor in synchroniser.sensors)
            if LONGEST_SILENCE_US < next_us - now_us < FOREVER // 2:
                synchroniser.skip(now_us := min(next_us, end_us - 1))
            step = min((now_us // step_us + 1) * step_us, end_us), fill
            yield from [synchroniser.take(*step)] if joined else synchroniser.take_uncopied(*step)

    def _fill(self, until_us: int) -> None:
        complete_us = self.synchroniser.complete_us
        while complete_us(index := min((LEFT, RIGHT, INERTIAL), key=complete_us)) < until_us:
            self._read(index)

    def _read(self, index: int) -> None:
        if (batch := next(self._streams[index], None)) is None:
            self.synchroniser.sensors[index].queue.end()
        else:
            self.synchroniser.add(index, batch)
