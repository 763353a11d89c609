"""What the three kinds of bag file have in common: ROS 1, MCAP and SQLite."""

import bz2
import sys
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import lz4.frame
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.encodings import MAX_MESSAGE_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 20  # of messages that the file does not group itself; as large as a recorder's chunks
RECENT_BLOCKS = 8
DECOMPRESSORS = {"bz2": bz2.BZ2Decompressor, "lz4": lz4.frame.LZ4FrameDecompressor, "zstd": zstd.ZstdDecompressor}
CHANNEL, TIME_US, START, END = range(4)  # columns of a block's table, which has a row per message


class Damaged(Exception):
    """A part of a file is not what its format says."""


class Block(NamedTuple):
    """About a megabyte of messages."""

    position: int  # in the file
    length: int
    first_us: int  # when the recorder received them
    last_us: int
    channels: Container[int]  # those that may be in it
    messages: int | None = None  # their number, if the index gives it


class BagFile:
    """One file of a bag. Times are those at which the recorder received the messages."""

    ros1 = False

    def __init__(self, path: Path) -> None:
        self.path, self.cut = path, False  # `cut` is set once any part has proved unreadable
        self.topics: dict[int, tuple[str, str]] = {}  # channel: name, ROS 2 type name

    def span(self, channels: list[int]) -> tuple[int, int] | None:
        """About when the messages of some channels begin and end; None if there are none."""
        raise NotImplementedError

    def batches(self, channels: list[int], from_us: int | None) -> Iterator[tuple[Array, Array]]:
        """Bytes, and the table of these channels' messages in them. It may begin somewhat before `from_us`."""
        raise NotImplementedError


class BlockFile(BagFile):
    """A file of blocks. Only their index is read on opening; without one, every block is read once."""

    magic: bytes

    def __init__(self, path: Path, stack: ExitStack) -> None:
        super().__init__(path)
        self.file, self.size = stack.enter_context(path.open("rb")), path.stat().st_size
        self.blocks: list[Block] = []
        self._recent: dict[int, tuple[Array, Array]] = {}  # by position
        stack.callback(self._recent.clear)
        if self.part(0, len(self.magic)) != self.magic:
            raise RecordingError(f"{path} does not start as a {path.suffix} file does; check that it is one")
        try:
            self.read_index()
        except Damaged:
            self.cut, self.blocks, self.topics = True, [], {}
        if not self.blocks:
            try:
                self.scan()
            except Damaged:
                self.cut = True

    def read_index(self) -> None:
        """Fills `topics` and `blocks` from the index, if the file has one."""
        raise NotImplementedError

    def scan(self) -> None:
        """Fills `topics`, and calls `add_block`, by reading the whole file."""
        raise NotImplementedError

    def read(self, block: Block) -> tuple[Array, Array]:
        """A block's bytes and the table of its whole messages."""
        raise NotImplementedError

    def span(self, channels: list[int]) -> tuple[int, int] | None:
        blocks = self._blocks_of(channels)
        return (blocks[0].first_us, blocks[-1].last_us) if blocks else None

    def batches(self, channels: list[int], from_us: int | None) -> Iterator[tuple[Array, Array]]:
        for block in self._blocks_of(channels):
            if from_us is None or block.last_us >= from_us:
                data, table = self._load(block)
                mine = table[:, CHANNEL] == channels[0] if len(channels) == 1 else np.isin(table[:, CHANNEL], channels)
                if len(table := table.compress(mine, axis=0)):
                    yield data, table

    def add_block(self, position: int, length: int, table: Array) -> None:
        """Notes a block that `scan` has found."""
        if len(table):
            channels, times_us = table[:, :START].T.tolist()
            self.blocks.append(Block(position, length, min(times_us), max(times_us), set(channels)))

    def part(self, position: int, length: int) -> bytes:
        """A part of the file, or as much of it as there is."""
        self.file.seek(min(position, self.size))
        return self.file.read(limited(max(min(length, self.size - position), 0)))

    def _blocks_of(self, channels: list[int]) -> list[Block]:
        return [block for block in self.blocks if any(channel in block.channels for channel in channels)]

    def _load(self, block: Block) -> tuple[Array, Array]:
        """The topics pass through the file together, so they share the recent blocks."""
        if block.position not in self._recent:
            try:
                data, table = self.read(block)
            except Damaged:
                self.cut, (data, table) = True, pack_messages([])
            listed = all(n in block.channels and n in self.topics for n in set(table[:, CHANNEL].tolist()))
            self.cut |= not listed or block.messages not in (None, len(table))
            self._recent[block.position] = data, table
            if len(self._recent) > RECENT_BLOCKS:
                del self._recent[next(iter(self._recent))]
        return self._recent[block.position]


@contextmanager
def damage(*errors: type[Exception]) -> Iterator[None]:
    """Turns what a parser raises on bad bytes into Damaged."""
    try:
        yield
    except errors as error:
        raise Damaged(str(error)) from error


def decompress(data: bytes, method: str) -> bytes:
    """As much as a stream, perhaps cut short, holds."""
    if method in ("", "none"):
        return data
    if method not in DECOMPRESSORS:
        raise Damaged(f"compressed by {method!r}")
    with damage(OSError, RuntimeError, zstd.ZstdError):  # bz2, lz4 and zstd in turn; no file is touched here
        plain = DECOMPRESSORS[method]().decompress(data, MAX_MESSAGE_BYTES + 1)
    return bytes(plain[: limited(len(plain))])


def limited(length: int) -> int:
    """Refuses the length of a block that is too large to hold in memory."""
    if length > MAX_MESSAGE_BYTES:
        raise RecordingError(
            f"the recording has a block of over {MAX_MESSAGE_BYTES >> 20} MiB; record smaller messages"
        )
    return length


def pack_messages(rows: list[tuple[int, int, bytes]]) -> tuple[Array, Array]:
    """Bytes and table from rows of channel, time and message."""
    table = np.array([(channel, t_us, 0, len(raw)) for channel, t_us, raw in rows], np.int64).reshape(-1, 4)
    table[:, END] = np.cumsum(table[:, END])
    table[1:, START] = table[:-1, END]
    return np.frombuffer(b"".join(raw for _, _, raw in rows), np.uint8), table
