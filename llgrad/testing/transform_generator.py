"""Random array programs as functions, whose transforms are checked against each other."""

from dataclasses import dataclass
from random import Random
from typing import Any

from llgrad.testing.conditions import under_test
from llgrad.testing.differential import InvalidProgramError, nothing_computed
from llgrad.testing.generator import transformable_steps
from llgrad.testing.programs import FuzzProgram, indent
from llgrad.testing.writer import Writer

SIZES = (60, 60, 600, 600, 5000)  # elements of a program's largest tensor
COMPILED_SHARE = 0.1  # of programs. The rules need only the interpreter, which is far quicker

_SCRIPT = """\
from math import inf, nan

import numpy as np

from llgrad import Tensor
from llgrad.testing import check_transforms, interpret, sample_array

n, k = {n}, {k}
{inputs}


def program({names}):
{body}

"""
_CHECK = "\ncheck_transforms(program, *[x.numpy() for x in [{names}]], seed={seed}{read})\n"


@dataclass(frozen=True, repr=False)
class TransformProgram(FuzzProgram):
    """A function for `check_transforms`.

    Its `plan` seeds the axes and directions. Unless `jitted`, it is interpreted.
    """

    def __repr__(self) -> str:
        where = f"# Run with LLGRAD_DEVICE={self.device}\n" * (self.device not in (None, "CPU"))
        read = "" if self.jitted else ", read=interpret"
        check = _CHECK.format(names=self._names(), seed=self.plan, read=read)
        return where + self._definition() + check

    def _run(self) -> None:
        try:
            with nothing_computed():
                exec(self._definition() + f"assert program({self._names()})[0].ndim >= 0", {})
        except Exception as error:
            raise InvalidProgramError(f"the program is refused: {error!r}") from error
        with under_test(self.device, 0):
            super()._run()

    def _names(self) -> str:
        return ", ".join([line.partition(" ")[0] for line in self.inputs])

    def _definition(self) -> str:
        steps = [line for line in self.body if not line.startswith("yield ")]
        results = ", ".join([line[6:] for line in self.body if line.startswith("yield ")])
        n, body = self.lengths[0], indent([*steps, f"return [{results}]"])
        parts = {"inputs": "\n".join(self.inputs), "names": self._names(), "body": body}
        return _SCRIPT.format(n=n, k=n % 4 + 0.5, **parts)


class _TransformWriter(Writer):
    """Writes programs whose floats are all float64, so that a fixed tolerance tells a fault from
    rounding."""

    dtypes = ("float64", "int64", "bool")

    def is_telling(self, tensor: Any) -> bool:
        is_precise = tensor.dtype.kind in "biu" or tensor.dtype.name in ("float64", "complex128")
        return is_precise and super().is_telling(tensor)


def generate_transforms(random: Random, device: str | None = None) -> FuzzProgram:
    with nothing_computed():
        w = _TransformWriter(random, random.choice(SIZES), varies=False, moves=False)
        w.dtype, w.kind, w.differentiates = "float64", w.word("normal normal whole"), False
        w.write(transformable_steps)
    made = [line.partition(" ")[0] for line in w.body if line.partition(" ")[0] in w.names]
    kept = [x for x in made if len(w.mentions(x)) == 1 or w.chance(0.2)]
    written = [x for x in w.names if any(line.startswith(x + "[") for line in w.body)]
    results = [f"yield {x}" for x in dict.fromkeys([*kept, *written, w.names[-1]])]
    seed, compiles = random.randrange(1000), w.chance(COMPILED_SHARE)
    return TransformProgram(tuple(w.inputs), (*w.body, *results), (w.n,), compiles, seed, device)
