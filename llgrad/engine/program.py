"""Compiled kernels, and the caches that hold them."""

import json
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from llgrad.engine import disk_cache
from llgrad.engine.cache import LRUCache
from llgrad.engine.counters import counters
from llgrad.engine.device import Renderer
from llgrad.engine.locks import graph_lock
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Grid, Op
from llgrad.ir.uop import UOp
from llgrad.lower.kernel import kernel_name
from llgrad.settings import settings

# A loaded kernel takes two of the 65,530 memory mappings that Linux allows a process.
method_cache: "LRUCache[tuple[UOp, str], Program]" = LRUCache(2048)


@dataclass(eq=False, repr=False)
class Program:
    """A kernel, compiled for one target. `src` is the code that was generated for it."""

    ast: UOp
    src: str
    target: str
    binary: bytes
    grids: tuple[Grid, ...]  # one for each phase
    workspace: tuple[int, ...]  # the bytes of each further argument
    scratch: int  # bytes for each thread
    loaded: dict[str, Any] = field(default_factory=dict)  # by device, for that device's use

    @property
    def name(self) -> str:
        return kernel_name(self.ast)

    def __repr__(self) -> str:
        return f"<Program {self.name}>"


def get_program(ast: UOp, renderer: Renderer) -> Program:
    """Compile a kernel, such as a `ScheduleItem`'s `ast`, or find it in a cache."""
    if not isinstance(ast, UOp) or ast.op is not Op.KERNEL:
        raise TypeError(f"get_program takes the ast of a ScheduleItem, not {ast!r}")
    program = method_cache.get((ast, renderer.key))
    if program is None:
        with graph_lock:
            key = f"{renderer.key}\n{ast}"
            entry = disk_cache.load(key)
            program = _compile(ast, renderer) if entry is None else _decode(entry, ast, renderer)
            if entry is None:
                disk_cache.store(key, _encode(program))
            method_cache[ast, renderer.key] = program
    return program


def _compile(ast: UOp, renderer: Renderer) -> Program:
    if settings.debug >= 2:
        print(ast, file=sys.stderr)
    start = time.perf_counter()
    loops = renderer.lower(ast)
    source = renderer.render(loops)
    if settings.debug >= 3:
        print(source, file=sys.stderr)
    binary = renderer.compile(source)
    counters.kernels_compiled += 1
    if settings.debug >= 1:
        milliseconds = 1e3 * (time.perf_counter() - start)
        print(f"llgrad: compiled {kernel_name(ast)} in {milliseconds:.1f} ms", file=sys.stderr)
    areas = [node for node in toposort(loops) if node.op is Op.SCRATCH]
    scratch = max((x.arg.offset + x.arg.length * x.dtype.itemsize for x in areas), default=0)
    return Program(ast, source, renderer.key, binary, _grids(loops), loops.arg.nbytes, scratch)


def _grids(loops: UOp) -> tuple[Grid, ...]:
    return tuple([phase.arg for phase in loops.src])


def _encode(program: Program) -> bytes:
    fixed = all(isinstance(grid.tasks, int) for grid in program.grids)
    header = [program.src, program.grids if fixed else None, program.workspace, program.scratch]
    return json.dumps(header).encode() + b"\n" + program.binary


def _decode(entry: bytes, ast: UOp, renderer: Renderer) -> Program:
    header, _, binary = entry.partition(b"\n")
    source, fixed, workspace, scratch = json.loads(header)
    # Grids that depend on run-time sizes are expressions, so they are planned again.
    grids = _grids(renderer.lower(ast)) if fixed is None else tuple(Grid(*grid) for grid in fixed)
    return Program(ast, source, renderer.key, binary, grids, tuple(workspace), scratch)
