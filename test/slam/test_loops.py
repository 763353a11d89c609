from dataclasses import replace

import corridors
import numpy as np
import pytest
from corridors import LAP_M, RIG, building, drive

from esvo_py.evaluation.trajectory import poses_at
from esvo_py.io.results_streams import within_gaps
from esvo_py.numerics.geometry import R_BODY_OPTICAL, apply, inverse, moved, transform
from esvo_py.settings import Settings
from esvo_py.slam import loop_detector, stage
from esvo_py.slam.stage import Slam

SCENE = building()


@pytest.fixture(scope="module")
def lap():
    return drive(SCENE, 0, LAP_M + 8)


@pytest.fixture(scope="module")
def mapped(lap):
    return lap.through()


def kinds(slam):
    return [finding.kind for finding in slam.findings]


def test_a_loop_removes_the_drift_of_the_path_and_the_cloud(lap, mapped):
    assert lap.errors_m().max() > 0.5
    assert lap.errors_m(mapped).max() < 0.15
    in_building = apply(lap.truth[0] @ inverse(transform(R_BODY_OPTICAL)), mapped.points())
    off_the_walls = np.abs(np.hypot(*in_building[:, :2].T) - corridors.RADIUS_M) - corridors.HALF_WIDTH_M
    assert np.percentile(np.abs(off_the_walls), 90) < 0.1
    assert (np.linalg.norm(np.diff(mapped.loop_lines(), axis=1), axis=2) < 1).all()


def test_the_correction_is_spread_over_the_whole_path(lap, mapped):
    steps = np.linalg.norm(np.diff(lap.positions(mapped), axis=0), axis=1)
    assert np.abs(steps - corridors.STEP_M).max() < 0.01


def test_loops_close_without_gravity():
    run = drive(SCENE, 0, LAP_M + 8, imu=False)
    assert run.errors_m(run.through()).max() < 0.15


def test_the_result_repeats_exactly(lap, mapped):
    assert np.array_equal(lap.through().corrections()[1], mapped.corrections()[1])


def test_without_a_loop_nothing_is_corrected(lap):
    for slam in (drive(SCENE, 0, LAP_M - 6).through(), lap.through(close_loops=False)):
        assert not slam.corrects
        assert np.allclose(slam.corrections()[1], np.eye(4))


def test_drift_far_beyond_the_expected_is_corrected_once_several_loops_agree():
    run = drive(SCENE, 0, LAP_M + 12, drift=5)
    slam = run.through()
    a_lap_ago = -1 - round(LAP_M / corridors.STEP_M)
    before, after = (np.linalg.norm(path[-1] - path[a_lap_ago]) for path in (run.positions(), run.positions(slam)))
    assert before > 2.5
    assert after < 0.1
    assert len(set(slam.map.constraints)) == len(slam.map.constraints)


def test_a_recognition_that_the_odometry_rules_out_is_refused_and_reported(monkeypatch):
    first, twin = drive(SCENE, 0, 10, drift=0), drive(SCENE, 2, 9, drift=0, seed=1)
    T_world_twin = first.keyframes[-1].T_world_rect @ inverse(twin.keyframes[0].T_world_rect)
    later = [replace(k, t_us=k.t_us + 10**7, T_world_rect=T_world_twin @ k.T_world_rect) for k in twin.keyframes]
    run = replace(first, keyframes=first.keyframes + later)
    monkeypatch.setattr(loop_detector, "WORST_DRIFT", 1.0)  # or it would not even be looked for
    slam = run.through()
    assert kinds(slam) == ["loop_refused"]
    assert np.allclose(run.positions(slam), run.positions(), atol=1e-3)


def test_keyframes_without_edges_do_no_harm(lap, mapped):
    run = drive(SCENE, 10, 24, seed=1)
    run.keyframes[30:37] = [replace(k, edges=k.edges[:0]) for k in run.keyframes[30:37]]
    run.keyframes[40].edges["slope"][0] = np.nan
    slam = run.through(mapped.map)
    assert run.errors_m(slam, lap).max() < 0.15


def test_identical_doors_alone_close_no_loop():
    assert drive(building(posters=0), 0, LAP_M + 8, drift=4).through().loops == 0


def test_pieces_are_joined_when_they_meet_again():
    run = drive(SCENE, 0, LAP_M + 8, drift=0.1, dark=(15, 20))
    assert run.errors_m().max() > 2
    slam = run.through()
    assert slam.figures()["pieces"] == 1
    assert run.errors_m(slam).max() < 0.1
    assert drive(SCENE, 0, 30, dark=(15, 20)).through().figures()["pieces"] == 2


def test_the_error_of_a_bridged_gap_stays_in_the_gap():
    run = drive(SCENE, 0, LAP_M + 8, drift=0.1, dark=(15, 22), bridged=True)
    assert run.errors_m(run.through())[run.truth[:, 0, 3] > 0].max() < 0.1


def test_a_correction_changes_only_while_the_camera_is_blind():
    rows = np.array([[t, x, 0, 0, 0, 0, 0, 1] for t, x in ((0, 0), (1, 1), (2, 5))], float)
    x = poses_at(within_gaps(rows, np.arange(1.4, 1.605, 0.01)), np.array([0.5, 1.39, 1.5, 1.61]))[:, 0, 3]
    assert x == pytest.approx([0.5, 1, 3, 5], abs=1e-3)


def test_more_laps_do_not_grow_the_map():
    def size(slam):
        places = slam.map.places.values()
        return np.array([len(places), len(slam.map.constraints), sum(len(p.edgelets) + len(p.cloud) for p in places)])

    run, slam, sizes = drive(SCENE, 0, 6 * LAP_M), Slam(RIG, Settings()), []
    for keyframe in run.keyframes:
        slam.step(keyframe)
        if keyframe.id == len(run.keyframes) // 3:
            sizes = size(slam)
    slam.finish()
    assert (size(slam) < 1.2 * sizes).all()
    assert run.errors_m(slam).max() < 0.15


def test_a_full_map_stops_growing_and_says_so(monkeypatch):
    monkeypatch.setattr(stage, "MOST_PLACES", 12)
    run = drive(SCENE, 0, 25, drift=0)
    slam = run.through()
    assert len(slam.map.places) == 12
    assert kinds(slam) == ["map_full"]
    assert run.errors_m(slam).max() < 1e-6


def test_the_cloud_keeps_to_its_limit(lap):
    assert 500 < len(lap.through(map_points=1000).points()) <= 1000


@pytest.mark.parametrize(("start_m", "aside_m", "turned_deg"), [(12, 0.3, 0), (25, -0.6, 0), (33, 0, 25)])
def test_a_second_visit_is_localised_within_three_seconds(lap, mapped, start_m, aside_m, turned_deg):
    saved = mapped.map_to_save(np.eye(3))
    before = saved.poses(saved.places)
    run = drive(SCENE, start_m, start_m + 8, seed=1, aside_m=aside_m, turned_deg=turned_deg)
    slam, localised = Slam(RIG, Settings(), saved), []
    for keyframe in run.keyframes:
        slam.step(keyframe)
        localised.append(slam.localised)
    slam.finish()
    assert not localised[0]
    assert all(localised[3_000_000 // corridors.STEP_US :])
    assert run.errors_m(slam, lap).max() < 0.15
    assert not slam.findings
    assert np.array_equal(saved.poses(saved.places), before)
    assert np.array_equal(slam.map.poses(saved.places), before)


def test_another_building_with_the_same_doors_is_not_mistaken_for_the_map(mapped):
    slam = drive(building(seed=1), 0, 30).through(mapped.map)
    assert not slam.localised
    assert kinds(slam) == ["not_localised"]
    assert list(slam.map_to_save(np.eye(3)).places) == list(mapped.map.places)


def test_a_loss_ends_the_localisation_until_the_map_is_found_again(lap, mapped):
    assert kinds(drive(SCENE, 10, 20.5, dark=(17, 20)).through(mapped.map)) == ["not_localised"]
    run = drive(SCENE, 10, 27, dark=(17, 20))
    slam = run.through(mapped.map)
    assert slam.localised
    assert run.errors_m(slam, lap).max() < 0.15


def test_a_hint_sets_the_pose_where_there_is_no_map():
    run, T_map_world = drive(SCENE, 0, 6), moved(np.eye(4), np.array([5, 2, 0, 0, 0, 1.0]))
    slam = Slam(RIG, Settings())
    for keyframe in run.keyframes:
        slam.step(keyframe)
        if keyframe.id == 10:
            slam.hint(T_map_world)
    slam.finish()
    assert np.allclose(run.positions(slam), apply(T_map_world, run.positions()))


def test_a_wrong_hint_is_not_believed_in_a_saved_map(lap, mapped):
    run, slam = drive(SCENE, 12, 26), Slam(RIG, Settings(), mapped.map)
    for keyframe in run.keyframes:
        slam.step(keyframe)
        if keyframe.id == 30:
            slam.hint(moved(np.eye(4), np.array([2.75, 0, 0, 0, 0, 0])) @ slam.T_map_world)
            assert not slam.localised
    slam.finish()
    assert slam.localised
    assert run.errors_m(slam, lap).max() < 0.15
