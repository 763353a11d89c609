import numpy as np
import pytest

from esvo_py.numerics.geometry import inverse, moved
from esvo_py.slam import edgelets
from esvo_py.slam.place_map import PlaceMap
from esvo_py.slam.places import Place
from esvo_py.slam.pose_graph import Constraint, Kind, covariance

COUNT = 40
INFORMATION = np.linalg.inv(covariance((0.01, 0.005), 1.0))
STEP = np.array([1, 0, 0, 0, 0, 2 * np.pi / COUNT])
FREE = set(range(1, COUNT))


def chain(step):
    poses = [np.eye(4)]
    while len(poses) < COUNT:
        poses.append(moved(poses[-1], step))
    return np.array(poses)


TRUTH = chain(STEP)


def ring(bias=(0, 0, 0, 0, 0, 0.002), has_gravity=False):
    place_map = PlaceMap(20.0)
    for number, pose in enumerate(chain(STEP + bias)):
        place_map.places[number] = Place(pose, edgelets.NONE, 1.0, has_gravity, np.empty((0, 3), np.float32))
    place_map.constraints = [
        Constraint(n - 1, n, place_map.between(n - 1, n), INFORMATION, Kind.ODOMETRY) for n in range(1, COUNT)
    ]
    return place_map


def close(place_map, *pairs, wrong_m=0.0):
    error = np.array([wrong_m, 0, 0, 0, 0, 0])
    loops = [Constraint(a, b, moved(inverse(TRUTH[a]) @ TRUTH[b], error), INFORMATION, Kind.LOOP) for a, b in pairs]
    place_map.constraints += loops
    place_map.optimise(FREE, loops)
    return loops


def worst_m(place_map):
    return max(np.linalg.norm(p.T_map_place[:3, 3] - TRUTH[n, :3, 3]) for n, p in place_map.places.items())


def test_one_true_loop_is_accepted_however_far_the_poses_are_from_it():
    place_map = ring()
    assert worst_m(place_map) > 0.4
    close(place_map, (0, 39))
    assert worst_m(place_map) < 0.04
    assert not place_map.broken


@pytest.mark.parametrize("true_loops", [[], [(0, 39)]])
def test_a_false_loop_does_not_bend_the_map(true_loops):
    place_map = ring()
    close(place_map, *true_loops)
    before = place_map.poses(place_map.places)
    assert set(close(place_map, (5, 30), wrong_m=3.0)) == place_map.broken
    assert np.allclose(place_map.poses(place_map.places), before, atol=2e-3)


def test_a_false_loop_that_got_in_is_outvoted_by_later_ones():
    place_map = ring()
    false = close(place_map, (0, 37), wrong_m=0.8)
    assert not place_map.broken
    close(place_map, (0, 38), (1, 38), (1, 39))
    assert place_map.broken == set(false)
    assert worst_m(place_map) < 0.04


def test_gravity_holds_the_places_upright():
    def worst_tilt_deg(has_gravity):
        place_map = ring((0, 0, 0, 0, 0.01, 0), has_gravity)
        close(place_map, (0, 1))
        ups = place_map.poses(place_map.places)[:, :3, 2]
        return np.degrees(np.arccos((ups @ ups[0]).clip(-1, 1)).max())

    assert worst_tilt_deg(True) < worst_tilt_deg(False) / 2


def test_merging_a_place_keeps_the_solution():
    place_map = ring()
    close(place_map, (0, 38), (1, 39), (0, 39))
    T_map_place = place_map.places[39].T_map_place
    assert np.allclose(place_map.places[0].T_map_place @ place_map.merge(39, 0), T_map_place)
    assert len({frozenset((c.a, c.b)) for c in place_map.constraints}) == len(place_map.constraints) == 39
    before = place_map.poses(place_map.places)
    place_map.optimise(FREE)
    assert np.allclose(place_map.poses(place_map.places), before, atol=2e-3)


def test_a_reversed_constraint_weighs_an_error_alike():
    rng = np.random.default_rng(0)
    root, T_a_b, step = rng.normal(size=(6, 6)), moved(np.eye(4), rng.normal(size=6)), rng.normal(0, 1e-5, 6)
    forward = Constraint(0, 1, T_a_b, root @ root.T, Kind.LOOP)
    error = T_a_b @ inverse(moved(T_a_b, step))
    step_back = np.r_[error[:3, 3], error[2, 1], error[0, 2], error[1, 0]]
    expected = step @ forward.information @ step
    assert step_back @ forward.reversed().information @ step_back == pytest.approx(expected, rel=1e-3)
