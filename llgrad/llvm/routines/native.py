"""A compiled routine, and the host's half of a call: memory, launches and signal handlers."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.buffer import Buffer
from llgrad.engine.cache import LRUCache
from llgrad.engine.counters import counters
from llgrad.engine.device import Abandoned, Device, RoutineResults
from llgrad.engine.events import observers, report
from llgrad.engine.memory import address_of
from llgrad.engine.native import keep_for_ever
from llgrad.engine.signals import entered_without_signals, run_handlers
from llgrad.ir.dtype import POINTER, UINT8
from llgrad.ir.uop import UOp
from llgrad.llvm import loader, pool
from llgrad.llvm.routines.statements import HAS_RAISED, HEADER_WORDS, POLLS, STATUS, RoutineText
from llgrad.llvm.target import CPUTarget
from llgrad.lower.control.plans import Processor, plan
from llgrad.lower.control.printer import format_routine
from llgrad.lower.control.routine import OUT_OF_MEMORY, POOLED_BYTES, Launch, Routine
from llgrad.lower.work import Work
from llgrad.settings import settings

_HOST_ERROR = -1  # a status
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_Host = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 2, *[ctypes.c_int64] * 2)
_Record = ctypes.c_int64 * 2

_libraries: LRUCache[str, loader.Library] = LRUCache(256)  # by source


class NativeRoutine:
    """A compiled and loaded routine. Any number of threads may call it at once."""

    def __init__(self, routine: Routine, device: Device, target: CPUTarget) -> None:
        self._forms, self._target, start = (replace(routine), routine), target, perf_counter()
        self.loops = plan(routine, Processor(target.vector_bytes, target.threads))
        planned, places = perf_counter(), [(os.path.basename(x.file), x.line) for x in self.loops]
        self.name = "loop at {}:{}".format(*places[0]) if places else "branches"
        if settings.debug >= 2:
            print(format_routine(routine), file=sys.stderr)
        text = RoutineText(routine, target)
        self.source, self._reasons, self._launches = text.text, text.reasons, text.launches
        self._new_frame = ctypes.c_int64 * text.words
        self._seconds = planned - start, perf_counter() - planned
        self._library, self._device = _load(self.name, text.text, target), device
        self._entry = _Entry(self._library.address("routine"))
        self._pool = pool.pool_address(target) if text.functions[1:] else 0
        self.addresses = [at for at, x in enumerate(routine.inputs) if x.dtype == POINTER]
        self._pack = struct.Struct(f"={HEADER_WORDS}Q{_format(routine.inputs)}").pack_into
        self._unpack = struct.Struct(f"={_format(routine.outputs)}").unpack_from
        self._first_output = 8 * (HEADER_WORDS + len(routine.inputs))
        self.brief_call = None if text.needs_host else self._brief_call

    def __call__(self, inputs: Sequence[Any], poll: Callable[[], object] | None) -> RoutineResults:
        frame = self._new_frame()
        address, call = (
            ctypes.addressof(frame),
            _RoutineCall(frame, self._device, poll, self._launches),
        )
        self._pack(frame, 0, 0, _HOST, poll is not None, self._pool, *inputs)
        _calls[address], start = call, perf_counter() if observers else 0
        try:
            self._entry(address)
        finally:
            del _calls[address]
        counters.kernels_run += 1
        if start:
            seconds = perf_counter() - start
            report("routine", self.name, self._device.name, start, seconds, Work(), *self.loops)
        if call.errors:
            raise call.errors.pop()
        if status := frame[STATUS]:
            reason = self._reasons[status - 1]
            raise MemoryError(reason[0]) if reason[0] == OUT_OF_MEMORY else Abandoned(reason)
        return RoutineResults(self._unpack(frame, self._first_output), call.memory)

    def _brief_call(self, *inputs: Any) -> tuple[Any, ...] | None:
        frame = self._new_frame()
        self._pack(frame, 0, 0, _LISTENER, 1, self._pool, *inputs)
        self._entry(frame)
        if not frame[STATUS]:
            return self._unpack(frame, self._first_output)
        if (address := ctypes.addressof(frame)) in _raised:
            raise _raised.pop(address)
        return None

    def stages(self) -> list[tuple[str, float, str]]:
        texts, start = [*map(format_routine, self._forms), self.source], perf_counter()
        texts.append(loader.assembly(self.source, self._target, with_optimizer=True))
        seconds = 0.0, *self._seconds, perf_counter() - start
        return list(zip(("routine", "plan", "render", "compile"), seconds, texts))


def _format(values: list[UOp]) -> str:
    """The `struct` format of some values, each in the low bytes of a word."""
    codes = ["Q" if x.dtype == POINTER else x.dtype.char.translate(_SIZED) for x in values]
    return "".join([f"{code}{8 - struct.calcsize(f'={code}')}x" for code in codes])


_SIZED = str.maketrans("lL", "qQ" if np.dtype("l").itemsize == 8 else "iI")


def _load(name: str, source: str, target: CPUTarget) -> loader.Library:
    key = f"{loader.object_key(target)}\n{source}"
    if (library := _libraries.get(key)) is None:
        if settings.debug >= 3:
            print(source, file=sys.stderr)
        code = loader.cached_object(source, target, partial(_compile, name))
        library = _libraries[key] = loader.load(code, target)
    return library


def _compile(name: str, source: str, target: CPUTarget) -> bytes:
    start, code = perf_counter(), loader.compile_with_optimizer(source, target)
    counters.kernels_compiled += 1
    report("compile", name, "", start, perf_counter() - start, Work())
    if settings.debug >= 4:
        print(loader.assembly(source, target, with_optimizer=True), file=sys.stderr)
    return code


class _Lent:
    """The base of an ndarray over a pooled buffer."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, memory = buffer, buffer.device.host_view(buffer.allocate())
        self.__array_interface__ = memory[: buffer.nbytes].__array_interface__  # type: ignore[index]


class _RoutineCall:
    __slots__ = ("_device", "_launches", "_poll", "_thread", "errors", "frame", "memory")

    def __init__(
        self, frame: Any, device: Device, poll: Callable[[], object] | None, launches: list[Launch]
    ) -> None:
        self._launches = launches
        self.frame, self._device, self._poll, self._thread = frame, device, poll, get_ident()
        self.memory: dict[int, NDArray[np.uint8]] = {}  # by its address
        self.errors: list[BaseException] = []

    def poll(self) -> None:
        if self._poll is not None and get_ident() == self._thread and self._poll():
            self.frame[POLLS] = HAS_RAISED

    def launch(self, number: int, words: int) -> None:
        self._launches[number].function(words)
        self.poll()

    def grow(self, record: Any, nbytes: int, keeps: bool) -> None:
        old = self.memory.pop(record[0], None)
        size = max(nbytes, 2 * record[1], 256 * keeps)
        if size < POOLED_BYTES:
            new = np.empty(size, np.uint8)
        else:
            new = np.asarray(_Lent(Buffer(self._device, UINT8, size)))
        if keeps and old is not None:
            new[: len(old)] = old
        record[:] = address_of(new), size
        self.memory[record[0]] = new


_calls: dict[int, _RoutineCall] = {}  # by the address of the frame


def _serve(frame: int, record: int, nbytes: int, keeps: int) -> None:
    call = _calls[frame]
    try:
        if not record:
            call.poll()
        elif nbytes < 0:
            call.launch(-1 - nbytes, record)
        else:
            call.grow(_Record.from_address(record), nbytes, bool(keeps))
    except BaseException as error:
        call.errors.append(error)
        call.frame[STATUS] = _HOST_ERROR


_raised: dict[int, BaseException] = {}  # by the address of a brief call's frame


@entered_without_signals
def _listen(frame: int, *_: int) -> None:
    """The host's callback for a routine that needs it only to run signal handlers."""
    try:
        run_handlers()
    except BaseException as error:
        _raised[frame] = error
        _Record.from_address(frame)[STATUS] = _HOST_ERROR


def _address(host: Callable[..., None]) -> int | None:
    keep_for_ever(native := _Host(host))
    return ctypes.cast(native, ctypes.c_void_p).value


_HOST, _LISTENER = _address(_serve), _address(_listen)
