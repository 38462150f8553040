"""Orders the nodes of a legalized phase and assigns their scopes, so a renderer only has to print.

A pure node goes just before its first use, in the outermost scope where its sources exist. It
never leaves an IF or the lazy branch of a RARE, and a load never leaves the guard of a loop that
may be empty. What was made in such a place is made again if it is needed afterwards.
"""

from typing import NamedTuple, TypeAlias

from llgrad.ir.dtype import VOID
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.lower.legalize.indices import split_address

Steps: TypeAlias = "list[UOp | Nest]"

_ACCESSES = frozenset({Op.LOAD, Op.STORE, Op.PREFETCH, Op.ADDRESS})
_EFFECTS = frozenset({Op.STORE, Op.PREFETCH, Op.BARRIER})
_BOUND = frozenset({Op.COUNTER, Op.CARRY, Op.FOR})  # by running a loop


class Nest(NamedTuple):
    """A FOR, an IF or a RARE, with the steps that it controls."""

    node: UOp
    body: Steps
    entry: Steps  # of a FOR: these run once, if the body runs at all


def linearize(phase: UOp) -> Steps:
    """The steps of a PHASE in order. No value is listed where an earlier copy is in scope.

    Counters and carries are not listed, nor is the last addition of an address: renderers call
    `split_address`.
    """
    placer = _Placer()
    placer.run(phase.src[0])
    return _without_repeats(placer.scopes[0].steps, set())


class _Scope(NamedTuple):
    steps: Steps
    values: list[UOp]  # those defined here, which go out of scope at its end
    floor: int  # the depth of the outermost scope to which a node may move from here
    load_floor: int


class _Placer:
    """Walks a phase's statements, and puts each value in the outermost scope that it may have."""

    def __init__(self) -> None:
        self.scopes = [_Scope([], [], 0, 0)]
        self.depths: dict[UOp, int] = {}  # of the values in scope

    def run(self, statement: UOp) -> None:
        op = statement.op
        if op is Op.BLOCK:
            for inner in statement.src:
                self.run(inner)
        elif op is Op.FOR:
            self._loop(statement)
        elif op is Op.IF:
            self._place(statement.src[0])
            self._open(holds_values=True)
            self.run(statement.src[1])
            body = self._close()
            self.scopes[-1].steps.append(Nest(statement, body, []))
        elif op in _EFFECTS:
            for operand in _operands(statement):
                self._place(operand)
            self.scopes[-1].steps.append(statement)
        else:
            self._place(statement)

    def _loop(self, loop: UOp) -> None:
        counter, start, stop, block, *rest = loop.src
        count = len(rest) // 3
        for value in (start, stop, *rest[count : 2 * count]):
            self._place(value)
        self._open(holds_loads=loop.arg.may_be_empty)
        self._open()
        for variable in (counter, *rest[:count]):
            self._define(variable, len(self.scopes) - 1)
        self.run(block)
        for value in rest[2 * count :]:
            self._place(value)
        body, entry = self._close(), self._close()
        self.scopes[-1].steps.append(Nest(loop, body, entry))
        self._define(loop, len(self.scopes) - 1)

    def _place(self, root: UOp) -> None:
        depths = self.depths
        if root in depths:
            return
        path = [(root, _operands(root))]
        while path:
            node, operands = path[-1]
            depth = 0
            for operand in operands:
                known = depths.get(operand)
                if known is None:
                    path.append((operand, _operands(operand)))
                    break
                if known > depth:
                    depth = known
            else:
                path.pop()
                self._add(node, depth)

    def _add(self, node: UOp, depth: int) -> None:
        """Place a value whose operands exist at `depth`."""
        op, here = node.op, self.scopes[-1]
        step: UOp | Nest = node
        if op in (Op.LOAD, Op.INSTRUCTION):
            depth = len(self.scopes) - 1 if node.arg.pin else max(depth, here.load_floor)
        elif op is Op.RARE:
            step, needed = self._lazy_branch(node)
            depth = max(depth, needed, here.load_floor)
        elif op in _BOUND:
            raise ValueError(f"{node!r} is used outside its scope")
        elif node.src and op is not Op.RESULT:  # which stays beside its loop
            depth = max(depth, here.floor)
        self.scopes[depth].steps.append(step)
        self._define(node, depth)

    def _lazy_branch(self, rare: UOp) -> tuple[Nest, int]:
        """The step for a RARE, and the depth at which all that its branch reads exists."""
        self._open(holds_values=True)
        self._place(rare.src[1])
        body = self._close()
        read, steps = [rare.src[1]], list(body)
        for step in steps:
            if isinstance(step, Nest):
                steps += step.body
                step = step.node
            read += _operands(step) + step.src
        return Nest(rare, body, []), max(self.depths.get(value, 0) for value in read)

    def _define(self, node: UOp, depth: int) -> None:
        self.depths[node] = depth
        self.scopes[depth].values.append(node)

    def _open(self, holds_values: bool = False, holds_loads: bool = False) -> None:
        outer, depth = self.scopes[-1], len(self.scopes)
        floor = depth if holds_values else outer.floor
        load_floor = depth if holds_values or holds_loads else outer.load_floor
        self.scopes.append(_Scope([], [], floor, load_floor))

    def _close(self) -> Steps:
        scope = self.scopes.pop()
        for value in scope.values:
            self.depths.pop(value, None)
        return scope.steps


def _operands(node: UOp) -> tuple[UOp, ...]:
    """The values that must be placed before `node`."""
    src = node.src
    if node.op in _ACCESSES:
        return (src[0], split_address(src[1])[0], *src[2:])
    return src[::2] if node.op is Op.RARE else src


def _without_repeats(steps: Steps, known: set[UOp]) -> Steps:
    """Drop the copy of a value in a branch, if a later use hoisted another above the branch."""
    kept: Steps = []
    for step in steps:
        node = step.node if isinstance(step, Nest) else step
        if node in known:
            continue
        if isinstance(step, Nest):
            inner = set(known)
            entry = _without_repeats(step.entry, inner)
            step = Nest(node, _without_repeats(step.body, inner), entry)
        if node.dtype != VOID:
            known.add(node)
        kept.append(step)
    return kept
