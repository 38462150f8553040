"""Optimizers against their formulas in float64."""

import copy

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, dtypes, nn
from llgrad.nn.optim import LAMB, LARS, SGD, Adam, AdamW

norm = np.linalg.norm


def sgd(w, grads, lr, momentum=0, weight_decay=0, nesterov=False):
    v = 0
    for g in grads:
        g = g + weight_decay * w
        v = momentum * v + g
        w = w - lr * (g + momentum * v if nesterov else v)
    return w


def adaptive(kind, w, grads, lr, b1=0.9, b2=0.999, eps=1e-8, weight_decay=0):
    m = v = 0
    for t, g in enumerate(grads, 1):
        g = g + weight_decay * w * (kind is Adam)
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
        u = m / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        u = u + weight_decay * w * (kind is not Adam)
        w = w - lr * u * (norm(w) / norm(u) if kind is LAMB and w.any() and u.any() else 1)
    return w


def lars(w, grads, lr, momentum=0.9, weight_decay=1e-4, eta=1e-3):
    v = 0
    for g in grads:
        trust = eta * norm(w) / (norm(g) + weight_decay * norm(w)) if w.any() and g.any() else 1
        v = momentum * v + lr * trust * (g + weight_decay * w)
        w = w - v
    return w


def reference(kind, *args, **options):
    if kind in (SGD, LARS):
        return (sgd if kind is SGD else lars)(*args, **options)
    return adaptive(kind, *args, **options)


def run(kind, start, grads, dtype=np.float32, **options):
    weight = Tensor(start.astype(dtype))
    optimizer = kind([weight], **options)
    for grad in grads:
        weight.grad = Tensor(grad.astype(dtype))
        optimizer.step()
    assert weight.dtype == dtype
    return weight.numpy()


START, *GRADS = np.random.default_rng(0).standard_normal((11, 19)).astype(np.float32).astype(float)
CASES = [
    (SGD, {}),
    (SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.9, "nesterov": True}),
    (Adam, {"weight_decay": 0.1}),
    (Adam, {"b1": 0, "b2": 0}),
    (AdamW, {"weight_decay": 0.1}),
    (LAMB, {"eps": 1e-6, "weight_decay": 0.1}),
    (LARS, {}),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_ten_steps(kind, options):
    expected = reference(kind, START, GRADS, 0.05, **options)
    actual = run(kind, START, GRADS, lr=0.05, **options)
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("kind", "options"), CASES[-2:])
def test_trust_ratios_at_a_high_rate_and_at_zero_norms(kind, options):
    zero = np.zeros_like(START)
    for start, grads, lr in [(START, GRADS, 10), (zero, GRADS, 0.1), (START, [zero], 0.1)]:
        expected = reference(kind, start, grads, lr, **options)
        np.testing.assert_allclose(run(kind, start, grads, lr=lr, **options), expected, rtol=3e-4)
    assert not run(kind, zero, [zero], lr=0.1, **options).any()


def test_float64_keeps_its_precision():
    expected = reference(Adam, START, GRADS, 0.05)
    np.testing.assert_allclose(run(Adam, START, GRADS, np.float64, lr=0.05), expected, atol=1e-13)


def test_float16_survives_small_gradients():
    actual = run(Adam, np.ones(2), [np.array([0, 1e-4])], np.float16, lr=0.25)
    assert actual.tolist() == [1, 0.75]


def test_the_skip_list_matches_by_identity():
    skipped, twin = (Tensor(START.astype(np.float32)) for _ in range(2))
    optimizer = LARS([skipped, twin], lr=0.1, skip_list=[skipped])
    skipped.grad, twin.grad = (Tensor(GRADS[0].astype(np.float32)) for _ in range(2))
    optimizer.step()
    np.testing.assert_allclose(skipped.numpy(), START - 0.1 * GRADS[0], atol=1e-6)
    np.testing.assert_allclose(twin.numpy(), lars(START, GRADS[:1], 0.1), atol=1e-6)


def test_a_parameter_without_a_gradient_does_not_step():
    busy, late = Tensor(START), Tensor(START)
    optimizer = AdamW([busy, late, busy], lr=0.05)
    for step, grad in enumerate(GRADS[:3]):
        optimizer.zero_grad()
        ((busy + late if step == 2 else busy) * Tensor(grad)).sum().backward()
        optimizer.step()
    for weight, grads in [(busy, GRADS[:3]), (late, GRADS[2:3])]:
        expected = reference(AdamW, START, grads, 0.05, weight_decay=0.01)
        np.testing.assert_allclose(weight.numpy(), expected, atol=1e-12)


def test_only_trainable_tensors_get_gradients_turned_on():
    layer = nn.BatchNorm(2)
    optimizer = SGD(nn.state.get_parameters(layer))
    assert list(map(id, optimizer.params)) == [id(layer.weight), id(layer.bias)]
    assert layer.weight.requires_grad and not layer.running_mean.requires_grad


def test_schedule_step_runs_nothing():
    weight = Tensor([1.0, 2.0])
    optimizer = SGD([weight], lr=0.25, momentum=0.5)
    (weight * weight).sum().backward()
    before = llgrad.stats().kernels_run
    optimizer.schedule_step()
    assert llgrad.stats().kernels_run == before
    assert weight.tolist() == [0.5, 1.0]


@pytest.mark.parametrize("jitted", [False, True])
def test_changing_the_rate_compiles_nothing(jitted):
    weight = Tensor([0.0, 0.0])
    optimizer = Adam([weight], eps=0)

    def step():
        optimizer.zero_grad()
        weight.sum().backward()
        optimizer.step()

    step = llgrad.jit(step) if jitted else step
    for rate in range(1, 13):
        if rate == 9:
            compiled = llgrad.stats().kernels_compiled
        if rate % 2:
            optimizer.lr = rate
        else:
            optimizer.lr.assign(Tensor([float(rate)]))
        step()
    assert llgrad.stats().kernels_compiled == compiled
    np.testing.assert_allclose(weight.numpy(), [-78, -78], rtol=1e-5)
    assert optimizer.lr.dtype == dtypes.float32


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (LARS, {"momentum": -0.1}),
        (LARS, {"weight_decay": -1}),
        (SGD, {"nesterov": True}),
        (SGD, {"lr": float("nan")}),
        (Adam, {"b2": 1}),
    ],
)
def test_bad_options_are_refused(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind([Tensor([1.0])], **{"lr": 0.1, **options})


def test_bad_parameter_lists_are_refused():
    for params in (Tensor([1.0]), nn.Linear(1, 1), {"weight": Tensor([1.0])}):
        with pytest.raises(TypeError, match="list of Tensors"):
            SGD(params)
    with pytest.raises(ValueError, match="at least one"):
        SGD([])


@pytest.mark.parametrize("wrap", [lambda step: step, llgrad.jit], ids=["plain", "jit"])
def test_frozen_tensors_are_trained_only_once_thawed(wrap):
    free = Tensor([1.0])
    frozen = [
        Tensor([1.0], requires_grad=False),
        copy.deepcopy(Tensor.ones(1, requires_grad=False)),
        Tensor([1.0], requires_grad=True).requires_grad_(False),
    ]
    optimizer = SGD([free, *frozen], lr=0.25)

    @wrap
    def step():
        optimizer.zero_grad()
        sum(frozen, free).backward()
        optimizer.step()

    step()
    assert [param.item() for param in optimizer.params] == [0.75, 1, 1, 1]
    frozen[0].requires_grad = True
    step()
    assert [param.item() for param in optimizer.params] == [0.5, 0.75, 1, 1]


def test_a_parameter_that_can_get_no_gradient_is_warned_of(recwarn):
    weight = Tensor.ones(4, requires_grad=True)
    nn.optim.SGD([weight, Tensor.ones(4).reshape(2, 2), Tensor.ones(2, requires_grad=False)])
    assert not recwarn
    for computed in (weight * 0.1, weight.reshape(2, 2)):
        with pytest.warns(UserWarning, match="won't be trained"):
            nn.optim.Adam([computed])


@pytest.mark.parametrize("convert", [Tensor.clone, Tensor.double, Tensor.half])
def test_copies_of_frozen_tensors_and_statistics_stay_frozen(convert):
    tensors = [Tensor([1.0]), Tensor([1.0], requires_grad=False), nn.BatchNorm(1).running_mean]
    copies = [convert(tensor) for tensor in tensors]
    SGD(copies)
    assert [tensor.requires_grad for tensor in copies] == [True, False, False]
