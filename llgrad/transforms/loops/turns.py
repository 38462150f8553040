"""One iteration of a body in the backward pass, which recovers the forward pass's values."""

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


class BackwardPass:
    """The state that the iterations of one backward pass share.

    With no `tables` it is a dry run, which only tells the tape which values it needs.
    """

    def __init__(self, tape: Tape, tables: dict[Table, Block] | None) -> None:
        self.tape, self.tables = tape, tables
        self._is_gradient: dict[UOp, bool] = {}

    def as_gradient(self, temporary: UOp) -> UOp:
        self._is_gradient[temporary] = True
        return temporary

    def has_gradient(self, root: UOp) -> bool:
        """Whether a value depends on a gradient, and so isn't one of the forward pass."""
        known = self._is_gradient
        for node in toposort(root, sources=lambda x: () if x in known else x.src):
            if node not in known:
                known[node] = any(known[source] for source in node.src)
        return known[root]


class Iteration:
    """One iteration of a scope in the backward pass, with the forward values recovered so far."""

    def __init__(self, sweep: BackwardPass, scope: Scope, parent: Iteration | None) -> None:
        self.sweep, self.scope, self.parent = sweep, scope, parent
        self._builder = scope.region.builder
        self.out = self._builder.body
        self.inner: ir.Loop | None = None  # the loop being emitted; new statements go before it
        self.known: dict[UOp, UOp] = {}
        self.shadows: dict[int, Block] = {}  # the shadows that live here, by number
        self.chosen: dict[UOp, Block] = {}  # the shadow of each pointer that may have several

    def around(self) -> list[Iteration]:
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
        """Rebuild an expression so that it loads or recomputes each forward value that it uses."""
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
