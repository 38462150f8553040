"""A schedule as an object file: its kernels, and a C function that runs them on one thread.

The function keeps nothing between calls. All that it needs besides its arguments and the
embedded data is one block from `malloc`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.compiler import make_program
from llgrad.engine.device import Call, Require
from llgrad.engine.executable import FrameLayout
from llgrad.engine.program import Program
from llgrad.engine.schedule import Schedule
from llgrad.ir.dtype import VOID
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, plain, terms
from llgrad.ir.ops import Op, Size, Workspace
from llgrad.ir.shape import numel
from llgrad.ir.uop import UOp
from llgrad.llvm.loader import compile_for_linker
from llgrad.llvm.memory import ALIGNMENT
from llgrad.llvm.render import render
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import CPUTarget, describe_other_machine, describe_target
from llgrad.lower.choices import Choices, Value
from llgrad.lower.kernel import find, stores_of
from llgrad.lower.procedure import HostProcedure, find_call
from llgrad.settings import settings
from llgrad.system import system

NO_MEMORY, BAD_INDEX, BAD_SIZE = 1, 2, 3  # what the function returns
# Large outputs bypass the caches if they are aligned to this, which is all that `malloc` promises.
STREAMING_ALIGNMENT = 16
MAX_EMBEDDED_BYTES = 1 << 30  # code reaches its data by 32-bit offsets


class CSignature(NamedTuple):
    """The function takes its inputs, then its outputs, then the sizes."""

    name: str
    inputs: int
    sources: Sequence[int | NDArray[Any]]  # for each input of the schedule: which one, or its data
    outputs: Sequence[int]  # the position of each among the schedule's
    sizes: Sequence[Index]
    writes: Mapping[int, int]  # for each input that changes, its new value's position there too


def target_named(cpu: str | None) -> CPUTarget:
    known = describe_target(settings.cpu) if cpu is None else describe_other_machine(cpu)
    # AMX needs the system's permission, which a library has no business asking for its process.
    return replace(known, threads=1, has_matrix_tiles=False)


def is_in_c_library(name: str) -> bool:
    """Whether a function of this name would replace one that a program may need."""
    return any(hasattr(library, name) for library in system.c_libraries)


def require_room(embedded: int) -> None:
    if embedded > MAX_EMBEDDED_BYTES:
        raise ValueError(
            f"can't embed {embedded:,} bytes: the limit is {MAX_EMBEDDED_BYTES:,}, so pass the "
            "largest tensors as arguments"
        )


def data_global(name: str, array: NDArray[Any]) -> str:
    data = np.ascontiguousarray(array).tobytes()
    text = "\\" + data.hex("\\") if data else ""
    return f'{name} = private constant [{len(data)} x i8] c"{text}", align {ALIGNMENT}'


class Version(NamedTuple):
    """A schedule for some ranges of the sizes."""

    schedule: Schedule
    plans: Sequence[Mapping[str, Value]]
    signature: CSignature


def fixed_bytes(version: Version, target: CPUTarget) -> int:
    """The most memory that one of its kernels takes however small the sizes are."""
    kernels = _Kernels(target)
    pairs = zip(version.schedule.kernels, version.plans)
    programs = [kernels.add(kernel.ast, plan) for kernel, plan in pairs]
    needs = [x.scratch + sum(n for n in x.needs if isinstance(n, int)) for x in programs]
    return max(needs, default=0)


def compile_standalone(versions: Sequence[Version], target: CPUTarget) -> bytes:
    """The function runs the first version that takes its sizes. They have the same sources."""
    signature, kernels = versions[0].signature, _Kernels(target)
    data = {at: x for at, x in enumerate(signature.sources) if not isinstance(x, int)}
    require_room(sum(x.nbytes for x in data.values()))
    parts = [data_global(f"@llgrad.data{at}", array) for at, array in data.items()]
    parts.append("declare ptr @malloc(i64)\ndeclare void @free(ptr)")
    parameters, calls = _parameters(signature), []
    for at, (schedule, plans, own) in enumerate(versions):
        programs = [kernels.add(kernel.ast, plan) for kernel, plan in zip(schedule.kernels, plans)]
        layout = FrameLayout(schedule.inputs, schedule.steps, schedule.outputs, programs)
        parts.append(_Driver(schedule, layout, own, kernels).source(f"@llgrad.version{at}"))
        calls += [
            f"try{at}:\n%status{at} = call i32 @llgrad.version{at}({parameters})",
            f"%declines{at} = icmp eq i32 %status{at}, {BAD_SIZE}",
            f"br i1 %declines{at}, label %try{at + 1}, label %done{at}",
            f"done{at}:\nret i32 %status{at}",
        ]
    parts += [f"define i32 @{signature.name}({parameters}) #0 {{", *calls]
    parts.append(f"try{len(versions)}:\nret i32 {BAD_SIZE}\n}}\n")
    source = "\n".join([kernels.source(), *parts])
    return compile_for_linker(source, target, routines=[*kernels.routines.values()])


def _parameters(signature: CSignature) -> str:
    parameters = [f"ptr %input{at}" for at in range(signature.inputs)]
    parameters += [f"ptr %output{at}" for at in range(len(signature.outputs))]
    return ", ".join(parameters + [f"i64 %size{at}" for at in range(len(signature.sizes))])


class _Kernels:
    """The phases of every kernel, numbered through one module."""

    def __init__(self, target: CPUTarget) -> None:
        self._target = target
        self._phases: list[UOp] = []
        self._programs: dict[UOp, Program] = {}
        self.routines: dict[int, str] = {}  # a module for each phase that is a procedure's
        # The number of each program's first phase: for aligned outputs, and for any.
        self.first_phases: dict[Program, tuple[int, int]] = {}

    def add(self, ast: UOp, plan: Mapping[str, Value]) -> Program:
        if ast not in self._programs:
            if (call := find_call(ast)) and isinstance(call.procedure, HostProcedure):
                raise ValueError(f"can't export {call.procedure.name}, which runs in Python")
            loops = (renderer := LlvmRenderer(self._target)).lower(ast, Choices(plan))
            if call:
                aligned = unaligned = self._append_routine(renderer.render(loops))
            else:
                aligned = unaligned = self._append(loops)
            if any(store.arg.streaming for store in find(Op.STORE, toposort(loops))):
                cached = replace(self._target, has_streaming_stores=False)
                unaligned = self._append(LlvmRenderer(cached).lower(ast, Choices(plan)))
            program = self._programs[ast] = make_program(ast, loops, "", "", b"")
            self.first_phases[program] = aligned, unaligned
        return self._programs[ast]

    def _append(self, loops: UOp) -> int:
        self._phases += loops.src
        return len(self._phases) - len(loops.src)

    def _append_routine(self, source: str) -> int:
        """These are numbered down from -1."""
        number = -1 - len(self.routines)
        self.routines[number] = source.replace("@phase0", f"@llgrad.phase{number}")
        return number

    def source(self) -> str:
        """Nothing is visible to the linker, or has a name that C could have."""
        text = render(UOp(Op.PROGRAM, VOID, tuple(self._phases), Workspace()), self._target)
        text = text.replace("define void @phase", "define private void @phase")
        text += "".join([f"\ndeclare void @phase{x}(ptr, i64, i64, ptr)" for x in self.routines])
        text = re.sub(r"(32|64)(?=, !nontemporal)", str(STREAMING_ALIGNMENT), text)
        return re.sub(r"@(?=phase|constant|rare)", "@llgrad.", text)


class _Driver:
    def __init__(
        self, schedule: Schedule, layout: FrameLayout, signature: CSignature, kernels: _Kernels
    ) -> None:
        self._schedule, self._layout = schedule, layout
        self._signature, self._kernels = signature, kernels
        self._lines: list[str] = []
        self._sizes = [f"%size{at}" for at in range(len(signature.sizes))]
        self._calls = [step for step in layout.steps if isinstance(step, Call)]

    def source(self, function: str) -> str:
        signature, layout = self._signature, self._layout
        for size, name in zip(signature.sizes, self._sizes):
            above = self._emit(f"sub i64 {name}, {size.low}")
            self._require(self._emit(f"icmp ule i64 {above}, {size.high - size.low}"), "bad_size")
        inputs = [
            f"%input{x}" if isinstance(x, int) else f"@llgrad.data{at}"
            for at, x in enumerate(signature.sources)
        ]
        targets, staged = {}, {}
        for at, position in signature.writes.items():
            # An input that is read gets its new value at the end, unless a kernel overwrites it.
            if (name := f"%input{at}") not in inputs:
                targets[name] = position
            elif layout.outputs[position] != inputs.index(name):
                staged[name] = position
        scratch, *temporaries = self._allocate([*staged.values()])
        stages = [temporaries.pop(0) for _ in staged]
        wanted = [(f"%output{at}", position) for at, position in enumerate(signature.outputs)]
        wanted += [*targets.items(), *zip(stages, staged.values())]
        # A result is computed in the first place that wants it, and copied to any other.
        homes = [layout.outputs[position] for _, position in wanted]
        fresh = [wanted[homes.index(len(inputs) + at)][0] for at in range(len(layout.fresh))]
        frame = [*inputs, *fresh, *temporaries]
        frame += [*map(str, layout.constants), *self._sizes]
        for step in layout.steps:
            if isinstance(step, Require):
                flag = self._emit(f"load i8, ptr {frame[step.slot]}")
                self._require(self._emit(f"icmp ne i8 {flag}, 0"), "bad_index")
            else:
                self._call(step, [frame[slot] for slot in step.slots], scratch)
        copies = [(place, frame[home], at) for (place, at), home in zip(wanted, homes)]
        for place, home, position in [*copies, *zip(staged, stages, staged.values())]:
            if place != home:
                nbytes = self._size(self._nbytes(position), self._sizes)
                operands = f"ptr {place}, ptr {home}, i64 {nbytes}, i1 false"
                self._lines.append(f"call void @llvm.memcpy({operands})")
        words = max([len(call.slots) for call in self._calls], default=1)
        return "\n".join(
            [
                f"define private i32 {function}({_parameters(signature)}) #0 {{",
                f"entry:\n%args = alloca i64, i64 {words}",
                *self._lines,
                "call void @free(ptr %memory)\nret i32 0",
                f"no_memory:\nret i32 {NO_MEMORY}",
                f"bad_index:\ncall void @free(ptr %memory)\nret i32 {BAD_INDEX}",
                f"bad_size:\nret i32 {BAD_SIZE}\n}}\n",
            ]
        )

    def _emit(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _require(self, condition: str, failure: str) -> None:
        label = f"passed{len(self._lines)}"
        self._lines.append(f"br i1 {condition}, label %{label}, label %{failure}\n{label}:")

    def _nbytes(self, output: int) -> Size:
        node = self._schedule.outputs[output]
        return numel(node.shape) * node.dtype.itemsize

    def _allocate(self, outputs: list[int]) -> list[str]:
        """The scratch area, some outputs and the temporaries."""
        scratch = max([call.program.scratch for call in self._calls], default=0)
        areas: list[set[Size]] = [{scratch}, *[{self._nbytes(x)} for x in outputs]]
        areas += self._layout.needs
        if all(area == {0} for area in areas):
            self._lines.append("%memory = getelementptr i8, ptr null, i64 0")
            return ["null"] * len(areas)
        offsets = ["0"]
        for area in areas:
            nbytes = "0"
            for need in sorted(area, key=str):
                size = self._size(need, self._sizes)
                nbytes = self._emit(f"call i64 @llvm.smax(i64 {nbytes}, i64 {size})")
            end = self._emit(f"add i64 {offsets[-1]}, {nbytes}")
            end = self._emit(f"add i64 {end}, {ALIGNMENT - 1}")
            offsets.append(self._emit(f"and i64 {end}, {-ALIGNMENT}"))
        total = self._emit(f"add i64 {offsets.pop()}, {ALIGNMENT}")
        self._lines.append(f"%memory = call ptr @malloc(i64 {total})")
        self._require(self._emit("icmp ne ptr %memory, null"), "no_memory")
        past = self._emit(f"getelementptr i8, ptr %memory, i64 {ALIGNMENT - 1}")
        start = self._emit(f"call ptr @llvm.ptrmask(ptr {past}, i64 {-ALIGNMENT})")
        return [self._emit(f"getelementptr i8, ptr {start}, i64 {offset}") for offset in offsets]

    def _call(self, call: Call, arguments: list[str], scratch: str) -> None:
        for at, (slot, argument) in enumerate(zip(call.slots, arguments)):
            word = self._emit(f"getelementptr i64, ptr %args, i64 {at}")
            kind = "ptr" if slot < self._layout.blocks else "i64"
            self._lines.append(f"store {kind} {argument}, ptr {word}")
        aligned, unaligned = self._kernels.first_phases[call.program]
        for phase, grid in enumerate(call.program.grids):
            function = f"@llgrad.phase{unaligned + phase}"
            if aligned != unaligned:
                outputs = [arguments[x.src[0].arg.slot] for x in stores_of(call.program.ast)]
                choices = f"ptr @llgrad.phase{aligned + phase}, ptr {function}"
                function = self._emit(f"select i1 {self._are_aligned(outputs)}, {choices}")
            tasks = self._size(grid.tasks, arguments)
            self._lines.append(
                f"call void {function}(ptr %args, i64 0, i64 {tasks}, ptr {scratch}, i64 0)"
            )

    def _are_aligned(self, pointers: list[str]) -> str:
        bits = "0"
        for pointer in pointers:
            bits = self._emit(f"or i64 {bits}, {self._emit(f'ptrtoint ptr {pointer} to i64')}")
        excess = self._emit(f"and i64 {bits}, {STREAMING_ALIGNMENT - 1}")
        return self._emit(f"icmp eq i64 {excess}, 0")

    def _size(self, size: Size, values: Sequence[str]) -> str:
        """Compute an expression in the run-time sizes, which are given by slot."""
        if isinstance(size, int):
            return str(size)
        if size.op is Op.SIZE:
            return values[int(size.arg.slot)]
        if size.op is Op.POLYNOMIAL:
            total = "0"
            for atoms, coefficient in terms(size).items():
                term = str(coefficient)
                for atom in atoms:
                    term = self._emit(f"mul i64 {term}, {self._size(atom, values)}")
                total = self._emit(f"add i64 {total}, {term}")
            return total
        a, b = (self._size(plain(source), values) for source in size.src)
        if size.op is Op.LEAST:
            return self._emit(f"call i64 @llvm.smin(i64 {a}, i64 {b})")
        shifted = self._emit(f"add i64 {self._emit(f'srem i64 {a}, {b}')}, {b}")
        remainder = self._emit(f"srem i64 {shifted}, {b}")  # never negative
        if size.op is Op.REMAINDER:
            return remainder
        return self._emit(f"sdiv i64 {self._emit(f'sub i64 {a}, {remainder}')}, {b}")
