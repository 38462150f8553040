"""Compiles kernels, through the caches in memory and on disk."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llgrad.engine import disk_cache
from llgrad.engine.builders import Submit, builders, deferred
from llgrad.engine.cache import LRUCache
from llgrad.engine.counters import counters
from llgrad.engine.device import Renderer
from llgrad.engine.events import observers, report
from llgrad.engine.locks import graph_lock
from llgrad.engine.program import Program
from llgrad.ir.dtype import INT64
from llgrad.ir.index import Index, as_index
from llgrad.ir.ops import Grid, Op, Size, Variable
from llgrad.ir.uop import UOp
from llgrad.lower import pipeline
from llgrad.lower.choices import Choices, Value
from llgrad.lower.kernel import kernel_name, scratch_bytes
from llgrad.lower.work import Work
from llgrad.settings import settings

# A loaded kernel takes two of the 65,530 memory mappings that Linux allows a process.
method_cache: LRUCache[tuple[UOp, str], Program] = LRUCache(2048)


class RefusedError(RuntimeError):
    """A driver refused to compile a kernel. `simpler` is the renderer to try next."""

    def __init__(self, reason: str, simpler: Renderer) -> None:
        super().__init__(reason)
        self.simpler = simpler


def get_program(ast: UOp, renderer: Renderer, plan: Mapping[str, Value] | None = None) -> Program:
    """Compile a kernel, such as a `ScheduleItem`'s `ast`, or find it in a cache.

    `plan` overrides some of the planner's choices, by name.

    >>> (item,) = (Tensor([1.0], device="CPU") * 2).schedule()
    >>> "fmul" in get_program(item.ast, llgrad.Device["CPU"].renderer).src
    True
    """
    if not isinstance(ast, UOp) or ast.op is not Op.KERNEL:
        raise TypeError(f"get_program takes the ast of a ScheduleItem, not {ast!r}")
    if (program := method_cache.get((ast, _variant(renderer, plan)))) is not None:
        return program
    with graph_lock:
        return _request(ast, renderer, plan, deferred)()


def get_programs(asts: Sequence[UOp], renderer: Renderer) -> list[Program]:
    """`get_program` for each kernel. If the renderer allows, the binaries are built together."""
    missing = [ast for ast in dict.fromkeys(asts) if (ast, renderer.key) not in method_cache]
    if (count := min(renderer.builders, len(missing))) > 1:
        with graph_lock, builders(count) as submit:
            for result in [_request(ast, renderer, None, submit) for ast in missing]:
                result()
    return [get_program(ast, renderer) for ast in asts]


def compile_program(ast: UOp, renderer: Renderer, choices: Choices) -> Program:
    """Compile a kernel without consulting or filling the caches."""
    return _start(ast, renderer, choices, deferred)()


def _variant(renderer: Renderer, plan: Mapping[str, Value] | None) -> str:
    return f"{renderer.key} {sorted(plan.items())}" if plan else renderer.key


def _request(
    ast: UOp, renderer: Renderer, plan: Mapping[str, Value] | None, submit: Submit
) -> Callable[[], Program]:
    """Load a kernel from disk, or start to compile it.

    Returns a function that waits for the program, and puts it in the caches.
    """
    variant = _variant(renderer, plan)
    key, choices = f"{variant}\n{ast}", Choices(plan)
    if (entry := disk_cache.load(key)) is not None:
        method_cache[ast, variant] = stored = _decode(entry, ast, renderer)
        return lambda: stored
    compiled = _start(ast, renderer, choices, submit)

    def result() -> Program:
        try:
            program = compiled()
            disk_cache.store(key, _encode(program))
        except RefusedError as refusal:
            program = compile_program(ast, refusal.simpler, Choices(plan))
        method_cache[ast, variant] = program
        return program

    return result


def _start(ast: UOp, renderer: Renderer, choices: Choices, submit: Submit) -> Callable[[], Program]:
    """Run the passes up to the source, and submit the last one, which compiles it.

    Returns a function that waits for the program.
    """
    if settings.debug >= 2:
        print(ast, file=sys.stderr)
    start, job = time.perf_counter(), pipeline.KernelJob(ast, renderer, choices)
    *passes, last = pipeline.KERNEL_PASSES
    for step in passes:
        step.run(job)
    if settings.debug >= 3:
        print(job.source, file=sys.stderr)
    seconds, built = time.perf_counter() - start, submit(lambda: last.run(job))

    def result() -> Program:
        resumed = time.perf_counter()
        built()
        counters.kernels_compiled += 1
        if observers:  # the caller's own time, so that the times of all kernels add up
            waited = time.perf_counter() - resumed
            report("compile", kernel_name(ast), "", start, seconds + waited, Work())
        if settings.debug >= 4:
            print(renderer.assembly(job.source), file=sys.stderr)
        return make_program(ast, job.graph, job.source, renderer.key, job.binary)

    return result


def make_program(ast: UOp, loops: UOp, source: str, target: str, binary: bytes) -> Program:
    grids = tuple([phase.arg for phase in loops.src])
    needs, prepared = loops.arg
    return Program(ast, source, target, binary, grids, needs, scratch_bytes(loops), prepared)


def _encode(program: Program) -> bytes:
    header = [program.src, program.grids, program.needs, program.scratch, program.prepared]
    as_list = lambda index: [index.op, index.src, index.arg]  # for sizes that are expressions
    return json.dumps(header, default=as_list).encode() + b"\n" + program.binary


def _decode(entry: bytes, ast: UOp, renderer: Renderer) -> Program:
    header, _, binary = entry.partition(b"\n")
    source, phases, needs, scratch, prepared = json.loads(header)
    grids = tuple([Grid(_size(tasks), items) for tasks, items in phases])
    needs, prepared = tuple(map(_size, needs)), tuple(map(tuple, prepared))
    return Program(ast, source, renderer.key, binary, grids, needs, scratch, prepared)


def _size(encoded: Any) -> Size:
    if isinstance(encoded, int):
        return encoded
    op, sources, arg = encoded
    arg = Variable(*arg) if op == Op.SIZE else arg and tuple(map(tuple, arg))
    return Index(Op(op), INT64, tuple([as_index(_size(x)) for x in sources]), arg)
