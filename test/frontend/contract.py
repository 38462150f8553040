"""`jit` is the plain function: each program runs both ways, and each of its calls is compared.

A program takes `jit` and an array, and changes state between its calls. It is marked with the way
that each call runs: traced, replayed, in parts (`b`, for its breaks) or as plain Python (`p`).
"""

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad import Tensor
from llgrad.testing.equivalence import check_calls

FRONTS = {"ndarray": np.array, "Tensor": Tensor, "Array": xp.array}
LETTERS = {"traced": "t", "replayed": "r", "parts": "b", "plain": "p"}

fronts = pytest.mark.parametrize("front", FRONTS.values(), ids=FRONTS)


class Contract:
    """The programs of one file of tests."""

    def __init__(self):
        self._programs = []

    def runs(self, ways, **others):
        """`others` has the ways for a front that differs, or None if the program isn't for it."""

        def register(program):
            for front in FRONTS:
                if (expected := others.get(front, ways)) is not None:
                    name = f"{program.__name__}-{front}"
                    self._programs.append(pytest.param(program, front, expected, id=name))

        return register

    def numpy_only(self, ways):
        return self.runs(ways, Tensor=None, Array=None)

    def test(self):
        @pytest.mark.parametrize(("program", "front", "ways"), self._programs)
        def test(program, front, ways):
            found = check_calls(lambda jit: program(jit, FRONTS[front](np.array([1.0, 2.0, 3.0]))))
            assert "".join([LETTERS[way] for way in found]) == ways

        return test


class State:
    def __init__(self, **fields):
        vars(self).update(fields)


def twice_each(f, change, values, *args):
    for value in values:
        change(value)
        f(*args), f(*args)
