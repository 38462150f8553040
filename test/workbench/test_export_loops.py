"""`export` of loops, branches and writes to arguments, checked against the plain function."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llgrad import Tensor, export, jit, nn, no_grad
from llgrad.llvm.standalone import BAD_INDEX, BAD_SIZE
from test.workbench.test_export import floats, guarded, needs_gcc, x86_only

pytestmark = needs_gcc


def agrees(native, function, arrays, *sizes):
    """On the results, and on what the arrays hold afterwards."""
    ours, theirs = [guarded(x) for x in arrays], [x.copy() for x in arrays]
    results = function(*theirs)
    results = () if results is None else results if isinstance(results, tuple) else (results,)
    outputs = [guarded(np.zeros(np.shape(y), np.asarray(y).dtype)) for y in results]
    assert native(*ours, *outputs, *sizes) == 0
    for found, wanted in zip([*ours, *outputs], [*theirs, *results]):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)


def time_warp(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(len(a)):
        for j in range(len(b)):
            cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[-1, -1], cost[1:].T


def test_loops_take_any_size_on_any_number_of_threads(exported, tmp_path):
    native = exported(time_warp, floats(20), floats(20), name="routine", sizes=[{0: "n"}, {0: "m"}])
    assert "double *output1, /* float64[m + 1, n] */" in (tmp_path / "routine.h").read_text()
    with ThreadPoolExecutor(3) as threads:
        check = lambda n, m: agrees(native, time_warp, [floats(n), floats(m)], n, m)
        list(threads.map(check, (1, 37, 90), (1, 5, 70)))
    assert native(*[floats(1)] * 4, 0, 1) == native(*[floats(1)] * 4, 1, -1) == BAD_SIZE


def test_loops_over_tensors_are_exported(exported, tmp_path):
    layer = nn.Linear(4, 4)

    def settled(xs, h):
        for x in xs:
            h = (layer(h) + x).tanh()
        while h.abs().max() > 0.01:
            h = h / 2
        xs[0] = h
        return h, h.sum()

    def on_arrays(xs, h):
        results = settled(tensor := Tensor(xs), Tensor(h))
        xs[:] = tensor.numpy()
        return tuple([x.numpy() for x in results])

    examples = [Tensor(floats(*shape).astype(np.float32)) for shape in ((20, 4), (4,))]
    native = exported(settled, *examples, sizes=[{0: "n"}, None])
    for n in (1, 45):
        with no_grad():
            agrees(native, on_arrays, [floats(*x).astype(np.float32) for x in ((n, 4), (4,))], n)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if x.shape[0] > 10 else -x,
        lambda x: x * x.shape[0] ** 0.5,
        lambda x: x * (x.shape[0] in {3, 4}),
        lambda x: x / np.sqrt(x.shape[0]),
    ],
)
def test_a_function_of_tensors_may_use_a_sizes_value(exported, function):
    native = exported(function, Tensor.ones(20), sizes=[{0: "n"}])
    for n in (3, 30):
        agrees(native, lambda x: function(Tensor(x)).numpy(), [floats(n).astype(np.float32)], n)


WEIGHTS, STEPS = floats(4, 6)[::-1, ::2], (3, 1, 4, 1, 5)


def in_place(x, out):
    for i in range(len(x)):
        out[i] = np.exp(x[i]) * 2
    for i in range(1, len(x)):
        x[i] += x[i - 1]


def numbers(x, _):
    total, count = 0, 0
    for value in x:
        if value > 0:
            total += value
            count += 1
    return total, count, count > 3, float(x[0])


def captured_tables(x, y):
    for i in range(len(x)):
        y[i] += WEIGHTS[i % 4] @ WEIGHTS[0] * STEPS[i % 5]
    return y, x[: len(x) // 2] * 2


def own_lists(x, _):
    stack = []
    for _ in range(40):
        for value in x:
            stack.append(value)
    total = np.float32(0)
    while stack:
        total = total / 2 + stack.pop()
    return total


def branch(x, y):
    return x * 2 if x.sum() > y.sum() else y - 1


@pytest.mark.parametrize("function", [in_place, numbers, captured_tables, own_lists, branch])
def test_every_size_stays_within_the_arrays(exported, function):
    native = exported(function, floats(30), floats(30), sizes=[{0: "n"}, {0: "n"}])
    for n in (1, 8, 67):
        x = floats(n)
        x[0] = 1
        agrees(native, function, [x, floats(n)], n)


@x86_only
def test_loops_for_the_oldest_processor(exported):
    agrees(exported(in_place, floats(21), floats(21), cpu="x86-64"), in_place, floats(2, 21))


def large_frame(x):
    """Its arrays take several pages of the stack, which Windows must touch in order."""
    for i in range(len(x)):
        a, b, c, d, e, f = (np.full(128, float(x[i]) + k) for k in range(6))
        j = int(abs(x[i]) * 10)
        a[j], b[j], c[j], d[j], e[j], f[j] = 1, 2, 3, 4, 5, 6
        x[i] = a[i] + b[i] + c[i] + d[i] + e[i] + f[i] + x[i - 1]


def test_a_large_frame(exported):
    agrees(exported(large_frame, floats(99), sizes=[{0: "n"}]), large_frame, [floats(99)], 99)
    jit(large_frame, strict=True)(found := np.linspace(0, 3, 99))
    large_frame(expected := np.linspace(0, 3, 99))
    np.testing.assert_array_equal(found, expected)


def test_the_object_does_not_grow_with_the_loop(tmp_path):
    def decay(x, steps):
        for _ in range(steps):
            x[0] = x[0] * 0.5 + x[1]

    for steps in (100, 10**9):
        export(decay, floats(2), steps, path=tmp_path / str(steps) / "f")
    small, large = [(tmp_path / str(x) / "f.o").stat().st_size for x in (100, 10**9)]
    assert large < 2 * small


def gather(x, at, steps):
    out = np.zeros(len(at), np.int64)
    for i in range(len(at)):
        out[i] = int(x[at[i]]) // int(steps)
    return out


def test_a_failed_check_gives_its_status(exported, tmp_path):
    x, at, out = guarded(np.arange(5)), np.zeros(20, np.int64), guarded(np.zeros(20, np.int64))
    native = exported(gather, x, at, np.array(2))
    assert native(x, at - 1, np.array(2), out) == 0 and (out == 2).all()
    for index in (5, -6, 2**62):
        at[13] = index
        assert native(x, at, np.array(2), out) == BAD_INDEX
    status = native(x, at * 0, np.array(0), out)
    (line,) = [x for x in (tmp_path / "f.h").read_text().splitlines() if f"returns {status} " in x]
    assert status > BAD_SIZE and "zero" in line and "test_export_loops.py" in line


PROGRAM = """
#include <stdio.h>
#include <stdlib.h>
#include "lists.h"

static int allowed = 100, live; /* some C libraries allocate before main */
void *__real_malloc(size_t size);
void __real_free(void *memory);
void *__wrap_malloc(size_t size) { return allowed-- > 0 ? (live++, __real_malloc(size)) : NULL; }
void __wrap_free(void *memory) { live--; __real_free(memory); }

int main(void) {
    const float x[3] = {1, 2, 4};
    float total;
    live = 0;
    for (int limit = 0; limit < 4; limit++) {
        allowed = limit < 3 ? limit : 100;
        int status = lists(x, x, &total);
        printf("%d %d ", status, live);
    }
    printf("%.9g", total);
}
"""


def test_a_c_program_gets_all_its_memory_back(tmp_path):
    export(own_lists, x := np.float32([1, 2, 4]), x, path=tmp_path / "lists")
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = [
        "-std=c99",
        "-Wall",
        "-Werror",
        "-pedantic",
        "-Wl,--wrap=malloc,--wrap=free",
        "-o",
        "a.out",
    ]
    subprocess.run(["gcc", *flags, "main.c", "lists.o", "-lm"], cwd=tmp_path, check=True)
    *statuses, total = subprocess.check_output([tmp_path / "a.out"]).split()
    assert list(map(int, statuses)) == [1, 0, 1, 0, 1, 0, 0, 0]
    assert np.float32(total) == own_lists(x, x)


def shift(x, y):
    x[1:] = x[:-1]
    y[:] = x * 2


def swap(x, y):
    old = x * 1
    x[:] = y
    y[:] = old
    return old


def scale(x, y):
    total = x.sum()
    x *= 3
    return total, x


@pytest.mark.parametrize("front", [np.array, Tensor])
@pytest.mark.parametrize("function", [shift, swap, scale])
def test_kernels_write_to_their_arguments(exported, tmp_path, function, front):
    native = exported(function, front(floats(50)), front(floats(50)), sizes=[{0: "n"}, {0: "n"}])
    header = (tmp_path / "f.h").read_text()
    assert "    float *input0" in header and ("const float *input1" in header) == (
        function is scale
    )
    for n in (3, 50):
        agrees(native, function, [floats(n), floats(n)], n)


def test_an_array_in_a_dict_is_written_in_place(exported):
    def step(state):
        state["u"] += 1

    assert exported(step, {"u": floats(2)})(u := np.float32([1, 2])) == 0 and u.tolist() == [2, 3]


def test_a_loop_that_can_be_written_out_keeps_its_outputs_and_its_draws(exported):
    def rows(x):
        random = np.random.default_rng(0)
        return [x * random.random() for _ in range(14)]

    agrees(exported(rows, floats(3)), lambda x: tuple(rows(x)), [floats(3)])


TOTAL = np.zeros(1)


def draws(x):
    for i in range(len(x)):
        x[i] += np.random.rand()


def many_draws(x):
    total = 0.0
    for _ in range(10**8):
        total += np.random.rand()
    return x * total


def changes_captured(x):
    for value in x:
        TOTAL[0] += value
    return x


def part(x):
    count = 0
    for value in x:
        if value > 0:
            count += 1
    return x[:count]


def may_be_none(x):
    for i in range(len(x)):
        if x[i] > 0:
            return i


def prints(x):
    for value in x:
        print(value)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (draws, "draws random numbers"),
        (many_draws, "draws random numbers"),
        (lambda x: [value for value in x if value > 0], "returns a list"),
        (changes_captured, "changes a captured"),
        (part, "shape of a result"),
        (may_be_none, "may hold a NoneType"),
        (prints, r"print.*test_export_loops.py:\d+"),
    ],
)
def test_what_cannot_be_exported(tmp_path, function, message):
    with pytest.raises(ValueError, match=f"can't export.*{message}"):
        export(function, floats(20), path=tmp_path / "f")
    assert not (tmp_path / "f.o").exists() and TOTAL == 0


def horner(z, coefficients):
    total = 0j
    for k in range(len(coefficients)):
        total = total * z[0] + coefficients[k]
        z[1:] *= 1j
    return total


@needs_gcc
@pytest.mark.parametrize("function", [horner, lambda z, x: np.exp(z[:, None] * x).sum(1)])
def test_complex_arrays_are_passed_as_pairs(exported, function):
    z = floats(9) * 0.5j + 0.1
    agrees(exported(function, z, floats(30), sizes=[None, {0: "n"}]), function, [z, floats(20)], 20)
