"""A function for each construct of the language that the interpreter runs. None uses arrays.

Each takes a list, in which it notes what happens, and a small int.
"""

# ruff: noqa: PIE800, PIE804, UP031

import functools
import math
import operator
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from enum import Enum

CONSTRUCTS = {}
LATEST = None

Pair = namedtuple("Pair", "first second")


def construct(function):
    CONSTRUCTS[function.__name__] = function
    return function


class Manager:
    def __init__(self, log, swallows=False):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(("exit", kind and kind.__name__))
        return self.swallows


class Base:
    def __init__(self, value):
        self.value = value

    def scaled(self, by=2, *, plus=0):
        return self.value * by + plus

    @classmethod
    def of(cls, value):
        return cls(value)

    @staticmethod
    def twice(value):
        return 2 * value

    @property
    def half(self):
        return self.value / 2

    @half.setter
    def half(self, half):
        self.value = 2 * half


class Derived(Base):
    def __init__(self, value):
        super().__init__(value + 1)

    def scaled(self, by=2, *, plus=0):
        later = lambda: self.value  # which puts `self` in a cell
        return super().scaled(by, plus=plus) + super(Derived, self).scaled() + later()  # noqa: UP008

    @classmethod
    def of(cls, value):
        return super().of(value * 10)

    @property
    def half(self):
        return super().half + 1


class Protocols:
    def __init__(self, log, count):
        self.log, self.count = log, count

    def __bool__(self):
        self.log.append("bool")
        return self.count > 1

    def __len__(self):
        return self.count

    def __getitem__(self, key):
        return key

    def __setitem__(self, key, value):
        self.log.append((key, value))

    def __delitem__(self, key):
        self.log.append(key)

    def __contains__(self, item):
        return item == self.count

    def __iter__(self):
        return self

    def __next__(self):
        if not self.count:
            raise StopIteration
        self.count -= 1
        return self.count

    def __call__(self, *args, **named):
        return args, named

    def __getattr__(self, name):
        return name

    def __add__(self, other):
        return "add"

    def __radd__(self, other):
        return "radd"

    def __iadd__(self, other):
        self.count += other
        return self

    def __matmul__(self, other):
        return "matmul"

    def __neg__(self):
        return "neg"

    def __lt__(self, other):
        return Protocols(self.log, other)

    def __format__(self, spec):
        return f"<{spec}>"


@dataclass
class Point:
    x: int
    y: int = 0
    tags: list = field(default_factory=list)


class Colour(Enum):
    RED = 1
    BLUE = 2


class Refused(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


def everything(a, b=2, /, c=3, *rest, d, e=5, **others):
    return a, b, c, rest, d, e, others


def fail(error):
    raise error


# Expressions


@construct
def arithmetic(log, n):
    return n + 1, n - 2, n * 3, n / 2, n // 2, n % 2, n**2, n << 1, n >> 1, n & 1, n | 4, n ^ 3


@construct
def unary_operators(log, n):
    return -n, +n, ~n, not n, not log, not not n  # noqa: SIM208


@construct
def augmented_assignment(log, n):
    box, table = Base(n), {"k": [n]}
    n += 5
    n -= 1
    n *= 3
    n //= 2
    n **= 2
    n %= 50
    n <<= 2
    n >>= 1
    n |= 1
    n &= 63
    n ^= 5
    n /= 2
    box.value += n
    table["k"][0] += n
    table["k"][:1] += [n]
    log += [n]
    return box.value, table


@construct
def comparisons(log, n):
    return 0 < n <= 2 != 3, n == 1, n >= 2, n is None, log is not None, n in (1, 2), n not in {0, 3}


@construct
def short_circuits(log, n):
    first = (n and log.append("and")) or (n > 1 and "big") or log.append("or")
    if (n and not log) or 0 < n < 2:
        log.append("if")
    return first, "yes" if n else "no", (k := n + 1) * k


@construct
def tests_of_none(log, n):
    value = n or None
    while value is not None:
        log.append(value)
        value = (value - 1) or None
    while value is None:
        value = n
    return value if value is not None else -1


@construct
def displays(log, n):
    rest, table = (n, n + 1), {"a": n, "b": 2}
    return (
        [1, 2, 3],
        [n, *rest, 0],
        (*rest, n),
        {n, 9},
        {*rest, 7},
        {1, 2, 3},
        {**table, n: 1, **{}},
    )


@construct
def slices(log, n):
    items = list(range(8))
    items[n : n + 2] = ["a"]
    items[::3] = "xyz"
    del items[-1], items[:1]
    return items[n:], items[:n], items[::-1], items[1:3], "abcdef"[n::2], items[:]


@construct
def unpacking(log, n):
    a, (b, c), [d] = n, (1, 2), [3]
    a, b = b, a
    a, b, c = c, a, b
    first, *middle, last = range(n + 2)
    *_, end = "text"
    x = y = n
    return a, b, c, d, first, middle, last, end, x, y


@construct
def formatting(log, n):
    word = "é"
    return (
        f"{word}",
        f"{word!r:>6}|{word!s}|{word!a}|{1.5:{4}.{2}f}|{word=}",
        "%s-%r" % (word, word),
    )


@construct
def special_methods(log, n):
    p = Protocols(log, n)
    p[1:2, ...] = p[n]
    del p["key"]
    p += 1
    log.append((p + 1, 1 + p, p @ p, -p, len(p), n in p, p.anything, p(1, k=2), f"{p:x}"))
    if p < n:
        log.append("less")
    return not p, (p and 1) is p, [*p]


# Variables


@construct
def global_variables(log, n):
    global LATEST
    LATEST = n
    return LATEST + len(log), math.pi


@construct
def deleted_variables(log, n):
    value, box = n, Base(n)
    if n:
        del value, box.value
    try:
        return value, box.value
    except UnboundLocalError:
        return hasattr(box, "value")


@construct
def closures(log, n):
    def counter(step):
        def count():
            nonlocal n, total
            n, total = n + step, total + 1
            return n

        return count

    total, up, down = 0, counter(2), counter(-1)
    late = [lambda: k for k in range(3)]
    log.append((up(), down(), up(), [f() for f in late], total))
    del total
    return n


@construct
def imports(log, n):
    import math as maths
    import os.path
    from operator import add, mul

    return maths.floor(n / 2), os.path.sep, add(n, mul(n, n))


# Functions


@construct
def arguments(log, n):
    rest, named = [n, 1], {"d": 4, "z": 6}
    log.append(everything(n, d=1))
    log.append(everything(1, 2, 3, 4, 5, d=n, e=0, a="free"))
    log.append(everything(*rest, **named))
    log.append(everything(0, *rest, *rest, e=1, **named, **{"y": n}))
    return everything(n, c=everything(1, d=n), d=2), max(*rest), dict(**named)


@construct
def definitions(log, n):
    def f(a: int, b: float = n, *, c: str = "c", d=log) -> tuple:
        return a, b, c, d is log

    return f(1), f(1, 2, c=n), (lambda *a, k=n: (a, k))(1), f.__name__, f.__defaults__


@construct
def decorators(log, n):
    def noted(label):
        def decorate(function):
            def wrapper(*args, **named):
                log.append(label)
                return function(*args, **named)

            return wrapper

        return decorate

    @noted("outer")
    @noted("inner")
    def double(x):
        return 2 * x

    return double(n), double(x=1)


@construct
def recursion(log, n):
    def fibonacci(k):
        return k if k < 2 else fibonacci(k - 1) + fibonacci(k - 2)

    return fibonacci(n + 1)


@construct
def methods(log, n):
    base = Base.of(n)
    base.half = 4
    bound = base.scaled
    return bound(), base.scaled(3, plus=n), Base.scaled(base, by=n), base.twice(n), base.half


@construct
def inheritance(log, n):
    derived = Derived.of(n)
    return derived.scaled(plus=1), derived.half, isinstance(derived, Base), type(derived).__name__


@construct
def records(log, n):
    point, pair = Point(n, y=2), Pair(n, second=[])
    point.tags.append(Colour.RED.name)
    return point, point == Point(n, 2, ["RED"]), pair.first, pair._replace(first=9), tuple(pair)


@construct
def callbacks(log, n):
    items = [3, n, 2]
    add = functools.partial(everything, 1, d=n)
    log.append((sorted(items, key=lambda x: -x), min(items, key=lambda x: x % 3), add(e=1)))
    log.append((list(map(lambda x: x + n, items)), list(filter(None, items))))  # noqa: C417
    return functools.reduce(operator.mul, items), any(x > 2 for x in items), all(items)


@construct
def containers(log, n):
    groups, recent, ordered = defaultdict(list), deque(maxlen=2), OrderedDict(a=1, b=2)
    for k in range(n + 1):
        groups[k % 2].append(k)
        recent.append(k)
    ordered.move_to_end("a")
    return groups, recent, ordered, ordered.pop("b"), {1, n} | {2}, "-".join("ab")


# Arguments that need more than a byte: of constants, variables and jumps.
_LINES = [f"        v{k} = n + {1000 + k}" for k in range(270)]
exec(
    "@construct\ndef long_function(log, n):\n    for _ in range(2 if n == 1 else 0):\n"
    + "\n".join(_LINES)
    + "\n        log.append(v0 + v269)\n    return n"
)
