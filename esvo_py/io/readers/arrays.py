"""Events in NumPy files: an (n, 4 or more) array, a record array, or an archive of named columns."""

import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from tokenize import TokenError

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.readers.columns import BLOCK_ROWS, add_cameras, find_layout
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
    if len(columns) < 4 or any(column.ndim != 1 or column.dtype.kind not in "biuf" for column in columns):
        raise RecordingError(f"{path} does not hold events; expected numbers as t, x, y and p, one row an event")

    def load(index: int) -> list[Array]:
        # Mapped afresh each time, so that the pages of earlier blocks do not stay in memory.
        return [np.array(column[index * BLOCK_ROWS :][:BLOCK_ROWS]) for column in _columns(files)[1]]

    source = Source([])
    add_cameras(source, path, find_layout(path, names, load(0)), -(-len(columns[0]) // BLOCK_ROWS), load)
    return source


def _columns(files: list[Path]) -> tuple[list[str], list[Array]]:
    arrays = {file.stem: np.lib.format.open_memmap(file, "r") for file in files}
    rows = max((len(array) for array in arrays.values() if array.ndim), default=0)
    arrays = {name: array for name, array in arrays.items() if array.shape[:1] == (rows,)}
    if len(arrays) != 1:
        return list(arrays), list(arrays.values())
    (array,) = arrays.values()
    if array.dtype.names:
        return list(array.dtype.names), [array[name] for name in array.dtype.names]
    return [], list(array.T) if array.ndim == 2 and array.shape[1] <= 16 else []
