import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from esvo_py.cli.main import main
from esvo_py.data import EVENT
from esvo_py.io.calibration import load_rig
from esvo_py.io.recording import open_recording
from esvo_py.simulation.paths import GRAVITY
from esvo_py.simulation.scenes import Scene
from esvo_py.simulation.sensor import Pixels, Sensor
from esvo_py.simulation.sequences import SEQUENCES, RigDesign, Sequence
from esvo_py.simulation.simulation import START_US, Simulation

QUIET = Pixels(noise_hz=0, hot_pixels=0)


def wall(rng):
    scene = Scene(rng, texel=0.02, feature=0.4, clutter=1.0)
    scene.add((3, 6, -4), np.array([0, -12, 0]), np.array([0, 0, 10]))
    return scene


SMALL = Sequence(RigDesign((96, 72), 80, 0.3, "radtan", (-0.2, 0.05, 0, 0)), wall, seconds=0.4, speed=3, pixels=QUIET)


def events(simulation, side="left"):
    return np.concatenate([getattr(chunk, side) for chunk in simulation.chunks()])


def test_room_is_the_sequence_that_the_figures_were_measured_on():
    simulation = Simulation(SEQUENCES["room"])
    assert simulation.rig.left.K[0, 0] == pytest.approx(226.0568300599342)
    assert np.linalg.norm(np.diff(simulation.truth[:, 1:4], axis=0), axis=1).sum() == pytest.approx(9.5, abs=0.005)
    assert sum(len(chunk.left) for _, chunk in zip(range(3), simulation.chunks())) == pytest.approx(69856, rel=0.003)


def test_a_seed_repeats_and_chunks_are_in_order():
    simulation = Simulation(replace(SMALL, pixels=Pixels()), 3)
    for index, chunk in enumerate(simulation.chunks()):
        assert chunk.until_us == START_US + 100_000 * (index + 1)
        assert chunk.left.dtype == EVENT
        for stream in (chunk.left, chunk.right, chunk.imu):
            assert (np.diff(stream["t"]) >= 0).all()
            assert chunk.until_us - 100_000 <= stream["t"][0] < stream["t"][-1] < chunk.until_us
    assert np.array_equal(events(simulation), events(Simulation(simulation.sequence, 3)))
    assert not np.array_equal(events(simulation), events(Simulation(simulation.sequence, 4)))


def test_an_ideal_pixel_fires_once_for_each_step_of_a_ramp():
    ideal = replace(QUIET, contrast=0.1, mismatch=0, bandwidth_hz=1e6, jitter_s=0)
    times, dark = np.linspace(0, 1, 101)[1:], np.zeros((1, 1), np.float32)
    sensor = Sensor(ideal, dark, np.random.default_rng(0))
    fired = sensor.record(times, (dark + np.float32(2 * t) for t in times), times < 0)
    assert fired["p"].all()
    assert np.ptp(np.diff(fired["t"])) <= 2
    assert np.diff(fired["t"]).mean() == pytest.approx(50_000, rel=0.1)


def shift_between_cameras(sequence):
    """Where the right camera's events lie against the left one's, once moved by the true disparity."""
    simulation = Simulation(replace(sequence, seconds=0.1))
    rectified, images = simulation.rig.rectified, []
    for side, camera, R in zip(("left", "right"), simulation.rig.cameras, rectified.R_rect):
        fired, image = events(simulation, side), np.zeros(camera.size[::-1], np.float32)
        np.add.at(image, (fired["y"], fired["x"]), 2.0 * fired["p"] - 1)
        images.append(cv2.remap(image, *camera.from_rectified(R, rectified.K, rectified.size), cv2.INTER_LINEAR))
    v, u = np.indices(images[0].shape)
    u = u - rectified.focal_times_baseline / simulation.true_depth(START_US + 50_000, rectified)
    moved = cv2.remap(images[1], u.astype(np.float32), v.astype(np.float32), cv2.INTER_LINEAR)
    pair = (cv2.GaussianBlur(image, (0, 0), 1)[14:-14, 14:-14].copy() for image in (images[0], moved))
    return cv2.findTransformECC(*pair, np.eye(2, 3, dtype=np.float32), cv2.MOTION_TRANSLATION)[1][:, 2]


@pytest.mark.parametrize("towards_right", [(1, 0, 0), (0, 1, 0)])
def test_events_calibration_and_true_depth_agree(towards_right):
    assert (
        np.abs(shift_between_cameras(replace(SMALL, rig=replace(SMALL.rig, towards_right=towards_right)))).max() < 0.3
    )


def test_a_pitched_camera_is_off_by_its_angle():
    assert abs(shift_between_cameras(replace(SMALL, right_pitch_deg=1))[1]) == pytest.approx(1.45, abs=0.3)


def test_the_imu_measures_the_true_motion_in_its_own_axes():
    simulation = Simulation(replace(SMALL, seconds=2, imu_euler_deg=(0, 180, 90)))
    R = Rotation.from_quat(simulation.truth[:, 4:]) * Rotation.from_matrix(simulation.rig.T_left_imu[:3, :3])
    gyro = (R[:-2].inv() * R[2:]).as_rotvec() / 0.01
    accel = R[1:-1].inv().apply(np.diff(simulation.truth[:, 1:4], 2, axis=0) / 0.005**2 + (0, 0, GRAVITY))
    assert np.abs(simulation.imu["gyro"][:-1] - gyro).max() < 0.03 < np.abs(gyro).max() / 5
    assert np.abs(simulation.imu["accel"][:-1] - accel).max() < 0.35


def test_imu_faults():
    good, stops, spikes, axes, units = (
        Simulation(replace(SMALL, seconds=2, imu_fault=fault)).imu
        for fault in (None, "stops", "spikes", "axes", "units")
    )
    assert np.array_equal(stops, good[:200])
    assert np.count_nonzero(spikes != good) == 4
    assert np.abs(spikes["gyro"]).max() > 30
    assert np.allclose(axes["gyro"] / good["gyro"], (-1, 1, -1))
    assert np.allclose(units["accel"] * GRAVITY, good["accel"])
    assert np.allclose(np.radians(units["gyro"]), good["gyro"])


def test_speed_plays_the_same_path_faster():
    slow, quick = (Simulation(replace(SMALL, seconds=1, speed=speed)).truth[:, 1:] for speed in (1, 5))
    assert np.allclose(slow[::5], quick[:41], atol=1e-9)


def test_rest_blackout_and_a_change_of_light():
    def counts(**changes):
        return [len(chunk.left) for chunk in Simulation(replace(SMALL, **changes)).chunks()]

    assert counts(stops=((-1, 1),)) == [0] * 4
    before, _, during, after = counts(blackouts=((0.15, 0.3),))
    assert during == 0 < min(before, after)
    assert counts(stops=((-1, 1),), light_steps=((0.25, 4),))[2] > 3 * 96 * 72


def test_the_mover_covers_a_fifth_of_the_image_and_fires_before_a_still_rig():
    simulation = Simulation(replace(SEQUENCES["mover"], scene=wall, seconds=4, stops=((-1, 9),), pixels=QUIET))
    depths = [simulation.true_depth(START_US + t * 10**6, simulation.rig.rectified) for t in range(4)]
    x, y = (simulation.rig.left.to_rectified(simulation.rig.rectified.R_rect[0], simulation.rig.rectified.K)).T
    near = [
        cv2.remap(depth.astype(np.float32), x.copy(), y.copy(), cv2.INTER_NEAREST, borderValue=9).T < 1.2
        for depth in depths
    ]
    assert np.mean(near) == pytest.approx(0.2, abs=0.02)
    fired = next(simulation.chunks()).left
    assert near[0][fired["y"], fired["x"]].mean() > 0.7


@pytest.mark.parametrize(("ros", "bag"), [("1", "ros1.bag"), ("2", "ros2")])
def test_the_command_writes_what_is_in_memory(tmp_path, monkeypatch, ros, bag):
    monkeypatch.setitem(SEQUENCES, "small", SMALL)
    assert main(["simulate", "small", str(tmp_path), "--seed", "2", "--seconds", "0.2", "--ros", ros]) == 0
    simulation = Simulation(replace(SMALL, seconds=0.2), 2)
    with open_recording(tmp_path / bag) as recording:
        chunks = list(recording.chunks())
        assert np.allclose(recording.truth(), simulation.truth[1:], rtol=0, atol=1e-6)
    for side in ("left", "right"):
        assert np.array_equal(np.concatenate([getattr(chunk, side) for chunk in chunks]), events(simulation, side))
    imu = np.concatenate([chunk.imu for chunk in chunks])
    assert np.isin(imu["gyro"], simulation.imu["gyro"]).sum() >= 3 * 37
    assert np.allclose(load_rig(tmp_path / "camchain.yaml").T_right_left, simulation.rig.T_right_left)
    assert json.loads((tmp_path / "meta.json").read_text())["seconds"] == 0.2


@pytest.mark.parametrize(
    ("flags", "cause"), [([], "not empty"), (["--seconds", "0"], "0.1 to"), (["--seed", "-1"], "seed")]
)
def test_the_command_refuses_and_touches_nothing(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.setitem(SEQUENCES, "small", SMALL)
    (tmp_path / "groundtruth.txt").write_text("mine")
    assert main(["simulate", "small", str(tmp_path), *flags]) == 1
    assert cause in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_worn_pixel_is_slow_in_the_dark_and_stamps_whole_milliseconds():
    pixels = replace(QUIET, mismatch=0, bandwidth_hz=100, jitter_s=0, slow_below=150, stamp_us=1000)
    before, times = np.log(np.tile(np.float32([5, 150]), (50, 1))), np.linspace(0, 0.3, 301)[1:]
    fired = Sensor(pixels, before, np.random.default_rng(0)).record(times, (before + 1 for _ in times), times < 0)
    dark, bright = (np.median(fired["t"][fired["x"] == x]) for x in (0, 1))
    assert dark > 8 * max(bright, 1000)
    assert not (fired["t"] % 1000).any()


def test_blur_weakens_fine_texture():
    sharp, blurred = (len(events(Simulation(replace(SMALL, pixels=replace(QUIET, blur_px=px))))) for px in (0, 1.5))
    assert 0.1 * sharp < blurred < 0.7 * sharp


def test_a_cheap_imu_shakes_and_is_biased():
    good, cheap = (Simulation(replace(SMALL, seconds=2, cheap_imu=flag)).imu for flag in (False, True))
    assert (cheap["accel"] - good["accel"]).std(0) == pytest.approx(0.5, abs=0.15)
    assert 0.01 < np.linalg.norm((cheap["gyro"] - good["gyro"]).mean(0)) < 0.15


@pytest.mark.parametrize(
    ("name", "depth_m"),
    [("crowd", (1, 4)), ("creep", (4, 16)), ("corridor", (1, 4)), ("aloft", (20, 30)), ("tiles", (1, 2))],
)
def test_a_hard_scene_fills_the_view_from_start_to_end(name, depth_m):
    simulation = Simulation(replace(SEQUENCES[name], rig=SMALL.rig))
    for t_ms in (0, simulation.duration_ms // 2, simulation.duration_ms):
        depth = simulation.true_depth(START_US + 1000 * t_ms, simulation.rig.rectified)
        assert np.isfinite(depth).mean() > 0.99
        assert depth_m[0] < np.median(depth) < depth_m[1]


def test_people_fire_before_a_still_rig_where_the_true_depth_has_them():
    rig = replace(SMALL.rig, distortion=(0, 0, 0, 0))
    crowd = replace(SEQUENCES["crowd"], rig=rig, scene=wall, pixels=QUIET, seconds=0.1, calibration_error_px=0)
    simulation = Simulation(crowd)
    rectified, fired = simulation.rig.rectified, events(simulation)
    near = cv2.dilate(np.uint8(simulation.true_depth(START_US + 50_000, rectified) < 2.4), np.ones((7, 7)))
    u, v = simulation.rig.left.to_rectified(rectified.R_rect[0], rectified.K)[fired["y"], fired["x"]].T.astype(int)
    assert len(fired) > 500
    assert near[v.clip(0, len(near) - 1), u.clip(0, near.shape[1] - 1)].mean() > 0.95 > 0.8 > near.mean()
