"""Runs a routine on OpenCL. Its host part runs on the CPU, and asks for launches and copies."""

import ctypes
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.lib.array_utils import byte_bounds

from llgrad.engine import disk_cache
from llgrad.engine.buffer import Buffer, upload
from llgrad.engine.cache import LRUCache
from llgrad.engine.counters import counters
from llgrad.engine.device import Abandoned, Call, Device, RoutineResults, Runner
from llgrad.engine.events import observers, transfer
from llgrad.engine.memory import address_of
from llgrad.engine.native import keep_for_ever
from llgrad.ir.dtype import POINTER, UINT8
from llgrad.ir.index import evaluate
from llgrad.ir.shape import numel
from llgrad.lower.control.offload import Offloader, Request
from llgrad.lower.control.printer import format_routine
from llgrad.lower.control.procedures import step_routine
from llgrad.lower.control.routine import Routine
from llgrad.lower.procedure import ProcedureCall
from llgrad.opencl.driver import Queue
from llgrad.opencl.entries import word_setter
from llgrad.opencl.render import preamble
from llgrad.opencl.routine_text import LoopText
from llgrad.settings import settings

# A GPU takes longer to start many small groups than their items take for a few statements.
FEWEST_ITEMS, MOST_ITEMS = 64, 256
LAUNCH_ITEMS, LAUNCH_SCRATCH = 1 << 26, 1 << 27  # the most work-items and bytes of one launch
SMALL_BYTES = 1 << 14  # such a block is copied whole in about the time of one element
_EMPTY = 1  # the address of an ndarray with no elements, which is then no other's

_programs: LRUCache[tuple[str, str], Any] = LRUCache(256)


class DeviceRoutine:
    """A routine whose independent loops are kernels. Its pointer inputs are ndarrays or Buffers.

    Any number of threads may call it at once.
    """

    brief_call: Any = None

    def __init__(self, routine: Routine, device: Any, queue: Queue) -> None:
        self.device, self.queue, target = device, queue, device.renderer.target
        self._given, start = replace(routine, inputs=[*routine.inputs]), perf_counter()
        self.split = split = Offloader(routine, target.has_float64)
        self._written = {routine.inputs.index(x.pointer) for x in split.written if x.is_input}
        self.loops, planned = sorted(split.notes.values()), perf_counter()
        self.texts = [
            LoopText(f"loop{at}", x, routine.blocks, target) for at, x in enumerate(split.kernels)
        ]
        code = "\n".join([x.text for x in self.texts])
        self.source = "\n".join([*preamble(code), "", code])
        self._seconds = planned - start, perf_counter() - planned
        program = _load(self.source, device) if code else None
        with queue:
            self.kernels = [cl.Kernel(program, f"loop{at}") for at in range(len(self.texts))]
        largest = cl.kernel_work_group_info.WORK_GROUP_SIZE, device.renderer.context.devices[0]
        self.groups = [min(x.get_work_group_info(*largest), MOST_ITEMS) for x in self.kernels]
        self._host = Device[Device.CPU].link_routine(routine)
        self.name, self.addresses, self._host.loops = self._host.name, list[int](), self.loops

    def stages(self) -> list[tuple[str, float, str]]:
        texts, start = [format_routine(self._given), self._host.stages()[1][2]], perf_counter()
        texts += [self.source, self.device.renderer.assembly(self.source)]
        seconds = 0.0, *self._seconds, perf_counter() - start
        return list(zip(("routine", "plan", "render", "compile"), seconds, texts))

    def __call__(self, inputs: Sequence[Any], poll: Callable[[], object] | None) -> RoutineResults:
        call = _Invocation(self, poll)
        words = [call.enter(x, at in self._written) for at, x in enumerate(inputs)]
        _calls[id(call)] = call
        try:
            results = self._host([*words, _server(self.split.arity), id(call)], poll)
        except Abandoned:
            if not call.errors:
                raise
            raise call.errors.pop() from None
        finally:
            del _calls[id(call)]
            call.leave()
        found = {x: call.mirrors.get(x) for x in [results.outputs[k] for k in self.split.results]}
        stale = [(x, y.buffer) for x, y in found.items() if y and not (y.source or y.on_host)]
        return results._replace(resident=stale)


def link_loop_procedure(device: Any, call: ProcedureCall, step: Call) -> Runner:
    """A step of a schedule, as a routine whose inputs are the frame's blocks."""
    if (known := step.program.loaded.get(device.name)) is None:
        routine, sources, _ = step_routine(call, device.renderer.registers)
        known = step.program.loaded[device.name] = device.link_routine(routine), sources
    compiled, sources = known

    def run(blocks: list[Any], scalars: Sequence[int]) -> int:
        frame = [*blocks, *scalars]
        given = [frame[slot] for slot in step.slots]
        for memory, shape in dict(zip(call.memories, call.shapes)).items():
            size = evaluate(numel(shape), given)
            given[memory.arg.slot] = Buffer(device, memory.dtype, size, given[memory.arg.slot])
        compiled([given[x.arg.slot] for x in sources], None)
        return -1

    return run


def _load(source: str, device: Any) -> Any:
    key = f"{device.renderer.key}\n{source}"
    if (program := _programs.get((device.name, key))) is None:
        if settings.debug >= 3:
            print(source, file=sys.stderr)
        if (binary := disk_cache.load(key)) is None:
            disk_cache.store(key, binary := device.renderer.compile(source))
            counters.kernels_compiled += 1
        program = _programs[device.name, key] = device.renderer.load(binary)
    return program


class _Mirror:
    """A block's bytes on the host and on the device. At least one of the copies is up to date."""

    def __init__(self, device: Device, low: int, nbytes: int, source: Any = None) -> None:
        """`source` is the input's ndarray or Buffer, if the block is an input."""
        face = {"version": 3, "shape": (nbytes,), "typestr": "|u1", "data": (low, False)}
        self.host, self.low = np.asarray(SimpleNamespace(__array_interface__=face)), low
        self.source, self.is_written = [] if source is None else [source], source is None
        self.on_device = type(source) is Buffer
        self.on_host = not self.on_device
        self.buffer = source if self.on_device else Buffer(device, UINT8, nbytes)

    def _observed(self, kind: str) -> Any:
        return transfer(kind, self.buffer.device, len(self.host)) if observers else nullcontext()

    def fetch(self) -> None:
        """Bring the host's copy up to date."""
        if not self.on_host:
            gapped = [x for x in self.source if type(x) is not Buffer and x.nbytes < len(self.host)]
            host = np.empty_like(self.host) if gapped else self.host
            with self._observed("download"):
                self.buffer.device.copy_out(self.buffer.block, host)
            for x in gapped:  # what lies between its elements isn't the routine's to write
                x[...] = np.ndarray(x.shape, x.dtype, host, address_of(x) - self.low, x.strides)
        self.on_host = True

    def send(self) -> Any:
        """Bring the device's copy up to date, and return its `pyopencl.Buffer`."""
        block = self.buffer.allocate()
        if not self.on_device:
            with self._observed("upload"):
                self.buffer.device.copy_in(block, self.host)
        self.on_device = True
        return block.memory


class _Invocation:
    """One call of a `DeviceRoutine`: serves its host part's requests, and tracks its mirrors."""

    def __init__(self, routine: DeviceRoutine, poll: Callable[[], object] | None) -> None:
        self._routine, self._device, self._poll = routine, routine.device, poll
        self.mirrors: dict[int, _Mirror] = {}  # by the host's pointer
        self.errors: list[BaseException] = []
        self._shadows: list[Any] = []  # the host's memory for each Buffer
        self._status: Any = None

    def enter(self, value: Any, is_written: bool) -> Any:
        """Register an input, and return the word that the host part takes for it."""
        if type(value) is Buffer:
            self._shadows.append(np.empty(max(value.nbytes, 1), np.uint8))
            pointer = low = address_of(self._shadows[-1])
            end = low + value.nbytes
        elif isinstance(value, np.ndarray):
            pointer, (low, end) = address_of(value), byte_bounds(value)
            if not value.size:
                return _EMPTY
        else:
            return value
        if (other := self.mirrors.get(pointer)) is not None:  # no kernel writes to either
            if other.low != low:
                raise Abandoned
            end = max(end, low + len(other.host))
        mirror = self.mirrors[pointer] = _Mirror(self._device, low, end - low, value)
        mirror.is_written = is_written
        return pointer

    def leave(self) -> None:
        """Copy each written input back to where it came from."""
        for mirror in self.mirrors.values():
            if mirror.source and mirror.is_written:
                mirror.send() if mirror.buffer is mirror.source[0] else mirror.fetch()

    def serve(self, request: int, pointer: int, *words: int) -> None:
        if request == Request.LAUNCH:
            return self._launch(pointer, words)
        mirror = self.mirrors.get(pointer)
        if request == Request.NEW:
            if mirror is None or len(mirror.host) != words[0]:
                mirror = self.mirrors[pointer] = _Mirror(self._device, pointer, words[0])
            mirror.on_host, mirror.on_device = True, not words[1]
        elif mirror is not None and request == Request.FETCH:
            mirror.fetch()
            mirror.on_device &= not (words[0] and mirror.is_written)
        elif mirror is not None and words[1]:
            self._move(mirror, request == Request.READ, pointer - mirror.low + words[0], words[1])

    def _move(self, mirror: _Mirror, is_read: bool, offset: int, nbytes: int) -> None:
        """Keep the two copies in step when the host reads or writes one element."""
        if mirror.on_host if is_read else not mirror.on_device:
            return
        is_small, part = len(mirror.host) <= SMALL_BYTES, mirror.host[offset : offset + nbytes]
        if is_read and is_small:
            mirror.fetch()
        elif mirror.on_host and (is_small or mirror.buffer.block is None):
            mirror.on_device = False
        else:
            with self._routine.queue as queue:
                if is_read:
                    cl.enqueue_copy(queue, part, mirror.buffer.block.memory, src_offset=offset)
                else:
                    cl.enqueue_copy(queue, mirror.buffer.block.memory, part, dst_offset=offset)

    def _launch(self, number: int, words: Sequence[int]) -> None:
        routine = self._routine
        (nest, captured, written), text = routine.split.kernels[number], routine.texts[number]
        stops, kernel = words[: len(nest)], routine.kernels[number]
        if (total := stops[0] * math.prod(max(stop, 1) for stop in stops[1:])) <= 0:
            return
        if self._status is None:
            self._status = upload(np.zeros(1, np.int32), self._device).buffer
        status, given, changed = self._status.block.memory, list[Any](stops), []
        for value, word in zip(captured, words[len(nest) :]):
            if value.dtype != POINTER:
                given.append(word)
            elif (mirror := self.mirrors.get(word)) is None:
                if word != _EMPTY:  # it is memory that only the host has
                    raise Abandoned
                given += [status, 0]
            else:
                given += [mirror.send(), word - mirror.low]
                changed += [mirror] * (mirror.is_written and value in written)
        for mirror in changed:
            mirror.on_host = False
        most = min(total, LAUNCH_ITEMS, max(LAUNCH_SCRATCH // (text.scratch_bytes or 1), 1))
        nbytes = most * text.scratch_bytes
        scratch = Buffer(self._device, UINT8, nbytes) if nbytes else self._status
        group, set_word = routine.groups[number], word_setter(kernel)
        group = group if most >= self._device.target.capacity else min(group, FEWEST_ITEMS)
        for first in range(0, total, most):
            count = min(most, total - first)
            with routine.queue as queue:
                for at, x in enumerate([status, scratch.allocate().memory, first, count, *given]):
                    if type(x) is int:
                        set_word(at, x.to_bytes(8, sys.byteorder, signed=True))
                    else:
                        kernel.set_arg(at, x)
                everyone = -(-count // group) * group
                cl.enqueue_nd_range_kernel(queue, kernel, (everyone,), (group,))
                routine.queue.submit(1)
            counters.kernels_run += 1
            if text.reasons and (failed := self._status.numpy()[0]):
                raise Abandoned(text.reasons[failed - 1])
            if self._poll is not None:
                self._poll()


_calls: dict[int, _Invocation] = {}  # by id


def _serve(context: int, *words: int) -> int:
    call = _calls[context]
    try:
        call.serve(*words)
    except BaseException as error:
        call.errors.append(error)
    return len(call.errors)


@cache
def _server(arity: int) -> int | None:
    """The address of a C function that takes this many words."""
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arity))(_serve)
    keep_for_ever(function)
    return ctypes.cast(function, ctypes.c_void_p).value
