"""Collects the loop programs of one file of tests."""

import numpy as np
import pytest

from test.frontend.both_ways import agrees


class Programs:
    """A decorator that registers a function, with its arguments or else what makes them."""

    def __init__(self):
        self._found = {}

    def __call__(self, *args, make=None):
        def register(function):
            self._found[function.__name__] = function, args, make
            return function

        return register

    def test(self):
        """The test that each compiles as a whole, and does what it does in Python."""

        @pytest.mark.parametrize("name", self._found)
        def test(name):
            function, args, make = self._found[name]
            assert agrees(function, *args, make=make, calls=3, strict=True) == "replayed"

        return test


def integers(*shape, high=10, low=0, dtype=np.int64, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)
