"""Serialised ROS messages to arrays, with no Python object per event. Bags and live nodes share these decoders."""

import struct

import numpy as np

from esvo_py.data import EVENT, IMU, Array
from esvo_py.errors import RecordingError
from esvo_py.io import encodings
from esvo_py.io.encodings import CDR_LEAD, MAX_MESSAGE_BYTES, PACKET
from esvo_py.numerics.jit import inline, kernel
from esvo_py.rig import MAX_SIDE_PX
from esvo_py.sync.clock import SEPARATE_US

ARRAY, ENCODED, CLOUD = range(3)
CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
LAYOUTS = {
    "event_camera_msgs/msg/EventPacket": ENCODED,
    "event_array_msgs/msg/EventArray": ENCODED,
    "dvs_msgs/msg/EventArray": ARRAY,
    "prophesee_event_msgs/msg/EventArray": ARRAY,
    "dv_ros_msgs/msg/EventArray": ARRAY,
    "dv_ros2_msgs/msg/EventArray": ARRAY,
    CLOUD_TYPE: CLOUD,
}
EVENT_TYPES = tuple(LAYOUTS)
PACKET_ENCODINGS = ("evt3", "libcaer", "libcaer_cmp", "mono")

# Our own packets are PointCloud2 with one 8-byte field. The first three points hold a mark, the sensor's size, the
# sequence number and the time base; the rest are events in the "mono" encoding.
CLOUD_HEAD = struct.Struct("<4s II I4s II I I8s IB3xI B3x III")
CLOUD_PREAMBLE = struct.Struct("<IHHQq")
CLOUD_DATA_AT, CLOUD_EVENTS_AT = CLOUD_HEAD.size, CLOUD_HEAD.size + CLOUD_PREAMBLE.size
CLOUD_MARK = int.from_bytes(b"esvo", "little")
IMU_VALUES = struct.Struct("<104x 3d 72x 3d")  # skips the orientation and the covariances


class EventDecoder:
    """Decodes the event messages of one camera, in the order in which they were sent."""

    def __init__(self, type_name: str, ros1: bool = False) -> None:
        if type_name not in LAYOUTS:
            raise RecordingError(f"{type_name} is not an event message; expected one of {', '.join(EVENT_TYPES)}")
        self.size: tuple[int, int] | None = None  # width, height
        self.stamp_us = 0  # of the last header
        self.lost_packets = 0
        self.damaged_packets = 0
        self._type_name, self._layout, self._ros1 = type_name, LAYOUTS[type_name], ros1
        self._encoding = "mono" if self._layout == CLOUD else "ros1_array" if ros1 else "cdr_array"
        self._state, self._seq, self._skipped = encodings.new_state(), -1, False

    def skip(self) -> None:
        """Says that the packets before the next ones are left out on purpose."""
        self._skipped = True

    def decode(self, raw: bytes) -> Array:
        """The EVENT records of one serialised message, as sent: neither sorted nor checked against the size."""
        damaged = self.damaged_packets
        events = self.decode_many(np.frombuffer(bytes(raw), np.uint8), np.array([[0, len(raw)]]))
        if self.damaged_packets > damaged:
            raise RecordingError(
                f"a message of {len(raw)} bytes is not a whole little-endian {self._type_name} of events "
                f"within {MAX_MESSAGE_BYTES >> 20} MiB; check what publishes it"
            )
        return events

    def host_stamp_us(self, events: Array) -> int | None:
        """The last header's stamp if it is by the computer's clock. Most drivers of event arrays copy an event's."""
        if not len(events) or not self.stamp_us or self._layout == CLOUD:
            return None
        is_host = self._layout == ENCODED or abs(self.stamp_us - int(events["t"][-1])) > SEPARATE_US
        return self.stamp_us if is_host else None

    def decode_many(self, data: Array, spans: Array) -> Array:
        """The events of the messages at `spans` (n, 2: start, end) of `data`. Damaged ones are counted and skipped."""
        packets = np.zeros(len(spans), PACKET)
        whole, lost, self._seq = _read_headers(data, spans, self._layout, self._ros1, self._seq, packets)
        self.damaged_packets += len(spans) - whole
        if not whole:
            return np.empty(0, EVENT)
        if self._skipped:
            packets["after_loss"][0], lost, self._skipped = True, 0, False
        self.lost_packets += lost
        _, _, self.stamp_us, _, _, _, width, height, name = packets[whole - 1].item()
        if max(width, height) > MAX_SIDE_PX:
            raise RecordingError(
                f"a message says that the sensor is {width}x{height}; the limit is {MAX_SIDE_PX} a side"
            )
        if width and height:
            self.size = width, height
        if self._layout == ENCODED:
            text = data[name + 4 : name + 4 + min(int(data[name]), 32)].tobytes()
            self._encoding = text.rstrip(b"\0").decode(errors="replace")
            if self._encoding not in PACKET_ENCODINGS:
                raise RecordingError(
                    f"events are encoded as {self._encoding!r}; set the driver to one of {', '.join(PACKET_ENCODINGS)}"
                )
        return encodings.decode(self._encoding, data, packets[:whole], self._state)


def encode_events(events: Array, size: tuple[int, int], t_us: int, seq: int, times: int = 1) -> bytes:
    """A serialised PointCloud2, stamped `t_us`, of events in time order that span under 4 s, each `times` over."""
    base_us = int(events["t"][0]) if len(events) else 0
    words = np.empty(len(events), np.int64)
    if not _pack(events, base_us, words):
        raise RecordingError("the events of one packet must be in time order and span under 4 s; send smaller packets")
    words = words.repeat(times) if times > 1 else words
    points, (sec, us) = len(words) + CLOUD_PREAMBLE.size // 8, divmod(t_us, 1_000_000)
    header, field = (b"\0\1\0\0", sec, us * 1000, 4, b"dvs"), (1, 6, b"event", 0, 2, 8)
    head = CLOUD_HEAD.pack(*header, 1, points, *field, 0, 8, 8 * points, 8 * points)
    return b"".join((head, CLOUD_PREAMBLE.pack(CLOUD_MARK, *size, seq, base_us * 1000), words.data, b"\1"))


def decode_imu(raw: bytes, ros1: bool = False) -> Array:
    """One IMU record from a serialised sensor_msgs/Imu."""
    return np.array([imu_fields(raw, ros1)], IMU)


def imu_fields(raw: bytes, ros1: bool) -> tuple:
    """The same as a tuple, of which many can become one array."""
    try:
        sec, nsec, frame_length = struct.unpack_from("<III", raw, 4)
        values = IMU_VALUES.unpack_from(raw, 16 + frame_length + (0 if ros1 else -(12 + frame_length) % 8))
    except struct.error:
        raise RecordingError(
            f"a message of {len(raw)} bytes is not a whole sensor_msgs/Imu; check its source"
        ) from None
    return sec * 1_000_000 + nsec // 1000, values[:3], values[3:]


@kernel
def number_at(data: Array, at: int, width: int) -> int:
    """A little-endian integer; bytes past the end count as zero."""
    value = 0
    for i in range(min(width, len(data) - at)):
        value |= int(np.int64(data[at + i])) << 8 * i
    return value


@inline
def _aligned(at: int, width: int, ros1: bool) -> int:
    """CDR aligns from the end of its 4-byte prefix; ROS 1 does not align."""
    return at if ros1 else at + (4 - at) % width


@kernel
def _read_headers(data: Array, spans: Array, layout: int, ros1: bool, seq: int, packets: Array) -> tuple[int, int, int]:
    """Fills `packets` from the whole messages. Returns their number, the number lost and the last sequence number."""
    n = lost = 0
    for i in range(len(spans)):
        message, packet = data[spans[i, 0] : spans[i, 1]], packets[n]
        valid = len(message) <= MAX_MESSAGE_BYTES and (ros1 or number_at(message, 0, 2) == 0x100)
        packet.stamp_us = number_at(message, 4, 4) * 1_000_000 + number_at(message, 8, 4) // 1000
        at = _aligned(16 + number_at(message, 12, 4), 4, ros1)
        packet.height, packet.width = number_at(message, at, 4), number_at(message, at + 4, 4)
        if layout == ARRAY:
            count = number_at(message, at + 8, 4)
            packet.seq = number_at(message, 0, 4) if ros1 else 0
            start, length = (at + 12, 13 * count) if ros1 else (at + 12 - CDR_LEAD, 16 * count)
            valid &= at + 12 <= len(message)
        elif layout == ENCODED:
            at = _aligned(at + 8, 8, ros1)
            packet.seq, packet.base_ns = number_at(message, at, 8), number_at(message, at + 8, 8)
            packet.name = spans[i, 0] + at + 16
            at += 20 + number_at(message, at + 16, 4)
            valid &= number_at(message, at, 1) == 0  # is_bigendian
            start = _aligned(at + 1, 4, ros1) + 4
            length = number_at(message, start - 4, 4)
        else:
            at, start = CLOUD_DATA_AT, CLOUD_EVENTS_AT
            packet.width, packet.height = number_at(message, at + 4, 2), number_at(message, at + 6, 2)
            packet.seq, packet.base_ns = number_at(message, at + 8, 8), number_at(message, at + 16, 8)
            length = number_at(message, at - 4, 4) - (start - at)
            valid &= number_at(message, at, 4) == CLOUD_MARK and length >= 0
        if valid and 0 <= len(message) - start - length < 8:  # more than padding after the events: a wrong count
            packet.start, packet.end = spans[i, 0] + start, spans[i, 0] + start + length
            missing = max(packet.seq - seq - 1, 0) if seq >= 0 else 0
            packet.after_loss = missing > 0
            n, lost, seq = n + 1, lost + missing, packet.seq
    return n, lost, seq


@kernel
def _pack(events: Array, base_us: int, words: Array) -> bool:
    """Writes the "mono" encoding. Returns whether every time fitted."""
    overflow = 0
    for i in range(len(events)):
        event = events[i]
        dt_ns = (event.t - base_us) * 1000
        overflow |= dt_ns >> 32
        words[i] = dt_ns | np.int64(event.x) << 32 | np.int64(event.y & 0x7FFF) << 48 | np.int64(event.p) << 63
    return overflow == 0
