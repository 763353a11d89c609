"""The error of a trajectory. NumPy alone does the rotations, because every run's report comes through here."""

from dataclasses import dataclass

import numpy as np

from esvo_py.data import Array
from esvo_py.errors import ResultsError
from esvo_py.numerics.geometry import quaternion

ALIGNMENTS = {"se3": "one rigid alignment", "sim3": "one rigid alignment with scale", "first": "first poses aligned"}
MIN_POSES = 3
RELATIVE_S = 1.0
NEAR_S = 0.05  # a pose covers this much time on either side
OTHER_AXES_DEG = 45
MAX_TRUTH_GAP_S = 1.0  # truth is not interpolated across more


@dataclass(frozen=True)
class TrajectoryScore:
    """Root mean square errors, with what they were measured on."""

    ate_m: float
    ate_percent: float  # of the true path over the span
    rotation_deg: float  # after the alignment
    rpe_m: float  # over RELATIVE_S; NaN if the span is shorter
    rpe_deg: float
    alignment: str
    scale: float
    poses: int
    span_s: float
    path_m: float
    coverage: float  # the share of the truth's stamps that have a pose within NEAR_S

    def describe(self) -> dict[str, str]:
        """Lines for a person to read."""
        scale = f" {self.scale:.4f}" * (self.alignment == "sim3")
        lines = {
            "ATE": f"{100 * self.ate_m:.2f} cm ({self.ate_percent:.2f} % of the path), {self.rotation_deg:.2f} degrees",
            "Relative error": f"{100 * self.rpe_m:.2f} cm and {self.rpe_deg:.2f} degrees over {RELATIVE_S:g} s",
            "Alignment": ALIGNMENTS[self.alignment] + scale,
            "Span": f"{self.span_s:.2f} s, {self.path_m:.2f} m, {self.poses} poses",
            "Covered": f"{100 * self.coverage:.1f} % of the truth",
        }
        if np.isnan(self.rpe_m):
            del lines["Relative error"]
        if self.rotation_deg > OTHER_AXES_DEG:
            lines["Note"] = "the orientations are far apart; if the truth has other axes, only the ATE in cm holds"
        return lines


@dataclass(frozen=True)
class Comparison:
    """The poses that have a truth, moved into the truth's world."""

    t: Array
    estimate: Array  # (n, 4, 4)
    truth: Array
    scale: float
    T_truth_world: Array  # the alignment, scale included

    @property
    def errors_m(self) -> Array:
        """The distance from the truth at each time."""
        return np.linalg.norm(self.estimate[:, :3, 3] - self.truth[:, :3, 3], axis=1)


def usable(rows: Array) -> Array:
    """A recording's TUM rows in time order, without repeats or the invalid poses that mark lost tracking."""
    rows = rows[np.isfinite(rows).all(1) & (np.abs(np.linalg.norm(rows[:, 4:], axis=1) - 1) < 0.02)]
    return rows[np.unique(rows[:, 0], return_index=True)[1]]


def covered(rows: Array, t: Array) -> Array:
    """Which times lie among TUM rows and in none of their gaps."""
    stamps = np.concatenate([[-np.inf], rows[:, 0], [np.inf]])
    return stamps[np.searchsorted(stamps, t)] - stamps[np.searchsorted(stamps, t, "right") - 1] <= MAX_TRUTH_GAP_S


def poses_at(rows: Array, t: Array) -> Array:
    """TUM rows interpolated at n times, as (n, 4, 4)."""
    place = np.interp(t, rows[:, 0], np.arange(len(rows)))
    share = (place % 1)[:, None]
    a, b = rows[np.floor(place).astype(int)], rows[np.ceil(place).astype(int)]
    cosine = np.sum(a[:, 4:] * b[:, 4:], axis=1, keepdims=True)
    angle = np.arccos(np.abs(cosine).clip(max=1 - 1e-15))
    q = np.sin((1 - share) * angle) * a[:, 4:] + np.copysign(np.sin(share * angle), cosine) * b[:, 4:]
    return matrices(np.column_stack([t, a[:, 1:4] + share * (b[:, 1:4] - a[:, 1:4]), q]))


def matrices(rows: Array) -> Array:
    """TUM rows as transforms (n, 4, 4)."""
    q = rows[:, 4:] / np.linalg.norm(rows[:, 4:], axis=1, keepdims=True)
    skew = np.cross(np.eye(3), q[:, None, :3])
    T = np.tile(np.eye(4), (len(rows), 1, 1))
    T[:, :3, :3] += 2 * q[:, 3, None, None] * skew + 2 * skew @ skew
    T[:, :3, 3] = rows[:, 1:4]
    return T


def rows_of(t: Array, poses: Array) -> Array:
    """Times (n,) and transforms (n, 4, 4) as TUM rows."""
    return np.array([(time, *T[:3, 3], *quaternion(T[:3, :3])) for time, T in zip(t, poses)]).reshape(-1, 8)


def compare(estimate_rows: Array, truth_rows: Array, alignment: str = "se3") -> Comparison:
    """Interpolates the truth at the estimate's times and aligns the two (Umeyama 1991)."""
    t = estimate_rows[covered(truth_rows, estimate_rows[:, 0]), 0]
    if len(t) < MIN_POSES:
        spans = [
            f"{rows[0, 0]:.3f} to {rows[-1, 0]:.3f}" if len(rows) else "no" for rows in (estimate_rows, truth_rows)
        ]
        raise ResultsError(
            f"the trajectory spans {spans[0]} s and the truth {spans[1]} s, and {len(t)} poses have a truth; "
            f"expected {MIN_POSES} or more: give both in seconds on one clock, the truth at 1 Hz or more"
        )
    estimate, truth = poses_at(estimate_rows, t), poses_at(truth_rows, t)
    scale, T = 1.0, truth[0] @ np.linalg.inv(estimate[0])
    if alignment != "first":
        centre, true_centre = estimate[:, :3, 3].mean(0), truth[:, :3, 3].mean(0)
        p, true_p = estimate[:, :3, 3] - centre, truth[:, :3, 3] - true_centre
        U, _, Vt = np.linalg.svd(true_p.T @ p)
        T[:3, :3] = R = U @ np.diag([1, 1, np.linalg.det(U @ Vt)]) @ Vt
        if alignment == "sim3" and p.any():
            scale = float(np.sum(true_p * (p @ R.T)) / np.sum(p**2))
        T[:3, 3] = true_centre - scale * R @ centre
    estimate[:, :3, 3] *= scale
    return Comparison(t, T @ estimate, truth, scale, T @ np.diag([scale, scale, scale, 1]))


def score_trajectory(estimate_rows: Array, truth_rows: Array, alignment: str = "se3") -> TrajectoryScore:
    """The absolute and the relative error of TUM rows in time order."""
    pair = compare(estimate_rows, truth_rows, alignment)
    t, stamps = pair.t, truth_rows[:, 0]
    later = np.searchsorted(t, t + RELATIVE_S)
    start = np.flatnonzero(np.append(t, np.inf)[later] - t < 1.5 * RELATIVE_S)  # no pair spans a long gap
    step, true_step = (np.linalg.inv(T[start]) @ T[later[start]] for T in (pair.estimate, pair.truth))
    ate_m = _rms(pair.errors_m)
    path_m = float(np.linalg.norm(np.diff(pair.truth[:, :3, 3], axis=0), axis=1).sum())
    return TrajectoryScore(
        ate_m=ate_m,
        ate_percent=100 * ate_m / path_m if path_m > 1e-6 else np.nan,
        rotation_deg=_rms(_degrees_between(pair.estimate, pair.truth)),
        rpe_m=_rms(np.linalg.norm(step[:, :3, 3] - true_step[:, :3, 3], axis=1)),
        rpe_deg=_rms(_degrees_between(step, true_step)),
        alignment=alignment,
        scale=pair.scale,
        poses=len(t),
        span_s=float(t[-1] - t[0]),
        path_m=path_m,
        coverage=float(np.mean(np.searchsorted(t, stamps + NEAR_S) > np.searchsorted(t, stamps - NEAR_S))),
    )


def _degrees_between(A: Array, B: Array) -> Array:
    chord = np.linalg.norm(A[:, :3, :3] - B[:, :3, :3], axis=(1, 2)) / np.sqrt(8)
    return np.degrees(2 * np.arcsin(chord.clip(max=1)))


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2))) if len(values) else np.nan
