"""What lies beside a file of events: the calibration, and a dataset's IMU and ground truth."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io import calibration
from esvo_py.io.documents import read_document
from esvo_py.io.readers.text import Table, imu_stream
from esvo_py.io.results import read_poses
from esvo_py.io.source import Source
from esvo_py.numerics.geometry import from_quaternion, inverse, quaternion, transform
from esvo_py.rig import Rig

TUM_VIE_CALIBRATION_A = re.compile(r"loop-floor|mocap-desk|skate-easy")  # the other sequences have B
VECTOR_LARGE_SCALE = re.compile(r"corridors|units|school")


def add_companions(source: Source, path: Path, root: Path) -> None:
    """`path` is the left camera's file, and `root` the folder of its sequence."""
    own_truth, sequence = source.truth, path.name
    imu_file, imu_us_per_unit, truth = root / "imu.txt", 1e6, partial(_plain_truth, root / "groundtruth.txt")
    files, unfit = partial(_calibration_files, path, root), None
    if "-events_left" in path.name:
        sequence = path.name.partition("-events_left")[0]
        unfit = "calibrationB" if TUM_VIE_CALIBRATION_A.search(sequence) else "calibrationA"
        folder = root / f"{sequence}-vi_gt_data" if (root / f"{sequence}-vi_gt_data").is_dir() else root
        imu_file, imu_us_per_unit, truth = folder / "imu_data.txt", 1.0, partial(_tum_vie_truth, folder, source)
        if not imu_file.exists() and (root / f"{sequence}-vi_gt_data.tar.gz").exists():
            source.report("archive", "", f"the IMU and the truth are not used; unpack {sequence}-vi_gt_data.tar.gz")
    elif ".synced." in path.name:
        sequence = path.name.partition(".synced.")[0]
        scale, unfit = ("large", "small_scale") if VECTOR_LARGE_SCALE.match(sequence) else ("small", "large_scale")
        imu_file = root / f"{sequence}.synced.imu.txt"
        truth = partial(_vector_truth, root / f"{sequence}.synced.gt.txt", scale, files, source)

    def rig_beside() -> tuple[Rig, Path] | None:
        size = source.cameras[0].size if source.cameras else None
        return calibration.find_rig([file for file in files() if not unfit or unfit not in file.name], size)

    source.rig_beside, source.truth = rig_beside, lambda: rows if (rows := own_truth()) is not None else truth()
    if not source.imu and imu_file.exists():
        source.imu = imu_stream(imu_file, imu_us_per_unit, source)


def _calibration_files(path: Path, root: Path) -> list[Path]:
    """Those beside the file and in folders named for calibration; one level up only if named for this sequence."""
    folders = [folder for folder in root.glob("*calib*") if folder.is_dir()]
    owners = {
        folder: folder.name.partition("calib")[0].strip("_-") for folder in (*folders, *root.parent.glob("*calib*"))
    }
    names = (path.name, path.parent.name, root.name)
    own = [f for f, owner in owners.items() if owner and f.is_dir() and any(name.startswith(owner) for name in names)]
    files = [file for folder in {root, path.parent, *(own or folders)} for file in folder.iterdir()]
    if ("-events_left" in path.name or ".synced." in path.name) and not any(
        f.suffix in calibration.SUFFIXES for f in files
    ):
        # These datasets have one set for all sequences.
        files = [file for pattern in ("*.json", "*.yaml", "calib*/*") for file in root.parent.glob(pattern)]
    return files


def _plain_truth(path: Path) -> Array | None:
    return read_poses(path) if path.exists() else None


def _tum_vie_truth(folder: Path, source: Source) -> Array | None:
    """The file has the IMU's pose, in microseconds."""
    path = folder / "mocap_data.txt"
    if not path.exists() or (found := source.rig_beside()) is None or (rig := found[0]).T_left_imu is None:
        return None
    return _moved(path, 1e-6, inverse(rig.T_left_imu), source)


def _vector_truth(path: Path, scale: str, files: Callable[[], list[Path]], source: Source) -> Array | None:
    """The file has the pose of the motion capture's body or, in the large-scale sequences, of the lidar."""
    mounting, key = ("camera_mocap", "T_cam_body") if scale == "small" else ("camera_lidar", "T_cam_lidar")
    found = [
        next((file for file in sorted(files()) if file.name.startswith(f"{name}_extrinsic_results")), None)
        for name in (mounting, f"{scale}_scale_joint_camera")
    ]
    if not path.exists() or found[0] is None or found[1] is None:
        return None
    with calibration.naming(found[0].parent):
        T_cam0_body = calibration.transform(read_document(found[0], CalibrationError)["cam0"], key)
        T_cam0_left = calibration.transform(read_document(found[1], CalibrationError)["cam2"], "T_cam0_cam2")
    return _moved(path, 1.0, inverse(T_cam0_body) @ T_cam0_left, source)


def _moved(path: Path, s_per_unit: float, T_body_left: Array, source: Source) -> Array:
    """TUM rows of the left camera, from a file of the poses of something that carries it."""
    table = Table(path, source)
    if table.width != 8:
        raise RecordingError(f"{path} has {table.width} columns; expected `t x y z qx qy qz qw`")
    table.needed[:] = True
    rows = np.hstack([table.columns(index) for index in range(table.blocks)]).T
    poses = (transform(from_quaternion(row[4:]), row[1:4]) @ T_body_left for row in rows)
    return np.array([(t * s_per_unit, *T[:3, 3], *quaternion(T[:3, :3])) for t, T in zip(rows[:, 0], poses)])
