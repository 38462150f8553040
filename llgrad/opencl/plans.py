"""From a kernel to the phases of a program, on a GPU."""

from collections.abc import Callable

from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choices
from llgrad.lower.fourier import as_butterflies, find_fourier
from llgrad.lower.kernel import stores_of
from llgrad.lower.partials import Phases
from llgrad.opencl.attention import plan_attention
from llgrad.opencl.attention_gradient import plan_attention_gradient
from llgrad.opencl.contractions import plan_contraction
from llgrad.opencl.ordered import plan_scan, plan_scatter, plan_sort
from llgrad.opencl.plain import plan_plain
from llgrad.opencl.target import Target

PARALLEL_ROWS = 64  # with fewer rows, a work-group for each would leave most of a GPU idle

# Tried in order. Each either adds a kernel's phases and gives True, or adds none and gives False.
STRATEGIES: list[Callable[[UOp, Target, Phases], bool]] = [
    plan_sort,
    plan_scan,
    plan_scatter,
    plan_attention,
    plan_attention_gradient,
    plan_contraction,
    plan_plain,
]


def build_program(ast: UOp, target: Target, choices: Choices | None = None) -> UOp:
    phases = Phases(ast, choices)
    if parts := find_fourier(ast):
        ast = as_butterflies(parts)
    for strategy in STRATEGIES if stores_of(ast) else ():
        if strategy(ast, target, phases):
            break
    return phases.program()
