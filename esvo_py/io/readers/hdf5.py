"""The HDF5 files of MVSEC, DSEC, TUM-VIE, VECtor, M3ED and Metavision, and the project's own."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # importing it registers Blosc and Zstd, without which DSEC's and VECtor's files open but do not read
import numpy as np

from esvo_py.data import EVENT, IMU, Array, Chunk
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io.calibration import from_kalibr, make_camera, naming
from esvo_py.io.camchain import kalibr_text
from esvo_py.io.documents import MAX_DOCUMENT_BYTES, parse_document
from esvo_py.io.readers.columns import BLOCK_ROWS, block_stream, guess_unit, to_events, to_imu, to_us
from esvo_py.io.source import Source, Stream
from esvo_py.numerics.geometry import quaternion
from esvo_py.rig import Rig

SIDES = ("left", "right")
CACHE_BYTES = 8 << 20  # for each column, so that a large compressed chunk is unpacked once
ECF_FILTER = 0x8ECF  # Prophesee's compression
MAX_TRUTH_BYTES = 256 << 20  # poses at 200 Hz for nearly three hours as matrices, or six as rows


def open_hdf5(path: Path, stack: ExitStack) -> Source:
    """Tells the layout from the groups in the file."""
    with _reading(path):
        file = stack.enter_context(h5py.File(path, "r", rdcc_nbytes=CACHE_BYTES))
        if "davis/left/events" in file:
            return _mvsec(path, file)
        if "prophesee/left/t" in file:
            return _m3ed(path, file)
        if "CD/events" in file:
            return _metavision(path, file)
        if "left/t" in file:
            return _own(path, file)
        if "events/t" in file or "t" in file:
            offset_us = int(np.ravel(file["t_offset"][()])[0]) if "t_offset" in file else 0
            return Source([_camera(path, file.get("events", file), path.name, offset_us=offset_us)])
        raise RecordingError(f"{path} holds {', '.join(list(file)[:8]) or 'nothing'}; expected events/t, x, y and p")


def write_hdf5(path: Path, chunks: Iterable[Chunk], sizes: Iterable[Any], rig: Rig | None, truth: Array | None) -> None:
    """Groups `left`, `right` and `imu` with a dataset for each field, then `truth` and `calibration`."""
    with _Patient(path, "w+") as raw, h5py.File(raw, "w") as file:
        groups = {side: _create(file, side, EVENT, size) for side, size in zip(SIDES, sizes)}
        groups["imu"] = _create(file, "imu", IMU, None)
        for chunk in takewhile(lambda _: not raw.error, chunks):
            for name, datasets in groups.items():
                records = getattr(chunk, name)
                for field, dataset in datasets.items() if len(records) else ():
                    dataset.resize(len(dataset) + len(records), axis=0)
                    dataset[-len(records) :] = records[field]
        if rig:
            file["calibration"] = kalibr_text(rig)
        if truth is not None:
            file["truth"] = truth
    if raw.error:
        raise raw.error


class _Patient(io.FileIO):
    """Keeps a failure to write for later: the HDF5 library crashes when it closes a file after one."""

    error: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            rest = memoryview(data).cast("B")
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except (OSError, KeyboardInterrupt) as error:
            self.error = error
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        return 0 if self.error else super().truncate(size)


def _create(file: h5py.File, name: str, dtype: Any, size: tuple[int, int] | None) -> dict[str, h5py.Dataset]:
    group = file.create_group(name)
    if size:
        group.attrs["size"] = size
    rows, packing = BLOCK_ROWS // 2 if dtype == EVENT else 1024, hdf5plugin.Blosc("zstd", clevel=1)
    for field in dtype.names:
        rest = dtype[field].shape
        group.create_dataset(
            field, (0, *rest), dtype[field].base, maxshape=(None, *rest), chunks=(rows, *rest), **packing
        )
    return dict(group)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
        reason = " ".join(str(error).split())
        raise RecordingError(
            f"{path} is cut short, damaged or of an unknown layout ({reason}); copy it again"
        ) from None


def _stream(path: Path, name: str, datasets: list[Any], convert: Callable[..., Array], size: Any = None) -> Stream:
    """`convert` makes records of a block of each dataset."""
    rows = len(datasets[0])
    if any(len(dataset) != rows for dataset in datasets):
        raise RecordingError(f"the columns of {name} in {path} differ in length; write the file again")
    if rows > 1000 * path.stat().st_size:
        raise RecordingError(f"{path} claims {rows} records but has only {path.stat().st_size} bytes; copy it again")

    def load(index: int) -> Array:
        with _reading(path):
            return convert(*(dataset[index * BLOCK_ROWS : (index + 1) * BLOCK_ROWS] for dataset in datasets))

    return block_stream(name, -(-rows // BLOCK_ROWS), load, None if size is None else (int(size[0]), int(size[1])))


def _camera(path: Path, group: h5py.Group, name: str, size: Any = None, offset_us: int = 0) -> Stream:
    times = group["t"][:10_000]
    scale = guess_unit(path, times) if times.dtype.kind == "f" or (times[:1] > 10**17).any() else 1

    def convert(t: Array, x: Array, y: Array, p: Array) -> Array:
        return to_events(to_us(t, scale).astype(np.int64, copy=False) + offset_us, x, y, p)

    return _stream(path, name, [group[field] for field in "txyp"], convert, size)


def _mvsec(path: Path, file: h5py.File) -> Source:
    def events(rows: Array) -> Array:
        return to_events(to_us(rows[:, 2], 1e6), rows[:, 0], rows[:, 1], rows[:, 3])

    def imu(t: Array, rows: Array) -> Array:
        return to_imu(to_us(t, 1e6), rows[:, 3:], rows[:, :3])

    names = [name for side in SIDES if (name := f"davis/{side}/events") in file]
    source = Source([_stream(path, name, [file[name]], events, (346, 260)) for name in names])
    if "davis/left/imu" in file:
        source.imu = _stream(path, "davis/left/imu", [file["davis/left/imu_ts"], file["davis/left/imu"]], imu)
    source.truth = partial(_truth, path, ("_gt",), "davis/left/pose_ts", 1.0, "davis/left/pose", np.asarray)
    return source


def _m3ed(path: Path, file: h5py.File) -> Source:
    def rig() -> Rig:
        with naming(path):
            entries = [{key: value[()] for key, value in file[f"prophesee/{side}/calib"].items()} for side in SIDES]
            left, right = (
                make_camera(e["resolution"], e["intrinsics"], e["distortion_model"].decode(), e["distortion_coeffs"])
                for e in entries
            )
            imu = file.get("ovc/imu/calib/T_to_prophesee_left")
            return Rig(left, right, np.linalg.inv(entries[1]["T_to_prophesee_left"]), imu[()] if imu else None)

    groups = [file[name] for side in SIDES if (name := f"prophesee/{side}") in file]
    source = Source([_camera(path, group, group.name, group.get("calib/resolution")) for group in groups], rig=rig)
    if "ovc/imu/ts" in file:
        source.imu = _stream(path, "ovc/imu", [file[f"ovc/imu/{name}"] for name in ("ts", "omega", "accel")], to_imu)
    source.truth = partial(_truth, path, ("_pose_gt", "_depth_gt"), "ts", 1e-6, "Cn_T_C0", np.linalg.inv)
    return source


def _metavision(path: Path, file: h5py.File) -> Source:
    events = file["CD/events"]
    if events.id.get_create_plist().get_filter_by_id(ECF_FILTER) and not h5py.h5z.filter_avail(ECF_FILTER):
        raise RecordingError(
            f"{path} is compressed with Prophesee's ECF filter; install it (the Metavision SDK, or hdf5_ecf on GitHub) "
            "and name its folder in HDF5_PLUGIN_PATH, or give the RAW file"
        )
    geometry = re.search(r"(\d+)x(\d+)", str(file.attrs.get("geometry")))

    def convert(rows: Array) -> Array:
        return to_events(rows["t"], rows["x"], rows["y"], rows["p"])

    return Source([_stream(path, path.name, [events], convert, geometry and geometry.groups())])


def _whole(path: Path, dataset: h5py.Dataset, most_bytes: int) -> Any:
    """A dataset's content, unless it claims to be larger than it can be."""
    if dataset.nbytes > most_bytes:
        raise RecordingError(f"{dataset.name} in {path} claims {dataset.nbytes:,} bytes; the limit is {most_bytes:,}")
    return dataset[()]


def _own(path: Path, file: h5py.File) -> Source:
    def rig() -> Rig | None:
        if "calibration" not in file:
            return None
        with _reading(path), naming(where := f"the calibration in {path}"):
            text = _whole(path, file["calibration"], MAX_DOCUMENT_BYTES)
            return from_kalibr(parse_document(text, where, CalibrationError))

    def truth() -> Array | None:
        if "truth" not in file:
            return None
        with _reading(path):
            return np.asarray(_whole(path, file["truth"], MAX_TRUTH_BYTES), float).reshape(len(file["truth"]), 8)

    cameras = [_camera(path, file[side], side, file[side].attrs.get("size")) for side in SIDES if side in file]
    source = Source(cameras, rig=rig, truth=truth)
    if len(file.get("imu/t", ())):
        source.imu = _stream(path, "imu", [file["imu"][field] for field in ("t", "gyro", "accel")], to_imu)
    return source


def _truth(path: Path, endings: tuple[str, ...], times: str, to_s: float, poses: str, to_world: Any) -> Array | None:
    """TUM rows from the file beside `path` that has one of `endings` in place of `_data`."""
    for other in (path.with_stem(path.stem.removesuffix("_data") + ending) for ending in endings):
        if other.exists():
            with _reading(other), h5py.File(other, "r") as file:
                stamps, matrices = (_whole(other, file[name], MAX_TRUTH_BYTES) for name in (times, poses))
                stamped = zip(stamps * to_s, to_world(matrices))
                return np.array([(t, *T[:3, 3], *quaternion(T[:3, :3])) for t, T in stamped])
    return None
