"""Prints a routine's values, each where it is first needed."""

from __future__ import annotations

from collections.abc import Iterable

from llgrad.ir.dtype import BOOL, POINTER, VOID
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_index
from llgrad.ir.ops import TRANSCENDENTAL, Op, Size, Workspace
from llgrad.ir.rewrite import Pat, Rules
from llgrad.ir.uop import UOp
from llgrad.llvm.passes import features_of, finish
from llgrad.llvm.render import FunctionWriter, ModuleParts, render_task
from llgrad.llvm.syntax import memory_type, value_type
from llgrad.llvm.target import CPUTarget
from llgrad.lower.control.kernels import Phase
from llgrad.lower.control.vectorize import without_indices
from llgrad.lower.legalize import legalization
from llgrad.lower.linearize import Nest, Steps
from llgrad.lower.machine import BARE, TargetFeatures
from llgrad.lower.math import transcendentals

_OWN_WAY = TRANSCENDENTAL | {Op.RANGE_REDUCE, Op.CAST, Op.CALL}  # not printed as in a kernel
_in_lanes = Rules()


@_in_lanes.rule(Pat(TRANSCENDENTAL, name="node"))
def _polynomial(node: UOp, context: TargetFeatures) -> UOp | None:
    """Vectors use polynomials. Scalars are left for the C library, which Python's `math` uses."""
    return transcendentals.apply(node, context) if node.shape or node.op is Op.SIGMOID else None


_RULES = Rules(legalization, _in_lanes)


def legalized(roots: list[UOp], target: CPUTarget) -> dict[UOp, UOp]:
    """What each value becomes, in the operations that the target has."""
    plain = without_indices(roots)
    legal = _RULES.rewrite_all([plain[root] for root in roots], features_of(target))
    return {root: legal[plain[root]] for root in roots}


class ValueWriter(FunctionWriter):
    """Prints values. Parameters and carries are stack slots, which LLVM turns into registers."""

    def __init__(self, module: ModuleParts, legal: dict[UOp, UOp], externals: set[str]) -> None:
        super().__init__(module, {})
        self.legal, self._externals = legal, externals
        self.prologue: list[str] = []
        self._slots: dict[UOp, str] = {}

    def name(self, value: UOp | Size) -> str:
        node = self.legal[as_index(value) if isinstance(value, int) else value]
        for step in self._steps(node, set()):
            if isinstance(step, Nest) or step.op not in _OWN_WAY:
                self.steps([step])
            elif step.op is Op.CALL:
                self.names[step] = self._task(step.arg)
            elif step.op is Op.CAST:  # a lane that is masked off may not fit
                name, kind = self.cast(step), value_type(step.dtype, step.shape)
                self.names[step] = self.emit(f"freeze {kind} {name}") if step.arg == BARE else name
            elif step.op is Op.RANGE_REDUCE:
                self.names[step] = self.across("or", step.src[0])
            else:
                self.names[step] = self._library_call(step)
        return self.names[node]

    def _steps(self, root: UOp, listed: set[UOp]) -> Steps:
        """The nodes that a value needs and that aren't printed yet.

        A RARE nests its lazy branch.
        """

        def sources(node: UOp) -> Iterable[UOp]:
            if node in self.names or node in listed:
                return ()
            return node.src[::2] if node.op is Op.RARE else node.src

        steps: Steps = []
        for node in toposort(root, sources=sources):
            if node not in self.names and node not in listed:
                branch = self._steps(node.src[1], set(listed)) if node.op is Op.RARE else None
                steps.append(node if branch is None else Nest(node, branch, []))
                listed.add(node)
        return steps

    def _task(self, phase: Phase) -> str:
        program = UOp(Op.PROGRAM, VOID, (phase.node,), Workspace())
        (finished,) = finish(program, self.module.target).src
        return render_task(finished, [*map(value_type, phase.dtypes)], self.module)

    def _library_call(self, node: UOp) -> str:
        kind = value_type(node.dtype)
        name = node.op.name.lower() + ("f" if node.dtype.itemsize == 4 else "")
        head = f"declare {kind} @{name}({', '.join([kind] * len(node.src))})"
        self._externals.add(f"{head} nounwind willreturn memory(none)")
        return self.emit(f"call {kind} @{name}({', '.join([self.typed(x, ()) for x in node.src])})")

    def across(self, combine: str, mask: UOp) -> str:
        if not mask.shape:
            return self.names[mask]
        return self.emit(f"call i1 @llvm.vector.reduce.{combine}({self.typed(mask, mask.shape)})")

    def with_type(self, value: UOp, like: UOp) -> str:
        self.name(value)
        return self.typed(self.legal[value], like.shape)

    def integer(self, operation: str, a: object, b: object) -> str:
        if operation in ("smin", "smax"):
            return self.emit(f"call i64 @llvm.{operation}(i64 {a}, i64 {b})")
        return self.emit(f"{operation} i64 {a}, {b}")

    # Words of memory

    def word(self, base: str, number: int) -> str:
        return self.emit(f"getelementptr i64, ptr {base}, i64 {number}")

    def fetch(self, kind: str, address: str) -> str:
        return self.emit(f"load {kind}, ptr {address}")

    def put(self, typed: str, address: str) -> None:
        self.lines.append(f"store {typed}, ptr {address}")

    def read_word(self, base: str, number: int, value: UOp) -> None:
        name = self.fetch(memory_type(value.dtype), self.word(base, number))
        self.names[value] = self.from_memory(name, value)

    def write_word(self, base: str, number: int, name: str, like: UOp) -> None:
        name = self.emit(f"zext i1 {name} to i8") if like.dtype == BOOL else name
        self.put(f"{memory_type(like.dtype)} {name}", self.word(base, number))

    # Variables

    def on_stack(self, kind: str, first: str = "") -> str:
        self.prologue.append(f"{(name := self.fresh('%s'))} = alloca {kind}, align 32")
        if first:
            self.prologue.append(f"store {kind} {first}, ptr {name}")
        return name

    def slot(self, variable: UOp) -> str:
        if variable not in self._slots:
            first = "inttoptr (i64 1 to ptr)" if variable.dtype == POINTER else ""
            self._slots[variable] = self.on_stack(value_type(variable.dtype, variable.shape), first)
        return self._slots[variable]

    def set_variables(self, variables: list[UOp], values: list[UOp]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.put(self.with_type(value, variable), self.slot(variable))

    def get_variables(self, variables: list[UOp]) -> None:
        """Load variables from their slots, and forget what was computed from their old values."""
        stale = {x for x in variables if x in self.names}
        for node in list(self.names) if stale else ():
            if node in stale or not stale.isdisjoint(node.src):
                stale.add(node)
                del self.names[node]
        for x in variables:
            self.names[x] = self.fetch(value_type(x.dtype, x.shape), self.slot(x))
