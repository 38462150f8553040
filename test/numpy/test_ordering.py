"""Sorts, partitions, medians and quantiles of Arrays, against NumPy's."""

import numpy as np
import pytest

import llgrad
import llgrad.numpy as xp
from support.against_numpy import check, host_calls

RANDOM = np.random.default_rng(0)
METHODS = """linear lower higher midpoint nearest inverted_cdf averaged_inverted_cdf hazen weibull
    closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased"""


def values(*shape, dtype=float, nans=0.0):
    x = (RANDOM.normal(size=shape) * 30).astype(dtype)
    if nans:
        x[RANDOM.random(shape) < nans] = np.nan
    return x


@pytest.mark.parametrize(
    ("x", "axis"),
    [
        (values(9001, nans=0.01), 0),
        (values(3, 333, dtype=np.int16), 1),
        (values(15, 37, dtype=np.float32, nans=0.1), 0),
        (values(37, 5).astype(np.int64).astype(np.uint64), 1),
        (values(4, 40, dtype=np.float16, nans=0.1).T, 0),
        (values(6, 7) > 0, None),
        (values(0, 3), 0),
    ],
)
def test_sort(x, axis):
    check(lambda x: np.sort(x, axis), x)


def test_a_sort_keeps_every_sign_of_zero():
    x = RANDOM.choice([-0.0, 0.0, -np.inf, np.inf, 1], 200)
    found, stable = (np.array(np.sort(xp.asarray(x), stable=flag)) for flag in (False, True))
    assert np.signbit(found).sum() == np.signbit(x).sum()
    assert stable.tobytes() == np.sort(x, stable=True).tobytes()


@pytest.mark.parametrize(
    ("x", "kth"),
    [
        (values(9001, nans=0.1), 17),
        (values(2, 600, dtype=int), (-1, 300)),
        (values(9), [0, 2, 3, 5]),
    ],
)
def test_partitions_put_each_rank_in_its_place(x, kth):
    with host_calls() as reasons:
        found, order = np.partition(xp.asarray(x), kth), xp.asarray(x).argpartition(kth)
    assert not reasons
    for parted in np.array(found), np.take_along_axis(x, np.array(order), -1):
        for k in np.atleast_1d(kth) % x.shape[-1]:
            parts = np.split(parted, [k, k + 1], -1)
            np.testing.assert_array_equal(np.concatenate([*map(np.sort, parts)], -1), np.sort(x))
    assert (np.sort(np.array(order)) == np.arange(x.shape[-1])).all()


@pytest.mark.parametrize(
    ("x", "axis"),
    [
        (values(4000), None),
        (values(12, 9, 5, dtype=np.float32, nans=0.3), 0),
        (values(3, 40, 41, nans=0.0002), (1, 2)),
        (values(6, 50, dtype=np.int8).T, 0),
        (np.full((2, 3), np.nan), 1),
    ],
)
def test_medians(x, axis):
    check(lambda x: (np.median(x, axis), np.nanmedian(x, axis, keepdims=True)), x)


def test_selection_survives_rows_that_mislead_its_sample():
    size = 6000
    rows = [np.zeros(size), np.arange(size) % 2, np.arange(size)[::-1], np.arange(size) % 16 == 0]
    rows += [*RANDOM.normal(size=(200, size))]  # a few of these miss their first bracket
    check(lambda x: np.quantile(x, [0.5, 0.97], 1, method="lower"), np.array(rows, float))


@pytest.mark.parametrize("method", METHODS.split())
def test_each_method(method):
    q = np.linspace(0, 1, 17)
    with host_calls() as reasons:
        found = np.quantile(xp.asarray(x := values(8)), xp.asarray(q), method=method)
    np.testing.assert_array_equal(np.array(found), np.quantile(x, q, method=method), strict=True)
    assert not reasons


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.percentile(x, 99), values(50, 60, dtype=np.float32)),
        (lambda x: np.nanpercentile(x, [10, 55], 0, keepdims=True), values(7, 9, nans=0.3)),
        (lambda x: np.quantile(x, 1, 1), values(4, 5, dtype=np.int32)),
        (lambda x: np.quantile(x, 0.3), np.array([1, np.nan, 2])),
        (lambda x: np.quantile(x, 1.5), values(4)),
        (lambda x: np.quantile(x, 0.5, method="best"), values(4)),
        (lambda x: np.partition(x, 4), values(4)),
        (lambda x: np.lexsort((x[0], x[1] // 20)), values(2, 70, dtype=int)),
    ],
)
def test_calls(function, x):
    check(function, x, layout=False)


def test_a_quantile_that_is_out_of_range_on_a_replay():
    quantile, x = llgrad.jit(np.quantile), values(50)
    for q in (0.1, 0.2, 0.3, 0.4):
        assert quantile(x, q) == np.quantile(x, q)
    assert quantile.report().replayed
    with pytest.raises(ValueError, match="range"):
        quantile(x, 1.1)


def test_gradients_go_to_the_chosen_elements():
    x = np.array([5.0, 1, 4, 2])
    assert llgrad.grad(np.median)(x).tolist() == [0, 0, 0.5, 0.5]
    assert llgrad.grad(lambda x: np.sort(x) @ np.arange(4.0))(x).tolist() == [3, 0, 2, 1]
    by_x, by_q = llgrad.grad(np.quantile, (0, 1))(x, np.array(0.25))
    assert (by_x.tolist(), by_q) == ([0, 0.25, 0, 0.75], 3)


def test_examples_of_a_batch():
    x = values(3, 600)
    function = lambda x: (np.median(x), np.sort(x), np.sort(x[np.argpartition(x, 9)[:9]]))
    batched = llgrad.jit(llgrad.vmap(function), strict=True)(x)
    for found, expected in zip(batched, zip(*map(function, x))):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_search_for_many_values(side):
    edges, x = np.sort(values(300, nans=0.02).round()), values(3, 401, nans=0.01).round()
    x[0].sort()
    check(lambda edges, x: np.searchsorted(edges, x, side), edges, x)
