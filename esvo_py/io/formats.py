"""Tells what a path holds, and hands it to that format's reader."""

import importlib
import re
from contextlib import ExitStack
from pathlib import Path

from esvo_py.errors import RecordingError
from esvo_py.io.readers import bag
from esvo_py.io.readers.datasets import add_companions
from esvo_py.io.source import Source
from esvo_py.rig import MAX_SIDE_PX

# Suffix: module, whose `open_<module>` reads it. Each is imported when needed, since some libraries load slowly.
READERS = {".h5": "hdf5", ".hdf5": "hdf5", ".aedat4": "aedat4", ".raw": "prophesee", ".dat": "prophesee"}
READERS |= {".npy": "arrays", ".npz": "arrays", ".txt": "text", ".csv": "text", ".tsv": "text"}
NOT_EVENTS = re.compile(r"^\.|[._]gt\.|map\.|depth|imu|calib|timestamps|groundtruth|moments|semantics")


def open_source(path: Path, right: Path | None, stack: ExitStack) -> Source:
    """The content of a file or a folder, with what belongs to it."""
    source, file = _open(path, stack)
    if right and len(source.cameras) != 1:
        raise RecordingError(
            f"{path} holds {len(source.cameras)} cameras; with --right it must hold the left one alone"
        )
    if right and right.resolve() == path.resolve():
        raise RecordingError(f"{path} is given as both cameras; give the right camera's file with --right")
    if len(source.cameras) == 1 and (right := right or _right_of(file)):
        source.add_right(_open(right, stack)[0])
    if len(source.cameras) > 2:
        raise RecordingError(f"{path} and what belongs to it hold {len(source.cameras)} cameras; expected two")
    for camera in source.cameras:
        if camera.size and not all(0 < side <= MAX_SIDE_PX for side in camera.size):
            raise RecordingError(
                f"{camera.name} is {camera.size[0]}x{camera.size[1]}; the limit is {MAX_SIDE_PX} a side"
            )
    root = path if path.is_dir() else file.parent
    if "left" in root.name and _right_of(file):  # DSEC: SEQUENCE/events/left/events.h5
        root = root.parent.parent if root.parent.name == "events" else root.parent
    add_companions(source, file.absolute(), root.absolute(), stack)
    return source


def holds_recording(folder: Path) -> bool:
    """Whether a folder has files that may be a recording's."""
    return bool(_bag_files(folder) or _event_files(folder))


def _open(path: Path, stack: ExitStack) -> tuple[Source, Path]:
    """The content, and the file that holds the left camera."""
    if path.is_dir():
        return _open_folder(path, stack)
    if not path.is_file():
        raise RecordingError(f"{path} {'is not a file' if path.exists() else 'does not exist'}; check the path")
    suffix = path.suffix.lower()
    if suffix in bag.SUFFIXES:
        parts = [path.with_name(path.name.replace(*change)) for change in (("_data.", "_gt."), ("left_event", "imu"))]
        return bag.open_bag([path, *(part for part in parts if part != path and part.exists())], stack), path
    if suffix not in READERS:
        known = ", ".join((*bag.SUFFIXES, *READERS))
        raise RecordingError(f"{path} is not a kind of recording that can be read; unpack it, or give one of {known}")
    module = importlib.import_module(f"esvo_py.io.readers.{READERS[suffix]}")
    return getattr(module, f"open_{READERS[suffix]}")(path, stack), path


def _open_folder(folder: Path, stack: ExitStack) -> tuple[Source, Path]:
    bags = _bag_files(folder)
    in_bags = bag.open_bag(bags, stack) if bags else Source([])
    files = [] if in_bags.cameras else _event_files(folder)
    if bags and not files:
        return in_bags, bags[0]
    if len(files) != 1:
        found = f"several recordings ({', '.join(file.name for file in files[:6])})" if files else "no recording"
        raise RecordingError(f"{folder} holds {found}; name a bag or the left camera's file")
    source, file = _open(files[0], stack)
    source.imu = source.imu or in_bags.imu
    return source, file


def _bag_files(folder: Path) -> list[Path]:
    """Those in the folder itself or, failing that, in one folder inside it."""
    for pattern in ("*", "*/*"):
        if files := sorted(f for f in folder.glob(pattern) if f.suffix.lower() in bag.SUFFIXES and f.is_file()):
            if len({file.parent for file in files}) > 1:
                raise RecordingError(f"{folder} holds several bags; name one of them")
            return [file for file in files if file.suffix != ".zstd" or file.with_suffix("") not in files]
    return []


def _event_files(folder: Path) -> list[Path]:
    """Files that may hold a left camera, at the least depth that has any. Text must say so in its name."""
    for pattern in ("*", "*/*", "*/*/*"):
        files = [
            file
            for file in sorted(folder.glob(pattern))
            if file.suffix.lower() in READERS
            and not NOT_EVENTS.search(file.name)
            and (READERS[file.suffix.lower()] != "text" or re.search("event|left|right", file.name))
        ]
        rights = set(map(_right_of, files))
        if files := [file for file in files if file not in rights]:
            return files
    return []


def _right_of(left: Path) -> Path | None:
    """The file that is named as `left` is, or lies in a folder so named, with `right` for `left`."""
    beside = left.with_name(left.name.replace("left", "right"))
    across = left.parent.parent / left.parent.name.replace("left", "right") / beside.name
    return next((path for path in (beside, across) if path.is_file() and not path.samefile(left)), None)
