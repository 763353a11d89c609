"""Measures a sensor's background activity, and tells the events of edges from it."""

import math

import numpy as np

from esvo_py.data import FRAME_US, SLICE_US, Array
from esvo_py.numerics.jit import kernel, prefetch
from esvo_py.surface.kernels import AHEAD, FLAG_BITS, FLICKER, HOT, ON

PROBES = 2000  # pixels whose latest event is looked at; they give the rate to 3 %
LONGEST_HORIZON_US = 1_000_000  # a rate under 1 Hz is measured over this time
DEAD_US = 3_000_000  # a pixel that is silent for this long is masked or dead, and says nothing about the noise

# A neighbour supports an event twice if it fired within a short window, and once within a long one. The windows are
# those in which a neighbour fires by chance with these probabilities, so that 6 % of the noise passes on any sensor.
SHORT_CHANCE, LONG_CHANCE = 0.035, 0.12
LEAST_SUPPORT = 4
LONGEST_WINDOW_US = 400_000  # an edge that takes longer to cross a pixel counts as standing still


class BackgroundActivity:
    """The rate and polarity of the events that a typical pixel makes, which is noise wherever edges are sparse."""

    def __init__(self, pixels: int) -> None:
        self._probes = np.sort(np.random.default_rng(0).integers(pixels, size=PROBES))
        self.elapsed_us = 0
        self.rate_hz, self.on_share = 1.0, 0.5
        self._derive()

    def update(self, stamps: Array, now_us: int) -> None:
        """Call once a slice. Noise is a Poisson process, so a share exp(-rate * T) of the pixels is silent for T."""
        self.elapsed_us += SLICE_US
        if self.elapsed_us % FRAME_US and min(1e6 / self.rate_hz, self.elapsed_us) > 2 * FRAME_US:
            return  # the share changes slowly over a long horizon
        horizon_us = int(min(1e6 / self.rate_hz, self.elapsed_us, LONGEST_HORIZON_US))
        fired, on, alive = _count_probes(stamps, self._probes, now_us, horizon_us)
        alive = alive if self.elapsed_us > DEAD_US else PROBES
        self.rate_hz = -math.log1p(-(fired + 1) / (alive + PROBES / 100)) * 1e6 / horizon_us
        self.on_share = (on + 10) / (fired + 20)  # a half while there is little to go by
        self._derive()

    def _derive(self) -> None:
        self.windows_us = self._windows_us()  # the short and the long window for OFF events, then those for ON events
        self.passing_share = self._passing_share()  # of pure noise, that `denoise` lets through

    def _windows_us(self) -> tuple[int, ...]:
        windows_us = (
            -math.log(max(1 - chance / share, 1e-9)) / self.rate_hz * 1e6
            for share in (1 - self.on_share, self.on_share)
            for chance in (SHORT_CHANCE, LONG_CHANCE)
        )
        # The rest of the slice, after the event, counts too.
        return tuple(int(min(max(us - SLICE_US / 2, us / 2), LONGEST_WINDOW_US)) for us in windows_us)

    def _passing_share(self) -> float:
        later = self.rate_hz * SLICE_US * 0.5e-6 * (self.on_share**2 + (1 - self.on_share) ** 2)  # in the same slice
        short, only_long = min(max(SHORT_CHANCE, SHORT_CHANCE / 2 + later), 0.5), LONG_CHANCE - SHORT_CHANCE
        silent = 1 - short - only_long
        failing = sum(math.comb(8, n) * only_long**n * silent ** (8 - n) for n in range(LEAST_SUPPORT))
        return 1 - failing - 8 * short * silent**6 * (silent + 7 * only_long)


@kernel
def _count_probes(stamps: Array, probes: Array, now_us: int, horizon_us: int) -> tuple[int, int, int]:
    """How many of the sound pixels at these flat indices fired within the horizon, fired ON in it, and are alive."""
    words, fired, on, alive = stamps.reshape(-1), 0, 0, 0
    for k in range(len(probes)):
        latest = words[np.uint64(probes[k])]
        age_us, sound = now_us - (latest >> FLAG_BITS), latest & (FLICKER | HOT) == 0
        recent = sound & (age_us <= horizon_us)
        fired, on, alive = fired + recent, on + (recent & latest & ON), alive + (sound & (age_us <= DEAD_US))
    return fired, on, alive


@kernel
def denoise(events: Array, origin_us: int, stamps: Array, windows_us: tuple[int, ...]) -> tuple[Array, int, int]:
    """Keeps the events whose eight neighbours give LEAST_SUPPORT with events of the same polarity.

    Returns the indices kept, and how many events were noise and how many flicker.
    """
    height, width = stamps.shape
    kept = np.empty(len(events) + 1, np.int64)
    n = noise = flicker = 0
    for k in range(len(events)):
        soon = events[min(k + AHEAD // 2, len(events) - 1)]
        for j in range(-1, 2):
            prefetch(stamps, (soon.y + j) * width + soon.x)
        x, y, on = np.int64(events[k].x), np.int64(events[k].y), np.int64(events[k].p != 0)
        if x < 1 or y < 1 or x >= width - 1 or y >= height - 1:
            continue
        if stamps[y, x] & (FLICKER | HOT):
            flicker += stamps[y, x] & (FLICKER | HOT) == FLICKER
            continue
        t, support = events[k].t - origin_us, 0
        short = (t - windows_us[0] - on * (windows_us[2] - windows_us[0])) << FLAG_BITS
        long = (t - windows_us[1] - on * (windows_us[3] - windows_us[1])) << FLAG_BITS
        for j in range(-1, 2):
            for i in range(-1, 2):
                near = stamps[np.uint64(y + j), np.uint64(x + i)]
                alike = (near & (ON | FLICKER | HOT) == on) & ((i != 0) | (j != 0))
                support += alike * (np.int64(near > short) + np.int64(near > long))
        kept[n] = k
        n += support >= LEAST_SUPPORT
        noise += support < LEAST_SUPPORT
    return kept[:n], noise, flicker
