"""Programs that the fuzzer once found wrong, each under the plan that showed it and others."""

import pytest

from llgrad import Tensor, jit
from llgrad.testing import check_program, sample_array

FOUND = []


def found(plan, lengths=None):
    def add(program):
        FOUND.append(pytest.param(program, lengths, plan, id=program.__name__))

    return add


def whole(*shape, dtype="float32", **options):
    return Tensor(sample_array(shape, dtype, seed=len(shape)), **options)


@found(plan=576017)
def mask_that_is_scalar_in_one_half_and_false_in_the_other():
    for dtype in ("float32", "int64"):
        yield whole(1, 24, dtype=dtype).pad([(0, 3), (0, 1)])


@found(plan=635955)
def the_same_mask_reversed():
    yield whole(2, 33, dtype="int64").pad([(0, 3), (1, 3)]).flip(1)


@found(plan=330225)
def fold_over_a_range_that_was_cut_into_tasks():
    x = whole(2, 3, 7).transpose(-1, -2)
    yield (x * x.max((1, 2), keepdim=True)) @ whole(3, 4, dtype="bool")


@found(plan=679653)
def joined_vectors_of_bytes():
    yield whole(12, 16, dtype="int8").relu()


@found(plan=582149)
def int_arguments_that_change_together_and_then_part():
    step = jit(lambda x, n: (x == 1) * (n % 7) + (n % 7 + (n > 11)))
    for n in (6, 7, 9, 12, 8, 15):
        yield step(whole(3, 4), n)


@found(plan=1)
def attention_whose_scores_have_another_dtype():
    for scores, values in (("int32", "float32"), ("float64", "float32"), ("float32", "float64")):
        products = whole(12, 5, dtype=scores) @ whole(20, 5, dtype=scores).T
        yield products.cast(values).softmax(-1) @ whole(20, 4, dtype=values)


@found(plan=125414)
def a_threaded_procedure_with_no_workers():
    factors = whole(70, 3, 3).tanh() + Tensor.eye(3) * 12
    yield (factors @ factors.transpose(-1, -2)).cholesky()


@pytest.mark.parametrize(("program", "lengths", "plan"), FOUND)
def test_fault_stays_fixed(program, lengths, plan):
    for each in (plan, 0):
        check_program(program, lengths, plan=each)
