"""iniVation's AEDAT4, through the `aedat` library."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import aedat
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.io.columns import to_events, to_imu
from esvo_py.io.source import Source, Stream

STANDARD_GRAVITY = 9.80665


def open_aedat4(path: Path, stack: ExitStack) -> Source:
    """Of two cameras, the one recorded first is taken as the left. The library cannot seek."""
    try:
        streams = sorted(aedat.Decoder(path).id_to_stream().items())
    except RuntimeError as error:
        raise RecordingError(f"{path} is not a readable AEDAT4 file ({error}); convert older AEDAT with DV") from None
    source = Source([])

    def read(stream_id: int, skip_us: int) -> Iterator[Array]:
        try:
            for packet in aedat.Decoder(path):
                if packet["stream_id"] == stream_id:
                    yield _events(packet["events"]) if "events" in packet else _imu(packet["imus"])
        except RuntimeError:
            source.report_cut(path)

    for stream_id, about in streams:
        stream = Stream(f"{path.name} (stream {stream_id})", partial(read, stream_id))
        if about["type"] == "events":
            stream.size = about["width"], about["height"]
            source.cameras.append(stream)
        elif about["type"] == "imus" and not source.imu:
            source.imu = stream
    return source


def _events(records: Array) -> Array:
    return to_events(records["t"], records["x"], records["y"], records["on"])


def _imu(records: Array) -> Array:
    """The file has degrees a second, and g."""
    gyro, accel = (
        np.column_stack([records[f"{name}_{axis}"] for axis in "xyz"]) for name in ("gyroscope", "accelerometer")
    )
    return to_imu(records["t"], np.radians(gyro, dtype=float), STANDARD_GRAVITY * accel.astype(float))
