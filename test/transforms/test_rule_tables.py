"""The rules of jvp and vmap, against reverse mode and loops, over the operations."""

import numpy as np
import pytest
from hypothesis import given, settings

import llgrad.numpy as xp
from llgrad import Function, Tensor, grad, jacobian, jit, jvp, vmap
from llgrad.frontend.transforms.trees import leaves
from llgrad.ir.ops import ELEMENTWISE, TRANSCENDENTAL, Op
from llgrad.testing import check_transforms, interpret, strategies
from llgrad.transforms.vjp_rules import VJP_RULES
from llgrad.transforms.vmap import VMAP_RULES
from support.numpy_lines import as_function, lines
from test.numpy.test_expressions import COMPILED
from test.tensor.test_gradient_rules import CASES


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.1, 0.9, shape)


def marked(names, quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.stress) for x in names]


def test_every_operation_of_a_graph_has_its_rules():
    built = {op for op in Op if Op.RESHAPE <= op <= Op.COMPOSITE} | ELEMENTWISE
    assert built <= VMAP_RULES.keys() and TRANSCENDENTAL <= VJP_RULES.keys()


@pytest.mark.parametrize("name", CASES)
def test_tensor_operations(name):
    check_transforms(CASES[name], uniform(3, 19), read=interpret)


def attention(q, k, v, *mask):
    return q.scaled_dot_product_attention(k, v, *mask, is_causal=not mask)


NETWORKS = {
    "convolution": (lambda x, w: x.conv2d(w, stride=2, padding=1), [(2, 2, 5, 5), (3, 2, 3, 3)]),
    "transposed": (lambda x, w: x.conv_transpose2d(w, stride=2), [(1, 2, 3, 3), (2, 3, 2, 2)]),
    "pooling": (lambda x: x.max_pool2d(2) + x.avg_pool2d(2), [(1, 2, 4, 6)]),
    "attention": (attention, [(2, 9, 4), (2, 9, 4), (2, 9, 3)]),
    "biased attention": (attention, [(2, 5, 4), (2, 7, 4), (2, 7, 3), (5, 7)]),
    "einsum": (lambda a, b: Tensor.einsum("iij,kj->ki", a, b), [(3, 3, 4), (2, 4)]),
    "losses": (lambda p, t: p.binary_crossentropy(t), [(4, 3), (4, 3)]),
}


@pytest.mark.parametrize("read", [interpret, pytest.param(Tensor.numpy, marks=pytest.mark.stress)])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks(name, read):
    function, shapes = NETWORKS[name]
    operands = [uniform(*shape, seed=at) for at, shape in enumerate(shapes)]
    check_transforms(function, *operands, read=read, seed=1)


def stencil(x, rows):
    out = np.zeros((4, 5))
    out[1:-1] = x[:-2] * x[2:]
    out[rows] += x[0]
    out[x > 0.7] = 0.5
    np.add.at(out, rows, x[1] ** 2)
    return out


NUMPY = {
    "writes": stencil,
    "indices": lambda x, rows: (x[rows] * np.take_along_axis(x, x.argsort(1), 1)[rows], x.argmax()),
    "formulas": lambda x, _: np.sinc(x) + np.hypot(x, x[0]) + np.cbrt(x) + np.logaddexp2(x, 1),
    "norms": lambda x, _: [np.linalg.norm(x, n, axis=1) for n in (1, 2, 3, np.inf)],
    "signals": lambda x, _: np.convolve(x[0], x[1]).sum() + np.interp(x[2], np.arange(5) / 4, x[3]),
    "masks": lambda x, _: x[x > 0.5].sum() * np.clip(x, 0.3, 0.6) + np.nanmax(x),
}


@pytest.mark.parametrize("name", marked(NUMPY, {"writes"}))
def test_numpy_functions(name):
    check_transforms(NUMPY[name], uniform(4, 5), np.array([3, 0, 2]), convert=np.array)


LIBRARY = lines("""
    np.linalg.cholesky(a @ a.T) ## np.linalg.solve(b[:, :3], a) ## np.linalg.inv(b[:, 1:])
    np.linalg.slogdet(b[:, :3])[1] ## np.linalg.eigh(a @ a.T)[1] ** 2 ## np.linalg.svd(a)[1]
    np.linalg.qr(b.T)[1] ## np.median(a, 0) ## np.percentile(b, 30) ## np.partition(a, 1)[:, 1]
    np.fft.fft(a, 7) ## np.fft.irfft2(np.fft.rfft2(a) * b[:, :3]) ## abs(np.exp(a + 1j * b) @ v)
""")


@pytest.mark.stress
@pytest.mark.parametrize("line", [x for x in LIBRARY + COMPILED if "t += 1" not in x])
def test_every_compiled_numpy_function(line):
    """An item of a vector is a scalar, so the lines that write to a 0-d array are left out."""
    function, operands = as_function(line)

    def results(_, *arrays):
        return [x for x in leaves([function(*arrays), arrays]) if isinstance(x, xp.Array)]

    read = np.asarray if "fft" in line or "1j" in line else lambda x: interpret(x.uop)
    operands = map(np.array, (0, *operands))
    check_transforms(results, *operands, convert=xp.array, read=read, rtol=1e-5)


@settings(max_examples=3, derandomize=True)
@given(strategies.programs(kind="transforms"))
def test_a_strategy_draws_such_programs(program):
    assert "check_transforms(" in repr(program)
    program.check()


class Polar(Function):
    """It has two outputs, saves one, and has only a reverse rule."""

    def forward(ctx, x, y):
        radius = (x * x + y * y).sqrt()
        ctx.save_for_backward(x, y, radius)
        return radius, y.atan2(x)

    def backward(ctx, by_radius, by_angle):
        x, y, radius = ctx.saved_tensors
        along, across = by_radius / radius, by_angle / (radius * radius)
        return along * x - across * y, along * y + across * x


@pytest.mark.parametrize("seed", range(4))
def test_a_function_with_only_a_reverse_rule(seed):
    function = lambda x, y: Polar.apply(x.exp(), y)
    check_transforms(function, uniform(5), uniform(2, 5), read=interpret, seed=seed)


class Doubled(Function):
    """Its rule isn't the derivative of its value."""

    def forward(ctx, x):
        return x.round()

    def backward(ctx, g):
        return g * 2


def test_every_transform_follows_the_users_rule():
    x = Tensor(uniform(2, 2))
    assert jvp(Doubled.apply, (x,), (x * 0 + 1,))[1].tolist() == [[2, 2], [2, 2]]
    assert grad(lambda x: vmap(vmap(Doubled.apply))(x).sum())(x).tolist() == [[2, 2], [2, 2]]
    for function in (jacobian(Doubled.apply), jit(jacobian(Doubled.apply))):
        assert function(x[0]).tolist() == [[2, 0], [0, 2]]


def test_a_backward_that_leaves_the_graph_has_no_transpose():
    class Host(Doubled):
        def backward(ctx, g):
            return Tensor(g.numpy() * 2)

    with pytest.raises(RuntimeError, match="forward mode needs"):
        jvp(Host.apply, (Tensor([1.0]),), (Tensor([1.0]),))


def test_a_tangent_that_is_known_to_be_zero_meets_no_infinite_slope():
    function = lambda x: np.sqrt(np.floor(x))
    assert jvp(function, (0.5,), (1.0,))[1] == grad(function)(0.5) == 0
