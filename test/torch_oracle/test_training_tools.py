"""Groups, schedules, clipping and autocast, against PyTorch's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import llgrad
from llgrad import Tensor, dtypes, nn
from llgrad.nn.state import get_state_dict, load_state_dict, safe_load, safe_save
from test.frontend.watching import no_compiling, only_replays

OURS = nn.optim, nn.lr_scheduler, nn.utils
THEIRS = torch.optim, torch.optim.lr_scheduler, torch.nn.utils


def warm_up_and_cosine(m, optimizer):
    parts = [m.LinearLR(optimizer, 0.1, total_iters=3), m.CosineAnnealingLR(optimizer, 6, 0.01)]
    return m.SequentialLR(optimizer, parts, [3])


def make_run(modules, name, options, tensor):
    optim, schedules, utils = modules
    torch.manual_seed(0)
    w, b = tensor(torch.randn(4, 3)), tensor(torch.randn(3))
    groups = [{"params": [w], **options}, {"params": b, "lr": 0.3, "weight_decay": 0}]
    optimizer = getattr(optim, name)(groups, lr=0.1, weight_decay=0.2)
    schedule = warm_up_and_cosine(schedules, optimizer)

    def step(x):
        optimizer.zero_grad()
        (x @ w + b).square().sum().backward()
        norm = utils.clip_grad_norm_([w, b], 30.0)
        optimizer.step()
        schedule.step()
        return norm

    return {"weights": [w, b], "optimizer": optimizer, "schedule": schedule}, step


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_a_jitted_step_replays_and_resumes(name, options, tmp_path):
    other, their_step = make_run(THEIRS, name, options, torch.nn.Parameter)
    run, step = make_run(OURS, name, options, Tensor)
    step, batches = llgrad.jit(step, strict=True), torch.randn(11, 2, 4) * 2

    def follow(step, run, batches):
        for x in batches:
            assert step(Tensor(x)).item() == pytest.approx(their_step(x).item(), rel=1e-3)
            assert run["schedule"].get_last_lr() == pytest.approx(other["schedule"].get_last_lr())

    follow(step, run, batches[:2])
    with only_replays(), no_compiling():
        follow(step, run, batches[2:7])
    safe_save(get_state_dict(run), path := tmp_path / "run.safetensors")
    run, step = make_run(OURS, name, options, Tensor)
    load_state_dict(run, safe_load(path))
    follow(step, run, batches[7:])
    for a, b in zip(run["weights"], other["weights"]):
        assert_close(a.torch(), b.detach(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda m, o: [m.CosineAnnealingLR(o, 4, 0.02)],
        lambda m, o: [m.StepLR(o, 3, 0.5)],
        lambda m, o: [m.LinearLR(o, 0.5, 0.25, 6), m.ExponentialLR(o, 0.9)],
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call")
def test_schedules_chain_and_follow_a_changed_rate(make):
    rates = []
    for (optim, module, _), w in ((OURS, Tensor([1.0])), (THEIRS, torch.ones(1))):
        schedules = make(module, optimizer := optim.SGD([w], lr=0.1))
        rates.append([])
        for number in range(10):
            rates[-1].append(float(optimizer.param_groups[0]["lr"]))
            optimizer.param_groups[0]["lr"] *= 0.5 if number == 2 else 1
            for schedule in schedules:
                schedule.step()
    assert rates[0] == pytest.approx(rates[1], rel=1e-5)


def test_options_of_groups():
    a, b = Tensor([1.0]), Tensor([1.0])
    optimizer = nn.optim.SGD([{"params": [a]}, {"params": [b], "weight_decay": 0.5}], lr=1)
    first, second = optimizer.param_groups
    assert (first["weight_decay"], second["weight_decay"], second["params"][0] is b) == (
        0,
        0.5,
        True,
    )
    optimizer.weight_decay, optimizer.lr, first["momentum"] = 0.25, 2, 0.5
    assert (second["weight_decay"], optimizer.lr.tolist()) == (0.25, [2, 2])
    assert "velocity.0" in get_state_dict(optimizer)
    with pytest.raises(ValueError, match="more than one group"):
        nn.optim.SGD([{"params": [a]}, {"params": [a]}])
    with pytest.raises(KeyError, match="lr, b1, b2"):
        nn.optim.Adam([{"params": [a], "betas": (0.5, 0.5)}])


def test_a_jitted_function_sets_any_rate_with_no_new_trace():
    optimizer = nn.optim.SGD([{"params": [Tensor([1.0])]}, {"params": [Tensor([1.0])]}])

    @llgrad.jit(strict=True)
    def set_rates(rate):
        optimizer.lr = rate
        optimizer.param_groups[1]["lr"] = rate / 2

    set_rates(0.1), set_rates(0.2)
    with only_replays():
        set_rates(0.5)
    assert optimizer.lr.tolist() == [0.5, 0.25]


@pytest.mark.parametrize(
    "clip",
    [
        lambda m, x: m.clip_grad_norm_(x, 0.5, math.inf),
        lambda m, x: m.clip_grad_norm_(x, 100, 1),
        lambda m, x: m.clip_grad_value_(x, 0.5),
    ],
)
def test_clipping(clip):
    torch.manual_seed(0)
    theirs = [torch.zeros(3, 2), torch.zeros(()), torch.zeros(2)]
    ours = [*map(Tensor, theirs)]
    for a, b in zip(ours[:2], theirs):
        b.grad = torch.randn_like(b)
        a.grad = Tensor(b.grad)
    found, expected = clip(nn.utils, ours), clip(torch.nn.utils, theirs)
    assert_close(found and found.torch(), expected)
    assert_close([x.grad.torch() for x in ours[:2]], [x.grad for x in theirs[:2]])


def test_clipping_can_refuse_nan():
    (x := Tensor([1.0])).grad = Tensor([math.nan])
    with pytest.raises(RuntimeError, match="nan"):
        nn.utils.clip_grad_norm_(x, 1, error_if_nonfinite=True)


@pytest.mark.parametrize("given", [torch.float32, torch.float16, torch.float64, torch.int64])
def test_autocast_gives_pytorchs_dtypes(given):
    x = torch.ones(2, 2, 2, dtype=given)
    y = Tensor(x)
    with llgrad.autocast("cpu"), torch.autocast("cpu"):
        pairs = [(y @ y, x @ x), (y.conv1d(y), F.conv1d(x, x)), (y + y, x + x)]
        if given.is_floating_point:
            pairs += [
                (y.linear(y[0], y[0, 0]), F.linear(x, x[0], x[0, 0])),
                (y.scaled_dot_product_attention(y, y), F.scaled_dot_product_attention(x, x, x)),
                (Tensor.einsum("bij,bjk", y, y), torch.einsum("bij,bjk->bik", x, x)),
                (y.mse_loss(y), F.mse_loss(x, x)),
                (y.cross_entropy(y), F.cross_entropy(x, x)),
            ]
    assert [f"torch.{a.dtype.name}" for a, _ in pairs] == [str(b.dtype) for _, b in pairs]


def test_autocast_nests_and_is_seen_by_jit():
    x = Tensor([[1.001]], requires_grad=True)
    square = llgrad.jit(lambda x: x @ x, strict=True)
    inside = llgrad.jit(llgrad.autocast(dtype=dtypes.float16)(lambda x: x @ x), strict=True)
    for _ in range(4):
        assert (square(x).dtype, inside(x).dtype) == (dtypes.float32, dtypes.float16)
        with llgrad.autocast():
            assert (square(x).item(), square(x).gradient(x)[0].dtype) == (1, dtypes.float32)
            with llgrad.autocast(enabled=False), llgrad.autocast("opencl"):
                assert square(x).dtype == dtypes.float32
    with pytest.raises(ValueError, match="dtype by name"):
        llgrad.autocast("bfloat16")
    with pytest.raises(TypeError, match="not float32"):
        llgrad.autocast(dtype=dtypes.float32)
