"""Tells what a path holds, and hands it to that format's reader."""

from contextlib import ExitStack
from pathlib import Path

from esvo_py.errors import RecordingError
from esvo_py.io import bag
from esvo_py.io.source import Source


def open_source(path: Path, right: Path | None, stack: ExitStack) -> Source:
    """The content of a file or a folder."""
    if not path.exists():
        raise RecordingError(f"{path} does not exist; check the path")
    files = sorted(file for file in path.iterdir() if file.suffix in bag.SUFFIXES) if path.is_dir() else [path]
    if not files:
        raise RecordingError(f"{path} holds no recording; name a bag")
    return bag.open_bag(files + ([right] if right else []), stack)
