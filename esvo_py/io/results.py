"""The output folder: what a run writes into it, and how to read that back."""

import json
import re
import shutil
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from esvo_py.data import SLICE_US, Array, DepthImage, Frame, Motion
from esvo_py.errors import ResultsError
from esvo_py.numerics.geometry import from_quaternion, quaternion
from esvo_py.rig import Rectified

TRAJECTORY, MAP, DEPTH, SUMMARY = "trajectory.txt", "map.ply", "depth.h5", "summary.json"
MOMENTS, REPORT, PICTURE = "moments.npz", "report.html", "picture.png"
FILES = (TRAJECTORY, MAP, DEPTH, SUMMARY, MOMENTS, REPORT, PICTURE)

MAX_POSE_FILE_MB = 500  # over 12 hours at 100 Hz
RESERVE_MB = 64  # of the disk, which depth.h5 leaves for the other files
MAX_MOMENTS, MAX_MOMENT_SIDE_PX = 8, 480
TUM_ROW = "t x y z qx qy qz qw"


def prepare_output(folder: Path, overwrite: bool) -> None:
    """Makes the folder. Earlier results are an error unless `overwrite`, which removes them and nothing else."""
    earlier = [name for name in FILES if (folder / name).exists()]
    if earlier and not overwrite:
        raise ResultsError(f"{folder} already holds {', '.join(earlier)}; choose another folder or add --overwrite")
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in earlier:
            (folder / name).unlink()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # HDF5 raises either
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise ResultsError(f"cannot write {path}: {reason}; free some space or choose another place") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    with _writing(path):
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class TrajectoryWriter:
    """trajectory.txt, a whole row at a time, so that whatever ends the run leaves a readable file."""

    def __init__(self, folder: Path, append: bool = False) -> None:
        self._path = folder / TRAJECTORY
        with _writing(self._path):
            self._file = self._path.open("ab" if append else "wb", buffering=0)

    def add(self, t_us: int, T_world_left: Array) -> None:
        """Writes one pose."""
        seconds, micro = divmod(abs(t_us), 1_000_000)
        row = _row(f"{'-' * (t_us < 0)}{seconds}.{micro:06d}", T_world_left[:3, 3], T_world_left[:3, :3])
        with _writing(self._path):
            written = self._file.write(row)
            if written < len(row):
                self._file.truncate(self._file.tell() - written)
                raise OSError("the disk is full")

    def close(self, R_level: Array | None = None) -> None:
        """Ends the file, and turns the whole world by the rotation `R_level`."""
        self._file.close()
        if R_level is None or np.array_equal(R_level, np.eye(3)):
            return
        with replacing(self._path) as levelled, self._path.open() as rows:
            for t, *words in map(str.split, rows):
                pose = np.array(words, float)
                levelled.write(_row(t, R_level @ pose[:3], R_level @ from_quaternion(pose[3:])))


def _row(t: str, position: Array, R: Array) -> bytes:
    values = *position.tolist(), *quaternion(R).tolist()
    return "{} {:.6f} {:.6f} {:.6f} {:.8f} {:.8f} {:.8f} {:.8f}\n".format(t, *values).encode()


class DepthWriter:
    """depth.h5, an image at a time."""

    def __init__(self, folder: Path, rectified: Rectified) -> None:
        import h5py  # most runs save no depth, and start sooner without it

        self._path = folder / DEPTH
        self._shape = rectified.size[::-1]
        with _writing(self._path):
            self._file = h5py.File(self._path, "w", rdcc_nbytes=0)  # uncached, so that a failed write fails at once
            self._file["K"], self._file["R_rect"] = rectified.K, rectified.R_rect[0]
            self._file["baseline_m"] = rectified.baseline_m
            self._sets = {"t": self._file.create_dataset("t", (0,), "f8", maxshape=(None,), chunks=(256,))}
            self._create("depth")

    def _create(self, name: str) -> None:
        layout = {"maxshape": (None, *self._shape), "chunks": (1, *self._shape), "compression": "lzf"}
        self._sets[name] = self._file.create_dataset(name, (0, *self._shape), "f4", fillvalue=np.nan, **layout)

    def add(self, image: DepthImage) -> None:
        """Appends the image, and its confidence if it has one."""
        count = len(self._sets["t"])
        with _writing(self._path):
            if shutil.disk_usage(self._path).free < RESERVE_MB * 1e6:  # a write that fails can ruin the whole file
                raise OSError(f"the disk has under {RESERVE_MB} MB left")
            for name, value in (("depth", image.depth), ("confidence", image.confidence), ("t", image.t_us / 1e6)):
                if value is not None and name not in self._sets:
                    self._create(name)
                if name in self._sets:
                    self._sets[name].resize(count + 1, axis=0)
                    self._sets[name][count] = np.nan if value is None else value
            self._file.flush()  # so that a killed run leaves a readable file

    def close(self) -> None:
        """Ends the file."""
        with _writing(self._path):
            self._file.close()


class StateLog:
    """How long the tracker spent in each state, and when it changed."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._changes: list[tuple[float, str]] = []

    def add(self, motion: Motion) -> None:
        """Counts one slice."""
        self._counts[motion.state.value] += 1
        if not self._changes or self._changes[-1][1] != motion.state.value:
            self._changes.append((motion.t_us / 1e6, motion.state.value))

    def summary(self) -> dict[str, Any]:
        """The entries for summary.json."""
        seconds = {state: count * SLICE_US / 1e6 for state, count in self._counts.items()}
        return {"state_seconds": seconds, "states": self._changes}


class Moments:
    """A few small pictures for the report, evenly spread over a run of unknown length."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / MOMENTS
        self._kept: list[tuple[int, Array, Array]] = []
        self._spacing_us = 250_000

    def wants(self, t_us: int) -> bool:
        """Whether `add` would keep a frame of this time, so that depth need not be made for the others."""
        return not self._kept or t_us - self._kept[-1][0] >= self._spacing_us

    def add(self, frame: Frame, depth: DepthImage | None) -> None:
        """Offers a frame and its depth."""
        if not self.wants(frame.t_us):
            return
        step = -(-max(frame.left.shape) // MAX_MOMENT_SIDE_PX)
        metres = np.full(frame.left.shape, np.nan) if depth is None else depth.depth
        self._kept.append((frame.t_us, frame.left[::step, ::step].copy(), metres[::step, ::step].astype(np.float32)))
        if len(self._kept) > MAX_MOMENTS:
            self._kept, self._spacing_us = self._kept[::2], 2 * self._spacing_us

    def close(self) -> None:
        """Writes moments.npz, if there was a frame."""
        if self._kept:
            t_us, surfaces, depths = zip(*self._kept)
            with replacing(self._path) as file:
                np.savez_compressed(file, t=np.divide(t_us, 1e6), surface=surfaces, depth=depths)


def write_map(path: Path, points: Array) -> None:
    """Points (n, 3) as a binary PLY file."""
    with replacing(path) as file:
        file.write(_ply_header(len(points)) + np.asarray(points, "<f4").tobytes())


def read_map(path: Path) -> Array:
    """The points (n, 3) of a file made by `write_map`."""
    header, end, body = path.read_bytes().partition(b"end_header\n")
    if len(body) % 12 or header + end != _ply_header(len(body) // 12):
        raise ResultsError(f"{path} is cut short or was not written by esvo; move it away or run again")
    return np.frombuffer(body, "<f4").reshape(-1, 3)


def _ply_header(count: int) -> bytes:
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    return f"ply\nformat binary_little_endian 1.0\nelement vertex {count}\n{axes}end_header\n".encode()


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    """summary.json."""
    with replacing(folder / SUMMARY) as file:
        file.write(json.dumps(summary, indent=2).encode() + b"\n")


def read_poses(path: Path) -> Array:
    """TUM rows (n, 8) with unit quaternions, in time order and one for each time stamp."""
    if path.stat().st_size > MAX_POSE_FILE_MB * 1e6:
        raise ResultsError(f"{path} is over {MAX_POSE_FILE_MB} MB; expected a text file of rows '{TUM_ROW}'")
    values, lines = array("d"), array("q")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise ResultsError(f"{path} is not plain text; expected UTF-8 with rows '{TUM_ROW}'")
            words = _words(line)
            if not values and sum(bool(re.fullmatch(r"[-+.\deE]+", word)) for word in words) < 5:  # a title or a header
                _check_header(path, line)
            elif words:
                try:
                    t, x, y, z, qx, qy, qz, qw = map(float, words)
                except ValueError:
                    raise ResultsError(
                        f"{path}, line {number}: found {line.strip()[:100]!r}; expected the eight numbers '{TUM_ROW}'"
                    ) from None
                values.extend((t, x, y, z, qx, qy, qz, qw))
                lines.append(number)
    if not values:
        raise ResultsError(f"{path} holds no poses; expected UTF-8 text with rows '{TUM_ROW}'")

    rows = np.array(values).reshape(-1, 8)
    lengths = np.linalg.norm(rows[:, 4:].clip(-2, 2), axis=1)
    bad = np.flatnonzero(~(np.abs(rows) < 1e20).all(1) | (np.abs(lengths - 1) > 0.02))
    if len(bad):
        raise ResultsError(f"{path}, line {lines[bad[0]]}: expected finite '{TUM_ROW}' with a quaternion of length 1")
    rows[:, 4:] /= lengths[:, None]
    distinct = rows[np.unique(rows[:, 0], return_index=True)[1]]
    if 2 * len(distinct) < len(rows):
        raise ResultsError(f"{path} has {len(rows)} poses at only {len(distinct)} times; save times with more digits")
    return distinct


def _words(line: str) -> list[str]:
    """The fields of a row. Commas are decimal marks where something else separates the eight fields."""
    words = line.partition("#")[0].replace('"', " ").replace(";", " ").replace("\N{MINUS SIGN}", "-").split()
    if "," not in line:
        return words
    words = [word.strip(",") for word in words if word.strip(",")]
    return [word.replace(",", ".") for word in words] if len(words) == 8 else " ".join(words).replace(",", " ").split()


def _check_header(path: Path, line: str) -> None:
    """Columns in another order, such as EuRoC's scalar-first quaternions, would read as valid and wrong poses."""
    names = _words(re.sub(r"\[.*?\]|\(.*?\)|#", "", line).lower())
    axes = "".join(name[-1] for name in names if name[-1] in "xyzw")
    if len(names) == 8 and len(axes) == 7 and (axes != "xyzxyzw" or names[0][-1] in "xyzw"):
        raise ResultsError(f"{path} names its columns '{' '.join(names)}'; put them in the order '{TUM_ROW}'")
