"""What random Python programs are made of. `##` separates the templates in a row.

Nothing may grow without bound: a list that a loop adds to is cut, and no number is squared.
"""

import re
import textwrap

_MODULES = """abc bisect collections contextlib copy dataclasses enum functools heapq itertools math
    operator random types"""
IMPORTS = [f"import {name}" for name in _MODULES.split()]
IMPORTS += ["import numpy as np", "import llgrad.numpy as xp", "from llgrad import Tensor"]


def _split(text: str) -> list[str]:
    return [x.strip() for row in text.splitlines() for x in row.split(" ## ") if x.strip()]


# Constants, odd constants, indices, variables, ways to walk, ranges, booleans, and so on.
_COMMON = {
    "c": "0 ## 1 ## 2 ## 3 ## 5 ## -1 ## 0.5 ## 1.0 ## 2.5 ## 0.0 ## -0.0 ## True ## 4 ## $o",
    "o": "math.nan ## math.inf ## 2**70 ## np.float64(1) ## np.float32(0.5) ## np.int64(2)",
    "i": "0 ## 1 ## -1",
    "v": "u ## v",
    "w": "iter ## iter ## reversed",
    "r": """
        range(2) ## range(int($e) % 3) ## [$e, $e] ## ($e, $e) ## {1: $e, 2: $e}.values()
        (w + $e for w in [1, $e]) ## map(lambda w: w - $e, (1, 2)) ## reversed([$e, 1])
        filter(None, [$e, $e]) ## itertools.chain([$e], [2]) ## {int($e), 1}
    """,
    "b": """
        $e ## $e > $e ## $e == $e ## not $e ## 0 < $e <= 2 ## $e in (1, 2) ## type($e) is int
        isinstance($e, float) ## ($e) is True ## any(w > 1 for w in $r)
    """,
    "e": """
        ($e + $e) ## ($e - $e) ## ($e * 2) ## ($e % 3) ## (1 / ($e + 1)) ## -$e ## abs($e)
        ($e if $b else $e) ## ($e or $e) ## max($e, $e) ## sum($r) ## len([*$r]) ## int($e)
        math.copysign(1, $e) ## round($e) ## (lambda a, b=$e: a - b)($e) ## len(f"{$c}")
        sum([w + $e for w in $r]) ## {"a": $e, **{"b": $e}}["b"] ## [$e, $e][$i]
        divmod($e, 2)[$i] ## ($e).real ## {1: 7}.get($e, 3) ## len([0] * (int($e) % 3)) ## float($e)
        sorted([$e, $e])[0] ## min($r, default=0) ## ($b) ## math.floor($e) ## (abs($e) ** 0.5)
        isinstance($e, int) ## isinstance($e, float) ## len(type($e).__name__)
    """,
    "s": r"""
        $v = $e ## $v = $e ## $v += $e ## $v -= $e ## u, v = v, $e ## u, *_, v = $e, $e, $e
        if $b: return $e, y ## if $b: raise KeyError($e) ## $v += 1 // $e ## print($e, end="")
        $v += len(str($e)) ## y = x * float($e) ## x += 1 ## $v += float(y[0]) ## G = $e ## v += G
    """,
    "blocks": r"""
        if $b:\n    $s ## if $b:\n    $s\nelse:\n    $s ## for $v in $r:\n    $s
        for u, v in zip($r, $r):\n    $s\n    if $b: break\nelse:\n    $s
        for u, v in enumerate($r):\n    if $b: continue\n    $s
        try:\n    $s\nexcept (KeyError, ArithmeticError) as error:\n    $s
        try:\n    $s\n    [0][int($e)]\nexcept Exception as error:\n    v = len(error.args)
        try:\n    $s\nfinally:\n    $s ## with contextlib.suppress(LookupError):\n    $s
        match $e, $e:\n    case (0, v) | (v, 1):\n        $s\n    case (float(), _):\n        $s
        def inner(w=$e):\n    nonlocal u\n    u += w\n    return $e\nv = inner() + inner($e)
        def steps():\n    yield $e\n    print(end="")\n    yield from $r\nfor v in steps():\n    $s
        rest = iter($r)\nu = next(rest, 0)\nif $b:\n    $s\nv = sum(rest)
    """,
    "results": "y ## y ## x * float($e) ## [y, y, x] ## {$e: y} ## y, lambda: u ## y[1:], [$e]",
}
COMMON = {kind: _split(text) for kind, text in _COMMON.items()}

# Each has statements that set it up, `places` that hold a number, other expressions that it
# `reads`, and `writes`, which come in the function and between its calls.
_TOPICS = r"""
[variables]
    c = $c
    module = types.ModuleType("settings")
    module.a = $c
    def counter(total):
        def add(w):
            nonlocal total
            total += w
            return total
        return add
    add = counter($c)
    other = counter($c)
places: G ## c ## module.a
reads: add($e) ## other(0) ## getattr(module, "b", 7) ## (add is other)
writes: add = counter($e) ## other = add ## add, other = other, add ## module.b = $e
    add.__closure__[0].cell_contents = $e ## vars(module).pop("b", 0)
[attributes]
    class A:
        s = $c
        def __init__(self, a): self.a = a
        def get(self): return self.a + self.s
    class B(A):
        def get(self): return super().get() * 2
    class C(A):
        s = 9
    p = A($c)
    q = B($c)
places: p.a ## q.a ## p.s ## A.s ## B.s ## vars(q)["a"]
reads: p.get() ## q.get() ## getattr(p, "b", 7) ## hasattr(q, "b") ## (p is q) ## (p == q)
    isinstance(p, B) ## len(vars(p)) ## A($e).get() ## type(p).s ## copy.copy(q).a
    {p: 1}.get(q, 2)
writes: p = q ## p, q = q, p ## p = A($e) ## q = C($e) ## p.b = q.b = $e ## vars(p).pop("s", 0)
    p.__class__ = C ## B.__bases__ = (C,) ## A.get = lambda self: $c ## p.get = lambda: $c
    q.__dict__ = {"a": $e} ## A.b = property(lambda self: $c) ## A.__eq__ = lambda *_: True
[protocols]
    class Stored:
        def __get__(self, owner, kind): return owner.a + 1
        def __set__(self, owner, value): owner.a = value
    class S:
        __slots__ = ("a", "b")
        d = Stored()
        def __init__(self, a): self.a = a
        half = property(lambda self: self.a / 2, lambda self, w: setattr(self, "a", w))
        def __getitem__(self, at): return [self.a, 1][at]
        def __add__(self, w): return self.a + w
        def __bool__(self): return self.a > 1
        def __call__(self, w=1): return self.a - w
    s = S($c)
    t = S($c)
places: s.a ## t.a ## s.d ## t.half
reads: s[$i] ## (s + $e) ## bool(t) ## s() ## getattr(s, "b", 7) ## sum(t) ## (1 in s) ## (s is t)
writes: s = t ## t = S($e) ## s.b = $e ## s.b = 0; del s.b ## S.d = Stored()
    S.half = property(bool)
    S.__getattr__ = lambda self, name: $c ## S.__add__ = lambda self, w: $c
    Stored.__get__ = lambda *_: $c ## S.__iter__ = lambda self: iter([$c])
[functions]
    def g(a, b=$c, *, c=$c): return a + b - c
    def twice(function):
        @functools.wraps(function)
        def wrapper(*args, **named): return 2 * function(*args, **named)
        return wrapper
    h = twice(g)
    part = functools.partial(g, $c, c=$c)
    cached = functools.cache(lambda a: [a])
    g.calls = 0
places: g.calls ## g.__kwdefaults__["c"] ## part.keywords["c"] ## cached(1)[0]
reads: g($e) ## g($e, c=$e) ## h(*[$e], **{"b": $e}) ## part() ## h($e)
    functools.reduce(g, [1, $e]) ## (h is g)
writes: g.__defaults__ = ($e,) ## g.__kwdefaults__ = {"c": $e} ## h = twice(g) ## h = g ## h = max
    g.__code__ = (lambda a, b, *, c: a - b).__code__ ## part = functools.partial(h, $e, c=1)
[lists]
    items = [$c, $c]
    others = [$c, $c, $c]
    nest = (items, [$c])
    log = []
places: items[$i] ## others[$i] ## nest[$i][0]
reads: len(items) ## sum(items) ## max(others) ## ($e in items) ## (items == others) ## len(log)
    sum(items[1:]) ## (items is nest[0]) ## others.count(1) ## sum(log[-1:]) ## sorted(others)[0]
    sum(a - b for a, b in zip(items, others)) ## (items is others) ## (log is not others)
writes: items.append($e); del items[:-4] ## others.insert(0, $e); others.pop() ## log.append($e)
    items.reverse() ## others.sort() ## items = others ## items = [*items] ## others = [$e] * 40
    items[:1] = [$e] ## log += [$e] ## log.clear() ## nest = (others, items) ## log = others
    for w in $w(items):\n    items[:] = [*items, w + 1][-3:]; print(w); log.append(w); del log[:-4]
    items.append($e); del items[:-4]\nfor w in $w(items):\n    if w > $e: print(w)
    for w in $w(others):\n    if others[1:]: others.pop($i)\n    if w > $e: print(w)
[dicts]
    d = {"a": $c, "b": $c}
    e = collections.OrderedDict(a=$c, b=$c)
    counts = collections.defaultdict(int)
    view = d.values()
places: d["a"] ## e["a"] ## counts[$i]
reads: d.get("c", 7) ## ("c" in e) ## len(d) ## sum(d.values()) ## [*e.values()][0] ## sum(view)
    len(counts) ## d.setdefault("c", $e) ## ord(next(iter(d))) ## (d == e) ## {**d}["a"]
    (d is e)
writes: d["c"] = $e ## d.pop("c", 0) ## e.update(c=$e) ## e.move_to_end("a") ## d["a"] = d.pop("a")
    d = e ## e = d.copy() ## counts.clear() ## counts.default_factory = lambda: $c ## d |= {"b": $e}
    d["c"] = 0\nfor key, w in $w(d.items()):\n    d[key] = $e\n    if w > $e: print(key)
[collections]
    seen = {1, 2}
    walls = frozenset([(0, $c)])
    recent = collections.deque([$c], maxlen=2)
    row = ($c, $c)
    word = "ab"
places: recent[$i]
reads: ($e in seen) ## len(seen) ## sum(seen) ## sum(b for a, b in walls) ## sum(recent) ## row[$i]
    len(recent) ## len(word) ## (word == "a") ## len(seen | {3}) ## sum(row)
writes: seen.add($e) ## seen.discard($e) ## seen = {$e} ## walls = frozenset([(0, $e)])
    word = "a"
    recent.append($e) ## recent.rotate() ## recent = collections.deque(recent, 3) ## row = ($e, $e)
    word = word[::-1] ## row = [$e, 1] ## recent.append($e)\nfor w in $w(recent):\n    print(w)
[records]
    @dataclasses.dataclass
    class D:
        a: float
        b: float = $c
    class Kind(abc.ABC): ...
    Pair = collections.namedtuple("Pair", "a b")
    Mode = enum.Enum("Mode", {"A": [1], "B": [2]})
    record = D($c)
    pair = Pair($c, $c)
    space = types.SimpleNamespace(a=$c, inner=record)
    mode = Mode.A
places: record.a ## space.a ## space.inner.b ## mode.value[0]
reads: pair.a ## pair[$i] ## (record == D(1)) ## (mode is Mode.A) ## isinstance(record, Kind)
    dataclasses.replace(record, a=$e).b ## operator.attrgetter("inner.a")(space)
    (record is space.inner)
writes: record = D($e) ## space.inner = record ## pair = pair._replace(a=$e) ## mode = Mode.B
    Kind.register(D) ## space = types.SimpleNamespace(a=$e, inner=D($e)) ## record = space.inner
[generators]
    level = [$c]
    def count(stop):
        try:
            for w in range(stop):
                yield w + level[0]
        finally:
            level[0] += 1
    @contextlib.contextmanager
    def raised(by):
        level[0] += by
        yield level[0]
        level[0] -= 1
    ticks = itertools.count()
    draws = random.Random(0)
    source = (w + level[0] for w in range(999))
places: level[0]
reads: sum(count(2)) ## next(ticks) ## draws.randrange(3) ## next(source) ## max(count(3))
writes: with raised($e) as w:\n    level[0] += w % 2 ## ticks = iter(range(999)) ## level = [$e]
    for w in count(3):\n    if w > $e: break ## source = (w * 2 for w in range(999)); next(source)
    source = count(999); next(source)
[arrays]
    state = types.SimpleNamespace(h=x + 1, kept=[], t=$c)
    z = x + 1
places: state.t
reads: len(state.kept) ## (state.h is z) ## float(z[0]) ## len(z) ## (state.h is x)
writes: state.h = state.h + 1 ## z += 1 ## state.h = z ## z = x ## z = x * float($e) ## z = z[:]
    state.kept.append(z) ## state.kept[:] = [x + 1] ## z[0] = float($e) ## state.h += 1
"""


def _topic(text: str) -> dict[str, list[str]]:
    setup, *lists = re.split(r"^\w+:", text, flags=re.M)
    named = dict(zip(("places", "reads", "writes"), map(_split, lists)))
    return {"setup": textwrap.dedent(setup).strip().splitlines(), **named}


_parts = re.split(r"^\[(\w+)\]\n", _TOPICS, flags=re.M)
TOPICS = {name: _topic(text) for name, text in zip(_parts[1::2], _parts[2::2])}
