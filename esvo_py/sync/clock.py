"""A sensor's clock against the computer's."""

from collections import deque

WINDOW_S = 4  # a clock that is 100 ppm off drifts 0.4 ms in this time
SEPARATE_US = 1_000_000  # clocks further apart than any delay in a driver
LEAPS_TO_BELIEVE = 3  # packets in a row, before a clock is taken to have leapt
WRAP_US = 1 << 24  # the period of EVT3's clock
MOST_WRAPS = 64  # 18 minutes; a larger difference is more likely to be a whole number of wraps by chance
SYNC_ADVICE = "join the cameras with a synchronisation cable"


class HostClock:
    """Follows the offset from one sensor's clock to the computer's.

    A packet is stamped some varying time after its last record, so the least difference of the last few seconds is
    the best estimate, and it follows drift.
    """

    def __init__(self) -> None:
        self.offset_us = 0  # host time less sensor time
        self._least: deque[tuple[int, int]] = deque()  # host second, least difference in it
        self._leaps = 0

    @property
    def known(self) -> bool:
        """Whether there has been a packet."""
        return bool(self._least)

    def observe(self, host_us: int, sensor_us: int) -> None:
        """Takes a packet's header stamp or arrival time, and the time of its last record."""
        second, difference = host_us // 1_000_000, host_us - sensor_us
        self._leaps = self._leaps + 1 if self._least and abs(difference - self.offset_us) > SEPARATE_US else 0
        if 0 < self._leaps < LEAPS_TO_BELIEVE:
            return
        if self._leaps:
            self._least.clear()
            self._leaps = 0
        if self._least and self._least[-1][0] == second:
            if difference >= self._least[-1][1]:
                return
            self._least.pop()
        self._least.append((second, difference))
        while not 0 <= second - self._least[0][0] < WINDOW_S:
            self._least.popleft()
        self.offset_us = min(least for _, least in self._least)


def whole_wraps_us(difference_us: int) -> int:
    """The whole EVT3 wraps that a difference between two cameras' clocks amounts to, or 0 if it is something else."""
    wraps = round(difference_us / WRAP_US)
    fits = abs(difference_us - wraps * WRAP_US) < SEPARATE_US // 2 and abs(wraps) <= MOST_WRAPS
    return wraps * WRAP_US if fits else 0


def describe_offset(offset_us: int) -> str:
    """The start of a message."""
    amount = f"{abs(offset_us) / 1e3:.1f} ms" if abs(offset_us) < 1_000_000 else f"{abs(offset_us) / 1e6:.3f} s"
    return f"the right camera's clock is {amount} {'ahead of' if offset_us > 0 else 'behind'} the left one's"
