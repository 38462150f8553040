"""An OpenCL device: its memory, its queue, and its compiler."""

import itertools
import os
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.builders import builders
from llgrad.engine.cache import LRUCache, on_clear
from llgrad.engine.compiler import RefusedError
from llgrad.engine.device import (
    Call,
    CompiledRoutine,
    Device,
    Renderer,
    Require,
    Roofline,
    Runner,
    Timer,
)
from llgrad.engine.host_steps import link_host_procedure, link_in_parts, runs_on_host
from llgrad.engine.locks import graph_lock
from llgrad.engine.program import Program
from llgrad.ir.dtype import DType, is_half
from llgrad.ir.graph import toposort
from llgrad.ir.ops import Transform
from llgrad.ir.uop import UOp
from llgrad.lower.backend import AttentionShape, Registers
from llgrad.lower.choices import Choices
from llgrad.lower.fourier import LONGEST_BUTTERFLY
from llgrad.lower.fusion.overwrite import Step
from llgrad.lower.gpu.rows import align_rows
from llgrad.lower.procedure import LoopProcedure, find_call
from llgrad.opencl import attention, driver, roofline
from llgrad.opencl.discovery import describe_hardware, find_hardware, largest_buffer, make_pool
from llgrad.opencl.helpers import MOST_HELPERS, Helpers
from llgrad.opencl.hopper import RetargetingError
from llgrad.opencl.launch import Allocation, Linked
from llgrad.opencl.passes import finish
from llgrad.opencl.plans import PARALLEL_ROWS, build_program
from llgrad.opencl.render import render
from llgrad.opencl.target import Target, describe_target
from llgrad.opencl.tensor_cores import has_tensor_cores
from llgrad.opencl.transfers import Transfers
from llgrad.settings import settings
from llgrad.system import system

JUST_BUILT = 512  # programs that wait to be loaded, so that they needn't be built again
MOST_THREADS = 8  # to build or copy: more would wait for work, and each takes memory


def _host_threads() -> int:
    return min(settings.num_threads or system.cores, MOST_THREADS)


class OpenClRenderer(Renderer):
    parallel_rows = PARALLEL_ROWS
    registers = Registers()
    helpers: Helpers | None = None

    def __init__(self, target: Target, context: Any) -> None:
        self.target, self.key = target, f"opencl {target}"
        self.context, self.has_float64 = context, target.has_float64
        self.builders = _host_threads() if target.has_concurrent_builds else 1
        self._built: LRUCache[bytes, Any] = LRUCache(JUST_BUILT)

    def fuses_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worthwhile(shape, self.target)

    def fuses_fourier(self, transform: Transform, dtype: DType, lines: int) -> bool:
        return transform.length <= LONGEST_BUTTERFLY and not transform.real

    def trains_attention(self, shape: AttentionShape) -> bool:
        return attention.is_worth_training(shape, self.target)

    def stays_within_extents(self, kernel: UOp) -> bool:
        # The plans for tensor cores may repack all of an operand, and are slow on ragged tiles.
        has_halves = any(is_half(node.dtype) for node in toposort(kernel))
        return not (has_halves and has_tensor_cores(self.target))

    def pad_temporaries(self, steps: list[Step], kept: Collection[UOp]) -> list[Step]:
        return align_rows(steps, kept) if self.target.has_warpgroups else steps

    def plan(self, kernel: UOp, choices: Choices) -> UOp:
        return build_program(kernel, self.target, choices)

    def finish(self, program: UOp) -> UOp:
        return finish(program, self.target)

    def render(self, program: UOp) -> str:
        return render(program)

    def compile(self, source: str) -> bytes:
        if "kernel " not in source:
            return b""
        try:
            with self.helpers.ahead_of(source) if self.helpers else nullcontext():
                built = driver.build(self.context, source, self.target)
        except RetargetingError as error:
            simpler = OpenClRenderer(replace(self.target, has_warpgroups=False), self.context)
            simpler.key = self.key
            raise RefusedError(str(error), simpler) from error
        binary = bytes(built.binaries[0])
        self._built[binary] = built
        return binary

    def assembly(self, source: str) -> str:
        # NVIDIA's binary is PTX, which is text. Other drivers keep theirs to themselves.
        binary = self.compile(source).rstrip(b"\0")
        return binary.decode() if binary.isascii() and b"\0" not in binary else ""

    def load(self, binary: bytes) -> Any:
        """The `pyopencl.Program` for a binary."""
        return self._built.get(binary) or driver.build(self.context, binary, self.target)


class OpenCl(Device):
    """All work goes to one queue, in order. So a freed block can be reused without waiting."""

    renderer: OpenClRenderer
    has_routines = True

    def __init__(self, name: str, hardware: Any) -> None:
        import pyopencl as cl

        self.name = name
        self.description, self._largest = describe_hardware(hardware), largest_buffer(hardware)
        self._cl, self._context = cl, cl.Context([hardware])
        self.target = driver.with_warpgroups(self._context, describe_target(hardware))
        self._queue = driver.Queue(cl.CommandQueue(self._context))
        self._serials = itertools.count()
        self.renderer = OpenClRenderer(self.target, self._context)
        if self.target.has_inline_ptx and os.environ.get("CUDA_CACHE_DISABLE", "0") == "0":
            self.renderer.helpers = Helpers(name, min(self.renderer.builders // 2, MOST_HELPERS))
        self.transfers = Transfers(1 if hardware.host_unified_memory else _host_threads())
        self.pool = make_pool(hardware, self._allocate)
        on_clear(self.pool.clear)

    def copy_in(self, block: Allocation, array: NDArray[Any]) -> None:
        if array.size:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            with self._queue as queue:
                self.transfers.copy(queue, block.memory, data, True)

    def copy_out(self, block: Allocation, array: NDArray[Any]) -> None:
        if array.size:
            with self._queue as queue:
                self.transfers.copy(queue, block.memory, array.reshape(-1).view(np.uint8), False)

    def link(self, steps: Sequence[Call | Require], blocks: int) -> Runner:
        self._load_together([step.program for step in steps if isinstance(step, Call)])
        return link_in_parts(steps, partial(self._link_kernels, blocks), self._link_procedure)

    def _link_kernels(self, blocks: int, steps: Sequence[Call | Require]) -> Runner:
        with self._queue:
            return Linked(self._queue, steps, blocks, self._load).run

    def _link_procedure(self, step: Call) -> Runner:
        from llgrad.opencl.routines import link_loop_procedure  # most programs never need it

        call = find_call(step.program.ast)
        if call and isinstance(call.procedure, LoopProcedure):
            return link_loop_procedure(self, call, step)
        return link_host_procedure(self, step)

    def link_routine(self, routine: Any) -> CompiledRoutine:
        from llgrad.opencl.routines import DeviceRoutine  # most programs never need it

        return DeviceRoutine(routine, self, self._queue)

    def synchronize(self) -> None:
        with self._queue as queue:
            queue.finish()

    def link_timed(self, calls: Sequence[Call], blocks: int) -> Timer:
        if any(map(runs_on_host, calls)):
            return super().link_timed(calls, blocks)
        with self._queue:
            linked = Linked(self._timed_queue, calls, blocks, self._load)

        def timer(frame: list[Allocation], scalars: Sequence[int]) -> float:
            with self._queue as queue:
                queue.finish()  # the two queues don't wait for each other
                return linked.time(frame, scalars)

        return timer

    def measure_roofline(self) -> Roofline:
        with self._queue as queue, self._timed_queue as timed:
            queue.finish()
            return roofline.measure(timed, self.target)

    @cached_property
    def _timed_queue(self) -> driver.Queue:
        """A queue that times each kernel, which slows launches. Hold `_queue` to use it."""
        profiling = self._cl.command_queue_properties.PROFILING_ENABLE
        return driver.Queue(self._cl.CommandQueue(self._context, properties=profiling))

    def _load_together(self, programs: Sequence[Program]) -> None:
        """Load programs in parallel. Building a cached binary can take as long as its source."""
        missing = {id(x): x for x in programs if x.grids and self.name not in x.loaded}.values()
        if (count := min(self.renderer.builders, len(missing))) > 1:
            with graph_lock, builders(count) as submit:
                for result in [submit(partial(self._load, program)) for program in missing]:
                    result()

    def _load(self, program: Program) -> Any:
        if (built := program.loaded.get(self.name)) is None:
            built = program.loaded.setdefault(self.name, self.renderer.load(program.binary))
        return built

    def _allocate(self, nbytes: int) -> Allocation:
        if nbytes > self._largest:
            raise MemoryError(
                f"can't allocate {nbytes:,} bytes: the largest buffer that {self.name} allows has "
                f"{self._largest:,}. Split the tensor"
            )
        cl = self._cl
        with self._queue as queue:
            try:
                memory = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
                # Drivers put off allocating until the first use, when it is too late to make room.
                undefined = cl.mem_migration_flags.CONTENT_UNDEFINED
                cl.enqueue_migrate_mem_objects(queue, [memory], undefined)
            except cl.Error as error:
                queue.finish()  # a block that queued work uses isn't freed until then
                raise MemoryError(
                    f"{self.name} is out of memory: it can't give {nbytes:,} bytes, with "
                    f"{self.pool.in_use:,} in use"
                ) from error
        return Allocation(memory, next(self._serials))


def open_device(name: str) -> Device:
    return Device[Device.GPU] if name == f"{Device.GPU}:0" else OpenCl(name, find_hardware(name))
