"""Tables of numbers in text, as people and spreadsheets save them: events, IMU samples and poses."""

import math
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.readers.columns import add_cameras, block_stream, find_layout, to_imu, to_us
from esvo_py.io.source import Source, Stream

BLOCK_BYTES, MAX_LINE_BYTES = 1 << 20, 4096
NEWLINES = re.compile(rb"[\r\n]")
# What a spreadsheet writes in place of a value, such as #DIV/0!, #N/A or ####. It is no comment.
SPREADSHEET_ERROR = re.compile(r"""#(?:[A-ZÀ-Þ¡¿/0]+[!?]|N/?[ABDV]\b|#+(?=["']?[,;\t]["']?\d))""")
GROUPED_DIGITS = r"^\d{{1,3}}(?:{}\d{{3}})+;|;\d{{1,3}}(?: \d{{3}})+(?:;|$)"  # as spreadsheets with semicolons do


class Table:
    """Rows start at the first line that is mostly numbers. Lines before it may name the columns."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source = path, source
        with path.open("rb") as file:
            lines = file.read(1 << 16).splitlines(keepends=True)
        texts = [line.decode("utf-8-sig", "replace").strip() for line in lines]
        top = next((i for i, text in enumerate(texts) if _is_row(text)), None)
        if top is None:
            raise RecordingError(f"{path} does not start with rows of numbers; expected UTF-8 text such as `t x y p`")
        self._top, self._start = top, sum(map(len, lines[:top]))
        self.blocks = -(-(path.stat().st_size - self._start) // BLOCK_BYTES)

        first = texts[top]
        if re.search(r'"-?\d+,\d+",|,"-?\d+,\d+"', first):
            raise RecordingError(
                f"{path}, line {top + 1}: commas stand both in and between numbers; use points in them"
            )
        header = texts[top - 1] if top else ""
        grouped = GROUPED_DIGITS.format("[ .]" if re.search(r"[_(\[][uµn]s\b", header) else " ")
        if (row := next((i for i in range(top, len(texts)) if re.search(grouped, texts[i])), None)) is not None:
            raise RecordingError(f"{path}, line {row + 1}: the digits seem grouped by thousands; save them ungrouped")
        self._decimal_comma = bool(re.match(r"""[^#%]*\d["']?[ \t;|]+["']?-?\d""", first)) and ", " not in first
        words = _words(_plain(first, self._decimal_comma))
        self.width, self._labels = len(words), [i for i, word in enumerate(words) if math.isnan(_number(word))]
        self.needed = np.zeros(self.width, bool)  # the columns that must hold a number in every row
        self.names = next(filter(None, (_names(text, self.width) for text in reversed(texts[:top]))), [])

    def columns(self, index: int) -> Array:
        """The rows that start in one block, as (width, n). Anything that is not a number is NaN."""
        position = self._start + index * BLOCK_BYTES
        with self._path.open("rb") as file:
            file.seek(position)
            data = file.read(BLOCK_BYTES + MAX_LINE_BYTES)
        start, end = self._line_end(data, 0) if index else 0, self._line_end(data, BLOCK_BYTES)
        text = data[start:end].decode("utf-8-sig", "replace")
        lines = _plain(text, self._decimal_comma).splitlines()
        if not any(map(_words, lines)):
            return np.empty((self.width, 0))
        try:
            rows = np.loadtxt(lines, converters=dict.fromkeys(self._labels, _number), ndmin=2)
            if rows.shape[1] == self.width and np.isfinite(rows[:, self.needed]).all():
                return rows.T
        except ValueError:
            pass  # the slow way finds the line

        kept: list[list[float]] = []
        for number, line in enumerate(lines):
            row = list(map(_number, _words(line)))
            if len(row) == self.width and np.isfinite(row)[self.needed].all():
                kept.append(row)
            elif row and kept and number == len(lines) - 1 and end == len(data) and not text.endswith(("\r", "\n")):
                self._source.report_cut(self._path)
            elif row:
                where = f"{self._path}, line {self._line_number(position + start) + number}"
                found = text.splitlines()[number][:80]
                expected = f"{self.width} numbers, as in line {self._top + 1}"
                raise RecordingError(f"{where}: found {found!r}; expected {expected}")
        return np.reshape(kept, (-1, self.width)).T

    def _line_end(self, data: bytes, at: int) -> int:
        match = NEWLINES.search(data, at, at + MAX_LINE_BYTES)
        if not match and len(data) >= at + MAX_LINE_BYTES:
            raise RecordingError(f"{self._path} has a line of over {MAX_LINE_BYTES} bytes; expected one record a line")
        return match.start() if match else len(data)

    def _line_number(self, position: int) -> int:
        with self._path.open("rb") as file:
            blocks = (file.read(min(BLOCK_BYTES, position - at)) for at in range(0, position, BLOCK_BYTES))
            return 1 + sum(block.count(b"\n") for block in blocks)


def open_text(path: Path, stack: ExitStack) -> Source:
    """Events, of one camera or with a camera column."""
    source = Source([])
    table = Table(path, source)
    layout = find_layout(path, table.names, list(table.columns(0)))
    table.needed[[i for i in (layout.t, layout.x, layout.y, layout.p, layout.camera) if i is not None]] = True
    add_cameras(source, path, layout, table.blocks, lambda index: list(table.columns(index)))
    return source


def imu_stream(path: Path, us_per_unit: float, source: Source) -> Stream:
    """Rows of time, angular rate and acceleration. Gravity tells which of the two comes first."""
    table = Table(path, source)
    if table.width < 7:
        raise RecordingError(f"{path} has {table.width} columns; expected `t gx gy gz ax ay az`")
    sample = np.nan_to_num(table.columns(0)[:, :100])
    gyro, accel = sorted((slice(1, 4), slice(4, 7)), key=lambda part: np.median(np.abs(sample[part]).sum(0)))

    def load(index: int) -> Array:
        columns = table.columns(index)
        return to_imu(to_us(columns[0], us_per_unit), columns[gyro].T, columns[accel].T)

    return block_stream(path.name, table.blocks, load)


def _plain(text: str, decimal_comma: bool = False) -> str:
    """The same lines as `numpy.loadtxt` takes them: numbers between spaces, and comments after `#`."""
    text = SPREADSHEET_ERROR.sub("nan", text).lower().replace("true", "1").replace("false", "0")
    return text.translate(str.maketrans(",;|\"'%\N{MINUS SIGN}", ("." if decimal_comma else " ") + "    #-"))


def _words(line: str) -> list[str]:
    return line.partition("#")[0].split()


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _is_row(text: str) -> bool:
    """A row with one bad value still counts, so that it is reported and not skipped as a title."""
    words = _words(_plain(text))
    return sum(not math.isnan(_number(word)) for word in words) >= max(3, len(words) / 2)


def _names(text: str, width: int) -> list[str]:
    """`time (s), x [px]` gives `time_s` and `x_px`. Empty unless there is one for each column."""
    text = re.sub(r"\s*[(\[](\w+)[)\]]", r"_\1", text.lstrip("#% "))
    names = [part.strip("\"' ") for part in re.split(r"[,;|\t]" if re.search(r"[,;|\t]", text) else " ", text)]
    names = names if len(names) == width else list(filter(None, names))  # pandas leaves its index unnamed
    return names if len(names) == width else []
