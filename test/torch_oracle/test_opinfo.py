"""The backend on PyTorch's own samples of each operation: results, dtypes and gradients."""

import random

import pytest
import torch

from llgrad.torch.decompositions import decompositions
from llgrad.torch.rules import find_rule
from support.opinfo import INFOS, check_sample, samples

# One for each family of rules. These must compile whole.
_QUICK = """
    div.floor_rounding clamp to sum var max.reduction_with_dim cumsum topk addmm cat split
    diagonal_scatter unfold __getitem__ index_add scatter_reduce.mean index_copy
    nn.functional.conv_transpose1d nn.functional.max_pool2d nn.functional.avg_pool2d
    nn.functional.adaptive_avg_pool2d nn.functional.group_norm nn.functional.batch_norm
    nn.functional.nll_loss nn.functional.pad.reflect
"""
QUICK = _QUICK.split()
OTHER_DTYPES = [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool]


def _core_operations():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    for name in sorted(names):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if torch.Tag.core in operation.tags and overload != "out":
            yield operation


def test_nearly_all_core_operations_compile():
    core = list(_core_operations())
    lacking = [str(x) for x in core if not (find_rule(x) or x in decompositions())]
    lacking = [name for name in lacking if ".sym_" not in name]  # sizes are no operations here
    assert len(core) > 180 and len(lacking) <= 0.05 * len(core), lacking


@pytest.mark.parametrize("name", QUICK)
def test_a_sample(name):
    dtype = torch.int32 if name == "div.floor_rounding" else torch.float32
    (sample,) = samples(name, dtype, 1)
    _, report = check_sample(name, sample, dtype)
    assert report.graphs and not report.fallbacks, report


@pytest.mark.stress
@pytest.mark.parametrize("name", INFOS)
def test_many_samples(name):
    dtypes = [torch.float32, random.Random(name).choice(OTHER_DTYPES)]
    chosen = [(x, dtype) for dtype in dtypes for x in samples(name, dtype, 4)]
    if not [found for sample, dtype in chosen if (found := check_sample(name, sample, dtype))]:
        pytest.skip("no sample can be traced as one graph")


@pytest.mark.stress
@pytest.mark.parametrize("name", QUICK)
def test_run_time_sizes(name):
    for sample in samples(name, torch.float32, 2):
        check_sample(name, sample, torch.float32, dynamic=True)
