"""Rules for random operations. Their states are drawn from PyTorch's generator at each call."""

from collections.abc import Callable
from typing import Any

from llgrad.ir.dtype import BOOL, FLOAT32, FLOAT64, INT64
from llgrad.ir.uop import UOp, const
from llgrad.ops import random
from llgrad.ops.axes import static
from llgrad.ops.elementwise import widen
from llgrad.ops.wrappers import contiguous
from llgrad.torch.rules.table import Operation, rule


def _drawing(names: str, build: Callable[..., UOp]) -> None:
    """Enter a rule whose arguments end with a generator, which must be the default one."""

    def checked(op: Operation, *args: Any) -> UOp:
        if args[-1] is not None:
            raise ValueError("it has a generator of its own")
        return build(op, *args[:-1])

    rule(names)(checked)


def _uniform(op: Operation, low: float = 0, high: float = 1) -> UOp:
    return random.uniform(op.draw(), op.shape, op.dtype, low, high)


def _normal(op: Operation, mean: float = 0, deviation: float = 1) -> UOp:
    return random.normal(op.draw(), op.shape, op.dtype, mean, deviation)


def _integers(op: Operation, low: int, high: int) -> UOp:
    return random.integers(op.draw(), op.shape, INT64, static(low), static(high))


def _bernoulli(op: Operation, x: UOp, probability: float) -> UOp:
    dtype = FLOAT64 if op.dtype == FLOAT64 else FLOAT32
    if not 0 <= probability <= 1:
        raise ValueError(f"a probability can't be {probability}")
    return _uniform(op._replace(dtype=dtype)) < probability


rule("rand.default rand_like.default")(lambda op, *_: _uniform(op))
rule("randn.default randn_like.default")(lambda op, *_: _normal(op))
rule("randint.default")(lambda op, high, *_: _integers(op, 0, high))
rule("randint.low")(lambda op, low, high, *_: _integers(op, low, high))
rule("randint_like.default")(lambda op, x, high, *_: _integers(op, 0, high))
rule("randint_like.low_dtype")(lambda op, x, low, high, *_: _integers(op, low, high))
rule("randperm.default")(lambda op, count, *_: random.permutation(op.draw(), static(count), INT64))
_drawing("uniform", lambda op, x, *bounds: _uniform(op, *bounds))
_drawing("normal_functional", lambda op, x, *moments: _normal(op, *moments))
_drawing("bernoulli.p", _bernoulli)
_drawing("multinomial", lambda op, *args: random.multinomial(op.draw(), *args))


@rule("native_dropout")
def _dropout(op: Operation, x: UOp, probability: float, trains: bool | None) -> list[UOp]:
    if trains is False:
        return [x, const(True, BOOL)]
    drawn = random.Dropout.of(op.draw(), probability, x.shape, op.working)
    kept = contiguous(drawn.is_kept(random.is_huge(x.shape)))
    return [widen(x) * kept.where(drawn.scale, 0), kept]
