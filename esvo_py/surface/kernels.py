"""Per-event and per-pixel work on one camera's state.

The state is two int32 images. A flood of events touches only the first, so that as much as possible stays in the cache.
`stamps` has the latest event: microseconds since the camera's origin, shifted left by 3, then the flags below.
`runs` has when the latest OFF run (bits 0-7) and ON run (8-15) began, in ticks of 256 µs, and an event count (16-31).
"""

import numpy as np

from esvo_py.data import Array
from esvo_py.numerics.jit import kernel, prefetch
from esvo_py.numerics.lanes import WIDTH, converted, load, store, where

ON, FLICKER, HOT, FLAG_BITS = 1, 2, 4, 3
MAINS_TICKS = (30, 42)  # 7.7 to 10.8 ms covers lamps at 120 and at 100 Hz, with jitter
MAINS_US = 11_000
TILE_PX = 16  # events are budgeted, and the decay is set, for squares of this side
NOISE_FLOOR = 1.5  # times the mean that noise gives a pixel's neighbours: about one standard deviation above it
ROWS_PER_DECAY = 4  # the decay varies so slowly that this many rows share it
AHEAD = 16  # events land all over the state, so their pixels are fetched this many events early


@kernel
def absorb(events: Array, origin_us: int, stamps: Array, runs: Array, careful: bool) -> int:
    """Writes events into the state and returns how many lay outside the sensor.

    Being `careful` costs twice as much. It counts each pixel's events, and flags a pixel as flickering when it starts
    a run of one polarity one mains period after the last such run.
    """
    height, width = stamps.shape
    words, outside, last = stamps.reshape(-1), 0, len(events) - 1
    run_starts, counts = runs.reshape(-1).view(np.uint8), runs.reshape(-1).view(np.uint16)
    for i in range(len(events)):
        event, soon = events[i], events[np.uint64(min(i + AHEAD, last))]
        prefetch(stamps, soon.y * width + soon.x)
        prefetch(events, i + 16 * AHEAD)
        if (event.x >= width) | (event.y >= height):
            outside += 1
            continue
        at, t, on = event.y * width + event.x, event.t - origin_us, np.int64(event.p != 0)
        latest, flicker = words[np.uint64(at)], 0
        if careful:  # without branches, which polarities would defeat
            prefetch(runs, soon.y * width + soon.x)
            run, tick, flipped = np.uint64(4 * at + on), np.uint8(t >> 8), (latest ^ on) & ON
            periodic = np.uint8(tick - run_starts[run] - MAINS_TICKS[0]) <= MAINS_TICKS[1] - MAINS_TICKS[0]
            flicker = (periodic & flipped | latest >> 1 & ~flipped) & (t - (latest >> FLAG_BITS) < MAINS_US)
            run_starts[run] ^= (run_starts[run] ^ tick) & -flipped
            counts[np.uint64(2 * at + 1)] += 1
        words[np.uint64(at)] = t << FLAG_BITS | latest & HOT | FLICKER * flicker | on
    return outside


@kernel
def mark_hot(stamps: Array, runs: Array, least: int) -> int:
    """Flags the pixels that fired at least `least` times and far more than their neighbours; restarts the count."""
    height, width = stamps.shape
    hot = 0
    for y in range(height):
        most = 0
        for x in range(width):
            most = max(most, runs[y, x] >> 16 & 65535)
            stamps[y, x] &= ~HOT
        for x in range(width if most >= least else 0):
            count = runs[y, x] >> 16 & 65535
            if count >= least:
                around = -count
                for j in range(max(y - 1, 0), min(y + 2, height)):
                    for i in range(max(x - 1, 0), min(x + 2, width)):
                        around += runs[j, i] >> 16 & 65535
                if count > around:
                    stamps[y, x] |= HOT
                    hot += 1
    for y in range(height):
        for x in range(width):
            runs[y, x] &= 65535
    return hot


@kernel
def pick(events: Array, before: int, stride: int, picked: Array) -> None:
    """Copies every `stride`-th event of a slice, of which `before` came before these, to its place in `picked`."""
    for k in range(-before % stride, len(events), stride):
        picked[(before + k) // stride] = events[k]


@kernel
def spread(events: Array, kept: Array, most: int, t_us: int, to_rectified: Array, tally: Array, weight: int) -> Array:
    """At most `most` of the kept events as a Slice holds them. Only the busiest tiles are thinned.

    Each of all the kept ones adds `weight` to its tile in `tally`.
    """
    height, width, _ = to_rectified.shape
    columns = width // TILE_PX + 1
    counts = np.zeros((height // TILE_PX + 1) * columns, np.int32)
    tiles = np.empty(len(kept), np.uint32)
    for i in range(len(kept)):
        event = events[np.uint64(kept[i])]
        tiles[i] = event.y // TILE_PX * columns + event.x // TILE_PX
        counts[tiles[i]] += 1
    quota, too_many = 0, len(kept) + 1  # a tile's; the last whole step is shared out as a fraction
    while too_many - quota > 1:
        trial = (quota + too_many) // 2
        quota, too_many = (trial, too_many) if _capped_sum(counts, trial) <= most else (quota, trial)
    below = _capped_sum(counts, quota)
    share = quota + (most - below) / max(_capped_sum(counts, quota + 1) - below, 1)

    credit, gain = np.empty(len(counts), np.int32), np.empty(len(counts), np.int32)  # in 65536ths of an event
    for tile in range(len(counts)):
        tally.flat[tile] += weight * counts[tile]
        credit[tile] = (tile + t_us // 1000) * 40503 & 65535  # staggered, so that thin tiles take turns
        gain[tile] = 65536 * min(share / max(counts[tile], 1), 1)
    chosen, n = np.empty(len(kept) + 1, np.int64), 0
    for i in range(len(kept)):
        due = credit[tiles[i]] + gain[tiles[i]]
        credit[tiles[i]], chosen[np.uint64(n)] = due & 65535, kept[i]
        n += due >> 16
    rows = np.empty((min(n, most), 4), np.float32)
    for i in range(len(rows)):
        event, soon = events[np.uint64(chosen[i])], events[np.uint64(chosen[np.uint64(min(i + AHEAD, n - 1))])]
        prefetch(to_rectified, 2 * (soon.y * width + soon.x))
        rows[i, 0], rows[i, 1] = to_rectified[event.y, event.x, 0], to_rectified[event.y, event.x, 1]
        rows[i, 2], rows[i, 3] = (event.t - t_us) * 1e-6, 2 * (event.p != 0) - 1
    return rows


@kernel
def _capped_sum(counts: Array, cap: int) -> int:
    total = 0
    for k in range(len(counts)):
        total += min(counts[k], cap)
    return total


@kernel
def render(stamps: Array, now_us: int, decays_us: Array, noise_hz: tuple[float, float], image: Array) -> None:
    """Fills an int8 image with the signed time surface, inside a border of one pixel.

    `decays_us` has a value for each pixel of every ROWS_PER_DECAY rows, and `noise_hz` the rates of OFF and ON noise.
    No pixel is brighter than half of what its neighbours of the same polarity have beyond the noise floor, which
    removes lone events. (1 - x/4)^4 stands in for exp(-x).
    """
    height, width = image.shape
    # The last three rows, and their sum. An ON event's brightness is in the low 16 bits, an OFF event's in the high.
    rows, sums = np.zeros((3, width), np.int32), np.zeros(width, np.int32)
    floor_per_hz = NOISE_FLOOR * 8 * 127 * 0.8e-6  # and per µs of the decay; the fade's integral is 0.8 decays
    for y in range(height):
        decays = y // ROWS_PER_DECAY * decays_us.shape[1]
        new, middle, before = y % 3 * width, (y + 2) % 3 * width, (y + 1) % 3 * width
        for start in range(0, width, WIDTH):
            x = min(start, width - WIDTH)
            latest = load(stamps, y * width + x)
            age = converted(now_us - (latest >> FLAG_BITS), np.float32) / load(decays_us, decays + x)
            fade, flags = max(1 - 0.25 * age, 0), latest & (ON | FLICKER | HOT)
            value = converted(127 * (fade * fade) * (fade * fade), np.int32)
            value = where(flags == ON, value, where(flags == 0, value << 16, 0))
            store(rows, new + x, value)
            store(sums, x, value + load(rows, middle + x) + load(rows, before + x))
        for start in range(1, width - 1 if y >= 2 else 0, WIDTH):
            x = min(start, width - 1 - WIDTH)
            own, decay_us = load(rows, middle + x), load(decays_us, decays + x)
            around, is_on = load(sums, x - 1) + load(sums, x) + load(sums, x + 1) - own, own < 1 << 16
            floor = where(is_on, floor_per_hz * noise_hz[1] * decay_us, floor_per_hz * noise_hz[0] * decay_us)
            most = max(where(is_on, around & 65535, around >> 16) - converted(floor, np.int32), 0) >> 1
            value = where(is_on, min(own, most), 0 - min(own >> 16, most))
            store(image, (y - 1) * width + x, converted(value, np.int8))


@kernel
def rectify(image: Array, sources: Array) -> Array:
    """Bilinear lookup, twice as fast as OpenCV's. A source is a flat index, then 5 bits each of x's and y's fraction.

    Each pixel is first packed with its three neighbours, so that a lookup is one load and the rest vectorises.
    """
    pixels, f32, step = image.reshape(-1).view(np.uint8), np.float32, np.float32(1 / 32)
    below = pixels[image.shape[1] :]
    fours = np.empty(len(below) - 1, np.uint32)
    for k in range(len(fours)):
        fours[k] = np.uint32(pixels[k]) | np.uint32(pixels[k + 1]) << 8 | np.uint32(below[k]) << 16
        fours[k] |= np.uint32(below[k + 1]) << 24
    rectified, row = np.empty(sources.shape, np.int8), np.empty(sources.shape[1], np.uint32)
    for v in range(len(sources)):
        for u in range(len(row)):
            row[u] = fours[np.uint64(sources[v, u] >> 10)]
        for u in range(len(row)):
            across, down = f32(np.int32(sources[v, u] >> 5 & 31)) * step, f32(np.int32(sources[v, u] & 31)) * step
            a, b = f32(np.int8(row[u])), f32(np.int8(row[u] >> 8))
            c, d = f32(np.int8(row[u] >> 16)), f32(np.int8(row[u] >> 24))
            top, bottom = a + across * (b - a), c + across * (d - c)
            rectified[v, u] = np.int32(top + down * (bottom - top))
    return rectified


@kernel
def count_before(events: Array, t_us: int) -> int:
    """A binary search; NumPy's would first copy the stamps out of the records."""
    low, high = 0, len(events)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if events[middle].t < t_us else (low, middle)
    return low
