"""Searching among edges, counting in bins, and masks among other subscripts."""

import numpy as np
import pytest

from support.against_numpy import check
from support.numpy_lines import lines, run
from test.frontend.both_ways import agrees

COMPILED = lines("""
    np.searchsorted(np.sort(v), a) ## np.searchsorted(np.sort(i), i, side="right")
    np.searchsorted(np.sort(n, None), n) ## np.searchsorted(np.sort(n, None), n, "right")
    np.searchsorted(v[:0], v) ## np.searchsorted(np.sort(u), 7.5)
    np.interp(a, np.sort(v), b[0]) ## np.interp(n, np.sort(v), i) ## np.interp(2.5, np.sort(v), v)
    np.interp(a, np.sort(i), v) ## np.interp(a, np.sort(v), np.where(v > 0, np.inf, v))
    np.bincount(u, minlength=256) ## np.bincount(u % 3, v, 3)
    np.histogram(a, 4, (-1, 1)) ## np.histogram(u, 3, (0, 255)) ## np.histogram(e, 2, (1, 1))
    np.insert(v, 0, 1) ## np.insert(i, -1, v)
    a[m, 1] *= -0.5 ## a[m, 1:] = 0 ## a[1, v > 0] += b[0, v > 0] ## c[v > 0, ..., 1].sum()
    (b * 0) ** -1.5 ## a**1.5 ## (-n.astype(float)) ** -1.5
""")
OTHERS = lines("""
    np.bincount(u) ## np.bincount(i) ## np.bincount(i, minlength=9) ## np.bincount(m, minlength=1)
    np.bincount(np.minimum(v.astype(int), 3), minlength=4) ## np.bincount(v)
    np.bincount(u, v[1:])
    np.histogram(a) ## np.histogram(n) ## np.histogram(a, np.sort(v)) ## np.histogram(a, 2, (1, 0))
    np.histogram(e) ## np.histogram(a, 0) ## np.histogram(n, 3, (0, 3))
    np.searchsorted(a, 1) ## np.searchsorted(v, 1, "up") ## np.interp(a, v[:1], v[:1])
    np.insert(u, 1, 300) ## np.insert(v, 5, 0) ## np.insert(a, 1, 0, axis=1)
    a[m, 1] ## a[m, 1] = v[:2] ## a[m, 4] ## a[0, m] ## c[0, :, m] ## c[v > 0, :, 1] ## f[m, None]
""")


@pytest.mark.parametrize("line", COMPILED)
def test_compiled(line):
    run(line)


@pytest.mark.parametrize("line", OTHERS)
def test_as_numpy(line):
    run(line, compiled=False)


@pytest.mark.parametrize("values", [[0.1, 0.7, 0.3, 0.4], [2.0] * 4, [0, 1, 2, np.nan], [1e17] * 4])
def test_a_jitted_histogram_finds_its_own_range(values):
    f = lambda x: (np.histogram(x, 6), np.histogram(x, 3, weights=x * x))
    way = agrees(f, np.array(values, float), device="CPU")
    assert way == ("replayed" if values[-1] < 3 else "plain")


def test_values_at_and_beside_the_edges_of_a_histogram():
    edges = np.linspace(0.1, 0.7, 38)
    x = np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 1), [np.nan, np.inf]])
    check(lambda x: np.histogram(x, 37, (0.1, 0.7)), x)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_sorted_queries_are_compared_with_the_few_edges_among_them(dtype):
    random = np.random.default_rng(0)
    edges, x = (
        np.sort(random.uniform(n, 255 - n, k)).astype(dtype) for n, k in [(9, 150), (0, 1001)]
    )
    x[400:420] = x[:20]  # one block is out of order
    check(lambda edges, x: (np.searchsorted(edges, x), edges.searchsorted(x, "right")), edges, x)


def test_a_search_of_many_steps():
    random = np.random.default_rng(0)
    edges, x = np.sort(random.integers(0, 500, 1001)), random.integers(-5, 505, 300)
    check(lambda edges, x: (np.searchsorted(edges, x), edges.searchsorted(x, "right")), edges, x)
