"""Both fronts' derivatives against PyTorch's, to second order, at zeros, ties, ends and infinities.

Where the value or PyTorch's derivative is NaN, any derivative will do. Those that PyTorch gets
wrong are in test/tensor/test_edge_derivatives.py.
"""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import llgrad.numpy as xp
from llgrad import Tensor
from support import torch_cases as cases
from support.torch_cases import INF, both

POINTS = np.array([0, 1, -1, 0.5, 2, 3, -3, 6, 800, -800, 1e200, 1e-200, INF, -INF])
PAIRS = np.array(list(itertools.product([0, 1, -1, 0.5, 2, INF, -INF], repeat=2))).T
ROWS = np.array(
    [
        *([0, 0, 0, 0], [0, 0, 0, 2], [0, 0, 2, 3], [2, 0, 3, 0], [2, 0, 3, 0.5], [1e-9, 2, 3, 1]),
        *([1, 1, 1, 1], [2, 2, -2, 1], [-1, 3, 0.5, 2], [800, -800, 1, 2]),
        *([-INF, 1, 2, 2], [INF, 1, 2, 0], [INF, INF, 1, 2], [-INF] * 4),
    ]
)
LABELS = f"t([1] * {len(ROWS)})"

UNARY = [
    *(case for case in cases.UNARY if "hardsigmoid" not in case[0]),  # PyTorch has one derivative
    ("x.hardsigmoid()", "F.relu6(x + 3) / 6"),
    *((f"np.{name}(x)", f"T.{name}(x)") for name in ("sign", "reciprocal", "nan_to_num")),
    *((f"np.power(x, {power})", f"x ** {power}") for power in (0, 4, 1.5, -1.5, 2.5)),
    ("np.cbrt(x)", "x.sign() * x.abs() ** (1 / 3)"),
    ("np.clip(x, -1, 1)", "x.clamp(-1, 1)"),
    ("np.polyval([1.0, 2, 3], x)", "(x + 2) * x + 3"),
]
BINARY = [
    *(case for case in cases.BINARY if case[0] != "x ** y"),
    *(
        (f"np.{f}(x, y)", f"T.{f}(x, y)")
        for f in ("hypot", "logaddexp2", "copysign", "fmax", "fmin")
    ),
    ("np.nextafter(x, y)", "x + 0"),
    ("x.mse_loss(y, 'none')", "(x - y) ** 2"),
    (
        "x.binary_crossentropy_logits(y.clamp(0, 1), 'none')",
        "F.binary_cross_entropy_with_logits(x, y.clamp(0, 1), reduction='none')",
    ),
]
ALONG_ROWS = [
    *(both(f"x.{name}(1)") for name in ("sum", "prod", "mean", "var", "std", "cumsum", "cumprod")),
    *(both(f"x.{name}(1)") for name in ("softmax", "log_softmax", "logsumexp")),
    *((f"np.nan{name}(x, 1)", f"x.{name}(1)") for name in ("sum", "prod", "mean", "cumprod")),
    *((f"np.nan{name}(x, 1, ddof=1)", f"x.{name}(1)") for name in ("var", "std")),
    *((f"np.linalg.norm(x, {p}, 1)", f"x.norm({p}, 1)") for p in (0, 1, 2, 3, 1.5, -1, "INF")),
    *(
        both(f"x[:, :2].scatter_reduce(1, t([[0, 0]] * {len(ROWS)}), x[:, 2:], {how!r})")
        for how in ("sum", "mean", "amax", "amin")
    ),
    ("np.linalg.norm(x.clip(-9, 9), 0.5, 1)", "x.clamp(-9, 9).norm(0.5, 1)"),
    ("np.prod(x.reshape(-1, 2, 2).clip(-9, 9), (1, 2))", "x.clamp(-9, 9).prod(1)"),
    ("np.max(x, 1) + np.nanmin(x, 1)", "x.amax(1) + x.amin(1)"),
    ("np.maximum.accumulate(x, 1)", "x.cummax(1)[0]"),
    ("np.sort(x, 1)", "x.sort(dim=1, stable=True)[0]"),
    ("np.gradient(x, axis=1)", "T.gradient(x, dim=1)[0]"),
    ("np.cross(x[:, :3], x[:, 1:])", "T.linalg.cross(x[:, :3], x[:, 1:])"),
    ("x.layernorm()", "F.layer_norm(x, (4,))"),
    ("x[:, None].max_pool1d(2, padding=1)", "F.max_pool1d(x[:, None], 2, padding=1)"),
    ("x[:, None].interpolate((7,))", "F.interpolate(x[:, None], 7, mode='linear')"),
    (f"x.cross_entropy({LABELS}, 'none')", f"F.cross_entropy(x, {LABELS}, reduction='none')"),
]


def ours(text, operands):
    if "np." not in text:
        return eval(text, {"T": Tensor, "t": Tensor, **operands})
    arrays = {name: xp.asarray(x) for name, x in operands.items()}
    return operands["x"]._new(eval(text, {"np": np, "INF": INF, **arrays}).uop)


def theirs(text, operands):
    return eval(text, {"T": torch, "t": torch.tensor, "F": F, "INF": INF, **operands})


def derivatives(evaluate, make, text, arrays):
    """The value, each gradient of its weighted sum, and theirs by the weights and the operands."""
    rng = np.random.default_rng(0)
    weights = lambda like: make(rng.uniform(1, 2, tuple(like.shape)), requires_grad=True)

    def gradients(y, seed, targets):
        total = (y * seed).sum()
        if make is Tensor:
            return total.gradient(*targets, create_graph=True)
        return torch.autograd.grad(total, targets, create_graph=True, materialize_grads=True)

    operands = [make(array, requires_grad=True) for array in arrays]
    value = evaluate(text, dict(zip("xy", operands)))
    first = gradients(value, seed := weights(value), operands)
    second = [h for g in first for h in gradients(g, weights(g), [seed, *operands])]
    return [np.array(x.detach().clone().tolist()) for x in (value, *first, *second)]


@pytest.mark.parametrize(
    ("case", "arrays"),
    [
        pytest.param(case, arrays, id=case[0])
        for group, arrays in [(UNARY, [POINTS]), (BINARY, PAIRS), (ALONG_ROWS, [ROWS])]
        for case in group
    ],
)
def test_derivatives(case, arrays):
    value, *found = derivatives(ours, Tensor, case[0], arrays)
    _, *expected = derivatives(theirs, torch.tensor, case[1], arrays)
    defined = ~np.isnan(value).reshape(len(value), -1).any(1)
    for mine, other in zip(found, expected, strict=True):
        mine, other = mine[defined], other[defined]
        np.testing.assert_allclose(mine[~np.isnan(other)], other[~np.isnan(other)], 1e-6, 1e-6)
