"""Complex tensors: making, sharing and saving them. torch_oracle has their values and gradients."""

import pickle

import numpy as np
import pytest

from llgrad import Tensor, dtypes, jit
from llgrad.nn.state import load_state_dict, safe_load, safe_save
from llgrad.testing import check_program, sample_array


def test_making_and_reading():
    z = Tensor([1j, 2])
    assert z.dtype == dtypes.complex64 and repr(z).startswith("<Tensor complex64[2]")
    assert z.tolist() == [1j, 2] and complex(z[0]) == 1j and f"{z[0]:.1f}" == "0.0+1.0j"
    assert Tensor.full(2, 3j, dtype=complex).numpy().tolist() == [3j, 3j]
    assert Tensor.zeros(2, dtype="cfloat").pad((1, 0), value=1j).tolist() == [1j, 0, 0]
    assert pickle.loads(pickle.dumps(z.imag)).tolist() == [1, 0]


def test_the_tail_of_a_strided_read_stays_in_bounds_with_wide_vectors():
    def program():
        yield Tensor(sample_array([100, 4], "complex128")).T.sum(0)

    check_program(program, device="CPU", plan=724368)


def test_a_part_is_a_view_also_of_shared_memory_and_under_jit():
    array = np.array([1 + 2j, 3 + 4j, 5 + 6j])
    z = Tensor.from_numpy(array[::2])
    z.imag += 1
    assert array.tolist() == [1 + 3j, 3 + 4j, 5 + 7j]

    @jit
    def double(part):
        part *= 2
        return part[1:]

    z = Tensor(array)
    for _ in range(3):
        double(z.real)[0] = 1
    assert z.tolist() == [8 + 3j, 1 + 4j, 40 + 7j]


REFUSED = """z.relu(); z.max(); z.sort(); z < z; z.float(); z // 2; z.softmax(); z.layernorm()
    z.floor(); z.bitcast('float64'); z.real.assign(1j); z.clamp(0); z.gelu(); z.argmax()
    z.scaled_dot_product_attention(z, z); z.real.view_as_real(); Tensor(1j, dtype='float32')"""


@pytest.mark.parametrize("use", REFUSED.replace("\n   ", ";").split("; "))
def test_what_needs_real_numbers_says_so(use):
    with pytest.raises(TypeError, match="complex|imaginary"):
        eval(use, {"z": Tensor.ones(2, 2, dtype="complex64"), "Tensor": Tensor})


def test_a_complex_result_needs_a_gradient_to_start_from():
    with pytest.raises(RuntimeError, match="complex result"):
        (Tensor(1.0, requires_grad=True) * 1j).backward()


def test_checkpoints(tmp_path):
    saved = {"a": Tensor([[1j, 2]]).T, "b": Tensor(0.1j, dtype=complex), "c": Tensor([1.0, 2.0])}
    safe_save(saved, tmp_path / "z")
    loaded = safe_load(tmp_path / "z")
    for name, tensor in saved.items():
        np.testing.assert_array_equal(loaded[name].numpy(), tensor.numpy(), strict=True)
    with pytest.raises(TypeError, match="complex128"):
        load_state_dict({"b": Tensor(0.0)}, {"b": loaded["b"]})
