"""Runs a sequence of kernels in one native call, on a pool of native threads.

A kernel is `void kernel(ptr args, i64 begin, i64 end, ptr scratch, i64 ended)`, and runs tasks
[begin, end). `args` is an array of 64-bit words. `scratch` is aligned memory that no other
thread uses during the call. Unless `ended` is 0, scratch is as this launch's task `ended - 1` left
it. The native halves of this module are sequence.ll and pool.ll.
"""

import ctypes
import struct
import threading
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from string import Template
from typing import NamedTuple

from llgrad.engine.native import keep_for_ever
from llgrad.llvm.loader import Library, cached_object, compile_unoptimized, load
from llgrad.llvm.memory import HUGE_PAGE, allocate
from llgrad.llvm.target import CPUTarget
from llgrad.system import system

__all__ = ["MAX_ARGUMENTS", "PoolLaunch", "Sequence", "StopUnless", "Word"]

MAX_ARGUMENTS = 256

# How long an idle worker spins before it sleeps. Longer bridges more of the Python that runs
# between two kernels; shorter wastes less processor time after the last one.
SPIN_NANOSECONDS = 500_000
# Yielding is a system call: more often notices work later, less often starves a thread that
# shares the core.
SPINS_PER_YIELD = 256
SPINS_PER_IDLE = 1 << 18  # some 10 ms, after which a routine that waits looks for signals
# How many sleepers each thread wakes. More delay its own tasks; fewer make a deeper tree.
WAKE_FAN_OUT = 4
# Beyond this many tasks a thread, neighbours are claimed together. More balance the load
# better; fewer cost less in claims.
CHUNKS_PER_THREAD = 256

_PAGE = 4096  # scratch areas are whole pages apart, so that no prefetch takes a neighbour's line
_SCATTERED_SCRATCH = 64 << 10  # bytes, up to which that doesn't matter
_POOL_BYTES, _THREAD_BYTES, _LINE = 512, 640, 128  # %Pool and %Thread in pool.ll
_CALL_WORDS = 5  # the fields of %Call before the frame


class Word(NamedTuple):
    """The 64-bit value `frame[slot] + offset`. Slot 0 always holds 0, for constants."""

    slot: int
    offset: int


class PoolLaunch(NamedTuple):
    """Run tasks [0, tasks) of the kernel at `address`, and wait for them all."""

    address: int
    tasks: Word
    args: tuple[Word, ...]


class StopUnless(NamedTuple):
    """Stop the sequence if the byte at the address `flag` is 0."""

    flag: Word


class Sequence:
    """Steps that run in order. It keeps `code` alive, since the steps hold only addresses."""

    def __init__(
        self,
        steps: Iterable[PoolLaunch | StopUnless],
        scratch_bytes: int,
        target: CPUTarget,
        code: Iterable[Library] = (),
    ) -> None:
        steps, self._code = tuple(steps), tuple(code)
        self._table, self._slots = _encode(steps)
        self._table_address = self._table.buffer_info()[0]
        self._scratch_bytes = scratch_bytes
        self._pool = _pool(target) if any(map(_may_be_parallel, steps)) else _NO_POOL
        self._runner = _Runner(native_function("sequence.ll", "run_sequence", target))
        self._packers: dict[int, Callable[..., bytes]] = {}  # by the frame's length

    def run(self, frame: list[int]) -> int:
        """Run the steps without the GIL. Returns -1, or the index of the step whose check failed.

        Any number of threads may call this at once. A launch that finds the workers busy runs
        on its caller.
        """
        # These references keep the memory alive if another thread replaces it meanwhile.
        pool, own, shared = self._pool, _caller.scratch, self._pool.scratch
        if own.stride < self._scratch_bytes:
            own = _caller.scratch = _Scratch(self._scratch_bytes, 1)
        if shared.stride < self._scratch_bytes:
            shared = pool.scratch = _Scratch(self._scratch_bytes, pool.workers)
        pack = self._packers.get(len(frame)) or self._new_packer(len(frame))
        call = pack(
            self._table_address, pool.address, own.address, shared.address, shared.stride, *frame
        )
        result: int = self._runner(call)
        return result

    def call_header(self) -> tuple[list[int], int, int]:
        """A call's words before the frame, with no scratch yet; one area's bytes; the workers."""
        stride = -(-self._scratch_bytes // _PAGE) * _PAGE
        return [self._table_address, self._pool.address, 0, 0, stride], stride, self._pool.workers

    def _new_packer(self, length: int) -> Callable[..., bytes]:
        if length < self._slots:
            raise ValueError(f"the steps use {self._slots} slots, but the frame has {length}")
        return self._packers.setdefault(length, struct.Struct(f"{_CALL_WORDS + length}Q").pack)


_Runner = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)


def _may_be_parallel(step: PoolLaunch | StopUnless) -> bool:
    return isinstance(step, PoolLaunch) and (step.tasks.slot != 0 or step.tasks.offset > 1)


def _encode(steps: tuple[PoolLaunch | StopUnless, ...]) -> tuple["array[int]", int]:
    """The table that sequence.ll reads, and the number of frame slots that it uses."""
    table, slots = [len(steps)], 0
    for step in steps:
        address, operand, args = (0, step.flag, ()) if isinstance(step, StopUnless) else step
        if len(args) > MAX_ARGUMENTS:
            raise ValueError(f"a kernel takes at most {MAX_ARGUMENTS} arguments, not {len(args)}")
        table += (address, *operand, len(args))
        for word in args:
            table += word
        for slot, _ in (operand, *args):
            if slot < 0:
                raise ValueError(f"a frame has no slot {slot}")
            slots = max(slots, slot + 1)
    return array("Q", [word % (1 << 64) for word in table]), slots


class _Scratch:
    """`count` scratch areas of at least `nbytes` bytes, `stride` bytes apart."""

    __slots__ = ("address", "block", "stride")

    def __init__(self, nbytes: int, count: int) -> None:
        self.stride = -(-nbytes // _PAGE) * _PAGE
        # Small pages lie anywhere, so a panel on them would crowd some of a cache's sets.
        least = HUGE_PAGE if self.stride > _SCATTERED_SCRATCH and count else 0
        self.block = allocate(max(self.stride * count, least))
        self.address = self.block.address


class _Caller(threading.local):
    """Each Python thread has one scratch area for all sequences, so that it stays in cache."""

    scratch = _Scratch(0, 0)


class _Pool:
    """The memory of a native pool. The first launch that needs a worker starts it."""

    def __init__(self, threads: int, launch: int) -> None:
        self.workers = threads - 1
        self.scratch = _Scratch(0, 0)
        self.address = 0
        if self.workers:
            block = allocate(_LINE + _POOL_BYTES + threads * _THREAD_BYTES)
            skip = -block.address % _LINE
            self.address = block.address + skip
            self._words = block.bytes[skip:].view("uint64")
            self._header = (launch, threads, *system.placement_functions())
            self._reset()
            keep_for_ever(self)  # workers are never joined
            system.at_fork(after_in_child=self._reset)  # a child inherits no workers

    def _reset(self) -> None:
        self._words[:] = 0
        self._words[: len(self._header)] = self._header


def pool_address(target: CPUTarget) -> int:
    """For code that launches its own tasks, as sequence.ll does. 0 if there are no workers."""
    return _pool(target).address


def _pool(target: CPUTarget) -> _Pool:
    if target.threads == 1:
        return _NO_POOL
    if target.threads not in _pools:
        launch = native_function(
            "pool.ll",
            "try_launch",
            target,
            system.thread_functions(),
            SPIN_HINT=target.spin_hint,
            CODE_BARRIER=target.code_barrier,
            SPIN_NANOSECONDS=SPIN_NANOSECONDS,
            SPINS_PER_YIELD=SPINS_PER_YIELD,
            SPINS_PER_IDLE=SPINS_PER_IDLE,
            WAKE_FAN_OUT=WAKE_FAN_OUT,
            CHUNKS_PER_THREAD=CHUNKS_PER_THREAD,
        )
        _pools.setdefault(target.threads, _Pool(target.threads, launch))
    return _pools[target.threads]


def native_function(
    file: str, name: str, target: CPUTarget, appendix: str = "", /, **constants: object
) -> int:
    """The address of a function in one of this package's IR files. Any target's copy will do."""
    if name not in _functions:
        template = Template(Path(__file__).with_name(file).read_text(encoding="utf-8"))
        source = template.substitute(constants, MAX_ARGUMENTS=MAX_ARGUMENTS) + appendix
        library = load(cached_object(source, target, compile_unoptimized), target)
        keep_for_ever(library)
        _functions.setdefault(name, library.address(name))
    return _functions[name]


_NO_POOL = _Pool(1, 0)
_caller = _Caller()
_pools: dict[int, _Pool] = {}  # by the number of threads
_functions: dict[str, int] = {}
