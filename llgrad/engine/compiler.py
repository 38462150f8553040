"""Compiles kernels, through the caches in memory and on disk."""

import json
import sys
import time
from collections.abc import Mapping

from llgrad.engine import disk_cache
from llgrad.engine.cache import LRUCache
from llgrad.engine.counters import counters
from llgrad.engine.device import Renderer
from llgrad.engine.events import observers, report
from llgrad.engine.locks import graph_lock
from llgrad.engine.program import Program
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Grid, Op
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choices, Value
from llgrad.lower.kernel import kernel_name
from llgrad.lower.pipeline import KERNEL_PASSES, KernelJob
from llgrad.lower.work import Work
from llgrad.settings import settings

# A loaded kernel takes two of the 65,530 memory mappings that Linux allows a process.
method_cache: LRUCache[tuple[UOp, str], Program] = LRUCache(2048)


class RefusedError(RuntimeError):
    """A driver won't build a kernel's best code. `simpler` writes the next best, for that key."""

    def __init__(self, reason: str, simpler: Renderer) -> None:
        super().__init__(reason)
        self.simpler = simpler


def get_program(ast: UOp, renderer: Renderer, plan: Mapping[str, Value] | None = None) -> Program:
    """Compile a kernel, such as a `ScheduleItem`'s `ast`, or find it in a cache.

    `plan` overrides some of the planner's choices, by name.
    """
    if not isinstance(ast, UOp) or ast.op is not Op.KERNEL:
        raise TypeError(f"get_program takes the ast of a ScheduleItem, not {ast!r}")
    variant = f"{renderer.key} {sorted(plan.items())}" if plan else renderer.key
    program = method_cache.get((ast, variant))
    if program is None:
        with graph_lock:
            key, choices = f"{variant}\n{ast}", Choices(plan)
            entry = disk_cache.load(key)
            if entry is None:
                try:
                    program = compile_program(ast, renderer, choices)
                    disk_cache.store(key, _encode(program))
                except RefusedError as refusal:
                    program = compile_program(ast, refusal.simpler, Choices(plan))
            else:
                program = _decode(entry, ast, renderer, choices)
            method_cache[ast, variant] = program
    return program


def compile_program(ast: UOp, renderer: Renderer, choices: Choices) -> Program:
    """Compile a kernel, past the caches."""
    if settings.debug >= 2:
        print(ast, file=sys.stderr)
    start, job = time.perf_counter(), KernelJob(ast, renderer, choices)
    for step in KERNEL_PASSES:
        step.run(job)
        if settings.debug >= 3 and step.name == "render":
            print(job.source, file=sys.stderr)
    counters.kernels_compiled += 1
    if observers:
        report("compile", kernel_name(ast), "", start, time.perf_counter() - start, Work())
    if settings.debug >= 4:
        print(renderer.assembly(job.source), file=sys.stderr)
    return make_program(ast, job.graph, job.source, renderer.key, job.binary)


def make_program(ast: UOp, loops: UOp, source: str, target: str, binary: bytes) -> Program:
    areas = [node for node in toposort(loops) if node.op is Op.SCRATCH]
    scratch = max((x.arg.offset + x.arg.length * x.dtype.itemsize for x in areas), default=0)
    return Program(ast, source, target, binary, _grids(loops), loops.arg.nbytes, scratch)


def _grids(loops: UOp) -> tuple[Grid, ...]:
    return tuple([phase.arg for phase in loops.src])


def _encode(program: Program) -> bytes:
    fixed = all(isinstance(grid.tasks, int) for grid in program.grids)
    header = [program.src, program.grids if fixed else None, program.workspace, program.scratch]
    return json.dumps(header).encode() + b"\n" + program.binary


def _decode(entry: bytes, ast: UOp, renderer: Renderer, choices: Choices) -> Program:
    header, _, binary = entry.partition(b"\n")
    source, fixed, workspace, scratch = json.loads(header)
    if fixed is None:  # grids that depend on run-time sizes are expressions
        grids = _grids(renderer.lower(ast, choices))
    else:
        grids = tuple(Grid(*grid) for grid in fixed)
    return Program(ast, source, renderer.key, binary, grids, tuple(workspace), scratch)
