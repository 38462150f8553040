"""Variables that are a tuple or an array on some paths of a loop, and None or unset on others."""

import numpy as np
import pytest

from llgrad.testing import check_jit
from test.frontend.both_ways import agrees, data
from test.frontend.loop_programs import Programs

program = Programs()


@program(data(30, 3))
def the_best_so_far(points):
    pair, row, never, least = None, None, None, np.inf
    for i in range(len(points)):
        for j in range(i):
            if (gap := abs(points[i] - points[j]).sum()) < least:
                pair, row, least = (i, j), points[i], gap
            if gap < 0:
                never = points[j] * 2
    i, j = pair
    return i, j, row, points, never, never is None


@program(data(30, 3))
def assigned_in_a_loop_that_may_have_no_turns(a):
    v = a[0]
    while abs(v).sum() > 1e-3:
        v = half = v / 2
    return half


def hit(row):
    return None if row[0] < 0 else (row * 2, row[1])


@program(data(30, 3))
def a_helper_returns_none(a):
    total, last = 0.0, (a[0], 1.0)
    for row in a:
        if (found := hit(row)) is not None:
            total += found[0][2] * (last[1] if last else 3)
        last = found
    return total, last


test_a_program_compiles_as_a_whole = program.test()


@pytest.mark.parametrize("item", [lambda row: row[0], lambda row: row * 2])
def test_a_cell_and_a_slot_stay_empty(item):
    class Box:
        __slots__ = ("found",)

    def search(a):
        box = Box()
        for row in a:
            if row[0] > 100:
                found = box.found = item(row)
        return box, lambda: found

    assert check_jit(search, data(30, 3)).latest == "replayed"


@pytest.mark.parametrize("least", [0, 100])
def test_an_absent_value_gives_pythons_error(least):
    def unset(a):
        for row in a:
            if row[0] > least:
                found = row
        return found[0]

    def none(a):
        found = None
        for row in a:
            found = row if row[0] > least else found
        return found[0]

    for function in (unset, none):
        assert agrees(function, data(30, 3), calls=2) == ("plain" if least else "replayed")
