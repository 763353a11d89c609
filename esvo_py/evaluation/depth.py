"""The error of depth images, by the measures of the published tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from esvo_py.data import Array
from esvo_py.errors import ResultsError

MAX_DEPTH_M = 50.0
MAX_IMAGES, MAX_IMAGE_SIDE_PX = 10_000_000, 4096  # over five days at 20 Hz; more than any rectified sensor
LOG_ERRORS, BINS = (-6, 4), 100_000  # the median comes from a histogram, good to 0.02 %, so that memory stays flat


@dataclass(frozen=True)
class DepthFile:
    """An open depth.h5."""

    t: Array
    images: h5py.Dataset
    K: Array
    R_rect: Array

    def points(self, index: int) -> tuple[Array, Array]:
        """The normalised rays (n, 2) and the depths (n,) of one image's known pixels."""
        image = self.images[index]
        v, u = np.nonzero(np.isfinite(image) & (image > 0))
        return (np.column_stack([u, v]) - self.K[:2, 2]) / self.K.diagonal()[:2], image[v, u].astype(float)


def check_stack(path: Path, images: h5py.Dataset, times: h5py.Dataset) -> None:
    """Refuses sizes that no run has. A small HDF5 file can claim any shape, and reading it would fill the memory."""
    if max(images.shape[1:], default=0) > MAX_IMAGE_SIDE_PX or times.size > MAX_IMAGES:
        limits = f"{MAX_IMAGES:,} images of {MAX_IMAGE_SIDE_PX} px a side"
        raise ResultsError(
            f"{path} claims {times.size:,} times and depth of shape {images.shape}; the limit is {limits}"
        )


@contextmanager
def open_depth(path: Path) -> Iterator[DepthFile]:
    """Opens a depth.h5 of this or another system."""
    if not h5py.is_hdf5(path):
        raise ResultsError(f"{path} is not an HDF5 file; run again with --save-depth")
    with h5py.File(path) as file:
        shapes = [getattr(file.get(name), "shape", ()) for name in ("t", "depth", "K", "R_rect")]
        if len(shapes[1]) != 3 or shapes[0] != shapes[1][:1] or shapes[2:] != [(3, 3), (3, 3)]:
            raise ResultsError(f"{path} must hold t (N), depth (N x H x W), K (3x3) and R_rect (3x3); found {shapes}")
        check_stack(path, file["depth"], file["t"])
        yield DepthFile(file["t"][:], file["depth"], file["K"][:], file["R_rect"][:])


@dataclass(frozen=True)
class DepthPairs:
    """Estimated and true depths (n,) of one image."""

    estimate: Array
    truth: Array
    focal_times_baseline: float  # of the truth's rig, which defines disparity
    pixels: int  # how many pixels have a truth
    weight: float = 1.0  # how many points each pair stands for, if they are a sample


@dataclass(frozen=True)
class DepthScore:
    """Over all points that have both an estimate and a truth. docs/evaluation.md defines each figure."""

    mean_cm: float
    median_cm: float
    bad_pix_percent: float
    silog_x100: float
    relative_percent: float
    log_rmse_x100: float
    delta1_percent: float
    delta2_percent: float
    delta3_percent: float
    points: int
    disparity_mae_px: float
    disparity_rmse_px: float
    over_1px_percent: float
    over_2px_percent: float
    images: int
    density_percent: float

    def describe(self) -> dict[str, str]:
        """Lines for a person to read, in the order of the published tables' columns."""
        return {
            "Mean, median": f"{self.mean_cm:.2f} cm, {self.median_cm:.2f} cm",
            "Bad pixels": f"{self.bad_pix_percent:.2f} %",
            "SILog x 100": f"{self.silog_x100:.2f}",
            "Relative error": f"{self.relative_percent:.2f} %",
            "Log RMSE x 100": f"{self.log_rmse_x100:.2f}",
            "Delta 1, 2, 3": f"{self.delta1_percent:.2f} %, {self.delta2_percent:.2f} %, {self.delta3_percent:.2f} %",
            "Points": f"{self.points:,} in {self.images} images, {self.density_percent:.1f} % of the pixels with truth",
            "Disparity MAE, RMSE": f"{self.disparity_mae_px:.3f} px, {self.disparity_rmse_px:.3f} px",
            "1PE, 2PE": f"{self.over_1px_percent:.2f} %, {self.over_2px_percent:.2f} %",
        }


def score_depth(images: Iterable[DepthPairs], max_depth_m: float = MAX_DEPTH_M) -> DepthScore:
    """Points whose true depth is beyond `max_depth_m` are left out."""
    sums: dict[str, float] = defaultdict(float)
    histogram, count, pixels, known = np.zeros(BINS), 0, 0, 0.0
    for pairs in images:
        near = pairs.truth <= max_depth_m
        z, true_z = pairs.estimate[near], pairs.truth[near]
        error, log = np.abs(z - true_z), np.log(z / true_z)
        disparity = pairs.focal_times_baseline * np.abs(1 / z - 1 / true_z)
        terms = {
            "points": np.ones(len(z)),
            "error": error,
            "relative": error / true_z,
            "log": log,
            "log2": log**2,
            "disparity": disparity,
            "disparity2": disparity**2,
            "bad": (disparity > 5) & (error / z > 0.05),
            **{f"over{n}": disparity > n for n in (1, 2)},
            **{f"delta{n}": np.abs(log) < n * np.log(1.25) for n in (1, 2, 3)},
        }
        for name, term in terms.items():
            sums[name] += pairs.weight * float(term.sum())
        count, pixels, known = count + 1, pixels + pairs.pixels, known + pairs.weight * len(near)
        histogram += (
            pairs.weight * np.histogram(np.log10(error.clip(*10.0 ** np.array(LOG_ERRORS))), BINS, LOG_ERRORS)[0]
        )
    if not sums["points"]:
        raise ResultsError(
            f"no depth has a truth within {max_depth_m:g} m, in {count} images at the truth's times; "
            "check that both come from one recording"
        )
    mean = {name: total / sums["points"] for name, total in sums.items()}
    middle = np.searchsorted(np.cumsum(histogram), histogram.sum() / 2)
    return DepthScore(
        mean_cm=100 * mean["error"],
        median_cm=100 * 10 ** float(np.interp(middle + 0.5, (0, BINS), LOG_ERRORS)),
        bad_pix_percent=100 * mean["bad"],
        silog_x100=100 * (mean["log2"] - mean["log"] ** 2),
        relative_percent=100 * mean["relative"],
        log_rmse_x100=100 * mean["log2"] ** 0.5,
        delta1_percent=100 * mean["delta1"],
        delta2_percent=100 * mean["delta2"],
        delta3_percent=100 * mean["delta3"],
        points=round(sums["points"]),
        disparity_mae_px=mean["disparity"],
        disparity_rmse_px=mean["disparity2"] ** 0.5,
        over_1px_percent=100 * mean["over1"],
        over_2px_percent=100 * mean["over2"],
        images=count,
        density_percent=100 * known / pixels,
    )
