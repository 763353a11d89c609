"""Events in NumPy arrays, in files or in memory: an (n, 4 or more) array, a record array, or named columns."""

import zipfile
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from tokenize import TokenError
from typing import Any

import numpy as np

from esvo_py.data import EVENT, IMU, Array
from esvo_py.errors import RecordingError
from esvo_py.io.readers.columns import (
    BLOCK_ROWS,
    add_cameras,
    block_stream,
    find_layout,
    to_events,
    to_imu,
    to_us,
    unit_by_size,
)
from esvo_py.io.source import Source

DAMAGE = (
    ValueError,
    TypeError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def open_arrays(path: Path, stack: ExitStack) -> Source:
    """An archive is unpacked to a temporary folder, because NumPy cannot read a part of one."""
    try:
        files = [path]
        if path.suffix.lower() == ".npz":
            folder = stack.enter_context(TemporaryDirectory())
            with zipfile.ZipFile(path) as archive:
                files = [Path(archive.extract(name, folder)) for name in archive.namelist()]
        names, columns = _columns(files)
    except DAMAGE:
        raise RecordingError(f"{path} is cut short or holds no plain array; save it with numpy.save") from None
    _check_columns(path, columns)

    def load(index: int) -> list[Array]:
        # Mapped afresh each time, so that the pages of earlier blocks do not stay in memory.
        return _block(_columns(files)[1], index)

    source = Source([])
    add_cameras(source, path, find_layout(path, names, load(0)), -(-len(columns[0]) // BLOCK_ROWS), load)
    return source


def source_of_arrays(left: Any, right: Any, imu: Any = None) -> Source:
    """A source over arrays in memory. They are converted a block at a time, and never changed."""
    source = Source([])
    for name, events in (("the left array", left), ("the right array", right)):
        names, columns = _event_columns(events, name)
        if not len(columns[0]):
            raise RecordingError(f"{name} holds no events; stereo needs both cameras")
        layout = replace(find_layout(name, names, _block(columns, 0)), camera=None)
        add_cameras(source, Path(name), layout, -(-len(columns[0]) // BLOCK_ROWS), partial(_block, columns))
    if imu is not None and len(samples := as_imu(imu)):
        source.imu = block_stream("the IMU array", 1, lambda _: samples.copy())
    return source


def as_events(events: Any, name: str = "the array") -> Array:
    """A new EVENT array from a record array, an (n, 4) array or a mapping of columns, by the rules for files."""
    names, columns = _event_columns(events, name)
    if not len(columns[0]):
        return np.empty(0, EVENT)
    layout = find_layout(name, names, _block(columns, 0))
    t, x, y, p = (columns[index] for index in (layout.t, layout.x, layout.y, layout.p))
    return to_events(to_us(t, layout.us_per_unit), x, y, p)


def as_imu(samples: Any) -> Array:
    """A new IMU array from records with the fields t, gyro and accel, or from rows of `t gx gy gz ax ay az`.

    Whole times are microseconds and fractions are seconds, unless they are dates, whose size gives the unit.
    """
    samples = np.asarray(samples)
    if set(samples.dtype.names or ()) >= set(IMU.names or ()) and samples.ndim == 1:
        t, gyro, accel = samples["t"], samples["gyro"], samples["accel"]
    elif samples.ndim == 2 and samples.shape[1] == 7 and samples.dtype.kind in "iuf":
        t, gyro, accel = samples[:, 0], samples[:, 1:4], samples[:, 4:]
    else:
        raise RecordingError(f"the IMU array has the shape {samples.shape}; expected rows of `t gx gy gz ax ay az`")
    if not gyro.shape == accel.shape == (len(t), 3):
        raise RecordingError("the IMU array's gyro and accel must hold three numbers a sample")
    return to_imu(to_us(t, 1 if samples.dtype == IMU else unit_by_size(t)), gyro, accel)


def _event_columns(events: Any, name: str) -> tuple[list[str], list[Array]]:
    try:
        arrays = events if isinstance(events, Mapping) else {"": events}
        names, columns = _split({str(key): np.asarray(array) for key, array in arrays.items()})
    except ValueError:  # rows of different lengths
        names, columns = [], []
    _check_columns(name, columns)
    return names, columns


def _check_columns(name: object, columns: list[Array]) -> None:
    if len(columns) < 4 or any(column.ndim != 1 or column.dtype.kind not in "biuf" for column in columns):
        raise RecordingError(f"{name} does not hold events; expected numbers as t, x, y and p, one row an event")


def _block(columns: list[Array], index: int) -> list[Array]:
    return [np.array(column[index * BLOCK_ROWS :][:BLOCK_ROWS]) for column in columns]


def _columns(files: list[Path]) -> tuple[list[str], list[Array]]:
    return _split({file.stem: np.lib.format.open_memmap(file, "r") for file in files})


def _split(arrays: dict[str, Array]) -> tuple[list[str], list[Array]]:
    """The names, if any, and the columns of the longest arrays."""
    rows = max((len(array) for array in arrays.values() if array.ndim), default=0)
    arrays = {name: array for name, array in arrays.items() if array.shape[:1] == (rows,)}
    if len(arrays) != 1:
        return list(arrays), list(arrays.values())
    (array,) = arrays.values()
    if array.dtype == EVENT:  # whose unit is known
        return ["t_us", "x", "y", "p"], [array[name] for name in "txyp"]
    if array.dtype.names:
        return list(array.dtype.names), [array[name] for name in array.dtype.names]
    return [], list(array.T) if array.ndim == 2 and array.shape[1] <= 16 else []
