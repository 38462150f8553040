"""The one way out of the graph: compute some Arrays, and let NumPy do the rest.

NumPy sees each cell's own memory, so its operands alias as ours do. At first that memory is
read-only, which costs nothing. It is lent for writing if NumPy turns out to need that.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import upload
from llgrad.engine.cell import Cell
from llgrad.engine.device import Device
from llgrad.engine.loan import lend, look
from llgrad.engine.memory import address_of
from llgrad.engine.realize import read
from llgrad.ir.uop import GRAD, UOp, number_of
from llgrad.numpy.base import READ_ONLY, SCALAR, WRITABLE, Array, result
from llgrad.numpy.casts import numpy_error
from llgrad.numpy.hooks import device_named, hooks
from llgrad.numpy.layout import strided
from llgrad.numpy.operands import DTYPES, PLAIN, as_array, copy_of
from llgrad.tensor.exchange import window_on
from llgrad.tensor.modes import mode
from llgrad.tensor.promotion import DEFAULTS

# Words in the errors that NumPy raises when it needs to write to read-only memory.
_REFUSALS = ("read-only", "writeable", "writable", "output array is not acceptable")
_NO_KEYWORDS: Mapping[str, Any] = {}
LOST_GRADIENT = "a gradient can't flow through"


def host_call(
    reason: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] = _NO_KEYWORDS,
    *,
    writes: bool = False,
    wrap: bool = True,
) -> Any:
    """Call `function` with ndarrays in place of the Arrays. With `wrap`, its results become Arrays.

    Pass `writes` for a function that may write without checking that it can, or that keeps the
    memory.
    """
    if hooks.on_host_call is not None:
        hooks.on_host_call(reason)
    if not writes and kwargs.get("out") is None:
        visit = _HostCall(reason, False)
        try:
            outcome = visit.call(function, args, kwargs, wrap)
            if not (wrap and visit.left_memory_behind(outcome)):
                return outcome
        except (ValueError, TypeError) as error:
            if not any(word in str(error) for word in _REFUSALS):
                raise
        visit = outcome = None  # type: ignore[assignment]
    return _HostCall(reason, True).call(function, args, kwargs, wrap)


def read_integer(reason: str, node: UOp, device: Device) -> int:
    return host_call(reason, int, (result(node, device),), wrap=False)  # type: ignore[no-any-return]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is dict or kind is OrderedDict:
        return kind({key: map_leaves(function, value) for key, value in tree.items()})
    if kind is slice:
        return slice(*map_leaves(function, (tree.start, tree.stop, tree.step)))
    if kind in (list, tuple) or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        items = [map_leaves(function, item) for item in tree]
        unchanged = all(new is old for new, old in zip(items, tree))
        return tree if unchanged else getattr(kind, "_make", kind)(items)
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    for item in tree if isinstance(tree, list | tuple) else (tree,):
        yield from leaves(item) if isinstance(item, list | tuple) else (item,)


def _may_carry_gradient(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "biu"
    return not isinstance(value, int | str | bytes | np.dtype | None)


class _HostCall:
    """One attempt at a host call, on read-only or on writable memory."""

    def __init__(self, reason: str, writes: bool) -> None:
        self.reason, self.writes = reason, writes
        self.memory: dict[Cell, NDArray[Any]] = {}  # each cell's elements, as a flat ndarray
        # For memory that is only a copy, its contents before the call.
        self.before: dict[Cell, bytes] = {}
        # Each Array and its ndarray, by the Array's id.
        self.shown: dict[int, tuple[Array, Any]] = {}
        self.plain: list[NDArray[Any]] = []  # the arguments that were ndarrays already
        self.device: Device | None = None
        self.differentiable = False

    def call(self, function: Any, args: Any, kwargs: Any, wrap: bool) -> Any:
        args, kwargs = map_leaves(self._show, (list(args), dict(kwargs)))
        try:
            outcome = function(*args, **kwargs)
        finally:
            self._write_back()
        # Reading a value, such as a loss, is ordinary outside a traced function.
        if self.differentiable and (wrap or hooks.on_host_call is not None):
            wrote = self.writes and (outcome is None or wrap)
            if wrote or any(map(_may_carry_gradient, leaves(outcome))):
                raise self._lost_gradient()
        outcome = map_leaves(self._wrap, outcome) if wrap else outcome
        for cell in self.before:  # a later write to the copy would be lost, so forbid it
            for leaf in leaves(outcome):
                if isinstance(leaf, np.ndarray) and np.may_share_memory(leaf, self.memory[cell]):
                    leaf.flags.writeable = False
        return outcome

    def left_memory_behind(self, outcome: Any) -> bool:
        """Whether a result that is still an ndarray views an operand, and so needs
        writable memory."""
        if all(isinstance(leaf, Array | int | float | None) for leaf in leaves(outcome)):
            return False
        owners = [weakref.ref(x if x.base is None else x.base) for x in self.memory.values()]
        self.memory.clear()
        self.shown.clear()
        return any(owner() is not None for owner in owners)

    def _lost_gradient(self) -> RuntimeError:
        return RuntimeError(f"{LOST_GRADIENT} {self.reason}, which runs in NumPy")

    def _show(self, value: Any) -> Any:
        if not isinstance(value, Array):
            if isinstance(value, np.ndarray):
                self.plain.append(value)
            # A real number in place of a proxy.
            return value.__class__(value) if type(value) in DEFAULTS else value
        if id(value) not in self.shown:
            cell = value._cell
            self.device = cell.device
            if cell.value.flags & GRAD and value.uop.flags & GRAD and mode.records:
                self.differentiable = True
            if value._role is SCALAR and (number := number_of(cell.value)) is not None:
                host = value.dtype.type(number)
            else:
                host = window_on(self._elements(cell, value._role is WRITABLE), value)
                if value._role is not WRITABLE:
                    host.flags.writeable = False
            self.shown[id(value)] = value, host[()] if value._role is SCALAR else host
        return self.shown[id(value)][1]

    def _elements(self, cell: Cell, writable: bool) -> NDArray[Any]:
        known, writes = self.memory.get(cell), self.writes and writable
        if known is not None and (known.flags.writeable or not writes):
            return known
        try:
            flat = lend(cell) if writes else look(cell)
            if flat is None:
                flat = read(cell).reshape(-1).copy()
                flat.flags.writeable = writes
                if writes:
                    self.before[cell] = flat.tobytes()
        except IndexError as error:
            raise numpy_error(error) from None
        self.memory[cell] = flat
        return flat

    def _write_back(self) -> None:
        for cell, before in self.before.items():
            if self.memory[cell].tobytes() != before:
                if cell.value.flags & GRAD and mode.records:
                    raise self._lost_gradient()
                shaped = self.memory[cell].reshape(cell.value.shape)  # type: ignore[arg-type]
                strided(cell, 0, (), ())._store(upload(shaped, cell.device))

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, np.generic) and value.dtype in DTYPES:
            return as_array(value, self.device)
        if type(value) not in PLAIN or value.dtype not in DTYPES:
            return value
        for array, host in self.shown.values():
            if value is host:
                return array
        if any(value is own or np.may_share_memory(value, own) for own in self.plain):
            return value
        for cell, flat in self.memory.items():
            if np.may_share_memory(value, flat):
                return self._view(value, cell, flat)
        array = copy_of(value, self.device or device_named())
        array._role = WRITABLE if value.flags.writeable or not value.size else READ_ONLY
        return array

    def _view(self, value: NDArray[Any], cell: Cell, flat: NDArray[Any]) -> Any:
        places = (address_of(value) - address_of(flat), *value.strides)
        if value.dtype != flat.dtype or any(place % flat.itemsize for place in places):
            return value
        offset, *strides = (place // flat.itemsize for place in places)
        owners = [array for array, _ in self.shown.values() if array._cell is cell]
        if not self.writes and any(array._role is WRITABLE for array in owners):
            return value  # only a second call, on writable memory, can tell if this is writable
        role = WRITABLE if value.flags.writeable else READ_ONLY
        return strided(cell, offset, value.shape, strides, role)
