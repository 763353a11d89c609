"""The nodes' own messages: dataclasses inside a `std_msgs/UInt8MultiArray`, so that no message package is needed.

The bytes are a JSON outline followed by the arrays. Only the classes and array types listed here can come out.
"""

import json
import struct
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from esvo_py.data import (
    EDGE,
    IMU,
    Array,
    EdgeMap,
    Frame,
    Grey,
    ImuEstimate,
    Keyframe,
    Motion,
    Quality,
    Revision,
    Slice,
    State,
)
from esvo_py.errors import RecordingError
from esvo_py.rig import Camera, Rig


@dataclass(frozen=True)
class Setup:
    """What `time_surface` tells the other nodes, so that only its host needs the calibration."""

    rig: Rig
    T_base_left: Array
    map_frame: str
    odom_frame: str
    base_frame: str
    left_frame: str
    rect_frame: str


@dataclass(frozen=True)
class Parcel:
    """A slice, a frame, a frame's motions or a map, with what the graph needs to know about it."""

    run: int  # counts resets and jumps back in time; parcels of different runs do not belong together
    t_us: int
    content: Any
    stamp_ns: int = 0  # t_us on ROS time
    arrivals_ns: tuple[int, ...] = ()  # by the system clock: a slice's packets, and last the one that closed it
    resets: int = 0  # how many of the runs so far began with the service `reset`


@dataclass(frozen=True)
class Anchor:
    """Where odometry stands. The mapper keeps a copy, so that a restarted tracker goes on from there."""

    T_odom_left: Array
    T_world_odom: Array
    epoch: int  # of the last pose; 0 before the first
    T_zeroed_odom: Array  # into the odom frame that is published, which the service `zero_odometry` moves
    reset_count: int  # how often odometry has been zeroed or has started afresh
    covariance: Array | None = None  # (6, 6) of the last pose


CLASSES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        Setup,
        Parcel,
        Anchor,
        Rig,
        Camera,
        Slice,
        Frame,
        Grey,
        Motion,
        Quality,
        EdgeMap,
        ImuEstimate,
        Keyframe,
        Revision,
    )
}
FIELDS = {cls: [spec.name for spec in fields(cls)] for cls in CLASSES.values()}
STATE_FIELDS = {cls: [place for place, spec in enumerate(fields(cls)) if spec.type is State] for cls in FIELDS}
DTYPES = [IMU, EDGE, *map(np.dtype, ("?", "i1", "u1", "<i2", "<u2", "<i4", "<i8", "<f4", "<f8"))]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
HEAD = struct.Struct("<4s8xII")  # CDR's marker, an empty layout, the size of all that follows, the outline's size
ALIGNMENT = 8  # bytes, of each array


def pack(value: Any) -> bytes:
    """The serialised message for a listed class, an array, a plain value or a sequence of these."""
    blocks: list[Any] = []

    def outline_of(item: Any) -> Any:
        """JSON's encoder, which is compiled, does the walking, and asks only about what it does not know."""
        if isinstance(item, np.ndarray):
            blocks.extend((np.ascontiguousarray(item), bytes(-item.nbytes % ALIGNMENT)))
            return {"array": (DTYPE_CODES[item.dtype], item.shape)}
        if isinstance(item, np.generic):
            return item.item()
        return {type(item).__name__: [getattr(item, name) for name in FIELDS[type(item)]]}

    outline = json.JSONEncoder(default=outline_of, check_circular=False, separators=(",", ":")).encode(value).encode()
    outline += b" " * (-(HEAD.size + len(outline)) % ALIGNMENT)
    size = 4 + len(outline) + sum(block.nbytes + len(padding) for block, padding in zip(blocks[::2], blocks[1::2]))
    return b"".join((HEAD.pack(b"\0\1\0\0", size, len(outline)), outline, *blocks))


def unpack(raw: bytes) -> Any:
    """The inverse of `pack`. A sequence that is a field of a class comes back as a tuple, and any other as a list."""
    buffer, offset = bytearray(raw), 0  # numba would compile every kernel again for read-only arrays

    def build(pairs: list[tuple[str, Any]]) -> Any:
        nonlocal offset
        ((kind, parts),) = pairs
        if kind == "array":
            array: Array = np.ndarray(parts[1], DTYPES[parts[0]], buffer, offset)
            offset += array.nbytes + -array.nbytes % ALIGNMENT
            return array
        cls = CLASSES[kind]
        for place in STATE_FIELDS[cls]:
            parts[place] = State(parts[place])
        return cls(*[tuple(part) if type(part) is list else part for part in parts])

    try:
        offset = HEAD.size + HEAD.unpack_from(raw)[2]
        return json.JSONDecoder(object_pairs_hook=build).decode(raw[HEAD.size : offset].decode())
    except (ValueError, TypeError, LookupError, RecursionError, struct.error) as error:
        raise RecordingError("a message on an internal topic is unreadable; run one version on all hosts") from error
