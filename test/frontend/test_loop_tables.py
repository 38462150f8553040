"""Dicts, sets and strings in compiled loops."""

import collections

import numpy as np
import pytest

from llgrad import jit
from test.frontend.both_ways import assert_same, data, outcome
from test.frontend.loop_programs import Programs, integers

program = Programs()


@program(integers(300, low=-90, high=90))
def counting(keys):
    counts, seen, repeats = {}, set(), 0
    for k in keys:
        counts[k] = counts.get(k, 0) + 1
        repeats += k * 2**40 in seen
        seen.add(k * 2**40)
    return counts, seen, repeats, max(counts, key=counts.get), len(seen)


@program(integers(80, 2, high=5), data(80))
def tuples_as_keys(cells, x):
    totals, counts, firsts = collections.defaultdict(float), collections.Counter(), {(0, 0): -1}
    for k, (i, j) in enumerate(cells):
        totals[i, j] += x[k]
        counts[x[k] // 0.75] += 1 + counts[99]
        firsts.setdefault((i, j), k)
    total = sum(i * value for (i, _), value in totals.items()) + sum(counts.values())
    return totals, counts, firsts, total


@program(np.float32([0.1, 0.5, 2, -0.0, 7] * 4), {0.1: 1, 0.5: 2, 2: 4.0, 0: 8, "a": 16})
def a_small_dict_from_outside(x, scores):
    total = 0
    for v in x:
        total += scores.get(v, 100) + (v in {7, 0.1}) + (v in scores and scores[v])
    return total


@program("It was the best of times, it was 1859", b"some bytes \xff\x00")
def characters(text, raw):
    counts, last, runs, shifted = {}, " ", 0, []
    for k, c in enumerate(text):
        counts[c.lower()] = counts.get(c.lower(), 0) + c.isalpha()
        runs += (c != last) + (c in "aeiou") + (c in ("s", "tt")) + (text[k : k + 3] == "was")
        runs += {"t": 5, "e": 7}.get(c, 0) + "stew".find(c) + raw[k % len(raw)] + ("a" < c <= "m")
        shifted.append(chr(ord(last := c) + 1))
    return counts, runs, shifted, last, [c for c in reversed(text) if c > last]


@program(np.array([2.0**62, 2.0**64, np.inf, -np.inf, 1e300, 5e-324, -0.0, 0, 3] * 9))
def extreme_floats_and_many_first_keys(x):
    counts = {k: 0 for k in range(40)}  # noqa: C420
    for v in x:
        counts[v] = counts.get(v, 0) + 1
    return counts


@program(integers(400, high=60))
def removing(keys):
    latest, total = {}, 0
    for at, k in enumerate(keys):
        if latest.pop(k, None) is None:
            latest[k] = at
        if at % 100 == 99:
            for key in latest:
                total = total * 3 % 1009 + key
    return latest, len(latest), total


@program(integers(200, high=40))
def a_set_that_loses_items(keys):
    seen = set()
    for k in keys:
        seen.add(k)
        seen.discard(k - 1)
    return len(seen), min(seen)


test_a_program_compiles_as_a_whole = program.test()


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i, first in enumerate(a, 1):
        corner, row[0] = row[0], i
        for j in range(len(b)):
            best = min(corner + (first != b[j]), row[j] + 1, row[j + 1] + 1)
            corner, row[j + 1] = row[j + 1], best
    return row[-1], a, b[row[-1] % 3 :]


def test_new_strings_need_no_trace():
    jitted, random = jit(edit_distance, strict=True), np.random.default_rng(0)
    for length in range(20, 30):
        a, b = ("".join(random.choice([*"AC\u20ac\U0001f600"], n)) for n in (length, 2 * length))
        assert_same(jitted(a, b), edit_distance(a, b))
        assert jitted(a, b)[1] is a
    assert jitted.report().traces == 3


def missing_key(keys):
    table = {}
    for k in keys:
        table[k] = table[k - 1] if k == 7 else k
    return table


def grows_in_its_own_loop(keys):
    table = {k: 0 for k in keys}  # noqa: C420
    for k in table:
        table[k + (k == keys[-1])] = 1
    return table


def shrinks_in_its_own_loop(keys):
    table = {k: 0 for k in keys}  # noqa: C420
    for k in table:
        del table[k]


def assigns_to_a_set(keys):
    seen = set()
    for k in keys:
        seen[k] = 1
    return seen


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (missing_key, np.arange(30)[::-1]),
        (assigns_to_a_set, np.arange(30)),
        (shrinks_in_its_own_loop, np.arange(30)),
        (grows_in_its_own_loop, np.arange(30)),
        (lambda x: len({v for v in x}), np.full(30, np.nan)),  # noqa: C416
        (lambda text: sum(c.isalpha() for c in text), "na\xefve caf\xe9s, 2 of them"),
    ],
)
def test_python_has_the_last_word(function, argument):
    assert_same(outcome(jit(function), [argument]), outcome(function, [argument]))


def test_a_long_string_is_searched_by_python():
    jitted = jit(lambda text, codes: sum(text.find(chr(code)) for code in codes))
    assert jitted("ab" * 1000, np.full(1000, ord("b"))) == 1000
    assert "long string" in jitted.report()
