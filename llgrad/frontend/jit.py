"""`jit`: trace a function once, and then run only its kernels.

A library decorates its functions as it is imported, so the compiler is loaded only by a call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from llgrad.engine.thread import this_thread
from llgrad.engine.unseen import unseen
from llgrad.frontend.transformed import Forwarding, Transformed, is_model
from llgrad.lazy import load
from llgrad.settings import settings

if TYPE_CHECKING:
    from llgrad.engine.options import CompileOptions
    from llgrad.frontend.dispatch import Dispatcher
    from llgrad.frontend.report import Report
    from llgrad.ir.rewrite import Rules

P = ParamSpec("P")
R = TypeVar("R")

Plans = Mapping[str, Mapping[str, int | str]]

_IS_DISABLED = settings.disable_jit


@overload
def jit(
    function: Callable[P, R],
    *,
    strict: bool = ...,
    device: str | None = ...,
    tune: float = ...,
    rules: Rules | None = ...,
    plans: Plans = ...,
) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    strict: bool = ...,
    device: str | None = ...,
    tune: float = ...,
    rules: Rules | None = ...,
    plans: Plans = ...,
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(
    function: Any = ...,
    *,
    strict: bool = False,
    device: str | None = None,
    tune: float = False,
    rules: Rules | None = None,
    plans: Plans | None = None,
) -> Any:
    """Compile a function of NumPy arrays or of tensors. It does just what the function would.

    The first call follows the function's Python and records what it does. Later calls run only the
    compiled kernels, and repeat its changes to Python objects, for as long as nothing that it read
    has changed. What can't be compiled, such as `print`, runs as usual between compiled stretches.

    With `strict`, a call that can't be compiled as a whole raises RuntimeError, and changes
    nothing. `device` is where NumPy code runs; tensors stay on their own.
    `tune` times other plans for each trace's kernels, for that many seconds or by default ten.
    `rules` rewrite each kernel, and `plans` override choices of the kernels that they name.

    >>> import numpy as np
    >>> jit(lambda x: (x * x).sum())(np.arange(4.0))
    np.float64(14.0)
    """
    options = (_compile_options(tune, rules, plans), bool(strict), _device_name(device))

    def decorate(function: Any) -> Any:
        return (JittedModel if is_model(function) else Jitted)(function, *options)

    return decorate if function is ... else decorate(function)


def _compile_options(tune: float, rules: Rules | None, plans: Plans | None) -> Any:
    if tune is False and rules is None and plans is None:
        return None
    from llgrad.engine.options import CompileOptions

    options = CompileOptions(tune, rules, plans or {})
    return None if options == CompileOptions() else options


def _device_name(device: Any) -> str | None:
    if device is None or isinstance(device, str):
        return device
    from llgrad.engine.device import Device

    if not isinstance(device, Device):
        raise TypeError(f'a device is a name such as "CPU", not {device!r}')
    return device.name


class Jitted(Transformed, Generic[P, R]):
    """A function under `jit`."""

    __slots__ = ("_dispatcher",)

    def __init__(
        self,
        function: Callable[P, R],
        compile_options: CompileOptions | None,
        is_strict: bool,
        device: str | None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"jit takes a function, not {type(function).__name__}")
        super().__init__(function, compile_options, is_strict, device)
        self._dispatcher: Dispatcher | None = None

    @unseen
    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        if this_thread.trace or _IS_DISABLED:
            return self.__wrapped__(*args, **keywords)  # type: ignore[no-any-return]
        dispatcher = self._dispatcher or dispatcher_of(self)
        try:
            return dispatcher.call(args, keywords)  # type: ignore[no-any-return]
        except BaseException:
            this_thread.trace = None  # a signal may have come just as a trace was resumed
            raise

    def report(self) -> Report:
        """How the calls so far have run: what was compiled, what wasn't, and why."""
        return dispatcher_of(self).tally.report()


class JittedModel(Forwarding, Jitted[P, R]):
    """A callable object under `jit`."""

    __slots__ = ()


def dispatcher_of(jitted: Jitted[..., Any]) -> Dispatcher:
    """The first one to be made loads the front end."""
    if jitted._dispatcher is None:
        dispatch = load("llgrad.frontend.dispatch")
        compile_options, is_strict, device = jitted._options
        options = dispatch.Options(device, compile_options, is_strict)
        new: Dispatcher = dispatch.Dispatcher(jitted.__wrapped__, options)
        jitted._dispatcher = jitted._dispatcher or new  # another thread may have been first
    return jitted._dispatcher
