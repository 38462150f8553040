"""The statements of one differentiated call, and which of their values have a derivative."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from llgrad.ir.dtype import POINTER, DType, is_float
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import GRAD, UOp, const
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import RoutineBuilder
from llgrad.lower.control.memory import Block, Element, Layout
from llgrad.transforms.loops.absences import absent
from llgrad.transforms.vjp import differentiable_sources

UNROLLED_ZEROS = 16  # this many elements are cleared with no loop, so they can stay in registers


class NoDerivative(Exception):
    """Raised if a region can't be differentiated as loops. Unrolled into a graph, it may be."""


class ActiveRegion:
    """The statements of one differentiated call, with their activity analysis.

    A float is *active* if it depends on an input, and an output depends on it. So is a pointer to
    memory that holds such floats. Pointers that may be equal are active together.
    """

    def __init__(
        self,
        builder: RoutineBuilder,
        body: list[ir.Statement],
        number: int,
        inputs: Sequence[Block],
        outputs: Sequence[Block],
        is_careful: bool,
    ) -> None:
        """The region's own temporaries are those from `number` on. Its `inputs` are older.

        With `is_careful`, the derivatives are those of `absences.py`, which are slower.
        """
        self.is_careful = is_careful
        self.builder, self.body, self.number = builder, body, number
        self.statements, self.inputs, self.outputs = list(ir.walk(body)), inputs, outputs
        self.blocks = {block.pointer: block for block in builder.blocks}
        self.headers: dict[UOp, UOp] = {}  # for the pointer to a list's items
        self._sources: dict[UOp, list[UOp]] = defaultdict(list)  # of pointers
        needs = self._dependences()
        users: dict[UOp, list[UOp]] = defaultdict(list)
        for node in toposort(*[x.pointer for x in outputs], sources=needs):
            for source in needs(node):
                users[source].append(node)
        used = [x.pointer for x in inputs if x.pointer in users]
        self.active = set(toposort(*used, sources=lambda node: users.get(node, ())))
        self._require_rules()

    def _dependences(self) -> Callable[[UOp], Iterable[UOp]]:
        needs: dict[UOp, list[UOp]] = defaultdict(list)
        for x in self.statements:
            links = [pair for pair in ir.moves(x) if pair[0].dtype == POINTER]
            for variable, value in ir.moves(x):
                needs[variable] += _tracked(value)
            if isinstance(x, ir.NativeCall):
                needs[x.value] += _tracked(*x.arguments)
            elif isinstance(x, ir.Access) and x.value.dtype == POINTER:
                links.append((x.value, pointer_of(x)))
                self.headers[x.value] = pointer_of(x)
            elif isinstance(x, ir.Load) and is_float(x.value.dtype):
                needs[x.value].append(pointer_of(x))
            elif isinstance(x, ir.Store) and is_float(x.value.dtype):
                needs[pointer_of(x)] += _tracked(x.value)
            for pointer, source in links:
                self._sources[pointer].append(source)
                needs[pointer].append(source)
                needs[source].append(pointer)
        return lambda node: needs.get(node) or differentiable_sources(node)

    def _require_rules(self) -> None:
        if any(isinstance(x, ir.NativeCall) and x.value in self.active for x in self.statements):
            raise NoDerivative("a random draw depends on what is differentiated")
        accesses = [x for x in self.statements if isinstance(x, ir.Access)]
        has_vectors = any(x.value.shape and pointer_of(x) in self.active for x in accesses)
        loops = [x for x in self.statements if isinstance(x, ir.Loop)]
        if has_vectors or any(x.start != 0 or x.step != 1 for x in loops):
            raise NoDerivative("it has a library routine that is already planned")
        used = self._outer_origins(accesses)
        for written in self._outer_origins(filter(self.is_active_store, accesses)):
            if any(self.may_overlap(written, x) for x in used if x is not written):
                raise NoDerivative("it writes to arrays that overlap")

    def _outer_origins(self, accesses: Iterable[ir.Access]) -> set[UOp]:
        pointers = set(map(pointer_of, accesses))
        return {x for pointer in pointers for x in self.origins(pointer) if self.is_outer(x)}

    def zero(self, dtype: DType) -> UOp:
        """The gradient or the tangent of a value that has none."""
        return absent(dtype) if self.is_careful else const(0, dtype)

    def early_pointer(self) -> UOp:
        """A temporary for memory that is allocated just before the region."""
        return self.builder.inserted(self.number, POINTER)

    def is_outer(self, temporary: UOp) -> bool:
        return bool(temporary.arg.number < self.number)

    def is_active_store(self, x: ir.Statement) -> bool:
        return isinstance(x, ir.Store) and is_float(x.value.dtype) and pointer_of(x) in self.active

    def may_overlap(self, a: UOp, b: UOp) -> bool:
        return self.builder.may_overlap(self.blocks[a], self.blocks[b])

    def origins(self, pointer: UOp) -> list[UOp]:
        """The allocations, headers of lists and outer pointers that a pointer may come from."""
        found = toposort(pointer, sources=lambda x: self._sources.get(x, ()))
        return [x for x in found if x not in self._sources]

    def float_dtypes(self) -> dict[UOp, list[DType]]:
        """For each active origin, the floats that it holds."""
        found: dict[UOp, dict[DType, None]] = defaultdict(dict)
        accesses = [x for x in self.statements if isinstance(x, ir.Access)]
        for pointer, dtype in dict.fromkeys((pointer_of(x), x.value.dtype) for x in accesses):
            for origin in self.origins(pointer) if pointer in self.active else ():
                found[origin].update({dtype: None} if is_float(dtype) else {})
        return {origin: [*dtypes] for origin, dtypes in found.items()}

    def borrowed(self) -> dict[UOp, list[DType]]:
        """The outer memory besides the inputs that is active, such as a loop's first state."""
        given = {block.pointer for block in self.inputs}
        found = self.float_dtypes()
        found = {x: found[x] for x in found if self.is_outer(x) and x not in given}
        if any(self.blocks[pointer].nbytes is None for pointer in found):
            raise NoDerivative("it starts from an array whose memory has no known size")
        return found


def pointer_of(access: ir.Access) -> UOp:
    return access.element.layout.block.pointer


def _tracked(*values: UOp) -> list[UOp]:
    return [value for value in values if value.flags & GRAD]


def zeroed(
    builder: RoutineBuilder, pointer: UOp, nbytes: Size | None, zeros: Iterable[UOp] = ()
) -> Block:
    """Allocate a block, and fill it with each of `zeros`. With no size, it is a list's header."""
    block = builder.block(pointer)
    block.nbytes = nbytes
    builder.emit(ir.Allocate(block, nbytes))
    for zero in zeros:
        _clear(builder, block, zero, (nbytes or 0) // zero.dtype.itemsize)
    return block


def _clear(builder: RoutineBuilder, block: Block, zero: UOp, count: Size) -> None:
    def clear(k: Size, _: object = None) -> None:
        builder.store(Element(Layout(block, zero.dtype, 0, (1,)), (k,)), zero)

    if isinstance(count, int) and count <= UNROLLED_ZEROS:
        for k in range(count):
            clear(k)
    else:
        builder.loop(count, clear)


def with_companions(
    body: list[ir.Statement],
    has_companion: Callable[[UOp], bool],
    companion: Callable[[UOp], UOp],
    extra: Callable[[ir.Statement], list[ir.Statement]],
) -> list[ir.Statement]:
    """Copy statements, and add a second variable beside some label parameters and carries.

    `companion` maps such a variable, or a value of it, to the second one. `extra` is called with
    each statement in order, and returns the statements to put after it.
    """
    labels: dict[ir.Label, ir.Label] = {}

    def added(variables: list[UOp], values: list[UOp]) -> list[UOp]:
        return [*values, *[companion(y) for x, y in zip(variables, values) if has_companion(x)]]

    def label(old: ir.Label) -> ir.Label:
        return labels.setdefault(old, ir.Label(added(old.parameters, old.parameters)))

    def copy(x: ir.Statement) -> list[ir.Statement]:
        more = extra(x)
        if isinstance(x, ir.Label):
            x = label(x)
        elif isinstance(x, ir.Jump):
            x = replace(x, label=label(x.label), values=added(x.label.parameters, x.values))
        elif isinstance(x, ir.Loop):
            old, inner = x.carries, [z for y in x.body for z in copy(y)]
            carries, firsts, nexts = (added(old, y) for y in (old, x.firsts, x.nexts))
            folds = [op for op, carry in zip(x.folds, old) if has_companion(carry)]
            folds = [*x.folds, *folds] if all(op is Op.ADD for op in folds) else []
            x = replace(x, carries=carries, firsts=firsts, nexts=nexts, body=inner, folds=folds)
        return [x, *more]

    return [y for x in body for y in copy(x)]
