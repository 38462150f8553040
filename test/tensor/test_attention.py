"""Scaled dot-product attention."""

import numpy as np
import pytest

from llgrad import Tensor
from support.slopes import assert_matches, random_arrays

SHAPES = (2, 4, 5, 3), (2, 4, 7, 3), (2, 4, 7, 6)
attention = Tensor.scaled_dot_product_attention


def attend(q, k, v, bias=0, scale=3**-0.5):
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(q @ k.mT * scale + bias)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def test_an_added_mask_has_a_gradient():
    assert_matches(attention, attend, *random_arrays(*SHAPES, (4, 5, 7)))


def test_causal_with_grouped_heads():
    assert_matches(
        lambda *qkv: attention(*qkv, is_causal=True, enable_gqa=True, scale=0.3),
        lambda *qkv: attend(*qkv, np.where(np.tri(5, 7), 0, -np.inf), 0.3),
        *random_arrays((2, 4, 5, 3), (2, 2, 7, 3), (2, 2, 7, 6)),
    )


@pytest.mark.parametrize("added", [False, True])
def test_a_fully_masked_row_gives_zeros(added):
    mask = np.tri(5, 7, -1, bool)
    bias = np.where(mask, 0, -np.inf)
    assert_matches(
        lambda *qkv: attention(*qkv, Tensor(bias if added else mask)),
        lambda *qkv: attend(*qkv, bias),
        *random_arrays(*SHAPES),
    )


def test_large_scores_do_not_overflow():
    q, k, v = Tensor([[100.0]]), Tensor([[100.0], [-100.0]]), Tensor([[1.0], [2.0]])
    assert attention(q, k, v).tolist() == [[1.0]]


def test_dropout_applies_to_the_weights():
    Tensor.manual_seed(0)
    with Tensor.train():
        result = attention(Tensor.ones(64, 1), Tensor.ones(2, 1), Tensor.ones(2, 1), dropout_p=0.5)
    assert set(result.numpy().flat) == {0, 1, 2}


def test_errors():
    q, k, v = (Tensor.ones(*shape) for shape in SHAPES)
    with pytest.raises(ValueError, match=r"\(2, 4, 5, 3\).*\(2, 4, 7, 6\)"):
        attention(q, v, v)
    with pytest.raises(ValueError, match="enable_gqa"):
        attention(q, k[:, :2], v[:, :2])
    with pytest.raises(ValueError, match="mask"):
        attention(q, k, v, Tensor.ones(3, 3))
    with pytest.raises(TypeError, match="mask"):
        attention(q, k, v, Tensor([1]))
