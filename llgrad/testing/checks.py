"""One-line property tests of a function's values and gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from llgrad.frontend.public import grad as llgrad_grad
from llgrad.ir.dtype import FLOAT64, is_float
from llgrad.tensor import Function
from llgrad.testing.estimates import Array
from llgrad.testing.operands import Skip, converted, for_all_operands
from llgrad.testing.samples import KINDS
from llgrad.testing.tolerance import evaluate, is_close, may_overflow

ArrayFunction = Callable[..., Any]

STEP = 1e-6  # of a finite difference: longer has more curvature in it, shorter more rounding
KINK = 100  # slopes on the two sides that differ by this many times the tolerance make a kink
NOISE_ULPS = 64  # the rounding allowed in each value that a finite difference is made of
FLAT = 1e-8  # a slope below this counts as zero
FAR = 100  # how wide a domain is explored: further out, rounding would swamp the step
LARGEST_OPERAND = 300  # elements: along one direction, more would hide a single wrong one


def check_op(
    f: ArrayFunction,
    reference: ArrayFunction,
    *,
    shapes: Any = None,
    dtypes: Any = ("float32", "float64"),
    kinds: Sequence[str] = KINDS,
    domain: tuple[float, float] | None = None,
    ulps: float = 8,
    convert: ArrayFunction | None = None,
    examples: int | None = None,
) -> None:
    """Assert that `f` of tensors gives what `reference` of NumPy arrays does.

    `shapes` has a shape for each operand, or is a strategy for that. By default each of `f`'s
    required arguments gets one, and they broadcast. `dtypes` is a list or a strategy; `kinds`
    are those of `sample_array`; `domain` keeps values between two bounds. `convert` makes `f`'s
    operands from arrays, if they aren't to be Tensors. Operands that `reference` refuses are
    skipped. `f` may be a `Function`, and both functions may give tuples.

    Integers must be equal. Floats may be off by `ulps` last places of the result and of the
    operands, times the logarithm of a reduction's length.

    >>> check_op(lambda x: x.abs(), np.abs, shapes=[(3,)], examples=2)
    """
    f, reference = _callable("f", f), _callable("reference", reference)
    if not ulps >= 0:
        raise ValueError(f"ulps can't be {ulps}")
    if convert is None and isinstance(f, np.ufunc):  # no ufunc takes a Tensor
        convert = np.asarray

    def test(drawn: list[Array]) -> None:
        arrays = [array.copy() for array in drawn]  # `f` may write to what it is given
        try:
            expected = evaluate(reference, arrays)
        except (ArithmeticError, IndexError, ValueError) as error:
            raise Skip(f"the reference raises {error!r}") from None
        if any(may_overflow(arrays, np.asarray(part)) for part in _parts(expected)):
            raise Skip("a partial result may overflow")
        actual = _call(f, drawn, convert)
        if not (isinstance(actual, tuple) and isinstance(expected, tuple)):
            return _compare(actual, expected, reference, arrays, ulps)
        assert len(actual) == len(expected), f"got {len(actual)} results, not {len(expected)}"
        for at, pair in enumerate(zip(actual, expected)):
            _compare(*pair, partial(_part, reference, at), arrays, ulps, f"in result {at}, ")

    for_all_operands(test, [f, reference], shapes, dtypes, kinds, domain, examples)


def _compare(
    result: Any,
    answer: Any,
    reference: ArrayFunction,
    arrays: list[Array],
    ulps: float,
    where: str = "",
) -> None:
    actual, expected = _to_numpy(result), np.asarray(answer)
    assert actual.shape == expected.shape, f"{where}got shape {actual.shape}, not {expected.shape}"
    wrong = np.argwhere(~is_close(actual, expected, reference, arrays, ulps))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{where}{len(wrong)} of {actual.size} elements are wrong: at {list(at)}, "
            f"got {actual[at].item()!r}, not {expected[at].item()!r}{_listed(arrays)}"
        )


def check_grad(
    f: ArrayFunction,
    *,
    shapes: Any = None,
    domain: tuple[float, float] | None = None,
    rtol: float = 1e-5,
    convert: ArrayFunction | None = None,
    grad: Callable[[ArrayFunction], ArrayFunction] = llgrad_grad,
    examples: int | None = None,
) -> None:
    """Assert that `f`'s gradient for each operand matches finite differences, in float64.

    The arguments are as for `check_op`. With another library's `convert` and `grad`, such as
    `jax.numpy.asarray` and `jax.grad`, this tests that library's function. Operands at a kink
    or outside `f`'s domain are skipped, and so are default shapes that `f` refuses.

    >>> check_grad(lambda x: x.tanh(), shapes=[(3,)], examples=2)
    """
    f, grad, wrap = _callable("f", f), _callable("grad", grad), partial(converted, convert=convert)

    def test(arrays: list[Array]) -> None:
        try:
            parts = [_to_numpy(part) for part in _parts(_call(f, arrays, convert))]
        except (IndexError, RuntimeError, ValueError) as error:
            if shapes is not None:
                raise
            raise Skip(f"f raises {error!r}") from None
        if not all(np.isfinite(part).all() for part in parts):
            raise Skip("f isn't finite: pass a domain")
        random, middle = np.random.default_rng(0), _joined(parts)
        weights = [np.asarray(random.standard_normal(part.shape)) for part in parts]
        for at, array in enumerate(arrays):

            def vary(x: Any, at: int = at) -> tuple[Any, ...]:
                return _parts(f(*map(wrap, arrays[:at]), x, *map(wrap, arrays[at + 1 :])))

            def weighted_sum(x: Any) -> Any:
                return sum((part * wrap(weight)).sum() for part, weight in zip(vary(x), weights))

            direction = random.standard_normal(array.shape)
            ends = [_joined(vary(wrap(np.asarray(array + h * direction)))) for h in (STEP, -STEP)]
            measured, allowed = _finite_difference(ends[0], middle, ends[1], _joined(weights), rtol)
            found = _to_numpy(grad(weighted_sum)(wrap(array)))
            assert found.shape == array.shape, f"operand {at}'s gradient has shape {found.shape}"
            slope = (found * direction).sum()
            assert abs(slope - measured) <= allowed, (
                f"along a random direction, operand {at}'s gradient gives a slope of {slope}, "
                f"and finite differences give {measured}{_precision(parts)}{_listed(arrays)}"
            )

    limits = {"min_size": 1, "max_size": LARGEST_OPERAND}
    for_all_operands(test, [f], shapes, ["float64"], ["normal"], domain, examples, FAR, **limits)


def _finite_difference(
    above: Array, middle: Array, below: Array, weights: Array, rtol: float
) -> tuple[float, float]:
    """The slope of a weighted sum, and how far a right gradient may be from that."""
    ahead, behind = (above - middle) * weights / STEP, (middle - below) * weights / STEP
    tolerance, bend = rtol * np.linalg.norm(ahead), abs(ahead.sum() - behind.sum())
    if not bend <= KINK * tolerance + 10 * FLAT:
        raise Skip("f isn't smooth in float64")
    noise = NOISE_ULPS * np.finfo(FLOAT64).eps * np.linalg.norm(middle * weights) / STEP
    return (ahead + behind).sum() / 2, tolerance + noise + bend + FLAT


def _precision(parts: list[Array]) -> str:
    narrow = [part.dtype for part in parts if is_float(part.dtype) and part.dtype != FLOAT64]
    return f", but they need float64, and f gives {narrow[0]}" if narrow else ""


def _callable(name: str, function: Any) -> ArrayFunction:
    if isinstance(function, type) and issubclass(function, Function):
        return function.apply
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {type(function).__name__}")
    return function  # type: ignore[no-any-return]


def _call(f: ArrayFunction, arrays: list[Array], convert: ArrayFunction | None) -> Any:
    try:
        return f(*[converted(array, convert) for array in arrays])
    except TypeError as error:
        if convert is None and "Tensor" in str(error):
            error.add_note(
                "f was given Tensors. For other arrays pass convert, such as np.asarray."
            )
        raise


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _part(function: ArrayFunction, at: int, *arrays: Array) -> Any:
    return function(*arrays)[at]


def _joined(parts: Sequence[Any]) -> Array:
    return np.concatenate([_to_numpy(part).ravel() for part in parts], dtype=FLOAT64)


def _to_numpy(result: Any) -> Array:
    array = np.asarray(result.detach().numpy() if hasattr(result, "detach") else result)
    if array.dtype.kind in "OSU":
        raise TypeError(f"f must give arrays of numbers, not {type(result).__name__}")
    return array


def _listed(arrays: list[Array]) -> str:
    with np.printoptions(threshold=40, floatmode="unique"):
        return "".join(f"\noperand {at}: {array!r}" for at, array in enumerate(arrays))
