"""The files of an output folder: their names, and those that are written and read in one piece."""

import json
import os
import re
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from esvo_py.data import Array, State
from esvo_py.errors import HARMLESS, NoResultError, ResultsError

FORMAT_VERSION = 2  # a summary.json that names none is of version 1

TRAJECTORY, QUALITY, MAP, DEPTH, SUMMARY = "trajectory.txt", "quality.csv", "map.ply", "depth.h5", "summary.json"
MOMENTS, REPORT, PICTURE, RERUN = "moments.npz", "report.html", "picture.png", "run.rrd"
PLACES = "places.npz"  # the saved map
OCCUPANCY, OCCUPANCY_IMAGE = "occupancy.yaml", "occupancy.pgm"
LATER_DEPTH = "depth.part*.h5"  # begun when the mapping node restarts, or the calibration changes
# What a run may write, as glob patterns. `--overwrite` replaces these and nothing else.
FILES = (
    TRAJECTORY,
    QUALITY,
    MAP,
    PLACES,
    OCCUPANCY,
    OCCUPANCY_IMAGE,
    DEPTH,
    LATER_DEPTH,
    MOMENTS,
    REPORT,
    PICTURE,
    RERUN,
    SUMMARY,
)

QUALITY_ROW = np.dtype(
    [
        ("t", "f8"),
        ("state", f"U{max(len(state.value) for state in State)}"),
        ("inlier_share", "f4"),
        ("residual_px", "f4"),
        ("landmarks", "i4"),
        ("position_sigma_m", "f4"),
    ]
)
MAX_POSE_FILE_MB = 500  # over 12 hours at 100 Hz
SINGLE_PRECISION_M = 1024.0  # within this distance of the origin, float32 is exact to 0.03 mm
PLY_PROPERTIES = "x", "y", "z", "nx", "ny", "nz"
PLY_TYPES = {"float": "<f4", "double": "<f8"}
TUM_ROW = "t x y z qx qy qz qw"


def results_in(folder: Path) -> list[Path]:
    """The files of a run that the folder holds, with summary.json last."""
    return [path for pattern in FILES for path in sorted(folder.glob(pattern))]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into an error that names the file."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # HDF5 raises either
        reason = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise ResultsError(f"cannot write {path}: {reason}; free some space or choose another place") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_map(path: Path, points: Array) -> None:
    """Points (n, 3), or (n, 6) with normals, as binary PLY: in double precision if they lie far out, as in UTM."""
    kind = "double" if np.abs(points).max(initial=0) > SINGLE_PRECISION_M else "float"
    with replacing(path) as file:
        file.write(_ply_header(len(points), points.shape[1], kind) + np.asarray(points, PLY_TYPES[kind]).tobytes())


def read_map(path: Path, normals: bool = False) -> Array:
    """The points (n, 3) of a file made by `write_map`; (n, 6) if it has `normals` and they are asked for."""
    header, end, body = path.read_bytes().partition(b"end_header\n")
    for kind, code in PLY_TYPES.items():
        for columns in (3, 6):
            count, rest = divmod(len(body), columns * np.dtype(code).itemsize)
            if not rest and header + end == _ply_header(count, columns, kind):
                return np.frombuffer(body, code).reshape(count, columns)[:, : 6 if normals else 3]
    raise ResultsError(f"{path} is cut short or was not written by esvo; move it away or run again")


def _ply_header(count: int, columns: int, kind: str) -> bytes:
    properties = "".join(f"property {kind} {name}\n" for name in PLY_PROPERTIES[:columns])
    return f"ply\nformat binary_little_endian 1.0\nelement vertex {count}\n{properties}end_header\n".encode()


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    """summary.json."""
    with replacing(folder / SUMMARY) as file:
        file.write(json.dumps(summary, indent=2).encode() + b"\n")


def read_summary(folder: Path) -> dict[str, Any]:
    """summary.json, of this version or an older one."""
    path = folder / SUMMARY
    try:
        summary = {"format_version": 1, **json.loads(path.read_bytes())}
        newer = summary["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, RecursionError) as error:
        raise ResultsError(f"{path} is damaged ({error}); remove it") from None
    if newer:
        raise ResultsError(f"{path} is of format {summary['format_version']}, which is newer than this esvo; upgrade")
    return summary


def check_result(summary: Mapping[str, Any], poses: str) -> None:
    """Raises, with the likely cause, if a finished run has no pose. `poses` is the parameter of that name."""
    causes = {finding["kind"]: finding["message"] for finding in summary["findings"] if finding["kind"] not in HARMLESS}
    if "swapped" in causes:
        raise NoResultError("there is no trajectory, because left and right are swapped or the calibration is wrong")
    if poses == "static" or set(summary["state_seconds"]) - {State.WAITING.value}:
        return
    within = f"{summary['duration_s']:.2f} s of events"
    if poses:
        raise NoResultError(f"the given poses cover none of these {within}; check their times and their rate")
    cause = "; ".join(causes.values()) or "it takes motion, and edges that both cameras see"
    raise NoResultError(f"no pose was found in {within}; {cause}")


def read_quality(folder: Path) -> Array:
    """The QUALITY_ROW records of quality.csv; none for a folder of version 1, which has no such file."""
    path = folder / QUALITY
    if not path.exists():
        return np.empty(0, QUALITY_ROW)
    with path.open(errors="replace") as file:
        file.readline()  # the columns' names
        if not (first := file.readline()):
            return np.empty(0, QUALITY_ROW)
        try:
            return np.loadtxt(chain([first], file), QUALITY_ROW, delimiter=",", ndmin=1)
        except ValueError as error:
            raise ResultsError(f"{path} is damaged ({error}); remove it") from None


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
