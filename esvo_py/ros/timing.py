"""Time in a live graph: the cameras' clock against the host's, work to shed, and latency. Needs no ROS."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from esvo_py.sync.clock import HostClock

MAX_DELAY_US = 100_000  # no driver holds a packet for longer
MAX_GAP_US = 1_000_000  # a longer silence of both cameras is skipped
BUDGET_S = 0.04  # a message waits for at most one round and is handled in the next, so within 100 ms


class RosClock:
    """Sensor time on ROS time, in stamps that rise."""

    def __init__(self) -> None:
        self._host, self._stamp_us = HostClock(), 0

    def observe(self, ros_us: int, sensor_us: int) -> None:
        """Takes in the ROS time at which the host had a packet, and the time of its last event."""
        if ros_us - sensor_us - self._host.offset_us > MAX_DELAY_US:  # no drift, but a recording paused or slowed
            self._host = HostClock()
        self._host.observe(ros_us, sensor_us)

    def stamp_ns(self, sensor_us: int) -> int:
        """For times that rise. Only a step back of ROS time itself is followed."""
        stamp_us = sensor_us + self._host.offset_us
        self._stamp_us = self._stamp_us + 1 if 0 <= self._stamp_us - stamp_us < MAX_GAP_US else stamp_us
        return 1000 * self._stamp_us


class Budget:
    """Decides how much of a backlog to handle, from what the work has lately cost. A mere hiccup sheds nothing."""

    def __init__(self) -> None:
        self._seconds, self._amount = 0.0, 1.0

    def stride(self, amount: int, waited_s: float) -> int:
        """Handle every so-many-th message of a backlog of `amount`, the oldest of which has waited `waited_s`."""
        needed_s = amount * self._seconds / self._amount
        return max(math.ceil(needed_s / BUDGET_S), 1) if waited_s > BUDGET_S / 4 else 1

    def spent(self, amount: int, seconds: float) -> None:
        """Takes in what one round handled, and how long it took."""
        kept = math.exp(-min(seconds, BUDGET_S) / 0.2)
        self._seconds, self._amount = kept * self._seconds + seconds, kept * self._amount + amount


class Latency:
    """A histogram to two significant digits, so that it does not grow with the run."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()

    def add(self, delays_ns: Iterable[int]) -> None:
        """Counts delays."""
        self._counts.update(float(f"{delay / 1e6:.2g}") for delay in delays_ns)

    def milliseconds(self) -> dict[str, float]:
        """The median and the 99th percentile; empty before the first delay."""
        if not self._counts:
            return {}
        values, counts = zip(*sorted(self._counts.items()))
        shares = np.cumsum(counts) / sum(counts)
        return {"median": values[shares.searchsorted(0.5)], "p99": values[shares.searchsorted(0.99)]}
