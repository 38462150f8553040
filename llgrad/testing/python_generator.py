"""Random Python programs for `jit`: little array work, and state that changes between calls.

They are made from templates. `$e` becomes a number's expression, a line `$s` a block of
statements, and any other letter one of the `COMMON` templates of that name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

from llgrad.testing.differential import InvalidProgramError
from llgrad.testing.programs import FuzzProgram, indent
from llgrad.testing.python_templates import COMMON, IMPORTS, TOPICS

CALLS = 8
CHANGES = (0, 0, 1, 1, 1, 2)  # before a call: without one, it tests a replay
DEPTH = 2  # of blocks, and of expressions. In a small program, a change matters more often.

_HOLE = re.compile(r"\$(\w)")
_MARKED = re.compile("«[^«»]*»")


@dataclass(frozen=True, repr=False)
class PythonProgram(FuzzProgram):
    """A function for `check_calls`. Its `body` has «marks» around expressions, for shrinking."""

    def __repr__(self) -> str:
        body = re.sub("[«»]", "", indent([*self.body]))
        used = [line for line in IMPORTS if re.search(rf"\b{line.split()[-1]}\b", body)]
        head = "\n".join([*used, "from llgrad.testing.equivalence import check_calls"])
        call = "check_calls(program)"
        if self.plan:
            head += "\nfrom llgrad.testing.conditions import under_test"
            call = f"with under_test({self.device!r}, {self.plan}):\n    {call}"
        return f"{head}\n\n\ndef program(jit):\n{body}\n\n\n{call}\n"

    def _run(self) -> None:
        try:
            super()._run()
        except SyntaxError as error:
            raise InvalidProgramError(error) from None

    def simpler(self) -> Iterator[FuzzProgram]:
        body, depths = self.body, [len(line) - len(line.lstrip()) for line in self.body]
        for at, line in reversed([*enumerate(body)]):
            end = next((k for k in range(at + 1, len(body)) if depths[k] <= depths[at]), len(body))
            options = [[], [x[4:] for x in body[at + 1 : end]]]
            for x in _MARKED.finditer(line):
                for text in ("1", x[0][1:-1]):
                    options.append(
                        [line[: x.start()] + text + line[x.end() :], *body[at + 1 : end]]
                    )
            yield from [replace(self, body=(*body[:at], *x, *body[end:])) for x in options]


def generate_python(random: Random, device: str | None = None) -> FuzzProgram:
    topics = random.sample(list(TOPICS.values()), random.randint(1, 3))
    setup = [line for topic in topics for line in topic["setup"]]
    places = [x for topic in topics for x in topic["places"]]
    reads = places + [x for topic in topics for x in topic["reads"]]
    writes = [x for topic in topics for x in topic["writes"]]
    writes += [f"{x} {sign} $e" for x in places for sign in ("=", "+=")]
    # A program uses only a few of each, so that its changes affect what it reads.
    own = {
        "e": random.sample(reads, min(len(reads), 5)),
        "s": random.sample(writes, 3),
    }

    def expand(template: str, depth: int) -> str:
        def fill(marker: re.Match[str]) -> str:
            kind = "c" if marker[1] == "e" and depth < 0 else marker[1]
            if kind == "e" and (depth == 0 or random.random() < 0.6):
                options = own["e"] if random.random() < 0.75 else ["$v", "$c", "k"]
            else:
                options = COMMON[kind]
            text = expand(random.choice(options), depth - 1)
            return f"«{text}»" if kind == "e" else text

        return _HOLE.sub(fill, template)

    def block(depth: int, count: int) -> Iterator[str]:
        for _ in range(count):
            options = [own["s"], COMMON["s"], COMMON["s"], COMMON["blocks" if depth else "s"]]
            for line in random.choice(random.choice(options)).split(r"\n"):
                if line.endswith("$s"):
                    yield from [line[:-2] + x for x in block(depth - 1, random.randint(1, 2))]
                else:
                    yield expand(line, DEPTH)

    names = sorted({x for line in setup for x in re.findall(r"^([a-z]\w*) = ", line)})
    has_counters = random.random() < 0.25  # only numbers that vary show an unguarded alias
    function = [
        "global G",
        *[f"nonlocal {name}" for name in names],
        expand("u, v, y = $e, $c, x + 1", 1),
        *block(DEPTH, random.randint(0, 3)),
        *[expand(f"{x} += 1", 0) for x in places if has_counters],
        expand(f"return u, v, $e, {random.choice(COMMON['results'])}", DEPTH),
    ]
    front = random.choice(["np.array", "np.array", "Tensor", "xp.array"])
    body = ["global G", f"G, k, x = 1, 2, {front}(np.arange(3.0))"]
    body += [expand(line, -1) for line in setup]
    body += [f"@jit(device={device or 'CPU'!r})", "def f(x, k):", *[f"    {x}" for x in function]]
    changes = [x for x in writes if "print" not in x]
    aliases = [x for x in writes if re.fullmatch(r"[\w.]+ = [\w.]+", x)]
    for call in range(CALLS):
        options = [
            changes if random.random() < 0.85 else ["k = $c"] for _ in range(random.choice(CHANGES))
        ]
        if call == CALLS - 1 and aliases:  # by now the traces have settled
            options = [aliases]
        for change in [expand(random.choice(x), -1) for x in options]:
            body += ["with contextlib.suppress(Exception):"]
            body += [f"    {line}" for line in change.split(r"\n")]
        body.append("f(x, k)")
    return PythonProgram((), tuple(body), ())
