"""Each depth method against the truth, on a small simulated rig."""

from dataclasses import replace

import numpy as np
import pytest
from scenarios import recording

from esvo_py.data import EVENT, IMU, Chunk
from esvo_py.depth.completion import complete
from esvo_py.errors import SettingsError
from esvo_py.pipeline import Pipeline
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.tracking.given import GivenPoses

MOVING = {"seconds": 1.0}
STILL = {"seconds": 0.4, "speed": 0.0, "mover_share": 0.2}
NOTHING = np.empty(0, EVENT)


def depth_images(rig, chunks, mapper, poses):
    pipeline = Pipeline(rig, Settings(mapper=mapper), poses)
    images = [pipeline.mapper.depth() for chunk in chunks for step in pipeline.process(chunk) if step.frame]
    return [image for image in images if image]


def errors_px(simulation, image):
    """The disparity error of each pixel that has a depth."""
    rectified = simulation.rig.rectified
    error = np.abs(1 / image.depth - 1 / simulation.true_depth(image.t_us, rectified))
    return rectified.focal_times_baseline * error[np.isfinite(image.depth)]


def along_true_poses(mapper, change=lambda chunk: chunk):
    simulation, chunks = recording(**MOVING)
    return simulation, depth_images(simulation.rig, map(change, chunks), mapper, GivenPoses.from_rows(simulation.truth))


def test_rays_of_two_cameras():
    simulation, images = along_true_poses("rays")
    errors = errors_px(simulation, images[-1])
    assert set(np.diff([image.t_us for image in images])) == {200_000}
    assert len(errors) > 1000
    assert np.mean(errors < 1) > 0.85
    assert np.median(errors) < 0.25


def test_rays_of_one_camera_are_emvs():
    simulation, images = along_true_poses("rays", lambda chunk: replace(chunk, right=NOTHING))
    errors = errors_px(simulation, images[-1])
    assert len(errors) > 300
    assert np.mean(errors < 1) > 0.8


def test_rays_need_no_simultaneous_events():
    def in_turns(chunk):
        left, right = (
            events[events["t"] // 50_000 % 2 == turn] for turn, events in enumerate((chunk.left, chunk.right))
        )
        return replace(chunk, left=left, right=right)

    simulation, images = along_true_poses("rays", in_turns)
    errors = errors_px(simulation, images[-1])
    assert len(errors) > 300
    assert np.mean(errors < 1) > 0.8


def test_dense_covers_the_view_and_marks_what_it_filled():
    simulation, images = along_true_poses("dense")
    image, rig = images[-1], simulation.rig
    x, y = rig.left.from_rectified(rig.rectified.R_rect[0], rig.rectified.K, rig.rectified.size)
    seen = (np.abs(x - rig.left.size[0] / 2) < rig.left.size[0] / 2) & (
        np.abs(y - rig.left.size[1] / 2) < rig.left.size[1] / 2
    )
    known, errors = np.isfinite(image.depth), errors_px(simulation, image)
    measured = image.confidence[known] > 0
    assert set(np.diff([image.t_us for image in images])) == {100_000}
    assert known[seen].mean() > 0.8
    assert np.mean(errors < 1) > 0.8
    assert 0.1 < measured.mean() < 0.7
    assert np.median(errors[measured]) < np.median(errors[~measured])
    assert not image.confidence[~known].any()
    assert image.confidence.max() <= 1


def test_completion_extends_a_floor_to_the_wall_and_keeps_a_thin_pole():
    v, u = np.indices((180, 240), np.float32)
    truth = np.maximum(5, 0.15 * (v - 60))
    truth[20:80, 201] = 15
    weight = ((u % 20 == 1) & ((v < 80) | (v > 150))).astype(np.float32)
    filled, trusted = complete(truth * weight, np.where(weight > 0, 0.1, np.inf).astype(np.float32), weight)
    assert np.mean(np.abs(filled - truth) < 0.5) > 0.95
    assert filled[20:80, 201] == pytest.approx(15, abs=1)
    assert trusted[weight > 0].all()


@pytest.mark.parametrize("mapper", ["block", "cooperative"])
def test_a_still_rig_sees_the_moving_board(mapper):
    simulation, chunks = recording(**STILL)
    image = depth_images(simulation.rig, chunks, mapper, "static")[-1]
    errors = errors_px(simulation, image)
    assert len(errors) > 1000
    assert np.mean(errors < 1) > 0.85


@pytest.mark.parametrize(("mapper", "most_lag_px"), [("block", 0.2), ("cooperative", 1.3)])
def test_a_still_rig_follows_an_approach_and_keeps_nothing_after_it(mapper, most_lag_px):
    camera = Camera((160, 120), np.array([[150.0, 0, 80], [0, 150, 60], [0, 0, 1]]), "radtan", np.zeros(4))
    T_right_left = np.eye(4)
    T_right_left[0, 3] = -0.1
    wall, chunks = np.random.default_rng(0).random((20, 60)).repeat(6, 0).repeat(6, 1) > 0.5, []
    for k in range(100):  # the disparity grows by 5 px a second, to 14
        streams = []
        for offset in (k, k + 10 + k // 20):
            change = np.diff(wall[:, offset : offset + 161].astype(int), axis=1)
            y, x = np.nonzero(change)
            streams.append(np.zeros(len(x), EVENT))
            for name, values in zip("txyp", (k * 10_000 + 5000, x, y, change[y, x] > 0)):
                streams[-1][name] = values
        chunks.append(Chunk(*streams, np.empty(0, IMU), (k + 1) * 10_000))
    chunks.append(Chunk(NOTHING, NOTHING, np.empty(0, IMU), 1_050_000))
    *_, last, after = depth_images(Rig(camera, camera, T_right_left), chunks, mapper, "static")
    assert np.nanmedian(15 / last.depth) == pytest.approx(14, abs=most_lag_px)
    assert np.isnan(after.depth).all()


@pytest.mark.parametrize("mapper", ["rays", "dense", "cooperative"])
def test_methods_work_while_tracking(mapper):
    simulation, chunks = recording(**MOVING)
    errors = errors_px(simulation, depth_images(simulation.rig, chunks, mapper, None)[-1])
    assert len(errors) > 500
    assert np.median(errors) < (1 if mapper == "cooperative" else 0.6)


@pytest.mark.parametrize("mapper", ["block", "rays", "dense", "cooperative"])
def test_silence_gives_no_depth(mapper):
    _, images = along_true_poses(mapper, lambda chunk: replace(chunk, left=chunk.left[:1], right=NOTHING))
    assert len(images) >= 3
    assert not any(np.isfinite(image.depth).any() for image in images)


@pytest.mark.parametrize("mapper", ["rays", "dense"])
def test_a_still_rig_is_refused_where_motion_is_needed(mapper):
    with pytest.raises(SettingsError, match="needs a moving rig"):
        Pipeline(recording(**STILL)[0].rig, Settings(mapper=mapper), "static")
