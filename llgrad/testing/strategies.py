"""Hypothesis strategies for array code.

The examples assume `from hypothesis import given`.
"""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from llgrad.ir.dtype import DType, as_dtype
from llgrad.testing import samples
from llgrad.testing.estimates import Array
from llgrad.testing.fuzzing import GENERATORS
from llgrad.testing.programs import FuzzProgram

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError("this needs Hypothesis: pip install 'llgrad[testing]'") from error

__all__ = ["arrays", "awkward_values", "broadcastable_shapes", "dtypes", "programs", "shapes"]

Shape = tuple[int, ...]

# On and beside the widths of vectors and tiles, where loops get tails. Simplest first.
_EXTENTS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 100, 127, 257, 1000, 4099)
_FAMILIES = {
    "bool": ("bool",),
    "integer": samples.INTEGERS,
    "float": samples.FLOATS,
    "complex": samples.COMPLEXES,
}


def shapes(
    *, min_dims: int = 0, max_dims: int = 4, min_size: int = 0, max_size: int = 5000
) -> st.SearchStrategy[Shape]:
    """Shapes of at most `max_size` elements. With `min_size=1`, none is empty.

    >>> @given(shapes(max_dims=3))
    ... def test_zeros(shape):
    ...     assert Tensor.zeros(shape).shape == shape
    >>> test_zeros()
    """
    if not 0 <= min_dims <= max_dims or min_size not in (0, 1) or max_size < 1:
        raise ValueError("shapes needs 0 <= min_dims <= max_dims, min_size 0 or 1, max_size >= 1")

    @st.composite
    def build(draw: st.DrawFn) -> Shape:
        extents: list[int] = []
        for _ in range(draw(st.integers(min_dims, max_dims))):
            room = max_size // math.prod([n or 1 for n in extents])
            options = [n for n in (*_EXTENTS, 0) if min_size <= n <= room]
            extents.append(draw(st.sampled_from(options)))
        return tuple(draw(st.permutations(extents)))

    return build()


def broadcastable_shapes(count: int, **limits: int) -> st.SearchStrategy[tuple[Shape, ...]]:
    """`count` shapes that broadcast together. The `limits` are those of `shapes`.

    >>> @given(broadcastable_shapes(2))
    ... def test_add(pair):
    ...     assert (Tensor.ones(pair[0]) + Tensor.ones(pair[1])).ndim == max(map(len, pair))
    >>> test_add()
    """
    wholes, fewest = shapes(**limits), limits.get("min_dims", 0)

    @st.composite
    def build(draw: st.DrawFn) -> tuple[Shape, ...]:
        whole = draw(wholes)

        def part() -> Shape:
            if not draw(st.booleans()):
                return whole
            kept = whole[draw(st.integers(0, len(whole) - fewest)) :]
            return tuple([1 if draw(st.booleans()) else extent for extent in kept])

        return tuple(draw(st.permutations([whole, *[part() for _ in range(count - 1)]])))

    if count < 1:
        raise ValueError(f"can't broadcast {count} shapes")
    return build()


def dtypes(*families: str) -> st.SearchStrategy[DType]:
    """The dtypes of some of "bool", "integer", "float" and "complex", or else the real ones.

    >>> @given(dtypes("bool", "integer"))
    ... def test_cast(dtype):
    ...     assert Tensor([1]).cast(dtype).dtype == dtype
    >>> test_cast()
    """
    if unknown := [family for family in families if family not in _FAMILIES]:
        raise ValueError(f"unknown family {unknown[0]!r}: choose from {', '.join(_FAMILIES)}")
    names = [name for family in families for name in _FAMILIES[family]] or samples.DTYPES
    return st.sampled_from(names).map(as_dtype)


def awkward_values(dtype: Any) -> st.SearchStrategy[Any]:
    """NumPy scalars: a dtype's extremes, both zeros, NaN, ties, and the limits of integers.

    >>> @given(awkward_values("int8"))
    ... def test_copy(x):
    ...     assert Tensor(x).item() == x
    >>> test_copy()
    """
    values = samples.awkward_values(as_dtype(dtype))
    return st.integers(0, len(values) - 1).map(values.__getitem__)


def arrays(
    dtype: Any = "float32",
    shape: "Sequence[int] | st.SearchStrategy[Shape] | None" = None,
    *,
    kinds: Sequence[str] = samples.KINDS,
    strided: bool = True,
) -> st.SearchStrategy[Array]:
    """Arrays of the `kinds` that `sample_array` has. `dtype` and `shape` may be strategies.

    With `strided`, some are transposed, reversed or gapped views of a larger array.

    >>> @given(arrays("float32", shapes(max_size=50)))
    ... def test_copy(x):
    ...     np.testing.assert_array_equal(Tensor(x).numpy(), x)
    >>> test_copy()
    """
    kinds = [kinds] if isinstance(kinds, str) else kinds

    @st.composite
    def build(draw: st.DrawFn) -> Array:
        chosen, extents = (
            draw(x) if isinstance(x, st.SearchStrategy) else x
            for x in (dtype, shapes() if shape is None else shape)
        )
        kind, seed = draw(st.sampled_from(kinds)), draw(st.integers(0, 2**16))
        array = samples.sample_array(extents, chosen, kind, seed)
        if not (strided and array.ndim and draw(st.booleans())):
            return array
        order = draw(st.permutations(range(array.ndim)))
        steps = [draw(st.sampled_from([1, -1, 2, -2])) for _ in order]
        memory = np.zeros([array.shape[a] * abs(n) for a, n in zip(order, steps)], array.dtype)
        view = memory[tuple([slice(None, None, n) for n in steps])].transpose(np.argsort(order))
        view[...] = array
        return view

    return build()


def programs(device: str | None = None, kind: str = "arrays") -> st.SearchStrategy[FuzzProgram]:
    """Whole random programs, as `llgrad fuzz --kind` runs. One prints as a script.

    Its `check()` raises AssertionError if llgrad gets it wrong, with a shrunk script in a note.

    >>> @given(programs(kind="arrays"))
    ... def test_compiler(program):
    ...     program.check()
    """
    if kind not in GENERATORS:
        raise ValueError(f"unknown kind {kind!r}: choose from {', '.join(GENERATORS)}")
    return st.integers(0, 2**32).map(lambda seed: GENERATORS[kind](Random(seed), device))
