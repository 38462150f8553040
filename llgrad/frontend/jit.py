"""`jit`: trace a function once, and then run only its kernels."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, TypeVar, overload

from llgrad.engine.cell import this_thread
from llgrad.engine.device import Device
from llgrad.engine.options import CompileOptions
from llgrad.engine.signals import guard_removals
from llgrad.engine.unseen import unseen
from llgrad.frontend.dispatch import Dispatcher
from llgrad.frontend.graph.recorder import Options
from llgrad.frontend.report import Report
from llgrad.frontend.transformed import Forwarding, Transformed, is_model
from llgrad.ir.rewrite import Rules
from llgrad.settings import settings

P = ParamSpec("P")
R = TypeVar("R")

Plans = Mapping[str, Mapping[str, int | str]]

_IS_DISABLED = settings.disable_jit

# For each jitted function that has options.
compile_options_of: weakref.WeakKeyDictionary[Callable[..., Any], CompileOptions] = guard_removals(
    weakref.WeakKeyDictionary()
)


@overload
def jit(
    function: Callable[P, R],
    *,
    strict: bool = ...,
    device: str | None = ...,
    tune: float = ...,
    rules: Rules | None = ...,
    plans: Plans = ...,
) -> "Jitted[P, R]": ...
@overload
def jit(
    *,
    strict: bool = ...,
    device: str | None = ...,
    tune: float = ...,
    rules: Rules | None = ...,
    plans: Plans = ...,
) -> Callable[[Callable[P, R]], "Jitted[P, R]"]: ...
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
    if not isinstance(device, str | Device | None):
        raise TypeError(f'a device is a name such as "CPU", not {device!r}')
    name = device.name if isinstance(device, Device) else device
    options = (CompileOptions(tune, rules, plans or {}), bool(strict), name)

    def decorate(function: Any) -> Any:
        return (JittedModel if is_model(function) else Jitted)(function, *options)

    return decorate if function is ... else decorate(function)


class Jitted(Transformed, Generic[P, R]):
    """A function under `jit`."""

    __slots__ = ("_dispatcher",)

    def __init__(
        self,
        function: Callable[P, R],
        compile_options: CompileOptions,
        is_strict: bool,
        device: str | None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"jit takes a function, not {type(function).__name__}")
        super().__init__(function, compile_options, is_strict, device)
        options = Options(
            device, None if compile_options == CompileOptions() else compile_options, is_strict
        )
        self._dispatcher = Dispatcher(function, options)
        if options.compile_options:
            compile_options_of[self] = compile_options

    @unseen
    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        if this_thread.trace or _IS_DISABLED:
            return self.__wrapped__(*args, **keywords)  # type: ignore[no-any-return]
        try:
            return self._dispatcher.call(args, keywords)  # type: ignore[no-any-return]
        except BaseException:
            this_thread.trace = None  # a signal may have come just as a trace was resumed
            raise

    def report(self) -> Report:
        """How the calls so far have run: what was compiled, what wasn't, and why."""
        return self._dispatcher.tally.report()


class JittedModel(Forwarding, Jitted[P, R]):
    """A callable object under `jit`."""

    __slots__ = ()
