"""The strategies keep to their limits, and reach the awkward cases."""

import math

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings

from llgrad.testing import sample_array, strategies


@given(strategies.shapes(min_dims=1, max_dims=3, min_size=1, max_size=100))
def test_shapes_keep_to_their_limits(shape):
    assert 1 <= len(shape) <= 3 and 1 <= math.prod(shape) <= 100


@given(strategies.broadcastable_shapes(3, min_dims=1))
def test_shapes_broadcast(shapes):
    assert len(shapes) == 3 and all(shapes) and np.broadcast_shapes(*shapes) in shapes


@given(strategies.dtypes("integer", "bool"), strategies.awkward_values("float16"))
def test_dtypes_and_values(dtype, value):
    assert dtype.kind in "iub" and value.dtype == np.float16


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x.size == 0,
        lambda x: x.ndim == 0,
        lambda x: np.isnan(x).any(),
        lambda x: (np.signbit(x) & (x == 0)).any(),
        lambda x: x.size > 1 and min(x.strides) < 0,
        lambda x: x.ndim == 2 and min(x.shape) > 1 and abs(x.strides[0]) < abs(x.strides[1]),
    ],
)
def test_arrays_reach(wanted):
    search = settings(max_examples=5000, phases=[Phase.generate], database=None)
    assert wanted(find(strategies.arrays(), wanted, settings=search))


def test_samples_depend_only_on_their_arguments():
    first, again, other = (sample_array([50], "int8", "awkward", seed) for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).any()


@settings(max_examples=3)
@given(strategies.programs())
def test_programs_are_scripts_that_pass(program):
    assert "def program(" in repr(program)
    program.check()
