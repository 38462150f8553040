"""Random smooth loops, whose derivatives must match finite differences of the plain function."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from llgrad.frontend.jit import jit
from llgrad.frontend.public import grad, jvp
from llgrad.testing.differential import InvalidProgramError
from llgrad.testing.loop_generator import LOOPS, LoopProgramWriter
from llgrad.testing.programs import FuzzProgram, indent
from llgrad.testing.python_generator import PythonProgram

STEP, TOLERANCE = 1e-6, 1e-5  # of the differences. The second is relative to the slope, or to 1
LENGTHS = (3, 9, 17, 24)

# As in loop_generator.py, but values stay bounded, and no index depends on one.
_TEMPLATES = LOOPS | {
    "i": "$I | $I | $I - 1 | n - 1 - $I | $I // 2 | ($I + $k) % n | at[$I] | 0 | -1",
    "x": "$A[$i] | $A[$i] | $M[$i, $i] | $V | $V | $V | 0.5 | box.x | fixed[$i]",
    "e": """$e + $e | $e - $e / 2 | np.sin($e * $e) | np.tanh($e) * $x | math.cos($e) | $z / n
        | max($e, $e) | $e if $c else $e | $x / (2 + $x ** 2) | np.hypot($x, 1) | abs($e) | $z / n
        | np.log(1 + $x * $x) | (np.sqrt(y) if (y := $x) > 0.1 else 0) | float($x)""",
    "z": """$v.sum() | $v.max() | np.tanh($v) @ $v | $A[:$I] @ np.cos($M[$i, :$I]) | $A[$I:].sum()
        | sum($A[y] for y in range($I)) | $M[:$I, $I:].sum() / n | $A[at[:$I]].sum() | np.std($v)
        | $A[$A > 0].sum() | np.sort($v)[$i] | np.prod(np.cos($v / 4)) | np.linalg.norm($v + 2)""",
    "v": """$P | $P | fixed | (($v + $v) / 2) | np.sin($v * $x) | (np.tanh($v) * $v) | $A[at]
        | np.maximum($v, fixed) | np.where($v > 0, $v, $v) | np.sin($M @ $v) | $M.mean(0) | $v[::-1]
        | np.roll($A, 1) | (np.cumsum($v) / n) | np.pad($v, 1)[2:] | np.tanh($v @ $M)
        | $M.max(1)""",
    "c": "$x > 0.3 | $x < -0.2 | $I % 2 == 0 | $I > $I | $I < n // 2 | $c and $c | $c or $c",
    "s": r"""$A[$i] = $e | $A[$i] += np.sin($e) / n | $M[$i, $i] = $e | $M[$I, $I] -= np.sin($x)
        | $V = $e | $V += np.sin($e) | $V = max($V, $x) | s, t = t, $e | $S | $S | $S""",
    "S": r"""$P[:] = +$v | $P[:] += np.sin($v) / n | $A[1:] = +$A[:-1] | a, b = b, a | c = $v * 0.9
        | a, c = c, $v / 2 | c = $P | m, w = w, m | w = np.sin(np.outer($v, $v)) | box.x = $e
        | $M[$i, $I:] += np.sin($A[$I:]) | log.append($e) | $A[$A > 0.5] = $x | $A[at] = +$v
        | y = $v * 1\n$A[$i] = $e\n$V = y[$i] | if log:\n    $V = log.pop() | b = fixed.copy()
        | y = np.zeros(3)\ny[$I % 3] += $x\n$V = y[$k - 1] | rows.append($v * 1)""",
    "X": "break | break | continue | continue | return $e + 0.0 * a[0]",
}


@dataclass(frozen=True, repr=False)
class DerivativeProgram(PythonProgram):
    """A function whose derivatives are checked. Its first length is that of the vectors."""

    def __repr__(self) -> str:
        head = "import math\nimport types\n\nimport numpy as np\n\n"
        head += "from llgrad.testing.conditions import under_test\n"
        head += f"from {__name__} import check_slopes"
        body = re.sub("[«»]", "", indent([*self.body]))
        call = f"with under_test({self.device!r}, {self.plan}):\n"
        call += f"    check_slopes(f, {self.lengths[0]}, {self.plan}, {self.device!r})"
        return f"{head}\n\n\ndef f(a, b, m, fixed, at, n):\n{body}\n\n\n{call}\n"


def generate_derivatives(random: Random, device: str | None = None) -> FuzzProgram:
    writer = LoopProgramWriter(random, _TEMPLATES)
    body = [f"s, t, u = {random.choice(['0', '0.0', 'a[0]'])}, 1.0, a[-1]"]
    body += ["c, w = b + 1, np.ones_like(m)"]
    body += ["box, log, rows = types.SimpleNamespace(x=1.0), [], [a * 1]"]
    for _ in range(random.choice([1, 1, 2])):
        body += writer.loop(random.randint(1, 3))
    terms = ["s", "t", "u", "box.x", "sum(log)", "c @ fixed", "b @ fixed", "fixed @ w @ fixed / n"]
    terms += ["fixed @ m @ fixed / n", "np.sin(np.array(rows)).mean()"]
    body.append(f"return {' + '.join(['a @ fixed', *random.sample(terms, random.randint(1, 8))])}")
    lengths, plan = (random.choice(LENGTHS),), random.randrange(1000)
    return DerivativeProgram((), tuple(body), lengths, plan=plan, device=device or "CPU")


def check_slopes(f: Callable[..., Any], n: int, seed: int, device: str) -> None:
    """Check the gradient, the tangent and for some seeds a second derivative, along one random
    direction."""
    random = np.random.default_rng(seed)
    point, way = ([random.normal(size=shape) for shape in (n, n, (n, n))] for _ in range(2))
    others = random.normal(size=n), random.integers(0, n, n), n

    def g(a: Any, b: Any, m: Any) -> Any:
        return f(a, b, m, *others)

    def slope(a: Any, b: Any, m: Any) -> Any:
        gradients = grad(g, (0, 1, 2))(a, b, m)
        return sum([(x * y).sum() for x, y in zip(gradients, way)])

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return jit(function, device=device)

    expected, first = _difference(g, point, way), compiled(slope)
    _require_same(first(*point), expected)
    _require_same(compiled(lambda: jvp(g, point, way)[1])(), expected)
    if seed % 4 == 0:
        _require_same(compiled(lambda: jvp(slope, point, way)[1])(), _difference(first, point, way))
    if seed % 8 == 1:
        second = compiled(grad(slope))(*point)
        _require_same(second @ way[0], _difference(first, point, [way[0], 0, 0]))


def _difference(f: Callable[..., Any], point: list[Any], way: list[Any]) -> float:
    """The slope, if it is the same on both sides."""
    try:
        with np.errstate(all="raise", under="ignore"):
            a, b, c = (f(*[x + k * STEP * y for x, y in zip(point, way)]) for k in (-1, 0, 1))
    except (ArithmeticError, LookupError, NameError, TypeError, ValueError) as error:
        raise InvalidProgramError(error) from None
    slope = float(c - a) / (2 * STEP)
    if not abs(c - 2 * b + a) / STEP + abs(b) * 1e-8 < 100 * TOLERANCE * max(abs(slope), 1):
        raise InvalidProgramError("it has a kink here, or is chaotic")
    return slope


def _require_same(found: Any, expected: float) -> None:
    np.testing.assert_allclose(found, expected, TOLERANCE, TOLERANCE)
