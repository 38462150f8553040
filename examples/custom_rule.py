"""Add a rewrite rule and override a kernel's plan, and measure what each changes."""

import numpy as np

from llgrad import Tensor, UOp, explain, jit, profile
from llgrad.ir import Op, Pat, Rules

rules = Rules()


@rules.rule(Pat(Op.MUL, Pat(Op.EXP, Pat.var("a")), Pat(Op.EXP, Pat.var("b"))))
def one_exponential(a: UOp, b: UOp) -> UOp:
    # llgrad would never do this itself: it rounds differently, and overflows elsewhere.
    return (a + b).apply(Op.EXP)


def likelihood(x: Tensor, y: Tensor) -> Tensor:
    return x.exp() * y.exp()


def main() -> None:
    x, y = Tensor.rand(30_000).realize(), Tensor.rand(30_000).realize()
    (kernel,) = explain(likelihood, x, y).kernels
    print(f"{kernel.name} can unroll by {kernel.plan['unroll'].options}")
    variants = {
        "default": jit(likelihood),
        "with the rule": jit(likelihood, rules=rules),
        "not unrolled": jit(likelihood, plans={kernel.name: {"unroll": 1}}),
    }
    for name, function in variants.items():
        np.testing.assert_allclose(function(x, y).numpy(), likelihood(x, y).numpy(), rtol=1e-6)
        with profile() as p:
            for _ in range(200):
                function(x, y)
        best = min(p.events, key=lambda event: event.seconds)
        print(f"{name:<14}{best.operations:>7,} operations in {1e6 * best.seconds:.1f} us")


if __name__ == "__main__":
    main()
