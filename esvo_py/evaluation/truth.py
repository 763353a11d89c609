"""The truth in the forms in which it comes, and its pairing with estimated depth."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import h5py
import numpy as np

from esvo_py.data import FRAME_US, Array
from esvo_py.errors import CalibrationError, ResultsError
from esvo_py.evaluation.depth import DepthFile, DepthPairs, check_stack
from esvo_py.evaluation.outcome import thinned
from esvo_py.evaluation.trajectory import covered, poses_at, usable
from esvo_py.io.calibration import SUFFIXES, load_rig, naming, numbers
from esvo_py.io.documents import read_document
from esvo_py.io.recording import open_recording
from esvo_py.io.results import read_poses
from esvo_py.numerics.geometry import apply, inverse
from esvo_py.rig import Camera
from esvo_py.simulation import folder as simulated
from esvo_py.simulation.render import ray_depth

TEXT_SUFFIXES = ("", ".txt", ".csv", ".tsv", ".tum")
MAX_IMAGES, MAX_POINTS = 100, 5000  # sampled from a simulated sequence
CROSS = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])
NEAREST_S = FRAME_US / 2e6 + 1e-4


def true_poses(path: Path) -> Array | None:
    """TUM rows from a text file, a simulated folder, a bag or a dataset; None if it has none."""
    if not path.exists():
        raise ResultsError(f"{path} does not exist; check the path")
    if (path / simulated.POSES).exists():
        return read_poses(path / simulated.POSES)
    if path.is_file() and path.suffix.lower() in TEXT_SUFFIXES:
        return read_poses(path)
    if path.name.endswith("_gt.hdf5"):  # MVSEC's poses are read through the recording that they belong to
        path = path.with_name(path.name.replace("_gt.", "_data."))
    if not path.exists() or _dsec_folder(path):  # DSEC has no poses
        return None
    with open_recording(path) as recording:
        rows = recording.truth()
    return None if rows is None else usable(rows)


def depth_pairs(
    depth: DepthFile, rows: Array | None, truth: Path, calibration: Path | None = None, raw: bool = False
) -> Iterator[DepthPairs] | None:
    """Each image against the truth at `truth`; None if that has no depth. `rows` is the run's own trajectory."""
    if (truth / simulated.RECTANGLES).exists():
        return _simulated(depth, truth)
    source = _dsec_folder(truth) or _mvsec_file(truth)
    if source is None:
        return None
    sensor, rectified = _views(calibration or _calibration_beside(truth))
    view = sensor if raw else rectified
    images = _dsec_images(source, rectified, view) if source.is_dir() else _mvsec_images(source, raw)
    return _reprojected(depth, rows, images, view)


def _simulated(depth: DepthFile, folder: Path) -> Iterator[DepthPairs]:
    """Each point against the scene along its own ray. Within a pixel of a jump of 10 %, either side is right."""
    rows, rng = read_poses(folder / simulated.POSES), np.random.default_rng(0)
    try:
        focal_times_baseline = json.loads((folder / simulated.META).read_bytes())["focal_times_baseline"]
        fixed = np.load(folder / simulated.RECTANGLES, "r")  # mapped, so a header that claims too much is refused
        moving = np.load(folder / simulated.MOVERS, "r") if (folder / simulated.MOVERS).exists() else None
    except (OSError, ValueError, KeyError, EOFError) as error:
        raise ResultsError(f"{folder} is unfinished or damaged ({error}); run `esvo simulate` again") from None
    for index in thinned(np.flatnonzero(covered(rows, depth.t)), MAX_IMAGES):
        t, (rays, z) = depth.t[index], depth.points(index)
        sample = rng.permutation(len(z))[:MAX_POINTS]
        scene = fixed if moving is None else np.concatenate([fixed, moving[np.abs(rows[:, 0] - t).argmin()]])
        T = poses_at(rows, np.array([t]))[0]
        around = rays[sample] + CROSS[:, None] / depth.K.diagonal()[:2]
        true_z = ray_depth(scene, T[:3, 3], T[:3, :3] @ depth.R_rect.T, around).clip(max=1e6)
        true_z = np.where(np.abs(np.log(true_z / true_z[0])) > 0.1, true_z, true_z[0])
        true_z = true_z[np.abs(true_z - z[sample]).argmin(0), np.arange(len(sample))]
        pixels = depth.images.shape[1] * depth.images.shape[2]
        yield DepthPairs(z[sample], true_z, focal_times_baseline, pixels, len(z) / max(len(sample), 1))


@dataclass(frozen=True)
class _View:
    """A dataset's left camera, raw or rectified in the dataset's own way."""

    camera: Camera
    R_view_left: Array
    focal_times_baseline: float

    def image(self, points_left: Array) -> Array:
        """The depth image of points (n, 3). The nearest takes a pixel; infinity marks those with none."""
        (width, height), K, distortion = self.camera.size, self.camera.K, self.camera.distortion
        image, points = np.full((height, width), np.inf), points_left @ self.R_view_left.T
        points = points[points[:, 2] > 0]
        if len(points):
            if self.camera.model == "equidistant":
                pixels = cv2.fisheye.distortPoints((points[:, :2] / points[:, 2:])[None], K, distortion)
            else:
                pixels = cv2.projectPoints(points, np.zeros(3), np.zeros(3), K, distortion)[0]
            u, v = np.rint(pixels.reshape(-1, 2)).T
            inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
            np.minimum.at(image, (v[inside].astype(int), u[inside].astype(int)), points[inside, 2])
        return image


def _views(path: Path) -> tuple[_View, _View]:
    """The raw and the rectified view, from MVSEC's camchain or DSEC's cam_to_cam.yaml."""
    rig, document = load_rig(path), read_document(path, CalibrationError)
    with naming(path):
        if "extrinsics" in document:
            fx, fy, cx, cy = numbers(document["intrinsics"]["camRect0"], "camera_matrix", 4)
            K, R = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), numbers(document["extrinsics"], "R_rect0", 9)
        else:
            K = numbers(document["cam0"], "projection_matrix", 12).reshape(3, 4)[:, :3].copy()
            R = numbers(document["cam0"], "rectification_matrix", 9)
    pinhole, focal_times_baseline = Camera(rig.left.size, K, "radtan", np.zeros(4)), K[0, 0] * rig.baseline_m
    return _View(rig.left, np.eye(3), focal_times_baseline), _View(pinhole, R.reshape(3, 3), focal_times_baseline)


def _calibration_beside(truth: Path) -> Path:
    folder = truth if truth.is_dir() and not truth.name.endswith("_disparity_event") else truth.parent
    files = [*folder.glob("cam*"), *folder.glob("*calib*/cam*")]
    found = [file for file in files if file.suffix in SUFFIXES and file.stem.startswith(("cam_to_cam", "camchain"))]
    if len(found) != 1:
        raise CalibrationError(
            f"{folder} has {len(found)} of the dataset's calibration files; "
            "give its camchain or cam_to_cam.yaml with --calibration"
        )
    return found[0]


def _reprojected(
    depth: DepthFile, rows: Array | None, images: Iterator[tuple[float, Array]], view: _View
) -> Iterator[DepthPairs]:
    """The estimate nearest to each true image, carried to its time by the run's own poses, and drawn in its view."""
    for t, true_z in images:
        if true_z.shape != view.camera.size[::-1]:
            raise CalibrationError(
                f"the true depth has shape {true_z.shape}, unlike the calibration; give the dataset's"
            )
        gaps = np.abs(depth.t - t)
        if not (gaps <= NEAREST_S).any():
            continue
        rays, z = depth.points(int(gaps.argmin()))
        points, times = np.column_stack([rays * z[:, None], z]) @ depth.R_rect, np.array([depth.t[gaps.argmin()], t])
        if rows is not None and covered(rows, times).all():
            T_world_then, T_world_now = poses_at(rows, times)
            points = apply(inverse(T_world_now) @ T_world_then, points)
        estimate, known = view.image(points), np.isfinite(true_z) & (true_z > 0)
        both = known & np.isfinite(estimate)
        yield DepthPairs(estimate[both], true_z[both], view.focal_times_baseline, int(known.sum()))


def _mvsec_file(path: Path) -> Path | None:
    """The `_gt.hdf5` that is, is beside or is in `path`."""
    files = [*path.glob("*_gt.hdf5")] if path.is_dir() else [path.with_name(path.name.replace("_data.", "_gt."))]
    if len(files) != 1 or not h5py.is_hdf5(files[0]):
        return None
    with h5py.File(files[0]) as file:
        return files[0] if any(f"davis/left/depth_image_{frame}" in file for frame in ("raw", "rect")) else None


def _mvsec_images(path: Path, raw: bool) -> Iterator[tuple[float, Array]]:
    name = f"davis/left/depth_image_{'raw' if raw else 'rect'}"
    with h5py.File(path) as file:
        if name not in file or f"{name}_ts" not in file:
            raise ResultsError(f"{path} lacks {name} or its times; try the other --frame")
        check_stack(path, file[name], file[f"{name}_ts"])
        yield from zip(file[f"{name}_ts"][:], file[name])


def _dsec_folder(path: Path) -> Path | None:
    """The folder of disparity images that is or is in `path`: `disparity/event`, or as downloaded on its own."""
    folders = [path / "disparity/event", path / "event", *path.glob("*_disparity_event")]
    found = [path] if path.name.endswith("_disparity_event") else [folder for folder in folders if folder.is_dir()]
    if len(found) > 1:
        raise ResultsError(f"{path} holds the disparity of several sequences; give one, such as {found[0]}")
    return found[0] if found else None


def _dsec_images(folder: Path, rectified: _View, view: _View) -> Iterator[tuple[float, Array]]:
    """DSEC gives rectified disparity alone. For the raw view, each sensor pixel looks up its rectified place."""
    times = folder.with_name(folder.name.removesuffix("event") + "timestamps.txt")
    files, stamps = sorted(folder.glob("*.png")), times.read_bytes().split()
    if len(files) != len(stamps) or not all(stamp.isdigit() for stamp in stamps):
        raise ResultsError(
            f"{folder} has {len(files)} images and {len(stamps)} times; expected one time in µs for each"
        )
    R, K = rectified.R_view_left @ view.R_view_left.T, rectified.camera.K
    places = view.camera.to_rectified(R, K)
    z_ratio = (places - K[:2, 2]) / K.diagonal()[:2] @ R[:2, 2] + R[2, 2]
    for stamp, file in zip(stamps, files):
        disparity = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
        if disparity is None or disparity.dtype != np.uint16 or disparity.shape != z_ratio.shape:
            raise ResultsError(f"{file} is not a 16-bit image of the calibration's size; unpack the dataset again")
        seen = cv2.remap(disparity, places[..., 0].copy(), places[..., 1].copy(), cv2.INTER_NEAREST)
        yield int(stamp) / 1e6, z_ratio * view.focal_times_baseline / np.where(seen > 0, seen / 256, np.nan)
