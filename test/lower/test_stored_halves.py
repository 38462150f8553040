"""What passes between kernels in a network of halves is stored as halves."""

import numpy as np

from llgrad import Tensor
from llgrad.lower.kernel import stores_of


def test_no_layer_stores_float32():
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape).astype(np.float16) for shape in ((24, 16), (16, 16)))
    weight, bias = Tensor(w), Tensor(w[0])
    hidden = Tensor(x).layernorm().linear(weight, bias).gelu()
    result = (hidden @ weight).softmax(-1)
    items = result.schedule()
    assert [[x.src[0].dtype for x in stores_of(item.ast)] for item in items] == [[np.float16]] * 4
    got, expected = result.numpy(), Tensor(x)
    for step in (
        Tensor.layernorm,
        lambda x: x.linear(weight, bias),
        Tensor.gelu,
        lambda x: x @ weight,
    ):
        expected = step(expected).realize()
    np.testing.assert_array_equal(got, expected.softmax(-1).numpy())
