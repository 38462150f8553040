"""Checks each transform of a function against the others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llgrad.frontend.public import grad, jvp, vjp, vmap
from llgrad.frontend.transforms.trees import leaves
from llgrad.tensor import Tensor
from llgrad.tensor.front import Front
from llgrad.testing.estimates import Array

EXAMPLES = 3  # in a batch


def check_transforms(
    f: Callable[..., Any],
    *arrays: Array,
    convert: Callable[[Array], Any] = Tensor,
    read: Callable[[Any], Array] = np.asarray,
    rtol: float = 1e-9,
    seed: int = 0,
) -> None:
    """Assert that the transforms of `f` agree with each other at these NumPy arrays.

    `vmap` must match a loop, `jvp` must be the transpose of `vjp`, the Hessian must be symmetric,
    and `vmap` and `grad` must compose in both orders. The batch holds each array's elements in
    other orders. `convert` makes `f`'s operands, as `np.array` does for a NumPy function. `read`
    gives a result's values: `interpret` compiles nothing, and so is much quicker. Errors may be
    `rtol` of the largest value. Derivatives are checked only where they are finite.

    >>> check_transforms(lambda a, b: (a @ b).tanh(), np.eye(2), np.array([0.5, -1.0]))
    """
    trial = _Trial(f, convert, read, rtol, seed)
    with np.errstate(all="ignore"):
        results = trial.check_batch(arrays)
        if any(map(_is_inexact, arrays)) and any(map(_is_inexact, results)):
            trial.check_derivatives(arrays, [*filter(_is_inexact, results)])


def _is_inexact(x: Any) -> bool:
    return x.dtype.kind not in "biu"


class _Trial:
    def __init__(self, f: Any, convert: Any, read: Any, rtol: float, seed: int) -> None:
        self.f, self.convert, self.read, self.rtol = f, convert, read, rtol
        self.random = np.random.default_rng(seed)

    def host(self, tree: Any) -> list[Array]:
        return [np.array(self.read(x) if isinstance(x, Front) else x) for x in leaves(tree)]

    def operands(self, arrays: Sequence[Array]) -> list[Any]:
        return [self.convert(np.array(x)) for x in arrays]

    def on_copies(self, *operands: Any) -> Any:
        """`f` may write to its operands, of which the examples share some."""
        return self.f(*[x.clone() if isinstance(x, Tensor) else x.copy() for x in operands])

    def noise(self, arrays: Sequence[Array]) -> list[Array]:
        def like(x: Array) -> Array:
            real, imaginary = self.random.standard_normal((2, *x.shape))
            return np.array(real + 1j * imaginary if x.dtype.kind == "c" else real, x.dtype)

        return [*map(like, arrays)]

    def batch(self, arrays: Sequence[Array]) -> tuple[Any, list[Array], list[list[Array]]]:
        """Random `in_axes`, the arrays for those, and the arrays of each example."""
        axes = [[0, -1, None][self.random.integers(3)] for _ in arrays]
        axes[self.random.integers(len(axes))] = 0
        examples = [
            [x if axis is None else np.roll(x, k) for x, axis in zip(arrays, axes)]
            for k in range(EXAMPLES)
        ]
        columns = zip(zip(*examples), axes)
        return axes, [xs[0] if at is None else np.stack(xs, at) for xs, at in columns], examples

    def check_batch(self, arrays: Sequence[Array]) -> list[Array]:
        """Gives the results for the arrays themselves."""
        axes, batched, examples = self.batch(arrays)
        looped = [self.host(self.f(*self.operands(x))) for x in examples]
        found = self.host(vmap(self.on_copies, axes)(*self.operands(batched)))
        self.require_close(f"vmap with in_axes={axes}", found, [*map(np.stack, zip(*looped))])
        return looped[0]

    def check_derivatives(self, arrays: Sequence[Array], results: list[Array]) -> None:
        places = [at for at, x in enumerate(arrays) if _is_inexact(x)]
        point, weights = [arrays[at] for at in places], self.noise(results)
        fixed, factors = self.operands(arrays), self.operands(weights)

        def f(*inexact: Any) -> list[Any]:
            given = dict(zip(places, inexact))
            found = self.on_copies(*[given.get(at, x) for at, x in enumerate(fixed)])
            return [x for x in leaves(found) if _is_inexact(x)]

        def loss(*inexact: Any) -> Any:
            terms = [y * (y * 0.25 + factor) for y, factor in zip(f(*inexact), factors)]
            return sum([(x.real if x.dtype.kind == "c" else x).sum() for x in terms])

        def along(g: Any, direction: list[Array]) -> list[Array]:
            return self.host(jvp(g, self.operands(point), self.operands(direction))[1])

        u, v, every = self.noise(point), self.noise(point), tuple(range(len(point)))
        pulled = self.host(vjp(f, *self.operands(point))[1](self.operands(weights)))
        self.require_equal_dots("jvp and vjp", (along(f, u), weights), (pulled, u))
        slope = grad(loss, every)
        self.require_equal_dots(
            "the Hessian's two halves", (along(slope, u), v), (along(slope, v), u)
        )

        axes, batched, examples = self.batch(point)
        looped = [*zip(*[self.host(slope(*self.operands(x))) for x in examples])]
        if all(np.isfinite(x).all() for xs in looped for x in xs):
            found = self.host(vmap(slope, axes)(*self.operands(batched)))
            self.require_close("vmap of grad", found, [*map(np.stack, looped)])
            total = grad(lambda *xs: vmap(loss, axes)(*xs).sum(), every)
            joined = [
                np.sum(xs, 0) if at is None else np.stack(xs, at) for xs, at in zip(looped, axes)
            ]
            self.require_close("grad of vmap", self.host(total(*self.operands(batched))), joined)

    def require_close(self, what: str, found: list[Array], expected: list[Array]) -> None:
        for at, (x, y) in enumerate(zip(found, expected, strict=True)):
            slack = self.rtol * np.abs(y[np.isfinite(y)]).max(initial=1) if _is_inexact(y) else 0
            np.testing.assert_allclose(
                x, y, 0, slack, err_msg=f"result {at} of {what}", strict=True
            )

    def require_equal_dots(self, what: str, *pairs: tuple[list[Array], list[Array]]) -> None:
        terms = [np.concatenate([(x * y).real.ravel() for x, y in zip(*pair)]) for pair in pairs]
        if all(np.isfinite(x).all() for x in terms):
            first, second = (x.sum(dtype=np.float64) for x in terms)
            slack = self.rtol * max(1, *[np.abs(x).sum(dtype=np.float64) for x in terms])
            np.testing.assert_allclose(first, second, 0, slack, err_msg=f"the dot test of {what}")
