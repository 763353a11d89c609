"""Who may write into an output folder, and what becomes of the results that it holds already.

Processes announce themselves by locked files. The system releases a lock however its process ends.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Literal

from esvo_py.errors import ResultsError
from esvo_py.io.results import results_in, writing

UNFINISHED = "unfinished-run"  # the subfolder in which new results grow while they may yet replace older ones
PARTS = ".parts"  # the subfolder in which the writers of one run leave their shares for the last of them
CLAIM = "claim"  # the name under which a command holds its folder


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Lets one process at a time through, for as long as it takes to look at the folder and change it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Presence:
    """Tells other processes that `name` is at work in a folder. Make and end it inside `exclusive`."""

    def __init__(self, folder: Path, name: str) -> None:
        _refuse_if_in_use(folder, name)
        self._path = folder / f".esvo-{name}.lock"
        with writing(folder):
            self._file = self._path.open("wb")
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def end(self) -> None:
        """Withdraws."""
        self._path.unlink(missing_ok=True)
        self._file.close()


def present(folder: Path) -> set[str]:
    """The names of those at work in a folder. Removes the locks of processes that were killed."""
    names = set()
    for path in folder.glob(".esvo-*.lock"):
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
            except BlockingIOError:
                names.add(path.stem.removeprefix(".esvo-"))
    return names


def _refuse_if_in_use(folder: Path, name: str | None = None) -> None:
    """If anyone is at work in the folder or, given a name, if that one is."""
    if (names := present(folder)) and (name is None or name in names):
        raise ResultsError(f"another run is writing into {folder}; wait for it, or choose another folder")


def new_folder(name: str) -> Path:
    """The first of NAME, NAME-2, NAME-3, ... that does not exist."""
    paths = (Path(name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def folder_for_node(base: Path) -> Path:
    """The first of `base`, base/run2, base/run3, ... in which a run is under way or which holds no results."""
    folders = (base if number == 1 else base / f"run{number}" for number in count(1))
    return next(folder for folder in folders if present(folder) - {CLAIM} or not results_in(folder))


class OutputFolder:
    """A command's hold on its output folder. The run writes into `working`.

    Earlier results are refused, or kept beside a new subfolder, or replaced once `accept` is called. `inputs` are the
    paths that the run reads: none of them is ever replaced.
    """

    def __init__(self, path: Path, earlier: Literal["refuse", "keep", "replace"], inputs: Iterable[Path] = ()) -> None:
        self.path = self.working = path
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
        with exclusive(path):
            _refuse_if_in_use(path)
            if old := results_in(path):
                if earlier == "keep":
                    self.path = self.working = folder_for_node(path)
                else:
                    self.working = path / UNFINISHED
                    _spare(inputs, [*old, *results_in(self.working)])
                    if earlier == "refuse":
                        names = ", ".join(file.name for file in old)
                        raise ResultsError(f"{path} already holds {names}; choose another folder or add --overwrite")
            _refuse_if_in_use(self.working)
            with writing(self.working):
                self.working.mkdir(exist_ok=True)
                _remove([*results_in(self.working), *self.working.glob(PARTS)])
            self._presence = Presence(path, CLAIM)
        self._base = path

    def __enter__(self) -> "OutputFolder":
        return self

    def __exit__(self, *_: object) -> None:
        with exclusive(self._base):
            self._presence.end()

    def accept(self) -> None:
        """Puts the new results, now whole, in the place of the earlier. summary.json goes first and comes last."""
        if self.working != self.path:
            with writing(self.path):
                _remove([*reversed(results_in(self.path)), *self.path.glob(PARTS)])
                for file in results_in(self.working):
                    file.rename(self.path / file.name)
            with suppress(OSError):  # it stays if it holds something else, such as a map from the service save_map
                self.working.rmdir()
            self.working = self.path

    def whereabouts(self) -> str:
        """A sentence on where the results are."""
        kept = f"; the earlier ones in {self.path} are kept" if self.working != self.path else ""
        return f"The results are in {self.working}{kept}."


def _spare(inputs: Iterable[Path], doomed: list[Path]) -> None:
    """Refuses if an input is one of the files that would be replaced, under whatever name."""
    for given in filter(Path.exists, inputs):
        if any(given.samefile(file) for file in doomed if file.exists()):
            raise ResultsError(f"{given} is an input, and the results would replace it; choose another output folder")


def _remove(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
