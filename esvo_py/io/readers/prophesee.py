"""Prophesee's RAW (EVT 2.0, 2.1, 3.0) and DAT files: lines that start with `%`, then words."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from esvo_py.data import EVENT, Array
from esvo_py.errors import RecordingError
from esvo_py.io import encodings
from esvo_py.io.readers.text import open_text
from esvo_py.io.source import Source, Stream
from esvo_py.sync.queues import DISORDER_US, MAX_GAP_US
from esvo_py.sync.synchroniser import Batch

BLOCK_BYTES = 1 << 19
HEADER = re.compile(rb"(?:% (?!end\n)[^\0\n]*\n)*(?:% end\n)?")
SENSORS = {"gen3": (640, 480), "gen4": (1280, 720), "imx636": (1280, 720), "genx320": (320, 320)}  # by plugin name
DAT_KINDS = (b"\x00\x08", b"\x0c\x08")  # type and length of a record, for pixel events


class Clock(NamedTuple):
    """Where an encoding keeps the high bits of its time."""

    word: str  # NumPy's type of the words that are searched
    bits: int  # at the low end of a word; the four above them are 8 in a time word, unless every word has a time
    tick_us: int
    probed_bytes: int  # at the start of each block. A clock that may wrap within a block must be followed throughout


CLOCKS = {"evt3": Clock("<u2", 12, 4096, BLOCK_BYTES), "dat": Clock("<u8", 32, 1, 4096)}
CLOCKS |= dict.fromkeys(("evt2", "evt21"), Clock("<u4", 28, 64, 4096))


def open_prophesee(path: Path, stack: ExitStack) -> Source:
    """These files have no index and their clock wraps, so a later start is found by following the time words alone."""
    with path.open("rb") as file:
        head = file.read(1 << 16)
    start = match.end() if (match := HEADER.match(head)) else 0
    header = head[:start].decode(errors="replace").lower()
    if path.suffix.lower() == ".dat":
        if head[start : start + 2] not in DAT_KINDS:  # the suffix is as often given to text
            return open_text(path, stack)
        encoding, start = "dat", start + 2
    elif version := re.search(r"% (?:evt |format evt)(2\.?1|[23])(?:\.0)?[;\s]", header):
        encoding = f"evt{version[1].replace('.', '')}"
    else:
        raise RecordingError(f"the header of {path} names none of EVT 2.0, 2.1 and 3.0; record in one of them")
    halves_exchanged = encoding == "evt21" and bool(re.search("endianness[ =]legacy", header))  # as the IMX636 does

    def read(skip_us: int) -> Iterator[Batch]:
        state, packet = encodings.new_state(), np.zeros(1, encodings.PACKET)
        with path.open("rb") as file:
            file.seek(start)
            if skip_us and len(times):
                _seek(file, encoding, halves_exchanged, int(times[0]) + skip_us, state)
            while data := _read(file, BLOCK_BYTES, halves_exchanged):
                packet["end"] = len(data)
                yield Batch(encodings.decode(encoding, np.frombuffer(data, np.uint8), packet, state))

    length, times = path.stat().st_size - start, next(read(0), Batch(np.empty(0, EVENT))).records["t"]
    duration_us = int(times[-1] - times[0]) * max(length, BLOCK_BYTES) // BLOCK_BYTES if len(times) else 0
    source = Source([Stream(path.name, read, max(duration_us, 0), _size(header))])
    if length % encodings.ENCODINGS[encoding][1]:
        source.report_cut(path)
    return source


def _read(file: BinaryIO, size: int, halves_exchanged: bool) -> bytes:
    data = file.read(size)
    if halves_exchanged:
        return np.frombuffer(data, np.uint32, len(data) // 8 * 2).reshape(-1, 2)[:, ::-1].tobytes()
    return data


def _seek(file: BinaryIO, encoding: str, halves_exchanged: bool, until_us: int, state: Array) -> None:
    """Moves the file and the decoder's state to a block that begins before a time, and before any jump of the clock."""
    clock, at = CLOCKS[encoding], file.tell()
    resume, high, half = at, None, 1 << (clock.bits - 1)
    while data := _read(file, clock.probed_bytes, halves_exchanged):
        if len(highs := _time_words(data, encoding)):
            high = int(highs[0]) if high is None else high
            steps = (np.diff(highs, prepend=high) + half) % (2 * half) - half  # as the decoders unwrap
            steady = steps.min() * clock.tick_us > -DISORDER_US and steps.max() * clock.tick_us < MAX_GAP_US
            high += int(steps.sum())
            if not steady or (high + 1) * clock.tick_us >= until_us:
                break
            resume, state["high"], state["known"] = at, high - int(steps[1:].sum()), encodings.HIGH_STALE
        at = file.seek(at + BLOCK_BYTES)
    file.seek(resume)


def _time_words(data: bytes, encoding: str) -> Array:
    clock = CLOCKS[encoding]
    words = np.frombuffer(data, clock.word, len(data) // np.dtype(clock.word).itemsize)
    if encoding != "dat":
        words = words[1::2] if encoding == "evt21" else words  # the other halves are masks of pixels
        words = words[words >> clock.bits == 8]
    return words.astype(np.int64) & (1 << clock.bits) - 1


def _size(header: str) -> tuple[int, int] | None:
    width, height = (re.search(rf"\b{name}[ =](\d+)", header) for name in ("width", "height"))
    if width and height:
        return int(width[1]), int(height[1])
    if geometry := re.search(r"geometry (\d+)x(\d+)", header):
        return int(geometry[1]), int(geometry[2])
    return next((size for name, size in SENSORS.items() if f"plugin_{name}" in header), None)
