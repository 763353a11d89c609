"""Grey frames from serialised `sensor_msgs/Image` messages, and their way into a recording's chunks."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import cv2
import numpy as np

from esvo_py.data import Chunk, Grey
from esvo_py.errors import RecordingError

BYTES = {"mono8": 1, "8UC1": 1, "rgb8": 3, "bgr8": 3}  # of a pixel, by encoding
MOST_PER_CHUNK = 8  # frames on another clock than the events must not all be read at once


def decode_grey(raw: bytes, side: int, ros1: bool = False) -> Grey:
    """A colour DAVIS's frame is turned grey."""

    def after(at: int) -> int:
        return at if ros1 else at + -at % 4

    try:
        sec, nsec, length = struct.unpack_from("<III", raw, 4)
        height, width, name_length = struct.unpack_from("<III", raw, at := after(16 + length))
        encoding = raw[at + 12 : at + 12 + name_length].rstrip(b"\0").decode(errors="replace")[:20]
        if encoding not in BYTES:
            raise RecordingError(f"frames are {encoding!r}; expected {', '.join(BYTES)}, or give --no-frames")
        (step,) = struct.unpack_from("<I", raw, at := after(at + 13 + name_length))
        rows = np.frombuffer(raw, np.uint8, height * step, at + 8).reshape(height, step)
        image = rows[:, : width * BYTES[encoding]].reshape(height, width, -1)
    except (struct.error, ValueError, OverflowError):
        raise RecordingError(
            f"a message of {len(raw)} bytes is not a whole sensor_msgs/Image; give --no-frames"
        ) from None
    grey = image[..., 0].copy() if BYTES[encoding] == 1 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return Grey(sec * 1_000_000 + nsec // 1000, side, grey)


def with_grey(chunks: Iterator[Chunk], streams: Sequence[Iterator[Grey]], from_us: int) -> Iterator[Chunk]:
    """Gives each chunk the frames that are stamped before its end."""
    heads = [next(stream, None) for stream in streams]

    def due(k: int, until_us: int) -> Iterator[Grey]:
        while (head := heads[k]) and head.t_us < until_us:
            heads[k] = next(streams[k], None)
            if head.t_us >= from_us or heads[k] is None:
                yield head

    for chunk in chunks:
        frames = (frame for k in range(len(streams)) for frame in islice(due(k, chunk.until_us), MOST_PER_CHUNK))
        yield replace(chunk, grey=tuple(frames))
