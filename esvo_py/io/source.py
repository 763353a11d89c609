"""What the reader of each format hands to `Recording`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from esvo_py.data import Array, Finding, Grey
from esvo_py.rig import Rig
from esvo_py.sync.synchroniser import Batch


@dataclass
class Stream:
    """One sensor's records, as stored: they are checked and put in order later."""

    name: str
    read: Callable[[int], Iterator[Batch]]  # may leave out that many µs at the start
    duration_us: int = 0  # as well as it is known without reading everything
    size: tuple[int, int] | None = None
    host_offset_us: int | None = None  # the first packets' header stamps, less their events' own time
    is_steady: Callable[[], bool] = lambda: True  # whether its clock seems never to restart, so that it can seek


@dataclass
class Source:
    """The content of a recording."""

    cameras: list[Stream]  # left first
    imu: Stream | None = None
    grey: list[Callable[[int], Iterator[Grey]]] = field(default_factory=list)  # read as a Stream is
    rig: Callable[[], Rig | None] = lambda: None
    truth: Callable[[], Array | None] = lambda: None  # TUM rows of the left event camera
    truth_doubt: str = ""  # set by `truth` if its poses are of some other body than the left camera, or may be
    rig_name: str = "the recording's own calibration"  # where `rig` finds it
    rig_beside: Callable[[], tuple[Rig, Path] | None] = lambda: None  # the calibration in a file nearby
    findings: dict[str, Finding] = field(default_factory=dict)  # by subject; a reader may add to them as it reads

    def add_right(self, other: "Source") -> None:
        """Takes the camera of a second file."""
        self.cameras += other.cameras
        self.share_findings(other)
        if len({camera.name for camera in self.cameras}) == 1:
            for camera, side in zip(self.cameras, ("left", "right")):
                camera.name += f" ({side})"

    def share_findings(self, other: "Source") -> None:
        """Makes what another source finds, now and later, part of this one's findings."""
        self.findings.update(other.findings)
        other.findings = self.findings

    def report(self, kind: str, subject: str, message: str) -> None:
        """Notes a finding, in place of an earlier one of this kind about this subject."""
        self.findings[f"{kind} {subject}"] = Finding(kind, message)

    def report_cut(self, path: Path) -> None:
        """Notes that a file ends early or has a part that cannot be read."""
        message = f"{path.name} is cut short or damaged, so only what is whole is used; copy it again if you can"
        self.report("cut", path.name, message)
