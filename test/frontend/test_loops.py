"""Loops and branches that compile as a whole, and do just what Python does."""

import bisect
import collections
import heapq
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import agrees, data

PROGRAMS = {}


def program(*args, make=None):
    """Registers a function, with its arguments."""

    def register(function):
        PROGRAMS[function.__name__] = function, args, make
        return function

    return register


def integers(*shape, high=10, low=0, dtype=np.int64, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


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


# Arrays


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


# Lists


@program(np.array([1.0, 0.0]))
def adaptive_steps(y):
    t, dt, times, path = 0, 0.1, [0], [y]
    while t < 3:
        slope = np.array([y[1], -y[0]])
        if dt * np.abs(slope).max() > 0.09:
            dt /= 2
            continue
        y, t, dt = y + dt * slope, t + dt, dt * 1.3
        times.append(t)
        path.append(y)
    return times, np.array(times), np.array(path)


@program(data(20, 2))
def a_list_of_arrays_is_returned(a):
    return [a[i] * i for i in range(20)]


@program(integers(30, 2, high=30))
def stacks_and_queues(graph):
    seen, stack, order = [False] * len(graph), [0], []
    while stack:
        if not seen[node := stack.pop()]:
            seen[node] = True
            order.append(node)
            stack.extend((graph[node, 0], graph[node, 1]))
    depth, queue = np.full(30, -1), collections.deque([(0, 0)])
    while len(queue) > 0:
        node, level = queue.popleft()
        if depth[node] < 0:
            depth[node] = level
            for other in graph[node]:
                queue.append((int(other), level + 1))
    return order, depth, seen


@program(200)
def a_list_that_its_own_loop_reads(n):
    primes = [2]
    for k in range(3, n):
        for p in primes:
            if k % p == 0:
                break
        else:
            primes.append(k)
    return primes, primes[-1]


@program(integers(30, 2, high=30))
def lists_that_take_turns(graph):
    frontier, seen, sizes = [0], np.zeros(30, bool), []
    while frontier:
        following = []
        for node in frontier:
            for other in graph[node]:
                if not seen[other]:
                    seen[other] = True
                    following.append(int(other))
        frontier = following
        sizes.append(len(frontier))
    return sizes


@program(make=lambda: (["start"], data(30)))
def a_list_from_outside(history, a):
    for x in a:
        if x > 0:
            history.append(x * 2)
    history.append(None)


@program(integers(25, high=9), integers(25, high=9, seed=1))
def heaps_and_list_methods(a, b):
    heap, out = [], []
    for x, y in zip(a, b):
        heapq.heappush(heap, (x, float(y)))
        if y > 5:
            out += [heapq.heappop(heap)[0]]
            out.insert(bisect.bisect_left(out, y), x)
    out.reverse()
    return heap, out[::-2], sum(out[-3:])


@program(integers(40, high=4), integers(30, high=4, seed=1))
def table_of_lists(a, b):
    table = [[0] * (len(b) + 1) for _ in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        row = table[i]
        for j in range(1, len(row)):
            is_same = a[i - 1] == b[j - 1]
            row[j] = table[i - 1][j - 1] + 1 if is_same else max(table[i - 1][j], row[j - 1])
    return table[-1][-1], table


@program(integers(60, high=20))
def rows_that_are_shared_swapped_and_ragged(places):
    shared, groups = [[0.5] * 3] * 20, [[n] * (n % 3) for n in range(20)]
    few = [[0] * 20 for _ in range(2)]
    for step, at in enumerate(places):
        shared[at][step % 3] += 1
        groups[at].append(step)
        groups[0], groups[at] = groups[at], groups[0]
        few[step % 2][at] += len(groups[0])
    return shared, groups, few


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


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_compiles_as_a_whole(name):
    function, args, make = PROGRAMS[name]
    assert agrees(function, *args, make=make, calls=3, strict=True) == "replayed"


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
