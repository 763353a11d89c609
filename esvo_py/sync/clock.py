"""Puts two cameras, an IMU and the computer on one clock. Knows neither files nor ROS."""

from collections import deque

import cv2
import numpy as np

from esvo_py.data import Array, Finding
from esvo_py.numerics.jit import kernel, prefetch
from esvo_py.rig import Rig

WINDOW_S = 4  # a clock that is 100 ppm off drifts 0.4 ms in this time
SEPARATE_US = 1_000_000  # clocks further apart than any delay in a driver
LEAPS_TO_BELIEVE = 3  # packets in a row, before a clock is taken to have leapt
WRAP_US = 1 << 24  # of EVT3's clock
SYNC_ADVICE = "join the cameras with a synchronisation cable"

ROWS, BINS, BIN_US = 256, 4096, 2000  # the middle rows, for 8 s
SAMPLE_US = 5  # at most one event in this time is counted
LEAST_OFFSET_US, AGREEMENT_US = 4000, 10_000  # slanted edges alone give lags of a few milliseconds
CLEAR_PEAK, FAINT_PEAK = 8, 5  # in standard deviations of the correlation


class HostClock:
    """Follows the offset from one camera's clock to the computer's.

    A packet is stamped some varying time after its last event, so the least difference of the last few seconds is
    the best estimate, and it follows drift.
    """

    def __init__(self) -> None:
        self.offset_us = 0  # host time less sensor time
        self._least: deque[tuple[int, int]] = deque()  # host second, least difference in it
        self._host_us = self._doubts = 0

    def observe(self, host_us: int, sensor_us: int) -> None:
        """Takes a packet's header stamp or arrival time, and the time of its last event."""
        second, difference = host_us // 1_000_000, host_us - sensor_us
        self._doubts = self._doubts + 1 if self._least and abs(difference - self.offset_us) > SEPARATE_US else 0
        if 0 < self._doubts < LEAPS_TO_BELIEVE:
            return
        if self._doubts:
            self._least.clear()
            self._doubts = 0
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


def whole_wraps_us(difference_us: int) -> int:
    """The whole EVT3 wraps that a difference between two cameras' clocks amounts to, or 0 if it is something else."""
    wraps_us = round(difference_us / WRAP_US) * WRAP_US
    return wraps_us if abs(difference_us - wraps_us) < SEPARATE_US // 2 and abs(wraps_us) <= 64 * WRAP_US else 0


class OffsetMeter:
    """Measures how much later the right camera stamps what it sees, from the first 8 s of events.

    An edge crosses a rectified row at the same moment in both cameras, whatever its depth. So the two pictures of
    rows against time are correlated. Rising and falling edges are taken apart: an offset delays both alike, whereas
    rows that do not line up delay one kind and advance the other. Total event rates are too smooth for this.
    """

    def __init__(self, rig: Rig) -> None:
        rectified = rig.rectified
        rows = (camera.to_rectified(R, rectified.K)[..., 1] for camera, R in zip(rig.cameras, rectified.R_rect))
        top = (rectified.size[1] - ROWS) // 2
        self._rows = [np.rint(np.nan_to_num(v - top, nan=-1).clip(-1, ROWS)).astype(np.int16) for v in rows]
        self._pictures = np.zeros((2, BINS, ROWS), np.float32)  # events of one moment lie together
        self._start_us: int | None = None
        self._bins = 0

    @property
    def full(self) -> bool:
        """Whether further events would be ignored."""
        return self._bins >= BINS

    def add(self, side: int, events: Array) -> None:
        """Takes one camera's EVENT array, in time order."""
        if len(events):
            first_us, last_us = int(events["t"][0]), int(events["t"][-1])
            self._start_us = first_us if self._start_us is None else self._start_us
            stride = len(events) * SAMPLE_US // (max(last_us - first_us, 0) + 1000) + 1
            _count(events, stride, self._start_us, self._rows[side], self._pictures[side])
            self._bins = min(max(self._bins, (last_us - self._start_us) // BIN_US), BINS)

    def offset_us(self, suspected_us: int = 0) -> int | None:
        """Up to half the time seen; 0 if too small to tell from none, and None if the events do not say.

        An offset that is suspected for another reason needs only one kind of edge to bear it out.
        """
        if self._bins < 250:
            return None
        left, right = (_spectrum(_contrast(cv2.transpose(picture))) for picture in self._pictures)
        right *= np.conjugate(left, out=left)
        halves = right[1 : ROWS // 2], right[ROWS // 2 + 1 :]
        (weak, weak_us), (strong, strong_us) = sorted(self._peak(half.sum(0)) for half in halves)
        if strong < CLEAR_PEAK:
            return None
        both = weak > FAINT_PEAK and abs(strong_us - weak_us) < AGREEMENT_US
        if both and (min(strong_us, weak_us) >= LEAST_OFFSET_US or max(strong_us, weak_us) <= -LEAST_OFFSET_US):
            return round(np.average((weak_us, strong_us), weights=(weak**2, strong**2)))
        tolerance_us = np.clip(abs(suspected_us) / 20, BIN_US, AGREEMENT_US)
        if abs(suspected_us) >= LEAST_OFFSET_US and abs(strong_us - suspected_us) < tolerance_us:
            return round(strong_us)
        return 0 if both else None

    def findings(self) -> list[Finding]:
        """Names an offset, if there is one. Costly: call it once, when `full` or at the end."""
        offset_us = self.offset_us()
        if not offset_us:
            return []
        return [Finding("time_offset", f"{describe_offset(offset_us)}, which spoils depth; {SYNC_ADVICE}")]

    def _peak(self, spectrum: Array) -> tuple[float, float]:
        """The height of a correlation's peak over its noise, and the lag there."""
        reach = self._bins // 2
        scores = cv2.GaussianBlur(np.roll(np.fft.irfft(spectrum), reach)[None, : 2 * reach], (0, 0), 1.5)[0]
        best = int(scores[1:-1].argmax()) + 1
        before, peak, after = scores[best - 1 : best + 2].tolist()
        between = np.clip(0.5 * (before - after) / min(before - 2 * peak + after, -1e-9), -1, 1)
        return peak / (1.48 * float(np.median(np.abs(scores))) + 1e-9), float(best + between - reach) * BIN_US


def describe_offset(offset_us: int) -> str:
    """The start of a message."""
    amount = f"{abs(offset_us) / 1e3:.0f} ms" if abs(offset_us) < 1_000_000 else f"{abs(offset_us) / 1e6:.3f} s"
    return f"the right camera's clock is {amount} {'ahead of' if offset_us > 0 else 'behind'} the left one's"


def _contrast(picture: Array) -> Array:
    """Without what neighbouring rows share (flicker) or what lasts (hot pixels), and evened out."""
    picture = picture - cv2.blur(picture, (1, 9))
    picture -= cv2.blur(picture, (101, 1))
    power: Array = cv2.sqrBoxFilter(picture, -1, (101, 9))
    power += 0.1
    picture /= np.sqrt(power, out=power)
    return picture


def _spectrum(picture: Array) -> Array:
    """As `np.fft.rfft2`, which before NumPy 2 has no single precision."""
    return cv2.dft(picture, flags=cv2.DFT_COMPLEX_OUTPUT).view(np.complex64)[:, : BINS // 2 + 1, 0]


@kernel
def _count(events: Array, stride: int, start_us: int, rows: Array, picture: Array) -> None:
    for i in range(0, len(events), stride):
        event = events[i]
        prefetch(events, i + 16 * stride)
        column = (event.t - start_us) // BIN_US
        if event.y < rows.shape[0] and event.x < rows.shape[1] and 0 <= column < BINS:
            row = rows[event.y, event.x]
            if 0 <= row < ROWS:
                picture[column, row] += 2 * (event.p != 0) - 1
