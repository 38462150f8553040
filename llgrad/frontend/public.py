"""The transforms that users call, with JAX's conventions. Only a call loads the compiler."""

from __future__ import annotations  # or a trace would evaluate those of the inner functions

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from llgrad.frontend.transformed import Transformed
from llgrad.frontend.transforms.entry import run
from llgrad.frontend.transforms.trees import leaves, map_tree
from llgrad.lazy import load

if TYPE_CHECKING:
    from llgrad.frontend.report import Report

Argnums = int | Sequence[int]


class FunctionTransform(Transformed):
    """What `grad`, `jacobian` and `vmap` give."""

    __slots__ = ("_dispatcher",)

    def __init__(self, function: Callable[..., Any], body: str, options: tuple[Any, ...]) -> None:
        _require_callable(function)
        super().__init__(function, body, options)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        body, options = self._options
        return run(_call, self, body, self.__wrapped__, options, args, keywords)

    def report(self) -> Report:
        """How the calls on NumPy arrays have run, as for a jitted function."""
        dispatcher = _calls().dispatcher_for(self, self._options[0], self.__wrapped__)
        return dispatcher.tally.report()  # type: ignore[no-any-return]


def _require_callable(function: Any) -> None:
    if not callable(function):
        raise TypeError(f"a transform takes a function, not {type(function).__name__}")


def _call(*parts: Any) -> Any:
    return _calls().call(*parts)


@cache
def _calls() -> Any:
    load("llgrad.frontend.dispatch")  # first, as in `jit`, or two threads could deadlock
    return load("llgrad.frontend.transform_calls")


def grad(
    function: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of `function`, whose result is one real number.

    `argnums` picks one positional argument, or several for a tuple of gradients. Such an argument
    is a float array, tensor or number, or tuples, lists and dicts of them, and its gradient has the
    same structure. With `has_aux`, `function` gives a pair, and the result is `(gradient, aux)`.
    No tensor's `grad` changes. The result can be differentiated again.

    >>> import numpy as np
    >>> grad(lambda x: (x * x).sum())(np.arange(3.0))
    array([0., 2., 4.])
    """
    return FunctionTransform(function, "grad", (_checked(argnums), bool(has_aux), False))


def value_and_grad(
    function: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, but giving `(value, gradient)`, or with `has_aux`, `((value, aux), gradient)`.

    >>> import numpy as np
    >>> value_and_grad(lambda x: (x * x).sum())(np.arange(3.0))
    (np.float64(5.0), array([0., 2., 4.]))
    """
    return FunctionTransform(function, "grad", (_checked(argnums), bool(has_aux), True))


def jacobian(
    function: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the derivative of each element of the result by each of an argument.

    Its shape is the result's followed by the argument's. `argnums` and `has_aux` are as for `grad`.
    If the result is a tree, each leaf holds a tree like the argument's. It uses forward mode unless
    the result has fewer elements than the arguments.

    >>> import numpy as np
    >>> jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
    array([[4., 0.],
           [3., 2.]])
    """
    return FunctionTransform(function, "jacobian", (_checked(argnums), bool(has_aux)))


def hessian(
    function: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The `jacobian` of the `jacobian`: for a scalar result, forward mode over reverse mode.

    >>> import numpy as np
    >>> hessian(lambda x: x[0] * x[1] ** 2)(np.array([2.0, 3.0]))
    array([[0., 6.],
           [6., 4.]])
    """
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)


def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`function(*primals)`, and its derivative in the direction of `tangents`: forward mode.

    Both are tuples, with a tree for each argument. With `has_aux`, `function` gives a pair, and the
    result is `(value, tangent, aux)`.

    >>> import numpy as np
    >>> jvp(np.sin, (0.0,), (2.0,))
    (np.float64(0.0), np.float64(2.0))
    """
    _require_callable(function)
    if not (isinstance(primals, (tuple, list)) and isinstance(tangents, (tuple, list))):
        raise TypeError(
            "jvp takes its primals and its tangents as tuples, such as jvp(f, (x,), (v,)), not as "
            f"{type(primals).__name__} and {type(tangents).__name__}"
        )
    if len(primals) != len(tangents):
        raise ValueError(f"jvp has {len(primals)} primals, but {len(tangents)} tangents")
    return run(_call, None, "jvp", function, (bool(has_aux),), (*primals, *tangents), {})  # type: ignore[no-any-return]


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and its pullback: reverse mode.

    The pullback takes a cotangent like the result, and gives a tuple with one for each primal. It
    can be called any number of times. With `has_aux`, `function` gives a pair, and the result is
    `(value, pullback, aux)`.

    >>> import numpy as np
    >>> value, pullback = vjp(np.square, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    _require_callable(function)
    value, aux, tape, forms = run(_call, None, "vjp", function, (bool(has_aux),), primals, {})

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        return run(_call, None, "pullback", function, forms, (tape, cotangent), {})  # type: ignore[no-any-return]

    return (value, pullback, aux) if has_aux else (value, pullback)


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `function` to each item along an axis, and stacks the results.

    `in_axes` gives that axis for the positional arguments: one int for all, or a tuple with an
    entry for each. None passes an argument whole. An entry may be a tree, to match an argument that
    is one. Keyword arguments are mapped along axis 0. `out_axes` says in the same way where the
    results get the new axis, with None for one that is the same for every item.

    >>> import numpy as np
    >>> vmap(np.dot, in_axes=(0, None))(np.arange(6.0).reshape(3, 2), np.ones(2))
    array([1., 5., 9.])
    """
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        if not all(isinstance(x, (int, np.integer)) and type(x) is not bool for x in leaves(axes)):
            raise TypeError(f"{name} must hold only ints and None, not {axes!r}")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    return FunctionTransform(function, "vmap", map_tree(int, (in_axes, out_axes)))


def _checked(argnums: Any) -> int | tuple[int, ...]:
    places = argnums if isinstance(argnums, (tuple, list, range)) else [argnums]
    if not all(isinstance(place, (int, np.integer)) for place in places):
        raise TypeError(f"argnums is an int or a sequence of ints, not {argnums!r}")
    return tuple(map(operator.index, places)) if places is argnums else operator.index(argnums)
