"""Prints a finished program as OpenCL C 1.2.

Phase N becomes `kernel void phaseN`, whose parameters are the slots that it uses: memory, or a
scalar in the low bytes of a ulong. A GPU's registers are scalars, so each lane of a vector gets
a variable of its own. Lanes move together only in loads and stores that are provably aligned.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from llgrad.ir.dtype import BOOL, INT32, INT64, VOID, DType, is_integer
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Op
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.gpu.flat import WIDEST_ACCESS
from llgrad.lower.kernel import arguments, find
from llgrad.lower.legalize.indices import split_address
from llgrad.lower.linearize import Nest, Steps, linearize
from llgrad.lower.loops.builder import ALIGNMENT
from llgrad.lower.machine import lanes_of
from llgrad.opencl import syntax
from llgrad.opencl.hopper import HIDDEN, SWIZZLE_BYTES
from llgrad.opencl.syntax import literal, memory_type, value_type

__all__ = ["FunctionText", "parameter_slots", "preamble", "render"]

Lanes: TypeAlias = list[str]  # a name or a constant for each lane


def render(program: UOp) -> str:
    tables = {node: f"table{at}" for at, node in enumerate(find(Op.TABLE, toposort(program)))}
    code = "\n".join(_phase(number, phase, tables) for number, phase in enumerate(program.src))
    lines = preamble(code)
    for node, name in tables.items():
        values = ", ".join(literal(value, node.dtype) for value in node.arg)
        lines.append(f"constant {memory_type(node.dtype)} {name}[] = {{{values}}};")
    return "\n".join([*lines, "", code])


def preamble(code: str) -> list[str]:
    lines = ["#pragma OPENCL FP_CONTRACT OFF"]
    if "double" in code:
        lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
    return lines + [text for name, text in syntax.HELPERS.items() if name in code]


def parameter_slots(source: str) -> list[list[int]]:
    """For each phase of a rendered program, the slots that it takes."""
    signatures = re.findall(r"^kernel void phase\d+\((.*)\)", source, re.MULTILINE)
    return [[int(slot) for slot in re.findall(r"\bp(\d+)", text)] for text in signatures]


def _phase(number: int, phase: UOp, tables: dict[UOp, str]) -> str:
    is_hopper = any(HIDDEN in node.arg.text for node in find(Op.INSTRUCTION, toposort(phase)))
    function = FunctionText(tables, SWIZZLE_BYTES if is_hopper else ALIGNMENT, is_hopper)
    function.steps(linearize(phase))
    parameters = [
        f"global {memory_type(node.dtype)}* p{slot}" if node.op is Op.PARAM else f"ulong p{slot}"
        for slot, node in sorted(arguments(phase).items())
    ]
    head = [
        f"__attribute__((reqd_work_group_size({phase.arg.items}, 1, 1)))",
        f"kernel void phase{number}({', '.join(parameters)}) {{",
    ]
    return "\n".join([*head, *function.lines, "}", ""])


class FunctionText:
    """The OpenCL C text of one function, as it is printed step by step."""

    def __init__(
        self, tables: dict[UOp, str], most_alignment: int, is_rolled: bool = False
    ) -> None:
        self.is_rolled = is_rolled  # unrolled warpgroup products take many seconds to assemble
        self.most_alignment = most_alignment  # of local memory, where it divides an area's size
        self.names: dict[UOp, Lanes] = {node: [name] for node, name in tables.items()}
        self.multiples: dict[UOp, int] = {}  # what each integer is always a multiple of
        self.areas: dict[int, str] = {}  # shared scratch by offset, which two dtypes may have
        self.lines: list[str] = []
        self.depth = 1
        self.count = 0

    def steps(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, Nest):
                _NESTS[step.node.op](self, step)
            else:
                self.names[step] = _PRINTERS.get(step.op, FunctionText.elementwise)(self, step)
                if is_integer(step.dtype) and not step.shape:
                    self.multiples[step] = self.multiple(step)

    # Names and lines

    def fresh(self, prefix: str = "v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def line(self, text: str) -> Lanes:
        self.depth -= text.startswith("}")
        self.lines.append("  " * self.depth + text)
        self.depth += text.endswith("{")
        return []

    def declare(self, dtype: DType, values: Iterable[str]) -> Lanes:
        named = [(self.fresh(), value) for value in values]
        self.line(f"{value_type(dtype)} {', '.join(f'{name} = {x}' for name, x in named)};")
        return [name for name, _ in named]

    def lanes(self, node: UOp, count: int) -> Lanes:
        return self.names[node] if node.shape else self.names[node] * count

    def scalar(self, node: UOp) -> str:
        return self.names[node][0]

    def multiple(self, node: UOp) -> int:
        """A power of two that divides an integer, up to the lanes of the widest access."""
        known = [self.multiples.get(source, 1) for source in node.src]
        if node.op is Op.CONST:
            return math.gcd(node.arg, WIDEST_ACCESS)
        if node.op is Op.MUL:
            return min(math.prod(known), WIDEST_ACCESS)
        if node.op in (Op.ADD, Op.SUB, Op.NEG, Op.MIN, Op.MAX, Op.CAST):
            return min(known)
        return 1

    # Leaves

    def coordinate(self, node: UOp) -> Lanes:
        function = "get_group_id" if node.arg.name == "task" else "get_local_id"
        return self.declare(INT32 if node.arg.extent < 2**31 else INT64, [f"{function}(0)"])

    def scalar_argument(self, node: UOp) -> Lanes:
        return self.declare(node.dtype, [syntax.from_word(f"p{node.arg.slot}", node.dtype)])

    def scratch(self, node: UOp) -> Lanes:
        name, kind = self.fresh("area"), memory_type(node.dtype)
        if node.arg.shared and node.arg.length:
            first = self.areas.setdefault(node.arg.offset, name)
            if first != name:
                self.line(f"local {kind}* {name} = (local {kind}*){first};")
                return [name]
        array = f"{kind} {name}[{max(node.arg.length, 1)}]"
        alignment = math.gcd(node.arg.length * node.dtype.itemsize, self.most_alignment)
        aligned = f"local {array} __attribute__((aligned({max(alignment, ALIGNMENT)})))"
        self.line(f"{aligned if node.arg.shared else array};")
        return [name]

    # Values

    def elementwise(self, node: UOp) -> Lanes:
        count, dtype = lanes_of(node), node.src[-1].dtype
        operands = zip(*[self.lanes(source, count) for source in node.src])
        return self.declare(
            node.dtype, [syntax.operation(node.op, dtype, node.arg, [*x]) for x in operands]
        )

    def cast(self, node: UOp) -> Lanes:
        (x,) = node.src
        return self.declare(
            node.dtype, [syntax.conversion(name, x.dtype, node.dtype) for name in self.names[x]]
        )

    def bitcast(self, node: UOp) -> Lanes:
        kind = value_type(node.dtype)
        return self.declare(node.dtype, [f"as_{kind}({x})" for x in self.names[node.src[0]]])

    def shuffle(self, node: UOp) -> Lanes:
        joined = [name for source in node.src for name in self.names[source]]
        return [joined[lane] for lane in ([node.arg] if isinstance(node.arg, int) else node.arg)]

    def instruction(self, node: UOp) -> Lanes:
        count = node.arg.lanes if node.dtype != VOID else 0
        operands = [(x.dtype, name) for x in node.src for name in self.names[x]]
        if node.arg.in_place:
            results = self.declare(node.dtype, [name for _, name in operands[:count]])
            mode, operands = "+", operands[count:]
        else:
            mode, results = "=", [self.fresh() for _ in range(count)]
            if results:
                self.line(f"{value_type(node.dtype)} {', '.join(results)};")
        text = node.arg.text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        outputs = [f'"{mode}{syntax.register(node.dtype)}"({name})' for name in results]
        inputs = [f'"{syntax.register(dtype)}"({name})' for dtype, name in operands]
        parts = [f'"{text}"', ", ".join(outputs), ", ".join(inputs)]
        if node.arg.touches_memory:
            parts.append('"memory"')
        self.line(f"asm{' volatile' if node.arg.pin else ''}({' : '.join(parts)});")
        return results

    # Memory

    def elements(self, access: UOp, count: int) -> Lanes:
        """The element that each lane of an access reaches."""
        memory, (index, offset) = self.scalar(access.src[0]), split_address(access.src[1])
        offsets = [offset] * count if index.shape else range(offset, offset + count)
        return [
            f"{memory}[{name}{f' + {k}' if k > 0 else f' - {-k}' if k else ''}]"
            for name, k in zip(self.lanes(index, count), offsets)
        ]

    def runs(self, access: UOp) -> list[tuple[range, str]]:
        """An access's lanes in runs that move together, and the memory of each run."""
        memory, count = access.src[0], access.arg.lanes
        index, offset = split_address(access.src[1])
        is_shared = memory.op is Op.SCRATCH and memory.arg.shared
        width = 1
        if memory.op is Op.PARAM or is_shared:
            most = WIDEST_ACCESS // memory.dtype.itemsize
            width = math.gcd(self.multiples.get(index, 1), offset, count, most)
        pointer = f"({'local' if is_shared else 'global'} {_moved_type(memory.dtype, width)}*)"
        places = self.elements(access, count)
        masks = self.lanes(access.src[2], count)
        runs = []
        for at in range(0, count, width):
            if width > 1 and len(set(masks[at : at + width])) == 1:
                runs.append((range(at, at + width), f"*{pointer}&{places[at]}"))
            else:
                runs += [(range(lane, lane + 1), places[lane]) for lane in range(at, at + width)]
        return runs

    def load(self, node: UOp) -> Lanes:
        masks, names = self.lanes(node.src[2], node.arg.lanes), []
        for run, place in self.runs(node):
            name, kind, mask = self.fresh(), _moved_type(node.dtype, len(run)), masks[run[0]]
            value = place if mask == _ALWAYS else f"{mask} ? {place} : ({kind})(0)"
            self.line(f"{kind} {name} = {value};")
            if _moves_in_pairs(node.dtype, len(run)):
                scalar = value_type(node.dtype)
                names += [f"({scalar})({name}.s{at // 2} >> {at % 2 * 16})" for at in range(8)]
            else:
                names += [f"{name}.s{at:x}" for at in range(len(run))] if len(run) > 1 else [name]
        return self.declare(BOOL, names) if node.dtype == BOOL else names

    def store(self, node: UOp) -> Lanes:
        dtype = node.src[0].dtype
        masks, values = (self.lanes(source, node.arg.lanes) for source in node.src[2:])
        if dtype == BOOL:
            values = [f"(uchar){value}" for value in values]
        for run, place in self.runs(node):
            parts, mask = values[run.start : run.stop], masks[run[0]]
            if _moves_in_pairs(dtype, len(run)):
                parts = [f"(ushort){a} | (uint){b} << 16" for a, b in zip(parts[::2], parts[1::2])]
            value = ", ".join(parts)
            if len(run) > 1:
                value = f"({_moved_type(dtype, len(run))})({value})"
            self.line(f"{'' if mask == _ALWAYS else f'if ({mask}) '}{place} = {value};")
        return []

    def address(self, node: UOp) -> Lanes:
        return self.declare(node.dtype, [f"(size_t)&{self.elements(node, 1)[0]}"])

    # Control

    def conditional(self, nest: Nest) -> None:
        self.line(f"if ({self.scalar(nest.node.src[0])}) {{")
        self.steps(nest.body)
        self.line("}")

    def branch(self, nest: Nest) -> None:
        condition, unusual, usual = nest.node.src
        count = lanes_of(nest.node)
        names = self.declare(nest.node.dtype, self.lanes(usual, count))
        self.line(f"if ({self.scalar(condition)}) {{")
        self.steps(nest.body)
        self.line(" ".join(f"{name} = {x};" for name, x in zip(names, self.lanes(unusual, count))))
        self.line("}")
        self.names[nest.node] = names

    def loop(self, nest: Nest) -> None:
        counter, start, stop, _, *rest = nest.node.src
        count, step = len(rest) // 3, nest.node.arg.step
        carries = rest[:count]
        for carry, first in zip(carries, rest[count:]):
            self.names[carry] = self.declare(carry.dtype, self.lanes(first, lanes_of(carry)))
        name, begin, end = self.fresh("i"), self.scalar(start), self.scalar(stop)
        self.names[counter] = [name]
        self.multiples[counter] = math.gcd(self.multiples[start], step)
        if nest.entry:
            self.line(f"if ({begin} < {end}) {{")
            self.steps(nest.entry)
        kind = value_type(start.dtype)
        if self.is_rolled:
            self.line("#pragma unroll 1")
        self.line(f"for ({kind} {name} = {begin}; {name} < {end}; {name} += {step}) {{")
        self.steps(nest.body)
        self.advance(carries, rest[2 * count :])
        for _ in range(2 if nest.entry else 1):
            self.line("}")

    def advance(self, carries: Sequence[UOp], following: Sequence[UOp]) -> None:
        """Give carries their next values, all at once."""
        variables = {name for carry in carries for name in self.names[carry]}
        values = [self.lanes(new, lanes_of(carry)) for carry, new in zip(carries, following)]
        values = [
            lanes if variables.isdisjoint(lanes) else self.declare(carry.dtype, lanes)
            for carry, lanes in zip(carries, values)
        ]
        for carry, lanes in zip(carries, values):
            self.line(" ".join(f"{name} = {x};" for name, x in zip(self.names[carry], lanes)))


def _moves_in_pairs(dtype: DType, lanes: int) -> bool:
    """Whether to move eight 16-bit lanes as four words.

    NVIDIA's compiler would split them into two accesses, each of which uses half of every sector.
    """
    return dtype.itemsize == 2 and lanes == 8


def _moved_type(dtype: DType, lanes: int) -> str:
    return "uint4" if _moves_in_pairs(dtype, lanes) else memory_type(dtype, lanes)


_ALWAYS = literal(TRUE.arg, BOOL)
_NESTS = {Op.FOR: FunctionText.loop, Op.IF: FunctionText.conditional, Op.RARE: FunctionText.branch}
_PRINTERS: dict[Op, Callable[[FunctionText, UOp], Lanes]] = {
    Op.CONST: lambda _, node: [literal(node.arg, node.dtype)],
    Op.LANES: lambda _, node: [literal(value, node.dtype) for value in node.arg],
    Op.PARAM: lambda _, node: [f"p{node.arg.slot}"],
    Op.TABLE: lambda f, node: f.names[node],
    Op.STACK: lambda f, node: [f.scalar(source) for source in node.src],
    Op.RESULT: lambda f, node: f.names[node.src[0].src[4 + node.arg]],
    Op.BARRIER: lambda f, _: f.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"),
    Op.PREFETCH: lambda *_: [],  # other work-items hide the wait
    Op.COORDINATE: FunctionText.coordinate,
    Op.VAR: FunctionText.scalar_argument,
    Op.SIZE: FunctionText.scalar_argument,
    Op.SCRATCH: FunctionText.scratch,
    Op.CAST: FunctionText.cast,
    Op.BITCAST: FunctionText.bitcast,
    Op.SHUFFLE: FunctionText.shuffle,
    Op.INSTRUCTION: FunctionText.instruction,
    Op.ADDRESS: FunctionText.address,
    Op.LOAD: FunctionText.load,
    Op.STORE: FunctionText.store,
}
