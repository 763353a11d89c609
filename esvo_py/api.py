"""`esvo_py.run`: from events in memory to a result, in one call."""

import os
import shutil
import warnings
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Literal

import numpy as np

from esvo_py.errors import HARMLESS, CalibrationError, SettingsError
from esvo_py.evaluation.trajectory import usable
from esvo_py.io.calibration import from_kalibr, load_rig, naming
from esvo_py.io.inputs import poses_for
from esvo_py.io.recording import Recording, open_in_memory
from esvo_py.io.results import TUM_ROW, check_result
from esvo_py.io.results_folder import OutputFolder
from esvo_py.io.results_writer import ResultsWriter
from esvo_py.io.saved_map import map_for
from esvo_py.offline import process
from esvo_py.pipeline import Pipeline
from esvo_py.result import Result
from esvo_py.rig import Rig
from esvo_py.settings import Settings
from esvo_py.tracking.given import GivenPoses

FileName = str | os.PathLike[str]


def run(
    left: Any,
    right: Any,
    calibration: FileName | Mapping[str, Any] | Rig,
    imu: Any = None,
    *,
    poses: Any = None,
    map: FileName | None = None,
    output: FileName | None = None,
    save_depth: bool = True,
    **settings: Any,
) -> Result:
    """Does what `esvo run` does, on events in memory. Wrong input raises an `EsvoError` that names the cause.

    Args:
        left, right: each camera's events: a record array, an (n, 4) array or a mapping of columns, with t, x, y and p.
        calibration: a file or a folder, the content of a Kalibr camchain, or a `Rig`.
        imu: rows of `t gx gy gz ax ay az` in rad/s and m/s², or records with the fields t, gyro and accel.
        poses: TUM rows (n, 8), a TUM file or "static", to map along these poses and not to track.
        map: the output folder of an earlier run. The poses are then given in its map.
        output: a folder for the results, which must hold none yet. By default they last as long as the `Result`.
        save_depth: False keeps no depth images, which saves time and disk space.
        settings: any of `Settings`, such as `mapper="dense"`.
    """
    chosen = Settings.from_mapping({key: v.item() if isinstance(v, np.generic) else v for key, v in settings.items()})
    recording = open_in_memory(left, right, imu)
    rig = _rig(calibration)
    recording.calibrate(rig)
    given = _poses(recording, poses)
    saved_map = map_for(rig, Path(map).expanduser() if map else None)
    pipeline, chunks = Pipeline(rig, chosen, given, saved_map), recording.chunks(joined=False)
    if imu is not None and chosen.use_imu and rig.T_left_imu is None:
        warnings.warn("the IMU is not used, because the calibration does not give its mounting", stacklevel=2)

    folder = Path(output or mkdtemp(prefix="esvo-")).expanduser()
    with ExitStack() as on_failure:
        if not output:
            on_failure.callback(shutil.rmtree, folder)
        with OutputFolder(folder, "refuse"), ResultsWriter(folder, "run", save_depth) as results:
            source = os.fspath(calibration) if isinstance(calibration, str | os.PathLike) else "given in Python"
            results.note(calibration={"source": source})
            deque(process(recording, chunks, pipeline, results), maxlen=0)
        check_result(results.summary, "" if given is None else "static" if given == "static" else "given")
        result = Result(folder)
        weakref.finalize(result, on_failure.pop_all().close)
    for finding in result.findings:
        if finding.kind not in HARMLESS:
            warnings.warn(finding.message, stacklevel=2)
    return result


def _rig(calibration: Any) -> Rig:
    if isinstance(calibration, Rig):
        return calibration
    if isinstance(calibration, str | os.PathLike):
        return load_rig(Path(calibration).expanduser())
    if isinstance(calibration, Mapping):
        with naming("the calibration"):
            return from_kalibr(dict(calibration))
    raise CalibrationError(
        f"the calibration is a {type(calibration).__name__}; give a file, a Kalibr camchain or a Rig"
    )


def _poses(recording: Recording, poses: Any) -> GivenPoses | Literal["static"] | None:
    if poses is None or isinstance(poses, str | os.PathLike):
        return poses_for(recording, os.fspath(poses or ""))
    try:
        rows = np.asarray(poses, float)
    except (ValueError, TypeError):
        rows = np.empty(0)
    if rows.ndim != 2 or rows.shape[1] != 8 or len(usable(rows)) != len(rows):
        raise SettingsError(f"poses must be finite rows of '{TUM_ROW}', each with its own time and a unit quaternion")
    given = GivenPoses.from_rows(usable(rows))
    given.check_overlap(recording.first_us, recording.last_us)
    return given
