"""Builds loop-stage programs by hand, and runs them."""

import ctypes

import numpy as np
import pytest

from llgrad.ir.dtype import VOID
from llgrad.ir.index import as_index, high, low, new_counter, new_size
from llgrad.ir.ops import Grid, MemoryAccess, Op, Param, Workspace
from llgrad.ir.uop import TRUE, UOp
from llgrad.ir.verify import verify_loops
from llgrad.llvm import loader
from llgrad.llvm.passes import finish
from llgrad.llvm.render import render
from llgrad.llvm.target import describe_target

CPUS = ("native", "haswell", "x86-64")
Phase = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


def target_or_skip(cpu):
    try:
        return describe_target(cpu)
    except ValueError as error:
        pytest.skip(str(error))


def param(slot, dtype):
    return UOp(Op.PARAM, np.dtype(dtype), (), Param(slot))


def _index(index):
    return as_index(index) if isinstance(index, int) else index


def load(memory, index, lanes=1, mask=TRUE, pin=0):
    return UOp(Op.LOAD, memory.dtype, (memory, _index(index), mask), MemoryAccess(lanes, pin))


def store(memory, index, value, lanes=1, mask=TRUE, streaming=False):
    return UOp(
        Op.STORE, VOID, (memory, _index(index), mask, value), MemoryAccess(lanes, 0, streaming)
    )


def block(*statements):
    return UOp(Op.BLOCK, VOID, statements)


def when(condition, *statements):
    return UOp(Op.IF, VOID, (condition, block(*statements)))


def counter(number, stop, start=0):
    return new_counter(number, low(start), high(stop) - 1)


def loop(variable, stop, *statements, start=0, step=1, carries=(), firsts=(), nexts=()):
    src = (variable, as_index(start), as_index(stop), block(*statements))
    return UOp(Op.FOR, VOID, (*src, *carries, *firsts, *nexts), step)


def result(finished, which=0):
    return UOp(Op.RESULT, finished.src[4 + which].dtype, (finished,), which)


def program(*statements, tasks=1):
    phase = UOp(Op.PHASE, VOID, (block(*statements),), Grid(tasks))
    return UOp(Op.PROGRAM, VOID, (phase,), Workspace())


def source(root, target):
    verify_loops(root)
    return render(finish(root, target), target)


def compiled(root, target):
    """A function of arrays, for PARAMs, and of integers, for the bits of other slots."""
    library = loader.load(loader.compile_object(source(root, target), target), target)
    scratch = np.zeros(4096, np.uint8)

    def run(*arguments):
        words = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
        packed = np.array(words, np.uint64)
        aligned = scratch.ctypes.data + -scratch.ctypes.data % 64
        Phase(library.address("phase0"))(packed.ctypes.data, 0, root.src[0].arg.tasks, aligned, 0)

    return run


def map_program(function, dtypes, lanes):
    """Stores each of `function`'s values. The slots are a length, the inputs and the outputs."""
    length = new_size(0, 1, 2**40)
    i = counter(0, length)
    values = function(*[load(param(1 + k, dtype), i, lanes) for k, dtype in enumerate(dtypes)])
    first = 1 + len(dtypes)
    stores = [store(param(first + k, x.dtype), i, x, lanes) for k, x in enumerate(values)]
    return program(loop(i, length, *stores, step=lanes)), [x.dtype for x in values]


def mapper(function, dtypes, target, lanes=8):
    """Compiles a function from values to a list of values, to be applied to whole arrays."""
    root, results = map_program(function, dtypes, lanes)
    run = compiled(root, target)

    def apply(*arrays):
        count = len(arrays[0])
        padded = count + -count % lanes
        outputs = [np.empty(padded, dtype) for dtype in results]
        run(padded, *[np.resize(array, padded) for array in arrays], *outputs)
        return [output[:count] for output in outputs]

    return apply
