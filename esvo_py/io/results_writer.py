"""The one writer of results, for `esvo run` and for the nodes.

Each process of a run has a writer of its own on the same folder, and gives it what that process knows. The last one to
close joins their shares: it corrects and levels the poses, and writes the map, the summary and the report.
"""

import json
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from esvo_py import __version__
from esvo_py.data import SLICE_US, Array, DepthImage, Finding, Frame, Motion, State
from esvo_py.depth.submaps import OccupancyMap, Submap, from_arrays, to_arrays
from esvo_py.evaluation.report import write_report
from esvo_py.evaluation.trajectory import poses_at, rows_of
from esvo_py.io import results
from esvo_py.io.occupancy import write_occupancy
from esvo_py.io.results_folder import CLAIM, PARTS, Presence, exclusive, folder_for_node, present
from esvo_py.io.results_streams import (
    DepthWriter,
    Moments,
    PoseWriter,
    correct_depth_poses,
    correct_trajectory,
    within_gaps,
)
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Rectified
from esvo_py.settings import Settings

# Every summary.json has these keys; docs/evaluation.md describes them.
EMPTY_SUMMARY: dict[str, Any] = {
    "format_version": results.FORMAT_VERSION,
    "esvo_version": __version__,
    "recording": "",
    "settings": {},
    "calibration": {"source": "", "given": None, "estimated": None},
    "clocks": {},
    "duration_s": 0.0,
    "wall_s": 0.0,
    "stage_seconds": {},
    "state_seconds": {},
    "states": [],
    "dropped": {},
    "imu_in_use": False,
    "misalignment_px": 0.0,
    "slam": {},
    "findings": [],
    "latency_ms": {},
    "sent_bytes": {},
    "nodes": {},
}
BLIND = State.LOST.value, State.WAITING.value
TOTALS = "stage_seconds", "dropped", "sent_bytes"  # the shares of these are added up


class ResultsWriter:
    """One process's share of a run's results.

    It joins the run that is under way in `base`. If there is none and `base` holds results, it takes a subfolder.
    """

    def __init__(self, base: Path, name: str, save_depth: bool = False) -> None:
        with results.writing(base):
            base.mkdir(parents=True, exist_ok=True)
        with exclusive(base), results.writing(base):
            self.folder = folder_for_node(base)
            if not present(self.folder) - {CLAIM}:
                shutil.rmtree(self.folder / PARTS, ignore_errors=True)
            (self.folder / PARTS).mkdir(parents=True, exist_ok=True)
            self._presence = Presence(self.folder, name)
            self._poses = PoseWriter(self.folder)
        self.summary: dict[str, Any] = {}  # of the whole run, once this writer has closed as the last
        self._base, self._name, self._save_depth = base, name, save_depth
        self._entries: dict[str, Any] = {}
        self._arrays: dict[str, Array] = {}
        self._moments = Moments(self.folder)
        self._depths: tuple[DepthWriter, Rectified] | None = None

    def __enter__(self) -> "ResultsWriter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_motion(self, motion: Motion) -> None:
        """Writes a slice's pose, state and quality."""
        self._poses.add(motion)

    @property
    def saves_depth(self) -> bool:
        """Whether `add_depth` keeps its images."""
        return self._save_depth

    def wants_frame(self, t_us: int) -> bool:
        """Whether `add_frame` would keep the frame of this time, so that depth need not be drawn for the others."""
        return self._moments.wants(t_us)

    def add_frame(self, frame: Frame, depth: DepthImage | None) -> None:
        """Offers a frame and its depth for the report."""
        self._moments.add(frame, depth)

    def add_depth(self, depth: DepthImage, T_world_rect: Array, rectified: Rectified) -> None:
        """Writes a depth image, if they are to be saved. Another camera begins another file."""
        if not self._save_depth:
            return
        self._save_depth = False  # stays so if writing fails, so that a node can carry on without
        if self._depths and not _same_camera(self._depths[1], rectified):
            self._depths[0].close()
            self._depths = None
        self._depths = self._depths or (DepthWriter(self.folder, rectified), rectified)
        self._depths[0].add(depth, T_world_rect)
        self._save_depth = True

    def set_map(self, points: Array) -> None:
        """This process's cloud in the world, (n, 3) or with normals (n, 6). That of a restarted node joins it."""
        self._arrays["points"] = points

    def set_occupancy(self, submaps: Sequence[Submap]) -> None:
        """They are corrected as the poses are, and give the occupancy grid and, in place of the cloud, map.ply."""
        self._arrays |= to_arrays(submaps)

    def correct(self, t_us: Array, T_corrected_world: Array, points: Array | None = None) -> None:
        """Bends the poses at the end, as a closed loop does, by transforms (n, 4, 4) that are interpolated in time.

        The corrected world is level already. `points`, which are given in it, take the place of the cloud.
        """
        self._arrays["corrections"] = rows_of(np.asarray(t_us) / 1e6, T_corrected_world)
        if points is not None:
            self._arrays["corrected_points"] = points

    def revise(self, t_us: Array, T_revised_live: Array) -> None:
        """Moves the poses by bundle adjustment's hindsight, before `correct` bends them."""
        self._arrays["revisions"] = rows_of(t_us / 1e6, T_revised_live)

    def level(self, R_level: Array) -> None:
        """Turns the poses and the cloud by this rotation at the end, so that z points up, unless they are corrected."""
        self._arrays["R_level"] = R_level

    def note(self, **entries: Any) -> None:
        """Entries for summary.json."""
        _merge(self._entries, entries)

    def add_findings(self, findings: Iterable[Finding]) -> None:
        """Findings for summary.json."""
        self.note(findings=[asdict(finding) for finding in findings])

    def close(self) -> None:
        """Each file is tried, whichever other fails."""
        with exclusive(self._base), ExitStack() as steps:  # which run from the last to the first
            steps.callback(self._join_if_last)
            steps.callback(self._presence.end)
            steps.callback(self._poses.close)
            steps.callback(self._moments.close)
            if self._depths:
                steps.callback(self._depths[0].close)

    def _join_if_last(self) -> None:
        parts = self.folder / PARTS
        if present(self.folder) - {CLAIM}:
            with results.replacing(parts / f"{time.time_ns()}-{self._name}.npz") as file:
                np.savez(file, entries=json.dumps(self._entries), **self._arrays)  # type: ignore[arg-type]
            return
        shares = []
        for path in sorted(parts.glob("*.npz")):
            with np.load(path) as share:
                shares.append((json.loads(share["entries"].item()), dict(share)))
        self.summary = _join(self.folder, [*shares, (self._entries, self._arrays)])
        shutil.rmtree(parts)


def _join(folder: Path, shares: list[tuple[dict[str, Any], dict[str, Array]]]) -> dict[str, Any]:
    """Finishes the folder from each process's entries and arrays, and returns the summary."""
    summary = deepcopy(EMPTY_SUMMARY)
    arrays: dict[str, Array] = {}
    for entries, more in shares:
        _merge(summary, entries)
        arrays |= more
    t, states = (results.read_quality(folder)[name] for name in ("t", "state"))
    changes = np.flatnonzero(np.append(True, states[1:] != states[:-1])[: len(states)])
    summary["states"] = [[float(t[index]), str(states[index])] for index in changes]
    summary["state_seconds"] = {state: slices * SLICE_US / 1e6 for state, slices in Counter(states.tolist()).items()}
    summary["duration_s"] = summary["duration_s"] or len(t) * SLICE_US / 1e6

    corrections, revisions = (
        within_gaps(arrays.get(name, np.empty((0, 8))), t[np.isin(states, BLIND)])
        for name in ("corrections", "revisions")
    )
    R_level = np.eye(3) if len(corrections) else arrays.get("R_level", np.eye(3))
    clouds = [more["points"] for _, more in shares if "points" in more] or [np.empty((0, 3))]
    points = arrays["corrected_points"] if "corrected_points" in arrays else np.concatenate(clouds)

    def correction(times: Array) -> Array:
        corrected = poses_at(corrections, times) if len(corrections) else transform(R_level)
        return corrected @ poses_at(revisions, times) if len(revisions) else corrected

    with ExitStack() as steps:  # which run from the last to the first, whichever fails
        steps.callback(write_report, folder)
        steps.callback(results.write_summary, folder, summary)
        if submaps := [submap for _, more in shares for submap in from_arrays(more)]:
            occupancy, most = (
                OccupancyMap(submaps, correction),
                summary["settings"].get("map_points", Settings.map_points),
            )
            steps.callback(lambda: write_occupancy(folder, occupancy.grid()))
            steps.callback(lambda: results.write_map(folder / results.MAP, occupancy.surface(most)))
        else:
            levelled = (points.reshape(-1, 3) @ R_level.T).reshape(points.shape)
            steps.callback(results.write_map, folder / results.MAP, levelled)
        if len(corrections) or not np.array_equal(R_level, np.eye(3)):
            steps.callback(correct_depth_poses, folder, correction)
            steps.callback(correct_trajectory, folder, correction)
    return summary


def _merge(summary: dict[str, Any], entries: dict[str, Any]) -> None:
    for key, value in entries.items():
        if key in TOTALS:
            known = summary.setdefault(key, {})
            known.update({name: known.get(name, 0) + amount for name, amount in value.items()})
        elif key == "findings":
            known = summary.setdefault(key, [])
            known.extend(finding for finding in value if finding not in known)
        elif isinstance(value, dict):
            summary.setdefault(key, {}).update(value)
        else:
            summary[key] = value


def _same_camera(one: Rectified, other: Rectified) -> bool:
    return one is other or (
        one.size == other.size and np.array_equal(one.K, other.K) and one.baseline_m == other.baseline_m
    )
