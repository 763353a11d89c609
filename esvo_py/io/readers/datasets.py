"""What lies beside a file of events: the calibration, and a dataset's IMU and ground truth."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import CalibrationError, RecordingError
from esvo_py.io import calibration
from esvo_py.io.documents import read_document
from esvo_py.io.dsec import find_near
from esvo_py.io.readers.bag import open_bag
from esvo_py.io.readers.text import Table, imu_stream
from esvo_py.io.results import read_poses
from esvo_py.io.source import Source
from esvo_py.numerics.geometry import from_quaternion, inverse, quaternion, transform
from esvo_py.rig import Rig

TUM_VIE_CALIBRATION_A = re.compile(r"loop-floor|mocap-desk|skate-easy")  # the other sequences have B
DSEC_IMU = "lidar_imu.bag"
VECTOR_LARGE_SCALE = re.compile(r"corridors|units|school")


def add_companions(source: Source, path: Path, root: Path, stack: ExitStack) -> None:
    """`path` is the left camera's file, and `root` the folder of its sequence."""
    own_truth, sequence = source.truth, path.name
    imu_file, imu_us_per_unit, truth = root / "imu.txt", 1e6, partial(_plain_truth, root / "groundtruth.txt")
    files, unfit = partial(_calibration_files, path, root), None
    if "-events_left" in path.name:
        sequence = path.name.partition("-events_left")[0]
        unfit = "calibrationB" if TUM_VIE_CALIBRATION_A.search(sequence) else "calibrationA"
        folder = root / f"{sequence}-vi_gt_data" if (root / f"{sequence}-vi_gt_data").is_dir() else root
        imu_file, imu_us_per_unit = folder / "imu_data.txt", 1.0
        truth = partial(_tum_vie_truth, folder, files, unfit, source)
        if not imu_file.exists() and (root / f"{sequence}-vi_gt_data.tar.gz").exists():
            source.report("archive", "", f"the IMU and the truth are not used; unpack {sequence}-vi_gt_data.tar.gz")
    elif ".synced." in path.name:
        sequence = path.name.partition(".synced.")[0]
        scale, unfit = ("large", "small_scale") if VECTOR_LARGE_SCALE.match(sequence) else ("small", "large_scale")
        imu_file = root / f"{sequence}.synced.imu.txt"
        truth = partial(_vector_truth, root / f"{sequence}.synced.gt.txt", scale, files, source)

    def rig_beside() -> tuple[Rig, Path] | None:
        size = source.cameras[0].size if source.cameras else None
        candidates = [file for file in files() if not unfit or unfit not in file.name]
        return calibration.find_rig(candidates, size, [camera.name for camera in source.cameras])

    def any_truth() -> Array | None:
        if (rows := own_truth()) is None:
            return truth()
        return _from_lidar(rows, files(), root, source) if source.truth_doubt else rows

    source.rig_beside, source.truth = rig_beside, any_truth
    if not source.imu and imu_file.exists():
        source.imu = imu_stream(imu_file, imu_us_per_unit, source)
    elif path.name == "events.h5" and (bag := find_near(root, DSEC_IMU) or find_near(path.parent, DSEC_IMU)):
        drive = open_bag([bag], stack)
        source.imu = drive.imu
        source.share_findings(drive)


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


def _from_lidar(rows: Array, files: list[Path], root: Path, source: Source) -> Array:
    """The poses that are published for DSEC are its lidar's. Without the files that place it, they stay in doubt."""
    cameras, lidar = (
        next((file for file in sorted(files) if file.name == name), None) or find_near(root, name)
        for name in ("cam_to_cam.yaml", "cam_to_lidar.yaml")
    )
    if cameras is None or lidar is None:
        return rows
    with calibration.naming(cameras.parent):
        extrinsics = read_document(cameras, CalibrationError)["extrinsics"]
        T_rect1_cam1 = transform(calibration.numbers(extrinsics, "R_rect1", 9).reshape(3, 3), np.zeros(3))
        T_lidar_rect1 = calibration.transform(read_document(lidar, CalibrationError), "T_lidar_camRect1")
        T_lidar_left = T_lidar_rect1 @ T_rect1_cam1 @ calibration.transform(extrinsics, "T_10")
    source.truth_doubt = ""
    return _moved(rows, T_lidar_left)


def _tum_vie_truth(folder: Path, files: Callable[[], list[Path]], unfit: str, source: Source) -> Array | None:
    """The file has the pose of the motion capture's marker, in microseconds."""
    path = folder / "mocap_data.txt"
    if not path.exists() or (found := source.rig_beside()) is None or (T_left_imu := found[0].T_left_imu) is None:
        return None
    rows = _pose_table(path, 1e-6, source)
    for file in files():
        if file.name.startswith("mocap-imu-calibration") and unfit not in file.name:
            with calibration.naming(file):
                T_imu_marker = calibration.basalt_pose(read_document(file, CalibrationError)["value0"]["T_imu_marker"])
            return _moved(rows, inverse(T_left_imu @ T_imu_marker))
    source.truth_doubt = f"{path.name} has the marker's poses; put TUM-VIE's mocap-imu-calibration beside {found[1]}"
    return rows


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
    return _moved(_pose_table(path, 1.0, source), inverse(T_cam0_body) @ T_cam0_left)


def _pose_table(path: Path, s_per_unit: float, source: Source) -> Array:
    table = Table(path, source)
    if table.width != 8:
        raise RecordingError(f"{path} has {table.width} columns; expected `t x y z qx qy qz qw`")
    table.needed[:] = True
    rows = np.hstack([table.columns(index) for index in range(table.blocks)]).T
    rows[:, 0] *= s_per_unit
    return rows


def _moved(rows: Array, T_body_left: Array) -> Array:
    """TUM rows of the left camera, from those of a body that carries it."""
    poses = (transform(from_quaternion(row[4:]), row[1:4]) @ T_body_left for row in rows)
    return np.array([(t, *T[:3, 3], *quaternion(T[:3, :3])) for t, T in zip(rows[:, 0], poses)])
