"""The operations of networks, with their gradients, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import llgrad
from llgrad import Tensor


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def compare(ours, theirs, *arrays, tolerance=1e-9):
    """Values, dtypes, and the gradients of the floating-point arrays."""
    floats = [array.dtype.kind == "f" for array in arrays]
    mine = [Tensor(array, requires_grad=flag) for array, flag in zip(arrays, floats)]
    other = [torch.tensor(array, requires_grad=flag) for array, flag in zip(arrays, floats)]
    result, expected = ours(*mine), theirs(*other)
    pairs = [(result, expected)]
    weights = normal(*expected.shape).astype(result.dtype)
    (result * Tensor(weights)).sum().backward()
    (expected * torch.tensor(weights)).sum().backward()
    pairs += [(a.grad, b.grad) for a, b in zip(mine, other) if b.grad is not None]
    for a, b in pairs:
        np.testing.assert_allclose(
            a.numpy(), b.detach().numpy(), rtol=tolerance, atol=tolerance, strict=True
        )


def geometries(count):
    rng = np.random.default_rng(count)
    for number in range(count):
        axes = number % 3 + 1
        draw = lambda low, high: tuple(rng.integers(low, high + 1, axes).tolist())
        options = {"stride": draw(1, 3), "dilation": draw(1, 2), "padding": draw(0, 2)}
        yield draw(7, 9), draw(1, 4 if axes < 3 else 2), options, int(rng.choice([1, 2, 4]))


@pytest.mark.parametrize(("image", "kernel", "options", "groups"), list(geometries(18)))
def test_convolution(image, kernel, options, groups):
    name = f"conv{len(kernel)}d"
    compare(
        lambda x, w, b: getattr(x, name)(w, b, groups, **options),
        lambda x, w, b: getattr(F, name)(x, w, b, groups=groups, **options),
        *(normal(2, 4, *image), normal(8, 4 // groups, *kernel), normal(8)),
    )


@pytest.mark.parametrize(("image", "kernel", "options", "groups"), list(geometries(12)))
def test_transposed_convolution(image, kernel, options, groups):
    name = f"conv_transpose{len(kernel)}d"
    extra = tuple(max(pair) - 1 for pair in zip(options["stride"], options["dilation"]))
    options = {**options, "groups": groups, "output_padding": extra}
    compare(
        lambda x, w, b: getattr(x, name)(w, b, **options),
        lambda x, w, b: getattr(F, name)(x, w, b, **options),
        *(normal(2, 4, *image), normal(4, 3, *kernel), normal(3 * groups)),
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_on_an_unbatched_image():
    compare(
        lambda x, w: x.conv2d(w, padding="same", dilation=(1, 2)),
        lambda x, w: F.conv2d(x, w, padding="same", dilation=(1, 2)),
        *(normal(2, 6, 7), normal(3, 2, 4, 2)),
    )


POOLS = list(itertools.product([2, (3, 2)], [None, 1, 3], [0, 1], [False, True]))


@pytest.mark.parametrize(("size", "stride", "padding", "ceil_mode"), POOLS)
def test_pooling_with_ties(size, stride, padding, ceil_mode):
    x = normal(2, 7, 8).round()
    x[1, :3, :3], x[1, 4, 4:6] = -np.inf, np.nan
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    compare(lambda x: x.max_pool2d(size, **options), lambda x: F.max_pool2d(x, size, **options), x)
    for include in (True, False)[: padding + 1]:
        compare(
            lambda x: x.avg_pool2d(size, **options, count_include_pad=include),
            lambda x: F.avg_pool2d(x, size, **options, count_include_pad=include),
            x[:1],
        )


@pytest.mark.parametrize(("name", "shape"), [("1d", (2, 3, 9)), ("3d", (1, 2, 5, 4, 6))])
def test_pooling_over_other_axes(name, shape):
    x = normal(*shape).round()
    for kind, options in [("max_pool", {"dilation": 2, "stride": 1}), ("avg_pool", {})]:
        ours, theirs = getattr(Tensor, kind + name), getattr(F, kind + name)
        compare(lambda x: ours(x, 2, **options), lambda x: theirs(x, 2, **options), x)
    ours, theirs = getattr(Tensor, "max_pool" + name), getattr(F, "max_pool" + name)
    options = {"kernel_size": 3, "stride": 2, "padding": 1, "return_indices": True}
    assert ours(Tensor(x), **options)[1].tolist() == theirs(torch.tensor(x), **options)[1].tolist()


@pytest.mark.parametrize(
    "target", [{"size": (9, 4)}, {"size": 1}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}]
)
@pytest.mark.parametrize(
    "mode",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
    ],
)
def test_interpolate(target, mode):
    compare(
        lambda x: x.interpolate(**target, **mode),
        lambda x: F.interpolate(x, **target, **mode),
        normal(2, 3, 5, 7),
    )


@pytest.mark.parametrize("heads", [4, 2, 1])
@pytest.mark.parametrize("masking", ["none", "causal", "bool", "float"])
def test_attention(heads, masking):
    mask = {"bool": [normal(2, 1, 5, 7) > 0.8], "float": [normal(4, 5, 7)]}.get(masking, [])
    options = {"is_causal": masking == "causal", "enable_gqa": heads != 4}
    compare(
        lambda *operands: Tensor.scaled_dot_product_attention(*operands, **options),
        lambda *operands: F.scaled_dot_product_attention(*operands, **options),
        *(normal(2, 4, 5, 3), normal(2, heads, 7, 3), normal(2, heads, 7, 6), *mask),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3), (0, 5)])
@pytest.mark.parametrize("extras", [False, True])
def test_class_losses(reduction, shape, extras):
    x, weight = normal(*shape), np.arange(1.0, 6)
    labels = np.array(np.random.default_rng(1).integers(0, 5, shape[:-1][:1] + shape[2:]))

    def options(make, **more):
        return {"reduction": reduction, **({"weight": make(weight), **more} if extras else {})}

    for ours, theirs, target, more in [
        (Tensor.cross_entropy, F.cross_entropy, labels, {"ignore_index": 3}),
        (Tensor.cross_entropy, F.cross_entropy, labels, {"label_smoothing": 0.2}),
        (Tensor.cross_entropy, F.cross_entropy, abs(x), {"label_smoothing": 0.2}),
        (Tensor.nll_loss, F.nll_loss, labels, {"ignore_index": 3}),
    ]:
        compare(
            lambda x, y: ours(x, y, **options(Tensor, **more)),
            lambda x, y: theirs(x, y, **options(torch.tensor, **more)),
            *(x, target),
        )


def test_elementwise_losses():
    p, y = np.array([[0, 1, 0, 1, 0.3, 1e-20], [0, 1, 1, 0, 0.6, 1]])
    x = np.array([-800, 800, 0, 0, 2, -3.0])
    compare(
        lambda p: p.binary_crossentropy(Tensor(y), "none"),
        lambda p: F.binary_cross_entropy(p, torch.tensor(y), reduction="none"),
        p,
        tolerance=1e-7,
    )
    compare(Tensor.binary_crossentropy_logits, F.binary_cross_entropy_with_logits, x, y)
    compare(Tensor.mse_loss, F.mse_loss, x, y)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, w: x.conv2d(w, stride=2), lambda x, w: F.conv2d(x, w, stride=2)),
        (Tensor.conv_transpose2d, F.conv_transpose2d),
        (lambda x, w: x.conv2d(w).max_pool2d(), lambda x, w: F.max_pool2d(F.conv2d(x, w), 2)),
        (
            lambda x, w: x.conv2d(w).flatten(1).cross_entropy(Tensor([3, 1])),
            lambda x, w: F.cross_entropy(F.conv2d(x, w).flatten(1), torch.tensor([3, 1])),
        ),
    ],
)
def test_gradient_penalties(ours, theirs):
    def our_gradient(x, w):
        return llgrad.grad(lambda x: ours(x, w).tanh().sum())(x)

    def their_gradient(x, w):
        return torch.autograd.grad(theirs(x, w).tanh().sum(), x, create_graph=True)[0]

    compare(our_gradient, their_gradient, normal(2, 2, 6, 6), normal(2, 2, 3, 3) / 4)
