"""A call in PyTorch's spelling gives PyTorch's answer, or a TypeError that gives ours."""

import numpy as np
import pytest

from llgrad import Tensor, dtypes, nn

VALUES = [[1.0, 5.0], [7.0, 2.0]]


def names():
    x = Tensor(VALUES)
    image, kernel = x.reshape(1, 1, 2, 2), Tensor.ones(1, 1, 1, 1)
    modules = {"Tensor": Tensor, "dtypes": dtypes, "nn": nn}
    return {**modules, "x": x, "image": image, "kernel": kernel, "labels": Tensor([0, 1])}


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        ("x.max(dim=1)[0]", "argmax"),
        ("x.min(0, True)[1]", "argmin"),
        ("[values for values, indices in [x.max(-1)]]", "argmax"),
        ("x.max(1).indices", "argmax"),
        ("x.max(Tensor(0))", "maximum"),
        ("x.where(x > 2, 0.0)", r"condition.where\(x, y\)"),
        ("x.where(condition=x > 2, other=x)", r"where\(x, y\)"),
        ("x.var(1, False)", "correction=1"),
        ("x.std(False)", "correction=1"),
        ("x.std(1, False, True)", "correction=1"),
        ("Tensor.normal(0, 1, (2,))", "mean=0.0"),
        ("x.view(dtypes.int32)", "bitcast"),
        ("x.to(dtypes.half)", "cast"),
        ("x.dropout(0.5, True)", r"dropout\(p=0.5\)"),
        ("x.cross_entropy(labels, x[0])", "by name"),
        ("x.nll_loss(labels, None, False)", "by name"),
        ("x.mse_loss(x, False)", "by name"),
        ("image.conv2d(kernel, None, 1, 1)", "by name"),
        ("image.conv_transpose2d(kernel, None, 2)", "by name"),
        ("image.max_pool2d(2, 2, 1)", r"by name. It is max_pool2d\("),
        ("image.avg_pool2d((2, 2), 1, (0, 1))", "by name"),
        ("image.max_pool2d(2, 2, 1, 2)", "by name"),
        ("image.avg_pool2d(2, 2, 1, True)", "by name"),
        ("image.interpolate(None, 2.0)", "by name"),
        ("nn.BatchNorm2d(4, 1e-5, 0.01)", "momentum=0.1"),
        ("nn.BatchNorm2d(4, 1e-5, None)", "momentum=0.1"),
        ("nn.ConvTranspose2d(2, 2, 3, 1, 0, 0, 2)", "by name"),
        ("nn.ConvTranspose2d(2, 2, 3, 1, 0, 0, 1, True)", "by name"),
        ("nn.Conv2d(1, 1, 1, padding_mode='reflect')", r"It is Conv2d\(in_channels"),
        ("nn.optim.SGD([x], 0.1, 0.9, 0.1)", "by name"),
        ("nn.optim.SGD([x], 0.1, 0.9, 0, 1e-4)", "by name"),
        ("nn.optim.Adam([x], 0.1, (0.5, 0.5))", "b1=..., b2="),
        ("nn.optim.AdamW([x], betas=(0.5, 0.5))", "b1=0.9, b2=0.999"),
    ],
)
def test_refused(call, ours):
    with pytest.raises(TypeError, match=ours):
        eval(call, names())


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("x - x.max(1, keepdim=True)", [[-4, 0], [0, -5]]),
        ("x.max(dim=1)", [5, 7]),
        ("x.max(axis=1)[0]", 5),
        ("x.max(1)[:, None]", [[5], [7]]),
        ("Tensor.stack(*x.max(1))", [5, 7]),
        ("sum(value for _, value in zip(labels, x.min(1)))", 3),
        ("x.var(1, False, False)", [4, 6.25]),
        ("image.max_pool2d(2, 2, 1, 0).flatten()", [7]),
        ("image.max_pool2d(2, 2, 1, 1).flatten()", [1, 5, 7, 2]),
        ("image.avg_pool2d(2, 2, 1, 0).flatten()", [3.75]),
        ("Tensor(nn.optim.SGD([x], 0.5, 0, 0.25).weight_decay)", 0.25),
        ("x.var(1, unbiased=False)", [4, 6.25]),
        ("x.var(1, True, 0)", [[4], [6.25]]),
        ("x.sort(dim=1, stable=True).indices", [[0, 1], [1, 0]]),
        ("x.topk(1).values", [[5], [7]]),
        ("x.sub(x, alpha=3)", [[-2, -10], [-14, -4]]),
        ("x.scatter(1, labels[:, None], value=0)", [[0, 5], [7, 0]]),
        ("x[..., None].conv1d(Tensor.ones(2, 1, 1), None, 2)[..., 0]", VALUES),
        ("x.mse_loss(target=x + 2)", 4),
        ("Tensor.arange(start=1, end=3)", [1, 2]),
        ("nn.BatchNorm(num_features=2, momentum=0.5).weight", [1, 1]),
        ("nn.BatchNorm(2, 1e-5, True, True, 0.5).weight", [1, 1]),
        ("nn.RMSNorm((2, 2), None)(x)", np.array(VALUES) / 19.75**0.5),
        ("nn.optim.SGD([x], 0.5, 0.9, 0.1, True).lr", [0.5]),
    ],
)
def test_accepted(call, expected):
    np.testing.assert_allclose(eval(call, names()).numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("name", dtypes.__all__)
def test_a_dtype_in_a_string_is_that_of_dtypes(name):
    made = Tensor([1]).cast(name), Tensor([1], dtype=name), Tensor.ones(1, dtype=name)
    assert {tensor.dtype for tensor in made} == {getattr(dtypes, name)}


def test_a_library_may_look_for_values():
    assert not hasattr(Tensor(VALUES).max(1), "values")


def test_an_error_from_inside_a_method_is_left_as_it_is():
    with pytest.raises(TypeError, match="^the result must be a float"):
        Tensor([1]).mean(dtype="int")
