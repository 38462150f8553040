"""Corners of Python and NumPy, where what a loop traces in place of a function could differ."""

import itertools
import math

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import agrees
from test.frontend.loop_programs import Programs, integers

program = Programs()


@program(integers(100))
def a_list_grows_before_its_iterator_starts(a):
    items, total = list(range(20)), 0
    iterator = iter(items)
    items.append(100)
    for v in a:
        total += v
    for v in iterator:
        total += v
    return total


@program(integers(100))
def a_key_function_finds_its_list_empty(a):
    items = list(a)
    items.sort(key=lambda v: v * (len(items) - 1))
    return items


@program(np.sort(integers(70)), integers(70))
def sorts_of_runs(a, b):
    pairs = [(v, k) for k, v in enumerate(np.concatenate([a, b, a[::-1]]))]
    return sorted(pairs, key=lambda pair: pair[0], reverse=True), sorted(a[:0])


@program(integers(100))
def items_of_several_words_shift(a):
    items, rows = [], []
    for v in a:
        items.insert(v - 4, (v, 1.5 * v if v % 2 else None, complex(v, 1)))
        rows.insert(v, a[:2] * v)
        if v == 3:
            items.pop(len(items) // 2)
            del rows[len(rows) // 2]
    return items, np.array(rows)


@program(integers(12, 12, high=99), integers(30))
def a_row_with_a_leading_axis_crosses(a, places):
    for k, i in enumerate(places):
        a[3] = a.T[9:10]
        a[i, 9] = k


@program(integers(40, low=-9) / 4, np.array([-1, 0, 0, 0.75]))
def exponents_bins_and_deletions(a, bins):
    found, left = [], np.arange(60)
    for k, x in enumerate(a):
        places = np.digitize(x, bins), np.digitize(x, bins, right=True)
        found.append((*math.frexp(x), math.ldexp(x, k - 20), *places))
        left = np.delete(left, int(x * 4))
    return found, left


@program(integers(30, high=12))
def searches_counts_and_shifts(a):
    found, stack = [], []
    for k in range(len(a)):
        counts, places = np.bincount(a[:k], minlength=5), np.unravel_index(a[k], (3, 4))
        found.append((a[k] in a[:k], len(counts), counts[4], np.roll(a, 5 - k)[0], *places))
        stack += [k, k + 1]
        del stack[a[k] - 6 : k % 7]
    return found, sum(k * x for k, x in enumerate(reversed(stack)))


@program(integers(20))
def a_counter_goes_through_many_loops(a):
    count = 0
    for _ in [None] * 2:
        for _ in [None] * 4:
            for k in range(len(a)):
                a[count % 20] += k
                count += 1
    return count


test_a_program_compiles_as_a_whole = program.test()


def crosses_outside_a_loop(a):
    square = a.reshape(10, 10)
    square[3] = square.T[9:10]


def a_list_grows_in_its_last_turn(a):
    items, total = list(range(20)), sum(a)
    for v in items:
        total += len(str(v))
        if v == 19:
            items.append(1000)
    return total


def an_array_is_added_to_a_list(a):
    items = [v for v in a if v == a[0]][:1]
    items += a[:2]
    return items


def a_handler_sees_no_error_of_ours(a):
    total = float(sum(a)) / 7
    try:
        return round(total, 13)
    except ValueError:
        return None


class Box:
    def __iter__(self):
        return iter(self.items)


def a_chain_starts_each_part_late(a):
    box = Box()
    box.items = 1, 2
    chained = itertools.chain(a, box)
    box.items = 500, 600
    return sum(chained)


def a_bad_sigma_with_no_draws(a):
    random = np.random.default_rng(0)
    return sum(len(random.lognormal(v, -1, 0)) for v in a)


def a_choice_with_no_axes(a):
    random = np.random.default_rng(0)
    for _ in a:
        chosen = random.choice(a, ())
    return chosen


@pytest.mark.parametrize(
    "function",
    [
        crosses_outside_a_loop,
        a_list_grows_in_its_last_turn,
        an_array_is_added_to_a_list,
        a_handler_sees_no_error_of_ours,
        a_chain_starts_each_part_late,
        a_bad_sigma_with_no_draws,
        a_choice_with_no_axes,
    ],
)
def test_it_does_what_python_does(function):
    agrees(function, integers(100, high=1000), calls=2)


def test_a_generators_loop_that_appends_to_an_outside_list_stays_in_order():
    def positions(a):
        for k in range(len(a)):  # noqa: UP028
            yield k

    def f(a, log):
        for k in positions(a):
            log.append(a[k])

    (jitted := jit(f, strict=True))(np.arange(100_000), log := [])
    assert log == list(range(100_000))
    assert [loop.reason for loop in jitted.report().loops] == ["it grows a list"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_long_loop_over_numbers_is_compiled_beside_a_large_array(strict):
    def f(a):
        total = 0
        for k in range(len(a)):
            total += k * k % 7
        return a * total

    jitted, a = jit(f, strict=strict), np.arange(100_000)
    np.testing.assert_array_equal(jitted(a), f(a))
    assert jitted.report().loops
