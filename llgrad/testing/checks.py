"""One-line property tests of a function's values and gradients."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.ir.dtype import FLOAT64, DType, is_float
from llgrad.tensor import Tensor
from llgrad.testing.estimates import UNKNOWN, Array, Estimate, float_limits
from llgrad.testing.samples import KINDS
from llgrad.trace.grad import grad as llgrad_grad

Function = Callable[..., Any]

PROBES = 4  # evaluations that estimate how much a result depends on its operands' last bits
STEP = 1e-6  # of a finite difference: longer has more curvature in it, shorter more rounding


def check_op(
    f: Function,
    reference: Function,
    *,
    shapes: Any = None,
    dtypes: Any = ("float32", "float64"),
    kinds: Sequence[str] = KINDS,
    domain: tuple[float, float] | None = None,
    ulps: float = 8,
    convert: Function | None = None,
    examples: int | None = None,
) -> None:
    """Assert that `f` of tensors gives what `reference` of NumPy arrays does.

    `shapes` has a shape for each operand, or is a strategy for that. By default each of `f`'s
    required arguments gets one, and they broadcast. `dtypes` is a list or a strategy; `kinds`
    are those of `sample_array`; `domain` keeps values between two bounds. `convert` makes `f`'s
    operands from arrays, if they aren't to be Tensors. Operands that `reference` refuses are
    skipped.

    Integers must be equal. Floats may be off by `ulps` last places of the result and of the
    operands, times the logarithm of a reduction's length.
    """
    _require_functions(f=f, reference=reference)

    def test(arrays: list[Array]) -> bool:
        try:
            expected = _evaluate(reference, arrays)
        except (ArithmeticError, ValueError):
            return False
        length = _reduction_length(arrays, expected)
        if length > 1 and any(map(_may_overflow, arrays)):
            return False  # whether a partial result overflows depends on the order
        actual = _to_numpy(f(*map(convert or _to_tensor, arrays)))
        assert actual.shape == expected.shape, f"got shape {actual.shape}, not {expected.shape}"
        right = np.asarray(actual == expected)
        if is_float(actual.dtype) or is_float(expected.dtype):
            allowed = ulps * (1 + math.log2(length))
            right = _is_close(actual, expected, reference, arrays, allowed)
        _require_all(right, actual, expected, arrays)
        return True

    _run(test, f, shapes, dtypes, kinds, domain, examples)


def check_grad(
    f: Function,
    *,
    shapes: Any = None,
    domain: tuple[float, float] | None = None,
    rtol: float = 1e-5,
    convert: Function | None = None,
    grad: Callable[[Function], Function] = llgrad_grad,
    examples: int | None = None,
) -> None:
    """Assert that `f`'s gradient for each operand matches finite differences, in float64.

    The arguments are as for `check_op`. With another library's `convert` and `grad`, such as
    `jax.numpy.asarray` and `jax.grad`, this tests that library's function. Operands at a kink
    or outside `f`'s domain are skipped.
    """
    _require_functions(f=f, grad=grad)
    wrap = convert or _to_tensor

    def test(arrays: list[Array]) -> bool:
        random, middle = np.random.default_rng(0), _to_numpy(f(*map(wrap, arrays)))
        if not np.isfinite(middle).all():
            return False
        weights = np.asarray(random.standard_normal(middle.shape))
        for at, array in enumerate(arrays):

            def vary(x: Any, at: int = at) -> Any:
                return f(*map(wrap, arrays[:at]), x, *map(wrap, arrays[at + 1 :]))

            direction = random.standard_normal(array.shape)
            ends = [_to_numpy(vary(wrap(np.asarray(array + h * direction)))) for h in (STEP, -STEP)]
            rises = [(ends[0] - middle) * weights / STEP, (middle - ends[1]) * weights / STEP]
            size = np.linalg.norm(rises[0])
            if not abs(rises[0].sum() - rises[1].sum()) <= 100 * rtol * size + 1e-7:
                return False
            found = _to_numpy(grad(lambda x: (vary(x) * wrap(weights)).sum())(wrap(array)))
            assert found.shape == array.shape, f"operand {at}'s gradient has shape {found.shape}"
            slope, measured = (found * direction).sum(), (rises[0] + rises[1]).sum() / 2
            noise = 64 * np.finfo(FLOAT64).eps * np.linalg.norm(middle * weights) / STEP
            kink = abs(rises[0].sum() - rises[1].sum())
            assert abs(slope - measured) <= rtol * size + noise + kink + 1e-8, (
                f"along a random direction, operand {at}'s gradient gives a slope of {slope}, "
                f"and finite differences give {measured}{_listed(arrays)}"
            )
        return True

    _run(test, f, shapes, ["float64"], ["normal"], domain, examples, min_size=1, max_size=300)


def _run(
    test: Callable[[list[Array]], bool],
    f: Function,
    shapes: Any,
    dtypes: Any,
    kinds: Sequence[str],
    domain: tuple[float, float] | None,
    examples: int | None,
    **limits: int,
) -> None:
    """Draw operands for `test`, which gives False if they don't suit it."""
    from llgrad.testing import strategies  # first, for its message if Hypothesis is missing

    import hypothesis  # isort: skip

    st = hypothesis.strategies
    if shapes is None:
        shapes = strategies.broadcastable_shapes(_arity(f), **limits)
    elif not isinstance(shapes, st.SearchStrategy):
        if not all(isinstance(shape, Sequence) for shape in shapes):
            raise TypeError(f"shapes needs a shape for each operand, as in [(2, 3)], not {shapes}")
        shapes = st.just(shapes)
    if not isinstance(dtypes, st.SearchStrategy):
        dtypes = st.sampled_from(dtypes if isinstance(dtypes, list | tuple) else [dtypes])
    if domain is not None and not -math.inf < domain[0] < domain[1] < math.inf:
        raise ValueError(f"a domain is a finite (low, high), not {domain}")

    def operands(drawn: tuple[Any, Any]) -> Any:
        return st.tuples(*[strategies.arrays(drawn[0], x, kinds=kinds) for x in drawn[1]])

    @hypothesis.settings(
        max_examples=examples or hypothesis.settings().max_examples,
        deadline=None,  # an example may compile
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.tuples(dtypes, shapes).flatmap(operands))
    def check(arrays: tuple[Array, ...]) -> None:
        with np.errstate(all="ignore"):
            hypothesis.assume(test([_confine(array, domain) for array in arrays]))

    check()


def _require_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}")


def _arity(f: Function) -> int:
    if isinstance(f, np.ufunc):
        return f.nin
    try:
        parameters = inspect.signature(f).parameters.values()
    except ValueError:
        raise TypeError(f"can't tell how many operands {f!r} takes: pass shapes") from None
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return sum(p.default is p.empty for p in positional) or 1


def _confine(array: Array, domain: tuple[float, float] | None) -> Array:
    if domain is not None:
        outside = ~((array >= domain[0]) & (array <= domain[1]))
        seed = int(np.isfinite(array).sum() + (array > 0).sum())  # so that operands differ
        array[outside] = np.random.default_rng(seed).uniform(*domain, int(outside.sum()))
    return array


def _to_tensor(array: Array) -> Tensor:
    """A copy whose axes lie in the same order and direction in memory."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    backwards = tuple([axis for axis, stride in enumerate(array.strides) if stride < 0])
    if not backwards and order == sorted(order):
        return Tensor(array)
    stored = Tensor(np.flip(array, backwards).transpose(order))
    turned = stored.permute(np.argsort(order).tolist())
    return turned.flip(backwards) if backwards else turned


def _to_numpy(result: Any) -> Array:
    return np.asarray(result.detach().numpy() if hasattr(result, "detach") else result)


def _evaluate(reference: Function, arrays: Sequence[Array]) -> Array:
    return np.asarray(reference(*[array.copy() for array in arrays]))


def _reduction_length(arrays: Sequence[Array], result: Array) -> float:
    """At least how many elements of an operand go into each result."""
    return max(1, *[array.size / max(result.size, 1) for array in arrays])


def _may_overflow(array: Array) -> bool:
    if not is_float(array.dtype):
        return False
    sizes = abs(array[np.isfinite(array)].astype(FLOAT64))
    return bool(sizes.max(initial=0) > math.sqrt(float_limits(array.dtype)[2]))


def _is_close(
    actual: Array, expected: Array, reference: Function, arrays: list[Array], ulps: float
) -> Array:
    """Which elements are near the reference in their own precision, or near it in float64."""
    floats: list[DType] = [x.dtype for x in arrays if is_float(x.dtype)]
    floats = floats or [x.dtype for x in (actual, expected) if is_float(x.dtype)]
    epsilon, smallest, largest = max(map(float_limits, floats))
    wide = [x.astype(FLOAT64) if is_float(x.dtype) else x for x in arrays]
    exact = _evaluate(reference, wide).astype(FLOAT64)
    # Probes go much further than one place and are scaled back, so that a jump counts for little.
    random, reach, moved = np.random.default_rng(0), math.sqrt(epsilon), np.zeros(exact.shape)
    for _ in range(PROBES):
        nudged = [
            np.asarray(x * (1 + reach * random.uniform(-1, 1, x.shape))) if is_float(x.dtype) else x
            for x in wide
        ]
        change = abs(_evaluate(reference, nudged) - exact)
        moved = np.maximum(moved, np.where(np.isfinite(change), change, 0))
    slack = ulps * (epsilon * (abs(exact) + moved / reach) + smallest)
    slack = np.where(slack < UNKNOWN, slack, 0) + np.finfo(FLOAT64).smallest_subnormal
    rounded = np.where(abs(exact) > largest, exact * np.inf, exact)
    got = actual.astype(FLOAT64)
    accepted = [Estimate(x.astype(FLOAT64), slack).admits(got) for x in (expected, exact, rounded)]
    return np.asarray(np.any(accepted, axis=0))


def _require_all(right: Array, actual: Array, expected: Array, arrays: list[Array]) -> None:
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(
            f"{(~right).sum()} of {right.size} elements are wrong: at {list(at)}, "
            f"got {actual[at].item()!r}, not {expected[at].item()!r}{_listed(arrays)}"
        )


def _listed(arrays: list[Array]) -> str:
    with np.printoptions(threshold=40, floatmode="unique"):
        return "".join(f"\noperand {at}: {array!r}" for at, array in enumerate(arrays))
