"""Per-event and per-pixel work on one camera's state.

The state is an int32 array (height, width, 2), so that an event touches one cache line.
Word 0 is the latest event: microseconds since the camera's origin, shifted left by 3, then the flags below.
Word 1 is when the latest OFF run (bits 0-7) and ON run (8-15) began, in ticks of 256 µs, and an event count (16-31).
"""

import numpy as np

from esvo_py.data import Array
from esvo_py.jit import kernel

ON, FLICKER, HOT, FLAG_BITS = 1, 2, 4, 3
MAINS_TICKS = (30, 42)  # 7.7 to 10.8 ms covers lamps at 120 and at 100 Hz, with jitter
MAINS_US = 11_000
TILE_PX = 16


@kernel
def absorb(events: Array, origin_us: int, state: Array) -> int:
    """Writes events into the state and returns how many lay outside the sensor.

    A pixel flickers when it starts a run of one polarity one mains period after the last such run.
    """
    height, width, _ = state.shape
    outside = 0
    for i in range(len(events)):
        x, y, on = events[i].x, events[i].y, np.int64(events[i].p != 0)
        if x >= width or y >= height:
            outside += 1
            continue
        t = events[i].t - origin_us
        latest, runs = state[y, x, 0], state[y, x, 1]
        flipped = (latest ^ on) & ON
        period = (((t >> 8) - (runs >> 8 * on)) & 255) * flipped
        periodic = (period >= MAINS_TICKS[0]) & (period <= MAINS_TICKS[1])
        flicker = (periodic | ((latest >> 1) & ~flipped & 1)) & (t - (latest >> FLAG_BITS) < MAINS_US)
        state[y, x, 0] = t << FLAG_BITS | latest & HOT | flicker << 1 | on
        state[y, x, 1] = (runs ^ ((runs ^ (t >> 8) << 8 * on) & (255 * flipped) << 8 * on)) + 65536
    return outside


@kernel
def mark_hot(state: Array, least: int) -> int:
    """Flags the pixels that fired at least `least` times and far more than their neighbours; restarts the count."""
    height, width, _ = state.shape
    hot = 0
    for y in range(height):
        for x in range(width):
            count = state[y, x, 1] >> 16 & 65535
            state[y, x, 0] &= ~HOT
            if count >= least:
                around = -count
                for j in range(max(y - 1, 0), min(y + 2, height)):
                    for i in range(max(x - 1, 0), min(x + 2, width)):
                        around += state[j, i, 1] >> 16 & 65535
                if count > around:
                    state[y, x, 0] |= HOT
                    hot += 1
        if y:
            state[y - 1, :, 1] &= 65535
    state[height - 1, :, 1] &= 65535
    return hot


@kernel
def sift(events: Array, stride: int, origin_us: int, state: Array, window_us: int) -> tuple[Array, int, int]:
    """Looks at every `stride`-th event and keeps it if two neighbours of its polarity fired within the window.

    Returns the indices kept, and how many events were lone noise and how many flicker.
    """
    height, width, _ = state.shape
    kept = np.empty(len(events) // stride + 1, np.int64)
    n = lone = flicker = 0
    for k in range(0, len(events), stride):
        x, y, on = np.int64(events[k].x), np.int64(events[k].y), np.int64(events[k].p != 0)
        if x < 1 or y < 1 or x >= width - 1 or y >= height - 1:
            continue
        if state[y, x, 0] & (FLICKER | HOT):
            flicker += state[y, x, 0] & (FLICKER | HOT) == FLICKER
            continue
        since = (events[k].t - origin_us - window_us) << FLAG_BITS
        support = 0
        for j, i in ((-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)):
            near = state[np.uint64(y + j), np.uint64(x + i), 0]
            support += (near > since) & (near & 7 == on)
        kept[n] = k
        n += support >= 2
        lone += support < 2
    return kept[:n], lone, flicker


@kernel
def spread(events: Array, kept: Array, most: int, t_us: int, to_rectified: Array) -> Array:
    """At most `most` of the kept events as a Slice holds them. Only the busiest tiles of the image are thinned."""
    height, width, _ = to_rectified.shape
    columns = width // TILE_PX + 1
    counts = np.zeros((height // TILE_PX + 1) * columns, np.int32)
    for k in kept:
        counts[events[k].y // TILE_PX * columns + events[k].x // TILE_PX] += 1
    quota, too_many = 0.0, len(kept) + 1.0
    for _ in range(16):
        trial, total = (quota + too_many) / 2, 0.0
        for count in counts:
            total += min(count, trial)
        quota, too_many = (trial, too_many) if total <= most else (quota, trial)

    credit = np.empty(len(counts))
    for tile in range(len(counts)):
        credit[tile] = (tile + t_us // 1000) * 0.618034 % 1  # staggered, so that thin tiles take turns
    rows, n = np.empty((most, 4), np.float32), 0
    for k in kept:
        x, y = events[k].x, events[k].y
        tile = y // TILE_PX * columns + x // TILE_PX
        credit[tile] += quota / counts[tile]
        if credit[tile] >= 1 and n < most:
            credit[tile] -= 1
            rows[n, 0], rows[n, 1] = to_rectified[y, x, 0], to_rectified[y, x, 1]
            rows[n, 2], rows[n, 3] = (events[k].t - t_us) * 1e-6, 1 if events[k].p else -1
            n += 1
    return rows[:n]


@kernel
def render(state: Array, now_us: int, decay_us: float, image: Array) -> None:
    """Fills a uint8 image with 128 plus the signed surface, inside a border of one pixel.

    No pixel is brighter than half the sum of its neighbours of the same polarity, which removes lone noise.
    (1 - x/4)^4 stands in for exp(-x), and vectorises.
    """
    height, width = image.shape
    on, off = np.zeros((3, width), np.int16), np.zeros((3, width), np.int16)  # the last three rows
    on_sums, off_sums = np.zeros(width, np.int16), np.zeros(width, np.int16)
    rate, now, zero = np.float32(0.25 / decay_us), np.int32(now_us), np.float32(0)
    for y in range(height):
        words, new, middle = state[y].reshape(-1), y % 3, (y + 2) % 3
        for x in range(width):
            latest = words[2 * x]
            fade = max(np.float32(1) - np.float32(np.int32(now - (latest >> FLAG_BITS))) * rate, zero)
            value = np.int16(np.float32(127) * (fade * fade) * (fade * fade))
            on[new, x], off[new, x] = value if latest & 7 == ON else 0, value if latest & 7 == 0 else 0
        if y >= 2:
            for x in range(width):
                on_sums[x], off_sums[x] = on[0, x] + on[1, x] + on[2, x], off[0, x] + off[1, x] + off[2, x]
            for x in range(width - 2):
                a, b = on[middle, x + 1], off[middle, x + 1]
                a = min(a, np.int16(np.int16(on_sums[x] + on_sums[x + 1] + on_sums[x + 2] - a) >> 1))
                b = min(b, np.int16(np.int16(off_sums[x] + off_sums[x + 1] + off_sums[x + 2] - b) >> 1))
                image[y - 1, x + 1] = 128 + a - b


@kernel
def count_before(events: Array, t_us: int) -> int:
    """A binary search; NumPy's would first copy the stamps out of the records."""
    low, high = 0, len(events)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if events[middle].t < t_us else (low, middle)
    return low
