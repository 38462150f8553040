"""Defers Python's signal handlers, such as Ctrl-C's, so that they never see half-done work.

A handler runs in the main thread, between two bytecodes: on entry to a function, after a call, or
at the end of a loop's body. This module relies on that, and on one field of CPython's runtime.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import dis
import threading
import warnings
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from llgrad.engine.unseen import unseen
from llgrad.system import system

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_SEARCHED_BYTES = 2048  # the main thread's id is among the first fields of the runtime
_SIGNALS = sorted(_signal.valid_signals())

run_handlers = ctypes.PYFUNCTYPE(ctypes.c_int)(("PyErr_CheckSignals", ctypes.pythonapi))
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)


def _handles_signals() -> bool:
    """Whether CPython takes this thread for the main one. It checks that before the argument."""
    try:
        _signal.signal(_signal.SIGINT, None)
    except (TypeError, ValueError) as error:
        return isinstance(error, TypeError)
    return False


def _find_main_thread() -> "memoryview[int] | list[int]":
    """The word in which CPython keeps the id of the thread that runs signal handlers."""
    runtime = (ctypes.c_uint8 * _SEARCHED_BYTES).in_dll(ctypes.pythonapi, "_PyRuntime")
    words, main = memoryview(runtime).cast("B").cast("L"), threading.main_thread().ident
    for place in [place for place, word in enumerate(words) if word == main]:
        found, words[place] = words[place], 0
        is_effective = not _handles_signals()
        words[place] = found
        if is_effective:
            return words[place : place + 1]
    warnings.warn("in this Python, a signal can interrupt an update", RuntimeWarning, stacklevel=1)
    return [0]


_main_thread = _find_main_thread()


class Uninterrupted:
    """Puts off every Python signal handler until the outermost such block ends.

    Meanwhile no thread counts as the main one. That takes no system call, and leaves each
    handler as Python or C code installed it.
    """

    __slots__ = ("_thread",)

    def __enter__(self) -> None:
        thread = get_ident()
        if _main_thread[0] == thread:
            self._thread, _main_thread[0] = thread, 0
        else:
            self._thread = 0

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._thread:
            _main_thread[0] = self._thread
            run_handlers()

    @property
    def is_main(self) -> bool:
        """Whether this block deferred the handlers, and so can `allow` them."""
        return bool(self._thread)

    @unseen
    def allow(self, call: Callable[[], T], at_once: bool = True) -> T:
        """Let handlers run during one call. With `at_once`, those that are waiting run first."""
        if not self._thread:
            return call()
        try:
            _main_thread[0] = self._thread
            if at_once:
                run_handlers()
            return call()
        finally:
            _main_thread[0] = 0


class _Postponed:
    """Holds errors, and raises one when its truth is tested, which a pending C call can do."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    def __bool__(self) -> bool:
        errors, self.errors = self.errors, []
        if errors:
            raise errors.pop().with_traceback(None)
        return False


_postponed = _Postponed()


def finalizer(function: Callable[[T], object]) -> Callable[[T], None]:
    """Wrap a `__del__` or a weak reference's callback, in which Python would drop an exception.

    What a signal handler raises in it is raised in the interrupted code instead.
    """

    def guarded(argument: T) -> None:
        try:
            function(argument)
        except (RecursionError, MemoryError):
            raise
        except BaseException as error:
            if get_ident() != _main_thread[0]:  # no handler has run
                raise
            _postponed.errors.append(error)
            # Unlike a call, unpacking doesn't run the pending call here and now.
            [_] = map(_add_pending_call, [_IS_TRUE], [_postponed])

    return entered_without_signals(guarded)


def entered_without_signals(function: F) -> F:
    """Patch a clean-up function so that no handler runs before its first call or loop."""
    code, resume = function.__code__, dis.opmap["RESUME"]
    # It starts as it would resume after a `yield from`, where CPython doesn't look for signals.
    patched = code.co_code.replace(bytes([resume, 0]), bytes([resume, 2]), 1)
    function.__code__ = code.replace(co_code=patched)
    return function


def guard_removals(container: T) -> T:
    """Make the callback of a new `WeakSet` or weak dictionary a `finalizer`."""
    container._remove = finalizer(container._remove)  # type: ignore[attr-defined]
    return container


def wrap_handlers(around: Callable[..., object]) -> Callable[[], None]:
    """Run each of the program's signal handlers as `around(handler, number, frame)`.

    Gives the function that undoes this.
    """
    wrapped = []
    for number in _SIGNALS if get_ident() == _main_thread[0] else ():
        handler = _signal.getsignal(number)
        if callable(handler) and handler is not _signal.default_int_handler:
            wrapped.append((number, handler, lambda *args, f=handler: around(f, *args)))
            _set_python_handler(number, wrapped[-1][2])

    def undo() -> None:
        for number, handler, wrapper in wrapped:
            if _signal.getsignal(number) is wrapper:
                _set_python_handler(number, handler)

    return undo


def _set_python_handler(number: int, handler: object) -> None:
    """As `signal.signal`, but leaves the system's own handler and flags unchanged."""
    with system.keeping_signal_action(number):
        _signal.signal(number, handler)
