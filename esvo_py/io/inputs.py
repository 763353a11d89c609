"""What a run on a recording needs besides the events: the calibration, and any poses that are given."""

from pathlib import Path
from typing import Literal

from esvo_py.errors import CalibrationError, RecordingError, SettingsError
from esvo_py.io.calibration import load_rig
from esvo_py.io.recording import Recording
from esvo_py.io.results import read_poses
from esvo_py.rig import Rig
from esvo_py.settings import LIVE_POSES
from esvo_py.tracking.given import GivenPoses


def check_cameras(recording: Recording, mono: bool = False) -> None:
    """Refuses a recording with too few cameras."""
    if len(recording.sizes) < (1 if mono else 2):
        found = f"one camera only ({recording.names[0]})" if recording.names else "no camera"
        raise RecordingError(f"the recording has events from {found}; stereo needs two, so give the other with --right")


def rig_for(recording: Recording, calibration: Path | None, mono: bool = False) -> Rig:
    """The calibration to use, checked against the recording, which learns its sensors' sizes from it."""
    check_cameras(recording, mono)
    rig = load_rig(calibration, recording.sizes[0], recording.names) if calibration else recording.rig()
    if rig is None:
        raise CalibrationError("there is no stereo calibration in or beside the recording; give one with --calibration")
    recording.calibrate(rig)
    return rig


def rig_source(recording: Recording, calibration: Path | None) -> str:
    """Which calibration `rig_for` chose, for the summary."""
    return str(calibration or recording.rig_source)


def poses_for(recording: Recording, poses: str) -> GivenPoses | Literal["static"] | None:
    """What `Pipeline` takes for the parameter `poses`. A file's poses must overlap the recording."""
    if poses in LIVE_POSES:
        raise SettingsError(f"poses is {poses!r}, which only a live robot has; give a TUM file or 'static'")
    if poses in ("", "static"):
        return "static" if poses else None
    given = GivenPoses.from_rows(read_poses(Path(poses).expanduser()))
    given.check_overlap(recording.first_us, recording.last_us)
    return given
