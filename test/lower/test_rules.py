"""Each rewrite rule keeps its node's value, and none is dead."""

import gc
import itertools
import sys
from fractions import Fraction
from random import Random

import numpy as np
import pytest

from llgrad import Device, Tensor, jit
from llgrad.engine.buffer import upload
from llgrad.ir.dtype import BOOL, as_dtype, is_float
from llgrad.ir.graph import toposort
from llgrad.ir.ops import COMPARISONS, ELEMENTWISE, TRANSCENDENTAL, Op
from llgrad.ir.rewrite import Rules
from llgrad.ir.uop import FALSE, UOp, const
from llgrad.ir.verify import _ARITIES, MalformedGraphError, verify_tensor
from llgrad.llvm import passes
from llgrad.lower.legalize import legalization
from llgrad.lower.machine import BARE, TargetFeatures
from llgrad.lower.ranges import conditions
from llgrad.opencl import passes as opencl_passes
from llgrad.testing import check_program, sample_array
from llgrad.testing.estimates import Estimate, describe_mismatch
from llgrad.testing.interpreter import Interpreter
from llgrad.testing.samples import DTYPES, awkward_values
from support.loop_programs import load, param

LANES = 128
TYPES = [as_dtype(name) for name in DTYPES]
RULES = Rules(legalization, conditions)
INTERPRETED = ELEMENTWISE | {Op.CONST, Op.BUFFER, Op.STACK, Op.RARE, Op.LANES}
ON_REALS = ELEMENTWISE - {Op.COMPLEX, Op.REAL, Op.IMAG}  # complex values are split before this

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fused(a, b, c, unfused):
    """A remainder relies on the product not being rounded."""
    if not np.isfinite([a, b, c]).all():
        return unfused
    exact = Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
    if abs(exact) > sys.float_info.max or exact == float(unfused):
        return unfused
    return float(exact)


class VectorInterpreter(Interpreter):
    """Also knows the vectors and the bare instructions that rules produce."""

    def _evaluate(self, node, src):
        if node.op is Op.LANES:
            return Estimate(np.array(node.arg, node.dtype))
        if node.op is Op.STACK:
            return Estimate(np.stack([x.value for x in src]))
        if node.op is Op.RARE:
            return super()._evaluate(UOp(Op.WHERE, node.dtype, node.src), src)
        if node.op is Op.DIV and node.arg == BARE and not is_float(node.dtype):
            a, b = (x.value for x in src)
            return Estimate(np.asarray((a - np.fmod(a, b)) // b))
        if node.op is Op.FMA and is_float(node.dtype):
            found = super()._evaluate(node, src)
            exact = np.vectorize(fused, [np.float64])(*[x.value for x in src], found.value)
            return found._replace(value=exact.astype(node.dtype))
        if node.op is Op.BITCAST:  # a rule may build a NaN and then look at its bits
            return Estimate(src[0].value.view(node.dtype), src[0].slack)
        return super()._evaluate(node, src)


def operand(random, dtype, depth):
    choice = random.random()
    if choice < 0.35:
        values = [0, 1, -1, 3, -3, 8, 0.25, -0.0, random.choice(awkward_values(dtype)).item()]
        return const(random.choice(values), dtype)
    if choice < 0.45 and dtype == BOOL:
        return UOp(Op.LANES, BOOL, (), tuple(random.random() < 0.5 for _ in range(LANES)))
    if choice < 0.55 and depth:
        if dtype == BOOL:
            return operand(random, BOOL, 0) & upload(np.array(True), Device.default)
        alike = [other for other in TYPES if other.itemsize == dtype.itemsize and other != BOOL]
        return operand(random, random.choice(alike), 0).bitcast(dtype)
    array = sample_array([LANES], dtype, "awkward", random.randrange(1000))
    return upload(array, Device.default)


def random_nodes(repeats):
    """Each well-formed operation on each dtype, with a target's features."""
    random = Random(0)
    for op, dtype, _ in itertools.product(sorted(ON_REALS), TYPES, range(repeats)):
        for result in TYPES if op in (Op.CAST, Op.BITCAST) else [dtype] * (1 + 9 * (dtype == BOOL)):
            dtypes = [BOOL, dtype, dtype] if op is Op.WHERE else [dtype] * _ARITIES[op]
            sources = tuple(operand(random, each, 1) for each in dtypes)
            node = UOp(op, BOOL if op in COMPARISONS else result, sources)
            try:
                verify_tensor(node)
            except MalformedGraphError as error:
                if "LANES" not in str(error):
                    continue
            same = op in (Op.CAST, Op.BITCAST) and result == dtype
            if not same and not (op in (Op.BITCAST, Op.NEG, Op.SUB) and BOOL in (dtype, result)):
                yield node, TargetFeatures(*[random.random() < 0.5 for _ in TargetFeatures._fields])


@pytest.mark.parametrize("repeats", [2, pytest.param(20, marks=pytest.mark.stress)])
def test_each_step_of_legalizing_keeps_the_value(repeats):
    checked = 0
    for node, features in random_nodes(repeats):
        interpreter = VectorInterpreter()
        # Operations that a rule makes are rewritten in turn.
        for new in dict.fromkeys([RULES.apply(node, features), RULES.rewrite(node, features)]):
            if new is node or any(x.op not in INTERPRETED for x in toposort(new)):
                continue
            expected = Interpreter._evaluate(
                interpreter, node, [interpreter.estimate(x) for x in node.src]
            )
            actual = np.broadcast_to(interpreter.estimate(new).value, expected.value.shape)
            assert describe_mismatch(actual, expected) is None, f"{node}\nbecame\n{new}"
            checked += 1
    assert checked > 400 * repeats


@pytest.fixture
def idle_rules(monkeypatch):
    """The names of the rules that have not yet changed a node."""
    idle = set()

    def watched(function):
        name = f"{function.__module__}.{function.__name__}"
        idle.update([name] if name.startswith("llgrad.") else [])

        def rule(**bound):
            if (result := function(**bound)) is not None:
                idle.discard(name)
            return result

        return rule

    for rules in [x for x in gc.get_objects() if type(x) is Rules]:
        table = {
            op: [(pattern, watched(function), flag) for pattern, function, flag in entries]
            for op, entries in rules._by_op.items()
        }
        monkeypatch.setattr(rules, "_by_op", table)
    return idle


def indexing():
    """Reaches the rules for indices and memory, which only a whole kernel can check."""
    x = Tensor(sample_array([6, 37], "float32"))
    yield x.T.reshape(-1)[1:200:3] / 4 + Tensor.arange(67)
    yield x[:, :3].pad([(1, 1), (9, 2)]).cat(x[:1, :14], x[:2, :14]).sum(0)
    yield x.T[Tensor([3, 1, 36])].flip(0) * x[:3, :6].half()
    yield x.repeat(20, 9) @ x.repeat(11, 9).T
    yield x.pad([(0, 0), (1, 1)]).unfold(1, 3, 1).max(-1)


def spellings():
    """Reaches the rules of the canonical form."""
    x = Tensor(sample_array([6, 7], "float32"))
    yield (x[:, :, None] * x.T * 2).permute(2, 0, 1).sum(2) * x[0, 0].expand(6, 6)
    yield x.argmax(1)
    x[1:] = x[:-1] * 2
    yield x


def halving_sines(x):
    """Reaches the rules of routines."""
    for _ in range(20):
        x = np.sin(x) / 2
    return x


def test_every_rule_fires(idle_rules):
    assert len(idle_rules) > 50
    for node, features in random_nodes(1):
        if node.op not in TRANSCENDENTAL or node.dtype.name == "float32":
            for rules in (conditions, passes._RULES, opencl_passes._RULES, opencl_passes.ptx):
                rules.apply(node, features)
    flag = upload(np.array(True), Device.default)
    rare = UOp(Op.RARE, BOOL, (flag, flag, ~flag))
    assert opencl_passes._RULES.apply(rare) is flag.where(flag, ~flag)
    opencl_passes.ptx.apply(flag.cast(as_dtype("float32")).cast(as_dtype("bfloat16")))
    number = flag.cast(as_dtype("float32"))
    legalization.apply(number.apply(Op.FMOD, 3), TargetFeatures(has_fma=True))
    for rules in (conditions, legalization):
        masked = load(param(0, np.int8), 0, mask=FALSE)
        assert rules.rewrite(masked, TargetFeatures()) is const(0, masked.dtype)
    for plan in (0, 1):
        check_program(indexing, device="CPU", plan=plan)
    check_program(spellings, device="CPU")
    jit(halving_sines, strict=True)(np.ones(64))
    assert not idle_rules
