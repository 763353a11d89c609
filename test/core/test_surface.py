"""Time surfaces from events whose right result is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from esvo_py.data import EVENT, LEFT, RIGHT
from esvo_py.numerics.geometry import transform
from esvo_py.rig import Camera, Rig
from esvo_py.settings import Settings
from esvo_py.surface.stage import TimeSurfaces

WIDTH, HEIGHT = 120, 90
CAMERA = Camera((WIDTH, HEIGHT), np.array([[100.0, 0, 59.5], [0, 100, 44.5], [0, 0, 1]]), "radtan", np.zeros(4))
RIG = Rig(CAMERA, CAMERA, transform(np.eye(3), np.array([-0.1, 0, 0])))


def events(t, x, y, p):
    columns = [column.ravel() for column in np.broadcast_arrays(t, x, y, p)]
    made = np.zeros(len(columns[0]), EVENT)
    made["t"], made["x"], made["y"], made["p"] = columns
    return made[np.argsort(made["t"], kind="stable")]


def sweep(polarity, start_us=0, us_per_px=1000):
    """A vertical edge that crosses 100 columns."""
    x = np.arange(100)[:, None]
    return events(start_us + x * us_per_px + 500, x, np.arange(HEIGHT), polarity)


def run(stream, until_us, settings=None):
    surfaces = TimeSurfaces(RIG, settings or Settings())
    surfaces.add(LEFT, stream)
    surfaces.add(RIGHT, stream)
    slices, frames = zip(*surfaces.advance(until_us))
    return surfaces, slices, [frame for frame in frames if frame]


@pytest.mark.parametrize("polarity", [0, 1])
def test_an_edge_leaves_a_signed_fading_trail(polarity):
    _, slices, frames = run(sweep(polarity), 100_000)
    row = frames[0].left[40].astype(float) * (2 * polarity - 1)
    ages_s = (49.5 - np.arange(40, 50)) * 1e-3
    assert row[40:50] == pytest.approx(127 * np.exp(-ages_s / frames[0].decay_s), abs=12)
    assert not row[50:].any()
    u, _, t, sign = slices[3].left.T
    assert u == pytest.approx(39.5 + 1000 * t, abs=1e-3)
    assert (sign == 2 * polarity - 1).all()


def test_the_trail_is_as_long_at_any_speed():
    fast, slow = (run(sweep(1, us_per_px=step), 50 * step)[2][-1].left[40] for step in (1000, 10_000))
    assert abs(int((fast > 40).sum()) - int((slow > 40).sum())) <= 1


def test_noise_is_not_taken_for_edges():
    rng = np.random.default_rng(0)
    noise = events(*(rng.integers(limit, size=100_000) for limit in (10**6, WIDTH, HEIGHT, 2)))
    _, slices, frames = run(noise, 10**6)
    assert sum(len(piece.left) for piece in slices) < 0.08 * len(noise)
    assert not any(piece.has_edges for piece in slices)
    assert (np.abs(frames[-1].left) > 70).mean() < 0.01


@pytest.mark.parametrize("hertz", [100, 120])
def test_flicker_is_filtered_and_named(hertz):
    half_periods = np.arange(hertz)[:, None, None]
    lamp = events(half_periods * 5e5 / hertz, np.arange(20, 60)[:, None], np.arange(20, 60), half_periods % 2)
    surfaces, slices, frames = run(lamp, 500_000)
    assert not any(len(piece.left) for piece in slices[3:])
    assert not frames[-1].left.any()
    assert [finding.kind for finding in surfaces.findings] == ["flicker"]


@pytest.mark.parametrize("hertz", [100, 120])
def test_stripes_that_pass_as_often_as_a_lamp_flickers_are_kept(hertz):
    edges, x = np.arange(hertz)[:, None, None], np.arange(20, 100)[:, None]
    stripes = events((edges + x / 8) * 5e5 / hertz, x, np.arange(30, 40), edges % 2)  # 8 px wide
    surfaces, slices, frames = run(stripes, 500_000)
    assert min(len(piece.left) for piece in slices[15:]) > 500
    assert frames[-1].left[35, 25:95].any()
    assert not surfaces.findings


def test_a_hot_pixel_is_masked_even_on_an_edge():
    hot = events(np.arange(0, 700_000, 1000), 50, 40, 1)
    stream = np.sort(np.concatenate([hot, sweep(1, 600_000)]), order="t").astype(EVENT)
    surfaces, slices, _ = run(stream, 700_000)
    assert not any((np.rint(piece.left[:, :2]) == (50, 40)).all(1).any() for piece in slices[60:])
    assert surfaces.findings[0].message.startswith("2 hot pixels")
    assert surfaces.hot_pixels == {"left": [[50, 40]], "right": [[50, 40]]}


def test_a_burst_is_thinned_where_it_is_dense():
    dense = events(np.arange(4)[:, None, None] * 100, np.arange(1, 20)[:, None], np.arange(1, 20), 1)
    sparse = events(5000, np.arange(100, 104)[:, None], np.arange(68, 72), 1)
    kept = run(np.concatenate([dense, sparse]).astype(EVENT), 10_000, Settings(events_per_slice=800))[1][0].left
    assert 750 < len(kept) <= 800
    assert (kept[:, 0] > 90).sum() == len(sparse)


def test_old_events_stay_old_over_hours():
    surfaces = TimeSurfaces(RIG, Settings())
    for start_us in (0, 268_450_000, 7_200_000_000):
        surfaces.add(LEFT, sweep(1, start_us)[: 50 * HEIGHT if start_us else None])
        *_, (_, frame) = surfaces.advance(start_us + (50_000 if start_us else 100_000))
    assert frame.left[40, 49] > 100
    assert not frame.left[:, 50:].any()


@given(st.lists(st.tuples(st.integers(0, 99_999), st.integers(0, 130), st.integers(0, 100), st.integers(0, 255))))
def test_any_coordinates_are_safe_and_those_outside_are_counted(rows):
    stream = events(*np.array([(0, WIDTH, 0, 1), *rows]).T)
    surfaces, slices, _ = run(stream, 100_000)
    assert len(slices) == 10
    assert surfaces.dropped["events outside the sensor"] == 2 * ((stream["x"] >= WIDTH) | (stream["y"] >= HEIGHT)).sum()
