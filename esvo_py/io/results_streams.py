"""The files that grow while a run lasts. Whatever ends the run, what they hold so far can be read."""

import os
import shutil
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from esvo_py.data import Array, DepthImage, Frame, Motion, State
from esvo_py.evaluation.trajectory import matrices
from esvo_py.io.results import DEPTH, LATER_DEPTH, MOMENTS, QUALITY, QUALITY_ROW, TRAJECTORY, replacing, writing
from esvo_py.numerics.geometry import quaternion
from esvo_py.rig import Rectified

RESERVE_MB = 64  # of the disk, which depth.h5 leaves for the other files
HDF5_INDEX_BYTES = 1 << 16  # more than HDF5's own records grow by with one image
MAX_MOMENTS, MAX_MOMENT_SIDE_PX = 8, 480
BLOCK_ROWS = 10_000  # of a trajectory that are corrected at a time, so that memory stays flat
LOST_MARKS = {True: "# lost: the poses from here on are predictions\n", False: "# measured again\n"}
POSE_ROW = "{} {:.6f} {:.6f} {:.6f} {:.8f} {:.8f} {:.8f} {:.8f}\n"

Correction = Callable[[Array], Array]  # from times in seconds (n,) to T_corrected_world (n, 4, 4)


class _Rows:
    """A text file to which whole rows are appended, unbuffered."""

    def __init__(self, path: Path, header: str = "") -> None:
        self._path = path
        with writing(path):
            self._file = path.open("ab", buffering=0)
        if not self._file.tell():
            self.add(header)

    def add(self, text: str) -> None:
        with writing(self._path):
            written = self._file.write(text.encode())
            if written < len(text):
                self._file.truncate(self._file.tell() - written)
                raise OSError("the disk is full, or the file has reached its largest size")

    def close(self) -> None:
        self._file.close()


class PoseWriter:
    """trajectory.txt and quality.csv. A restarted node appends to them."""

    def __init__(self, folder: Path) -> None:
        self._trajectory = _Rows(folder / TRAJECTORY)
        self._quality = _Rows(folder / QUALITY, ",".join(QUALITY_ROW.names or ()) + "\n")
        self._lost = False

    def add(self, motion: Motion) -> None:
        """Writes one slice's state and quality and, if it has one, its pose."""
        seconds, micro = divmod(abs(motion.t_us), 1_000_000)
        t, quality = f"{'-' * (motion.t_us < 0)}{seconds}.{micro:06d}", motion.quality
        waiting, lost = motion.state == State.WAITING, motion.state == State.LOST
        sigma_m = np.nan if waiting else abs(motion.pose_covariance[:3, :3].trace()) ** 0.5
        figures = f"{quality.inlier_share:.3f},{quality.residual_px:.3f},{quality.landmarks},{sigma_m:.3g}"
        self._quality.add(f"{t},{motion.state.value},{figures}\n")
        if not waiting:
            mark = LOST_MARKS[lost] if lost != self._lost else ""
            self._trajectory.add(mark + _pose_row(t, motion.T_world_left))
            self._lost = lost

    def close(self) -> None:
        """Ends both files."""
        self._trajectory.close()
        self._quality.close()


def _pose_row(t: str, T: Array) -> str:
    return POSE_ROW.format(t, *T[:3, 3].tolist(), *quaternion(T[:3, :3]).tolist())


def within_gaps(corrections: Array, blind_t: Array) -> Array:
    """TUM rows of corrections, with rows added so that they change only where the camera was blind, if it was.

    The error of a guess across a loss arose during the loss, and must not bend the tracked poses beside it.
    """
    t, blind_t = corrections[:, 0], np.sort(blind_t)
    firsts, ends = blind_t.searchsorted(t[:-1], "right"), blind_t.searchsorted(t[1:])
    gaps = np.flatnonzero(ends > firsts)
    before, after = corrections[gaps], corrections[gaps + 1]
    before[:, 0], after[:, 0] = blind_t[firsts[gaps]] - 1e-6, blind_t[ends[gaps] - 1]
    rows = np.concatenate([corrections, before, after])
    return rows[np.argsort(rows[:, 0], kind="stable")]


def correct_trajectory(folder: Path, correction: Correction) -> None:
    """Moves each pose of trajectory.txt by the correction for its time. Time stamps and comments stay as they are."""
    with replacing(folder / TRAJECTORY) as corrected, (folder / TRAJECTORY).open() as file:
        while lines := list(islice(file, BLOCK_ROWS)):
            places = [index for index, line in enumerate(lines) if not line.startswith("#")]
            rows = np.array([lines[index].split() for index in places], float).reshape(-1, 8)
            for index, T in zip(places, correction(rows[:, 0]) @ matrices(rows)):
                lines[index] = _pose_row(lines[index].partition(" ")[0], T)
            corrected.write("".join(lines).encode())


class DepthWriter:
    """depth.h5, an image at a time. If that file exists, it begins depth.part2.h5, and so on."""

    def __init__(self, folder: Path, rectified: Rectified) -> None:
        import h5py  # most runs save no depth, and start sooner without it

        paths = (folder / (DEPTH if part == 1 else LATER_DEPTH.replace("*", str(part))) for part in count(1))
        self._path = next(path for path in paths if not path.exists())
        self._shape = rectified.size[::-1]
        with writing(self._path):
            self._file = h5py.File(self._path, "w", rdcc_nbytes=0)  # uncached, so that a failed write fails at once
            self._file["K"], self._file["R_rect"] = rectified.K, rectified.R_rect[0]
            self._file["baseline_m"] = rectified.baseline_m
            self._sets = {
                name: self._file.create_dataset(name, (0, *shape), "f8", maxshape=(None, *shape), chunks=(64, *shape))
                for name, shape in (("t", ()), ("T_world_rect", (4, 4)))
            }
            self._create_images("depth")
            self._file.flush()

    def add(self, image: DepthImage, T_world_rect: Array) -> None:
        """Appends the image with its pose, and its confidence if it has one."""
        index = len(self._sets["t"])
        values = {"depth": image.depth, "confidence": image.confidence, "T_world_rect": T_world_rect}
        with writing(self._path):
            self._check_room(2 * image.depth.nbytes + HDF5_INDEX_BYTES)
            for name, value in (*values.items(), ("t", image.t_us / 1e6)):
                if value is not None and name not in self._sets:
                    self._create_images(name)
                if name in self._sets:
                    self._sets[name].resize(index + 1, axis=0)
                    self._sets[name][index] = np.nan if value is None else value
            self._file.flush()  # so that a killed run leaves a readable file

    def close(self) -> None:
        """Ends the file."""
        with writing(self._path):
            self._file.close()

    def _create_images(self, name: str) -> None:
        layout = {"maxshape": (None, *self._shape), "chunks": (1, *self._shape), "compression": "lzf"}
        self._sets[name] = self._file.create_dataset(name, (0, *self._shape), "f4", fillvalue=np.nan, **layout)

    def _check_room(self, size: int) -> None:
        """One failed write can ruin an HDF5 file, so a limit on its size is met first by a trial write."""
        if shutil.disk_usage(self._path).free < RESERVE_MB * 1e6:
            raise OSError(f"the disk has under {RESERVE_MB} MB left")
        with self._path.open("r+b", buffering=0) as file:
            end = file.seek(0, os.SEEK_END)
            try:
                os.pwrite(file.fileno(), b"\0", end + size)
            finally:
                file.truncate(end)


def correct_depth_poses(folder: Path, correction: Correction) -> None:
    """Moves the pose of each depth image by the correction for its time."""
    for path in (*folder.glob(DEPTH), *folder.glob(LATER_DEPTH)):
        import h5py

        with writing(path), h5py.File(path, "r+") as file:
            poses = file["T_world_rect"]
            if images := min(len(file["t"]), len(poses)):
                poses[:images] = correction(file["t"][:images]) @ poses[:images]


class Moments:
    """A few small pictures for the report, evenly spread over a run of unknown length."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / MOMENTS
        self._kept: list[tuple[int, Array, Array, Array]] = []
        self._spacing_us = 250_000

    def wants(self, t_us: int) -> bool:
        """Whether `add` would keep a frame of this time, so that depth need not be made for the others."""
        return not self._kept or abs(t_us - self._kept[-1][0]) >= self._spacing_us

    def add(self, frame: Frame, depth: DepthImage | None) -> None:
        """Offers a frame and its depth. Those of another size replace the ones before."""
        if not self.wants(frame.t_us):
            return
        step = -(-max(frame.left.shape) // MAX_MOMENT_SIDE_PX)
        metres = np.full(frame.left.shape, np.nan, np.float32) if depth is None else depth.depth
        left, right, metres = (image[::step, ::step].copy() for image in (frame.left, frame.right, metres))
        self._kept = [kept for kept in self._kept if kept[1].shape == left.shape]
        self._kept.append((frame.t_us, left, right, metres))
        if len(self._kept) > MAX_MOMENTS:
            self._kept, self._spacing_us = self._kept[::2], 2 * self._spacing_us

    def close(self) -> None:
        """Writes moments.npz, if there was a frame."""
        if self._kept:
            t_us, lefts, rights, depths = zip(*self._kept)
            arrays = {"t": np.divide(t_us, 1e6), "surface": lefts, "right_surface": rights, "depth": depths}
            # As `np.savez_compressed`, whose level of compression takes four times as long.
            with replacing(self._path) as file, ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w") as member:
                        np.save(member, array)
