"""What the reader of each format hands to `Recording`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from esvo_py.data import Array, Finding
from esvo_py.rig import Rig


@dataclass
class Stream:
    """One sensor's records, as stored: they are checked and put in order later."""

    name: str
    read: Callable[[int], Iterator[Array]]  # batches of EVENT or IMU; may leave out that many µs at the start
    duration_us: int = 0  # as well as it is known without reading everything
    size: tuple[int, int] | None = None
    host_offset_us: int | None = None  # when the computer received the first events, less their own stamp


@dataclass
class Source:
    """The content of a recording."""

    cameras: list[Stream]  # left first
    imu: Stream | None = None
    rig: Callable[[], Rig | None] = lambda: None
    truth: Callable[[], Array | None] = lambda: None  # TUM rows of the left event camera
    findings: dict[str, Finding] = field(default_factory=dict)  # by subject; a reader may add to them as it reads
