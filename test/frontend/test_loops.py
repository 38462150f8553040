"""Loops and branches that compile as a whole, and do just what Python does."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import agrees, data
from test.frontend.loop_programs import Programs, integers

program = Programs()


# Control flow


@program(data(50))
def sum_that_starts_as_an_int(a):
    total = 0
    for x in a:
        if x > 0:
            total += x
    return total


@program(-abs(data(50)))
def sum_that_stays_an_int(a):
    total = 0
    for x in a:
        if x > 0:
            total += x
    return total


@program(data(50, dtype=np.float32))
def sum_of_float32(a):
    total = 0.0
    for x in a:
        total += x * 0.1
    return total, total * a


@program(data(60), data(60, seed=1))
def enumerate_and_zip(a, b):
    out = np.zeros(len(a))
    for i, (x, y) in enumerate(zip(a, b[::-1]), 1):
        out[i - 1] = i * x - y
    return out, i, x


@program(data(7, 9))
def ndindex_and_reversed(a):
    total = 0.0
    for i, j in np.ndindex(a.shape):
        total = total / 2 + a[i, j] * i
    for row in reversed(a):
        total = total / 2 + row[3]
    for k in reversed(range(1, 40, 3)):
        total += k
    return total


@program(data(80), 5.0)
def break_continue_and_else(a, limit):
    seen = 0
    for i in range(len(a)):
        if a[i] < 0:
            continue
        if a[i] > limit:
            break
        seen += 1
    else:
        i = None
    for j in range(len(a)):
        if a[j] > 100 * limit:
            break
    else:
        j = "none"
    return i, j, seen


@program(integers(20, 20, high=200))
def early_return_from_two_loops(a):
    for i in range(20):
        for j in range(20):
            if i > 2 and (a[i, j] % 17 == 3 or a[i, j] == a[j, i] + 1):
                return i, j
    return -1, -1


@program(27)
def while_with_continue(n):
    steps = odd = 0
    while n != 1:
        steps += 1
        if n % 2 == 0:
            n //= 2
            continue
        odd += 1
        n = 3 * n + 1
    return steps, odd


@program(2.0)
def while_true(x):
    root = x
    while True:
        better = (root + x / root) / 2
        if abs(better - root) < 1e-300 or better >= root:
            return better
        root = better


@program(data(40))
def best_so_far_starts_as_none(a):
    best = place = None
    for i, x in enumerate(a):
        if best is None or x > best:
            best, place = x, i
    return best, place


@program(data(12, 12))
def neighbours_from_a_tuple(a):
    out = np.zeros_like(a)
    for i in range(12):
        for j in range(12):
            for di, dj in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                if not (0 <= i + di < 12 and 0 <= j + dj < 12):
                    continue
                if a[i + di, j + dj] > 6:
                    break
                out[i, j] += a[i + di, j + dj]
    return out


def clipped(x, low=-1, high=1):
    if x < low:
        return low
    return high if x > high else x


class Spring:
    def __init__(self):
        self.k, self.calls, self.last = 3.0, 0, 0.0

    def force(self, x):
        self.calls += 1
        if x > 0:
            self.last = x
        return -self.k * clipped(x)


@program(make=lambda: (Spring(), data(40)))
def helpers_and_methods(spring, a):
    return sum(spring.force(x) for x in a)


@program(data(40))
def closures_and_local_objects(a):
    count, state, sums = 0, SimpleNamespace(peak=0.0), [0.0, 0.0]
    table = {"low": 0}

    def note(x):
        nonlocal count
        count += 1
        state.peak = max(state.peak, x)

    for x in a:
        if x > 1:
            note(x)
            sums[0] += x
        else:
            table["low"] += 1
    return count, state.peak, sums, table


@program(data(30))
def generators_in_builtins(a):
    return (
        sum(x * x for x in a if x > 0),
        sum(math.sqrt(i) for i in range(50)),
        max(abs(x) for x in a),
        min(a),
        any(x > 7 for x in a),
        all(x > 7 for x in a),
        [i for i in range(30) if a[i] > 2],
    )


@program(data(30))
def assertions_and_raises_that_stay_quiet(a):
    total = 0.0
    for i, x in enumerate(a):
        assert x < 1000, f"{x} at {i}"
        if x != x:
            raise ValueError(f"a NaN at {i}")
        total += x
    return total


@program(data(30))
def a_branch_outside_any_loop(a):
    return a * 2 if a.sum() > 0 else a - 1


@program(100)
def counting_for_ever(n):
    for i in itertools.count(1):
        if i * i > n * 7:
            return i


# Numbers


@program(integers(40, low=-50, high=50), integers(40, low=1, high=9, seed=1))
def python_ints(a, b):
    out = []
    for x, y in zip(a, b):
        p, q = int(x), int(y) * (-1 if x % 3 else 1)
        out.append((p // q, p % q, p / q, p >> abs(q), p << abs(q), p & q, p | q, p ^ q, ~p, p**2))
    return out


@program(data(40), data(40, seed=1))
def python_floats(a, b):
    out = []
    for x, y in zip(a, b):
        p, q = float(x), float(y)
        out.append((p // q, p % q, round(p), int(p), math.floor(p), min(p, q), abs(p) ** q, p < q))
    return out


@program(np.array([np.nan, 1, -np.inf, 0.0, -0.0, np.nan, 2] * 3))
def min_and_max_with_nan(a):
    out = np.zeros((len(a), 2))
    for i in range(len(a)):
        out[i] = min(a[i], a[i - 1]), max(a[i], a[i - 1], 0)
    return out


@program(integers(40, high=256, dtype=np.uint8))
def numpy_scalars_wrap(a):
    total, wide = np.uint8(0), np.int32(1)
    with np.errstate(over="ignore"):
        for x in a:
            total += x
            wide = wide * 31 + x
    return total, wide


@program(integers(40, high=256, dtype=np.uint8))
def hashes_of_64_bits(a):
    h, x, m = 0xCBF29CE484222325, 88172645463325252, 7
    for byte in a:
        h = ((h ^ int(byte)) * 0x100000001B3) & 0xFFFFFFFFFFFFFFFF
        x ^= (x << 13) & (2**64 - 1)
        x ^= x >> 7
        m = (m * 6364136223846793005 + 1442695040888963407) % 2**64
    return h, x, m, h % 1000, h > x


@program(abs(data(30)) + 0.1)
def math_functions(a):
    total = 0.0
    for x in a:
        total += math.sin(x) * math.exp(-x) + math.log(x, 3) + math.hypot(x, 2) + math.atan2(x, 1)
        total += np.tanh(x) + np.sqrt(x) + math.erf(x) + math.isnan(x) + np.float32(x).item()
    return total


@program(data(25))
def complex_numbers(a):
    z, total = 0j, 0.0
    for x in a:
        c = complex(x, 0.5) / 9
        z = (z * z + c) / (2 - 1j) + z**2 / 4
        total += abs(z) + (x * 1j * z).conjugate().imag
    return z, total


@program(integers(40, high=4), [0.5, 1.5, 2.5, 3.5] * 5)
def sequences_at_computed_places(a, weights):
    moves, total, x = ((0, 1), (1, 0), (0, -1), (-1, 0)), 0.0, 0
    for k in a:
        dx, dy = moves[k]
        x += dx - 2 * dy + b"abcd"[k]
        total += weights[k * 3] * (k in (1, 2))
    for w in weights:
        total += w
    return x, total


@program(np.array([2.675, 0.125, 1.005, -0.375, 2.5, -0.001, np.inf, 1e9 / 3, *data(30)]))
def rounding_and_closeness(a):
    found = []
    for k, x in enumerate(a):
        close = math.isclose(x, a[k - 1], rel_tol=0.5), math.comb(k, 7), math.prod(a[10:k])
        found.append((round(x, 2), round(float(x), 2), *math.modf(x), *close))
    return found, sum(math.dist(a[k : k + 3], (1, 2, k)) for k in range(8, 30))


test_a_program_compiles_as_a_whole = program.test()


@pytest.mark.parametrize("other", [float, int, np.float64])
def test_sum_has_the_bits_of_this_pythons_own(other):
    def total(a):
        return sum(float(x) if x < 1e6 else other(x) for x in a)

    a = data(200) * 10.0 ** (np.arange(200) % 9)
    assert repr(jit(total, strict=True)(a)) == repr(total(a))


@pytest.mark.parametrize("limit", [-5, 4, 9, 100])
def test_each_way_out_may_return_another_structure(limit):
    def search(a, limit):
        for i in range(len(a)):
            if a[i] > limit:
                return i, a[i:] * 2
            if a[i] < -limit:
                return a
        return None

    assert agrees(search, data(40), limit, strict=True) == "replayed"


def test_python_rounds_the_exact_value():
    rounded = lambda a: [(round(float(x), 2), round(float(x), 0), round(x, 1)) for x in a]
    a = np.arange(-3000, 3000, 5) / 1000
    assert repr(jit(rounded, strict=True)(a)) == repr(rounded(a))


def test_a_recursion_that_data_ends_is_left_to_python():
    def root(parents, k):
        return k if parents[k] == k else root(parents, parents[k])

    with pytest.raises(RuntimeError, match="depth that depends on data|bool"):
        jit(root, strict=True)(np.arange(30) // 2, 29)
