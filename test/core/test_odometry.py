"""The three stages together, on simulated recordings, with default settings."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from scenarios import Run, play, recording

from esvo_py.data import Chunk, State
from esvo_py.mapping.stage import Mapper
from esvo_py.numerics.geometry import inverse, rotation_vector
from esvo_py.pipeline import Pipeline
from esvo_py.settings import Settings
from esvo_py.simulation.paths import drive, hover
from esvo_py.simulation.scenes import desk, street
from esvo_py.simulation.sensor import Pixels
from esvo_py.simulation.sequences import DAVIS240, DAVIS346
from esvo_py.simulation.simulation import START_US
from esvo_py.surface.stage import TimeSurfaces
from esvo_py.tracking.stage import Tracker

NO_IMU = Settings(use_imu=False)
with_and_without_imu = pytest.mark.parametrize("settings", [Settings(), NO_IMU], ids=["imu", "no imu"])


def later(chunk, seconds):
    streams = chunk.left.copy(), chunk.right.copy(), chunk.imu.copy()
    for stream in streams:
        stream["t"] += round(seconds * 10**6)
    return Chunk(*streams, chunk.until_us + round(seconds * 10**6))


def largest_step_m(run):
    positions = np.array([motion.T_odom_left[:3, 3] for motion in run.between()])
    return np.linalg.norm(np.diff(positions, axis=0), axis=1).max()


@with_and_without_imu
def test_follows_a_drone_with_an_honest_velocity(settings):
    run = play(*recording(), settings)
    assert run.ate_cm() < 1
    assert run.share(State.TRACKING) > 0.96
    assert run.pipeline.tracker.imu_in_use == settings.use_imu
    assert run.findings <= {"hot_pixels"}

    motions = run.between(0, 3.99)
    times = np.array([motion.t_us for motion in motions])
    (p0, r0), (p1, r1) = run.true_pose(times - 5000), run.true_pose(times + 5000)
    truth = np.column_stack([r0.inv().apply(p1 - p0), (r0.inv() * r1).as_rotvec()]) / 0.01
    errors = np.abs([m.twist for m in motions] - truth) / np.sqrt([m.twist_covariance.diagonal() for m in motions])
    assert (errors < 3).mean(0).min() > 0.95
    assert np.median(errors) > 0.2


def test_depth_and_cloud_lie_on_the_scene():
    run = play(*recording())
    image = run.pipeline.mapper.depth()
    truth = run.simulation.true_depth(image.t_us, run.simulation.rig.rectified)
    known = np.isfinite(image.depth)
    assert known.sum() > 1000
    assert np.median(np.abs(image.depth / truth - 1)[known]) < 0.01

    last, cloud = run.motions[-1], run.pipeline.mapper.global_points()
    position, rotation = run.true_pose(last.t_us)
    T_left_world = inverse(last.T_world_left)
    points = rotation.apply(cloud @ T_left_world[:3, :3].T + T_left_world[:3, 3]) + position
    corners, across, up = run.simulation.rectangles.transpose(1, 0, 2)
    normals = np.cross(across, up) / np.linalg.norm(np.cross(across, up), axis=1, keepdims=True)
    assert np.median(np.abs(np.einsum("prk,rk->pr", points[:, None] - corners, normals)).min(1)) < 0.02


def test_the_result_depends_on_neither_packets_nor_luck():
    simulation, chunks = recording()
    whole = [np.concatenate([getattr(chunk, name) for chunk in chunks[:10]]) for name in ("left", "right", "imu")]
    random = np.cumsum(np.random.default_rng(0).integers(1, 40_000, 40))

    def poses(ends_us):
        ends = START_US + np.r_[0, ends_us, 10**6]
        packets = [Chunk(*(s[(s["t"] >= a) & (s["t"] < b)] for s in whole), int(b)) for a, b in pairwise(ends)]
        return np.array([motion.T_world_left for motion in play(simulation, packets).motions])

    expected = poses(np.arange(33_000, 10**6, 33_000))
    assert np.array_equal(poses(np.arange(1000, 10**6, 1000)), expected)
    assert np.array_equal(poses(random[random < 10**6]), expected)


@pytest.mark.parametrize(
    ("changes", "most_cm"),
    [
        ({"speed": 0.2, "frames_per_s": 300}, 1),
        ({"speed": 5, "seconds": 1.5}, 2),
        ({"path": partial(hover, spin_deg_s=300), "seconds": 1, "frames_per_s": 1000}, 3),
        ({"rig": replace(DAVIS346, baseline_m=0.06), "seconds": 3}, 2),
        ({"rig": replace(DAVIS240, towards_right=(0, 1, 0)), "seconds": 3}, 1.5),
        ({"light_steps": ((1, 0.25), (2, 4)), "seconds": 3}, 1.5),
        ({"pixels": Pixels(off_ratio=2.5, bandwidth_hz=60), "right_lag_s": 2e-3, "calibration_error_px": 0.3}, 2),
    ],
    ids=["crawl", "rush", "spin", "short baseline", "vertical baseline", "light steps", "poor rig"],
)
def test_one_configuration_suits(changes, most_cm):
    run = play(*recording(**changes), NO_IMU)
    assert run.ate_cm() < most_cm
    assert run.share(State.TRACKING, 0.3) > 0.95


def test_starts_at_driving_speed_with_a_wide_baseline():
    car = {"rig": replace(DAVIS240, baseline_m=0.6), "scene": street, "path": partial(drive, speed_m_s=11)}
    run = play(*recording(**car, seconds=1.5, frames_per_s=400, pixels=Pixels(contrast=0.12)), NO_IMU)
    assert run.share(State.TRACKING, 0.2) == 1
    assert run.ate_cm() < 10


@with_and_without_imu
def test_starts_from_rest_and_holds_for_a_minute_amid_noise_and_flicker(settings):
    pixels = Pixels(noise_hz=2, hot_pixels=40, flicker=0.3)
    simulation, chunks = recording(seconds=6, frames_per_s=400, pixels=pixels, stops=((-1, 0.5), (3, 4.5)))

    rest = (later(chunk, seconds) for seconds in range(1, 60) for chunk in chunks[33:43])
    run = play(simulation, [*chunks[:43], *rest, *(later(chunk, 59) for chunk in chunks[43:])], settings)
    assert run.share(State.WAITING, 0, 0.5) == 1
    assert run.share(State.LOST) == 0
    assert run.share(State.HOLDING, 3.5, 63) > 0.95
    assert run.findings == {"flicker", "hot_pixels"}
    first, *held = run.between(3, 63.5)
    moves = [inverse(first.T_world_left) @ motion.T_world_left for motion in held]
    assert max(np.linalg.norm(T[:3, 3]) for T in moves) < 0.01
    assert max(np.linalg.norm(rotation_vector(T[:3, :3])) for T in moves) < np.radians(0.2)

    after = [replace(motion, t_us=motion.t_us - 59 * 10**6) for motion in run.between(63.3)]
    assert after[-1].epoch == first.epoch
    assert replace(run, motions=run.between(0, 4.3) + after).ate_cm() < 1.5


@with_and_without_imu
def test_finds_its_old_map_after_a_blackout(settings):
    run = play(*recording(blackouts=((2, 2.7),)), settings)
    assert run.share(State.LOST, 2.2, 2.7) == 1
    assert run.share(State.TRACKING, 3) == 1
    assert "not_recovered" not in run.findings
    assert largest_step_m(run) < 0.05
    assert replace(run, motions=run.between(0, 2) + run.between(3.1)).ate_cm() < 1.5


@pytest.mark.parametrize("gap_s", [(0.075, 2.06), (1.5, 2.1)], ids=["while starting", "while tracking"])
def test_no_motion_is_carried_across_a_gap_between_slices(gap_s):
    simulation, chunks = recording()
    pipeline, motions = Pipeline(simulation.rig), []
    for chunk in chunks:
        pipeline.surfaces.add(0, chunk.left)
        pipeline.surfaces.add(1, chunk.right)
        for piece, frame in pipeline.surfaces.advance(chunk.until_us):
            if not gap_s[0] < (piece.t_us - START_US) / 1e6 < gap_s[1]:
                motions.append(pipeline.tracker.step(piece))
                if frame and (edge_map := pipeline.mapper.step(frame, motions[-5:])):
                    pipeline.tracker.set_map(edge_map)
    run = Run(simulation, pipeline, motions)
    assert np.linalg.norm(run.between()[0].T_odom_left[:3, 3]) < 0.01
    assert largest_step_m(run) < 0.06
    assert run.share(State.TRACKING, gap_s[1] + 0.3) == 1


def test_goes_on_from_the_last_pose_in_an_unknown_place():
    simulation, chunks = recording(blackouts=((2, 2.7),))
    _, elsewhere = recording(scene=desk)
    run = play(simulation, chunks[:27] + elsewhere[27:], NO_IMU)
    assert "not_recovered" in run.findings
    assert largest_step_m(run) < 0.1


def test_a_knock_that_reverses_the_motion_is_survived():
    simulation, chunks = recording()

    def backwards(events):
        mirrored = events[::-1].copy()
        mirrored["t"], mirrored["p"] = 2 * (START_US + 3_000_000) - 1 - mirrored["t"], 1 - mirrored["p"]
        return mirrored

    back = [
        Chunk(backwards(c.left), backwards(c.right), c.imu[:0], START_US + 3_100_000 + 100_000 * k)
        for k, c in enumerate(chunks[29:19:-1])
    ]
    run = play(simulation, chunks[:30] + back, NO_IMU)
    assert run.share(State.TRACKING, 3) > 0.8
    assert np.linalg.norm((inverse(run.between(2)[0].T_world_left) @ run.motions[-1].T_world_left)[:3, 3]) < 0.03


def test_holds_amid_millions_of_noise_events_a_second():
    simulation, chunks = recording(seconds=3.5, stops=((2, 5),))
    _, storm = recording(seconds=1.2, speed=0.0, pixels=Pixels(noise_hz=30))
    noisy = [replace(later(chunk, 2.3), imu=chunk.imu[:0]) for chunk in storm]
    run = play(simulation, chunks[:23] + noisy, NO_IMU)
    assert run.share(State.HOLDING, 2.3) > 0.95


@pytest.mark.parametrize("pixels", [Pixels(noise_hz=0.1), Pixels(noise_hz=2)], ids=["clean", "noisy"])
def test_a_passer_by_does_not_move_a_resting_camera(pixels):
    simulation, chunks = recording(seconds=2.5, stops=((2, 5),), pixels=pixels)
    _, passing = recording(seconds=6, speed=0.0, mover_share=0.2, pixels=pixels)
    run = play(simulation, chunks[:23] + passing[23:], NO_IMU)
    assert np.linalg.norm((inverse(run.between(2.2)[0].T_world_left) @ run.motions[-1].T_world_left)[:3, 3]) < 0.01


@with_and_without_imu
def test_a_large_moving_object_does_not_drag_the_pose(settings):
    scene = {"rig": DAVIS346, "frames_per_s": 200}
    with_mover, without = (play(*recording(**scene, **mover), settings) for mover in ({"mover_share": 0.2}, {}))
    assert with_mover.ate_cm() < 2 * without.ate_cm()


def test_a_pitched_camera_is_measured_and_corrected():
    run = play(*recording(right_pitch_deg=0.5, seconds=3))
    assert abs(run.pipeline.mapper.misalignment_px) == pytest.approx(199 * np.radians(0.5), abs=0.15)
    assert "misaligned" in run.findings
    assert run.ate_cm() < 1.5


def test_a_swapped_pair_is_named_and_gives_no_pose():
    simulation, chunks = recording()
    run = play(simulation, [replace(chunk, left=chunk.right, right=chunk.left) for chunk in chunks[:10]])
    assert "swapped" in run.findings
    assert not run.between()


def test_a_baseline_too_short_for_the_scene_is_named():
    run = play(*recording(rig=replace(DAVIS240, baseline_m=0.01), seconds=1), NO_IMU)
    assert "short_baseline" in run.findings
    assert run.motions[-1].state == State.LOST


@pytest.mark.parametrize("silent", ["left", "right"])
def test_one_camera_carries_on_while_the_other_is_silent(silent):
    simulation, chunks = recording()
    quiet = [replace(chunk, **{silent: chunk.left[:0]}) for chunk in chunks[15:35]]
    run = play(simulation, chunks[:15] + quiet + chunks[35:], NO_IMU)
    assert run.share(State.TRACKING, 0.2) == 1
    assert run.ate_cm() < 1.5


def test_a_late_mapper_that_skips_frames_still_serves_the_tracker():
    simulation, chunks = recording()
    surfaces, mapper, tracker = (stage(simulation.rig, NO_IMU) for stage in (TimeSurfaces, Mapper, Tracker))
    motions, on_its_way = [], None
    for chunk in chunks:
        surfaces.add(0, chunk.left)
        surfaces.add(1, chunk.right)
        for piece, frame in surfaces.advance(chunk.until_us):
            motions.append(tracker.step(piece))
            if frame and frame.t_us % 200_000 == 0:
                if on_its_way:
                    tracker.set_map(on_its_way)
                on_its_way = mapper.step(frame, motions[-5:])
    run = replace(play(simulation, []), motions=motions)
    assert run.share(State.TRACKING, 0.8) == 1
    assert run.ate_cm() < 3
