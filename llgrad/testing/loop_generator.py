"""Random loops for `jit`, with dependences, aliases, exits and bad indices.

In a template, `$` and a letter stands for another of that name. Floats stay near whole numbers, so
that the order of NumPy's sums seldom matters. A `+` makes NumPy copy a vector before it is assigned
to one that it overlaps, which it otherwise does only for some strides.
"""

import re
from collections.abc import Iterator
from random import Random

from llgrad.testing.programs import FuzzProgram
from llgrad.testing.python_generator import PythonProgram

CALLS = 4
ALIASED = 0.15  # the share of calls whose arguments overlap, or have a bad index
DEPTH = 3  # of blocks
LENGTHS = (1, 5, 9, 16, 17, 24, 35)
DTYPES = ("float64", "float64", "float64", "int64", "int64", "float32", "int32", "uint8")
LAYOUTS = ("", "", "", "[::-1]", ".repeat(2)[::2]")

_HOLE = re.compile(r"\$(\w)")
LOOPS = {
    # A vector, a matrix, a small constant, and a scalar variable
    "A": "a | a | b | b | c",
    "M": "m | m | w | m.T",
    "k": "0 | 1 | 1 | 2 | 3",
    "V": "s | s | t | u",
    # An index, which is usually in range. `$I` is a loop's variable.
    "i": """$I | $I | $I | $I | $I | $I | $I - $k | $I - 1 | n - 1 - $I | $I // 2 | ($I + $k) % n
        | ($I * 3 + $I) % n | at[$I] | min($I + 1, n - 1) | max($I - $k, 0) | 0 | -1 | p % n
        | -$I | abs($I - $I) | $J""",
    "J": "$I + $k | 2 * $I | p | $I + $I | n // 2 | $I & 3 | int($e) % n | q | $I - $I",
    # A number
    "x": """$A[$i] | $A[$i] | $A[$i] | $M[$i, $i] | $M[$i][$i] | $V | $V | $I | $k | p | q | 0.5
        | at[$i] | box.x""",
    "e": """$e + $e | $e + $e | $e - $e | $e * $k | $x * $x % 7 | $e // 2 | $e % 5 | -$e | abs($e)
        | min($e, $e) | max($e, $e) | $e if $c else $e | float($e) | int($e) | round($e) | $c
        | np.minimum($e, $e) | $x // $x | math.floor($x / 3) | $z | $z | bounded($e) | $p
        | math.gcd($I, q) | ($x, $I) < ($x, 2)
        | np.float32($x) | $x or $x | (1, 4, 2)[$I % 3] | $x ** 2 % 9 | np.sign($x)""",
    # A Python int, and a reduction
    "p": """p + $I | p * 3 + 1 | p // 3 | p % 7 | p >> 1 | (p << 3) & 255 | p ^ $I | q - p | ~p
        | p * q % 1009 | (p * 2654435761) % 2**32 | p * 4294967311 | int(at[$i]) | len(log)
        | min(p, q) | p // q | divmod(p, 3)[1] | (p * 6364136223846793005 + 1) & (2**64 - 1)""",
    "z": """$v.sum() | $v.max() | $v @ $v | $A[:$I] @ $M[$i, :$I] | $A[$I:].sum() | $v.argmin()
        | ($v > $k).sum() | sum($A[y] for y in range($I)) | $M[:$I, $I:].sum() | len($A[$I::2])
        | np.count_nonzero($v) | $A[at[:$I]].sum() | max($A) | $A[$A > $x].sum()
        | any(y > $k for y in $A[:$I]) | $A[$i:$i].sum() | np.median($v) | np.sort($v)[$i]
        | np.flatnonzero($v).sum() | $A[$A > $k][-1] | $M.ravel()[$I * 2]
        | $M.reshape(-1)[:$I].sum() | len(np.unique($A[:$I])) | np.sort($A[$I:])[::2].sum()""",
    # A whole vector, and a place for one
    "v": """$P | $P | $P | $P | ($v + $v) | ($v - $x) | ($v * $k) | abs($v) | $A[at] | $v[::-1]
        | np.maximum($v, $v) | np.where($v > $k, $v, $v) | ($v % 5) | ($M @ $A // 1 % 5) | $M.sum(0)
        | $M.max(1) | np.roll($A, 1) | np.cumsum($v) | np.arange(n) | $v.copy()
        | np.concatenate([$P[$k:], $P[:$k]])[:n] | np.pad($v, 1)[2:] | np.roll($M, -1, 0)[$i]""",
    "P": "$A | $A | $M[$i] | $M[:, $i] | $A[::-1]",
    "c": """$x > $x | $x < $k | $x == $x | $I % 2 == 0 | $I > $I | $I != $I | $I < n // 2 | $e >= $e
        | $c and $c | $c or $c | not $c | 0 < $x < 4 | $I in (1, 4) | $x
        | $I > $k | $I + $k < n | $I >= q | 0 <= $I - $I < n - 1 | $I <= at[$I]""",
    "s": r"""$A[$i] = $e | $A[$i] = $e | $A[$i] += $e | $M[$i, $i] = $e | $M[$i, $i] -= $e
        | $A[$I] = $A[$i] + 1 | $M[$I, $I] = $M[$i, $i] + 1 | $M[$I, $I] += $x | $A[$I] = $x
        | $V = $e | $V += $e | $V = max($V, $x) | p = $p | p += 1 | s, t = t, $e | $S | $S | $S""",
    "S": r"""$P[:] = +$v | $P[:] += $v % 3 | $A[:$I] = +$A[n - $I:] | $A[1:] = +$A[:-1]
        | a, b = b, a
        | $M[$i, $I:] += $A[$I:] | $M[:$I, $i] = $e | c = $v % 7 | c = $P | m, w = w, m
        | $A[$i], $A[$i] = $x, $x | log.append($e) | box.x = $e | $A[$A > $k] = $k | $A[at] = $v
        | y = $v * 1\n$A[$i] = $e\n$V = y[$i] | y = np.zeros(3)\ny[$I % 3] += $x\n$V = y[$k - 1]
        | $M[$k:] = $M[:n - $k] % 3 | at[$i] = $I | put($A, $i, $e) | assert $I < 30
        | if log:\n    $V = log.pop() | $V = rng.integers(5) | $M[$i, :$I] = +$M[:$I, $i]
        | if $x > 5:\n    print($I)""",
    "X": "break | break | continue | continue | return $e | return $A, $I",
    # `$N` is the new loop's variable, and a line `$b` is a block.
    "L": r"""for $N in range(n): | for $N in range(n): | for $N in range(n):
        | for $N in range(1, n): | for $N in range(n):
        | for $N in range($I): | for $N in range($I + 1, n): | for $N in range(n - 1, -1, -1):
        | for $N in range($k, n - $k, 2): | for $N in reversed(range(n)): | for $N in range(at[$i]):
        | for $N, $V in enumerate($P): | for $N in range(min(n, 3)): | for $N in at[:$I]:
        | for $N, $V in zip(range(n), $P): | for $N in range(len(a)):
        | $N = 0\nwhile $N < n - 1 and $c:\n    $N += 1
        | $N = n\nwhile True:\n    $N -= $k + 1\n    if $N < 0:\n        break""",
    "B": r"""if $c:\n    $b | if $c:\n    $b\nelse:\n    $b | if $c:\n    $X
        | if $c:\n    $b\nelif $c:\n    $b\n    $X""",
}
# Generators, `try` statements and host steps, which programs with derivatives do without
_MORE = {
    "L": r"""for $N in picked(at): | for $N in (y for y in range(n) if $A[y] > 0):""",
    "B": r"""try:\n    $b\nexcept ZeroDivisionError:\n    s = 2 | if $I == 4:\n    print($V)\n    $X
        | if $I % 7 == 3:\n    print($e)""",
}
# What a name becomes once an expression is deep enough
_SHALLOW = {"e": "$x", "v": "$P", "i": "$I", "c": "$I > $k"}
_HELPERS = """\
box, log, rng = types.SimpleNamespace(x=1), [], np.random.default_rng(0)
def bounded(x):
    if x > 3:
        return 3
    return x
def picked(at):
    for k in range(len(at)):
        if at[k] % 3:
            yield k
def put(array, at, x):
    array[at] = x"""


class LoopProgramWriter:
    """Writes a random function by expanding templates."""

    def __init__(self, random: Random, templates: dict[str, str]) -> None:
        self._random, self._counters = random, list[str]()
        self._all = {name: re.split(r"\s+\| ", text) for name, text in templates.items()}
        # A program has only some of each kind, or else nearly every loop would have a dependence.
        self._options = {
            name: random.choices(options, k=random.choice([2, 4, 30]))
            for name, options in self._all.items()
        }

    def expand(self, template: str, depth: int = 3) -> str:
        def fill(marker: re.Match[str]) -> str:
            if (name := marker[1]) == "I":
                return self._random.choice([*self._counters, *self._counters[-1:]] or ["0"])
            options = self._all[name] if name in "AMkV" else self._options[name]
            if name in _SHALLOW and (depth <= 0 or (name in "ev" and self._random.random() < 0.4)):
                options = [_SHALLOW[name]]
            text = self.expand(self._random.choice(options), depth - 1)
            return f"«({text})»" if name in "ec" and " " in text else text

        return _HOLE.sub(fill, template)

    def block(self, depth: int) -> Iterator[str]:
        for _ in range(self._random.choice([1, 1, 1, 2, 3])):
            kind = self._random.choice("sssLLB" if depth else "s")
            yield from self.loop(depth) if kind == "L" else self._lines(kind, depth)

    def loop(self, depth: int) -> Iterator[str]:
        name = "ijkl"[len(self._counters)]
        yield from self.expand(self._random.choice(self._options["L"]).replace("$N", name)).split(
            r"\n"
        )
        self._counters.append(name)
        yield from [f"    {line}" for line in self.block(depth - 1)]
        self._counters.pop()
        if self._random.random() < 0.1:
            yield from ["else:", f"    {self.expand('$V = $x')}"]

    def _lines(self, kind: str, depth: int) -> Iterator[str]:
        for line in self._random.choice(self._options[kind]).split(r"\n"):
            if line.endswith("$b"):
                yield from [line[:-2] + x for x in self.block(depth - 1)]
            else:
                yield from self.expand(line).split(r"\n")


def generate_loops(random: Random, device: str | None = None) -> FuzzProgram:
    templates = LOOPS | {name: f"{LOOPS[name]} | {more}" for name, more in _MORE.items()}
    writer, dtype = LoopProgramWriter(random, templates), random.choice(DTYPES)
    function = [f"s, t, u, p = {random.choice(['0', '0.0', 'a[0]'])}, 1.0, a[-1], 1"]
    function += ["c, w = b + 1, np.ones_like(m)"]
    for _ in range(random.choice([1, 1, 2])):
        function += writer.loop(random.randint(1, DEPTH))
    function.append(f"return {random.choice(['s, t, u, p, c, w', 's, c, w', 'a, c, w[0]', 'w'])}")
    body = [
        *_HELPERS.splitlines(),
        f"@jit(device={device or 'CPU'!r})",
        "def f(a, b, m, at, n, q):",
    ]
    body += [f"    {line}" for line in function]
    body += [f"data = np.random.default_rng({random.randrange(100)})"]
    body += [f"new = lambda *shape: data.integers(-2, 6, shape).astype(np.{dtype})"]
    n, (first, second) = random.choice(LENGTHS), random.choices(LAYOUTS, k=2)
    matrix = "new(n, n)" + random.choice(["", "", ".T", ".repeat(2, 1)[:, ::2]"])
    for _ in range(CALLS):
        n = random.choice(LENGTHS) if random.random() < 0.25 else n
        body.append(f"n, a, b = {n}, new({n}){first}, new({n}){second}")
        body.append(f"m, at = {matrix}, data.integers({random.choice([0, 0, 0, -n])}, n, n)")
        if random.random() < ALIASED:
            aliases = ["b = a", "b = a[::-1]", "b = m[0]", "a = m[:, -1]", "at[-1] = n"]
            body.append(random.choice([*aliases, "a, b = (x := new(n + 1))[1:], x[:-1]"]))
        body += [
            "with np.errstate(all='ignore'):",
            f"    f(a, b, m, at, n, {random.randint(-1, 3)})",
        ]
    return PythonProgram((), tuple(body), (), plan=random.randrange(1000), device=device or "CPU")
