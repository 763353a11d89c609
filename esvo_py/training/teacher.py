"""Labels for the mono network: a teacher's relative depth, brought to metres against the sparse stereo map."""

from pathlib import Path

import cv2
import numpy as np
from scipy.optimize import nnls
from scipy.stats import spearmanr

from esvo_py.data import Array
from esvo_py.errors import RecordingError
from esvo_py.rig import Rig

KNOTS = 6  # of the monotonic map, at quantiles of the teacher's values
FEWEST_POINTS = 50  # for one image's map
AGREEMENT = 0.1  # in the logarithm of depth: where teacher and points differ by this, the trust is one half
STRAIGHTNESS = 0.3  # in points: how strongly the map's slopes are drawn together where points are few
NEAR_SHARE = 0.04  # of the image's width: how far a point's agreement vouches for the teacher
NEAREST_US = 30_000  # between a teacher's image and the events


def to_metres(relative: Array, sparse: Array) -> tuple[Array, Array] | None:
    """The logarithm of depth and the trust in it, from 0 to 1. Both inputs are NaN where unknown.

    The teacher's values may rise or fall with depth. They are mapped to inverse depth by a piecewise linear function
    whose slopes all have one sign, fitted by reweighted least squares. None if the points are too few.
    """
    known = np.isfinite(relative)
    both = known & np.isfinite(sparse)
    if both.sum() < FEWEST_POINTS or not np.ptp(relative[both]):
        return None
    target = 1 / sparse[both]
    values = np.where(known, relative, 0) * (1 if spearmanr(relative[both], target)[0] > 0 else -1)
    values = (values - values[both].min()) / np.ptp(values[both])
    knots = np.unique(np.quantile(values[both], np.linspace(0, 1, KNOTS)))
    low, high = np.append(-np.inf, knots[1:-1]), np.append(knots[1:-1], np.inf)  # the outer pieces go on
    ramps = np.dstack([np.ones_like(values), np.clip(values[..., None], low, high) - knots[:-1]])
    bends = STRAIGHTNESS / np.median(target) * np.diff(np.eye(ramps.shape[2])[1:], axis=0)
    weight = np.ones(len(target))
    for _ in range(4):
        rows = np.vstack([ramps[both] * (weight / target)[:, None], bends])
        inverse = np.maximum(ramps @ nnls(rows, np.append(weight, np.zeros(len(bends))))[0], target.min() / 2)
        residual = np.log(inverse[both] / target)
        weight = 1 / np.sqrt(1 + np.square(residual / AGREEMENT))

    sums = np.zeros((*relative.shape, 2))
    sums[both] = np.column_stack([weight**2, np.ones(len(weight))])
    agreeing, count = cv2.GaussianBlur(sums, (0, 0), NEAR_SHARE * relative.shape[1]).transpose(2, 0, 1)
    lone = 0.1 * both.mean()  # far from all points, the trust is the whole image's, halved
    trust = (agreeing + lone * np.mean(weight**2) / 2) / (count + lone)
    return -np.log(inverse).astype(np.float32), (trust * known).astype(np.float32)


class TeacherFolder:
    """Relative depth images of the left sensor's view, as .png or .npy, each named by its time in seconds."""

    def __init__(self, folder: Path, rig: Rig) -> None:
        files = [file for file in folder.iterdir() if file.suffix.lower() in (".png", ".npy")]
        try:
            self._files = {round(float(file.stem) * 1e6): file for file in files}
        except (ValueError, OverflowError):
            self._files = {}
        if not self._files:
            expected = "expected .png or .npy files that are named by their time in seconds, such as 1504645177.45.png"
            raise RecordingError(f"{folder} holds no teacher's images, or others too; {expected}")
        self._times, self._size, rectified = np.array(list(self._files)), rig.left.size, rig.rectified
        self._sources = rig.left.from_rectified(rectified.R_rect[0], rectified.K, rectified.size)

    def at(self, t_us: int) -> Array | None:
        """The image of about that time, rectified; NaN beyond the sensor."""
        nearest = int(self._times[np.abs(self._times - t_us).argmin()])
        if abs(nearest - t_us) > NEAREST_US:
            return None
        file = self._files[nearest]
        try:
            stored = np.load(file) if file.suffix.lower() == ".npy" else cv2.imread(str(file), cv2.IMREAD_ANYDEPTH)
            image = np.asarray(stored, np.float32).squeeze()
        except (ValueError, EOFError):
            image = np.empty(0, np.float32)
        if image.ndim != 2:
            raise RecordingError(f"{file} is not an image of one channel; write it again")
        return cv2.remap(cv2.resize(image, self._size), *self._sources, cv2.INTER_NEAREST, borderValue=np.nan)
