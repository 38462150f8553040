"""Searches for faster plans by timing them, one changed choice at a time."""

import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llgrad.engine.compiler import compile_program
from llgrad.engine.device import Renderer
from llgrad.engine.trial import KernelTrial, Sampler, Trial
from llgrad.ir.dtype import is_float, real_dtype
from llgrad.ir.uop import UOp
from llgrad.lower.choices import Choices, Value

Plan: TypeAlias = dict[str, Value]  # the choices that differ from the planner's

SMALLEST_SHARE = 0.01  # of the whole time: a quicker kernel isn't worth a compile
# A challenger is timed in turns with the best so far. More pairs see through more noise.
PAIRS = 15
CONVINCING = 12  # pairs that it must win: chance does so once in 57 times
KERNEL_GAIN = 0.03  # the least that counts
# By bytes of a float: how far results may differ, relative to the largest. The order of a sum
# matters.
TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-11}


def search(trial: Trial, plans: Sequence[Plan], budget: float) -> list[Plan]:
    """Tune a plan for each kernel that has none, in `budget` seconds. Slow ones get more time."""
    from tqdm import tqdm

    start = time.perf_counter()
    seconds: dict[UOp, float] = {}
    asts = []
    for kernel, plan in zip(trial.kernels(), plans):
        asts.append(ast := kernel.program.ast)
        if not plan:
            seconds[ast] = seconds.get(ast, 0) + kernel.sampler(kernel.program)()
    least = SMALLEST_SHARE * sum(seconds.values())
    waiting = {ast: share for ast, share in seconds.items() if share >= least}
    winners: dict[UOp, Plan] = {}
    layout = "tuning {desc} {bar} {n:.0f} of {total:.0f} s"
    with tqdm(total=budget, bar_format=layout, leave=False, disable=None) as bar:
        for kernel in trial.kernels():
            if (ast := kernel.program.ast) not in waiting:
                continue
            bar.set_description_str(kernel.program.name)
            now, part = time.perf_counter(), waiting[ast] / sum(waiting.values())
            deadline = now + part * (start + budget - now)
            del waiting[ast]
            for winners[ast] in _improvements(kernel, trial.device.renderer, deadline):
                bar.update(min(time.perf_counter() - start, budget) - bar.n)
    found = [winners.get(ast, plan) for ast, plan in zip(asts, plans)]
    return [*found, *plans[len(found) :]]


def _improvements(kernel: KernelTrial, renderer: Renderer, deadline: float) -> Iterator[Plan]:
    """Try candidates until the deadline, and yield the best plan so far after each."""
    if time.perf_counter() > deadline:
        return
    default, best = kernel.program, Choices()
    renderer.plan(default.ast, best)
    expected, fastest = kernel.results(default), kernel.sampler(default)
    tried: list[Plan] = []
    sources = {(default.src, default.grids)}
    while time.perf_counter() < deadline:
        plan = next((plan for plan in _neighbours(best) if plan not in tried), None)
        if plan is None:
            return
        tried.append(plan)
        program = compile_program(default.ast, renderer, choices := Choices(plan))
        if (program.src, program.grids) in sources:
            continue
        sources.add((program.src, program.grids))
        if is_faster(sampler := kernel.sampler(program), fastest, KERNEL_GAIN):
            if all(map(_agree, kernel.results(program), expected)):
                best, fastest = choices, sampler
            else:
                message = f"tuning drops {plan} for {default.name}: its result differs"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        yield best.changes()


def _neighbours(choices: Choices) -> list[Plan]:
    """The plans that differ in one choice, with the smallest steps first."""
    steps = [
        (abs(at - choice.options.index(choice.value)), name, option)
        for name, choice in choices.made.items()
        for at, option in enumerate(choice.options)
        if option != choice.value
    ]
    steps.sort(key=lambda step: step[0])
    return [choices.changes() | {name: option} for _, name, option in steps]


def is_faster(challenger: Sampler, holder: Sampler, gain: float, wins: int = CONVINCING) -> bool:
    """Whether `challenger` is faster in `wins` of the pairs, and by the fraction `gain`."""
    ratios: list[float] = []
    for pair in range(PAIRS):
        order = [challenger, holder][:: 1 if pair % 2 else -1]
        seconds = {sampler: sampler() for sampler in order}
        ratios.append(seconds[challenger] / seconds[holder])
        if sum(ratio >= 1 for ratio in ratios) > PAIRS - wins:
            return False
    return bool(np.median(ratios) < 1 - gain)


def _agree(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    if np.array_equal(found.view(np.uint8), expected.view(np.uint8)):
        return True
    if not is_float(part := real_dtype(expected.dtype)):
        return False
    found, expected = found.view(part), expected.view(part)
    tolerance = TOLERANCES[expected.dtype.itemsize]
    with np.errstate(all="ignore"):
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        largest = np.abs(expected).max(where=np.isfinite(expected), initial=0)
        return np.allclose(found, expected, 0, tolerance * largest, equal_nan=True)
