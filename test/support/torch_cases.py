"""Operations written for both llgrad and PyTorch, and the inputs to try them on."""

import numpy as np
import torch
import torch.nn.functional as F

from llgrad import Tensor

INF, NAN = np.inf, np.nan
KINKS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 3.0, -3.0, 6.0, 250.0, -250.0]


def both(text):
    """A case that reads the same in both libraries."""
    return text, text


def functional(name, *arguments):
    listed = "".join(f", {argument!r}" for argument in arguments)
    return f"x.{name}({listed[2:]})", f"F.{name}(x{listed})"


def evaluate(case, arrays, requires_grad=False):
    """The operands and the result, for llgrad and then for PyTorch."""
    ours = [Tensor(array, requires_grad=requires_grad) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=requires_grad) for array in arrays]
    fronts = [(ours, {"T": Tensor, "t": Tensor}), (theirs, {"T": torch, "t": torch.tensor, "F": F})]
    return [
        (operands, eval(text, {"put": put, **names, **dict(zip("xyz", operands))}))
        for text, (operands, names) in zip(case, fronts)
    ]


def put(target, key, value):
    target = target.clone()
    target[key] = value
    return target


def assert_same(ours, theirs, tolerance=None):
    assert ours.dtype.name == str(theirs.dtype).removeprefix("torch.")
    assert ours.shape == tuple(theirs.shape)
    if not theirs.is_floating_point():
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
        return
    tolerance = tolerance or {2: 2e-2, 4: 2e-5, 8: 1e-8}[ours.dtype.itemsize]
    actual, expected = ours.numpy().astype(float), theirs.detach().double().numpy()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(len(shapes))
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def tied(*shapes):
    """Few distinct values, zero among them."""
    return [np.asarray(array.round() + 0) for array in normal(*shapes)]


UNARY = [
    *(
        both(f"x.{name}()")
        for name in (  # noqa: SIM905
            "neg abs sign sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sin cos "
            "tan asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil trunc round relu "
            "sigmoid"
        ).split()
    ),
    *(
        functional(name)
        for name in (  # noqa: SIM905
            "relu6 leaky_relu elu selu silu hardswish hardsigmoid hardtanh mish softplus softsign "
            "logsigmoid gelu"
        ).split()
    ),
    functional("leaky_relu", 0.2),
    functional("elu", 0.3),
    functional("celu", 0.3),
    functional("softplus", 2.5),
    ("x.gelu(approximate='tanh')", "F.gelu(x, approximate='tanh')"),
    *(both(f"x ** {exponent}") for exponent in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)),
    *map(both, ("2 ** x", "0 ** x", "3 - x", "3 / x", "x % 2", "x.clamp(-1, 1)", "x.clamp(1, -1)")),
    *map(both, ("x.clamp(min=0)", "x.clip(max=0.5)", "x.double()", "x.masked_fill(x > 1, -2)")),
]

BINARY = [
    *(both(f"x {symbol} y") for symbol in ("+", "-", "*", "/", "%", "**")),
    *(both(f"x.{name}(y)") for name in ("maximum", "minimum", "fmod", "logaddexp", "atan2")),
    *(both(f"x.div(y, rounding_mode={mode!r})") for mode in ("floor", "trunc")),
    *map(both, ("x.lerp(y, 0.3)", "x.lerp(y, x)", "x.clamp(min=y)", "x.clamp(max=y)")),
    ("(x > y).where(x, y)", "T.where(x > y, x, y)"),
]

# Each takes a tensor of shape (3, 4, 5), and some also suit one with no axes or no elements.
ANY_SHAPE = [
    *map(both, ("x.sum()", "x.sum(0)", "x.prod()", "x.prod(-1)", "x.mean()", "x.mean(dim=-1)")),
    *map(both, ("x.cumsum(0)", "x.cumprod(-1)", "x.softmax(-1)", "x.log_softmax(0)")),
    *map(both, ("x.logsumexp(-1)", "x.flatten()", "x.squeeze()", "x.unsqueeze(-1)", "x[None]")),
    *map(both, ("x[...]", "x.flip(0)", "x.roll(2)", "x.transpose(0, -1)", "T.stack([x, x * 2])")),
    *map(both, ("x[x > 0]", "put(x, x > 0, 7.0)", "x.repeat_interleave(2)", "x[True]")),
    ("x.sort(-1)[0]", "x.sort(dim=-1, stable=True)[0]"),
]
INDEX = "t([[[0, 2], [2, 2]], [[1, 0], [2, 1]]])"
ONE_SHAPE = [
    *map(both, ("x.sum((0, 2), keepdim=True)", "x.mean((-1, 0))", "x.var()", "x.std(1)")),
    *map(both, ("x.var((0, 1), correction=0)", "x.max()", "x.min()", "x.logsumexp((0, 1))")),
    ("x.max(1)", "x.amax(1)"),
    ("x.min((0, 2), keepdim=True)", "x.amin((0, 2), keepdim=True)"),
    ("x.layernorm((1, 2))", "F.layer_norm(x, (4, 5))"),
    ("x.sort(0, descending=True)[0]", "x.sort(dim=0, descending=True, stable=True)[0]"),
    ("x.kthvalue(2, 1)[0]", "x.sort(dim=1, stable=True)[0][:, 1]"),
    ("x.median(2)[0]", "x.sort(dim=2, stable=True)[0][..., 2]"),
    ("x.topk(2, 1)[0]", "x.sort(dim=1, descending=True, stable=True)[0][:, :2]"),
    *map(both, ("x.reshape(5, -1)", "x.permute(2, 0, 1).reshape(-1)", "x.unflatten(1, (2, -1))")),
    *map(both, ("x[:, :1].expand(2, -1, 6, 5)", "x.repeat(2, 1, 2, 1)", "x.flip(0, 2)")),
    *map(both, ("x.roll((1, -7), (0, 2))", "x.tril()", "x.triu(2)", "x.tril(-1)")),
    *map(both, ("T.cat([x, x[:, :0], x[:, 1:] * 2], 1)", "T.stack((x, -x), dim=-1)")),
    *map(both, ("T.cat(x.split(2, 2)[::-1], dim=2)", "x.chunk(3, 1)[1]", "x.split([1, 2])[1]")),
    *map(
        both, ("x.unfold(2, 3, 1)", "x.unfold(1, 2, 2)", "x.unfold(2, 1, 3)", "x.unfold(0, 3, 1)")
    ),
    *map(both, ("x.flatten().unfold(0, 20, 7)", "x[1, ::2, 1:-1]", "x[..., None, -1]", "x[5:]")),
    *map(both, ("x[[2, 0, 2]]", "x[:, t([[0], [-1]]), [1, 2]]", "x[[0, 1], :, [4, 4]]")),
    *map(both, ("x[1, :, [0, 3]]", "x[[0, 1], 2, [4, 4]]", "x[t(1)]", "x[:, x[0] > 0]", "x[[]]")),
    *map(both, ("x[x[:, 0, 0] > -9, 1:]", "x[[0, 1], None, [1, 2]]", "x[[0, 1], ..., [1, 2]]")),
    *map(both, ("put(x, 1, x[0] * 2)", "put(x, (..., slice(1, 4, 2)), x[0, :, :1])")),
    *map(both, ("put(x, [2, 0], x[1] * 3)", "put(x, x > 0, x[x > 0] ** 2)")),
    *map(both, ("put(x, ([0, 1], slice(1, 3), [4, -2]), x[0, 0, :2])", f"x.gather(1, {INDEX})")),
    *map(
        both, (f"x.scatter(2, {INDEX}, 1.5)", "x.scatter(0, t([[[2, 1], [0, 0]]]), x[:1, :2, :2])")
    ),
    *(
        both(f"x.scatter_reduce(2, {INDEX}, x[1:, 2:, 3:], {how!r}, include_self={own})")
        for how in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ),
    *(
        (f"x.pad({widths}, {mode!r})", f"F.pad(x, {widths}, {mode!r})")
        for mode in ("constant", "reflect", "replicate", "circular")
        for widths in ((2, 3), (1, 0, 3, 2), (-1, 2, 1, -2))
    ),
    ("x.pad(((1, 0), None, (0, 2)), value=3)", "F.pad(x, (0, 2, 0, 0, 1, 0), value=3)"),
]

PRODUCTS = [
    *(
        (both("x @ y"), shapes)
        for shapes in (
            [(5,), (5,)],
            [(5,), (2, 5, 3)],
            [(2, 3, 5), (5,)],
            [(7, 19), (19, 33)],
            [(2, 1, 3, 5), (4, 5, 2)],
            [(3, 1), (1, 2)],
            [(3, 0), (0, 2)],
            [(0, 3), (3, 2)],
        )
    ),
    *(
        (both(f"T.einsum({formula!r}, {', '.join('xyz'[: len(shapes)])})"), shapes)
        for formula, shapes in {
            "ii": [(4, 4)],
            "iji->ji": [(3, 2, 3)],
            "ba": [(2, 3)],
            "i,j": [(3,), (4,)],
            "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
            "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
            "i...,i->": [(3, 2), (3,)],
            "ij,jk->k": [(2, 1), (3, 4)],
            "ab, cd, bc -> da": [(2, 3), (4, 5), (3, 4)],
            ",i->i": [(), (3,)],
        }.items()
    ),
]
