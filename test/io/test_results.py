import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from esvo_py.data import DepthImage, Frame
from esvo_py.errors import ResultsError
from esvo_py.io import results
from esvo_py.io.results_streams import MAX_MOMENT_SIDE_PX, MAX_MOMENTS, DepthWriter, Moments, PoseWriter
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Rectified
from esvo_py.tracking.given import standing

RECTIFIED = Rectified((32, 24), np.array([[30.0, 0, 16], [0, 30, 12], [0, 0, 1]]), 0.1, (np.eye(3), np.eye(3)))
CLEAN = "1.5 1.25 2 3 0 0 0 1\n2.5 -4 5 6 0.6 0 0 0.8\n"


@given(t_us=st.integers(-(10**7), 2 * 10**15), seed=st.integers(0, 1000))
def test_a_row_is_on_disk_at_once_and_exact_to_the_microsecond(tmp_path_factory, t_us, seed):
    folder, R = tmp_path_factory.mktemp("row"), Rotation.random(random_state=seed).as_matrix()
    writer = PoseWriter(folder)
    writer.add(replace(standing(t_us), T_odom_left=transform(R, np.array([1.0, -2, 3]))))
    words = (folder / "trajectory.txt").read_text().removesuffix("\n").split(" ")
    writer.close()
    assert int(words[0].replace(".", "")) == t_us
    assert np.allclose(np.array(words[1:4], float), (1, -2, 3))
    assert np.allclose(Rotation.from_quat(np.array(words[4:], float)).as_matrix(), R, atol=1e-7)


def test_depth_and_confidence_stay_in_step(tmp_path):
    depth = np.full((24, 32), np.nan, np.float32)
    depth[3, 4] = 2.5
    writer = DepthWriter(tmp_path, RECTIFIED)
    for t_us, confidence in ((50_000, None), (100_000, np.ones_like(depth)), (150_000, None)):
        writer.add(DepthImage(t_us, depth, confidence), t_us * np.eye(4))
    writer.close()
    with h5py.File(tmp_path / "depth.h5") as file:
        assert file["t"][:].tolist() == [0.05, 0.1, 0.15]
        np.testing.assert_array_equal(file["depth"], [depth] * 3)
        np.testing.assert_array_equal(file["confidence"][:, 0, 0], [np.nan, 1, np.nan])
        assert file["T_world_rect"][:, 0, 0].tolist() == [50_000, 100_000, 150_000]
        np.testing.assert_array_equal(file["K"], RECTIFIED.K)


def test_depth_stops_before_the_disk_is_full(tmp_path, monkeypatch):
    writer, image = DepthWriter(tmp_path, RECTIFIED), DepthImage(0, np.ones((24, 32), np.float32))
    writer.add(image, np.eye(4))
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(ResultsError, match="MB left"):
        writer.add(image, np.eye(4))
    writer.close()
    with h5py.File(tmp_path / "depth.h5") as file:
        assert len(file["depth"]) == 1


@pytest.mark.parametrize("count", [0, 100])
def test_a_map_reads_back_and_a_cut_one_is_refused(tmp_path, count):
    points, path = np.random.default_rng(0).normal(size=(count, 3)), tmp_path / "map.ply"
    results.write_map(path, points)
    np.testing.assert_array_equal(results.read_map(path), points.astype(np.float32))
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(ResultsError, match="cut short"):
        results.read_map(path)


@pytest.mark.parametrize("columns", [3, 6])
def test_a_map_in_utm_coordinates_is_exact(tmp_path, columns):
    points = np.random.default_rng(0).random((50, columns))
    points[:, :3] += 465_000, 5_247_000, 400
    results.write_map(tmp_path / "map.ply", points)
    np.testing.assert_array_equal(results.read_map(tmp_path / "map.ply"), points[:, :3])


@pytest.mark.parametrize("seconds", [2, 7, 300])
def test_moments_are_few_small_and_spread(tmp_path, seconds):
    moments, surface = Moments(tmp_path), np.zeros((720, 1280), np.int8)
    for t_us in range(0, seconds * 10**6, 50_000):
        moments.add(Frame(t_us, surface, surface, 0.03, ()), None)
    moments.close()
    with np.load(tmp_path / "moments.npz") as file:
        assert 5 <= len(file["t"]) <= MAX_MOMENTS
        assert file["t"][-1] > 0.75 * seconds
        assert max(file["surface"].shape) <= MAX_MOMENT_SIDE_PX


FULL_DISK = """
import resource, sys, numpy as np
from pathlib import Path
from esvo_py.data import DepthImage
from esvo_py.errors import ResultsError
from esvo_py.io import results
from esvo_py.io.results_streams import DepthWriter, PoseWriter
from esvo_py.rig import Rectified
from esvo_py.tracking.given import standing

folder, noise = Path(sys.argv[1]), np.random.default_rng(0).random((24, 32), np.float32)
results.write_map(folder / "map.ply", np.ones((2, 3)))
poses = PoseWriter(folder)
depths = DepthWriter(folder, Rectified((32, 24), np.eye(3), 0.1, (np.eye(3), np.eye(3))))
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
for write in (
    lambda n: poses.add(standing(n)),
    lambda n: depths.add(DepthImage(n, noise), np.eye(4)),
    lambda n: results.write_map(folder / "map.ply", np.ones((20_000, 3))),
):
    try:
        for n in range(10_000):
            write(n)
    except ResultsError as error:
        print(error)
depths.close()
"""


def test_a_full_disk_gives_one_line_and_leaves_whole_files(tmp_path):
    done = subprocess.run([sys.executable, "-B", "-c", FULL_DISK, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.startswith("cannot write") for line in done.stdout.splitlines()] == [True] * 3
    assert (tmp_path / "trajectory.txt").read_text().endswith(" 0.50000000\n")
    assert len(results.read_quality(tmp_path)) > 1000
    with h5py.File(tmp_path / "depth.h5") as file:
        assert len(file["t"]) == len(file["depth"]) > 10
        assert np.isfinite(file["depth"][:]).all()
    assert len(results.read_map(tmp_path / "map.ply")) == 2
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
        "# timestamp tx ty tz qx qy qz qw\n" + CLEAN.replace(" ", "\t").rstrip(),
        "Run 7, second try\nt,x,y,z,qx,qy,qz,qw\n" + CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(" ", ";").replace(".", ",") + ";;;;;;;\n",
        CLEAN.replace(".", ",").replace("\n", " # checked\n"),
        "".join(reversed(CLEAN.splitlines(keepends=True))) + CLEAN.splitlines()[0],
    ],
)
def test_poses_as_people_save_them(tmp_path, text):
    (tmp_path / "poses.txt").write_bytes(text.encode())
    assert np.allclose(results.read_poses(tmp_path / "poses.txt"), np.array(CLEAN.split(), float).reshape(2, 8))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no poses"),
        ("#ROSBAG V2.0\n\0\0", "not plain text"),
        (CLEAN.replace("1.5", "n/a"), "line 1"),
        (CLEAN + "3.5 1 2", "line 3"),
        (CLEAN.replace("5 6", "nan 6"), "line 2"),
        (CLEAN.replace("0 0 0 1", "0 0 0 0"), "length 1"),
        ("t x y z qw qx qy qz\n" + CLEAN, "order"),
        ("1.7E+09 0 0 0 0 0 0 1\n" * 5, "more digits"),
    ],
)
def test_bad_poses_name_their_cause(tmp_path, text, cause):
    (tmp_path / "poses.txt").write_text(text)
    with pytest.raises(ResultsError, match=cause):
        results.read_poses(tmp_path / "poses.txt")
