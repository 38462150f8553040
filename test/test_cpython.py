"""What is assumed of CPython and NumPy holds here, and llgrad is right where it doesn't."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from llgrad import cpython

# Another interpreter's counts, and an object header that has grown, as far as llgrad can tell.
ELSEWHERE = """
import sys
sys.getrefcount = lambda _: 2
from llgrad import cpython
cpython.OBJECT_HEADER -= 8
cpython.KNOWS_LAYOUTS = cpython._knows_layouts()
assert not cpython.KNOWS_LAYOUTS and cpython.getrefcount(object()) == cpython.UNKNOWN_COUNT

import numpy as np
from llgrad import Tensor, jit

x, on_tensors = Tensor([1.0, 2.0]), jit(lambda x: x * 2, strict=True)
step, copies, results = jit(lambda: x.assign(x + 1), strict=True), [], []
for _ in range(5):
    copies.append(x.clone())
    results.append(on_tensors(x))
    step()
    x.assign(x + 1).realize()
assert [copy.tolist()[0] for copy in copies] == [1, 3, 5, 7, 9]
assert [result.tolist()[0] for result in results] == [2, 6, 10, 14, 18]

on_arrays = jit(lambda a: a * 2, strict=True)
for a in [np.arange(3.0)] * 5 + [np.arange(100_000.0)] * 5:
    assert np.array_equal(on_arrays(a), a * 2)
"""


def test_the_assumptions_hold():
    shared = object()
    assert cpython.references([object(), shared]) == [0, 1]
    assert cpython.KNOWS_LAYOUTS


@pytest.mark.skipif(cpython.HAS_GIL, reason="needs a free-threaded Python")
def test_only_the_thread_that_made_an_object_counts_its_references():
    objects = [object()]
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: cpython.getrefcount(objects[0])).result() == sys.maxsize


def test_results_are_right_where_they_fail():
    subprocess.run([sys.executable, "-c", ELSEWHERE], check=True)
