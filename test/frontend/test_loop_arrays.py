"""Array statements and NumPy's functions in compiled loops."""

import itertools
import math

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import assert_same, data, replays, waves
from test.frontend.loop_programs import Programs, integers

program = Programs()


@program(data(20, 20) + 50 * np.eye(20))
def triangular_products(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        a[i, i:] -= a[i, :i] @ a[:i, i:]


@program(np.array([0, 2, 2, 5, 9] + [9] * 20), integers(9, high=6), data(9), data(6))
def sparse_rows(starts, columns, values, x):
    y = np.empty(len(starts) - 1)
    for i in range(len(y)):
        part = slice(starts[i], starts[i + 1])
        y[i] = values[part] @ x[columns[part]]
    return y


@program(data(30))
def statements_that_overlap_themselves(a):
    for k in range(1, 30):
        a[:k] += a[:k][::-1] / 4
        a[1:] = a[:-1]
        a[:-2] = a[2:] / 2


@program(data(9, 9), data(9, 9, seed=1))
def arrays_that_swap(u, v):
    for _ in range(15):
        v[1:-1] = (u[2:] + u[:-2]) / 2
        u, v = v, u
    return u, v, u[2]


@program(data(200))
def new_arrays_each_turn(u):
    older = old = u
    for step in range(20):
        new = np.zeros_like(u)
        new[1:-1] = old[2:] - older[:-2] / 2 + step
        older, old = old, new
    return older, old


@program(data(30))
def two_names_for_a_carried_array(u):
    v = u.copy()
    for _ in range(15):
        v[1:] = u[:-1] + 1
        u = v
    return u


@program(data(20, 3))
def a_total_that_becomes_an_array(rows):
    total = 0
    for row in rows:
        total = total + row
        latest = row * 2
    return total, latest


@program(data(16, 3), data(16, 3, seed=1))
def small_temporaries(a, b):
    out = np.zeros((16, 4))
    for i in range(16):
        d = a[i] - b[i]
        n = np.cross(d, np.array([a[i, 0], 1.0, i]))
        out[i, :3], out[i, 3] = n / np.linalg.norm(d), np.outer(d, n).T.sum(0).max()
    return out


@program(data(20, 33))
def numpy_functions(a):
    out = np.zeros((20, 9))
    for i in range(20):
        row = a[i, : i + 3]
        out[i, :4] = row.mean(), row.std(), np.argmax(row), np.cumsum(row)[-2]
        out[i, 4] = np.where(row > 0, row, -row / 2).sum() + np.clip(row, -1, i).min()
        out[i, 5] = np.concatenate([a[i, :5], a[i - 1, :7]]) @ np.roll(a[i, :12], 2)
        out[i, 6] = row[row > 0].sum() + len(row[row > 1]) + np.sort(a[i, :9])[4]
        out[i, 7:] = np.diff(a[i, :3]) + (np.arange(i + 1) * 2).sum()
    return out


@program(data(20, 10), integers(20, 4))
def masks_and_index_arrays(a, places):
    counts = np.zeros(10)
    for i in range(20):
        row = a[i]
        row[row < 0] = 0
        row[places[i]] += 1
        np.add.at(counts, places[i], row[:4])
        a[i - 1, places[i]] = a[i, :4]
    return counts


@program(np.asfortranarray(data(9, 14)), data(9, 28)[:, ::-2])
def other_layouts(a, b):
    for _ in range(14):
        a = a * 0.5 + a.T.T
        b[:, 1] += b[:, 0]
    return a, b[1:, 2], b.T + 1


@program(data(12, 12))
def convergence(a):
    v, change, steps = np.ones(12), 1.0, 0
    while change > 1e-9:
        w = a.T @ (a @ v)
        w /= np.linalg.norm(w)
        change, v, steps = np.abs(w - v).max(), w, steps + 1
    return v, steps > 5


@program(make=lambda: ((a := data(40))[1:], a[:-1]))
def arguments_that_overlap(out, x):
    for i in range(len(out)):
        out[i] = x[i] + 1


# Library functions that are loops themselves


@program(integers(20, low=-900, high=900), integers(20, high=60, seed=1))
def functions_of_ints(a, b):
    out = []
    for x, y in zip(a, b):
        p, q = int(x), int(y)
        bits = (p << q // 2).bit_length(), (p << q // 2).bit_count(), math.isqrt(p * p * q)
        out.append((math.gcd(x, y), math.lcm(p, q), pow(p, q, 97), math.factorial(q % 9), *bits))
    return out


@program(data(14, 3, 3), data(14, 3, dtype=np.float32))
def small_matrices(stack, sides):
    out = np.zeros((14, 3, 3))
    for k, a in enumerate(stack):
        out[k] = np.linalg.inv(a) + np.linalg.solve(a, sides[k]) * np.linalg.det(a)
        out[k] += np.linalg.cholesky(a @ a.T)
    return out


@program(data(150), integers(14, 5))
def medians_and_positions(a, b):
    out, total = np.zeros((14, 3)), 0.0
    for k in range(14):
        out[k] = np.median(a[: k + 1]), np.median(b[k]), np.argsort(a * (k - 6.5))[k]
        chosen = a[a > k]
        if len(chosen) > 2 and not np.allclose(chosen, 5) and not np.array_equal(b[k], b[0]):
            total += chosen[1] + np.where(b > k)[1].sum() + np.flatnonzero(b[k] > 4).sum()
    return out, total, np.argwhere(b > total % 9)


@program(data(14, 90).round(1))
def histograms(a):
    for row in a:
        counts, edges = np.histogram(row, 7)
        row[:7] += counts + edges[1:] + np.histogram(row, bins=7, weights=a[0])[0]
    return counts


@program(data(5, 4).T)
def iterators_over_points(a):
    total = 0.0
    for x in a.flat:
        total = total / 2 + x
    for (i, j), x in np.ndenumerate(a):
        total += x * i - j
    for i, j in itertools.product(range(4), range(4, 0, -1)):
        total = total / 2 + a[i, j]
    return total


@program(data(9, 4).T, data(20, dtype=np.float32))
def flat_subscripts_and_bits(a, x):
    for k in range(len(x)):
        a.flat[k] = a.flat[-1 - k] + (x[k].view(np.int32) >> 1).view(np.float32)


test_a_program_compiles_as_a_whole = program.test()


def cross(a, i, j, step):
    a[i, ::step] = a[::step, j]
    a[::-step, i] = a[j, ::step]
    np.copyto(a[:, j], a[i])


@pytest.mark.parametrize("step", [1, -1])
def test_a_row_that_crosses_a_column_gets_what_numpy_gives(step):
    def each_pair(a):
        for i, j in np.ndindex(*a.shape):
            cross(a, i, j, step)
            a += np.arange(a.size).reshape(a.shape)

    replays(each_pair, data(6, 6), calls=2, strict=True)
    replays(lambda a: [cross(a, 1, 3, step), cross(a, 4, 2, step)], data(6, 6), calls=2)


def test_short_loops_with_large_bodies_stay_loops():
    def products(a, out):
        for k in range(len(out)):
            for i in range(3):
                for j in range(4):
                    out[k] += a[i, j] @ a[i, 3 - j] @ a[0, j]
        return out

    jitted, a = jit(products, strict=True), waves(3, 4, 3, 3)
    assert_same(jitted(a, waves(12, 3, 3)), products(a, waves(12, 3, 3)))
    assert len(jitted.report().loops) == 3
