"""Other processors, tunings and memory for the CPU to be tested with."""

import contextlib
import mmap
from dataclasses import replace
from random import Random

import numpy as np

from llgrad.engine.memory import MemoryPool
from llgrad.llvm.device import Cpu
from llgrad.llvm.memory import ALIGNMENT, HostBlock
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import CPUTarget, describe_target
from llgrad.system import system

__all__ = ["TUNING", "vary"]

TUNING = {
    "llgrad.llvm.plans.TASK_COST": (16, 128, 1024),
    "llgrad.llvm.plans.MAX_TASKS": (64,),
    "llgrad.llvm.plans.SUM_BLOCK": (64, 128),
    "llgrad.llvm.plans.STREAMED_BYTES": (0,),
    "llgrad.llvm.plans.DEPTH_PER_ROW": (2,),
    "llgrad.llvm.plans.STRIP_ROWS": (2, 4),
    "llgrad.llvm.plans.SQUARE": (64, 256),
    "llgrad.lower.cpu.sort.TASK_RECORDS": (16, 64),
    "llgrad.lower.cpu.sort.SCRATCH_RECORDS": (0,),
    "llgrad.lower.cpu.merging.TILE_LEVELS": (1, 2),
    "llgrad.lower.cpu.selection.SAMPLED_BITS": (2,),
    "llgrad.llvm.nests.WORTH_UNROLLING": (0,),
    "llgrad.llvm.nests.REPEATS": (2,),
    "llgrad.llvm.nests.LONGEST_SUM": (4, 16),
    "llgrad.llvm.blocking.DEEPEST_BLOCK": (8, 32),
    "llgrad.llvm.blocking.FEW_ROWS": (0, 4),
    "llgrad.llvm.blocking.HELD_SUMS_BYTES": (4096,),
    "llgrad.llvm.blocking.TASK_CYCLES": (0, 20),
    "llgrad.llvm.blocking.LAUNCH_CYCLES": (0,),
    "llgrad.llvm.contractions.FAR_LEFT": (0,),
    "llgrad.llvm.winograd.DIRECT_CYCLES": (1 << 30,),
    "llgrad.llvm.winograd.MOST_TILES": (2, 9),
    "llgrad.ops.convolution.WINOGRAD_CHANNELS": (2,),
    "llgrad.llvm.attention.KEY_BLOCK": (4, 16),
    "llgrad.llvm.routines.statements.TASK_CYCLES": (1, 50),
    "llgrad.llvm.routines.statements.POLL_STATEMENTS": (100,),
}
THREADS = (1, 2, 3, 5)
POISON = 0xF5  # in fresh memory: a huge negative number in every float type

_WORD = 8  # the alignment of memory that another library lends


def vary(device: Cpu, random: Random | None) -> None:
    """Put a device's buffers against guard pages. With `random`, also change its processor."""
    alignment, at_start = _WORD, False
    if random is not None:
        compiled = random.choice(_runnable(device.target))
        planned = replace(
            compiled,
            l1_bytes=random.choice([1 << 10, compiled.l1_bytes]),
            l2_bytes=random.choice([2 << 10, 16 << 10, compiled.l2_bytes]),
            l3_bytes=random.choice([1 << 10, compiled.l3_bytes]),
            threads=random.choice([*THREADS, 16]),
        )
        if planned.vector_bytes > 16 and random.random() < 0.5:
            # LLVM splits vectors that are too wide, so any host can run AVX-512's plans.
            planned = replace(
                planned, vector_bytes=64, vector_registers=32, has_mask_registers=True
            )
        streams = planned.has_streaming_stores and planned.l3_bytes < compiled.l3_bytes
        planned = replace(planned, has_streaming_stores=streams)
        threads = random.choice(THREADS)
        if planned.threads > 1:  # a procedure's plan has memory for no more than that
            threads = min(threads, planned.threads)
        device.target = replace(device.target, threads=threads)
        device.renderer = LlvmRenderer(planned)
        # The loader keeps a machine for each target that it sees.
        device.renderer.compile = LlvmRenderer(compiled).compile  # type: ignore[method-assign]
        alignment = ALIGNMENT if streams else _WORD
        at_start = random.random() < 0.25
    device.pool = _GuardedPool(alignment, at_start)


def _runnable(host: CPUTarget) -> list[CPUTarget]:
    targets = [host, host]
    for name in ("x86-64", "x86-64-v3"):
        with contextlib.suppress(ValueError):
            targets.append(describe_target(name))
    return targets


class _GuardedPool(MemoryPool[HostBlock]):
    """Each block lies between two pages that fault, and touches one of them. None is reused."""

    def __init__(self, alignment: int, at_start: bool) -> None:
        super().__init__(self._map, 0)
        self._alignment, self._at_start = alignment, at_start

    def take(self, nbytes: int) -> HostBlock:
        alignment = ALIGNMENT if nbytes >= 1 << 20 else self._alignment
        return self._map(max(-(-nbytes // alignment), 1) * alignment)

    def give(self, block: HostBlock, nbytes: int) -> None:
        """The block is unmapped when nothing holds it."""

    def _map(self, nbytes: int) -> HostBlock:
        page = mmap.PAGESIZE
        end = page + -(-nbytes // page) * page
        memory = np.frombuffer(system.map_pages(end + page), np.uint8)
        memory[page:end] = POISON
        for offset in (0, end):
            system.guard_page(memory.ctypes.data + offset)
        start = page if self._at_start else end - nbytes
        return HostBlock(memory[start : start + nbytes], nbytes, 1)
