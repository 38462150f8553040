"""Attention over a long text is one kernel, whose memory is linear in the length."""

import numpy as np
import pytest

from llgrad import Device, Tensor
from llgrad.engine import get_program

TOKENS, FEATURES = 16_384, 64


@pytest.mark.stress
def test_16384_tokens():
    q, k, v = np.random.default_rng(0).standard_normal((3, TOKENS, FEATURES), np.float32)
    query, key, value = (Tensor(x[None, None]) for x in (q, k, v))
    result = query.scaled_dot_product_attention(key, value, is_causal=True)
    (item,) = result.schedule()
    assert sum(get_program(item.ast, Device.default.renderer).workspace) <= 4 * q.nbytes
    found = result.numpy()[0, 0]
    for row in (0, 1, 8191, TOKENS - 1):
        weights = np.exp(k[: row + 1].astype(np.float64) @ q[row] / FEATURES**0.5)
        np.testing.assert_allclose(found[row], weights @ v[: row + 1] / weights.sum(), atol=1e-5)
