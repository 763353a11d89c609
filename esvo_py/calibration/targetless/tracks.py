"""Runs the odometry, and keeps where the cameras saw each landmark, in the sensors' own pixels."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from esvo_py.calibration.targetless.parameters import project
from esvo_py.data import IMU, LEFT, RIGHT, Array, Chunk, Finding, Keyframe, State
from esvo_py.errors import HARMLESS, CalibrationError
from esvo_py.numerics import edges as e
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Rig
from esvo_py.settings import Settings

# A point on the line where one camera saw one landmark at one keyframe, as in `mapping.bundle_adjustment`.
OBSERVATION = np.dtype(
    [
        *((name, "i4") for name in ("landmark", "keyframe", "side")),
        *((name, "f8", 2) for name in ("pixel", "normal")),
        *((name, "f8") for name in ("weight", "polarity", "flow")),
        ("point", "f8", 3),  # x, y and rho in the left camera, as the odometry had them
    ]
)

FEWEST_KEYFRAMES, SHORTEST_TRACK = 15, 4  # keyframes
MOST_OBSERVATIONS = 120_000  # more cost time, and their shared errors do not average out
TILES, STRETCH = 4, 8  # landmarks are chosen evenly over so many tiles each way, and over stretches of keyframes


@dataclass(frozen=True)
class Tracks:
    """What one pass of the odometry saw."""

    t_us: Array  # of the keyframes
    pieces: Array  # counted from 0; the poses of different pieces are unrelated
    T_world_left: Array
    observations: Array  # OBSERVATION, by landmark and then by keyframe; the landmarks count from 0 in order of time
    imu: Array  # IMU, by its own stamps
    tracked_share: float  # of the time in which something moved
    findings: list[Finding]


def collect_tracks(rig: Rig, chunks: Iterable[Chunk]) -> Tracks:
    """The IMU is not used, so that what the cameras say about it is independent of it."""
    pipeline = Pipeline(rig, Settings(use_imu=False, close_loops=False))
    pipeline.mapper.keep_keyframes_dense()
    keyframes: list[Keyframe] = []
    seen, imu, tracked = [], [np.empty(0, IMU)], []
    landmark_in_slot, landmarks = np.zeros(0, int), 0
    for chunk in chunks:
        imu.append(chunk.imu)
        for step in pipeline.process(chunk):
            if step.frame and step.frame.slices[-1].has_edges:
                tracked.append(step.motions[-1].state == State.TRACKING)
            if step.frame and (keyframe := pipeline.mapper.keyframe):
                slots, is_new, edges, observations = pipeline.mapper.observed(keyframe)
                landmark_in_slot.resize(max(len(landmark_in_slot), slots.max(initial=0) + 1), refcheck=False)
                landmark_in_slot[slots[is_new]] = landmarks + np.arange(is_new.sum())
                landmarks += is_new.sum()
                for side in (LEFT, RIGHT):
                    made = _in_sensor(rig, side, edges, observations[:, side])
                    made["landmark"], made["keyframe"] = landmark_in_slot[slots], len(keyframes)
                    seen.append(made[made["weight"] > 0])
                keyframes.append(keyframe)
    chosen = _chosen(np.concatenate(seen), rig.left.size) if len(keyframes) >= FEWEST_KEYFRAMES else ()
    if not len(chosen):
        causes = "".join(f"; {finding.message}" for finding in pipeline.findings if finding.kind not in HARMLESS)
        raise CalibrationError(
            f"the odometry made only {len(keyframes)} keyframes: wave the rig for longer, before a textured scene, "
            f"and check the guess{causes}"
        )
    return Tracks(
        np.array([keyframe.t_us for keyframe in keyframes]),
        np.unique([keyframe.piece for keyframe in keyframes], return_inverse=True)[1],
        np.array([keyframe.T_world_rect for keyframe in keyframes]) @ rig.rectified.T_left_rect.T,
        np.asarray(chosen),
        np.concatenate(imu),
        float(np.mean(tracked)),
        pipeline.findings,
    )


def _in_sensor(rig: Rig, side: int, edges: Array, observations: Array) -> Array:
    """Undoes the rectification, after which an observation no longer depends on the calibration."""
    rectified, made = rig.rectified, np.zeros(len(edges), OBSERVATION)
    if not len(edges):
        return made
    focal, R = rectified.K[0, 0], rectified.R_rect[side]
    seen = e.project(edges, np.eye(4), np.zeros(6), side, rectified.pinhole, np.zeros(e.MISALIGNMENT_TERMS))
    rays = np.column_stack([observations["u"], observations["v"], np.full(len(edges), focal)]) @ R
    made["pixel"], by_ray, _ = project(rig.cameras[side], rays)
    by_rectified = by_ray @ R[:2].T
    gradient = np.linalg.solve(by_rectified.transpose(0, 2, 1), e.normals(seen)[..., None])[..., 0]
    stretch = np.linalg.norm(gradient, axis=1)  # rectified pixels to a sensor pixel, across the edge
    made["normal"], made["flow"] = gradient / stretch[:, None], observations["flow"] / stretch
    made["side"], made["weight"], made["polarity"] = side, observations["weight"], observations["polarity"]
    points = np.column_stack([e.rays(edges), np.ones(len(edges))]) @ rectified.R_rect[LEFT]
    made["point"] = np.column_stack([points[:, :2], edges["rho"]]) / points[:, 2:]
    return made


def _chosen(observations: Array, size: tuple[int, int]) -> Array:
    """The observations of the longest tracks in each part of the image and of the recording."""
    observations = observations[np.argsort(observations["landmark"], kind="stable")]
    _, starts, counts = np.unique(observations["landmark"], return_index=True, return_counts=True)
    middles, keyframes = observations[starts + counts // 2], observations["keyframe"]
    column, row = (middles["pixel"] * TILES // size).clip(0, TILES - 1).astype(int).T
    groups = (middles["keyframe"] // STRETCH * TILES + row) * TILES + column
    order = np.lexsort((-counts, groups))
    order = order[(keyframes[starts + counts - 1] - keyframes[starts] + 1 >= SHORTEST_TRACK)[order]]
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    order = order[np.argsort(ranks, kind="stable")]
    kept = np.zeros(len(starts), bool)
    kept[order[np.cumsum(counts[order]) <= MOST_OBSERVATIONS]] = True
    observations = observations[np.repeat(kept, counts)]
    observations["landmark"] = np.unique(observations["landmark"], return_inverse=True)[1]
    return observations
