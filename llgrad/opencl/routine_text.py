"""Prints one of a routine's loops as a kernel.

Its parameters are the status word, scratch memory, its first iteration and their count, and the
stop of each loop. Then come the values that it captures; a pointer is a buffer and an offset.
Jumps are `goto`s, so every variable is declared at the top.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from llgrad.ir.dtype import BOOL, INT64, POINTER, DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_index, high
from llgrad.ir.ops import Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control import routine as ir
from llgrad.lower.control.memory import Block, origins
from llgrad.lower.control.offload import Launched
from llgrad.lower.control.vectorize import without_indices
from llgrad.opencl.passes import finish_values
from llgrad.opencl.render import FunctionText, Lanes
from llgrad.opencl.syntax import from_word, memory_type, value_type
from llgrad.opencl.target import Target

WORD = 8


class LoopText(FunctionText):
    """The OpenCL C text of one loop's kernel.

    A status of k reports the failed check `reasons[k - 1]`. Each work-item needs `scratch_bytes` of
    scratch memory.
    """

    def __init__(self, name: str, kernel: Launched, blocks: list[Block], target: Target) -> None:
        super().__init__({}, 0)
        self.reasons: list[Any] = []
        self.scratch_bytes, self._nest, self._variables = 0, kernel.nest, list[str]()
        statements = list(ir.walk(kernel.nest[0].body))
        roots = [as_index(0), *[value for x in statements for value in ir.values_of(x)]]
        plain = without_indices(roots)
        legal = finish_values([plain[root] for root in roots], target)
        self._legal = {root: legal[plain[root]] for root in roots}
        moved = dict.fromkeys(variable for x in statements for variable, _ in ir.moves(x))
        self._carried = [block for block in blocks if block.pointer in moved]
        self._private = _private_pointers(statements, self._carried)
        self._own = {x: self._variable(self._type(x), "0") for x in moved}
        self._labels: dict[ir.Label, tuple[str, dict[UOp, Lanes]]] = {}  # with the names known

        parameters = ["global int* status", "global char* scratch", "long first", "long count"]
        parameters += [f"long stop{depth}" for depth in range(len(kernel.nest))]
        self.line("if (get_global_id(0) >= count) return;")
        self.line("long rest = first + get_global_id(0);")
        for depth, loop in reversed([*enumerate(kernel.nest)]):
            extent = f"max(stop{depth}, 1l)"
            counter = f"rest % {extent}" if depth else "rest"
            self.names[loop.counter.src[0]] = self.declare(INT64, [counter])
            self.line(f"rest /= {extent};")
        for at, value in enumerate(kernel.captured):
            if value.dtype == POINTER:
                parameters += [f"global char* p{at}", f"long offset{at}"]
                self.names[value] = [f"(p{at} + offset{at})"]
            else:
                parameters.append(f"ulong p{at}")
                self.names[value] = self.declare(value.dtype, [from_word(f"p{at}", value.dtype)])
        self._statements(kernel.nest[0].body)
        own = f"  scratch += get_global_id(0) * {self.scratch_bytes};"
        head = f"kernel void {name}({', '.join(parameters)}) {{"
        self.text = "\n".join([head, *self._variables, own, *self.lines, "}", ""])

    def _type(self, value: UOp) -> str:
        if value.dtype != POINTER:
            return value_type(value.dtype)
        return "char*" if value in self._private else "global char*"

    def _variable(self, kind: str, first: str = "") -> str:
        self._variables.append(f"  {kind} {(name := self.fresh())}{first and ' = '}{first};")
        return name

    def declare(self, dtype: DType, values: Iterable[str]) -> Lanes:
        (value,) = values
        self.line(f"{(name := self._variable(value_type(dtype)))} = {value};")
        return [name]

    def _name(self, value: UOp | Size) -> str:
        root = self._legal[as_index(value) if isinstance(value, int) else value]
        nodes = toposort(root, sources=lambda node: () if node in self.names else node.src)
        self.steps([node for node in nodes if node not in self.names])
        return self.scalar(root)

    def _assign(self, variables: list[UOp], values: list[UOp]) -> None:
        """Assign values to variables in parallel, through copies."""
        copies = [self._variable(self._type(variable)) for variable in variables]
        for copy, value in zip(copies, values):
            self.line(f"{copy} = {self._name(value)};")
        for variable, copy in zip(variables, copies):
            self.line(f"{self._own[variable]} = {copy};")

    def _statements(self, body: list[ir.Statement]) -> None:
        for x in body:
            match x:
                case ir.Access():
                    self._access(x)
                case ir.Check(condition, reason):
                    self.reasons += [] if reason in self.reasons else [reason]
                    status = 1 + self.reasons.index(reason)
                    self.line(f"if (!{self._name(condition)}) {{ *status = {status}; return; }}")
                case ir.Jump(condition, label, values):
                    self.line(f"if ({self._name(condition)}) {{")
                    here = dict(self.names)
                    name, known = self._labels.get(label) or (self.fresh("label"), here)
                    self._labels[label] = name, {a: b for a, b in known.items() if here.get(a) == b}
                    self._assign(label.parameters, values)
                    self.line(f"goto {name};")
                    self.line("}")
                    self.names = here
                case ir.Label(parameters):
                    name, self.names = self._labels.pop(x)
                    self.line(f"{name}:;")
                    self.names.update({y: [self._own[y]] for y in parameters})
                case ir.Allocate(block, nbytes):
                    self._allocate(block, high(nbytes or 0))
                case ir.Loop() if x in self._nest:
                    counter = self.scalar(x.counter.src[0])
                    self.line(f"if ({counter} >= stop{self._nest.index(x)}) return;")
                    self._statements(x.body)
                case ir.Loop():
                    self._loop(x)
                case _:
                    raise AssertionError(f"a kernel can't have a {type(x).__name__}")

    def _access(self, access: ir.Access) -> None:
        pointer, dtype = access.element.layout.block.pointer, access.element.layout.dtype
        kind = self._type(pointer).replace("char", memory_type(dtype))
        place = f"(({kind}){self._name(pointer)})[{self._name(access.index)}]"
        mask = "" if access.mask is TRUE else self._name(access.mask)
        if isinstance(access, ir.Load):
            value = f"{mask} ? {place} : 0" if mask else place
            self.names[access.value] = self.declare(dtype, [value])
        else:
            value = f"{'(uchar)' * (dtype == BOOL)}{self._name(access.value)}"
            self.line(f"{mask and f'if ({mask}) '}{place} = {value};")

    def _allocate(self, block: Block, nbytes: int) -> None:
        """Point a block at the first of its areas that no parameter or carry still points to."""
        rivals = [self._own[x.pointer] for x in self._carried if block in origins(x)]
        name, words = self._variable(self._type(block.pointer)), max(-(-nbytes // WORD), 1)
        for at in range(1 + len(rivals)):
            if block.pointer in self._private:
                self._variables.append(f"  ulong {(area := self.fresh('area'))}[{words}];")
                place = f"(char*){area}"
            else:
                place = f"scratch + {self.scratch_bytes}"
                self.scratch_bytes += words * WORD
            is_taken = " || ".join([f"{name} == {rival}" for rival in rivals])
            self.line(f"{f'if ({is_taken}) ' if at else ''}{name} = {place};")
        self.names[block.pointer] = [name]

    def _loop(self, loop: ir.Loop) -> None:
        counter, start = self._variable("long"), self._name(loop.start)
        goes_on = "" if loop.stop is None else f"{counter} < {self._name(loop.stop)}"
        self._assign(loop.carries, loop.firsts)
        self.names.update({carry: [self._own[carry]] for carry in loop.carries})
        outer = dict(self.names)
        self.names[loop.counter.src[0]] = [counter]
        self.line(f"for ({counter} = {start}; {goes_on}; {counter} += {loop.step}) {{")
        self._statements(loop.body)
        self._assign(loop.carries, loop.nexts)
        self.line("}")
        self.names = outer


def _private_pointers(statements: list[ir.Statement], carried: list[Block]) -> set[UOp]:
    """The pointers that can be in private memory.

    A pointer has one address space, so a small array whose pointer may merge with a global one is
    global too.
    """
    small = {x.block for x in statements if isinstance(x, ir.Allocate) and ir.is_small(x.nbytes)}
    private, groups = small | set(carried), [{x, *x.sources} for x in carried]
    while mixed := [group for group in groups if group & private and group - private]:
        private = private.difference(*mixed)
    return {block.pointer for block in private}
