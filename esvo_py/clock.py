"""Puts two cameras, an IMU and the computer on one clock. Knows neither files nor ROS."""

from collections import deque

WINDOW_S = 4  # a clock that is 100 ppm off drifts 0.4 ms in this time
SEPARATE_US = 1_000_000  # clocks further apart than any delay in a driver


class HostClock:
    """Follows the offset from one camera's clock to the computer's.

    A packet is stamped some varying time after its last event, so the least difference of the last few seconds is
    the best estimate, and it follows drift.
    """

    def __init__(self) -> None:
        self.offset_us = 0  # host time less sensor time
        self._least: deque[tuple[int, int]] = deque()  # host second, least difference in it
        self._host_us = 0

    def observe(self, host_us: int, sensor_us: int) -> None:
        """Takes a packet's header stamp or arrival time, and the time of its last event."""
        second, difference = host_us // 1_000_000, host_us - sensor_us
        if self._least and self._least[-1][0] == second:
            difference = min(difference, self._least.pop()[1])
        self._least.append((second, difference))
        while not 0 <= second - self._least[0][0] < WINDOW_S:
            self._least.popleft()
        self.offset_us, self._host_us = min(least for _, least in self._least), host_us

    def shift_us(self, stamp_us: int) -> int:
        """What to subtract from another sensor's stamp to get camera time: nothing if it is camera time already."""
        on_host_clock = abs(stamp_us - self._host_us) < abs(stamp_us - self._host_us + self.offset_us)
        return self.offset_us if on_host_clock and abs(self.offset_us) > SEPARATE_US else 0
