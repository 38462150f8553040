"""Extents that keep changing are run-time sizes, and results are the plain function's."""

import math

import numpy as np
import pytest

from llgrad import Tensor, jit, nn
from llgrad.engine.device import Renderer
from llgrad.frontend import usage
from llgrad.frontend.policy import Policy
from test.frontend.watching import no_compiling, only_replays

FIRST, LATER, UNUSUAL = [9, 10, 11], [12, 37, 64, 5], [3, 2, 1, 0, 13]
TABLE = np.linspace(0, 1, 6)
FILTER = Tensor(np.linspace(-1, 1, 36).reshape(2, 6, 3))


@pytest.fixture(autouse=True)
def never_plain(monkeypatch):
    monkeypatch.setattr(Policy, "compiles", lambda *arguments: True)


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def rows(count):
    return [numbers(count, 6)]


def tensors(count):
    return [Tensor(numbers(count, 6))]


def outcome(function, arguments):
    """The results and then the arguments, or the class of the error."""
    try:
        result = function(*arguments)
    except (IndexError, ValueError, ZeroDivisionError, OverflowError) as error:
        return [type(error)]
    values = [*(result if type(result) is tuple else [result]), *arguments]
    return [x.numpy() if type(x) is Tensor else x for x in values]


def assert_same(f, body, make, lengths):
    for length in lengths:
        pairs = zip(outcome(f, make(length)), outcome(body, make(length)), strict=True)
        for found, expected in pairs:
            assert type(found) is type(expected), length
            if isinstance(expected, np.ndarray | np.generic):
                np.testing.assert_allclose(found, expected, 1e-6, 1e-9, strict=True)
                assert found.strides == expected.strides or min(found.shape) < 2, length
            else:
                assert found == expected, length


def assert_replayed(body, make):
    f = jit(body)
    assert_same(f, body, make, FIRST)
    with only_replays(), no_compiling():
        for length in LATER:
            f(*make(length))
    assert f.report().replayed == len(LATER)
    assert_same(f, body, make, LATER + UNUSUAL)


def shifted(x):
    x[1:] += x[:-1]
    return x


def framed(x):
    y = np.zeros((len(x) + 1, 6))
    y[1:], y[0] = x, len(x)
    return y


def smoothed(x):
    u = x.copy()
    u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1]
    return u


def striped(x):
    x[::2] = 0
    x[1::3] *= 2
    return x[::2].sum()


def scaled(x):
    x[0] = 1
    x *= 2
    return x.max(0)


ON_ARRAYS = {
    "sort": lambda x: (np.sort(x[:, 0]), np.argsort(x, 0), np.median(x, 0)),
    "broadcast": lambda x: x * 2 + TABLE,
    "products": lambda x: (x.T @ x, x @ x.T),
    "views": lambda x: (x[1:], x.T * 2, x[::-1]),
    "shape": lambda x: (x.shape, x.size and x.strides, x.sum(0) / (len(x) or 1)),
    "ranges": lambda x: np.arange(1, len(x) + 1) * np.linspace(0, 1, len(x)) @ np.eye(len(x)),
    "flat": lambda x: (x.T[:, 1:].ravel().cumsum(), x[: len(x) // 2] * 2),
    "extremes": lambda x: (x[1:].max(0), x.argmax(0), x[-1] + 1),
    "write": shifted,
    "steps": lambda x: (x[::2] + 1, x[1::3], x[:-1:2, ::4].sum(0)),
    "write by steps": striped,
    "new array": framed,
    "stencil": smoothed,
}
ON_TENSORS = {
    "view": lambda x: x.T[1:],
    "draws": lambda x: (x + (Tensor.rand(*x.shape) >= 0)).reshape(math.prod(x.shape)),
    "write": scaled,
    "attention": lambda x: x[None].scaled_dot_product_attention(x[None], x[None], is_causal=True),
    "convolution": lambda x: x.T[None].conv1d(FILTER).max(2),
    "crop": lambda x: x.pad(((0, -2), (0, 0))).max(0),
    "sort of rows": lambda x: x.sort(1)[0],
}

NEED_VALUES = {
    "choice": lambda x: x * (1.0, 2.0, 3.0)[len(x) % 3],
    "text": lambda x: (f"{x.shape}", x + 1),
    "host call": lambda x: x[:, 0] * np.hanning(len(x)),
    "reshape": lambda x: x.reshape(-1, 4) + 1,
}


@pytest.mark.parametrize("name", ON_ARRAYS)
def test_a_new_length_of_an_array_is_replayed(name):
    assert_replayed(ON_ARRAYS[name], rows)


@pytest.mark.parametrize("name", ON_TENSORS)
def test_a_new_length_of_a_tensor_is_replayed(name):
    assert_replayed(ON_TENSORS[name], tensors)


@pytest.mark.parametrize("name", NEED_VALUES)
def test_what_needs_a_length_is_still_compiled_as_a_whole(name):
    f = jit(NEED_VALUES[name], strict=True)
    assert_same(f, NEED_VALUES[name], rows, [8, 10, 12, 14, 2])
    assert f.report().traced == 5


def test_a_new_length_on_opencl_is_replayed(gpu):
    body = lambda x: (x[1:] * 2 + TABLE).sum(1)
    f = jit(body, device=gpu.name)
    assert_same(f, body, rows, FIRST)
    with only_replays(), no_compiling():
        for length in LATER:
            f(*rows(length))
    assert_same(f, body, rows, LATER)


def test_shapes_stay_exact_for_a_plan_that_needs_whole_buffers(monkeypatch):
    monkeypatch.setattr(Renderer, "stays_within_extents", lambda self, kernel: False)
    f = jit(ON_ARRAYS["broadcast"])
    assert_same(f, ON_ARRAYS["broadcast"], rows, FIRST + LATER)
    assert f.report().traced == len(FIRST + LATER)


def test_a_branch_on_a_length_is_guarded():
    def body(x):
        return x + 1 if len(x) > 20 else x - 1 if x.shape != (12, 6) else x * 2

    assert_same(f := jit(body), body, rows, [*FIRST, 20, 21, 12, 30, 13])
    assert f.report().traces == 5


def test_equal_lengths_come_apart():
    def body(x, y):
        return x.sum() * y, x + y

    def make(lengths):
        return [numbers(n) for n in lengths]

    lengths = [(9, 9), (10, 10), (11, 11), (12, 12), (12, 13), (12, 1), (1, 12), (20, 20)]
    assert_same(f := jit(body), body, make, lengths)
    with only_replays():
        assert_same(f, body, make, [(30, 30), (30, 1), (1, 30)])


def test_lengths_that_differ_by_a_constant():
    assert_replayed(lambda edges, y: np.diff(edges) * y, lambda n: [numbers(n + 1), numbers(n)])


def test_two_axes_change():
    assert_replayed(
        lambda x, y: (x @ y).T.ravel(), lambda n: [numbers(n, 99 - n), numbers(99 - n, 3)]
    )


def test_other_layouts_and_overlaps():
    def body(x, y):
        x += 1
        return x * y

    def make(case):
        kind, n = case
        x = numbers(n, 6)
        return {
            "rows": [x, x.copy()],
            "columns": [np.asfortranarray(x), np.asfortranarray(x)],
            "gaps": [numbers(n, 12)[:, ::2], x],
            "overlap": [x[:-1], x[1:]],
        }[kind]

    kinds = ["rows", "columns", "gaps", "overlap"]
    assert_same(f := jit(body), body, make, [(kind, n) for kind in kinds for n in (9, 10, 30)])
    with only_replays():
        assert_same(f, body, make, [("rows", 17), ("columns", 17)])


def test_a_length_beyond_its_class():
    def body(x):
        return x - x.mean()

    assert_same(f := jit(body), body, lambda n: [numbers(n)], [*FIRST, 128, 129, 10**5, 50_000, 7])
    assert f.report().traces == 5


def test_an_int_in_numpy_code_is_a_run_time_size():
    def body(x, k):
        x[k] = k
        return x[:k].sum(0), x[k:] * 2

    def make(k):
        return [numbers(70, 6), k]

    assert_replayed(body, make)
    assert_same(jit(body), body, make, [*FIRST, -1, -70, -71, 69, 70, 2**70])


def test_an_int_whose_slice_meets_a_fixed_shape():
    def body(x, y, k):
        return x[:k] + y[:4]

    assert_same(jit(body, strict=True), body, lambda k: [numbers(9), numbers(9), k], [1, -8, 4, -5])


def test_state_that_grows():
    def run(wrap):
        state = {"keys": Tensor.zeros(2, 6)}

        @wrap
        def step(x):
            state["keys"] = state["keys"].cat(x)
            return state["keys"].mean(0)

        return step, [step(Tensor.full((1, 6), float(k))).numpy() for k in range(20)]

    (step, found), (_, expected) = run(jit), run(lambda f: f)
    np.testing.assert_allclose(found, expected, 1e-6)
    assert step.report().traces == 3


def test_stretches_between_breaks():
    def body(x):
        y = x[1:] * 2
        return y.T + 1 if y.sum() < 1e9 else y

    assert_same(f := jit(body), body, rows, FIRST)
    traces = f.report().traces
    assert_same(f, body, rows, LATER)
    assert f.report().traces == traces


def test_a_training_step_on_numpy_batches():
    def train(wrap):
        Tensor.manual_seed(0)
        embedding, convolution = nn.Embedding(10, 4), nn.Conv1d(4, 3, 3, padding=1)
        optimizer = nn.optim.SGD(nn.state.get_parameters([embedding, convolution]), lr=0.1)

        @wrap
        def step(tokens, labels):
            optimizer.zero_grad()
            x = embedding(Tensor(tokens)).dropout(0.25).transpose(1, 2)
            loss = convolution(x).mean(2).cross_entropy(Tensor(labels))
            loss.backward()
            optimizer.step()
            return loss

        rng = np.random.default_rng(0)
        batches = [(rng.integers(10, size=(2, n)), np.arange(2)) for n in [*FIRST, 30, 4]]
        with Tensor.train():
            return step, [step(*batch).item() for batch in batches]

    (step, found), (_, expected) = train(jit), train(lambda f: f)
    np.testing.assert_allclose(found, expected, 1e-4)
    assert step.report().replayed == 2


def test_a_gradient_through_a_replay():
    def body(x):
        return (x[1:] * x[:-1]).reshape(-1).tanh() / len(x)

    f = jit(body)
    for length in [*FIRST, 30]:
        found, expected = (Tensor(numbers(length, 6), requires_grad=True) for _ in range(2))
        f(found).sum().backward(), body(expected).sum().backward()
        np.testing.assert_allclose(found.grad.numpy(), expected.grad.numpy(), 1e-9)
    assert f.report().replayed == 1


def test_a_result_has_no_spare_memory():
    f = jit(lambda x: x + 1)
    for length in [*FIRST, 20]:
        assert f(*tensors(length)).uop.buffer.size == 6 * length


@pytest.mark.parametrize("lengths", [[9, 10, 9, 10], [8, 8, 16, 16, 32, 32, 64, 64]])
def test_a_few_shapes_that_repeat_are_exact(lengths):
    f = jit(lambda x: x + 1)
    for length in [*lengths, lengths[-1] + 1]:
        f(*tensors(length))
    assert f.report().traces == len(set(lengths)) + 1


def test_a_common_shape_gets_a_trace_of_its_own(monkeypatch):
    monkeypatch.setattr(usage, "TRACES", 0)
    monkeypatch.setattr(usage, "SHARE", 0)

    def body(x):
        return x + 1

    assert_same(f := jit(body), body, tensors, FIRST + [20] * 3 * usage.CALLS + LATER)
    assert f.report().traces == 4


@pytest.mark.parametrize("key", [np.s_[-2:0:-1], np.s_[::-3], np.s_[9::-2], np.s_[:-7:-1]])
def test_a_slice_with_a_negative_step_takes_any_length(key):
    jitted = jit(lambda x: (x[key] * 2).cumsum())
    for length in range(20, 40):
        x = np.arange(length) ** 2
        np.testing.assert_array_equal(jitted(x), (x[key] * 2).cumsum())
    assert jitted.report().traces == 3
