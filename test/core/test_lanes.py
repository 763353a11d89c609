"""Lanes compute what NumPy does."""

import math

import numba
import numpy as np
import pytest

from esvo_py.numerics.lanes import LANE_NUMBERS, as_lanes, converted, greatest, load, store, total, where


@numba.njit
def arithmetic(a, b, out):
    x, y = load(a, 1), converted(load(b, 0), np.float32)
    store(out, 0, where((x > y) & (y != 2), math.sqrt(abs(x)) / 3, max(-x * y, 1 - y)))
    return total(x), greatest(y), total(where(load(LANE_NUMBERS, 0) < 3, load(b, 0) >> 1, 0))


@numba.njit
def sum_rows(table):
    rows = as_lanes(table)
    for k in range(1, len(rows)):
        rows[0] += rows[k]


def test_arithmetic():
    rng = np.random.default_rng(0)
    a, b, out = rng.normal(0, 5, 9).astype(np.float32), rng.integers(-4, 5, 8, np.int32), np.empty(8, np.float32)
    x = a[1:]
    assert arithmetic(a, b, out) == pytest.approx((x.sum(), b.max(), (b[:3] >> 1).sum()), abs=1e-4)
    assert out == pytest.approx(np.where((x > b) & (b != 2), np.sqrt(np.abs(x)) / 3, np.maximum(-x * b, 1 - b)))


def test_a_view_of_lanes_writes_through():
    table = np.random.default_rng(0).normal(size=(5, 8))
    expected = table.sum(0)
    sum_rows(table)
    assert table[0] == pytest.approx(expected)


def test_bounds_checks_cover_the_last_lane():
    checked = numba.njit(lambda a, at: total(load(a, at)), boundscheck=True)
    assert checked(np.ones(9), 1) == 8
    with pytest.raises(IndexError):
        checked(np.ones(9), 2)
