"""The datasets' truth is made here in their layouts, from their real calibrations and a slanted plane."""

import json
import shutil
from dataclasses import replace

import cv2
import h5py
import numpy as np
import pytest
import yaml

from esvo_py.cli.main import main
from esvo_py.data import DepthImage
from esvo_py.errors import ResultsError
from esvo_py.evaluation.depth import DepthPairs, open_depth, score_depth
from esvo_py.evaluation.truth import depth_pairs
from esvo_py.io import results
from esvo_py.io.calibration import load_rig
from esvo_py.io.results_streams import DepthWriter, PoseWriter
from esvo_py.numerics.geometry import transform
from esvo_py.tracking.given import standing

NORMAL, DISTANCE_M, SPEED_M_S = np.array([0.5, 0.3, 1.0]), 4.0, 10.0


def test_each_measure_on_four_points():
    truth, estimate = np.array([1.0, 2, 4, 5, 60]), np.array([1.0, 2.2, 6, 2.5, 1])
    score = score_depth([DepthPairs(estimate[:2], truth[:2], 30, 10), DepthPairs(estimate[2:], truth[2:], 30, 10)])
    log, disparity = np.log([1, 1.1, 1.5, 0.5]), np.array([0, 15 / 11, 2.5, 6])
    assert (score.points, score.images, score.density_percent) == (4, 2, 25)
    assert (score.mean_cm, score.relative_percent) == pytest.approx((117.5, 27.5))
    assert (score.silog_x100, score.log_rmse_x100) == pytest.approx((100 * log.var(), 100 * np.sqrt(np.mean(log**2))))
    assert (score.delta1_percent, score.delta2_percent, score.delta3_percent) == (50, 75, 75)
    assert (score.bad_pix_percent, score.over_1px_percent, score.over_2px_percent) == (25, 75, 50)
    assert score.disparity_mae_px == pytest.approx(disparity.mean())
    assert score.disparity_rmse_px == pytest.approx(np.sqrt(np.mean(disparity**2)))


def test_the_median_is_that_of_all_points():
    errors = np.random.default_rng(0).exponential(0.1, (3, 1001))
    score = score_depth(DepthPairs(2 + part, np.full(1001, 2.0), 30, 1001) for part in errors)
    assert score.median_cm == pytest.approx(100 * np.median(errors), rel=3e-4)


def test_no_points_is_an_error():
    with pytest.raises(ResultsError, match="no depth has a truth"):
        score_depth([DepthPairs(np.empty(0), np.empty(0), 30, 10)])


def slope(rays, R_view_left, t):
    """The depth of a slanted plane, which the left camera approaches along its z axis."""
    return (DISTANCE_M - SPEED_M_S * t) / (np.dstack([rays, np.ones(rays.shape[:2])]) @ R_view_left @ NORMAL)


def grid(size):
    return np.stack(np.meshgrid(np.arange(size[0]), np.arange(size[1])), -1)


def pinhole_rays(K, size):
    return (grid(size) - K[:2, 2]) / K.diagonal()[:2]


def perfect_run(folder, rig):
    """Exact depth at 0 s, with poses. The truth is taken 20 ms later."""
    rectified = rig.rectified
    folder.mkdir()
    depths, poses = DepthWriter(folder, rectified), PoseWriter(folder)
    depths.add(DepthImage(0, slope(pinhole_rays(rectified.K, rectified.size), rectified.R_rect[0], 0)), np.eye(4))
    for t_us in (0, 25_000, 50_000):
        poses.add(replace(standing(t_us), T_odom_left=transform(np.eye(3), np.array([0, 0, SPEED_M_S * t_us / 1e6]))))
    depths.close()
    poses.close()


@pytest.mark.parametrize("frame", ["rectified", "raw"])
def test_dsec_disparity(real_data, tmp_path, capsys, frame):
    sequence = tmp_path / "zurich_city_04_a"
    shutil.copytree(real_data / "calibration/dsec_zurich_city_04_a", tmp_path / "calibration")
    calibration = tmp_path / "calibration/cam_to_cam.yaml"
    document = yaml.safe_load(calibration.read_text())
    Q, R = np.array(document["disparity_to_depth"]["cams_03"]), np.array(document["extrinsics"]["R_rect0"])
    disparity = Q[2, 3] / Q[3, 2] / slope((grid((640, 480)) + Q[:2, 3]) / Q[2, 3], R, 0.02)
    disparity[:100] = 0
    (sequence / "disparity/event").mkdir(parents=True)
    for name in ("000000.png", "000002.png"):
        cv2.imwrite(str(sequence / "disparity/event" / name), np.rint(256 * disparity).astype(np.uint16))
    (sequence / "disparity/timestamps.txt").write_text("20000\n120000\n")
    perfect_run(tmp_path / "run", load_rig(calibration))

    command = ["eval", str(tmp_path / "run"), "--truth", str(sequence), "--frame", frame, "--json"]
    assert main(command) == 1
    assert "--calibration" in capsys.readouterr().err
    assert main([*command, "--calibration", str(calibration)]) == 0
    score = json.loads(capsys.readouterr().out)["depth"]
    assert score["images"] == 1
    assert score["disparity_mae_px"] < 0.05
    assert score["density_percent"] > 80

    for name in ("event", "timestamps.txt"):  # as they are downloaded one by one
        (sequence / "disparity" / name).rename(tmp_path / f"{sequence.name}_disparity_{name}")
    for truth in (tmp_path, tmp_path / f"{sequence.name}_disparity_event"):
        assert main([*command, "--truth", str(truth)]) == 0
        assert json.loads(capsys.readouterr().out)["depth"] == score


@pytest.mark.parametrize("raw", [False, True])
def test_mvsec_depth_and_poses(real_data, tmp_path, capsys, raw):
    folder = real_data / "calibration/mvsec_indoor_flying"
    calibration = shutil.copy(folder / "camchain-imucam-indoor_flying.yaml", tmp_path)
    left = yaml.safe_load((folder / "camchain-imucam-indoor_flying.yaml").read_text())["cam0"]
    K, R = np.array(left["projection_matrix"])[:, :3], np.array(left["rectification_matrix"])
    official = np.dstack([np.loadtxt(folder / f"indoor_flying_left_{axis}_map.txt") for axis in "xy"])
    raw_rays = cv2.perspectiveTransform(official, np.linalg.inv(K @ R))
    images = {"rect": slope(pinhole_rays(K, (346, 260)), R, 0.02), "raw": slope(raw_rays, np.eye(3), 0.02)}
    with h5py.File(tmp_path / "flying_gt.hdf5", "w") as file:
        for name, image in images.items():
            image[:50] = np.nan
            file[f"davis/left/depth_image_{name}"], file[f"davis/left/depth_image_{name}_ts"] = [image], [0.02]
        file["davis/left/pose"] = [transform(np.eye(3), np.array([0, SPEED_M_S * t, 0])) for t in (0, 0.1)]
        file["davis/left/pose_ts"] = [0, 0.1]
    perfect_run(tmp_path / "run", load_rig(calibration))

    with open_depth(tmp_path / "run/depth.h5") as depth:
        carried, as_is = (
            score_depth(depth_pairs(depth, rows, tmp_path / "flying_data.hdf5", raw=raw))
            for rows in (results.read_poses(tmp_path / "run/trajectory.txt"), None)
        )
    assert carried.mean_cm < 0.5
    assert carried.density_percent > 80
    assert as_is.mean_cm > 15

    command = ["eval", str(tmp_path / "run"), "--truth", str(tmp_path / "flying_gt.hdf5"), "--json"]
    assert main(command) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["truth", "depth"]
    with h5py.File(tmp_path / "flying_data.hdf5", "w") as file:
        file["davis/left/events"] = [[1.0, 1, 0.01, 1]]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["trajectory"]["ate_m"] < 1e-6
