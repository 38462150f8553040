"""Calls that aren't understood, where a trace can't break because its graph must stay whole.

That is so under `grad`, `explain` and `export`. The call is made at once, with ndarrays for the
Arrays that it gets, and the trace is then never replayed.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from llgrad.engine.cell import Cell
from llgrad.frontend.graph.caller import unfitness
from llgrad.frontend.graph.numbers import is_number, plain
from llgrad.frontend.interpreter.native import prepare_call
from llgrad.frontend.stops import Break, NeedsShapes, Raised, Restart
from llgrad.frontend.tracer.array_attributes import FlagsProxy, FlatProxy
from llgrad.frontend.tracer.context import Context, natively
from llgrad.frontend.tracer.kinds import is_atom
from llgrad.frontend.tracer.library import build, lift
from llgrad.numpy.base import Array
from llgrad.numpy.host_calls import host_call, leaves
from llgrad.tensor.modes import no_grad
from llgrad.transforms.scope import open_batches


def call_opaque(
    t: Context, reason: str, function: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Make a call for real, in the middle of a trace. `reason` says why it isn't understood."""
    recorder, heap = t.recorder, t.heap
    for batch in open_batches():  # it may give each example something else, as a random draw does
        natively(batch.refuse, f"it isn't compiled: {reason}")
    if recorder.caller.missed_groups():
        raise Restart
    if recorder.extents:  # the trace can't be made again once it has made this call
        raise NeedsShapes
    recorder.reading = reason
    recorder.refuse()
    recorder.is_committed = True
    recorder.caller.release(partial(_read, t) if recorder.options.has_effects else None)
    waiting = _make_changes(t) if recorder.options.has_effects else []
    loan = _Loan(t, [*args, *keywords.values()])
    recorder.caller.release(None)  # again, since the loan has refreshed some cells

    def run(*hosts: Any) -> Any:
        frames, shown = t.machine.frames, loan.show(hosts)
        given = shown[: len(args)], dict(zip(keywords, shown[len(args) :]))
        try:
            untraced = nullcontext() if recorder.has_tensors else recorder.paused()
            with loan.previewing(waiting), untraced:  # a call on tensors may build graph
                if frames:
                    return prepare_call(frames[-1], function, *given)()
                return function(*given[0], **given[1])
        finally:
            loan.take_back()

    try:
        with no_grad() if _only_shows(function) else nullcontext():
            options = {"writes": True, "wrap": False}
            result = build(t, host_call, (reason, run, [*loan.arrays.values()]), options, True)
    except Break as stop:
        raise Raised(stop.error) if stop.error else stop from None
    finally:
        heap.forget()
    return loan.adopt(result)


def _read(t: Context, cell: Cell) -> Any:
    return build(t, t.recorder.show, (cell, False), {}, is_numpy=True)


def _only_shows(function: Any) -> bool:
    """Whether a function only prints or logs its arguments, and so loses no gradient."""
    function = function.__func__ if type(function) is MethodType else function
    return function is print or (
        type(function) is FunctionType and function.__globals__.get("__name__") == "logging"
    )


def _make_changes(t: Context) -> list[list[Any]]:
    """Make the logged writes, so that the call sees them. Those that hold local objects also stay
    in the log.

    Returns the changes to containers that weren't made, because they can't be made twice.
    """
    heap = t.heap
    is_real = lambda x: is_atom(x) or is_number(x) or heap.is_outside(x)
    waiting = {id(entry[1]) for entry in heap.log if not all(map(is_real, entry[2:]))}
    done = heap.take_log(lambda entry: id(entry[1]) not in waiting)
    for method, holder, *args in done + (repeatable := heap.field_writes()):
        method(holder, *map(plain, args))
    shown = {id(entry[1]) for entry in repeatable}
    return [x for x in heap.log if type(x[1]) in (list, dict, deque) and id(x[1]) not in shown]


class _Loan:
    """The arguments of an opaque call, converted to real values and back.

    During the call, the trace's own lists and dicts hold real values in place of proxies.
    """

    def __init__(self, t: Context, values: list[Any]) -> None:
        self._t, self._values = t, values
        self.arrays: dict[int, Array] = {}  # by the id of the value that each stands for
        self._contents: dict[int, tuple[Any, Any]] = {}  # each list or dict, and a copy of it
        self._shown: dict[int, Any] = {}  # the real value, by the id of the trace's
        self._originals: dict[int, Any] = {}  # the trace's value, by the id of the real one
        self._lent: list[tuple[Any, Any, list[Any]]] = []  # a container, as shown, and its items
        self._copied: list[Any] = []  # the outside ndarrays that the call must not change
        for value in values:
            self._find(value)

    def _find(self, value: Any) -> None:
        t, kind = self._t, type(value)
        self._originals[id(value)] = value
        if issubclass(kind, np.ndarray | Array):
            proxy = t.recorder.caller.written_proxy(value)
            if isinstance(proxy, Array):
                self.arrays[id(value)] = lift(t, proxy)
            elif id(value) in t.heap.paths and not t.recorder.options.has_effects:
                self._shown[id(value)] = value.copy("K")
                self._copied.append(value)
        elif kind in (list, dict) and id(value) not in self._contents:
            if not (t.heap.is_outside(value) and t.heap.is_unchanged(value)):
                self._contents[id(value)] = value, (contents := t.heap.view(value).copy())
                self._find(tuple(contents.values() if kind is dict else contents))
        elif kind in (FlagsProxy, FlatProxy):
            self._find(value.array)
        elif issubclass(kind, tuple) or kind is slice:
            for item in _parts(value):
                self._find(item)

    def show(self, hosts: Sequence[Any]) -> list[Any]:
        """The real arguments. `hosts` has an ndarray for each of `arrays`."""
        self._shown.update(zip(self.arrays, hosts))
        self._originals.update({id(x): self._originals[at] for at, x in self._shown.items()})
        return [*map(self._show, self._values)]

    def _show(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._shown:
            return self._shown[id(value)]
        if id(value) in self._contents:
            shown = self._shown[id(value)] = kind() if self._t.heap.is_outside(value) else value
            _fill(shown, _mapped(self._show, self._contents[id(value)][1]))
            self._lent.append((value, shown, _parts(shown)))
        elif kind in (FlagsProxy, FlatProxy):
            make, array, name = value.recipe()
            return make(self._show(array), name)
        elif issubclass(kind, tuple) or kind is slice:
            if all(map(is_, items := [*map(self._show, _parts(value))], _parts(value))):
                return value
            shown = slice(*items) if kind is slice else tuple.__new__(kind, items)
        else:
            return plain(value)
        self._shown[id(value)], self._originals[id(shown)] = shown, value
        return shown

    def take_back(self) -> None:
        """After the call, put the proxies back, and record what it changed."""
        t = self._t
        for array in self._copied:
            if (
                not unfitness(array)
                and (copy := self._shown[id(array)]).tobytes() != array.tobytes()
            ):
                t.call(operator.setitem, (array, ..., t.heap.adopt(copy.copy())))
        for container, shown, before in self._lent:
            is_same = _holds(shown, before)
            contents = self._contents[id(container)][1] if is_same else _mapped(self.adopt, shown)
            if shown is container:
                _fill(container, contents)
            elif not is_same:
                self._refill(container, contents)

    def _refill(self, container: Any, contents: Any) -> None:
        kind = type(container)
        self._t.call(kind.clear, (container,))
        self._t.call(kind.update if kind is dict else kind.extend, (container, contents))

    @contextmanager
    def previewing(self, changes: list[list[Any]]) -> Iterator[None]:
        """A context in which logged changes are temporarily made, since a callback may
        read them."""
        before = {id(holder): (holder, holder.copy()) for _, holder, *_ in changes}
        for method, holder, *args in changes:
            self._originals.update({id(x): x for x in (*args, *leaves(args))})
            method(holder, *map(plain, args))
        shown = [_parts(holder) for holder, _ in before.values()]
        try:
            yield
        finally:
            for (holder, contents), parts in zip(before.values(), shown):
                now = holder.copy()
                _fill(holder, contents)
                if not _holds(now, parts):
                    self._refill(holder, _mapped(self.adopt, now))

    def adopt(self, value: Any) -> Any:
        """What the trace gets for something that the call has given or stored."""
        if id(value) in self._originals:
            return self._originals[id(value)]
        return value if is_atom(value) or is_number(value) else self._t.heap.adopt(value)


def _holds(container: Any, parts: list[Any]) -> bool:
    return len(now := _parts(container)) == len(parts) and all(map(is_, now, parts))


def _parts(value: Any) -> list[Any]:
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    return [*value, *value.values()] if type(value) is dict else [*value]


def _mapped(function: Callable[[Any], Any], container: Any) -> Any:
    if type(container) is dict:
        return {key: function(value) for key, value in container.items()}
    return [*map(function, container)]


def _fill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if type(container) is dict else container.extend)(contents)
