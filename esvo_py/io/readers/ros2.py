"""ROS 2 bag files: MCAP through `mcap`, which can read a file that was cut short, and SQLite through rosbags."""

import sqlite3
import struct
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from mcap import records
from mcap.exceptions import McapError
from mcap.reader import SeekingReader
from mcap.stream_reader import StreamReader

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.encodings import MAX_MESSAGE_BYTES
from esvo_py.io.readers.bag_files import (
    BLOCK_BYTES,
    BagFile,
    Block,
    BlockFile,
    Damaged,
    damage,
    decompress,
    pack_messages,
)

# What `mcap` raises on bad bytes; the last two when a damaged length asks it to read exabytes.
MCAP_ERRORS = McapError, struct.error, UnicodeDecodeError, OverflowError, MemoryError
INDEX_HEAD_BYTES, INDEX_ENTRY_BYTES = 15, 16  # of the index that follows a chunk for each of its channels
FOOTER_BYTES = 37  # with the closing magic
Row = tuple[int, int, bytes]  # channel, time in µs, message


class McapFile(BlockFile):
    """Each chunk is a block. Messages outside chunks are gathered into blocks."""

    magic = b"\x89MCAP0\r\n"

    def read(self, block: Block) -> tuple[Array, Array]:
        return pack_messages(self._messages(self.part(block.position, block.length), {}))

    def read_index(self) -> None:
        if self.size < FOOTER_BYTES or self.part(self.size - len(self.magic), len(self.magic)) != self.magic:
            raise Damaged("the file was never closed")
        with damage(*MCAP_ERRORS):
            footer = next(_records(self.part(self.size - FOOTER_BYTES, FOOTER_BYTES)))
            if not isinstance(footer, records.Footer) or footer.summary_start > self.size:
                raise Damaged("the footer points beyond the file")
            self.file.seek(0)
            summary = SeekingReader(self.file, record_size_limit=MAX_MESSAGE_BYTES).get_summary()
        if not summary or not summary.channels:  # the summary need not repeat them
            return
        schemas = {number: schema.name for number, schema in summary.schemas.items()}
        self.topics = {n: (c.topic, schemas.get(c.schema_id, "")) for n, c in summary.channels.items()}
        for index in summary.chunk_indexes:
            channels = index.message_index_offsets
            count = (index.message_index_length - INDEX_HEAD_BYTES * len(channels)) // INDEX_ENTRY_BYTES
            times_us = index.message_start_time // 1000, index.message_end_time // 1000
            place = index.chunk_start_offset, index.chunk_length
            self.blocks.append(Block(*place, *times_us, channels or self.topics, count if channels else None))
        if summary.statistics and summary.statistics.chunk_count > len(self.blocks) > 0:
            raise Damaged("the index is incomplete")

    def scan(self) -> None:
        start, schemas = len(self.magic), dict[int, str]()
        for end in self._block_ends():
            self.add_block(start, end - start, pack_messages(self._messages(self.part(start, end - start), schemas))[1])
            start = end

    def _block_ends(self) -> list[int]:
        self.file.seek(0)
        ends, position = [0], 0
        try:
            with damage(*MCAP_ERRORS):
                for record in StreamReader(self.file, emit_chunks=True, record_size_limit=MAX_MESSAGE_BYTES).records:
                    position = self.file.tell()
                    if isinstance(record, records.Chunk) or position - ends[-1] >= BLOCK_BYTES:
                        ends.append(position)
                    if isinstance(record, records.DataEnd):
                        break
        except Damaged:
            self.cut = True
        return [*ends[1:], position]

    def _messages(self, data: bytes, schemas: dict[int, str], in_chunk: bool = False) -> list[Row]:
        """The whole messages among some records. Topics that are not known yet are noted."""
        rows: list[Row] = []
        try:
            for record in _records(data):
                if isinstance(record, records.Message):
                    rows.append((record.channel_id, min(record.log_time // 1000, 1 << 60), record.data))
                elif isinstance(record, records.Chunk) and not in_chunk:
                    rows += self._messages(_unpacked(record), schemas, in_chunk=True)
                elif isinstance(record, records.Schema):
                    schemas[record.id] = record.name
                elif isinstance(record, records.Channel):
                    self.topics.setdefault(record.id, (record.topic, schemas.get(record.schema_id, "")))
        except Damaged:
            self.cut = True
        return rows


def _records(data: bytes) -> Iterator[records.McapRecord]:
    """The library returns a record that is cut short as if it were whole; it then has read the extra byte too."""
    stream = BytesIO(data + b"\0")
    reader = StreamReader(stream, skip_magic=True, emit_chunks=True, record_size_limit=MAX_MESSAGE_BYTES).records
    with damage(*MCAP_ERRORS, StopIteration):
        while stream.tell() < len(data):
            record = next(reader)
            if stream.tell() > len(data):
                if isinstance(record, records.Chunk):  # its first messages may be whole
                    record.data = record.data[:-1]
                    yield record
                raise Damaged("a record is cut short")
            yield record


def _unpacked(chunk: records.Chunk) -> bytes:
    """Unlike the library's, this limits the size, and gives the start of a chunk that is cut short."""
    plain = decompress(chunk.data, chunk.compression)
    if len(plain) >= chunk.uncompressed_size and chunk.uncompressed_crc not in (0, zlib.crc32(plain)):
        raise Damaged("a checksum is wrong")
    return plain


class SqliteFile(BagFile):
    """Each topic is a query of its own."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        import apsw
        from rosbags.rosbag2 import Reader, ReaderError

        super().__init__(path)
        self._errors = ReaderError, apsw.Error, sqlite3.Error, UnicodeDecodeError
        # rosbags puts the path into a URI as it is, and ignores the rows that a crash leaves in the -wal file.
        plain = Path(stack.enter_context(TemporaryDirectory()), "bag.db3")
        try:
            with damage(*self._errors, LookupError, TypeError):  # a damaged table of topics has any type in any column
                if Path(f"{path}-wal").exists():
                    uri = f"{path.resolve().as_uri()}?mode=ro"
                    with closing(sqlite3.connect(uri, uri=True)) as crashed, closing(sqlite3.connect(plain)) as copy:
                        crashed.backup(copy)
                else:
                    plain.symlink_to(path.resolve())
                self._reader = stack.enter_context(Reader(plain))
        except Damaged:
            advice = "recover it with `sqlite3 FILE .recover | sqlite3 NEW.db3`"
            raise RecordingError(f"{path} is cut short or damaged; {advice}") from None
        self.topics = {c.id: (str(c.topic), str(c.msgtype)) for c in self._reader.connections}

    def span(self, channels: list[int]) -> tuple[int, int] | None:
        filled = any(c.msgcount for c in self._reader.connections if c.id in channels)
        return (self._reader.start_time // 1000, self._reader.end_time // 1000) if filled else None

    def batches(self, channels: list[int], from_us: int | None) -> Iterator[tuple[Array, Array]]:
        connections = [connection for connection in self._reader.connections if connection.id in channels]
        rows: list[Row] = []
        size = count = 0
        try:
            with damage(*self._errors):
                for connection, t_ns, raw in self._reader.messages(connections, from_us and 1000 * from_us):
                    if not (isinstance(t_ns, int) and isinstance(raw, bytes)):
                        raise Damaged("a row is not a message")
                    rows.append((connection.id, t_ns // 1000, raw))
                    size, count = size + len(raw), count + 1
                    if size >= BLOCK_BYTES:
                        yield pack_messages(rows)
                        rows, size = [], 0
            self.cut |= from_us is None and count != sum(connection.msgcount for connection in connections)
        except Damaged:
            self.cut = True
        if rows:
            yield pack_messages(rows)
