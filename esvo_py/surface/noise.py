"""Measures a sensor's background activity, and tells the events of edges from it."""

import math

import numpy as np

from esvo_py.data import FRAME_US, SLICE_US, Array
from esvo_py.numerics.jit import kernel, prefetch
from esvo_py.numerics.lanes import LANE_NUMBERS, load, total, where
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
    (height, width), words, lane = stamps.shape, stamps.reshape(-1), load(LANE_NUMBERS, 0)
    kept, windows = np.empty(len(events) + 1, np.int64), np.array(windows_us)
    n = noise = flicker = 0
    for k in range(len(events)):
        event, soon = events[k], events[np.uint64(min(k + AHEAD // 2, len(events) - 1))]
        for j in range(-1, 2):
            prefetch(stamps, (soon.y + j) * width + soon.x)
        if (event.x < 1) | (event.y < 1) | (event.x >= width - 1) | (event.y >= height - 1):
            continue
        at, t, on = event.y * width + event.x, event.t - origin_us, np.int64(event.p != 0)
        flags = words[np.uint64(at)] & (FLICKER | HOT)
        if flags:
            flicker += flags == FLICKER
            continue
        # The eight neighbours: three above, the left one, the right one, and three below.
        before = where(lane < 3, load(words, at - width - 1), load(words, at - 4))
        after = where(lane < 5, load(words, at - 3), load(words, at + width - 6))
        near = where(lane < 4, before, after)
        short, long = (t - windows[2 * on]) << FLAG_BITS, (t - windows[2 * on + 1]) << FLAG_BITS
        votes = where(near > short, 1, 0) + where(near > long, 1, 0)
        support = total(where(near & (ON | FLICKER | HOT) == on, votes, 0))
        kept[np.uint64(n)] = k
        n += support >= LEAST_SUPPORT
        noise += support < LEAST_SUPPORT
    return kept[:n], noise, flicker
