import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation, Slerp

from esvo_py.errors import ResultsError
from esvo_py.evaluation.trajectory import poses_at, score_trajectory, usable
from esvo_py.io.results import read_poses

T = np.arange(1001) / 100
CIRCLE = np.column_stack([T, np.cos(T), np.sin(T), 0 * T, Rotation.from_rotvec(np.outer(T, (0, 0, 1))).as_quat()])


def in_another_world(rows, seed, scale=1.0):
    R = Rotation.random(random_state=seed)
    turned = (R * Rotation.from_quat(rows[:, 4:])).as_quat()
    return np.column_stack([rows[:, 0], scale * R.apply(rows[:, 1:4]) + seed, turned])


@pytest.mark.parametrize(("name", "ate_cm"), [("flying1", 7.58), ("rpg_bin", 2.27), ("dsec_04a", 48.78)])
def test_published_trajectories_give_their_listed_errors(real_data, name, ate_cm):
    folder = real_data / "trajectories" / name
    score = score_trajectory(read_poses(folder / "esvo2.txt"), read_poses(folder / "groundtruth.txt"))
    assert round(100 * score.ate_m, 2) == ate_cm
    assert ("Note" in score.describe()) == (name == "dsec_04a")  # its truth has other axes


@given(seed=st.integers(0, 1000), alignment=st.sampled_from(["se3", "sim3", "first"]))
def test_the_choice_of_world_is_no_error(seed, alignment):
    score = score_trajectory(in_another_world(CIRCLE, seed), CIRCLE, alignment)
    assert max(score.ate_m, score.rotation_deg, score.rpe_m, score.rpe_deg) < 1e-6
    assert (score.coverage, score.span_s, score.path_m) == pytest.approx((1, 10, 10), abs=1e-3)


def test_scale_is_an_error_unless_it_is_aligned():
    small = in_another_world(CIRCLE, 1, scale=0.9)
    rigid, scaled = score_trajectory(small, CIRCLE), score_trajectory(small, CIRCLE, "sim3")
    assert rigid.ate_m == pytest.approx(0.1 * np.sqrt(CIRCLE[:, 1:4].var(0).sum()))
    assert rigid.rpe_m == pytest.approx(0.1 * 2 * np.sin(0.5), rel=0.01)
    assert (scaled.ate_m, scaled.scale) == pytest.approx((0, 1 / 0.9), abs=1e-9)


def test_a_drift_in_heading_is_the_relative_error():
    drifting = CIRCLE.copy()
    drifting[:, 4:] = Rotation.from_rotvec(np.outer(T, (0, 0, 1 + np.radians(2)))).as_quat()
    assert score_trajectory(drifting, CIRCLE).rpe_deg == pytest.approx(2, rel=0.01)


@given(seed=st.integers(0, 1000))
def test_interpolation_agrees_with_scipy(seed):
    rotations, t = Rotation.random(5, random_state=seed), np.linspace(0, 4, 23)
    rows = np.column_stack([np.arange(5), np.ones((5, 3)), rotations.as_quat()])
    assert np.allclose(poses_at(rows, t)[:, :3, :3], Slerp(np.arange(5), rotations)(t).as_matrix())


def test_gaps_lower_the_coverage_and_are_not_interpolated():
    with_gap = CIRCLE[(T <= 2) | (T >= 7)]
    assert score_trajectory(with_gap, CIRCLE).coverage == pytest.approx(0.51, abs=0.01)
    score = score_trajectory(CIRCLE, with_gap)
    assert (score.poses, score.ate_m) == pytest.approx((len(with_gap), 0), abs=1e-9)


def test_a_recordings_invalid_and_repeated_poses_are_left_out():
    junk = [(3.005, 0, 0, 0, 0, 0, 0, 0), (4.005, np.nan, 0, 0, 0, 0, 0, 1), CIRCLE[5]]
    assert np.array_equal(usable(np.vstack([junk, CIRCLE[::-1]])), CIRCLE)


@pytest.mark.parametrize("rows", [CIRCLE + np.eye(8)[0] * 100, CIRCLE[:0]])
def test_no_overlap_names_both_spans(rows):
    with pytest.raises(ResultsError, match=r"truth 0\.000 to 10\.000 s"):
        score_trajectory(rows, CIRCLE)
