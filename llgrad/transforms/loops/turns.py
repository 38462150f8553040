"""One turn of a body on the way back, which can get the values that it had going forward."""

from __future__ import annotations

from collections.abc import Iterable

from llgrad.ir.dtype import DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_index, plain
from llgrad.ir.ops import Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control import routine as ir
from llgrad.lower.control.memory import Block, Element, Layout
from llgrad.transforms.loops.scopes import Scope
from llgrad.transforms.loops.tape import Table, Tape, needs_of


class Sweep:
    """What the turns of one way back share. With no `tables`, it only asks the tape for values."""

    def __init__(self, tape: Tape, tables: dict[Table, Block] | None) -> None:
        self.tape, self.tables = tape, tables
        self._is_gradient: dict[UOp, bool] = {}

    def as_gradient(self, temporary: UOp) -> UOp:
        self._is_gradient[temporary] = True
        return temporary

    def has_gradient(self, root: UOp) -> bool:
        """Whether a value depends on a gradient, and so isn't one of the way forward."""
        known = self._is_gradient
        for node in toposort(root, sources=lambda x: () if x in known else x.src):
            if node not in known:
                known[node] = any(known[source] for source in node.src)
        return known[root]


class Turn:
    def __init__(self, sweep: Sweep, scope: Scope, parent: Turn | None) -> None:
        self.sweep, self.scope, self.parent = sweep, scope, parent
        self._builder = scope.region.builder
        self.out = self._builder.body
        self.inner: ir.Loop | None = None  # which is being written. What is added goes before it
        self.known: dict[UOp, UOp] = {}
        self.shadows: dict[int, Block] = {}  # that live here, by their numbers
        self.chosen: dict[UOp, Block] = {}  # the shadow of each pointer that may have several

    def around(self) -> list[Turn]:
        return [self, *self.parent.around()] if self.parent else [self]

    def temporary(self, dtype: DType) -> UOp:
        if self.inner is None:
            return self._builder.temporary(dtype)
        return self._builder.inserted(self.inner.number - 1, dtype)

    def size(self, size: Size) -> Size:
        return size if isinstance(size, int) else plain(self.value(size))

    def element(self, element: Element, block: Block) -> Element:
        """The same element, in another block."""
        _, dtype, offset, strides = element.layout
        layout = Layout(block, dtype, self.size(offset), tuple(map(self.size, strides)))
        return Element(layout, tuple(map(self.size, element.subscripts)))

    def value(self, root: UOp) -> UOp:
        """An expression in gradients and forward values, with the latter as they are had now."""
        for node in toposort(root, sources=self._parts):
            if node not in self.known:
                self.known[node] = self._made(node)
        return self.known[root]

    def _parts(self, node: UOp) -> Iterable[UOp]:
        sweep, scope = self.sweep, self.scope
        if node in self.known or sweep.has_gradient(node):
            return () if node in self.known else node.src
        if sweep.tables is None or scope.latest(node) is None or (scope, node) in sweep.tape.slots:
            return ()
        return needs_of(load) if (load := sweep.tape.load_again(scope, node)) else node.src

    def _made(self, node: UOp) -> UOp:
        sweep, scope, tape = self.sweep, self.scope, self.sweep.tape
        if not sweep.has_gradient(node):
            if sweep.tables is None:
                tape.want(scope, node)
                return node
            if scope.latest(node) is None:
                return node if self.parent is None else self.parent.value(node)
            if slot := tape.slots.get((scope, node)):
                return self._load(tape.element(slot, sweep.tables[slot.table], self.size), TRUE)
            if load := tape.load_again(scope, node):
                element = self.element(load.element, load.element.layout.block)
                return self._load(element, self.known[load.mask])
        return self._builder.rebuilt(node, tuple([self.known[source] for source in node.src]))

    def _load(self, element: Element, mask: UOp) -> UOp:
        value = self.temporary(element.layout.dtype)
        self.out.append(ir.Load(value, element, as_index(element.position), (), mask))
        return value
