"""ROS 1 bags, version 2.0: a row of records, most of them chunks of further records, and at the end an index.

rosbags refuses a ROS 1 bag that was cut short, and keeps an index entry for every message in memory.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from esvo_py.data import Array
from esvo_py.io.messages import number_at
from esvo_py.io.readers.bag_files import CHANNEL, END, START, TIME_US, Block, BlockFile, Damaged, damage, decompress
from esvo_py.numerics.jit import kernel

CHUNK, CHUNK_INFO, CONNECTION = b"\5", b"\6", b"\7"  # values of a record's `op`
MAX_HEADER_BYTES = 4096  # a header holds a few numbers and at most a topic's name


class Fields(dict[bytes, bytes]):
    """A header: strings of the form name=value."""

    def __init__(self, data: bytes, at: int = 0) -> None:
        header, at = _string(data, at), 0
        while at < len(header):
            field = _string(header, at)
            name, _, self[name] = field.partition(b"=")
            at += 4 + len(field)

    def __missing__(self, name: bytes) -> bytes:
        raise Damaged(f"a record has no {name!r}")

    def numbers(self, form: str, *names: bytes) -> tuple[int, ...]:
        """The values of some fields, unpacked together."""
        with damage(struct.error):
            return struct.unpack(form, b"".join(self[name] for name in names))

    def text(self, name: bytes) -> str:
        """A field as text."""
        with damage(UnicodeDecodeError):
            return self[name].decode()


class Ros1File(BlockFile):
    """Each chunk is a block."""

    ros1, magic = True, b"#ROSBAG V2.0\n"

    def read(self, block: Block) -> tuple[Array, Array]:
        data, table = self._chunk(block.position)
        return data, table[table[:, CHANNEL] >= 0]

    def read_index(self) -> None:
        position, topics, chunks = self._header(len(self.magic))[0].numbers(
            "<QII", b"index_pos", b"conn_count", b"chunk_count"
        )
        if not position:
            raise Damaged("the bag was never closed")
        for _ in range(topics + chunks):
            fields, head, length = self._header(position)
            if fields[b"op"] == CHUNK_INFO:
                at, s0, ns0, s1, ns1 = fields.numbers("<Q4I", b"chunk_pos", b"start_time", b"end_time")
                with damage(struct.error):
                    counts = dict(struct.iter_unpack("<II", self.part(position + head, length)))
                times_us = s0 * 10**6 + ns0 // 1000, s1 * 10**6 + ns1 // 1000
                self.blocks.append(Block(at, 0, *times_us, counts, sum(counts.values())))
            elif fields[b"op"] == CONNECTION:
                self._define(self.part(position, head + length))
            position += head + length
        if (len(self.topics), len(self.blocks)) != (topics, chunks):
            raise Damaged("the index is incomplete")

    def scan(self) -> None:
        for position in self._chunk_positions():
            with suppress(Damaged):  # the file is known to be cut, and the next chunk may be whole
                data, table = self._chunk(position)
                for start, end in table[table[:, CHANNEL] < 0, START:]:
                    self._define(data[start:end].tobytes())
                self.add_block(position, 0, table[table[:, CHANNEL] >= 0])

    def _chunk_positions(self) -> Iterator[int]:
        position = len(self.magic)
        while position < self.size:
            fields, head, length = self._header(position)
            if fields[b"op"] == CHUNK:
                yield position
            position += head + length

    def _header(self, position: int) -> tuple[Fields, int, int]:
        """A record's fields, and the lengths of its head and its body."""
        head = self.part(position, MAX_HEADER_BYTES)
        fields, end = Fields(head), 8 + int.from_bytes(head[:4], "little")
        length = int.from_bytes(head[end - 4 : end], "little")
        never_closed = fields[b"op"] == CHUNK and not length
        return fields, end, max(self.size - position - end, 0) if never_closed else length

    def _chunk(self, position: int) -> tuple[Array, Array]:
        """Its bytes and the table of its whole records. Those that are not messages have the channel -1."""
        fields, head, length = self._header(position)
        data = np.frombuffer(decompress(self.part(position + head, length), fields.text(b"compression")), np.uint8)
        return data, _find_records(data)

    def _define(self, record: bytes) -> None:
        fields = Fields(record)
        if fields[b"op"] == CONNECTION:
            package, _, name = Fields(record, 4 + len(_string(record, 0))).text(b"type").partition("/")
            self.topics[fields.numbers("<I", b"conn")[0]] = fields.text(b"topic"), f"{package}/msg/{name}"


def _string(data: bytes, at: int) -> bytes:
    end = at + 4 + int.from_bytes(data[at : at + 4], "little")
    if end > len(data):
        raise Damaged("a record is cut short")
    return data[at + 4 : end]


@kernel
def _find_records(data: Array) -> Array:
    """The table of the whole records in `data`. Those that are not messages span the whole record."""
    table, n, at = np.empty((256, 4), np.int64), 0, 0
    while True:
        channel, t_us, is_message = -1, 0, False
        field, start = at + 4, at + 8 + number_at(data, at, 4)
        end = start + number_at(data, start - 4, 4)
        if end > len(data) or start == at + 8:
            return table[:n]
        while field < start - 4:
            name = number_at(data, field + 4, 5)
            if name & 0xFFFFFFFF == 0x023D706F:  # "op=" and 2
                is_message = True
            elif name == 0x3D6E6E6F63:  # "conn="
                channel = number_at(data, field + 9, 4)
            elif name == 0x3D656D6974:  # "time="
                t_us = number_at(data, field + 9, 4) * 1_000_000 + number_at(data, field + 13, 4) // 1000
            field += 4 + number_at(data, field, 4)
        if n == len(table):
            table = np.concatenate((table, table))
        table[n, CHANNEL], table[n, START] = (channel, start) if is_message else (-1, at)
        table[n, TIME_US], table[n, END] = t_us, end
        n, at = n + 1, end
