"""Reads a stereo calibration in any of the field's dialects."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import CalibrationError
from esvo_py.io.documents import read_document
from esvo_py.io.dsec import find_near
from esvo_py.numerics import geometry
from esvo_py.rig import Camera, Rig

Document = dict[str, Any]
SUFFIXES = (".yaml", ".yml", ".json", ".xml")
MODELS = dict.fromkeys(("radtan", "plumb_bob", "rational_polynomial", "none"), "radtan")
MODELS |= dict.fromkeys(("equidistant", "equi", "fisheye", "kb4"), "equidistant")
SENSORS = ((128, 128), (240, 180), (320, 240), (346, 260), (640, 480), (1280, 720))


def load_rig(path: Path, size: tuple[int, int] | None = None, topics: Sequence[str] = ()) -> Rig:
    """From a file or a folder. `size` is the sensor's, for a file that does not store it.

    `topics` are the left and the right event topic, for a file that says which camera publishes where.
    """
    path = Path(path)
    if path.is_dir():
        found = find_rig(path.iterdir(), size, topics) or find_rig(path.glob("*/*"), size, topics)
        if found is None:
            raise CalibrationError(f"{path} holds no stereo calibration; name the file, such as Kalibr's camchain.yaml")
        return found[0]
    rig = _from_file(path, size, topics)
    if rig is None:
        raise CalibrationError(
            f"{path} is not the calibration of two cameras; give a stereo one, such as Kalibr's camchain.yaml "
            "or a folder with left.yaml and right.yaml"
        )
    return rig


def find_rig(files: Iterable[Path], size: tuple[int, int] | None, topics: Sequence[str]) -> tuple[Rig, Path] | None:
    """The calibration among some files, and its file. If several agree, one with an IMU is preferred."""
    rigs = {path: rig for path in sorted(filter(_may_be_calibration, files)) if (rig := _from_file(path, size, topics))}
    rigs = {path: rig for path, rig in rigs.items() if "_cad_" not in path.name} or rigs  # drawings, not measurements
    best = max(rigs, key=lambda path: rigs[path].T_left_imu is not None, default=None)
    if best and not all(same_cameras(rigs[best], rig) for rig in rigs.values()):
        raise CalibrationError(
            f"these calibrations differ: {', '.join(map(str, list(rigs)[:4]))}; name one with --calibration"
        )
    return (rigs[best], best) if best else None


def same_cameras(a: Rig, b: Rig) -> bool:
    """Whether two calibrations describe one pair, as far as rounding and rectification let one tell."""
    same_lenses = all(
        np.allclose(one.K, other.K, atol=0.01) and np.allclose(one.distortion[:4], other.distortion[:4], atol=1e-3)
        for one, other in zip(a.cameras, b.cameras)
    )
    return same_lenses and np.allclose(a.T_right_left, b.T_right_left, atol=2e-4)


def rig_from_camera_infos(left: Any, right: Any) -> Rig:
    """From two sensor_msgs/CameraInfo, of ROS 1 or ROS 2."""
    names = {
        "camera_matrix": "k",
        "distortion_coefficients": "d",
        "rectification_matrix": "r",
        "projection_matrix": "p",
    }
    documents = [
        {"image_width": info.width, "image_height": info.height, "distortion_model": info.distortion_model}
        | {key: getattr(info, name if hasattr(info, name) else name.upper()) for key, name in names.items()}
        for info in (left, right)
    ]
    with naming("CameraInfo"):
        return _ros_pair(*documents)


@contextmanager
def naming(where: object) -> Iterator[None]:
    """Turns a missing or malformed entry into one line that names the file."""
    try:
        yield
    except KeyError as error:
        raise CalibrationError(f"{where} has no entry {error}; check its spelling and indentation") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError, np.linalg.LinAlgError) as error:
        raise CalibrationError(f"{where} has an entry of the wrong form ({error}); check its numbers") from None
    except CalibrationError as error:
        raise CalibrationError(str(error) if str(where) in str(error) else f"{where}: {error}") from None


def numbers(entry: Document, key: str, *counts: int) -> Array:
    """An entry's numbers in a row, whether it is a list, a list of rows or a matrix with `data`."""
    value = entry[key]["data"] if isinstance(entry[key], dict) else entry[key]
    rows = [item if isinstance(item, list) else [item] for item in value]
    flat = np.array([float(number) for row in rows for number in row])
    if counts and len(flat) not in counts:
        raise CalibrationError(f"{key} has {len(flat)} numbers; expected {' or '.join(map(str, counts))}")
    return flat


def transform(entry: Document, key: str) -> Array:
    """A 4x4 matrix from an entry of 3x4 or 4x4."""
    return np.vstack([numbers(entry, key, 12, 16)[:12].reshape(3, 4), (0, 0, 0, 1)])


def basalt_pose(entry: Document) -> Array:
    """A 4x4 matrix from an entry of px, py, pz, qx, qy, qz and qw."""
    position, quaternion = ([entry[kind + axis] for axis in axes] for kind, axes in (("p", "xyz"), ("q", "xyzw")))
    return _rigid(geometry.from_quaternion(np.array(quaternion, float)), position)


def make_camera(size: Any, intrinsics: Array, model: str, distortion: Array) -> Camera:
    """`intrinsics` is fx, fy, cx, cy, or a 3x3 matrix in a row."""
    fx, fy, cx, cy = intrinsics[[0, 4, 2, 5]] if len(intrinsics) == 9 else intrinsics
    name = str(model).strip().lower()
    lens = MODELS.get(name, name)
    if not len(distortion):
        lens, distortion = MODELS.get(name, "radtan"), np.zeros(4)
    if lens == "equidistant" and not distortion[4:].any():
        distortion = distortion[:4]
    width, height = size
    return Camera((int(width), int(height)), np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], float), lens, distortion)


def _rigid(R: Array, t: Any) -> Array:
    return geometry.transform(np.reshape(R, (3, 3)), t)


def _may_be_calibration(path: Path) -> bool:
    """Spares parsing the other files of a folder, which may be large or broken."""
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return any(word in start for word in (b"cam1", b"camera_matrix", b"T_imu_cam", b"event_left_calib", b"M1", b"K1"))


def _from_file(path: Path, size: tuple[int, int] | None, topics: Sequence[str]) -> Rig | None:
    document = read_document(path, CalibrationError)
    with naming(path):
        if "T_imu_cam" in document.get("value0", ()):
            return _basalt(document["value0"])
        if "extrinsics" in document and "intrinsics" in document:
            return _dsec(document, path.parent)
        if "T_cam0_cam3" in document.get("cam3", ()):
            return _vector(document, path)
        if "camera_number" in document:  # VECtor's other files are about its frame cameras
            return None
        if "cam0" in document and "cam1" in document:
            return from_kalibr(document, topics)
        if "event_left_calib" in document:
            return _vins(document, path.parent)
        if "R" in document and "T" in document:
            return _dv(document) if "use_fisheye_model" in document else _opencv(document, size)
        pair = [path.with_name(path.name.replace(*change)) for change in (("right", "left"), ("left", "right"))]
        if (
            "camera_matrix" in document
            and "camera_model" not in document
            and pair[0] != pair[1]
            and all(file.exists() for file in pair)
        ):
            return _ros_pair(*(read_document(file, CalibrationError) for file in pair))
    return None


def from_kalibr(chain: Document, topics: Sequence[str] = ()) -> Rig:
    """From the content of a camchain file. The event cameras are the first two, unless their topics say otherwise."""
    entries = [chain[f"cam{index}"] for index in range(len(chain)) if f"cam{index}" in chain]
    named = [
        i
        for i, entry in enumerate(entries)
        if any(word in str(entry.get("rostopic")) for word in ("event", "dvs", "davis", "prophesee"))
    ]
    if len(entries) > 2 and len(named) != 2:
        raise CalibrationError(
            f"there are {len(entries)} cameras; put `event` in the rostopic of the two event cameras"
        )
    first, second = named if len(entries) > 2 else (0, 1)
    left, right, links = entries[first], entries[second], entries[first + 1 : second + 1]
    mountings = _kalibr_mounting(left), _kalibr_mounting(right)
    if mountings[0] is not None and mountings[1] is not None and not all("T_cn_cnm1" in link for link in links):
        T_right_left: Array = mountings[1] @ np.linalg.inv(mountings[0])  # OpenVINS places each camera on the IMU
    else:
        T_right_left = np.linalg.multi_dot([np.eye(4), *(transform(link, "T_cn_cnm1") for link in reversed(links))])
    T_left_imu = mountings[0]
    if _is_exchanged(str(left.get("rostopic")), str(right.get("rostopic")), topics):
        T_left_imu = None if T_left_imu is None else T_right_left @ T_left_imu
        left, right, T_right_left = right, left, np.linalg.inv(T_right_left)
    cameras = _kalibr_camera(left, "intrinsics"), _kalibr_camera(right, "intrinsics")
    shift_s = float(left.get("timeshift_cam_imu", 0))
    if not abs(shift_s) < 10:
        raise CalibrationError(f"timeshift_cam_imu is {shift_s}; expected a small time in seconds")
    return Rig(*cameras, T_right_left, T_left_imu, shift_s)


def _kalibr_mounting(entry: Document) -> Array | None:
    """From the IMU to the camera."""
    if "T_cam_imu" in entry:
        return transform(entry, "T_cam_imu")
    return np.linalg.inv(transform(entry, "T_imu_cam")) if "T_imu_cam" in entry else None


def _is_exchanged(first: str, second: str, topics: Sequence[str]) -> bool:
    """Whether Kalibr's first camera is the right one, going by the image topics that it was calibrated on."""
    spaces = [topic.strip("/").rpartition("/")[0] for topic in (first, second, *topics)]
    if len(set(spaces)) == 2 and len(spaces) == 4 and spaces[0] != spaces[1] and spaces[2] != spaces[3]:
        return spaces[0] == spaces[3]
    return "right" in first.lower() and "left" in second.lower()


def _kalibr_camera(entry: Document, key: str) -> Camera:
    if str(entry.get("camera_model", "pinhole")).lower() != "pinhole":
        raise CalibrationError(
            f"the camera model is {entry['camera_model']}; calibrate as pinhole-radtan or pinhole-equi"
        )
    size, distortion = numbers(entry, "resolution", 2), numbers(entry, "distortion_coeffs")
    return make_camera(size, numbers(entry, key, 4), entry["distortion_model"], distortion)


def _dsec(document: Document, folder: Path) -> Rig:
    T_10, T_21, T_32 = (transform(document["extrinsics"], name) for name in ("T_10", "T_21", "T_32"))
    left, right = (_kalibr_camera(document["intrinsics"][name], "camera_matrix") for name in ("cam0", "cam3"))
    imu = find_near(folder, "cam0_to_imu0.yaml", "imu_calibration")
    T_left_imu = transform(read_document(imu, CalibrationError), "T_cam0_imu0") if imu else None
    return Rig(left, right, T_32 @ T_21 @ T_10, T_left_imu)


def _ros_camera(entry: Document) -> Camera:
    model = entry["camera_model"] if "camera_model" in entry else entry["distortion_model"]
    size = entry["image_width"], entry["image_height"]
    return make_camera(size, numbers(entry, "camera_matrix", 9), model, numbers(entry, "distortion_coefficients"))


def _ros_pair(left: Document, right: Document) -> Rig:
    """The extrinsics follow from rectification and projection. ESVO's T_right_left is often stale, and unused there."""
    cameras = _ros_camera(left), _ros_camera(right)
    R_left, R_right = (numbers(entry, "rectification_matrix", 9).reshape(3, 3) for entry in (left, right))
    P_left, P_right = (numbers(entry, "projection_matrix", 12).reshape(3, 4) for entry in (left, right))
    if np.array_equal(P_left[:, 3], P_right[:, 3]):
        raise CalibrationError("the projection matrices hold no baseline; calibrate the two cameras as a stereo pair")
    offset = np.linalg.solve(P_right[:, :3], P_right[:, 3] - P_left[:, 3])
    T_left_imu = np.linalg.inv(transform(left, "T_b_c")) if "T_b_c" in left else None
    return Rig(*cameras, _rigid(R_right.T @ R_left, R_right.T @ offset), T_left_imu)


def _basalt(document: Document) -> Rig:
    """TUM-VIE lists its frame cameras first."""
    cameras = []
    for lens, size in zip(document["intrinsics"][-2:], document["resolution"][-2:]):
        values, model = lens["intrinsics"], lens["camera_type"]
        distortion = [] if model == "pinhole" else [values.get(f"k{i}", 0) for i in (1, 2, 3, 4)]
        intrinsics = np.array([values[name] for name in ("fx", "fy", "cx", "cy")], float)
        cameras.append(make_camera(size, intrinsics, model, np.array(distortion, float)))
    T_imu_left, T_imu_right = map(basalt_pose, document["T_imu_cam"][-2:])
    return Rig(cameras[0], cameras[1], np.linalg.inv(T_imu_right) @ T_imu_left, np.linalg.inv(T_imu_left))


def _vector(document: Document, path: Path) -> Rig:
    """The joint extrinsics, with the intrinsics and the IMU's mounting from the files beside them."""
    left, right = (
        _ros_camera(read_document(path.with_name(f"{side}_event_camera_intrinsic_results.yaml"), CalibrationError))
        for side in ("left", "right")
    )
    T_cam0_left, T_cam0_right = (transform(document[name], f"T_cam0_{name}") for name in ("cam2", "cam3"))
    T_left_imu = None
    for file in sorted(path.parent.glob(path.name.partition("joint")[0] + "camera_imu_extrinsic*"))[:1]:
        T_left_imu = np.linalg.inv(T_cam0_left) @ transform(read_document(file, CalibrationError)["cam0"], "T_cam_imu")
    return Rig(left, right, np.linalg.inv(T_cam0_right) @ T_cam0_left, T_left_imu)


def _vins(document: Document, folder: Path) -> Rig:
    cameras = []
    for side in ("left", "right"):
        entry = read_document(folder / document[f"event_{side}_calib"], CalibrationError)
        if entry["model_type"] != "PINHOLE":
            raise CalibrationError(f"the camera model is {entry['model_type']}; expected PINHOLE")
        intrinsics = np.array([entry["projection_parameters"][name] for name in ("fx", "fy", "cx", "cy")], float)
        distortion = np.array([entry["distortion_parameters"][name] for name in ("k1", "k2", "p1", "p2")], float)
        cameras.append(make_camera((entry["image_width"], entry["image_height"]), intrinsics, "radtan", distortion))
    T_imu_left = _rigid(
        numbers(document, "extrinsicRotation_event", 9), numbers(document, "extrinsicTranslation_event", 3)
    )
    T_right_left = _rigid(numbers(document, "Rrl_event", 9), numbers(document, "Trl_event", 3))
    return Rig(
        cameras[0], cameras[1], T_right_left, T_imu_left if document.get("T_event_imu") else np.linalg.inv(T_imu_left)
    )


def _opencv(document: Document, size: tuple[int, int] | None) -> Rig:
    """What cv2.stereoCalibrate returns. With no size given, the common sensor that best fits the centres is taken."""
    spellings = [
        ("camera_matrix0", "dist_coeffs0", "camera_matrix1", "dist_coeffs1"),
        ("M1", "D1", "M2", "D2"),
        ("K1", "D1", "K2", "D2"),
    ]
    names = next((names for names in spellings if names[0] in document), spellings[0])
    lenses = [
        (numbers(document, matrix, 9), numbers(document, distortion)) for matrix, distortion in (names[:2], names[2:])
    ]
    if "image_width" in document:
        size = document["image_width"], document["image_height"]
    corner = np.sum([K[[2, 5]] for K, _ in lenses], axis=0)
    size = size or min(SENSORS, key=lambda sensor: float(np.abs(corner - sensor).sum()))
    model = document.get("distortion_model", "radtan")
    left, right = (make_camera(size, K, model, distortion) for K, distortion in lenses)
    return Rig(left, right, _rigid(numbers(document, "R", 9), numbers(document, "T", 3)))


def _dv(document: Document) -> Rig:
    """iniVation DV's stereo file: a node for each camera, named for it, and T in the pattern's millimetres."""
    nodes = [node for node in document.values() if isinstance(node, dict) and "camera_matrix" in node]
    if len(nodes) != 2:
        raise CalibrationError(f"there are {len(nodes)} cameras; expected two")
    model = "equidistant" if int(document["use_fisheye_model"]) else "radtan"
    left, right = (_ros_camera(node | {"distortion_model": model}) for node in nodes)
    return Rig(left, right, _rigid(numbers(document, "R", 9), numbers(document, "T", 3) / 1000))
