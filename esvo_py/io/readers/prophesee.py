"""Prophesee's RAW (EVT 2.0, 2.1, 3.0) and DAT files: lines that start with `%`, then words."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from esvo_py.data import EVENT
from esvo_py.errors import RecordingError
from esvo_py.io import encodings
from esvo_py.io.readers.text import open_text
from esvo_py.io.source import Source, Stream
from esvo_py.sync.synchroniser import Batch

BLOCK_BYTES = 1 << 19
HEADER = re.compile(rb"(?:% (?!end\n)[^\0\n]*\n)*(?:% end\n)?")
SENSORS = {"gen3": (640, 480), "gen4": (1280, 720), "imx636": (1280, 720), "genx320": (320, 320)}  # by plugin name
DAT_KINDS = (b"\x00\x08", b"\x0c\x08")  # type and length of a record, for pixel events


def open_prophesee(path: Path, stack: ExitStack) -> Source:
    """These files have no index and their clock wraps, so a later start is reached by decoding."""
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
    halves_exchanged = encoding == "evt21" and re.search("endianness[ =]legacy", header)  # as the IMX636 sends them

    def read(skip_us: int) -> Iterator[Batch]:
        state, packet = encodings.new_state(), np.zeros(1, encodings.PACKET)
        with path.open("rb") as file:
            file.seek(start)
            while data := file.read(BLOCK_BYTES):
                if halves_exchanged:
                    data = np.frombuffer(data, np.uint32, len(data) // 8 * 2).reshape(-1, 2)[:, ::-1].tobytes()
                packet["end"] = len(data)
                yield Batch(encodings.decode(encoding, np.frombuffer(data, np.uint8), packet, state))

    length, times = path.stat().st_size - start, next(read(0), Batch(np.empty(0, EVENT))).records["t"]
    duration_us = int(times[-1] - times[0]) * max(length, BLOCK_BYTES) // BLOCK_BYTES if len(times) else 0
    source = Source([Stream(path.name, read, max(duration_us, 0), _size(header))])
    if length % encodings.ENCODINGS[encoding][1]:
        source.report_cut(path)
    return source


def _size(header: str) -> tuple[int, int] | None:
    width, height = (re.search(rf"\b{name}[ =](\d+)", header) for name in ("width", "height"))
    if width and height:
        return int(width[1]), int(height[1])
    if geometry := re.search(r"geometry (\d+)x(\d+)", header):
        return int(geometry[1]), int(geometry[2])
    return next((size for name, size in SENSORS.items() if f"plugin_{name}" in header), None)
