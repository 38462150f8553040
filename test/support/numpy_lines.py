"""Checks lines of NumPy code, which name their operands from a table."""

import copy
import pickle
from collections import deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from support.against_numpy import check

_random = np.random.default_rng(0)
SCOPE = {item.__name__: item for item in (copy, pickle, deque, sliding_window_view)} | {"np": np}
OPERANDS = {
    "a": _random.integers(-9, 10, (3, 4)) / 4,
    "b": _random.integers(1, 10, (3, 4)) / 2,
    "f": np.asfortranarray(_random.integers(-9, 10, (3, 4)) / 2),
    "c": (_random.integers(-9, 10, (2, 3, 4)) / 2).transpose(2, 0, 1),
    "v": np.array([3.0, -1.0, 2.5, 0.0]),
    "n": np.array([[1, np.nan, 3], [np.nan, np.nan, np.inf]], np.float32),
    "i": np.array([2, 0, -1, 2]),
    "u": np.array([0, 7, 200, 255], np.uint8),
    "m": np.array([True, False, True]),
    "e": np.zeros((0, 3)),
    "z": np.array(1.5),
    "s": np.float32(2.5),
    "k": np.int64(1),
}


def lines(text):
    """Several may share a row, with ## between them."""
    return [line.strip() for row in text.splitlines() for line in row.split(" ## ") if line.strip()]


def run(line, **options):
    function, operands = as_function(line)
    check(function, *operands, **options)


def as_function(line):
    """Also gives its operands. The line's last expression, if it ends in one, is its result."""
    *statements, last = line.split("; ")
    try:
        compile(last, "", "eval")
        last = f"return {last}"
    except SyntaxError:
        pass
    names = [name for name in OPERANDS if name in compile(line, "", "exec").co_names]
    scope = dict(SCOPE)
    exec(f"def function({', '.join(names)}): {'; '.join([*statements, last])}", scope)
    return scope["function"], [OPERANDS[name] for name in names]
