"""Prints a routine as `void @routine(ptr frame)`, and each threaded loop as a kernel of the pool.

A frame is an array of words: a header, the inputs, the outputs, and then the records. A record
holds an allocation's address and size, and a list's two ends. The host makes memory on request.
"""

from __future__ import annotations

from typing import Any

from llgrad.ir.dtype import POINTER, is_integer
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_index, high
from llgrad.ir.ops import MemoryAccess, Op, Param, Size
from llgrad.ir.uop import TRUE, UOp
from llgrad.llvm.render import UNLIKELY, UNPREDICTABLE, ModuleParts
from llgrad.llvm.routines.values import ValueWriter, legalized
from llgrad.llvm.syntax import value_type
from llgrad.llvm.target import CPUTarget
from llgrad.lower.control import routine as ir
from llgrad.lower.control.memory import Block, origins

# The header: why the routine has stopped, `void host(frame, record, bytes, keep)`, whether to call
# that with no record for the sake of signals, and the thread pool. To ask for launch k, the record
# is that launch's words, and the bytes are -1 - k.
STATUS, HOST, POLLS, POOL, HEADER_WORDS = range(5)
HAS_RAISED = 2  # the word for polls, once the host has an exception waiting
RECORD_WORDS = 4
_LINE_WORDS = 16  # keeps the records of different threads on different cache lines
# Signals are looked for after about this many statements, which take some tens of milliseconds.
POLL_STATEMENTS = 1 << 26
TASK_CYCLES = 15_000  # shorter tasks balance better, and take longer to claim
# LLVM writes a carried integer in terms of all the loops that it has been through, in cubic time.
LONGEST_CHAIN = 6

# As far as LLVM knows it changes no array, so values stay in registers round a loop that polls.
_POLL = f"""\
define private i1 @poll(ptr %frame) cold noinline nounwind optnone
    memory(argmem: readwrite, inaccessiblemem: readwrite) {{
entry:
  %polls.at = getelementptr i64, ptr %frame, i64 {POLLS}
  %polls = load i64, ptr %polls.at
  %wanted = icmp ne i64 %polls, 0
  br i1 %wanted, label %run, label %look
run:
  %host.at = getelementptr i64, ptr %frame, i64 {HOST}
  %host = load ptr, ptr %host.at
  call void %host(ptr %frame, ptr null, i64 0, i64 0)
  br label %look
look:
  %status = load atomic i64, ptr %frame monotonic, align 8
  %stops = icmp ne i64 %status, 0
  ret i1 %stops
}}

define private void @idle(ptr %args) cold noinline nounwind optnone {{
entry:
  %frame = load ptr, ptr %args
  %stops = call i1 @poll(ptr %frame)
  ret void
}}
"""


class RoutineText:
    """A routine's LLVM module. Its frame has `words` words, and status k means `reasons[k - 1]`."""

    def __init__(self, routine: ir.Routine, target: CPUTarget) -> None:
        statements = list(ir.walk(routine.body))
        values = [*routine.outputs, *[value for x in statements for value in ir.values_of(x)]]
        values += [as_index(0)]
        self.module, self.legal = ModuleParts(target, {}, {}), legalized(values, target)
        self.functions: list[str] = []
        self.externals: set[str] = set()
        self.reasons: list[Any] = []
        self.launches: list[ir.Launch] = []
        self.needs_host = False  # for more than polls
        self.routine, self.classes = routine, _alias_classes(routine.blocks)
        first_output = HEADER_WORDS + len(routine.inputs)
        main = _Writer(self, routine.body, "%frame", first_output + len(routine.outputs))
        for word, value in enumerate(routine.inputs, HEADER_WORDS):
            main.read_word("%frame", word, value)
        main.statements(routine.body)
        for word, value in enumerate(routine.outputs, first_output):
            main.write_word("%frame", word, main.name(value), value)
        self.functions.append(main.finish("define void @routine(ptr %frame)"))
        self.words = main.words
        tags = ['!3 = !{!"memory"}']
        for k in sorted(set(self.classes.values())):
            kind, access = f"!{2 * k + 4}", f"!{2 * k + 5}"
            tags += [f'{kind} = !{{!"{k}", !3}}', f"{access} = !{{{kind}, {kind}, i64 0}}"]
        self.text = self.module.text([*sorted(self.externals), _POLL, *self.functions, *tags])


def _alias_classes(blocks: list[Block]) -> dict[Block, int]:
    """A number for each block. Those with different numbers never overlap."""
    groups = {block: [block] for block in blocks}
    for block in blocks:
        for other in (*block.sources, *block.overlaps):
            if (absorbed := groups[other]) is not (group := groups[block]):
                group += absorbed
                groups.update(dict.fromkeys(absorbed, group))
    return {block: blocks.index(group[0]) for block, group in groups.items()}


def _variables(body: list[ir.Statement]) -> list[UOp]:
    """The parameters and carries of one function."""
    found = []
    for x in body:
        if isinstance(x, ir.Label):
            found += x.parameters
        elif isinstance(x, ir.Loop) and x.cycles is None:
            found += x.carries + _variables(x.body)
    return found


class _Writer(ValueWriter):
    """Prints one function. Its allocation records start `words` words after `records`."""

    def __init__(self, whole: RoutineText, body: list[Any], records: str, words: int) -> None:
        super().__init__(whole.module, whole.legal, whole.externals)
        self._whole, self._records, self.words, self._depth = whole, records, words, 0
        self._fuel = self.on_stack("i64", str(POLL_STATEMENTS))
        self._labels: dict[ir.Label, tuple[str, dict[UOp, str]]] = {}  # with the names known there
        self._failures: dict[int, None] = {}
        self._chains: dict[UOp, int] = {}  # how many loops LLVM can follow each carry through
        pointers = {x for x in _variables(body) if x.dtype == POINTER}
        self._carried = [x for x in whole.routine.blocks if x.pointer in pointers]

    def finish(self, head: str) -> str:
        self.join("exit")
        self.lines.append("ret void")
        for status in self._failures:
            self.start(f"failure{status}")
            self.lines.append(f"cmpxchg ptr %frame, i64 0, i64 {status} monotonic monotonic")
            self.lines.append("br label %exit")
        prologue = "\n  ".join([*self.prologue, "br label %task"])
        return f"{head} #0 {{\nentry:\n  {prologue}\n{self.text()}\n}}\n"

    def statements(self, body: list[ir.Statement]) -> None:
        for x in body:
            match x:
                case ir.Access():
                    self._access(x)
                case ir.Check(condition, reason):
                    self._check(condition, reason)
                case ir.Jump():
                    self._jump(x)
                case ir.Label(parameters):
                    block, self.names = self._labels.pop(x)
                    self.lines.append("unreachable")
                    self.start(block)
                    self.get_variables(parameters)
                case ir.Allocate(block, nbytes):
                    self.names[block.pointer] = self._allocate(block, nbytes)
                case ir.Reserve(header, nbytes):
                    self._reserve(self.name(header.pointer), nbytes, keeps=True)
                case ir.Listen(value):
                    at = self.word("%frame", POLLS)
                    polls = self.emit(f"load atomic i64, ptr {at} monotonic, align 8")
                    self.names[value] = self.integer("icmp eq", polls, HAS_RAISED)
                case ir.NativeCall(value, function, arguments):
                    given = ", ".join([self.with_type(y, y) for y in arguments])
                    call = f"call {value_type(value.dtype)} {self.name(function)}({given})"
                    self.names[value] = self.emit(call)
                case ir.Launch():
                    self._call_host(x)
                case ir.Loop(cycles=None):
                    self._loop(x, self.name(x.start), "" if x.stop is None else self.name(x.stop))
                case ir.Loop():
                    self._launch(x)

    def _access(self, access: ir.Access) -> None:
        block, dtype, *_ = access.element.layout
        is_load, memory = isinstance(access, ir.Load), UOp(Op.PARAM, dtype, (), Param(block.number))
        values = [access.index, access.mask, *([] if is_load else [access.value])]
        self.names[memory], *_ = map(self.name, (block.pointer, *values))
        index, *rest = [self.legal[value] for value in values]
        lanes = high(index.shape[0]) if index.shape else access.lanes
        node = UOp(
            Op.LOAD if is_load else Op.STORE, dtype, (memory, index, *rest), MemoryAccess(lanes)
        )
        self.tag = f", !tbaa !{2 * self._whole.classes[block] + 5}"
        if is_load:
            self.names[access.value] = self.load(node)
        else:
            self.store(node)
        self.tag = ""

    def _host(self) -> str:
        self._whole.needs_host = True
        return self.fetch("ptr", self.word("%frame", HOST))

    def _call_host(self, launch: ir.Launch) -> None:
        count = len(launch.arguments)
        words = self.on_stack(f"[{count + len(launch.results)} x i64]", "zeroinitializer")
        for word, value in enumerate(launch.arguments):
            self.write_word(words, word, self.name(value), value)
        self._whole.launches.append(launch)
        host, number = self._host(), -len(self._whole.launches)
        self.lines.append(f"call void {host}(ptr %frame, ptr {words}, i64 {number}, i64 0)")
        self._leave_if_stopped()
        for word, value in enumerate(launch.results, count):
            self.read_word(words, word, value)

    # Branches

    def _leave_if(self, condition: str, block: str, hint: str = "") -> None:
        onward = self.fresh("then")
        self.lines.append(f"br i1 {condition}, label %{block}, label %{onward}, {UNLIKELY}{hint}")
        self.start(onward)

    def _check(self, condition: UOp, reason: Any) -> None:
        reasons = self._whole.reasons
        reasons += [] if reason in reasons else [reason]
        self._failures[status := 1 + reasons.index(reason)] = None
        self.name(condition)
        holds = self.across("and", self.legal[condition])
        # LLVM would branch on each side of an `or`, though only the whole can be predicted.
        hint = f", {UNPREDICTABLE}" if condition.op is Op.OR else ""
        self._leave_if(self.emit(f"xor i1 {holds}, true"), f"failure{status}", hint)

    def _leave_if_stopped(self) -> None:
        status = self.emit("load atomic i64, ptr %frame monotonic, align 8")
        self._leave_if(self.integer("icmp ne", status, 0), "exit")

    def _jump(self, jump: ir.Jump) -> None:
        is_certain = jump.condition is TRUE
        after = self.fresh("dead") if is_certain else self.branch(self.name(jump.condition))
        here = dict(self.names)
        block, known = self._labels.get(jump.label) or (self.fresh("label"), here)
        self._labels[jump.label] = block, {x: y for x, y in known.items() if here.get(x) == y}
        self.set_variables(jump.label.parameters, jump.values)
        self.lines.append(f"br label %{block}")
        self.start(after)
        self.names = here

    # Memory

    def _allocate(self, block: Block, nbytes: Size | None) -> str:
        """Take memory for a block: the first of its slots that no parameter or carry points to."""
        rivals = [x.pointer for x in self._carried if self._depth and block in origins(x)]
        taken = [self.fetch("ptr", self.slot(pointer)) for pointer in rivals]
        is_small = ir.is_small(nbytes) and block not in self._whole.routine.kept
        is_direct, count = is_small or nbytes is None, range(1 + len(rivals))
        kind = f"[{nbytes} x i8]"
        chosen, *places = [self.on_stack(kind) if is_small else self._record() for _ in count]
        for place in places:
            pointer, is_taken = place if is_direct else self.fetch("ptr", place), "false"
            for other in taken:
                is_same = self.emit(f"icmp eq ptr {pointer}, {other}")
                is_taken = self.emit(f"or i1 {is_taken}, {is_same}")
            chosen = self.emit(f"select i1 {is_taken}, ptr {chosen}, ptr {place}")
        if is_small or nbytes is None:
            return chosen
        self._reserve(chosen, nbytes, keeps=False)
        return self.fetch("ptr", chosen)

    def _record(self, words: int = RECORD_WORDS) -> str:
        self.words += words
        return self.word(self._records, self.words - words)

    def _reserve(self, record: str, nbytes: Size, keeps: bool) -> None:
        needed = self.integer("smax", self.name(nbytes), 1)
        lacks = self.integer("icmp slt", self.fetch("i64", self.word(record, 1)), needed)
        after = self.branch(lacks, f", {UNLIKELY}")
        host = self._host()
        self.lines.append(f"call void {host}(ptr %frame, ptr {record}, i64 {needed}, i64 {+keeps})")
        self._leave_if_stopped()
        self.join(after)

    # Loops

    def _loop(self, loop: ir.Loop, start: str, stop: str) -> None:
        counter, weight = loop.counter.src[0], 1 + len(loop.body) + len(loop.carries)
        is_innermost = bool(stop) and not any(isinstance(x, ir.Loop) for x in loop.body)
        # The user's innermost loop runs in strips, so that polling costs nothing within one.
        strip = -(-POLL_STATEMENTS // weight) * loop.step
        has_strips = is_innermost and loop.place is not None and high(loop.stop or 0) > strip
        self.set_variables(loop.carries, loop.firsts)
        self._cut_chains(loop)
        self.put(f"i64 {start}", self.slot(counter))
        limit, again, head = stop, self.fresh("strip"), self.fresh("loop")
        if has_strips:
            self.join(again)
            end = self.integer("add", self.fetch("i64", self.slot(counter)), strip)
            limit = self.integer("smin", end, stop)
        self.join(head)
        self.get_variables([counter, *loop.carries])
        outer, count = dict(self.names), self.names[counter]
        after = self.branch(self.integer("icmp slt", count, limit) if stop else "true")
        self._depth += 1
        self.statements(loop.body)
        self._depth -= 1
        self.set_variables(loop.carries, loop.nexts)
        self.put(f"i64 {self.integer('add nsw', count, loop.step)}", self.slot(counter))
        if not is_innermost:
            self._poll_if(self.integer("icmp slt", self._spend(weight), 0), head)
        self.lines.append(f"br label %{head}")
        self.start(after)
        self.names = outer
        if has_strips:
            self._poll_if(self.integer("icmp slt", count, stop), again)
        if is_innermost and self._depth:
            # Not from the counter: LLVM is slow on a value that depends on many loops' counters.
            turns = self.integer("smax", self.integer("sub", stop, start), 0)
            self._spend(self.integer("mul", turns, max(weight // loop.step, 1)))

    def _cut_chains(self, loop: ir.Loop) -> None:
        """Hide an integer's first value from LLVM, if that has come through many other loops."""
        for carry, first in zip(loop.carries, loop.firsts):
            if is_integer(carry.dtype) and not carry.shape:
                length = 1 + max(self._chains.get(x, 0) for x in toposort(first))
                self._chains[carry] = length % LONGEST_CHAIN
                if length == LONGEST_CHAIN:
                    kind, slot = value_type(carry.dtype), self.slot(carry)
                    self.put(f"{kind} {self.fetch(kind, slot)}", copy := self.on_stack(kind))
                    self.put(f"{kind} {self.emit(f'load volatile {kind}, ptr {copy}')}", slot)

    def _spend(self, amount: object) -> str:
        fuel = self.integer("sub", self.fetch("i64", self._fuel), amount)
        self.put(f"i64 {fuel}", self._fuel)
        return fuel

    def _poll_if(self, condition: str, onward: str) -> None:
        otherwise = self.branch(condition, f", {UNLIKELY}")
        self.put(f"i64 {POLL_STATEMENTS}", self._fuel)
        self._leave_if(self.emit("call i1 @poll(ptr %frame)"), "exit")
        self.lines.append(f"br label %{onward}")
        self.start(otherwise)

    def _launch(self, loop: ir.Loop) -> None:
        """Run a threaded loop in the pool. Each task is a run of consecutive iterations."""
        assert loop.stop is not None and loop.cycles is not None
        used = toposort(*[value for x in ir.walk(loop.body) for value in ir.values_of(x)])
        captured = [x for x in used if x.op is Op.CARRY and x.arg.number < loop.number]
        kernel, private = self._kernel(loop, captured)
        start, stop, integer = self.name(loop.start), self.name(loop.stop), self.integer
        span = integer("smax", integer("sub", stop, start), 1)
        turns = integer("udiv", integer("add", span, loop.step - 1), loop.step)
        cycles = self.emit(f"sitofp i64 {turns} to double")
        cycles = self.emit(f"fmul double {cycles}, {self.name(loop.cycles)}")
        cycles = self.emit(f"call i64 @llvm.fptosi.sat(double {cycles})")
        wanted = integer("smax", integer("smin", integer("sdiv", cycles, TASK_CYCLES), turns), 1)
        each = integer("udiv", integer("add", turns, integer("sub", wanted, 1)), wanted)
        tasks = integer("udiv", integer("add", turns, integer("sub", each, 1)), each)
        args = self.on_stack(f"[{4 + len(captured)} x i64]")
        stride = integer("mul", each, loop.step)
        header = ["ptr %frame", f"i64 {start}", f"i64 {stop}", f"i64 {stride}"]
        for word, typed in enumerate(header):
            self.put(typed, self.word(args, word))
        for word, value in enumerate(captured, len(header)):
            self.write_word(args, word, self.names[value], value)
        own = self._record(private * self.module.target.threads)
        pool, done = self.fetch("ptr", self.word("%frame", POOL)), self.fresh("done")
        has_pool = self.emit(f"icmp ne ptr {pool}, null")
        alone = self.branch(self.emit(f"and i1 {has_pool}, {integer('icmp sgt', tasks, 1)}"))
        others = self.word(own, private)
        rest = f"ptr {args}, i64 {tasks}, ptr {own}, ptr {others}, i64 {8 * private}, ptr @idle"
        has_run = self.emit(f"call i1 {self.fetch('ptr', pool)}(ptr {pool}, ptr {kernel}, {rest})")
        self.lines.append(f"br i1 {has_run}, label %{done}, label %{alone}")
        self.start(alone)
        self.lines.append(f"call void {kernel}(ptr {args}, i64 0, i64 {tasks}, ptr {own}, i64 0)")
        self.join(done)
        self._leave_if_stopped()
        self._spend(cycles)

    def _kernel(self, loop: ir.Loop, captured: list[UOp]) -> tuple[str, int]:
        """Print a threaded loop's function.

        Returns its name, and each thread's words of records.
        """
        writer = _Writer(self._whole, loop.body, "%records", 1)
        writer.prologue.append("%frame = load ptr, ptr %args")
        start, stop, each = (writer.fetch("i64", writer.word("%args", k)) for k in (1, 2, 3))
        for word, value in enumerate(captured, 4):
            writer.read_word("%args", word, value)
        integer = writer.integer
        begin, end = (integer("add", start, integer("mul", x, each)) for x in ("%begin", "%end"))
        writer._leave_if_stopped()
        writer._spend(writer.fetch("i64", "%records"))  # what the thread's earlier tasks have
        writer._depth = 1
        writer._loop(loop, begin, integer("smin", end, stop))
        writer._poll_if(integer("icmp slt", writer._spend(0), 0), done := writer.fresh("done"))
        writer.join(done)
        writer.put(f"i64 {integer('sub', POLL_STATEMENTS, writer._spend(0))}", "%records")
        name = f"@tasks{len(self._whole.functions)}"
        head = f"define private void {name}(ptr %args, i64 %begin, i64 %end, ptr %records, i64 %e)"
        self._whole.functions.append(writer.finish(head + " noinline"))
        return name, -(-writer.words // _LINE_WORDS) * _LINE_WORDS
