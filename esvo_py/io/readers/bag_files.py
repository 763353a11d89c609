"""The three kinds of bag file as lists of blocks of messages: ROS 1, MCAP and SQLite.

rosbags keeps an entry per message in memory, costs Python time for each, and refuses a file that was cut short. Here
only the index of blocks is read on opening, and a kernel finds the messages in a block.
"""

import bz2
import sqlite3
import struct
import sys
from collections.abc import Container, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import lz4.frame
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.encodings import MAX_MESSAGE_BYTES
from esvo_py.io.messages import number_at
from esvo_py.numerics.jit import kernel

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 20
DECOMPRESSORS = {"bz2": bz2.BZ2Decompressor, "lz4": lz4.frame.LZ4FrameDecompressor, "zstd": zstd.ZstdDecompressor}
DAMAGE = (
    struct.error,
    KeyError,
    TypeError,
    ValueError,
    OverflowError,
    RuntimeError,
    OSError,
    zstd.ZstdError,
    sqlite3.Error,
)
# A block's table has a row per record. Records that are not messages have the channel -1, and span the whole record.
CHANNEL, TIME_US, START, END = range(4)
ROS1_MAGIC, MCAP_MAGIC = b"#ROSBAG V2.0\n", b"\x89MCAP0\r\n"


class Block(NamedTuple):
    """About a megabyte of messages."""

    position: int  # in the file; for SQLite, the first row
    length: int
    first_us: int  # when the recorder received them
    last_us: int
    channels: Container[int]  # those that may be in it


def decompress(data: bytes, method: str) -> bytes:
    """As much as a stream, perhaps cut short, holds."""
    if method in ("", "none"):
        return data
    plain = DECOMPRESSORS[method]().decompress(data, MAX_MESSAGE_BYTES + 1)
    return bytes(plain[: _limited(len(plain))])


def _limited(length: int) -> int:
    if length > MAX_MESSAGE_BYTES:
        raise RecordingError(
            f"the recording has a block of over {MAX_MESSAGE_BYTES >> 20} MiB; record smaller messages"
        )
    return length


class BagFile:
    """One file of a bag."""

    ros1 = False

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self.cut = path, False
        self.topics: dict[int, tuple[str, str]] = {}  # channel: name, ROS 2 type name
        self.blocks: list[Block] = []

    def read(self, block: Block) -> tuple[Array, Array]:
        """The block's bytes and its table."""
        raise NotImplementedError


class RecordFile(BagFile):
    """A row of records, some of them chunks of further records, and at the end an index."""

    magic: bytes

    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(path, stack)
        self._file, self._size = stack.enter_context(path.open("rb", buffering=0)), path.stat().st_size
        if self._bytes(0, len(self.magic)) != self.magic:
            raise RecordingError(f"{path} does not start as a {path.suffix} file does; check that it is one")
        try:
            self._read_index()
        except DAMAGE:
            self.cut, self.blocks = True, []
        if not self.blocks:
            with suppress(*DAMAGE):
                self._scan()

    def read(self, block: Block) -> tuple[Array, Array]:
        head, length, is_chunk = self._extent(block.position)
        if is_chunk:
            skip, method = self._compression(block.position)
            plain = decompress(self._bytes(block.position + head + skip, length - skip), method)
        else:
            plain = self._bytes(block.position, block.length)
        data = np.frombuffer(plain, np.uint8)
        return data, _find_records(data, self.ros1)

    def _bytes(self, position: int, length: int) -> bytes:
        self._file.seek(position)
        return self._file.read(_limited(max(min(length, self._size - position), 0)))

    def _records(self, position: int) -> Iterator[tuple[int, int, bool]]:
        """Position, length and whether it is a chunk, of each record from `position` to the last whole header."""
        with suppress(*DAMAGE):
            while position < self._size:
                head, length, is_chunk = self._extent(position)
                yield position, head + length, is_chunk
                position += head + length

    def _scan(self) -> None:
        """Without an index every block is read once. Records outside chunks are gathered into blocks."""
        start = len(self.magic)
        for position, length, is_chunk in self._records(start):
            if is_chunk or position - start >= BLOCK_BYTES:
                self._add(start, position - start)
                start = position
            if is_chunk:
                self._add(position, length)
                start = position + length
        self._add(start, min(self._size - start, MAX_MESSAGE_BYTES))

    def _add(self, position: int, length: int) -> None:
        if length <= 0:
            return
        data, table = self.read(Block(position, length, 0, 0, ()))
        for start, end in table[table[:, CHANNEL] < 0, START:]:
            self._define(data[start:end].tobytes())
        channels, times = table[table[:, CHANNEL] >= 0, :START].T.tolist()
        if times:
            self.blocks.append(Block(position, length, min(times), max(times), set(channels)))

    def _extent(self, position: int) -> tuple[int, int, bool]:
        """The lengths of a record's head and body, and whether it is a chunk."""
        raise NotImplementedError

    def _compression(self, position: int) -> tuple[int, str]:
        """Where in a chunk's body its records start, and how they are compressed."""
        raise NotImplementedError

    def _define(self, record: bytes) -> None:
        """Takes note of a record that defines a topic."""
        raise NotImplementedError

    def _read_index(self) -> None:
        raise NotImplementedError


class Ros1File(RecordFile):
    """A ROS 1 bag, version 2.0."""

    ros1, magic = True, ROS1_MAGIC

    def _header(self, position: int) -> tuple[dict[bytes, bytes], int, int]:
        (length,) = struct.unpack("<I", self._bytes(position, 4))
        head = self._bytes(position, min(length, 4096) + 8)
        return _fields(head, 0), length + 8, struct.unpack_from("<I", head, length + 4)[0]

    def _extent(self, position: int) -> tuple[int, int, bool]:
        fields, head, length = self._header(position)
        is_chunk = fields[b"op"] == b"\5"
        return head, self._size - position - head if is_chunk and not length else length, is_chunk  # 0: never closed

    def _compression(self, position: int) -> tuple[int, str]:
        return 0, self._header(position)[0][b"compression"].decode()

    def _define(self, record: bytes) -> None:
        fields = _fields(record, 0)
        if fields[b"op"] == b"\7":
            package, _, name = _fields(record, 4 + struct.unpack_from("<I", record)[0])[b"type"].decode().partition("/")
            self.topics[int.from_bytes(fields[b"conn"], "little")] = fields[b"topic"].decode(), f"{package}/msg/{name}"

    def _read_index(self) -> None:
        header = self._header(len(self.magic))[0]
        position, topics, chunks = struct.unpack(
            "<QII", header[b"index_pos"] + header[b"conn_count"] + header[b"chunk_count"]
        )
        if not position:
            raise ValueError("never closed")
        for _ in range(topics + chunks):
            fields, head, length = self._header(position)
            if fields[b"op"] == b"\6":
                at, s0, ns0, s1, ns1 = struct.unpack(
                    "<Q4I", fields[b"chunk_pos"] + fields[b"start_time"] + fields[b"end_time"]
                )
                channels = struct.unpack("<" + "I4x" * min(length // 8, topics), self._bytes(position + head, length))
                self.blocks.append(Block(at, 0, s0 * 10**6 + ns0 // 1000, s1 * 10**6 + ns1 // 1000, channels))
            else:
                self._define(self._bytes(position, head + length))
            position += head + length


class McapFile(RecordFile):
    """A ROS 2 bag file in MCAP."""

    magic = MCAP_MAGIC

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._schemas: dict[int, str] = {}
        super().__init__(path, stack)

    def _extent(self, position: int) -> tuple[int, int, bool]:
        op, length = struct.unpack("<BQ", self._bytes(position, 9))
        if not op:
            raise ValueError("not a record")
        return 9, length, op == 6

    def _compression(self, position: int) -> tuple[int, str]:
        method = _string(self._bytes(position + 37, 32), 0)
        return 40 + len(method), method.decode()

    def _define(self, record: bytes) -> None:
        if record[0] == 3:
            self._schemas[struct.unpack_from("<H", record, 9)[0]] = _string(record, 11).decode()
        elif record[0] == 4:
            channel, schema = struct.unpack_from("<HH", record, 9)
            self.topics[channel] = _string(record, 13).decode(), self._schemas.get(schema, "")

    def _read_index(self) -> None:
        summary, magic = struct.unpack("<Q12x8s", self._bytes(self._size - 28, 28))
        if magic != self.magic:
            raise ValueError("never closed")
        for position, length, _ in self._records(summary or self._size):
            record = self._bytes(position, length)
            self._define(record)
            if record[0] == 8:
                first_ns, last_ns, at = struct.unpack_from("<QQQ", record, 9)
                channels = [channel for (channel,) in struct.iter_unpack("<H8x", _string(record, 41))]
                self.blocks.append(Block(at, 0, first_ns // 1000, last_ns // 1000, channels or self.topics))
        if not self.topics:  # the summary need not repeat them
            self.blocks = []


class SqliteFile(BagFile):
    """A ROS 2 bag file in SQLite."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(path, stack)
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"  # a crash leaves rows in the -wal file
        try:
            self._db = stack.enter_context(
                closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True, check_same_thread=False))
            )
            self.topics = {
                i: (str(name), str(kind)) for i, name, kind in self._db.execute("SELECT id, name, type FROM topics")
            }
            (rows,) = self._db.execute("SELECT coalesce(max(id), 0) FROM messages").fetchone()
            step = max(rows * BLOCK_BYTES // path.stat().st_size, 1)
            query = "SELECT timestamp / 1000 FROM messages WHERE id >= ? ORDER BY id LIMIT 1"
            starts = range(0, rows + 1, step) if rows else range(0)
            times = [int(self._db.execute(query, (row,)).fetchone()[0]) for row in (*starts, rows) if rows]
        except DAMAGE:
            raise RecordingError(
                f"{path} is cut short or damaged; recover it with `sqlite3 FILE .recover | sqlite3 NEW.db3`"
            ) from None
        self.blocks = [Block(row, step, times[i], times[i + 1], self.topics) for i, row in enumerate(starts)]

    def read(self, block: Block) -> tuple[Array, Array]:
        query = "SELECT topic_id, timestamp / 1000, data FROM messages WHERE id >= ? AND id < ? ORDER BY id"
        rows = self._db.execute(query, (block.position, block.position + block.length)).fetchall()
        return pack_messages(rows)


def pack_messages(rows: list[tuple[int, int, bytes]]) -> tuple[Array, Array]:
    """Bytes and table from rows of channel, time and message."""
    table = np.array([(channel, t_us, 0, len(raw)) for channel, t_us, raw in rows], np.int64).reshape(-1, 4)
    table[:, END] = np.cumsum(table[:, END])
    table[1:, START] = table[:-1, END]
    return np.frombuffer(b"".join(raw for _, _, raw in rows), np.uint8), table


def _string(data: bytes, at: int) -> bytes:
    (length,) = struct.unpack_from("<I", data, at)
    if at + 4 + length > len(data):
        raise ValueError("cut short")
    return data[at + 4 : at + 4 + length]


def _fields(data: bytes, at: int) -> dict[bytes, bytes]:
    """A ROS 1 header: strings of the form name=value."""
    header, fields, at = _string(data, at), {}, 0
    while at < len(header):
        field = _string(header, at)
        name, _, fields[name] = field.partition(b"=")
        at += 4 + len(field)
    return fields


@kernel
def _find_records(data: Array, ros1: bool) -> Array:
    """The table of the whole records in `data`."""
    table, n, at = np.empty((256, 4), np.int64), 0, 0
    while True:
        channel, t_us, is_message = -1, 0, False
        if ros1:
            field, start = at + 4, at + 8 + number_at(data, at, 4)
            end = start + number_at(data, start - 4, 4)
            while field < start - 4 and end <= len(data):
                name = number_at(data, field + 4, 5)
                if name & 0xFFFFFFFF == 0x023D706F:  # "op=" and 2
                    is_message = True
                elif name == 0x3D6E6E6F63:  # "conn="
                    channel = number_at(data, field + 9, 4)
                elif name == 0x3D656D6974:  # "time="
                    t_us = number_at(data, field + 9, 4) * 1_000_000 + number_at(data, field + 13, 4) // 1000
                field += 4 + number_at(data, field, 4)
            is_record = start > at + 8
        else:
            op, start, end = number_at(data, at, 1), at + 31, at + 9 + number_at(data, at + 1, 6)
            channel, t_us = number_at(data, at + 9, 2), number_at(data, at + 15, 8) // 1000
            is_record, is_message = op != 0, op == 5 and start <= end
        if end > len(data) or not is_record:
            return table[:n]
        if n == len(table):
            table = np.concatenate((table, table))
        table[n, CHANNEL], table[n, START] = (channel, start) if is_message else (-1, at)
        table[n, TIME_US], table[n, END] = t_us, end
        n, at = n + 1, end
