"""Drives the synchroniser from packets as they arrive, when waiting costs latency."""

from esvo_py.data import LEFT, RIGHT, SLICE_US, Chunk
from esvo_py.sync.clock import SEPARATE_US, whole_wraps_us
from esvo_py.sync.queues import DISORDER_US, NEVER
from esvo_py.sync.synchroniser import INERTIAL, Synchroniser

MAX_LEAD_US = 50_000  # a camera that is further behind the other is not waited for
MAX_SILENCE_US = 1_000_000  # a longer silence of both cameras is skipped
TOGETHER_US = 200_000  # cameras whose packets arrive within this of each other are both sending
MOST_IMU_AHEAD_US = 5_000_000  # samples that are further from the cameras' time are on another clock


class Pacer:
    """Hands out a chunk as soon as both cameras have passed the end of a slice."""

    def __init__(self, synchroniser: Synchroniser) -> None:
        self.synchroniser = synchroniser
        self.until_us: int | None = None  # how far the cameras have come; None until they are paired
        self.skips = 0  # silences that were skipped
        self._apart_since_us: int | None = None

    def update(self) -> None:
        """Call after each packet of events."""
        synchroniser = self.synchroniser
        self._join_clocks()
        ends_us = [camera.newest_us for camera in synchroniser.sensors[:INERTIAL]]
        newest_us, paired = max(ends_us), max(ends_us) - min(ends_us) <= SEPARATE_US and NEVER not in ends_us
        if self.until_us is not None and newest_us - self.until_us > MAX_SILENCE_US + MAX_LEAD_US:
            if self._both_sending() and not paired:
                return  # the other camera is about to follow, or else their clocks are about to be joined
            self.until_us, self.skips = None, self.skips + 1
        if self.until_us is not None:
            self.until_us = max(min(ends_us), newest_us - MAX_LEAD_US, self.until_us)
        elif paired:
            first_us = max(min(camera.next_us, camera.newest_us) for camera in synchroniser.sensors[:INERTIAL])
            first_us -= first_us % SLICE_US  # the first slice is whole for both cameras, as it is offline
            self.until_us = max(min(ends_us), newest_us - MAX_LEAD_US)
            synchroniser.skip(min(max(first_us, self.until_us - 2 * DISORDER_US), self.until_us))
        else:  # nothing starts without a pair, and nothing may pile up
            for sensor in synchroniser.sensors:
                sensor.queue.take(sensor.queue.newest_us - 2 * DISORDER_US)

    def chunk(self) -> Chunk | None:
        """The slices that have become complete."""
        synchroniser = self.synchroniser
        if self.until_us is None or (until_us := self.until_us // SLICE_US * SLICE_US) <= synchroniser.done_us:
            return None
        imu = synchroniser.sensors[INERTIAL]
        if imu.newest_us > until_us + MOST_IMU_AHEAD_US:
            imu.late += sum(map(len, imu.queue.take(imu.queue.newest_us + 1)))
        return synchroniser.take(until_us)

    def _both_sending(self) -> bool:
        left, right = (camera.arrival_us for camera in self.synchroniser.sensors[:INERTIAL])
        return left is not None and right is not None and abs(left - right) < TOGETHER_US

    def _join_clocks(self) -> None:
        """Cameras that are both sending, and have stayed over a second apart for a while, are on separate clocks."""
        left, right, _ = self.synchroniser.sensors
        ahead_us = right.newest_us - left.newest_us
        if abs(ahead_us) <= SEPARATE_US or not self._both_sending():
            self._apart_since_us = None
            return
        arrivals_us = left.arrival_us or 0, right.arrival_us or 0
        now_us, ahead_us = max(arrivals_us), ahead_us - (arrivals_us[RIGHT] - arrivals_us[LEFT])
        self._apart_since_us = now_us if self._apart_since_us is None else self._apart_since_us
        wraps_us = whole_wraps_us(ahead_us)
        if wraps_us or min(arrivals_us) - self._apart_since_us > DISORDER_US:
            # Times that have been handed out cannot be taken back, so from then on the one behind is moved forward.
            by_us = wraps_us or ahead_us
            behind = LEFT if by_us > 0 and left.newest_us < self.synchroniser.done_us - SEPARATE_US // 2 else RIGHT
            self.synchroniser.shift_camera(behind, by_us if behind == RIGHT else -by_us)
