"""Tables of numbers in text, as people and spreadsheets save them: events, IMU samples and poses."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.readers.columns import add_cameras, block_stream, find_layout, to_imu, to_us
from esvo_py.io.source import Source, Stream
from esvo_py.numerics.jit import inline, kernel

BLOCK_BYTES, MAX_LINE_BYTES = 1 << 20, 4096
NUMBER = r"[-+]?[\d.]+(?:[eE][-+]?\d+)?"
SEPARATORS = r"""[\s,;|"']+"""
WORD, SPACE, NEWLINE, COMMENT, POINT, DIGIT = range(6)  # kinds of byte
NEWLINES = re.compile(rb"[\r\n]")
MINUS, PLUS, LOWER_CASE, E, F, T = ord("-"), ord("+"), 32, ord("e"), ord("f"), ord("t")
TENS = 10.0 ** np.arange(309)


class Table:
    """Rows start at the first line that is mostly numbers. Lines before it may name the columns."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source, self._size = path, source, path.stat().st_size
        with path.open("rb") as file:
            lines = file.read(1 << 16).splitlines(keepends=True)
        texts = [line.decode("utf-8-sig", "replace").strip() for line in lines]
        top = next((i for i, text in enumerate(texts) if _is_row(text)), None)
        if top is None:
            raise RecordingError(f"{path} does not start with rows of numbers; expected UTF-8 text such as `t x y p`")
        self._start = sum(map(len, lines[:top])) + 3 * lines[top].startswith(b"\xef\xbb\xbf")
        self.blocks = -(-(self._size - self._start) // BLOCK_BYTES)

        first = _uncommented(texts[top])
        if re.search(r'"-?\d+,\d+",|,"-?\d+,\d+"', first):
            raise RecordingError(
                f"{path}, line {top + 1}: commas stand both in and between numbers; use points in them"
            )
        decimal_comma = re.search(r"""\d["']?[ \t;|]+["']?-?\d""", first) and ", " not in first
        spaces, points = (b" \t;|\"'", b".,") if decimal_comma else (b" \t;|\"',", b".")
        self._top, self._kinds = top, np.full(256, WORD, np.uint8)
        for characters, kind in (
            (spaces, SPACE),
            (points, POINT),
            (b"\r\n", NEWLINE),
            (b"#%", COMMENT),
            (b"0123456789", DIGIT),
        ):
            self._kinds[list(characters)] = kind
        self.width = len(re.findall(b"[^" + re.escape(spaces) + b"]+", first.encode()))
        self.needed = np.zeros(self.width, bool)  # the columns that must hold a number in every row
        self.names = next(filter(None, (_names(text, self.width) for text in reversed(texts[:top]))), [])

    def columns(self, index: int) -> Array:
        """The rows that start in one block, as (width, n). Anything that is not a number is NaN."""
        position = self._start + index * BLOCK_BYTES
        with self._path.open("rb") as file:
            file.seek(position)
            data = file.read(BLOCK_BYTES + MAX_LINE_BYTES)
        start, end = self._line_end(data, 0) if index else 0, self._line_end(data, BLOCK_BYTES)
        out = np.empty((self.width, (end - start) // (2 * self.width - 1) + 1))
        rows, bad = _parse(np.frombuffer(data, np.uint8)[start:end], self._kinds, self.needed, out)
        if bad >= 0 and self._line_end(data, start + bad) == len(data) and rows:
            self._source.report_cut(self._path)
        elif bad >= 0:
            text = data[start + bad : self._line_end(data, start + bad)].decode(errors="replace")
            raise RecordingError(
                f"{self._path}, line {self._line_number(position + start + bad)}: found {text[:80]!r}; "
                f"expected {self.width} numbers, as in line {self._top + 1}"
            )
        return out[:, :rows]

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


def _uncommented(text: str) -> str:
    return re.split("[#%]", text)[0]


def _is_row(text: str) -> bool:
    """A row with one bad value still counts, so that it is reported and not skipped as a title."""
    words = [word for word in re.split(SEPARATORS, _uncommented(text)) if word]
    numbers = sum(bool(re.fullmatch(f"{NUMBER}|true|false", word.lower())) for word in words)
    return numbers >= max(3, len(words) / 2)


def _names(text: str, width: int) -> list[str]:
    """`time (s), x [px]` gives `time_s` and `x_px`. Empty unless there is one for each column."""
    text = re.sub(r"\s*[(\[](\w+)[)\]]", r"_\1", text.lstrip("#% "))
    names = [part.strip("\"' ") for part in re.split(r"[,;|\t]" if re.search(r"[,;|\t]", text) else " ", text)]
    names = names if len(names) == width else list(filter(None, names))  # pandas leaves its index unnamed
    return names if len(names) == width else []


@inline
def _number(data: Array, kinds: Array, at: int) -> tuple[float, int]:
    """The value of the word at `at`, and where it ends."""
    start, n = at, len(data)
    at += data[at] == MINUS or data[at] == PLUS
    mantissa, digits, power, in_fraction = 0, 0, 0, False
    while at < n and (kinds[data[at]] == DIGIT or (kinds[data[at]] == POINT and not in_fraction)):
        if kinds[data[at]] == POINT:
            in_fraction = True
        elif mantissa < 10**17:
            mantissa, digits, power = 10 * mantissa + int(data[at] & 15), digits + 1, power - in_fraction
        else:
            power += not in_fraction
        at += 1
    if digits and at + 2 <= n and data[at] | LOWER_CASE == E:
        sign, exponent = -1 if data[at + 1] == MINUS else 1, 0
        at += 1 + (data[at + 1] == MINUS or data[at + 1] == PLUS)
        while at < n and kinds[data[at]] == DIGIT:
            exponent, at = min(10 * exponent + int(data[at] & 15), 999), at + 1
        power += sign * exponent
    value = mantissa * TENS[min(power, 308)] if power >= 0 else mantissa / TENS[min(-power, 308)]
    while at < n and not SPACE <= kinds[data[at]] <= COMMENT:
        digits, at = 0, at + 1
    if digits:
        return -value if data[start] == MINUS else value, at
    initial = data[start] | LOWER_CASE
    return 1.0 if initial == T and at - start == 4 else 0.0 if initial == F and at - start == 5 else np.nan, at


@kernel
def _parse(data: Array, kinds: Array, needed: Array, out: Array) -> tuple[int, int]:
    """Fills `out` (width, rows). Returns the number of rows, and where the first bad line starts, or -1."""
    at = line = rows = column = 0
    while at <= len(data):
        kind = kinds[data[at]] if at < len(data) else NEWLINE
        if kind == SPACE:
            at += 1
        elif kind == NEWLINE:
            if 0 < column < len(needed):
                return rows, line
            rows, column, at, line = rows + (column > 0), 0, at + 1, at + 1
        elif kind == COMMENT:
            while at < len(data) and kinds[data[at]] != NEWLINE:
                at += 1
        else:
            value, at = _number(data, kinds, at)
            if column == len(needed) or (needed[column] and not np.isfinite(value)):
                return rows, line
            out[column, rows] = value
            column += 1
    return rows, -1
