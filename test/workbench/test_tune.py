"""Other plans and rules: chosen by a user, or by `jit(tune=True)`."""

import itertools
import random

import numpy as np
import pytest

from llgrad import Device, Tensor, clear_caches, explain, jit, stats
from llgrad.engine import options, tuning
from llgrad.engine.trial import KernelTrial
from llgrad.ir import Op, Pat, Rules


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


@pytest.fixture
def rigged(monkeypatch):
    """Only the first challenger is faster, and then the whole. Only one choice is searched."""
    wins = itertools.chain([True], itertools.repeat(False))
    neighbours = tuning._neighbours
    monkeypatch.setattr(tuning, "is_faster", lambda *_: next(wins))
    monkeypatch.setattr(tuning, "_neighbours", lambda choices: neighbours(choices)[:1])
    monkeypatch.setattr(options, "is_faster", lambda *_: True)


def scale(x):
    x *= 3


def is_changed(function, *args):
    (kernel,) = explain(function, *args).kernels
    return any(choice.value != choice.default for choice in kernel.plan.values())


def test_tuning_writes_once_and_remembers_the_winner(rigged):
    tuned, x = jit(scale, tune=True), Tensor(data := floats(300))
    tuned(x)
    np.testing.assert_array_equal(x.numpy(), data * 3)
    assert is_changed(tuned, x) and not is_changed(jit(scale), x)
    clear_caches()
    compiled = stats().kernels_compiled
    jit(tune=True)(scale)(x)
    assert stats().kernels_compiled == compiled


def test_a_winner_that_slows_the_whole_is_dropped(rigged, monkeypatch):
    monkeypatch.setattr(options, "is_faster", lambda *_: False)
    tuned, x = jit(scale, tune=True), Tensor(floats(300))
    tuned(x)
    assert not is_changed(tuned, x)


def test_a_candidate_with_another_result_is_dropped(rigged, monkeypatch):
    results, errors = KernelTrial.results, itertools.count()
    monkeypatch.setattr(KernelTrial, "results", lambda *given: [results(*given)[0] + next(errors)])
    tuned, x = jit(scale, tune=True), Tensor(floats(300))
    with pytest.warns(RuntimeWarning, match="result differs"):
        tuned(x)
    assert not is_changed(tuned, x)


def test_a_complex_result_may_differ_by_rounding(rigged, monkeypatch):
    results, calls = KernelTrial.results, itertools.count()
    rounded = lambda *given: [results(*given)[0] * np.float32(1 + 1e-6 * next(calls))]
    monkeypatch.setattr(KernelTrial, "results", rounded)
    tuned, x = jit(scale, tune=True), Tensor(floats(600).view(np.complex64))
    tuned(x)
    assert is_changed(tuned, x)


def test_real_tuning_keeps_results_and_errors():
    pick = jit(lambda x, at: x[at].sum(), tune=0.2)
    assert pick(Tensor([1.0, 2.0, 4.0]), Tensor([0, 2])).item() == 5
    with pytest.raises(IndexError):
        pick(Tensor([1.0]), Tensor([5]))


def test_no_candidate_is_compiled_past_the_budget(monkeypatch):
    monkeypatch.setattr(tuning, "compile_program", None)
    assert jit(lambda x: x + 1, tune=1e-9)(Tensor([1.0])).item() == 2


@pytest.mark.parametrize(("ratio", "is_faster"), [(1, False), (0.99, False), (0.7, True)])
def test_only_a_gain_beyond_noise_wins(ratio, is_faster):
    noise = random.Random(0)
    sampler = lambda seconds: lambda: seconds * noise.uniform(1, 1.2)
    assert tuning.is_faster(sampler(ratio), sampler(1), tuning.KERNEL_GAIN) == is_faster


def test_numpy_code_is_tuned_too(rigged):
    tuned, x = jit(scale, tune=True, strict=True), floats(300)
    tuned(x)
    np.testing.assert_array_equal(x, floats(300) * 3)
    assert is_changed(tuned, x)


def test_a_user_overrides_a_plan():
    x = Tensor(floats(300))
    function = jit(lambda x: x + 1, plans={"map_300": {"unroll": 8}})
    np.testing.assert_array_equal(function(x).numpy(), x.numpy() + 1)
    assert explain(function, x).kernels[0].plan["unroll"].value == 8
    with pytest.raises(ValueError, match=r"one of \[1, 2, 4, 8\], not 3"):
        jit(lambda x: x + 1, plans={"map_300": {"unroll": 3}})(x)
    with pytest.raises(ValueError, match="no choice 'unrol'"):
        jit(lambda x: x + 1, plans={"map_300": {"unrol": 2}})(x)
    with pytest.warns(RuntimeWarning, match="the kernels are .'map_300'"):
        jit(lambda x: x + 1, plans={"map_3": {"unroll": 2}})(x)


def test_a_rule_changes_only_its_own_function_even_if_it_drops_an_argument():
    rules = Rules()
    rules.rule(Pat(Op.MUL, Pat.var("x"), Pat()))(lambda x: x)
    function = lambda a, b, k: a * b + k
    arguments = Tensor([2.0]), Tensor([5.0]), 1.0
    assert jit(function, rules=rules)(*arguments).item() == 3
    assert jit(function)(*arguments).item() == 11


@pytest.mark.parametrize(
    "options", [{"tune": "yes"}, {"tune": -1}, {"tune": np.nan}, {"rules": []}, {"plans": {"a": 1}}]
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        jit(scale, **options)


FUNCTIONS = {
    "product": (lambda a, b: (a @ b).relu(), (29, 300), (300, 70)),
    "convolution": (lambda a, b: a.conv2d(b, padding=1), (2, 9, 13, 17), (21, 9, 3, 3)),
    "columns": (lambda a: a.sum(0), (1100, 1030)),
    "softmax": (lambda a: a.softmax(), (700, 900)),
    "transpose": (lambda a: a.T.contiguous(), (700, 900)),
    "attention": (Tensor.scaled_dot_product_attention, *[(2, 2, 70, 24)] * 3),
}


@pytest.mark.stress
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("device", [Device.CPU, Device.GPU])
def test_every_option_gives_the_default_result(name, device, gpu):
    function, *shapes = FUNCTIONS[name]
    arguments = [Tensor(floats(*shape), device=device) for shape in shapes]
    expected = function(*arguments).numpy()
    for kernel in explain(function, *arguments).kernels:
        for key, choice in kernel.plan.items():
            for option in set(choice.options) - {choice.default}:
                found = jit(function, plans={kernel.name: {key: option}})(*arguments)
                np.testing.assert_allclose(found.numpy(), expected, 1e-4, 1e-3, err_msg=key)
