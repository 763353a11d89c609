"""The wide search for an offset between the cameras' clocks, from when edges cross each rectified row.

An edge crosses a row at the same moment in both cameras, whatever its depth. So the two pictures of rows against time
are correlated. The peak is good to some milliseconds at best, so it only proposes an offset.
"""

from typing import NamedTuple

import cv2
import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel

ROWS, BINS = 256, 512  # of a picture; powers of two suit the Fourier transform
FIRST_BIN_US, LAST_BIN_US = 2000, 16_000  # a picture spans 1 to 8 s, and shows offsets of up to half that
MOST_ROW_SHIFT = 8  # a misaligned camera shifts the peak by some rows
CLEAR_PEAK = 6.0  # in standard deviations of the correlation; the highest of the chance peaks is about 5


class Peak(NamedTuple):
    """How the right camera's picture differs from the left one's."""

    lag_us: int
    inverted: bool
    misaligned: bool  # the rows do not line up


class RowPictures:
    """Signed event counts by time and row. When they are full, the bins are merged in pairs to reach twice as far."""

    def __init__(self, maps: list[Array], height: int, start_us: int) -> None:
        self._maps, self._rows_per_px, self._start_us = maps, min((ROWS - 1) / height, 1.0), start_us
        self._pictures, self._bin_us = np.zeros((2, BINS, ROWS), np.float32), FIRST_BIN_US

    def span_us(self, now_us: int) -> tuple[int, int]:
        """The time that the pictures hold so far, and the most that they can hold."""
        return now_us - self._start_us, BINS * self._bin_us

    def add(self, side: int, events: Array) -> None:
        """Takes one camera's EVENT array."""
        _count(events, self._start_us, self._bin_us, self._maps[side], self._rows_per_px, self._pictures[side])

    def widen(self) -> bool:
        """Makes room for as much time again. False if the longest span has been reached."""
        merged = self._pictures[:, ::2] + self._pictures[:, 1::2]
        self._pictures = np.concatenate([merged, np.zeros_like(merged)], axis=1)
        self._bin_us *= 2
        return self._bin_us <= LAST_BIN_US

    def peak(self) -> Peak | None:
        """The best fit over lag, sign and row shift; None if it does not stand out."""
        left, right = (cv2.dft(_whitened(picture)) for picture in self._pictures)
        correlation = cv2.idft(cv2.mulSpectrums(right, left, 0, conjB=True), flags=cv2.DFT_REAL_OUTPUT)
        noise = 1.48 * float(np.median(np.abs(correlation[::4, ::4])))  # the standard deviation, robustly
        near = np.roll(correlation, (BINS // 2, MOST_ROW_SHIFT), (0, 1))[:, : 2 * MOST_ROW_SHIFT + 1]
        lag, shift = np.unravel_index(np.abs(near[1:-1]).argmax(), near[1:-1].shape)
        before, peak, after = near[lag : lag + 3, shift].tolist()
        if abs(peak) <= CLEAR_PEAK * noise:
            return None
        between = 0.5 * (before - after) / (before - 2 * peak + after or 1)
        lag_us = round((lag + 1 + min(max(between, -1), 1) - BINS // 2) * self._bin_us)
        return Peak(lag_us, peak < 0, bool(abs(shift - MOST_ROW_SHIFT) > 1))


def _whitened(picture: Array) -> Array:
    """Without what neighbouring rows share (flicker) or what lasts (hot pixels), and of even strength."""
    rows, bins = 9, 101  # a neighbourhood that is several times an edge's extent
    picture = picture - cv2.blur(picture, (rows, 1))
    picture = cv2.GaussianBlur(picture - cv2.blur(picture, (1, bins)), (1, 5), 1.0)
    return np.asarray(picture / np.sqrt(cv2.sqrBoxFilter(picture, -1, (rows, bins)) + 0.01))


@kernel
def _count(events: Array, start_us: int, bin_us: int, to_rectified: Array, rows_per_px: float, picture: Array) -> None:
    for event in events:
        column, row = (event.t - start_us) // bin_us, to_rectified[event.y, event.x, 1] * rows_per_px
        if 0 <= column < BINS and 0 <= row < ROWS - 1:
            sign, above = 1.0 if event.p else -1.0, int(row)
            picture[column, above] += sign * (above + 1 - row)
            picture[column, above + 1] += sign * (row - above)
