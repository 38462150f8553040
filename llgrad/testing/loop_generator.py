"""Random loops for `jit`, with dependences, aliases, exits and bad indices.

In a template, `$` and a letter stands for another of that name. Floats stay near whole numbers, so
that the order of NumPy's sums seldom matters. A `+` makes NumPy copy a vector before it is assigned
to one that it overlaps, which it otherwise does only for some strides.
"""

import ast
import re
from collections.abc import Iterator
from random import Random
from typing import Any

from llgrad.testing.differential import InvalidProgramError
from llgrad.testing.equivalence import are_alike
from llgrad.testing.programs import FuzzProgram
from llgrad.testing.python_generator import PythonProgram

CALLS = 4
ALIASED = 0.15  # the share of calls whose arguments overlap, or have a bad index
DEPTH = 3  # of blocks
TOPICAL = 0.15  # the share of programs that have one of the `TOPICS`
LENGTHS = (1, 5, 9, 16, 17, 24, 35)
DTYPES = ("float64", "float64", "float64", "int64", "int64", "float32", "int32", "uint8")
LAYOUTS = ("", "", "", "[::-1]", ".repeat(2)[::2]")

_HOLE, _BAR = re.compile(r"\$(\w)"), re.compile(r"\s+\| ")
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
# Containers and iterators. A program that has a topic takes half of these templates from it.
TOPICS = {
    "lists": {
        "s": r"""xs.append($e) | xs.append($x) | xs[$i % len(xs)] = $e | xs += [$x, $I]
            | if xs:\n    $V = xs.pop($k - 1) | xs.insert($I - $k, $x) | xs.reverse()
            | if $x in xs:\n    xs.remove($x) | xs = xs[$k:] + [$x] | xs.extend($A[:$k])
            | xs, ys = ys, xs | ys = xs | ys = xs.copy() | ys.append($I) | del xs[$I:]
            | ys = [y + 1 for y in xs if y > $k] | pairs.append(($x, $I)) | $V, p = pairs[-1]
            | queue.append($e) | if queue:\n    $V = queue.popleft() | rows.append([$I, $x])
            | rows[$I % len(rows)].append($x) | ys = list($A[:$I]) | xs.clear()""",
        "x": """len(xs) | xs[-1] | xs[$I % len(xs)] | xs.count($V) | sum(ys) | max(xs) | len(queue)
            | np.array(xs).sum() | pairs[$I % len(pairs)][0] | rows[-1][0] | sum(xs[$k:$I])""",
        "c": "$x in xs | xs | not queue | ($x, $I) in pairs | len(ys) > $I | $x in $P",
        "L": """for $N, $V in zip(range(n), xs): | for $N, ($V, p) in zip(range(n), pairs):
            | for $N, $V in enumerate(ys[:n]): | for $N in range(min(len(xs), n)):
            | for $N, $V in zip(range(n), reversed(xs)):""",
    },
    "sorts": {
        "s": r"""xs.append($x) | xs.append($e) | xs.sort() | xs.sort(key=abs, reverse=$I > 2)
            | ys = sorted($P) | ys = sorted(xs, key=lambda y: y % 3) | pairs.append(($x, $I))
            | pairs.sort() | heapq.heappush(xs, $x) | if xs:\n    $V = heapq.heappop(xs)
            | heapq.heappush(pairs, ($x, $I)) | if pairs:\n    $V, p = heapq.heappop(pairs)
            | $P.sort() | $A[$I:].sort() | at[:] = np.argsort($v, kind='stable') | heapq.heapify(xs)
            | $V = heapq.heappushpop(xs, $x) | bisect.insort(xs, $x) | ys = sorted([$x, $V, $I])""",
        "x": """bisect.bisect(xs, $V) | bisect.bisect_left($A, $V) | np.sort($A)[$i]
            | sorted([$V, $A[$i]])[1] | min(pairs)[1] | max(xs, key=abs) | xs[0]
            | np.roll($A, at[$i])[0] | np.delete($A, $i).sum() | np.bincount(at[:$I] % 4).sum()""",
    },
    "tables": {
        "K": "$I | $I % 3 | $A[$i] | $A[$i] | at[$i] | ($I % 2, $A[$i]) | $V | p % 19 | $I * n + p",
        "s": r"""d[$K] = $e | d[$K] = $x | d[y] = d.get((y := $K), 0) + 1 | seen.add($K)
            | counts[$K] += $x | $V = d.setdefault($K, $x) | d = {$k: $x} | seen = set()
            | if (y := $K) in d:\n    d[y] += $x | groups[$K].append($x)
            | $V = d.pop($K, $k) | if (y := $K) in d:\n    del d[y] | seen.discard($K)""",
        "x": """d.get($K, $k) | len(d) | len(seen) | counts[$K] | sum(d.values()) | len(counts)
            | {0: 2, 1: 0.5, 3: 1}.get($K, 4) | len(groups[$K]) | len(sorted(seen))""",
        "c": "$K in d | $K in seen | $K not in seen | $K in {1, 2, 4} | d",
        "L": """for $N, $V in zip(range(n), d.values()):
            | for $N, (_, $V) in zip(range(n), counts.items()):""",
    },
    "absences": {
        "s": r"""best = $v * 1 | best = $P | best = None | pair = ($x, $I) | pair = None
            | if $c:\n    best = $P | if $c:\n    pair = found($A, $I)
            | if best is not None:\n    best[$i] += $x | if pair:\n    $V, p = pair
            | if (y := found($A, $i)) is not None:\n    $V += y[0]
            | if $c:\n    late = $v + 1\nif $c:\n    $V = late[$i]""",
        "x": "(0 if best is None else best[$i]) | (pair[1] if pair else $k)",
        "c": "best is None | not pair | (pair is None) == $k",
    },
    "texts": {
        "C": "text[$i] | text[$i] | chr(97 + $I % 3) | 'a' | 'ab '[$I % 3] | ch | text[$i].lower()",
        "T": "text | text[$I:] | text[$I - $k:$I] | text[::-1] | 'ab' | '' | $C",
        "s": "ch = $C | places[$C] = $I | letters.append($C) | counts[$C] += 1",
        "x": "ord($C) % 7 | len($T) | text.find($T) | text.encode()[$i] % 5 | counts[$C]",
        "c": """$C == $C | $C < $C | $T == $T | $T <= $T | $T in $T | $C in 'ab' | $C.isalpha()
            | $C.isdigit() | $C in places | $T""",
        "L": "for $N, ch in enumerate($T): | for $N, ch in zip(range(n), reversed(text)):",
    },
    "adapters": {
        # An iterable of at most n numbers
        "Y": """$P | $P | range($I, n) | reversed($P) | picked(at) | map(bounded, $Y) | iter($P)
            | map(min, $Y, $Y) | filter(None, $Y) | filter(lambda y: y > $k, $Y) | list($Y)
            | (y + 1 for y in $Y) | itertools.islice($Y, $k + 9) | itertools.accumulate($Y)
            | itertools.chain($A[:$I], $P[$I:]) | (y - z for y, z in zip($Y, $Y)) | $A.flat
            | (z - y for y, z in itertools.pairwise($Y)) | (y * z for y, z in enumerate($Y, $k))""",
        "x": "sum($Y) | max($Y) | len(list($Y)) | any($Y) | all($Y) | next(iter($Y), 0)",
        "L": """for $N, $V in enumerate($Y): | for $N, $V in zip(range(n), $Y):
            | for $V, $N in zip($Y, reversed(range(n))):
            | for $N, ($V, $V) in enumerate(zip($Y, $Y)):
            | for $N, p in itertools.product(range(n), range($k)):
            | for p, $N in itertools.combinations(range(min(n, 9)), 2):
            | for ($N,), $V in np.ndenumerate($P):""",
    },
}
# What each of these variables may start as. A function has only those that it names.
_VARIABLES = {
    "c": "b + 1",
    "w": "np.ones_like(m)",
    "xs": "[a[0]] | [1] | [0.5, 2] | [] | [0] * n | list(b)",
    "ys": "[] | [2]",
    "pairs": "[(a[0], 0)] | [(1, 0)] | []",
    "rows": "[[1]] | [[0] for _ in range(n)] | []",
    "queue": "collections.deque() | collections.deque([1])",
    "d": "{} | {} | {1: 2}",
    "counts": "collections.defaultdict(int) | collections.Counter()",
    "groups": "collections.defaultdict(list)",
    "seen": "set() | {1}",
    "letters": "[]",
    "places": "{} | {'a': 0}",
    "ch": "'b'",
    "best": "None | None | b",
    "pair": "None | (0.5, 0)",
}
# What a name becomes once an expression is deep enough
_SHALLOW = {"e": "$x", "v": "$P", "i": "$I", "c": "$I > $k", "Y": "$P", "K": "$I"}
_SIMPLEST = "$A[$I]"  # for `$x`, whose templates may all hold another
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
def found(array, at):
    return (array[at], at) if array[at] > 2 else None
def put(array, at, x):
    array[at] = x"""


class LoopProgram(PythonProgram):
    """A wrong value doesn't count if NumPy's own changes with the order of its sums."""

    def _run(self) -> None:
        try:
            super()._run()
        except AssertionError as error:
            is_value = " the exception is " not in str(error)
            if is_value and not are_alike(self._plain(), self._plain(_Backwards())):
                raise InvalidProgramError("its values depend on the order of a sum") from None
            raise

    def _plain(self, change: ast.NodeTransformer | None = None) -> Any:
        tree, scope = ast.parse(repr(self)), dict[str, Any](__name__="program")
        del tree.body[-1]  # which checks it
        exec(ast.unparse(change.visit(tree) if change else tree), scope)
        return scope["program"]


class _Backwards(ast.NodeTransformer):
    """Reverses the terms of each product with a vector, and of each `sum` method."""

    def visit(self, node: ast.AST) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            text = f"({ast.unparse(node.left)})[..., ::-1] @ ({ast.unparse(node.right)})[::-1]"
        elif isinstance(node, ast.Attribute) and node.attr == "sum":
            text = f"({ast.unparse(node.value)})[::-1].sum"
        else:
            return node
        return ast.parse(text, mode="eval").body


class LoopProgramWriter:
    """Writes a random function by expanding templates."""

    def __init__(self, random: Random, templates: dict[str, str]) -> None:
        self._random, self._counters = random, list[str]()
        self._all = {name: _BAR.split(text) for name, text in templates.items()}
        # A program has only some of each kind, or else nearly every loop would have a dependence.
        self._options = {
            name: random.choices(options, k=random.choice([2, 4, 30]))
            for name, options in self._all.items()
        }

    def add(self, topic: dict[str, str]) -> None:
        """Give a topic's templates as much weight as the others of their names."""
        for name, text in topic.items():
            options = self._options.setdefault(name, [])
            options *= -(-4 // (len(options) or 1))
            options += self._random.choices(_BAR.split(text), k=len(options) or 4)

    def expand(self, template: str, depth: int = 3) -> str:
        def fill(marker: re.Match[str]) -> str:
            if (name := marker[1]) == "I":
                return self._random.choice([*self._counters, *self._counters[-1:]] or ["0"])
            options = self._all[name] if name in "AMkV" else self._options[name]
            if name in _SHALLOW and (depth <= 0 or (name in "evY" and self._random.random() < 0.4)):
                options = [_SHALLOW[name]]
            if name == "x" and depth < -1:
                options = [_SIMPLEST]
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
    has_topic = random.random() < TOPICAL
    if has_topic:
        writer.add(random.choice([*TOPICS.values()]))
    # A list may grow in each turn, and be sorted in each, so such a program has fewer.
    depths = [random.randint(1, DEPTH - has_topic) for _ in range(random.choice([1, 1, 2]))]
    loops = [line for depth in depths for line in writer.loop(depth)]
    words = set(re.findall(r"\w+", " ".join(loops)))
    names = [name for name in _VARIABLES if name in words]
    function = [f"s, t, u, p = {random.choice(['0', '0.0', 'a[0]'])}, 1.0, a[-1], 1"]
    function += [f"{name} = {random.choice(_BAR.split(_VARIABLES[name]))}" for name in names]
    results = random.choice([["s, t, u, p"], ["s, t, u, p"], ["s"], ["a"]])
    shown = {"w": ["w", "w", "w[0]"], "seen": ["seen", "len(seen)"]}
    results += [random.choice(shown.get(name, [name])) for name in names]
    function += [*loops, f"return {', '.join(results)}"]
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
        if "text" in words:
            body.append("text = ''.join(data.choice([*'aaabbcA9 '], n))")
        if random.random() < ALIASED:
            aliases = ["b = a", "b = a[::-1]", "b = m[0]", "a = m[:, -1]", "at[-1] = n"]
            body.append(random.choice([*aliases, "a, b = (x := new(n + 1))[1:], x[:-1]"]))
        body += [
            "with np.errstate(all='ignore'):",
            f"    f(a, b, m, at, n, {random.randint(-1, 3)})",
        ]
    return LoopProgram((), tuple(body), (), plan=random.randrange(1000), device=device or "CPU")
