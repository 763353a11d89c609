"""The Student-t filter of inverse depth."""

import numpy as np
import pytest

from esvo_py.depth.fusion import DEGREES_OF_FREEDOM, DepthFilter, student_t_update
from esvo_py.numerics.geometry import apply, inverse, rotation, transform

K, FOCAL_TIMES_BASELINE, SHAPE = np.array([[100.0, 0, 40], [0, 100, 30], [0, 0, 1]]), 20.0, (60, 80)


def everywhere(value):
    return np.full(SHAPE, value, np.float32)


def test_the_update_is_the_conditional_of_a_joint_student_t():
    """Estimate and noise share one random scale. Among the draws that gave a measurement, the truth is as stated."""
    rng, nu = np.random.default_rng(0), DEGREES_OF_FREEDOM
    scale = np.sqrt((nu - 2) / rng.chisquare(nu, 3_000_000))
    truth = 10 + scale * rng.normal(0, 0.6, len(scale))
    measured = truth + scale * rng.normal(0, 0.4, len(scale))
    for value in (10.0, 11.5):
        chosen = truth[np.abs(measured - value) < 0.05]
        assert student_t_update(10.0, 0.36, value, 0.16) == pytest.approx((chosen.mean(), chosen.var()), rel=0.05)


def test_heavy_tails_and_false_matches_are_averaged_away():
    rng, fused = np.random.default_rng(0), DepthFilter(SHAPE, K, FOCAL_TIMES_BASELINE, drift_px2_s=0.1)
    for step in range(20):
        fused.predict(step * 100_000, np.eye(4))
        measured = 10 + 0.35 * rng.standard_t(4, SHAPE)
        false = rng.random(SHAPE) < 0.1
        fused.update(np.where(false, rng.uniform(1, 40, SHAPE), measured).astype(np.float32), everywhere(0.25))
    errors = fused.estimates["disparity"] - 10
    assert np.median(np.abs(errors)) < 0.5 * np.median(np.abs(measured - 10))
    assert np.mean(np.abs(errors) < 1) > 0.98
    assert np.mean(np.abs(errors) < 3 * np.sqrt(fused.estimates["variance"])) > 0.9


def test_an_estimate_is_carried_to_where_its_point_is_seen_next():
    fused, disparity = DepthFilter(SHAPE, K, FOCAL_TIMES_BASELINE, 0.0), everywhere(0)
    disparity[20, 50] = 10
    fused.update(disparity, everywhere(0.1))
    T_world_rect = transform(rotation(np.array([0.02, 0.05, -0.1])), np.array([0.1, -0.05, 0.4]))
    fused.predict(100_000, T_world_rect)
    (point,) = apply(inverse(T_world_rect), np.array([[0.2, -0.2, 2.0]]))
    (estimate,) = fused.estimates[fused.estimates["disparity"] > 0]
    assert (estimate["u"], estimate["v"]) == pytest.approx((K @ point)[:2] / point[2], abs=1e-3)
    assert estimate["disparity"] == pytest.approx(FOCAL_TIMES_BASELINE / point[2])
    assert estimate["variance"] == pytest.approx(0.1 * (2 / point[2]) ** 4, rel=1e-4)


def test_a_new_surface_takes_over_and_an_unseen_one_is_forgotten():
    fused = DepthFilter(SHAPE, K, FOCAL_TIMES_BASELINE, drift_px2_s=1.0)
    for step, disparity in enumerate([10] * 8 + [20] * 3):
        fused.predict(step * 100_000, np.eye(4))
        fused.update(everywhere(disparity), everywhere(0.25))
    assert fused.estimates["disparity"] == pytest.approx(20)
    fused.predict(4_000_000, np.eye(4))
    assert fused.estimates["disparity"].all()
    fused.predict(5_100_000, np.eye(4))
    assert not fused.estimates["disparity"].any()
