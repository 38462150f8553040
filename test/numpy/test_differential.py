"""Random operands, layouts and subscripts, on ndarrays and on Arrays."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from llgrad.numpy.formulas import FORMULAS
from support.against_numpy import check
from support.any_values import any_values

# Examples for each property. Most compile a kernel, so the long run is for `make stress`.
FEW, MANY = 20, 250

dtypes = st.sampled_from([np.dtype(code) for code in "?bhilBHILefd"])
shapes = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
full_shapes = hnp.array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=4)
numbers = st.sampled_from([True, 0, 2, -3, 300, 2**63, 0.5, -0.0, 1e300, float("nan")])
axes = st.none() | st.integers(-3, 3) | st.tuples(st.integers(-2, 2), st.integers(-2, 2))


@st.composite
def laid_out(draw, shapes=shapes | full_shapes, dtypes=dtypes):
    """Small whole numbers, with the axes in any order, spaced out or backwards."""
    shape = draw(shapes)
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    whole = [shape[axis] * abs(step) for axis, step in zip(order, steps)]
    memory = np.random.default_rng(draw(st.integers(0, 9))).integers(-2, 4, whole)
    memory = np.array(memory).astype(draw(dtypes))
    return memory[(*[slice(None, None, step) for step in steps], ...)].transpose(np.argsort(order))


def subscripts(shape):
    def along(extent):
        places = st.integers(-extent, max(extent - 1, 0))
        indices = hnp.arrays(np.int64, st.sampled_from([(2,), (1,), (2, 1)]), elements=places)
        return st.one_of(st.slices(extent), places, indices, hnp.arrays(bool, extent))

    def with_extras(items):
        extras = st.tuples(st.integers(0, len(items)), st.sampled_from([(), (None,), (...,)]))
        return extras.map(lambda extra: (*items[: extra[0]], *extra[1], *items[extra[0] :]))

    leading = st.integers(0, len(shape)).flatmap(lambda n: st.tuples(*map(along, shape[:n])))
    return leading.flatmap(with_extras) | st.tuples(hnp.arrays(bool, shape))


def promotion(draw):
    ufunc = draw(st.sampled_from([np.add, np.divide, np.less, np.floor_divide, np.bitwise_and]))
    scalars = laid_out(st.just(())).map(lambda array: array[()])
    first, second = draw(laid_out()), draw(numbers | scalars | laid_out(st.just((1,))))
    check(ufunc, *draw(st.permutations([first, second])), compiled=False)


def memory_order(draw):
    shape = draw(full_shapes)
    same = laid_out(st.just(shape), st.just(np.float32))
    other = same | laid_out(st.sampled_from([shape[1:], (*shape[:-1], 1)]), st.just(np.float32))
    function = draw(st.sampled_from([np.add, lambda a, b: np.where(a > 0, a, b), np.copyto]))
    check(function, draw(same), draw(other))


def reshaping(draw):
    array = draw(laid_out(dtypes=st.just(np.int64)))
    shape, order = draw(st.sampled_from([-1, (2, -1), (-1, 3), array.shape[::-1]])), draw(orders)
    function = draw(
        st.sampled_from(
            [
                lambda a: a.reshape(shape, order=order),
                lambda a: a.ravel(order),
                lambda a: a.copy(order),
                lambda a: a.astype(np.int32, order=order, copy=False),
                lambda a: np.zeros_like(a, order=order),
                lambda a: np.asarray(a, order=order, like=a),
            ]
        )
    )
    check(function, array, compiled=order in "CF")


def reduction(draw):
    names = "sum prod max min mean var std any all argmax argmin nansum nanmax nanmean"
    function, axis = getattr(np, draw(st.sampled_from(names.split()))), draw(axes)
    array, keepdims = draw(laid_out()), draw(st.booleans())
    check(lambda a: function(a, axis=axis, keepdims=keepdims), array, compiled=array.ndim > 0)


def reading(draw):
    array = draw(laid_out(dtypes=st.just(np.int64)))
    check(lambda a, *key: a[key], array, *draw(subscripts(array.shape)), compiled=False)


def writing(draw):
    array = draw(laid_out(dtypes=st.sampled_from([np.int64, np.float32])))
    key = draw(subscripts(array.shape))
    try:
        fitting = st.just(np.shape(array[key]))
    except IndexError:
        fitting = shapes
    value = draw(numbers | laid_out(fitting | shapes, st.just(array.dtype)))
    check(lambda a, b, *key: a.__setitem__(key, b), array, value, *key, compiled=False)


def overlapping_update(draw):
    def update(a):
        view = a[first]
        view += a[second]
        return view

    array = draw(laid_out(st.just((3, 3)), st.just(np.int64)))
    first, second = (draw(hnp.basic_indices((3, 3), allow_newaxis=True)) for _ in range(2))
    check(update, array)


def product(draw):
    function = draw(st.sampled_from([np.matmul, np.dot, np.inner, np.outer, np.vdot, np.vecdot]))
    sides = hnp.array_shapes(min_dims=0, max_dims=3, min_side=2, max_side=3)
    check(function, draw(laid_out(sides)), draw(laid_out(sides)), layout=False)


def awkward_values(draw):
    ufunc, dtype = draw(st.sampled_from(list(FORMULAS))), draw(dtypes)
    check(ufunc, *[draw(any_values(dtype, 37)) for _ in range(ufunc.nin)], compiled=False)


orders = st.sampled_from("CFAK")
PROPERTIES = [
    promotion,
    memory_order,
    reshaping,
    reduction,
    reading,
    writing,
    overlapping_update,
    product,
    awkward_values,
]


@pytest.mark.parametrize("examples", [FEW, pytest.param(MANY, marks=pytest.mark.stress)])
@pytest.mark.parametrize("holds", PROPERTIES)
def test_as_numpy(holds, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def run(data):
        holds(data.draw)

    run()


EDGES = np.array([0.0, -0.0, 0.5, -1, 1, 8, -27, 1e-310, 1e200, np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("ufunc", FORMULAS, ids=lambda ufunc: ufunc.__name__)
def test_each_ufunc_at_the_edges(ufunc):
    takes_floats = any(types.startswith("d") for types in ufunc.types)
    values = EDGES if takes_floats else np.array([0, 1, -1, 5, 64, -(2**63)])
    check(ufunc, *(values[:, None].copy(), values)[-ufunc.nin :])
