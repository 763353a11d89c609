"""Events stored as columns of numbers: what each column means, the unit of time, and reading in blocks."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from esvo_py.data import EVENT, IMU, Array
from esvo_py.errors import RecordingError
from esvo_py.io.encodings import NOWHERE
from esvo_py.io.source import Source, Stream
from esvo_py.sync.queues import DISORDER_US, MAX_GAP_US
from esvo_py.sync.synchroniser import Batch

BLOCK_ROWS = 1 << 17
PROBED_BLOCKS = 12  # twice so many are read to see whether a file's times rise, which takes a tenth of a second
US_PER = {
    "s": 1e6,
    "sec": 1e6,
    "seconds": 1e6,
    "ms": 1e3,
    "us": 1.0,
    "µs": 1.0,
    "usec": 1.0,
    "microseconds": 1.0,
    "ns": 1e-3,
}
NAMES = {
    "t": r"(?:t|ts|time|time_?stamps?)(?:[\W_]+(\w+)\W*)?",
    "x": r"xs?(?:[\W_].*)?",
    "y": r"ys?(?:[\W_].*)?",
    "p": r"ps?|pol|polarity|polarities|on",
    "camera": r"cam|camera|side",
}
HEADER_ADVICE = "name the columns, as in `t_us x y p` or `t_s x y p camera`"


@dataclass(frozen=True)
class Layout:
    """Which column holds what."""

    t: int
    x: int
    y: int
    p: int
    camera: int | None
    us_per_unit: float


def find_layout(path: Path | str, names: Sequence[str], sample: Sequence[Array]) -> Layout:
    """From the columns' names if they have known ones, otherwise from their first values."""
    found, unit = {}, None
    for role, pattern in NAMES.items():
        for index, name in enumerate(names):
            if role not in found and (match := re.fullmatch(pattern, name.strip().lower())):
                found[role], unit = index, match[1] if role == "t" else unit
    if not found.keys() >= set("txyp"):
        sample = [column[np.isfinite(column)] for column in sample]
        filled = [i for i, column in enumerate(sample) if 2 * len(column) > max(map(len, sample))]
        flags = [i for i in filled if np.isin(sample[i], (-1, 0, 1)).all()]
        others = [i for i in filled if i not in flags]
        rising = [i for i in others if (sample[i][1:] >= sample[i][:-1]).sum() >= 0.9 * (len(sample[i]) - 1)]
        rising = [i for i in rising if (sample[i][1:] >= sample[i][:-1]).all()] or rising
        if len(rising) != 1 or len(others) < 3 or not 1 <= len(flags) <= 2:
            raise RecordingError(f"{path}: cannot tell which columns are time, x, y and polarity; {HEADER_ADVICE}")
        x, y = [i for i in others if i not in rising][:2]
        found = {"t": rising[0], "x": x, "y": y} | dict(zip(("p", "camera"), flags))
    scale = US_PER.get(unit or "") or guess_unit(path, sample[found["t"]])
    return Layout(found["t"], found["x"], found["y"], found["p"], found.get("camera"), scale)


def unit_by_size(t: Array) -> float:
    """Microseconds per unit. A date's size tells; otherwise fractions are seconds and whole numbers microseconds."""
    t = t[np.isfinite(t)]
    if not len(t):
        return 1.0
    whole, middle = bool((t == np.rint(t)).all()), float(np.median(t))
    dates = (scale for scale in ((1e-3, 1.0, 1e3) if whole else (1e3, 1e6)) if _is_date(middle * scale))
    return next(dates, 1.0 if whole else 1e6)


def guess_unit(path: Path | str, t: Array) -> float:
    """`unit_by_size` for events. A unit that gives an unlikely event rate is refused."""
    t, scale = np.sort(t[np.isfinite(t)].astype(float)), unit_by_size(t)
    if len(t) < 100 or _is_date(t[len(t) // 2] * scale):
        return scale
    rate = 0.5 * len(t) / max((t[3 * len(t) // 4] - t[len(t) // 4]) * scale / 1e6, 1e-12)
    if not 100 < rate < 5e7 or (rate < 1e4 and not (np.rint(t * scale) % 1000).any()):
        raise RecordingError(
            f"{path}: if its times are {'microseconds' if scale == 1 else 'seconds'}, it has {rate:.3g} events a "
            "second, which is in doubt; give the unit in the time column's name: t_s, t_ms, t_us or t_ns"
        )
    return scale


def _is_date(t_us: float) -> bool:
    return 1e15 < t_us < 2.2e15  # 2001 to 2039


def to_us(t: Array, us_per_unit: float) -> Array:
    """Whole microseconds. A time that is not finite becomes one far in the past."""
    if t.dtype.kind in "iu" and us_per_unit <= 1:
        return t if us_per_unit == 1 else t // round(1 / us_per_unit)
    return np.rint(np.fmin(np.fmax(t * np.float64(us_per_unit), -4e18, dtype=float), 4e18))


def to_events(t_us: Array, x: Array, y: Array, p: Array) -> Array:
    """EVENT records. Polarity is 0 and 1, or -1 and 1; a coordinate that does not fit lands outside the sensor."""
    events = np.empty(len(t_us), EVENT)
    events["t"], events["p"] = t_us, p > 0
    for name, values in (("x", x), ("y", y)):
        if values.dtype.kind == "f":
            values = np.rint(values)
        fits = values.dtype == np.uint16 or not len(values) or (values.min() >= 0 and values.max() < NOWHERE)
        events[name] = values if fits else np.where((values >= 0) & (values < NOWHERE), values, np.int64(NOWHERE))
    return events


def to_imu(t_us: Array, gyro: Array, accel: Array) -> Array:
    """IMU records from (n,), (n, 3) in rad/s and (n, 3) in m/s²."""
    samples = np.empty(len(t_us), IMU)
    samples["t"], samples["gyro"], samples["accel"] = t_us, gyro, accel
    return samples


def block_stream(name: str, blocks: int, load: Callable[[int], Array], size: tuple[int, int] | None = None) -> Stream:
    """A stream whose blocks can be loaded in any order, so that it seeks by bisection."""
    ends = range(blocks)[:4], range(blocks)[::-1][:4]
    first, last = (next(filter(len, (load(index)["t"] for index in end)), np.empty(0)) for end in ends)
    first_us = int(first[:4096].min()) if len(first) else None

    def read(skip_us: int) -> Iterator[Batch]:
        def is_needed(index: int) -> bool:
            times = load(index)["t"]
            return first_us is None or not len(times) or times.max() >= first_us + skip_us

        start = bisect_left(range(blocks), True, key=is_needed) if skip_us else 0
        return (Batch(load(index)) for index in range(start, blocks))

    def is_steady() -> bool:
        """Judged by the first blocks, since drivers restart their clocks soon after they start, and by a sample."""
        spread = (np.geomspace(1, blocks, PROBED_BLOCKS) - 1, np.linspace(0, blocks - 1, PROBED_BLOCKS))
        steps = np.diff(np.concatenate([load(int(index))["t"][::64] for index in np.unique(np.rint(spread))]))
        return bool(((steps > -DISORDER_US) & (steps < MAX_GAP_US)).all())

    duration_us = int(np.median(last[-9:])) - first_us if first_us is not None and len(last) else 0
    return Stream(name, read, max(duration_us, 0), size, is_steady=is_steady if blocks else lambda: True)


def add_cameras(
    source: Source, path: Path, layout: Layout, blocks: int, load: Callable[[int], Sequence[Array]]
) -> None:
    """One camera or, with a camera column, two. `load` gives a block's columns."""
    columns_of = lru_cache(maxsize=4)(load)

    def events(index: int, side: int) -> Array:
        columns = columns_of(index)
        t, x, y, p = (columns[i] for i in (layout.t, layout.x, layout.y, layout.p))
        if x.dtype.kind == "f" and (x[:100] % 1 > 0).any():
            message = f"{path.name} has fractions of pixels, which are rounded; if it is undistorted already"
            source.report("fractional", path.name, f"{message}, give a calibration without distortion")
        records = to_events(to_us(t, layout.us_per_unit), x, y, p)
        if layout.camera is None:
            return records
        camera = columns[layout.camera]
        if not ((camera == 0) | (camera == 1)).all():
            raise RecordingError(
                f"{path} has other values than 0 and 1 in its camera column; write 0 for left, 1 for right"
            )
        return records.take(np.flatnonzero(camera == side))

    names = [path.name] if layout.camera is None else [f"{path.name} (camera {side})" for side in (0, 1)]
    for side, name in enumerate(names):
        source.cameras.append(block_stream(name, blocks, partial(events, side=side)))
