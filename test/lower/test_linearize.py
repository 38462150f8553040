"""Where values are placed, and what loops, masks and indices then do when they run."""

import mmap

import numpy as np
import pytest

from llgrad.ir.dtype import BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, VOID
from llgrad.ir.graph import toposort
from llgrad.ir.index import as_value, clamp, least, new_coordinate, new_size, nonnegative
from llgrad.ir.ops import Carry, Op, Scratch, Variable
from llgrad.ir.uop import UOp, const
from llgrad.lower.legalize import legalization
from llgrad.lower.linearize import Nest, linearize
from llgrad.lower.machine import TargetFeatures
from llgrad.system import system
from support.loop_programs import (
    CPUS,
    block,
    compiled,
    counter,
    load,
    loop,
    param,
    program,
    result,
    source,
    store,
    target_or_skip,
    when,
)  # fmt: skip

X, OUT = param(0, FLOAT32), param(1, FLOAT32)
N = new_size(2, 0, 1000)
ROW, COLUMN = counter(0, 4), counter(1, 8)


@pytest.fixture(params=CPUS)
def run(request):
    target = target_or_skip(request.param)
    return lambda root, *arguments: compiled(root, target)(*arguments)


def places(op, *statements):
    """For each step with this op, the path of nests that leads to it."""

    def walk(steps, path):
        for step in steps:
            if isinstance(step, Nest):
                yield from walk(step.entry, f"{path}/entry")
                yield from walk(step.body, f"{path}/{step.node.op.name.lower()}")
            elif step.op is op:
                yield path or "/"

    finished = legalization.rewrite(program(*statements), TargetFeatures())
    return list(walk(linearize(finished.src[0]), ""))


def root_of(index):
    return load(X, index).apply(Op.SQRT)


def lanes(*values, dtype=BOOL):
    return UOp(Op.LANES, dtype, (), values)


def rare(condition, x, y):
    return UOp(Op.RARE, x.dtype, (condition, x, y))


@pytest.mark.parametrize(("index", "place"), [(0, "/"), (ROW, "/for"), (ROW + COLUMN, "/for/for")])
def test_a_value_goes_to_the_outermost_scope_that_has_its_sources(index, place):
    inner = loop(COLUMN, 8, store(OUT, ROW * 8 + COLUMN, root_of(index)))
    assert places(Op.SQRT, loop(ROW, 4, inner)) == [place]


def test_the_invariant_part_of_an_address_hoists():
    inner = loop(COLUMN, 8, store(OUT, COLUMN + ROW * N + 3, const(0, FLOAT32)))
    assert places(Op.MUL, loop(ROW, 4, inner)) == ["/for"]
    assert places(Op.ADD, loop(ROW, 4, inner)) == ["/for/for"]


def test_a_load_stays_behind_the_guard_of_a_loop_that_may_be_empty():
    i = counter(0, N)
    assert places(Op.LOAD, loop(i, N, store(OUT, i, root_of(0)))) == ["/entry"]


def test_a_value_stays_in_its_branch_and_is_made_again():
    write = store(OUT, 0, root_of(0))
    assert places(Op.SQRT, when(nonnegative(N - 5), write), write) == ["/if", "/"]
    lazy = rare(load(X, 1) > 0, root_of(0), load(X, 1))
    assert places(Op.SQRT, store(OUT, 1, lazy), write) == ["/rare", "/"]


def test_a_branch_reuses_a_copy_that_was_hoisted_above_it():
    write = store(OUT, ROW, root_of(0))
    assert places(Op.SQRT, loop(ROW, 4, when(nonnegative(ROW - 2), write), write)) == ["/"]


def test_a_pinned_load_stays_and_statements_repeat():
    pinned = load(X, 0, pin=1)
    write = store(X, 0, pinned + 1)
    assert places(Op.LOAD, loop(ROW, 4, pinned, write, write)) == ["/for"]
    assert places(Op.STORE, loop(ROW, 4, pinned, write, write)) == ["/for", "/for"]


def test_a_listed_value_is_read_before_a_later_store(run):
    x = np.array([1, 2], np.float32)
    run(program(load(X, 0), store(X, 0, load(X, 1)), store(X, 1, load(X, 0))), x)
    assert x.tolist() == [2, 1]


def test_a_long_chain_needs_no_recursion():
    value = load(X, 0)
    for _ in range(3000):
        value = value.apply(Op.SQRT)
    assert len(places(Op.SQRT, store(OUT, 0, value))) == 3000


@pytest.mark.parametrize("n", [0, 8, 24])
def test_carries(run, n):
    i = counter(0, N)
    total = UOp(Op.CARRY, FLOAT32, (), Carry(0, (8,)))
    trips = UOp(Op.CARRY, FLOAT32, (), Carry(1, ()))
    firsts, nexts = [const(5, FLOAT32)] * 2, [total + load(X, i, 8) * trips, trips + 1]
    summing = loop(i, N, step=8, carries=[total, trips], firsts=firsts, nexts=nexts)
    lazy = rare(result(summing) > 0, result(summing) + result(summing, 1), load(X, 0))
    x, out = np.arange(24, dtype=np.float32), np.zeros(8, np.float32)
    run(program(summing, store(OUT, 0, lazy, 8)), x, out, n)
    weights = np.arange(5, 5 + n // 8)
    np.testing.assert_array_equal(out, 5 + weights @ x[:n].reshape(-1, 8) + 5 + n // 8)


def test_tasks_scratch_and_streaming(run):
    task, memory = new_coordinate("task", 3), UOp(Op.SCRATCH, FLOAT32, (), Scratch(64, 4))
    staged = load(memory, 0, 4, pin=1)
    backwards = UOp(Op.SHUFFLE, FLOAT32, (staged,), (3, 2, 1, 0))
    steps = [
        UOp(Op.PREFETCH, VOID, (X, task * 2**40), 2),
        store(memory, 0, load(X, task * 4, 4), 4),
    ]
    steps += [staged, store(OUT, task * 4, backwards, 4, streaming=True)]
    x, out = np.arange(12, dtype=np.float32), np.zeros(12, np.float32)
    run(program(*steps, tasks=3), x, out)
    np.testing.assert_array_equal(out, x.reshape(3, 4)[:, ::-1].ravel())


@pytest.mark.parametrize("dtype", [BOOL, INT8, FLOAT16, FLOAT64], ids=str)
def test_a_variable_is_in_the_low_bytes_of_its_word(run, dtype):
    value, out = np.array([-3]).astype(dtype), np.zeros(4, dtype)
    word = int.from_bytes(value.tobytes().ljust(8, b"\x55"), "little")
    run(program(store(param(0, dtype), 0, UOp(Op.VAR, dtype, (), Variable(1)), 4)), out, word)
    np.testing.assert_array_equal(out, value.repeat(4))


def before_a_hole(values):
    """A copy of `values`, just before a page that can't be touched."""
    pages = np.frombuffer(system.map_pages(2 * mmap.PAGESIZE), np.uint8)
    system.guard_page(pages.ctypes.data + mmap.PAGESIZE)
    array = pages[mmap.PAGESIZE - values.nbytes : mmap.PAGESIZE].view(values.dtype)
    array[:] = values
    return array


@pytest.mark.parametrize("dtype", [BOOL, FLOAT16, FLOAT32, INT64], ids=str)
@pytest.mark.parametrize("kind", ["prefix", "holes", "varying", "guarded", "gather"])
def test_masked_lanes_touch_nothing(run, dtype, kind):
    steps = lanes(*range(8), dtype=INT32)
    active = [k < 7 and (kind != "holes" or k != 2) for k in range(8)]
    mask = lanes(*active) if kind in ("prefix", "holes") else steps < N.cast(INT32)
    mask = mask & nonnegative(N - 7) if kind == "guarded" else mask
    index = steps if kind == "gather" else 0
    value = load(param(0, dtype), index, 8, mask)
    x = before_a_hole(np.arange(1, 8).astype(dtype))
    out, whole = before_a_hole(np.zeros(7, dtype)), np.ones(8, dtype)
    writes = store(param(1, dtype), index, value, 8, mask), store(param(3, dtype), 0, value, 8)
    run(program(*writes), x, out, 7, whole)
    expected = (np.arange(1, 9) * active).astype(dtype)
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(out, expected[:7])


@pytest.mark.parametrize("count", [1, 8])
def test_a_false_scalar_mask_touches_nothing(run, count):
    never, out = nonnegative(N - 1), np.ones(count, np.float32)
    value = load(X, 0, count, never)
    run(program(store(OUT, 0, value, count), store(X, 0, value, count, never)), 0, out, 0)
    assert not out.any()


def test_the_last_lane_of_a_scatter_wins(run):
    out = np.zeros(3, np.float32)
    scatter = store(OUT, lanes(1, 0, 1, 1, dtype=INT64), load(X, 0, 4), 4)
    run(program(scatter), np.arange(1, 5, dtype=np.float32), out)
    assert out.tolist() == [2, 4, 0]


def test_index_arithmetic(run):
    i, n = counter(0, 50), new_size(2, 2, 1000)
    formulas = [
        lambda i, n, _: (i - 20) // 3 + (i - 20) % 8 * 100,
        lambda i, n, _: (7 - i) // n + (7 - i) % n * 100,
        lambda i, n, _: i // n * 3 - i % n * i + i % 7 - 2**40,
        lambda i, n, lesser: lesser(i * 2, n + 9),
    ]
    values = [as_value(formula(i, n, least)) for formula in formulas]
    values.append(as_value(clamp(load(param(0, INT64), i), n)))
    writes = [store(param(1, INT64), i + 50 * k, value) for k, value in enumerate(values)]
    x, out = np.arange(-25, 25), np.zeros((5, 50), np.int64)
    run(program(loop(i, 50, block(*writes))), x, out, 6)
    expected = [formula(np.arange(50), 6, np.minimum) for formula in formulas]
    np.testing.assert_array_equal(out, [*expected, x.clip(0, 5)])


@pytest.mark.parametrize(("stride", "dtype"), [(1000, INT32), (2**30, INT64)])
def test_indices_are_narrow_only_where_bounds_allow(stride, dtype):
    root = program(loop(ROW, 4, store(OUT, ROW * stride, const(0, FLOAT32))))
    finished = legalization.rewrite(root, TargetFeatures(narrow_indices=True))
    assert [node.dtype for node in toposort(finished) if node.op is Op.MUL] == [dtype]


def test_unrolled_copies_share_a_lazy_branch():
    writes = [store(OUT, 8 * k, load(X, 8 * k, 8).apply(Op.SIN), 8) for k in range(4)]
    assert source(program(*writes), target_or_skip("native")).count("define private") == 1
