"""`torch.compile(backend="llgrad")`: memory, sizes, randomness, errors and reports."""

import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import llgrad
from llgrad.torch import backend, report


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    backend.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def assert_all_compiled():
    assert report().kernels and not report().fallbacks, report()


def test_it_is_registered_and_optional():
    project = tomllib.loads((Path(llgrad.__file__).parents[1] / "pyproject.toml").read_text())
    value = project["project"]["entry-points"]["torch_dynamo_backends"]["llgrad"]
    assert EntryPoint("llgrad", value, "").load() is backend
    code = "import sys, llgrad; llgrad.explain, llgrad.nn; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_strides(dynamic):
    def f(*xs):
        return [x * 2 for x in xs]

    def views(n):
        x = torch.randn(n, 6, 8)
        flat = x.flatten()
        return x.permute(2, 0, 1), x[1:, ::2, 3:], x[:, :1].expand(n, 5, 8), flat.unfold(0, 4, 2)

    fast = compiled(f, dynamic=dynamic)
    for n in (4, 5):
        xs = views(n)
        assert_close(fast(*xs), f(*xs), check_stride=True)
    assert_all_compiled()


def test_results_share_memory_only_where_pytorchs_do():
    def f(x):
        y = x + 1
        return x.clone(), x.t(), y, y[1], x + 1, torch.zeros(3), torch.zeros(3)

    x = torch.randn(3, 4)
    found, expected = compiled(f)(x), f(x)
    assert_close(found, expected, check_stride=True)
    sharing = lambda xs: [[a.untyped_storage() is b.untyped_storage() for a in xs] for b in xs]
    assert sharing([x, *found]) == sharing([x, *expected])
    assert_all_compiled()


def _swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def _through_views(a, b):
    a[1:].t()[::2].add_(b[1:].t()[::2])
    b[1:] = b[:-1] * 2


def _around_pytorch(a, b):
    turned = a.t()
    b = b + torch.linalg.matrix_exp(turned * 0.1)
    result = turned @ b
    a.add_(b)
    return result


@pytest.mark.parametrize(
    "f", [_swap, _through_views, _around_pytorch, lambda a, b: (a * b, a.add_(a.t().clone()) + 0)]
)
def test_writes_to_inputs(f):
    ours = torch.randn(20, 20), torch.randn(20, 20).t()
    theirs = [x.clone() for x in ours]
    fast = compiled(f)
    for _ in range(2):
        assert_close((fast(*ours), *ours), (f(*theirs), *theirs))
    assert report().kernels and len(report().fallbacks) == (f is _around_pytorch)


def test_saved_tensors_may_come_back_with_other_strides():
    f = lambda x, w: (x[:, ::2] @ w.t()).sin() @ x[:1].expand(3, 8)
    x, w = torch.randn(5, 8, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
        y = compiled(f)(x, w)
    assert_close(*[torch.autograd.grad(z.sum(), (x, w)) for z in (y, f(x, w))])
    assert_all_compiled()


def test_a_result_with_gaps_keeps_them():
    def f(x):
        y = (x * 2)[:, ::2].slice_scatter(x[:1, :3], end=1)
        return torch.linalg.matrix_exp(y) + y

    x = torch.randn(3, 6)
    assert_close(compiled(f)(x), f(x))
    assert len(report().fallbacks) == 1


def test_a_cache_is_updated_in_place():
    def step(cache, position, row):
        return cache.index_copy_(0, position, row)[0] + 1

    cache, fast = torch.zeros(10_000, 8), compiled(step)
    with llgrad.profile() as profile:
        fast(cache, torch.tensor([7]), torch.ones(1, 8))
    assert cache[7].sum() == cache.sum() == 8
    assert max(event.nbytes for event in profile.events) < 1000
    with pytest.raises(IndexError, match="out of bounds"):
        fast(cache, torch.tensor([-1]), torch.ones(1, 8))
    assert cache.sum() == 8


def test_training_updates_buffers_and_weights():
    def run(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.MaxPool2d(2))
        model = model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            wrap(model)(torch.randn(3, 2, 8, 8)).square().mean().backward()
            wrap(optimizer.step, fullgraph=False)()
        return model.state_dict()

    assert_close(run(compiled), run(lambda f, **_: f))
    assert_all_compiled()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_layers_choose_their_layouts_and_see_every_write(layout):
    first, second = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
    model = nn.Sequential(first, nn.BatchNorm2d(32), nn.ReLU(), second).eval()
    fast, x = compiled(model.to(memory_format=layout)), torch.randn(2, 3, 12, 14)
    for write in (second.weight.data.neg_, lambda: second.weight.detach().numpy()[3].fill(0), int):
        with llgrad.profile() as profile:
            assert_close(fast(x), model(x), check_stride=True)
        write()
    assert "reduce_2x12x14x32_3x3x3" in [event.name for event in profile.events]


def test_one_graph_serves_a_class_of_sizes():
    def f(x, w, n):
        y = torch.cat([x, x[:, -2:]], 1).flatten(0, 1) @ w
        return y.softmax(0)[1:] * n / x.shape[1] ** 0.5 + torch.arange(len(y) - 1)[:, None]

    fast, w = compiled(f, dynamic=True), torch.randn(5, 6, requires_grad=True)
    for batch, length in (4, 13), (3, 7), (2, 16), (4, 9):
        x = torch.randn(batch, length, 5)
        y, expected = fast(x, w, 20 - batch), f(x, w, 20 - batch)
        assert_close(y, expected)
        assert_close(*[torch.autograd.grad(z.cos().sum(), w) for z in (y, expected)])
    assert (report().graphs, report().segments) == (2, 2)
    x = torch.randn(40, 70, 5)
    assert_close(fast(x, w, 3), f(x, w, 3))
    assert (report().graphs, report().segments) == (2, 3)
    assert_all_compiled()


def test_sizes_that_a_rule_needs_are_fixed():
    f = lambda x: F.avg_pool2d(x, 3, 2)[..., 2:]
    fast = compiled(f, dynamic=True)
    for batch, side in (4, 11), (3, 11), (3, 14):
        x = torch.randn(batch, 2, side, side)
        assert_close(fast(x), f(x))
    assert (report().graphs, report().segments) == (1, 2)


def test_sizes_that_depend_on_data():
    f = lambda x: (x[x > 0] * 2).sum() + x.argmax().item()
    fast = compiled(f)
    for count in (5, 0, 1, 7):
        x = torch.arange(8.0) - 7.5 + count
        assert_close(fast(x), f(x))
    assert report().graphs == 1


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_dtypes(dtype):
    f = lambda x: F.layer_norm(F.scaled_dot_product_attention(x, x, x) @ x.mT, [20]).exp()
    x = torch.randn(1, 2, 20, 8, dtype=dtype) / 2
    tolerance = 32 * torch.finfo(dtype).eps
    assert_close(compiled(f)(x), f(x), rtol=tolerance, atol=tolerance)
    assert_all_compiled()


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
@torch.no_grad()
def test_the_fused_layers_of_inference(options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options).eval()
    padding, later = torch.arange(6) >= torch.tensor([[6], [4]]), torch.ones(6, 6).triu(1).bool()

    def f(x):
        if options:
            return layer(x, later, padding), layer.self_attn(x, x, x, average_attn_weights=False)
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, padding)

    x = torch.randn(2, 6, 8)
    assert_close(compiled(f)(x), f(x))
    assert_all_compiled()


def test_random_values_follow_the_seed():
    def f(x):
        draws = (
            torch.rand(4000),
            torch.rand(4000),
            torch.randn_like(x),
            torch.randint(3, 6, (4000,)),
        )
        return *draws, F.dropout(x, 0.25)

    fast, x = compiled(f), torch.ones(4000, requires_grad=True)
    first, second = fast(x), fast(x)
    torch.manual_seed(0)
    assert_close(fast(x), first, rtol=0, atol=0)
    assert not any(map(torch.equal, (first[0], *first), (first[1], *second)))
    moments = torch.tensor([(y.float().mean().item(), y.float().var().item()) for y in first[1:]])
    expected = torch.tensor([(0.5, 1 / 12), (0, 1), (4, 2 / 3), (1, 1 / 3)])
    assert_close(moments, expected, rtol=0, atol=0.08)
    assert_close(torch.autograd.grad(first[-1].sum(), x)[0], first[-1])
    assert_all_compiled()


@pytest.mark.parametrize("keys", [6, 40])
def test_attention_with_dropout_stays_whole(keys):
    """With the identity for values, the result is the weights that were kept."""
    q, k = (torch.randn(2, heads, keys, 8, requires_grad=True) for heads in (4, 2))
    v = torch.eye(keys, 8).expand(2, 2, keys, 8).clone().requires_grad_()
    mask = (torch.rand(2, 1, keys, keys) < 0.8) | torch.eye(keys, dtype=torch.bool)
    f = lambda p: F.scaled_dot_product_attention(q, k, v, mask, p, enable_gqa=True)
    y, plain = compiled(f)(0.25), f(0.0)
    kept = y != 0
    assert 0.65 < kept.sum() / (plain != 0).sum() < 0.85
    assert_close(y, expected := plain * kept / 0.75)
    gradients = [torch.autograd.grad(z.square().sum(), (q, k)) for z in (y, expected)]
    assert_close(*gradients)
    with llgrad.profile() as profile:
        compiled(f)(0.25).sum().backward()
    assert keys < 8 or sum(event.kind != "compile" for event in profile.events) <= 8
    assert_all_compiled()


def test_attention_with_dropout_runs_outside_a_segment():
    def f(q, state):
        y = torch.ops.llgrad.attention(q, q, q, 0.5, True, None, None, state)[0]
        return y.sin()

    q, state = torch.randn(1, 2, 20, 4, requires_grad=True), torch.tensor([5, 6])
    results = [g(q, state) for g in (f, compiled(f))]
    assert_close(*[(y, torch.autograd.grad(y.sum(), q)) for y in results])


def test_large_results_are_ordinary_tensors():
    x = torch.randn(600, 600, requires_grad=True)
    fast, before = compiled(lambda x: x.t() * 2), llgrad.stats().bytes_in_use
    y, other = fast(x), fast(-x)
    y.add_(1).sum().backward()
    assert_close((y, other, x.grad), (x.t() * 2 + 1, x.t() * -2, x * 0 + 2))
    assert llgrad.stats().bytes_in_use >= before + 2 * x.nbytes
    y = other = x.grad = None
    assert llgrad.stats().bytes_in_use <= before


@pytest.mark.parametrize(
    "f",
    [
        lambda x, i: F.embedding(i - 3, x),
        lambda x, i: x[i + 1],
        lambda x, i: x.gather(0, i[None] + 1),
        lambda x, i: F.cross_entropy(x[:2], i + 1),
        lambda x, i: i // (i - 3),
    ],
)
def test_errors_are_pytorchs_own(f):
    x, bad = torch.randn(4, 4), torch.tensor([2, 3])
    with pytest.raises((IndexError, RuntimeError)) as expected:
        f(x, bad)
    with pytest.raises(expected.type) as found:
        compiled(f)(x, bad)
    assert str(found.value) == str(expected.value)
    assert_all_compiled()


def test_the_report_names_what_pytorch_runs():
    def f(x):
        return torch.linalg.matrix_exp(x.sin()).t().cos(), x.to("meta")

    x = torch.randn(3, 3)
    assert_close(compiled(f)(x)[0], f(x)[0])
    exponential, moved = report().fallbacks
    assert "linalg_matrix_exp" in exponential.reason and "on meta" in moved.reason
    assert (exponential.file, exponential.line) == (__file__, f.__code__.co_firstlineno + 1)
    assert report().segments == 2 and "linalg_matrix_exp" in report()
    torch.compiler.reset()
    assert not report().fallbacks


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        y = self.linear(x).relu()
        return y.cumsum(1)


def test_explain_and_profile_show_the_models_lines():
    model, x = _Block(), torch.randn(8, 16)
    with torch.no_grad():
        product, scan = llgrad.explain(model, x).kernels
    assert [line.text for line in product.lines] == ["y = self.linear(x).relu()"]
    assert scan.after == [0] and scan.seconds > 0
    with llgrad.profile() as profile:
        compiled(model)(x).sum().backward()
    place = f"test_backend.py:{product.lines[0].number}"
    assert {e.kind for e in profile.events if place in e.origin} == {"forward", "backward"}
    assert place in str(profile)
