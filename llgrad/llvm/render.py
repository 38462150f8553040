"""Prints a finished program as LLVM IR.

Phase N becomes `@phaseN`, a kernel as pool.py describes it. Word i of `args` holds slot i: an
address, or a scalar in its low bytes.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from llgrad.ir.dtype import BOOL, VOID, DType, is_float, is_half
from llgrad.ir.index import Index
from llgrad.ir.ops import Op, Shape
from llgrad.ir.uop import TRUE, UOp
from llgrad.llvm.listing import Listing
from llgrad.llvm.syntax import conversion, instruction, literal, memory_type, value_type, vector_of
from llgrad.llvm.target import CPUTarget
from llgrad.lower.legalize.indices import split_address
from llgrad.lower.linearize import Nest, Steps, linearize
from llgrad.lower.machine import BARE, lanes_of

__all__ = ["FunctionWriter", "ModuleParts", "render", "render_task"]

FEW_TRIPS = 5  # a tail this short can't repay strength reduction, so its counter is hidden too

UNLIKELY, _STREAMING, UNPREDICTABLE = "!prof !0", "!nontemporal !1", "!unpredictable !2"
_METADATA = '!0 = !{!"branch_weights", i32 1, i32 2000}\n!1 = !{i32 1}\n!2 = !{}\n'
_COORDINATES = {"task": "%this", "previous_end": "%previous_end"}
_PHASE = """\
define void @{name}(ptr %args, i64 %begin, i64 %end, ptr %scratch, i64 %ended) #0 {{
entry:
  %any = icmp slt i64 %begin, %end
  br i1 %any, label %claim, label %done
claim:
  %this = phi i64 [%begin, %entry], [%next, %{last}]
  %previous_end = phi i64 [%ended, %entry], [%next, %{last}]
  br label %task
{body}
  %next = add nsw i64 %this, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %claim, label %done
done:
{fence}  ret void
}}
"""
_TASK = """\
define private i64 @NAME(i64 %task, ptr %scratch, {words}) #0 noinline {{
  %args = alloca [{count} x i64]
{stores}  %end = add i64 %task, 1
  call void {phase}(ptr %args, i64 %task, i64 %end, ptr %scratch, i64 0)
  ret i64 0
}}
"""
_WORD = "  %w{at} = getelementptr i64, ptr %args, i64 {at}\n  store {word}, ptr %w{at}\n"

# The head of the one phase of a procedure's routine, which routines/steps.py prints.
ROUTINE_PHASE = "define void @phase0(ptr %args, i64 %first, i64 %last, ptr %unused, i64 %ended) #0"


def uses_streaming_stores(source: str) -> bool:
    return _STREAMING in source


def render(program: UOp, target: CPUTarget) -> str:
    module = ModuleParts(target, {}, {})
    phases = [_phase(f"phase{number}", phase, module) for number, phase in enumerate(program.src)]
    return module.text(phases)


class ModuleParts(NamedTuple):
    """What the functions share. The names of constants and lazy branches are found by text."""

    target: CPUTarget
    constants: dict[str, str]
    branches: dict[str, str]

    def text(self, functions: list[str]) -> str:
        width = 8 * self.target.vector_bytes
        parts = [
            *[f"{name} = private constant {x}, align 64" for x, name in self.constants.items()],
            *functions,
            *[text.replace("@NAME", name) for text, name in self.branches.items()],
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{width}" }}',
            _METADATA,
        ]
        return "\n".join(parts)


def render_task(phase: UOp, kinds: list[str], module: ModuleParts) -> str:
    """The name of a function that runs one task, from its number, its scratch and the arguments."""
    text = _phase("NAME", phase, module).replace("define", "define private", 1)
    name = module.branches.setdefault(text, f"@rare{len(module.branches)}")
    words = [f"{kind} %a{at}" for at, kind in enumerate(kinds)]
    stores = "".join([_WORD.format(at=at, word=word) for at, word in enumerate(words)])
    text = _TASK.format(words=", ".join(words), count=len(words), stores=stores, phase=name)
    return module.branches.setdefault(text, f"@rare{len(module.branches)}")


def _phase(name: str, phase: UOp, module: ModuleParts) -> str:
    function = FunctionWriter(module, {})
    function.steps(linearize(phase))
    fence = module.target.streaming_fence if function.streams else ""
    return _PHASE.format(
        name=name,
        body=function.text(),
        last=function.block,
        fence=f"  call void @{fence}()\n" if fence else "",
    )


class _Captures(dict[UOp, str]):
    """The names in a lazy branch. What it reads from outside becomes a parameter."""

    def __init__(self, outer: dict[UOp, str]) -> None:
        self.outer = outer
        self.parameters: list[str] = []
        self.arguments: list[str] = []

    def __missing__(self, node: UOp) -> str:
        name = self.outer[node]
        if name.startswith("%"):
            kind = (
                "ptr" if node.op in (Op.PARAM, Op.SCRATCH) else value_type(node.dtype, node.shape)
            )
            self.arguments.append(f"{kind} {name}")
            name = f"%a{len(self.parameters)}"
            self.parameters.append(f"{kind} {name}")
        self[node] = name
        return name


class FunctionWriter(Listing):
    def __init__(self, module: ModuleParts, names: dict[UOp, str]) -> None:
        super().__init__("task")
        self.module = module
        self.names = names
        self.results: dict[UOp, list[str]] = {}  # of each FOR
        self.innermost = 0  # the first line of the loop being printed, if it holds no other
        self.streams = False
        self.tag = ""  # metadata for a plain load or store

    def steps(self, steps: Steps) -> None:
        for step in steps:
            if isinstance(step, Nest):
                _NESTS[step.node.op](self, step)
            else:
                self.names[step] = _PRINTERS.get(step.op, FunctionWriter.elementwise)(self, step)

    # Operands

    def operand(self, node: UOp, shape: Shape) -> str:
        """The name of a value in `shape`. A scalar is broadcast where it was made, not here."""
        name = self.names[node]
        if node.shape == shape:
            return name
        element = value_type(node.dtype)
        if not name.startswith("%"):
            return f"splat ({element} {name})"
        kind, zeros = vector_of(element, shape), f"{vector_of('i32', shape)} zeroinitializer"
        first = self.beside(name, f"insertelement {kind} poison, {element} {name}, i64 0")
        return self.beside(first, f"shufflevector {kind} {first}, {kind} poison, {zeros}")

    def opaque(self, name: str) -> str:
        """An index that an innermost loop starts from, with its terms hidden from LLVM.

        Strength reduction would try every way to regroup them, which takes longer than all the
        other passes. They are grouped by loop already.
        """
        is_invariant = self.homes.get(name, self.innermost) < self.innermost
        return self.beside(name, f"freeze i64 {name}") if is_invariant else name

    def fenced(self, name: str, node: UOp) -> str:
        """A float that LLVM must take as it is. This costs no instruction."""
        kind = value_type(node.dtype, node.shape)
        return self.beside(name, f"call {kind} @llvm.arithmetic.fence({kind} {name})")

    def typed(self, node: UOp, shape: Shape) -> str:
        return f"{value_type(node.dtype, shape)} {self.operand(node, shape)}"

    def constant(self, text: str) -> str:
        return self.module.constants.setdefault(text, f"@constant{len(self.module.constants)}")

    # Leaves

    def argument(self, node: UOp) -> str:
        word = self.emit(f"getelementptr i64, ptr %args, i64 {node.arg.slot}")
        if node.op is Op.PARAM:
            return self.emit(f"load ptr, ptr {word}")
        return self.from_memory(self.emit(f"load {memory_type(node.dtype)}, ptr {word}"), node)

    def table(self, node: UOp) -> str:
        element = memory_type(node.dtype)
        values = ", ".join(f"{element} {literal(value, node.dtype)}" for value in node.arg)
        return self.constant(f"[{len(node.arg)} x {element}] [{values}]")

    def lanes(self, node: UOp) -> str:
        element = value_type(node.dtype)
        return f"<{', '.join(f'{element} {literal(value, node.dtype)}' for value in node.arg)}>"

    # Values

    def elementwise(self, node: UOp) -> str:
        shape = node.shape
        text = instruction(node.op, node.src[0].dtype, shape, node.arg)
        operands = [self.operand(source, shape) for source in node.src]
        if shape and text.startswith(("fdiv", "frem")) and node.src[1].op is not Op.CONST:
            # Where LLVM 22 knows both operands' lanes to be 0, as in a tail, it takes 0/0 for 0.
            operands[1] = self.fenced(operands[1], node)
        elif node.arg == BARE and value_type(node.dtype, shape) == "i64":
            operands = list(map(self.opaque, operands))
        return self.emit(text.format(*operands))

    def where(self, node: UOp) -> str:
        condition, x, y = node.src
        choices = f"{self.typed(x, node.shape)}, {self.typed(y, node.shape)}"
        hint = "" if node.shape else f", {UNPREDICTABLE}"  # or LLVM may branch on the data
        return self.emit(f"select {self.typed(condition, condition.shape)}, {choices}{hint}")

    def cast(self, node: UOp) -> str:
        name = self.names[node.src[0]]
        for text in conversion(node.src[0].dtype, node.dtype, node.shape):
            name = self.emit(text.format(name))
        return name

    def bitcast(self, node: UOp) -> str:
        kind = value_type(node.dtype, node.shape)
        return self.emit(f"bitcast {self.typed(node.src[0], node.shape)} to {kind}")

    def lane_bits(self, node: UOp) -> str:
        (mask,) = node.src
        kind = f"i{lanes_of(mask)}"
        bits = self.emit(f"bitcast {self.typed(mask, mask.shape)} to {kind}")
        return bits if kind == "i64" else self.emit(f"zext {kind} {bits} to i64")

    def bit_length(self, node: UOp) -> str:
        zeros = self.emit(f"call i64 @llvm.ctlz({self.typed(node.src[0], ())}, i1 false)")
        return self.emit(f"sub i64 64, {zeros}")

    def stack(self, node: UOp) -> str:
        if len(set(node.src)) == 1:
            return self.operand(node.src[0], node.shape)
        kind, name = value_type(node.dtype, node.shape), "poison"
        for lane, scalar in enumerate(node.src):
            name = self.emit(f"insertelement {kind} {name}, {self.typed(scalar, ())}, i64 {lane}")
        return name

    def shuffle(self, node: UOp) -> str:
        names = [self.names[source] for source in node.src]
        if _is_step_of_transpose(node):
            # LLVM would search the whole network of them for a shorter one, and there is none.
            names = list(map(self.fenced, names, node.src))
        vectors = [f"{value_type(x.dtype, x.shape)} {name}" for x, name in zip(node.src, names)]
        if not isinstance(node.arg, int):
            return self.permute(vectors[0], vectors[-1], node.arg)
        which, lane = divmod(node.arg, lanes_of(node.src[0]))
        return self.emit(f"extractelement {vectors[which]}, i64 {lane}")

    def permute(self, first: str, second: str, lanes: Iterable[int]) -> str:
        picks = [f"i32 {lane}" for lane in lanes]
        order = f"<{len(picks)} x i32> <{', '.join(picks)}>"
        return self.emit(f"shufflevector {first}, {second}, {order}")

    def instruction(self, node: UOp) -> str:
        text = node.arg.text.format(*[self.names[source] for source in node.src])
        if node.dtype != VOID:
            return self.emit(text)
        self.lines.append(text)
        return ""

    # Memory

    def address(self, access: UOp) -> str:
        memory, (index, offset) = access.src[0], split_address(access.src[1])
        step = f"getelementptr {memory_type(memory.dtype)}, ptr"
        moves = [self.typed(index, index.shape), *([f"i64 {offset}"] if offset else [])]
        name = self.names[memory]
        for move in reversed(moves) if index.shape else moves:
            name = self.share(f"{step} {name}, {move}")
        return name

    def from_memory(self, name: str, node: UOp) -> str:
        if node.dtype != BOOL:
            return name
        return self.emit(f"icmp ne {memory_type(BOOL, node.shape)} {name}, zeroinitializer")

    def prefix(self, mask: UOp) -> int:
        """How many leading lanes a narrower access should move in place of `mask`, or 0."""
        if mask.op is not Op.LANES:
            return 0
        count: int = sum(mask.arg)
        # LLVM 22 makes a masked store of one lane a scalar one, and forgets that it truncates.
        if self.module.target.has_mask_registers and count > 1:
            return 0
        return count if all(mask.arg[:count]) else 0

    def load(self, node: UOp) -> str:
        shape, align = node.shape, f"align {node.dtype.itemsize}"
        kind, address = memory_type(node.dtype, shape), self.address(node)
        if node.src[1].shape:
            operands = f"{vector_of('ptr', shape)} {align} {address}"
            operands += f", {self.typed(node.src[2], shape)}, {kind} zeroinitializer"
            return self.from_memory(self.emit(f"call {kind} @llvm.masked.gather({operands})"), node)
        guard, mask = _split_mask(node.src[2])
        if guard is not TRUE:
            zeros = self.constant(f"[{node.arg.lanes * node.dtype.itemsize} x i8] zeroinitializer")
            address = self.emit(f"select i1 {self.names[guard]}, ptr {address}, ptr {zeros}")
        # Unlike a masked store, a masked load is as fast as any other.
        cheap = self.module.target.has_masked_memory and node.dtype.itemsize >= 4
        if mask is TRUE:
            name = self.emit(f"load {kind}, ptr {address}, {align}{self.tag}")
        elif (count := self.prefix(mask)) and (count.bit_count() == 1 or not cheap):
            part = memory_type(node.dtype, (count,))
            name = self.emit(f"load {part}, ptr {address}, {align}")
            lanes = [min(lane, count) for lane in range(node.arg.lanes)]
            name = self.permute(f"{part} {name}", f"{part} zeroinitializer", lanes)
        else:
            operands = f"ptr {align} {address}, {self.typed(mask, shape)}, {kind} zeroinitializer"
            name = self.emit(f"call {kind} @llvm.masked.load({operands})")
        return self.from_memory(name, node)

    def store(self, node: UOp) -> str:
        guard, mask = _split_mask(node.src[2])
        after = self.branch(self.names[guard]) if guard is not TRUE else ""
        dtype, lanes = node.src[0].dtype, node.arg.lanes
        shape = node.src[1].shape or ((lanes,) if lanes > 1 else ())
        kind, align = memory_type(dtype, shape), f"align {dtype.itemsize}"
        address, value = self.address(node), self.typed(node.src[3], shape)
        if dtype == BOOL:
            value = f"{kind} {self.emit(f'zext {value} to {kind}')}"
        if node.src[1].shape:
            operands = f"{vector_of('ptr', shape)} {align} {address}, {self.typed(mask, shape)}"
            self.lines.append(f"call void @llvm.masked.scatter({value}, {operands})")
        elif mask is TRUE:
            if node.arg.streaming:
                self.streams, align = True, f"align {min(lanes * dtype.itemsize, 64)}, {_STREAMING}"
            self.lines.append(f"store {value}, ptr {address}, {align}{self.tag}")
        elif count := self.prefix(mask):
            value = f"{memory_type(dtype, (count,))} {self.permute(value, value, range(count))}"
            self.lines.append(f"store {value}, ptr {address}, {align}")
        else:
            operands = f"ptr {align} {address}, {self.store_mask(mask, shape, dtype)}"
            self.lines.append(f"call void @llvm.masked.store({value}, {operands})")
        if after:
            self.join(after)
        return ""

    def store_mask(self, mask: UOp, shape: Shape, dtype: DType) -> str:
        """A mask that LLVM can't find to have one lane, where the store might also truncate."""
        is_narrow = dtype.itemsize < 8 and memory_type(dtype).startswith("i")
        has_several = mask.op is Op.LANES and sum(mask.arg) > 1
        if has_several or not (is_narrow and self.module.target.has_mask_registers):
            return self.typed(mask, shape)
        bits, words, floats = (vector_of(kind, shape) for kind in ("i1", "i32", "float"))
        wide = self.emit(f"sext {self.typed(mask, shape)} to {words}")
        hidden = self.emit(f"bitcast {words} {wide} to {floats}")
        hidden = self.emit(f"call {floats} @llvm.arithmetic.fence({floats} {hidden})")
        wide = self.emit(f"bitcast {floats} {hidden} to {words}")
        return f"{bits} {self.emit(f'icmp slt {words} {wide}, zeroinitializer')}"

    def prefetch(self, node: UOp) -> str:
        locality = 4 - node.arg if node.arg else 3  # LLVM counts from the farthest cache
        operands = f"ptr {self.address(node)}, i32 0, i32 {locality}, i32 1"
        self.lines.append(f"call void @llvm.prefetch({operands})")
        return ""

    # Control

    def conditional(self, nest: Nest) -> None:
        after = self.branch(self.names[nest.node.src[0]], f", {UNLIKELY}" if nest.node.arg else "")
        self.steps(nest.body)
        self.join(after)

    def rare(self, nest: Nest) -> None:
        node = nest.node
        condition, usual = node.src[0], self.operand(node.src[2], node.shape)
        flags, before = self.typed(condition, condition.shape), self.block
        needed = self.names[condition]
        if condition.shape:
            needed = self.emit(f"call i1 @llvm.vector.reduce.or({flags})")
        after = self.branch(needed, "" if node.arg else f", {UNLIKELY}")
        self.steps(nest.body if node.arg else [])
        unusual = self.operand(node.src[1], node.shape) if node.arg else self.outline(nest)
        kind = value_type(node.dtype, node.shape)
        mixed = self.emit(f"select {flags}, {kind} {unusual}, {kind} {usual}")
        last = self.block
        self.join(after)
        self.names[node] = self.emit(f"phi {kind} [{usual}, %{before}], [{mixed}, %{last}]")

    def outline(self, nest: Nest) -> str:
        """Call a lazy branch as a function, so that LLVM compiles its unrolled copies only once."""
        captures = _Captures(self.names)
        branch, shape = FunctionWriter(self.module, captures), nest.node.shape
        branch.steps(nest.body)
        branch.lines.append(f"ret {branch.typed(nest.node.src[1], shape)}")
        kind, branches = value_type(nest.node.dtype, shape), self.module.branches
        head = f"define private {kind} @NAME({', '.join(captures.parameters)}) #0"
        name = branches.setdefault(f"{head} {{\n{branch.text()}\n}}\n", f"@rare{len(branches)}")
        return self.emit(f"call {kind} {name}({', '.join(captures.arguments)})")

    def loop(self, nest: Nest) -> None:
        counter, start, stop, _, *rest = nest.node.src
        trips, count = nest.node.arg, len(rest) // 3
        assert isinstance(counter, Index)
        carries = rest[:count]
        kinds = ["i64", *[value_type(carry.dtype, carry.shape) for carry in carries]]
        firsts = [self.names[start], *map(self.operand, rest[count:], [c.shape for c in carries])]
        before, head, after = self.block, self.fresh("loop"), self.fresh("after")
        if trips.may_be_empty:
            after = self.branch(self.emit(f"icmp slt i64 {firsts[0]}, {self.names[stop]}"))
        self.steps(nest.entry)
        entry = self.block
        self.join(head)
        holds_loops = any(isinstance(x, Nest) and x.node.op is not Op.RARE for x in nest.body)
        self.innermost = 0 if holds_loops else len(self.lines)
        firsts[0], end = self.opaque(firsts[0]), self.opaque(self.names[stop])
        # The other halves of these phis are known once the body is printed.
        top = len(self.lines)
        names = self.phis(f"phi {kind} [{x}, %{entry}], NEXT" for kind, x in zip(kinds, firsts))
        self.names.update(zip((counter, *carries), names))
        if self.innermost and not carries and counter.high - counter.low < FEW_TRIPS * trips.step:
            self.names[counter] = self.emit(f"freeze i64 {names[0]}")
        self.steps(nest.body)
        nexts = [self.emit(f"add nsw i64 {names[0]}, {trips.step}")]
        nexts += map(self.operand, rest[2 * count :], [carry.shape for carry in carries])
        more, last = self.emit(f"icmp slt i64 {nexts[0]}, {end}"), self.block
        self.innermost = 0
        for line, name in enumerate(nexts, top):
            self.lines[line] = self.lines[line].replace("NEXT", f"[{name}, %{last}]")
        self.lines.append(f"br i1 {more}, label %{head}, label %{after}")
        self.start(after)
        self.results[nest.node] = self.phis(
            f"phi {kind} [{x}, %{last}]" + (f", [{first}, %{before}]" if trips.may_be_empty else "")
            for kind, first, x in zip(kinds[1:], firsts[1:], nexts[1:])
        )


def _is_step_of_transpose(node: UOp) -> bool:
    """Whether a SHUFFLE mixes two vectors of floats, each of which mixes two others."""
    mixes = all(x.op is Op.SHUFFLE and len(x.src) == 2 for x in (node, *node.src))
    return mixes and is_float(node.dtype) and not is_half(node.dtype)


def _split_mask(mask: UOp) -> tuple[UOp, UOp]:
    """A mask as a scalar and a vector, which must both hold. Either may be TRUE."""
    if not mask.shape:
        return mask, TRUE
    if mask.op is Op.AND:
        for guard, lanes in (mask.src, mask.src[::-1]):
            if not guard.shape:
                return guard, lanes
    return TRUE, mask


_NESTS = {
    Op.FOR: FunctionWriter.loop,
    Op.IF: FunctionWriter.conditional,
    Op.RARE: FunctionWriter.rare,
}
_PRINTERS: dict[Op, Callable[[FunctionWriter, UOp], str]] = {
    Op.CONST: lambda _, node: literal(node.arg, node.dtype),
    Op.COORDINATE: lambda f, node: f.emit(f"add i64 {_COORDINATES[node.arg.name]}, 0"),
    Op.SCRATCH: lambda f, node: f.emit(f"getelementptr i8, ptr %scratch, i64 {node.arg.offset}"),
    Op.RESULT: lambda f, node: f.results[node.src[0]][node.arg],
    Op.BARRIER: lambda *_: "",  # a task has one work-item
    Op.PARAM: FunctionWriter.argument,
    Op.VAR: FunctionWriter.argument,
    Op.SIZE: FunctionWriter.argument,
    Op.TABLE: FunctionWriter.table,
    Op.LANES: FunctionWriter.lanes,
    Op.WHERE: FunctionWriter.where,
    Op.CAST: FunctionWriter.cast,
    Op.BITCAST: FunctionWriter.bitcast,
    Op.LANE_BITS: FunctionWriter.lane_bits,
    Op.BIT_LENGTH: FunctionWriter.bit_length,
    Op.STACK: FunctionWriter.stack,
    Op.SHUFFLE: FunctionWriter.shuffle,
    Op.LOAD: FunctionWriter.load,
    Op.STORE: FunctionWriter.store,
    Op.PREFETCH: FunctionWriter.prefetch,
    Op.ADDRESS: FunctionWriter.address,
    Op.INSTRUCTION: FunctionWriter.instruction,
}
