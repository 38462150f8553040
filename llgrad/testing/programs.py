"""A random program as lines of Python: its script, and how it shrinks when it fails."""

import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

_VARIABLE = re.compile(r"\bv\d+\b")
_ASSIGNMENT = re.compile(r"(v\d+) = (.*)")
_EXTENT = re.compile(r"(?<![\w.])\d\d+(?![\w.])")

IMPORTS = """\
from math import inf, nan

import numpy as np

from llgrad import Tensor, jit
from llgrad.testing import check_program, sample_array
"""


@dataclass(frozen=True, repr=False)
class FuzzProgram:
    """A random program.

    Its text is a script that runs by itself, and fails if llgrad gets it wrong.
    """

    inputs: tuple[str, ...]  # statements that make tensors
    body: tuple[str, ...]
    lengths: tuple[int, ...]  # it runs with `n` as each of these
    jitted: bool = False  # the body is a jitted function, which is called with each `n`
    plan: int = 0
    device: str | None = None

    def __repr__(self) -> str:
        options = f", device={self.device!r}" if self.device else ""
        options += f", plan={self.plan}" if self.plan else ""
        lengths = list(self.lengths[:1] if self.jitted else self.lengths)
        return f"{self._definition()}\n\n\ncheck_program(program, {lengths}{options})\n"

    def check(self) -> None:
        """Run the script. A failure raises, with the shortest script that fails in a note."""
        try:
            self._run()
        except Exception as error:
            kind = type(error)

            def fails(program: FuzzProgram) -> bool:
                try:
                    program._run()
                except Exception as other:
                    return type(other) is kind
                return False

            error.add_note(f"This script fails too:\n\n{shrink(self, fails)}")
            raise

    def simpler(self) -> Iterator["FuzzProgram"]:
        """The programs that are one simplification away. Some may be invalid."""
        return _simpler(self)

    def _run(self) -> None:
        exec(compile(repr(self), "<program>", "exec"), {"__name__": "program"})

    def _function(self) -> Any:
        """The generator function that the script defines."""
        scope: dict[str, Any] = {}
        exec(self._definition(), scope)
        return scope["program"]

    def _definition(self) -> str:
        lines = self._jitted_lines() if self.jitted else self._plain_lines()
        return f"{IMPORTS}\n\ndef program(n):\n{indent(lines or ['pass'])}"

    def _plain_lines(self) -> list[str]:
        uses_float = any(re.search(r"\bk\b", line) for line in self.body)
        return [*["k = n % 4 + 0.5"] * uses_float, *self.inputs, *self.body]

    def _jitted_lines(self) -> list[str]:
        names = [line.partition(" ")[0] for line in self.inputs]
        passed = ", ".join([*[name for name in names if int(name[1:]) % 2], "n", "k"])
        steps = [line for line in self.body if not line.startswith(("yield ", "del "))]
        results = [line[6:] for line in self.body if line.startswith("yield ")]
        lengths = self.lengths * 3 if len(self.lengths) == 1 else self.lengths
        calls = list(zip(lengths, (0.5, 1.5, -2.0, 3.0, 0.25, -1.0)))
        return [
            *self.inputs,
            "@jit",
            f"def step({passed}):",
            indent([*steps, f"return [{', '.join(results)}]"]),
            f"results = [step({passed}) for n, k in {calls}]",
            "yield from [result for row in results for result in row]",
            *[f"yield {name}" for name in names],
        ]


def indent(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")


def shrink(program: FuzzProgram, fails: Callable[[FuzzProgram], bool]) -> FuzzProgram:
    """A program that `fails` too, and that no single simplification improves."""
    tried, skipped = {program}, 0
    while True:
        # Go on from where the last success was: what failed before it will likely fail again.
        candidates = list(program.simpler())
        order = [*range(skipped, len(candidates)), *range(min(skipped, len(candidates)))]
        for at in order:
            if candidates[at] not in tried:
                tried.add(candidates[at])
                if fails(candidates[at]):
                    program, skipped = candidates[at], at
                    break
        else:
            return program


def _simpler(program: FuzzProgram) -> Iterator[FuzzProgram]:
    yield replace(program, jitted=False)
    yield replace(program, plan=0)
    for length in program.lengths:
        yield replace(program, lengths=(length,))
    yield replace(program, lengths=program.lengths[:-1] or program.lengths)
    body = program.body
    for line in reversed((*program.inputs, *body)):
        yield _without(program, line)
    for at, line in enumerate(body):
        before, after = body[:at], body[at + 1 :]
        if match := _ASSIGNMENT.fullmatch(line):
            yield replace(program, body=(*before, line, f"yield {match[1]}"))
            for operand in dict.fromkeys(_VARIABLE.findall(match[2])):
                renamed = [re.sub(rf"\b{match[1]}\b", operand, other) for other in after]
                kept = [other for other in renamed if other != f"del {operand}"]
                yield replace(program, body=(*before, *kept))
        elif line.startswith("yield ") and "," in line:
            for name in _VARIABLE.findall(line):
                yield replace(program, body=(*before, f"yield {name}", *after))
    for extent in sorted(set(_EXTENT.findall(" ".join(program.inputs))), key=int, reverse=True):
        for smaller in (2, int(extent) // 2):
            yield _edited(program, rf"(?<![\w.]){extent}(?![\w.])", str(smaller))
    yield _edited(program, r'"(normal|spiked|awkward)"', '"whole"')
    yield _edited(program, ", requires_grad=True", "")


def _edited(program: FuzzProgram, pattern: str, replacement: str) -> FuzzProgram:
    inputs, body = (
        tuple([re.sub(pattern, replacement, line) for line in lines])
        for lines in (program.inputs, program.body)
    )
    return replace(program, inputs=inputs, body=body)


def _without(program: FuzzProgram, unwanted: str) -> FuzzProgram:
    """Drop a line, and the lines that need it."""
    gone: set[str] = set()

    def keep(line: str) -> bool:
        if line != unwanted and gone.isdisjoint(_VARIABLE.findall(line)):
            return True
        if match := _ASSIGNMENT.fullmatch(line):
            gone.add(match[1])
        return False

    inputs = tuple(filter(keep, program.inputs))
    return replace(program, inputs=inputs, body=tuple(filter(keep, program.body)))
