"""Geometry and the mapper's kernels against plain NumPy, SciPy and finite differences."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from esvo_py.data import EDGE
from esvo_py.errors import SettingsError
from esvo_py.mapping import matching
from esvo_py.mapping.cloud import Cloud
from esvo_py.mapping.recovery import relocate
from esvo_py.numerics import edges as e
from esvo_py.numerics import geometry
from esvo_py.numerics.geometry import inverse, moved, transform
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings

PINHOLE = np.array([200.0, 160, 120, 0.1, 320, 240])
ALIGNED, STILL = np.zeros(e.MISALIGNMENT_TERMS), np.zeros(6)


def random_edges(count, seed=0):
    rng = np.random.default_rng(seed)
    edges, angles = np.zeros(count, EDGE), rng.uniform(0, 2 * np.pi, count)
    edges["x"], edges["y"], edges["rho"] = rng.uniform((-0.7, -0.5, 0.25), (0.7, 0.5, 0.6), (count, 3)).T
    edges["nx"], edges["ny"] = np.cos(angles), np.sin(angles)
    return edges


def texture():
    image = cv2.GaussianBlur(np.random.default_rng(0).normal(0, 150, (60, 160)), None, 1.2)
    return np.clip(image, -127, 127)


@given(st.lists(st.floats(-3.2, 3.2), min_size=3, max_size=3))
def test_rotations_agree_with_scipy(vector):
    expected = Rotation.from_rotvec(vector).as_matrix()
    assert geometry.rotation(np.array(vector)) == pytest.approx(expected, abs=1e-9)
    assert geometry.from_quaternion(geometry.quaternion(expected)) == pytest.approx(expected, abs=1e-9)
    assert geometry.rotation(geometry.rotation_vector(expected)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("model", ["radtan", "equidistant"])
@pytest.mark.parametrize("towards_right", [(1, 0.02, 0.05), (0, 1, 0), (-1, 0, 0)])
def test_rectification_puts_a_point_on_one_row_at_its_disparity(model, towards_right):
    K, distortion = np.array([[400.0, 0, 330], [0, 402, 235], [0, 0, 1]]), np.array([-0.2, 0.05, 1e-3, -1e-3])
    camera, R = Camera((640, 480), K, model, distortion), Rotation.from_rotvec([0.03, -0.06, 0.02]).as_matrix()
    rig = Rig(camera, camera, transform(R, -0.2 * R @ towards_right))
    points = np.random.default_rng(0).uniform((-0.8, -0.6, 2), (0.8, 0.6, 4), (50, 3))
    rectified, seen = rig.rectified, []
    for side, in_camera in enumerate((points, geometry.apply(rig.T_right_left, points))):
        lens = cv2.fisheye if model == "equidistant" else cv2
        pixels = lens.projectPoints(in_camera[None], np.zeros(3), np.zeros(3), K, distortion)[0].reshape(1, -1, 2)
        table = camera.to_rectified(rectified.R_rect[side], rectified.K)
        seen.append(cv2.remap(table, pixels.astype(np.float32), None, cv2.INTER_LINEAR)[0])
    assert seen[0][:, 1] == pytest.approx(seen[1][:, 1], abs=0.06)
    depth = points @ rectified.R_rect[0][2]
    assert seen[0][:, 0] - seen[1][:, 0] == pytest.approx(rectified.focal_times_baseline / depth, abs=0.06)


@pytest.mark.parametrize("side", [0, 1])
def test_flow_is_the_derivative_of_the_projection(side):
    edges, twist = random_edges(50), np.array([0.5, -0.3, 1.0, 0.4, -0.6, 0.8])
    before, now, after = (
        e.project(edges, inverse(moved(np.eye(4), dt * twist)), twist, side, PINHOLE, ALIGNED)
        for dt in (-5e-3, 0, 5e-3)
    )
    for axis in "uv":
        assert now[f"flow_{axis}"] == pytest.approx((after[axis] - before[axis]) / 0.01, abs=0.1)


def test_an_event_is_measured_at_its_own_time_and_only_with_its_polarity():
    edge = np.array([(0, 0, 0.5, 1, 0, 0, 0, 0, 0, 1)], EDGE)
    seen = e.project(edge, np.eye(4), np.array([0, 0, 0, 0, 5.0, 0]), 0, PINHOLE, ALIGNED)  # 1 px a ms to the left
    events = np.array(
        [[164.5, 121, -0.004, 1], [160, 120, 0, -1], [160, 124, 0, 1], [156.5, 119, 0.004, 1]], np.float32
    )
    sums = np.zeros(1, e.EVENT_SUMS)
    e.observe(seen, events, (0.0, 0.01), (1.5, 10.0), 0, PINHOLE, sums)
    assert sums[["count", "r", "ss"]].item() == pytest.approx([2, 1, 2], abs=1e-3)


def test_correlation_is_zncc():
    a, b = texture().astype(np.int8), texture()[::-1].astype(np.int8)
    work = matching.workspace(5, 37)
    best = matching.correlate(a, b, 80, 30, 20, 28, 37, work)
    expected = [np.corrcoef(a[25:36, 75:86].ravel(), b[23:34, u - 5 : u + 6].ravel())[0, 1] for u in range(20, 57)]
    assert work[-1][:37] == pytest.approx(expected, abs=1e-3)
    assert best == np.argmax(expected)


@given(st.floats(0, 25))
def test_matching_finds_a_fraction_of_a_pixel_and_spares_the_border(disparity):
    right = cv2.warpAffine(texture(), np.array([[1, 0, -disparity], [0, 1, 0]]), (160, 60))
    pixels = np.array([(60, 20), (90, 30), (120, 40), (0, 0), (159, 59), (160, 30), (-1, 30)], np.int32)
    found = matching.match(texture().astype(np.int8), right.astype(np.int8), pixels, -2, 32, 0, 5)
    assert found[:3, matching.DISPARITY] == pytest.approx(disparity, abs=0.2)
    assert (found[3:, matching.SCORE] == matching.NO_MATCH).all()


def test_relocation_finds_a_moved_camera_and_refuses_another_place():
    old, T_old_new = random_edges(1500), moved(np.eye(4), np.array([0.1, -0.05, 0.08, 0.1, -0.2, 0.03]))
    seen = e.project(old, inverse(T_old_new), STILL, 0, PINHOLE, ALIGNED)
    fresh = np.zeros_like(old)
    fresh["x"], fresh["y"] = (seen["u"] - PINHOLE[1]) / PINHOLE[0], (seen["v"] - PINHOLE[2]) / PINHOLE[0]
    fresh[["rho", "nx", "ny"]] = seen[["rho", "nx", "ny"]]
    assert relocate(old, fresh[seen["rho"] > 0], PINHOLE) == pytest.approx(T_old_new, abs=2e-3)
    assert relocate(old, random_edges(1400, seed=1), PINHOLE) is None


def test_the_cloud_stays_bounded_and_keeps_its_extent():
    cloud, rng = Cloud(1000, 0.01), np.random.default_rng(0)
    for x in range(50):
        cloud.add(rng.uniform((x, 0, 0), (x + 1, 1, 1), (400, 3)).astype(np.float32))
    points = cloud.including(np.empty((0, 3), np.float32))
    assert len(points) <= 1000
    assert len(np.unique(points[:, 0].astype(int))) == 50


@pytest.mark.parametrize(
    ("given_settings", "message"),
    [({"edge_ponts": 1}, "nearest is 'edge_points'"), ({"edge_points": 1}, "500 to"), ({"use_imu": "no"}, "like True")],
)
def test_a_bad_setting_is_refused_with_its_reason(given_settings, message):
    with pytest.raises(SettingsError, match=message):
        Settings.from_mapping(given_settings)


def test_the_core_imports_neither_ros_nor_files():
    code = "import sys, esvo_py.pipeline; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "esvo_py.mapping.stage" in modules
    assert not [name for name in modules if name.startswith(("rclpy", "rosbags", "h5py", "esvo_py.io", "esvo_py.ros"))]
