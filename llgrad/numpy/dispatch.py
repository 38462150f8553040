"""The table of the NumPy and SciPy functions that are compiled. Their own code gets the rest.

An implementation declares only the parameters that it honours. Any error in it, be it for another
parameter, a dtype or plain misuse, hands the call to NumPy, which then works or raises its own.
So an implementation must change nothing until it can no longer fail.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from llgrad.lazy import load
from llgrad.numpy.base import Array, Unsupported, writable
from llgrad.numpy.hooks import device_named, hooks, intercepted
from llgrad.numpy.host_calls import host_call
from llgrad.numpy.operands import MixedDevices
from llgrad.numpy.scipy_names import declare, scipy_name

F = TypeVar("F", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*functions: Any) -> Callable[[F], F]:
    """A decorator that registers an implementation.

    Name SciPy's functions by strings, as "scipy.fft.rfft".
    """
    declare(*[name for name in functions if isinstance(name, str)])

    def register(implementation: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def all_implementations() -> dict[Any, Callable[..., Any]]:
    """The whole table. Until this is called, it has only the common functions."""
    load("llgrad.numpy.extras")
    return IMPLEMENTATIONS


def explain(name: str, error: Exception) -> str:
    """The reason to report for a host call, from the error that the implementation raised."""
    if isinstance(error, MixedDevices):
        raise ValueError(str(error)) from None
    _, found, keyword = str(error).partition("unexpected keyword argument ")
    return (
        f"{name} with {keyword.split()[0].strip(chr(39) + '.')}=" if found else f"{name} ({error})"
    )


def attempt(
    name: str,
    implementation: Callable[..., Any] | None,
    original: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    writes: bool = False,
) -> Any:
    """Call `implementation`, or if there is none or it raises, make a host call of `original`."""
    if implementation is not None:
        try:
            return implementation(*args, **kwargs)
        except Exception as error:
            name = explain(name, error)
    if kwargs.get("device") in (None, "cpu"):
        return host_call(name, original, args, kwargs, writes=writes)
    with intercepted(hooks.on_host_call, device_named(kwargs["device"])):
        return host_call(name, original, args, {**kwargs, "device": None}, writes=writes)


@cache
def name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or "numpy"
    return scipy_name(function) or f"{module.replace('numpy', 'np', 1)}.{function.__name__}"


def call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call any NumPy function or ufunc, or a declared one of SciPy's. The results are Arrays."""
    implementation = IMPLEMENTATIONS.get(function)
    implementation = implementation or all_implementations().get(scipy_name(function) or function)
    return attempt(name_of(function), implementation, function, args, kwargs)


def deliver(value: Array, out: Any) -> Array:
    """A function's result, stored in `out` if there is one."""
    if out is None:
        return value
    if (writable(out).shape, out.dtype) != (value.shape, value.dtype):
        raise Unsupported("out= of another shape or dtype")
    out._write(value.uop)
    return out  # type: ignore[no-any-return]
