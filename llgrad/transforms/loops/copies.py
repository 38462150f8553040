"""Copies a region's statements with new temporaries, so that they can run again later."""

from collections.abc import Sequence
from dataclasses import replace

from llgrad.ir.graph import toposort
from llgrad.ir.index import as_index, plain
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import UOp
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import RoutineBuilder
from llgrad.lower.control.facts import Facts, with_fact
from llgrad.lower.control.memory import Block, Element, Layout


class StatementCopier:
    def __init__(self, builder: RoutineBuilder, numbers: range) -> None:
        """`numbers` are those of the temporaries that the statements set."""
        self._builder, self._first = builder, numbers.start
        self.number = builder.take_numbers(len(numbers))  # the first of the new ones
        self._values: dict[UOp, UOp] = {}
        self._blocks: dict[Block, Block] = {}
        self._labels: dict[ir.Label, ir.Label] = {}
        self._facts: dict[Facts, Facts] = {(): ()}

    def statement(self, x: ir.Statement) -> ir.Statement:
        value, values, size = self._value, self._all, self._size
        match x:
            case ir.Access(_, Element(Layout(block, dtype, offset, strides), subscripts)):
                layout = Layout(self.block(block), dtype, size(offset), (*map(size, strides),))
                element, facts = Element(layout, (*map(size, subscripts),)), self._known(x.facts)
                index, mask = value(x.index), value(x.mask)
                return type(x)(value(x.value), element, index, facts, mask, x.lanes)
            case ir.Check():
                return ir.Check(value(x.condition), x.reason)
            case ir.Label():
                return self._label(x)
            case ir.Jump():
                return ir.Jump(value(x.condition), self._label(x.label), values(x.values))
            case ir.Allocate(block, nbytes):
                return ir.Allocate(self.block(block), nbytes and size(nbytes))
            case ir.Reserve(header, nbytes):
                return ir.Reserve(self.block(header), size(nbytes))
            case ir.Launch(function, arguments, results):
                return ir.Launch(function, values(arguments), values(results))
        assert isinstance(x, ir.Loop)
        counter = as_index(size(x.counter))
        carries, firsts, nexts = map(values, (x.carries, x.firsts, x.nexts))
        loop = replace(x, counter=counter, carries=carries, firsts=firsts, nexts=nexts)
        loop.stop, loop.body = x.stop and size(x.stop), [*map(self.statement, x.body)]
        return loop

    def block(self, old: Block) -> Block:
        if old.number < self._first:
            return old
        if old not in self._blocks:
            new = self._blocks[old] = self._builder.block(self._value(old.pointer))
            new.label = old.label and (self, old.label)
            new.header = old.header and self.block(old.header)
            new.nbytes = old.nbytes and self._size(old.nbytes)
            new.sources, new.apart = [*map(self.block, old.sources)], [*map(self.block, old.apart)]
        return self._blocks[old]

    def _label(self, old: ir.Label) -> ir.Label:
        return self._labels.setdefault(old, ir.Label(self._all(old.parameters)))

    def _known(self, facts: Facts) -> Facts:
        if facts not in self._facts:
            self._facts[facts] = with_fact(self._known(facts[:-1]), self._size(facts[-1].size))
        return self._facts[facts]

    def _size(self, size: Size) -> Size:
        return size if isinstance(size, int) else plain(self._value(size))

    def _all(self, values: Sequence[UOp]) -> list[UOp]:
        return [*map(self._value, values)]

    def _value(self, root: UOp) -> UOp:
        known = self._values
        for node in toposort(root, sources=lambda x: () if x in known else x.src):
            if node in known:
                continue
            if node.op is Op.CARRY and node.arg.number >= self._first:
                number = node.arg.number - self._first + self.number
                known[node] = UOp(Op.CARRY, node.dtype, (), node.arg._replace(number=number))
            else:
                known[node] = self._builder.rebuilt(node, tuple([known[x] for x in node.src]))
        return known[root]
