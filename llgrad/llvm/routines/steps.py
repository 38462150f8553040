"""A procedure's routine as a program of one task, which shares its loops among the threads itself.

After the kernel's arguments come its workspace and the thread pool. The routine's arrays are cut
from that workspace, so nothing can fail.
"""

from collections.abc import Iterator

from llgrad.ir.dtype import POINTER, VOID
from llgrad.ir.index import least, total
from llgrad.ir.ops import Grid, Op, Size, Workspace
from llgrad.ir.uop import UOp
from llgrad.llvm.memory import ALIGNMENT
from llgrad.llvm.render import ROUTINE_PHASE
from llgrad.llvm.routines.statements import HEADER_WORDS, HOST, POOL, RoutineText
from llgrad.llvm.target import CPUTarget
from llgrad.lower.backend import Registers
from llgrad.lower.control.plans import Processor, plan
from llgrad.lower.control.procedures import step_routine
from llgrad.lower.control.routine import Allocate, Loop, Statement, is_small, newest
from llgrad.lower.kernel import param
from llgrad.lower.procedure import ProcedureCall

# The word before the frame points to what is left of the workspace.
_MODULE = """\
define private void @take(ptr %frame, ptr %record, i64 %needed, i64 %keeps) #0 {{
entry:
  %padded = add i64 %needed, {padding}
  %size = and i64 %padded, -{alignment}
  %left.at = getelementptr i64, ptr %frame, i64 -1
  %address = atomicrmw add ptr %left.at, i64 %size monotonic
  store i64 %address, ptr %record
  %size.at = getelementptr i64, ptr %record, i64 1
  store i64 %size, ptr %size.at
  ret void
}}

{head} {{
entry:
  %words = alloca [{words} x i64]
  store [{words} x i64] zeroinitializer, ptr %words
  %frame = getelementptr i64, ptr %words, i64 1
  %host.at = getelementptr i64, ptr %frame, i64 {host}
  store ptr @take, ptr %host.at
{copies}
  call void @routine(ptr %frame) noinline
  ret void
}}
"""
_COPY = """\
  %from{word} = getelementptr i64, ptr %args, i64 {slot}
  %value{word} = load i64, ptr %from{word}
  %to{word} = getelementptr i64, ptr %frame, i64 {word}
  store i64 %value{word}, ptr %to{word}"""


def plan_step(call: ProcedureCall, target: CPUTarget, registers: Registers) -> UOp:
    """A PROGRAM that is one CALL, of the planned routine."""
    step = step_routine(call, registers)
    plan(step.routine, Processor(target.vector_bytes, target.threads))
    nbytes = step.in_kernel(total(_allocations(step.routine.body, target.threads)))
    words = tuple([param(x.arg.slot, POINTER, 0) if x.op is Op.PARAM else x for x in step.sources])
    block = UOp(Op.BLOCK, VOID, (UOp(Op.CALL, VOID, words, step.routine),))
    phase = UOp(Op.PHASE, VOID, (block,), Grid(1))
    return UOp(Op.PROGRAM, VOID, (phase,), Workspace((nbytes + ALIGNMENT,)))


def _allocations(body: list[Statement], threads: int) -> Iterator[Size]:
    """The size of each allocation, times the number of threads that may make it."""
    for x in body:
        if isinstance(x, Allocate) and x.nbytes is not None and not is_small(x.nbytes):
            yield x.nbytes + ALIGNMENT
        elif isinstance(x, Loop):
            count: Size = 1 if x.cycles is None else threads
            if x.stop is not None and newest(x.stop) < 0:
                count = least(count, x.stop) if x.cycles is not None else 1
            yield from (count * nbytes for nbytes in _allocations(x.body, threads))


def render_step(call: UOp, target: CPUTarget) -> str:
    text, slots = RoutineText(call.arg, target), [x.arg.slot for x in call.src]
    words = {-1: max(slots) + 1, **dict(enumerate(slots, HEADER_WORDS))}
    if text.functions[1:]:
        words[POOL] = max(slots) + 2
    driver = _MODULE.format(
        head=ROUTINE_PHASE,
        padding=ALIGNMENT - 1,
        alignment=ALIGNMENT,
        words=1 + text.words,
        host=HOST,
        copies="\n".join([_COPY.format(word=word, slot=slot) for word, slot in words.items()]),
    )
    return text.text.replace("define void @routine", "define private void @routine") + driver
