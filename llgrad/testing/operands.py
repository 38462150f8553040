"""Draws the operands for `check_op` and `check_grad`, and puts them in the form that `f` takes."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.tensor import Function, Tensor
from llgrad.testing.estimates import Array


class Skip(Exception):
    """These operands say nothing about the function. The message gives the reason."""


def for_all_operands(
    test: Callable[[list[Array]], None],
    functions: Sequence[Callable[..., Any]],
    shapes: Any,
    dtypes: Any,
    kinds: Sequence[str],
    domain: tuple[float, float] | None,
    examples: int | None,
    spread: float = 1,
    **limits: int,
) -> None:
    """Call `test` under Hypothesis. Without `shapes`, `functions` give the number of operands.

    Some operands are scaled to fill the `domain`, by at most `spread`.
    """
    from llgrad.testing import strategies  # first, for its message if Hypothesis is missing

    import hypothesis  # isort: skip

    st = hypothesis.strategies
    if shapes is None:
        shapes = strategies.broadcastable_shapes(_count_operands(functions), **limits)
    elif not isinstance(shapes, st.SearchStrategy):
        if not shapes or not all(isinstance(shape, Sequence) for shape in shapes):
            raise TypeError(f"shapes needs a shape for each operand, as in [(2, 3)], not {shapes}")
        shapes = st.just(shapes)
    if not isinstance(dtypes, st.SearchStrategy):
        dtypes = st.sampled_from(dtypes if isinstance(dtypes, list | tuple) else [dtypes])
    if domain is not None and not -math.inf < domain[0] < domain[1] < math.inf:
        raise ValueError(f"a domain is a finite (low, high), not {domain}")
    scales = sorted({1, max(min(spread, max(map(abs, domain or [1])) / 2), 1)})
    last_skip = ""

    def operands(drawn: tuple[Any, Any]) -> Any:
        return st.tuples(*[strategies.arrays(drawn[0], x, kinds=kinds) for x in drawn[1]])

    @hypothesis.settings(
        max_examples=examples or hypothesis.settings().max_examples,
        deadline=None,  # an example may compile
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.tuples(dtypes, shapes).flatmap(operands), st.sampled_from(scales))
    def check(arrays: tuple[Array, ...], scale: float) -> None:
        nonlocal last_skip
        for array in arrays if scale > 1 else ():
            array *= scale
        try:
            with np.errstate(all="ignore"):
                test([_confine(array, domain) for array in arrays])
        except Skip as skip:
            last_skip = str(skip)
            hypothesis.reject()

    try:
        check()
    except hypothesis.errors.Unsatisfiable as error:
        error.args = (f"nothing was checked: {last_skip or error}",)
        raise


def _count_operands(functions: Sequence[Callable[..., Any]]) -> int:
    """The required arguments of the first function that says, or one if none has any."""
    counts = [count for count in map(_required_arguments, functions) if count is not None]
    if not counts:
        raise TypeError(f"can't tell how many operands {functions[0]!r} takes: pass shapes")
    return next(filter(None, counts), 1)


def _required_arguments(f: Callable[..., Any]) -> int | None:
    if isinstance(f, np.ufunc):
        return f.nin
    if isinstance(owner := getattr(f, "__self__", None), type) and issubclass(owner, Function):
        return (_required_arguments(owner.forward) or 1) - 1  # the first is the context
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:
        return None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional)


def _confine(array: Array, domain: tuple[float, float] | None) -> Array:
    if array.dtype.kind == "c":
        _confine(array.real, domain)
        _confine(array.imag, domain)
    elif domain is not None:
        outside = ~((array >= domain[0]) & (array <= domain[1]))
        seed = int(np.isfinite(array).sum() + (array > 0).sum())  # so that operands differ
        array[outside] = np.random.default_rng(seed).uniform(*domain, int(outside.sum()))
    return array


def converted(array: Array, convert: Callable[[Array], Any] | None) -> Any:
    """An operand for `f`, which is a Tensor unless there is a `convert`."""
    if convert is None:
        return _to_tensor(array)
    try:
        return convert(array)
    except ValueError:  # PyTorch refuses negative strides
        return convert(array.copy())


def _to_tensor(array: Array) -> Tensor:
    """A copy whose axes lie in the same order and direction in memory."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    backwards = tuple([axis for axis, stride in enumerate(array.strides) if stride < 0])
    if not backwards and order == sorted(order):
        return Tensor(array)
    stored = Tensor(np.flip(array, backwards).transpose(order))
    transposed = stored.permute(np.argsort(order).tolist())
    return transposed.flip(backwards) if backwards else transposed
