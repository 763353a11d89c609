"""Grey frames, from a bag to the stereo network."""

import numpy as np
import pytest
from pictures import START_US, side_by_side, wall, write_bag

import esvo_py
from esvo_py.cli.main import main
from esvo_py.data import LEFT, RIGHT, Frame, Grey, Slice
from esvo_py.depth.history import History
from esvo_py.depth.learned.grey import grey_now
from esvo_py.depth.learned.model import Model
from esvo_py.depth.learned.stacks import Stacker
from esvo_py.depth.learned.stereo import Learned
from esvo_py.errors import RecordingError
from esvo_py.io.images import decode_grey
from esvo_py.io.recording import open_recording
from esvo_py.numerics.geometry import transform

NO_EVENTS = np.empty((0, 4), np.float32)


def frame_of(t_us, images, taken_us):
    slices = tuple(Slice(t, NO_EVENTS, NO_EVENTS, NO_EVENTS, 0) for t in range(t_us - 40_000, t_us + 1, 10_000))
    return Frame(t_us, images[0], images[1], 0.03, slices, tuple(Grey(taken_us, k, images[k]) for k in (LEFT, RIGHT)))


def run(bag, output, *flags):
    main(["run", str(bag), "--output", str(output), "--mapper", "learned", "--poses", "static", "--save-depth", *flags])
    result = esvo_py.load(output)
    return result, result.depth_at(result.depth_t[-1]).metres


@pytest.mark.parametrize("name", ["one.bag", "two"])
def test_frames_are_read_from_both_kinds_of_bag(tmp_path, name):
    rig = write_bag(tmp_path / name, 12, ros1=name.endswith("bag"))
    with open_recording(tmp_path / name) as recording:
        assert not any(chunk.grey for chunk in recording.chunks())
        frames = [frame for chunk in recording.chunks(0.2, 0.2, grey=True) for frame in chunk.grey]
    for side, image in enumerate(wall(rig.left.size, 12)):
        own = [frame for frame in frames if frame.side == side]
        assert [frame.t_us - START_US for frame in own] == list(range(200_000, 400_000, 20_000))
        np.testing.assert_array_equal(own[-1].image, image)


def test_frames_give_depth_where_nothing_fires_unless_they_are_left_out(tmp_path):
    write_bag(tmp_path / "bag", 12)
    _, depth = run(tmp_path / "bag", tmp_path / "with")
    assert np.mean(np.abs(15 / depth[:, 16:] - 12) < 0.5) > 0.9
    assert np.isnan(run(tmp_path / "bag", tmp_path / "without", "--no-frames")[1]).all()


def test_frames_of_different_moments_are_not_paired_and_that_is_said(tmp_path):
    write_bag(tmp_path / "bag", 12, late_us=5_000_000, seconds=1)
    result, depth = run(tmp_path / "bag", tmp_path / "out")
    assert "frames_unused" in [finding.kind for finding in result.findings]
    assert not np.isfinite(depth).any()


@pytest.mark.parametrize("raw", [b"", bytes(40), b"\xff" * 100])
def test_a_damaged_frame_is_refused(raw):
    with pytest.raises(RecordingError, match="--no-frames"):
        decode_grey(raw, LEFT)


def test_an_older_frame_is_moved_to_now():
    rectified, images = side_by_side().rectified, wall((160, 128), 12)
    frame, history = frame_of(50_000, images, 10_000), History(rectified, 10**6, 0)
    twist = np.array([0.625, 0, 0, 0, 0, 0])  # a quarter of the baseline in 40 ms, which is 3 px
    history.add(frame, {s.t_us: (transform(np.eye(3), twist[:3] * s.t_us / 1e6), twist) for s in frame.slices})
    grey, _ = grey_now(frame, history, np.full((128, 160), 12, np.float32), rectified, Stacker(rectified, 1.0))
    np.testing.assert_allclose(255 * grey[:, 0, :, :-3], np.array(images)[:, :, 3:], atol=0.5)


@pytest.mark.parametrize(("size", "disparity"), [((640, 96), 170), ((1280, 720), 60), ((70, 50), 5)])
def test_any_sensor_size_and_things_nearer_than_the_cost_volume_reaches(size, disparity):
    rectified = side_by_side(size, size[0]).rectified
    method, images = Learned(rectified, Model("learned"), still=True), wall(size, disparity, max(size[0] // 150, 3))
    image = [method.step(frame_of(t_us, images, t_us), {}) for t_us in (50_000, 100_000)][-1]
    found = rectified.focal_times_baseline / image.depth[:, disparity:]
    assert np.mean(np.abs(found - disparity) < 1.5) > 0.85
