"""iniVation's AEDAT4: a header, then packets that are each a compressed FlatBuffer of one stream.

The `aedat` library cannot seek, and aborts the process on a damaged packet.
"""

import struct
from array import array
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np

from esvo_py.data import EVENT, IMU, Array
from esvo_py.errors import RecordingError
from esvo_py.io.readers.bag_files import Damaged, decompress
from esvo_py.io.readers.columns import block_stream, to_imu
from esvo_py.io.source import Source

MAGIC = b"#!AER-DAT4.0\r\n"
COMPRESSIONS = {0: "none", 1: "lz4", 2: "lz4", 3: "zstd", 4: "zstd"}
DAMAGE = Damaged, struct.error, ValueError, OverflowError  # what following a FlatBuffer's bad offsets raises
MAX_HEADER_BYTES = 1 << 20
STANDARD_GRAVITY = 9.80665


def open_aedat4(path: Path, stack: ExitStack) -> Source:
    """Of two cameras, the one with the lower stream number is the left."""
    file, source = stack.enter_context(path.open("rb")), Source([])
    try:
        method, table_at, streams = _read_header(file)
    except (*DAMAGE, LookupError, ElementTree.ParseError):
        raise RecordingError(f"{path} does not start as an AEDAT4 file does; convert older AEDAT with DV") from None
    places = {number: array("q") for number in streams}
    at, size = file.tell(), path.stat().st_size
    while at != table_at and at + 8 <= size:
        number, length = struct.unpack("<II", file.read(8))
        if number not in places or at + 8 + length > size:
            break
        places[number].append(at)
        at = file.seek(at + 8 + length)
    if at != (table_at if table_at > 0 else size):
        source.report_cut(path)

    def load(number: int, parse: Callable[[bytes, int, int], Array], dtype: np.dtype, index: int) -> Array:
        file.seek(places[number][index] + 4)
        try:
            data = decompress(file.read(int.from_bytes(file.read(4), "little")), method)
            return parse(data, *_vector(data, _follow(data, 4), 0))
        except DAMAGE:
            source.report_cut(path)
            return np.empty(0, dtype)

    for number, (kind, sensor) in sorted(streams.items()):
        name, blocks = f"{path.name} (stream {number})", len(places[number])
        if kind == "EVTS":
            source.cameras.append(block_stream(name, blocks, partial(load, number, _events, EVENT), sensor))
        elif kind == "IMUS" and not source.imu:
            source.imu = block_stream(name, blocks, partial(load, number, _imu, IMU))
    return source


def _read_header(file: BinaryIO) -> tuple[str, int, dict[int, tuple[str, tuple[int, int] | None]]]:
    """The compression, where the packets end (-1 if not known), and each stream's kind and sensor size."""
    if file.read(len(MAGIC)) != MAGIC:
        raise ValueError("not AEDAT4")
    data = file.read(min(int.from_bytes(file.read(4), "little"), MAX_HEADER_BYTES))
    root = _follow(data, 0)
    start, length = _vector(data, root, 2)
    streams = {}
    for node in ElementTree.fromstring(data[start : start + length]).iterfind("node[@name='outInfo']/node"):
        about = {attr.get("key"): attr.text or "" for attr in node.iter("attr")}
        size = (int(about["sizeX"]), int(about["sizeY"])) if "sizeX" in about else None
        streams[int(node.attrib["name"])] = about["typeIdentifier"], size
    return COMPRESSIONS[_scalar(data, root, 0, "<i")], _scalar(data, root, 1, "<q", -1), streams


def _events(data: bytes, start: int, count: int) -> Array:
    """The file's records are laid out as EVENT is."""
    return np.frombuffer(data, np.int64, 2 * count, start).copy().view(EVENT)


def _imu(data: bytes, start: int, count: int) -> Array:
    """Tables of time, temperature, acceleration in g and angular rate in degrees a second."""
    tables = [_follow(data, start + 4 * i) for i in range(count)]
    values = np.reshape([_scalar(data, table, field, "<f") for table in tables for field in range(2, 8)], (-1, 6))
    times = np.array([_scalar(data, table, 0, "<q") for table in tables])
    return to_imu(times, np.radians(values[:, 3:]), STANDARD_GRAVITY * values[:, :3])


def _follow(data: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", data, at)[0])


def _place(data: bytes, table: int, field: int) -> int | None:
    """Where a FlatBuffers table keeps a field; None if it has its default."""
    index = table - struct.unpack_from("<i", data, table)[0]
    listed = 4 + 2 * field < struct.unpack_from("<H", data, index)[0]
    offset = struct.unpack_from("<H", data, index + 4 + 2 * field)[0] if listed else 0
    return table + offset if offset else None


def _scalar(data: bytes, table: int, field: int, form: str, default: int = 0) -> Any:
    at = _place(data, table, field)
    return default if at is None else struct.unpack_from(form, data, at)[0]


def _vector(data: bytes, table: int, field: int) -> tuple[int, int]:
    """Where the elements start, and their number."""
    at = _place(data, table, field)
    return (0, 0) if at is None else (_follow(data, at) + 4, struct.unpack_from("<I", data, _follow(data, at))[0])
