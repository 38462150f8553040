"""Collects the statements of a routine, and keeps track of what is known at the latest one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llgrad.ir.dtype import (
    BOOL,
    FLOAT64,
    INT64,
    POINTER,
    UINT64,
    DType,
    is_complex,
    is_float,
    is_integer,
    limits,
)
from llgrad.ir.index import Index, as_index, as_value, high, least, low, plain, product, terms
from llgrad.ir.ops import Bounds, Op, Shape, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, complex_of, const
from llgrad.lower.complex import on_parts
from llgrad.lower.control.facts import Facts, proves, usual, with_fact
from llgrad.lower.control.memory import Block, Element, Layout, View, may_overlap, row_major, whole
from llgrad.lower.control.routine import (
    OUT_OF_MEMORY,
    USUAL_VALUE,
    Allocate,
    Check,
    Load,
    Loop,
    Statement,
    Store,
    newest,
    temporary,
)

LEAST, GREATEST = -(2**63), 2**63 - 1
MAX_EXTENT = 2**40  # of an array that a routine makes, in elements
MAX_DEPTH = 100  # of the arithmetic that is looked into
MAX_HOISTED = 16  # loads that go before one loop
MAX_TERMS = 6  # of a product that is multiplied out

# Takes the counter and the carried values, and gives their next values.
Body = Callable[[Size, list[UOp]], Sequence[UOp] | None]


def negation(condition: UOp) -> UOp:
    if condition.op is Op.CONST:
        return FALSE if condition is TRUE else TRUE
    return condition.src[0] if condition.op is Op.NOT else ~condition


def either(first: UOp, second: UOp) -> UOp:
    if first is FALSE or second is TRUE or first is second:
        return second
    return first if second is FALSE or first is TRUE else first | second


def select(condition: UOp, if_true: UOp, if_false: UOp) -> UOp:
    if condition.op is Op.CONST or if_true is if_false:
        return if_true if condition is TRUE else if_false
    return condition.where(if_true, if_false)


class RoutineBuilder:
    """Emits statements, and holds the facts about indices that are known at the current point."""

    def __init__(
        self, interval: Callable[[UOp], tuple[int, int]], locate: Callable[[str], Any]
    ) -> None:
        """`interval` bounds an integer node. `locate` adds the user's line to a check's reason."""
        self.body: list[Statement] = []
        self.inputs: list[UOp] = []
        self.blocks: list[Block] = []
        self.facts: Facts = ()
        self.predicate = TRUE  # checks count only where this holds
        self.needs_gradient = False  # whether these statements will be differentiated
        self.apart: list[tuple[Block, Block]] = []  # what it has relied on, while loops were open
        self._interval, self._locate, self._numbers = interval, locate, itertools.count()
        self._sizes: dict[UOp, Size] = {}
        self._atoms: dict[tuple[UOp, int, int], Index] = {}
        self._open: list[tuple[Loop, list[Statement]]] = []  # each with the body that it is in
        self._hoisted: dict[Loop, dict[Element, UOp]] = {}
        self._loaded: dict[tuple[Element, UOp], UOp] = {}  # since the latest store or label

    @property
    def open_loops(self) -> list[Loop]:
        return [loop for loop, _ in self._open]

    def emit(self, statement: Statement) -> None:
        if not isinstance(statement, Load | Check):
            self._loaded.clear()
        self.body.append(statement)

    def discard_after(self, latest: list[Statement]) -> None:
        """Drop what has been emitted since `body[-1:]` was `latest`.

        A length wouldn't do, since a pullback may add statements among the earlier ones.
        """
        del self.body[self.body.index(latest[0]) + 1 if latest else 0 :]
        self._loaded.clear()

    def temporary(self, dtype: DType) -> UOp:
        return self._tracked(temporary(next(self._numbers), dtype))

    def inserted(self, number: int, dtype: DType) -> UOp:
        """A temporary for a statement that goes among earlier ones, after one with this number."""
        return self._tracked(temporary(number, dtype, serial=1 + next(self._numbers)))

    def take_numbers(self, count: int) -> int:
        """Reserve `count` consecutive numbers for temporaries, and return the first."""
        self._numbers = itertools.count((first := next(self._numbers)) + count)
        return first

    def _tracked(self, node: UOp) -> UOp:
        if not (self.needs_gradient and is_float(node.dtype)):
            return node
        return UOp(Op.CARRY, node.dtype, (), node.arg._replace(needs_gradient=True))

    def input(self, dtype: DType) -> UOp:
        self.inputs.append(temporary(-1 - len(self.inputs), dtype))
        return self.inputs[-1]

    # Integers as indices

    def atom(self, node: UOp, bottom: int, top: int, guess: int = USUAL_VALUE) -> Index:
        """Wrap an int64 that is known to lie within these bounds as an index."""
        if (key := (node, bottom, top)) not in self._atoms:
            guess = max(bottom, min(guess, top))
            bounds = Bounds(newest(node), len(self._atoms), bottom, top, guess)
            self._atoms[key] = Index(Op.BOUNDED, INT64, (node,), bounds)
        return self._atoms[key]

    def rebuilt(self, node: UOp, sources: tuple[UOp, ...]) -> UOp:
        """The same operation on other values. An atom keeps its bounds."""
        if node.op is not Op.BOUNDED or sources == node.src:
            return node.replace(sources)
        return self.atom(sources[0], node.arg.low, node.arg.high, node.arg.usual)

    def size(self, node: UOp) -> Size:
        """An integer as an index. A uint64 counts as the int64 with the same bits."""
        if node not in self._sizes:
            size = self._polynomial(node)
            bottom, top = (LEAST, GREATEST) if node.dtype == UINT64 else limits(node.dtype)
            if size is None or low(size) < bottom or high(size) > top:
                bounds = self._interval(node) if node.dtype != BOOL else (0, 1)
                bounds = bounds if bounds[1] <= GREATEST else (LEAST, GREATEST)
                size = self.atom(node.cast(INT64), *bounds)
            self._sizes[node] = size
        return self._sizes[node]

    def value(self, size: Size) -> UOp:
        """The inverse of `size`, for an index whose true value fits in an int64."""
        self._sizes[node := as_value(size)] = size
        return node

    def _polynomial(self, node: UOp) -> Size | None:
        if node.op is Op.CONST or isinstance(node, Index):
            return int(node.arg) if node.op is Op.CONST else plain(node)
        is_signed = node.dtype != UINT64 and is_integer(node.dtype)
        if node.op is Op.CAST and is_signed and node.src[0].dtype.kind in "iu":
            return self.size(node.src[0])
        if node.op not in (Op.ADD, Op.SUB, Op.MUL) or not is_signed or self._is_deep(node):
            return None
        a, b = map(self.size, node.src)
        if node.op is Op.MUL:
            return a * b if len(terms(a)) * len(terms(b)) <= MAX_TERMS else None
        return a + b if node.op is Op.ADD else a - b

    def _is_deep(self, node: UOp) -> bool:
        return node.depth > MAX_DEPTH and any(x not in self._sizes and x.src for x in node.src)

    def within(self, size: Size, bottom: int, top: int, reason: str) -> Size:
        """Emit checks that an index lies within these bounds, and return it with those bounds."""
        if bottom <= low(size) and high(size) <= top:
            return size
        self.check(self.at_most(bottom, size), reason)
        self.check(self.at_most(size, top), reason)
        if isinstance(size, int):
            return max(bottom, min(size, top))
        bounds = max(bottom, min(size.low, top)), min(top, max(size.high, bottom))
        atom = self.atom(as_value(size), *bounds, usual(size))
        if self.predicate is TRUE:
            self.facts = with_fact(with_fact(self.facts, atom - size), size - atom)
        return atom

    def proves(self, size: Size) -> bool:
        """Whether `size >= 0` here."""
        return proves(self.facts, size)

    def at_most(self, a: Size, b: Size) -> UOp:
        """The condition `a <= b`."""
        if self.proves(b - a):
            return TRUE
        return FALSE if self.proves(a - b - 1) else self.value(a) <= self.value(b)

    def least(self, a: Size, b: Size) -> Size:
        return a if self.proves(b - a) else b if self.proves(a - b) else least(a, b)

    def greatest(self, a: Size, b: Size) -> Size:
        if self.proves(b - a) or self.proves(a - b):
            return b if self.proves(b - a) else a
        if min(low(a), low(b)) > LEAST:
            return -least(-a, -b)
        return self.size(self.value(a).apply(Op.MAX, self.value(b)))

    # Conditions

    def assume(self, condition: UOp, holds: bool = True) -> None:
        op, sources = condition.op, condition.src
        if op is Op.NOT:
            self.assume(sources[0], not holds)
        elif op is (Op.AND if holds else Op.OR):
            for source in sources:
                self.assume(source, holds)
        elif op in (Op.LT, Op.LE, Op.EQ, Op.NE) and sources[0].dtype.kind == "i":
            gap = self.size(sources[1]) - self.size(sources[0])
            if op in (Op.LT, Op.LE):
                gap -= op is Op.LT
                self.facts = with_fact(self.facts, gap if holds else -gap - 1)
            elif holds == (op is Op.EQ):
                self.facts = with_fact(with_fact(self.facts, gap), -gap)
            elif self.proves(gap) or self.proves(-gap):
                self.facts = with_fact(self.facts, (gap if self.proves(gap) else -gap) - 1)

    def check(self, condition: UOp, reason: str) -> None:
        if (needed := either(negation(self.predicate), condition)) is not TRUE:
            self.emit(Check(needed, self._locate(reason)))
            self.assume(needed)

    @contextmanager
    def only_if(self, condition: UOp) -> Iterator[None]:
        outer = self.predicate
        self.predicate = negation(either(negation(outer), negation(condition)))
        try:
            yield
        finally:
            self.predicate = outer

    # Memory

    def block(self, pointer: UOp, *sources: Block, label: object = None) -> Block:
        self.blocks.append(Block(pointer, list(sources), label))
        return self.blocks[-1]

    def may_overlap(self, a: Block, b: Block) -> bool:
        """Whether two blocks may overlap.

        An open loop's carries don't have their next values yet, so a "no" is recorded in `apart`,
        to be checked again once the loop is closed.
        """
        if not (overlaps := may_overlap(a, b)) and (a.sources or b.sources):
            self.apart.append((a, b))
        return overlaps

    def count(self, shape: Shape, reason: str) -> Size:
        """The number of elements in a shape, with a check that it doesn't overflow."""
        if high(count := product(shape)) > MAX_EXTENT:
            estimate = const(1.0, FLOAT64)
            for extent in shape:
                estimate *= as_value(extent).cast(FLOAT64)
            self.check(estimate <= float(MAX_EXTENT), reason)
        return count

    def allocate(self, dtype: DType, shape: Shape) -> View:
        """New memory, in row-major order."""
        count = self.count(shape, OUT_OF_MEMORY)
        block = self.block(self.temporary(POINTER))
        block.nbytes = count * dtype.itemsize
        self.emit(Allocate(block, block.nbytes))
        return whole(Layout(block, dtype, 0, row_major(shape)), shape)

    def load(self, element: Element, mask: UOp = TRUE) -> UOp:
        """Load an element. A complex one becomes two real loads, since no statement is complex."""
        if is_complex(element.layout.dtype):
            return complex_of(*[self.load(element.part(at), mask) for at in (0, 1)])
        if (element, mask) not in self._loaded:
            value = self._loaded[element, mask] = self.temporary(element.layout.dtype)
            self.emit(Load(value, element, as_index(element.position), self.facts, mask))
        return self._loaded[element, mask]

    def hoist(self, element: Element, is_valid: UOp) -> tuple[UOp, Loop] | None:
        """Move a load before the outermost open loop in which its address is constant.

        Returns the value and that loop, which the caller must check doesn't write the element.
        """
        age = max(newest(element.position), newest(is_valid), element.layout.block.number)
        for loop, body in self._open:
            known = self._hoisted.setdefault(loop, {})
            if age < loop.number and element not in known and len(known) < MAX_HOISTED:
                value = temporary(loop.number - MAX_HOISTED + len(known), element.layout.dtype)
                body.append(Load(value, element, as_index(element.position), (), is_valid))
                known[element] = value
            if element in known:
                return known[element], loop
        return None

    def store(self, element: Element, value: UOp) -> None:
        if is_complex(value.dtype):
            for at, part in enumerate(on_parts(value).src):
                self.store(element.part(at), part)
        else:
            self.emit(Store(value, element, as_index(element.position), self.facts))

    # Loops

    def new_loop(self, count: Size | None) -> Loop:
        top = GREATEST - 1 if count is None else max(min(high(count), GREATEST) - 1, 0)
        guess = USUAL_VALUE if count is None else usual(count) // 2
        *_, number = itertools.islice(self._numbers, MAX_HOISTED + 1)
        return Loop(self.atom(temporary(number, INT64), 0, top, guess), count, [], [])

    @contextmanager
    def inside(self, body: list[Statement], loop: Loop | None = None) -> Iterator[None]:
        """Emit into `body` within the block. If `loop` is given, that is its body."""
        outer, facts, were_open = self.body, self.facts, self._open
        self._open = [*were_open, (loop, outer)] if loop is not None else []
        self.body, self._loaded = body, {}
        if loop is not None and loop.stop is not None:
            self.facts = with_fact(with_fact(facts, loop.stop - 1), loop.stop - 1 - loop.counter)
        try:
            yield
        finally:
            self.body, self.facts, self._loaded, self._open = outer, facts, {}, were_open

    def loop(
        self, count: Size, body: Body, firsts: Sequence[UOp] = (), folds: Sequence[Op] = ()
    ) -> list[UOp]:
        """Run `body` for each counter value, and give the last carried values."""
        if isinstance(count, int) and count <= 1:
            return list(body(0, list(firsts)) or ()) if count == 1 else list(firsts)
        if any(is_complex(x.dtype) for x in firsts):
            return self._loop_on_parts(count, body, firsts, folds)
        loop = self.new_loop(count)
        loop.carries, loop.firsts = [self.temporary(x.dtype) for x in firsts], list(firsts)
        with self.inside(loop.body, loop):
            loop.nexts, loop.folds = list(body(loop.counter, list(loop.carries)) or ()), folds
        self.emit(loop)
        return list(loop.carries)

    def _loop_on_parts(
        self, count: Size, body: Body, firsts: Sequence[UOp], folds: Sequence[Op]
    ) -> list[UOp]:
        """`loop` with complex carries split into real ones. A complex product stays in order."""

        def split(values: Sequence[UOp]) -> list[UOp]:
            return [y for x in values for y in (on_parts(x).src if is_complex(x.dtype) else (x,))]

        def joined(parts: Sequence[UOp]) -> list[UOp]:
            take = iter(parts).__next__
            return [complex_of(take(), take()) if is_complex(x.dtype) else take() for x in firsts]

        ops = [op for op, x in zip(folds, firsts) for _ in split([x]) if Op.MUL not in folds]
        step: Body = lambda k, parts: split(body(k, joined(parts)) or ())
        return joined(self.loop(count, step, split(firsts), ops))
