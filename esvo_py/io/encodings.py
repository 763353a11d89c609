"""Kernels that turn each wire encoding of events into EVENT records.

Each takes `data` (read-only bytes), `packets` (PACKET records that say where the payloads lie), the `state` that
carries over between packets, and `out`, which has room for `capacity` events. It returns the number written.
"""

from typing import Any

import numpy as np

from esvo_py.data import EVENT, Array
from esvo_py.errors import RecordingError
from esvo_py.numerics.jit import inline, kernel

MAX_MESSAGE_BYTES = 256 << 20
MAX_MESSAGE_EVENTS = 20_000_000

# `start`, `end` and `name` (of the encoding) are byte offsets.
# `after_loss` says that packets are missing before this one.
PACKET = np.dtype(
    [(name, "<i8") for name in ("start", "end", "stamp_us", "base_ns", "after_loss", "seq", "width", "height", "name")]
)
STATE = np.dtype([(name, "<i8") for name in ("high", "low", "known", "line", "base", "polarity", "stamp_us")])
NOTHING_KNOWN, HIGH_STALE, HIGH_KNOWN, TIME_KNOWN = range(4)  # values of STATE's `known`
NOWHERE = 0xFFFF  # a coordinate outside every sensor

_FIELDS = {"names": ["x", "y", "sec", "nsec", "p"], "formats": ["<u2", "<u2", "<u4", "<u4", "u1"]}
ROS1_EVENT = np.dtype({**_FIELDS, "offsets": [0, 2, 4, 8, 12], "itemsize": 13})  # type: ignore[call-overload]
# CDR aligns every field, so records repeat every 16 bytes from CDR_LEAD bytes before the array, except that the
# first event's x and y lie at the very start of the array.
CDR_EVENT = np.dtype({**_FIELDS, "offsets": [1, 3, 7, 11, 15], "itemsize": 16})  # type: ignore[call-overload]
CDR_LEAD = 3
BITS_SET = np.array([mask.bit_count() for mask in range(4096)], np.uint8)


def new_state() -> Array:
    """The state of a decoder that has seen nothing."""
    return np.zeros(1, STATE)


@inline
def _put(out: Array, n: int, t: Any, x: Any, y: Any, p: Any) -> int:
    event = out[np.uint64(n)]  # unsigned, which spares the test for a negative index
    event.t, event.x, event.y, event.p = t, x, y, p
    return n + 1


@inline
def _whole(data: Array, start: int, end: int, width: int) -> Array:
    return data[start : end - (end - start) % width]


@inline
def _put_stamped(records: Array, out: Array, n: int) -> int:
    for i in range(len(records)):
        record = records[i]
        t = np.int64(record.sec) * 1_000_000 + np.int64(np.uint64(record.nsec) // np.uint64(1000))
        n = _put(out, n, t, record.x, record.y, record.p != 0)
    return n


@kernel
def ros1_array(data: Array, packets: Array, state: Array, out: Array) -> int:
    """The events of ROS 1 EventArray messages."""
    n = 0
    for packet in packets:
        n = _put_stamped(data[packet.start : packet.end].view(ROS1_EVENT), out, n)
    return n


@kernel
def cdr_array(data: Array, packets: Array, state: Array, out: Array) -> int:
    """The events of ROS 2 EventArray messages."""
    n = 0
    for packet in packets:
        if packet.end > packet.start:
            first, corner = n, data[packet.start + CDR_LEAD : packet.start + CDR_LEAD + 4].view(np.uint16)
            n = _put_stamped(data[packet.start : packet.end].view(CDR_EVENT), out, n)
            out[first].x, out[first].y = corner[0], corner[1]
    return n


@kernel
def mono(data: Array, packets: Array, state: Array, out: Array) -> int:
    """64 bits an event: nanoseconds after the packet's base, x, y and polarity."""
    n = 0
    for packet in packets:
        words = _whole(data, packet.start, packet.end, 8).view(np.int64)
        base_us, rest_ns = divmod(packet.base_ns, 1000)
        for i in range(len(words)):
            word = words[i]
            t = base_us + np.int64(np.uint64(rest_ns + (word & 0xFFFFFFFF)) // np.uint64(1000))
            n = _put(out, n, t, word >> 32 & 0xFFFF, word >> 48 & 0x7FFF, word >> 63 & 1)
    return n


@kernel
def libcaer(data: Array, packets: Array, state: Array, out: Array) -> int:
    """libcaer's polarity events. Their 31-bit clock may wrap inside a packet; the base holds earlier wraps."""
    n = 0
    for packet in packets:
        words = _whole(data, packet.start, packet.end, 8).view(np.int64)
        base_us = packet.base_ns // 1000
        for i in range(len(words)):
            word = words[i]
            wrap = 1 << 31 if word >> 32 < (words[0] >> 32) - (1 << 30) else 0
            n = _put(out, n, base_us + wrap + (word >> 32), word >> 17 & 0x7FFF, word >> 2 & 0x7FFF, word >> 1 & 1)
    return n


@kernel
def libcaer_cmp(data: Array, packets: Array, state: Array, out: Array) -> int:
    """libcaer_driver's 16-bit words, whose vectors run down a column."""
    n, s = 0, state[0]
    for packet in packets:
        base_us, high, low = packet.base_ns // 1000, 0, 0
        for word in _whole(data, packet.start, packet.end, 2).view(np.uint16):
            code, value = np.int64(word) >> 12, np.int64(word) & 0xFFF
            if code == 3:
                n = _put(out, n, base_us + high + low, s.line, value & 0x7FF, value >> 11)
            elif code == 2:
                s.line = value & 0x7FF
            elif code == 1:
                low = int(value)
            elif code == 0:
                high = int(value) << 12
            elif code == 4:
                s.base, s.polarity = value & 0x7FF, value >> 11
            elif code == 5:
                for bit in range(8):
                    if value >> bit & 1:
                        n = _put(out, n, base_us + high + low, s.line, min(s.base + bit, NOWHERE), s.polarity)
                s.base += 8
    return n


@inline
def _unwrap(near: int, value: Any, bits: int) -> int:
    """The number closest to `near` that ends in these bits: a small step back is no wrap."""
    half = 1 << (bits - 1)
    return near + ((value - near + half) & (2 * half - 1)) - half


@kernel
def evt3(data: Array, packets: Array, state: Array, out: Array) -> int:
    """Prophesee's EVT 3.0. Its clock wraps every 16.8 s; across lost packets the header stamps count the wraps."""
    n, s = 0, state[0]
    high, low, known, y, base, polarity = s.high, s.low, s.known, s.line, s.base, s.polarity
    for packet in packets:
        if packet.after_loss and known != NOTHING_KNOWN:
            high += (packet.stamp_us - s.stamp_us) >> 12
            known, y, base = HIGH_STALE, NOWHERE, NOWHERE
        s.stamp_us = packet.stamp_us
        for word in _whole(data, packet.start, packet.end, 2).view(np.uint16):
            code, value = np.int64(word) >> 12, np.int64(word) & 0xFFF
            if code == 2:
                if known == TIME_KNOWN:
                    n = _put(out, n, high << 12 | low, value & 0x7FF, y, value >> 11)
            elif code == 0:
                y = value & 0x7FF
            elif code == 3:
                base, polarity = value & 0x7FF, value >> 11
            elif code == 4 or code == 5:
                mask, x = value if code == 4 else value & 0xFF, base
                while mask and known == TIME_KNOWN:
                    if mask & 1:
                        n = _put(out, n, high << 12 | low, min(x, NOWHERE), y, polarity)
                    mask, x = mask >> 1, x + 1
                base += 12 if code == 4 else 8
            elif code == 6:
                low, known = value, TIME_KNOWN if known >= HIGH_KNOWN else known
            elif code == 8:
                high = value if known == NOTHING_KNOWN else _unwrap(high, value, 12)
                known = max(known, HIGH_KNOWN)
    s.high, s.low, s.known, s.line, s.base, s.polarity = high, low, known, y, base, polarity
    return n


@kernel
def evt2(data: Array, packets: Array, state: Array, out: Array) -> int:
    """Prophesee's EVT 2.0: 32 bits an event, holding the last 6 bits of its time."""
    n, s = 0, state[0]
    for packet in packets:
        for word in _whole(data, packet.start, packet.end, 4).view(np.uint32):
            code, value = np.int64(word) >> 28, np.int64(word) & 0xFFFFFFF
            if code <= 1 and s.known == TIME_KNOWN:
                n = _put(out, n, s.high << 6 | value >> 22, value >> 11 & 0x7FF, value & 0x7FF, code)
            elif code == 8:
                s.high = value if s.known == NOTHING_KNOWN else _unwrap(s.high, value, 28)
                s.known = TIME_KNOWN
    return n


@kernel
def evt21(data: Array, packets: Array, state: Array, out: Array) -> int:
    """Prophesee's EVT 2.1: a word as in EVT 2.0, after a mask of the 32 pixels from its x on."""
    n, s = 0, state[0]
    for packet in packets:
        for mask, word in _whole(data, packet.start, packet.end, 8).view(np.uint32).reshape(-1, 2):
            code, value = np.int64(word) >> 28, np.int64(word) & 0xFFFFFFF
            if code <= 1 and s.known == TIME_KNOWN:
                for bit in range(32):
                    if np.int64(mask) >> bit & 1:
                        n = _put(out, n, s.high << 6 | value >> 22, (value >> 11 & 0x7FF) + bit, value & 0x7FF, code)
            elif code == 8:
                s.high = value if s.known == NOTHING_KNOWN else _unwrap(s.high, value, 28)
                s.known = TIME_KNOWN
    return n


@kernel
def dat(data: Array, packets: Array, state: Array, out: Array) -> int:
    """Prophesee's DAT: 32 bits of time, 14 of x, 14 of y, then polarity."""
    n, s = 0, state[0]
    for packet in packets:
        for word in _whole(data, packet.start, packet.end, 8).view(np.int64):
            s.high = word & 0xFFFFFFFF if s.known == NOTHING_KNOWN else _unwrap(s.high, word & 0xFFFFFFFF, 32)
            s.known = TIME_KNOWN
            n = _put(out, n, s.high, word >> 32 & 0x3FFF, word >> 46 & 0x3FFF, word >> 60 & 1)
    return n


@kernel
def capacity(data: Array, packets: Array, width: int) -> int:
    """The most events that payloads of `width` bytes a record can hold. Only 16-bit words can be vectors."""
    n = 0
    for packet in packets:
        n += (packet.end - packet.start) // width
        if width == 2:
            for word in _whole(data, packet.start, packet.end, 2).view(np.uint16):
                n += BITS_SET[word & 0xFFF] * (word >> 13 == 2)
    return n


# Name: kernel, bytes a record.
ENCODINGS = {
    "ros1_array": (ros1_array, ROS1_EVENT.itemsize),
    "cdr_array": (cdr_array, CDR_EVENT.itemsize),
    "mono": (mono, 8),
    "libcaer": (libcaer, 8),
    "libcaer_cmp": (libcaer_cmp, 2),
    "evt3": (evt3, 2),
    "evt2": (evt2, 4),
    "evt21": (evt21, 8),
    "dat": (dat, 8),
}


def decode(encoding: str, data: Array, packets: Array, state: Array) -> Array:
    """The events of some packets of one encoding."""
    function, width = ENCODINGS[encoding]
    room = capacity(data, packets, width) * (32 if encoding == "evt21" else 1)  # pages that stay unwritten cost nothing
    if room > MAX_MESSAGE_EVENTS:
        raise RecordingError(f"a message holds over {MAX_MESSAGE_EVENTS} events; make the driver send smaller ones")
    out = np.empty(room, EVENT)
    return out[: function(data, packets, state, out)]
