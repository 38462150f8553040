"""Compiles a schedule with a user's options: their rewrite rules, their plans, or autotuning."""

import json
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llgrad.engine import disk_cache
from llgrad.engine.buffer import Buffer
from llgrad.engine.compiler import get_program
from llgrad.engine.executable import CheckStep, Executable
from llgrad.engine.locks import graph_lock
from llgrad.engine.schedule import Schedule
from llgrad.engine.trial import Trial
from llgrad.engine.tuning import Plan, is_faster, search
from llgrad.ir.rewrite import Rules
from llgrad.ir.verify import verify_kernel
from llgrad.lower.choices import Choices, Value
from llgrad.lower.fusion.kernelize import Kernel
from llgrad.lower.fusion.overwrite import Step
from llgrad.lower.kernel import kernel_name

DEFAULT_BUDGET = 10.0  # seconds for each trace: about a hundred candidates on a CPU
# The tuned plans must also be faster together, by this fraction and in this many timed pairs.
# Kernels that win alone can lose together, as when one streams what the next would find cached.
WHOLE_GAIN, WHOLE_WINS = 0.01, 9


@dataclass(frozen=True)
class CompileOptions:
    tune: float = False  # True, or a budget in seconds
    rules: Rules | None = None
    plans: Mapping[str, Mapping[str, Value]] = field(default_factory=dict)  # by kernel name

    def __post_init__(self) -> None:
        if not isinstance(self.tune, int | float):
            raise TypeError(f"tune is True, False or a number of seconds, not {self.tune!r}")
        if not 0 <= self.tune < math.inf:
            raise ValueError(f"can't tune for {self.tune} seconds")
        if self.rules is not None and not isinstance(self.rules, Rules):
            raise TypeError(f"rules must be a llgrad.ir.Rules, not {type(self.rules).__name__}")
        plans = self.plans.values() if isinstance(self.plans, Mapping) else [None]
        if not all(isinstance(plan, Mapping) for plan in plans):
            raise TypeError("plans maps a kernel's name to its choices: {'map_64': {'unroll': 2}}")

    def rewritten(self, schedule: Schedule) -> Schedule:
        """The schedule, with the rules applied to each kernel."""
        if (rules := self.rules) is None:
            return schedule

        def rewrite(step: Step) -> Step:
            ast = rules.rewrite(step.kernel.unnumbered())
            kernel = Kernel.numbered(ast, step.kernel.writes, step.kernel.reads)
            verify_kernel(kernel.ast)
            return step._replace(kernel=kernel)

        steps: list[Step | CheckStep]
        steps = [rewrite(step) if isinstance(step, Step) else step for step in schedule.steps]
        return replace(schedule, steps=steps, _executable=None)

    def known_plans(self, schedule: Schedule) -> list[Plan]:
        """Each kernel's plan in a rewritten schedule: an earlier tuning's, or else the user's."""
        return self._stored(schedule) or self._given(schedule)

    def build(
        self, schedule: Schedule, inputs: Sequence[Buffer], scalars: Sequence[int]
    ) -> Executable:
        """Compile a schedule. Tuning times it on copies of these arguments."""
        schedule = self.rewritten(schedule)
        self._check_plans(schedule)
        if (stored := self._stored(schedule)) is not None:
            return compile_with(schedule, stored)
        default = compile_with(schedule, given := self._given(schedule))
        if not self.tune or not given:
            return default
        with graph_lock:
            arrays = [buffer.numpy() for buffer in inputs]
        trial = Trial(default, arrays, scalars)
        plans = search(trial, given, DEFAULT_BUDGET if self.tune is True else self.tune)
        tuned = compile_with(schedule, plans)
        if plans != given:
            challenger = Trial(tuned, arrays, scalars).sampler()
            if not is_faster(challenger, trial.sampler(), WHOLE_GAIN, WHOLE_WINS):
                plans, tuned = given, default
        disk_cache.store(self._key(schedule), json.dumps(plans).encode())
        return tuned

    def _given(self, schedule: Schedule) -> list[Plan]:
        return [dict(self.plans.get(kernel_name(x.ast), {})) for x in schedule.kernels]

    def _stored(self, schedule: Schedule) -> list[Plan] | None:
        entry = disk_cache.load(self._key(schedule)) if self.tune else None
        return None if entry is None else list(json.loads(entry))

    def _key(self, schedule: Schedule) -> str:
        heading = f"tuned {self.tune} {self._given(schedule)} {schedule.device.renderer.key}"
        return "\n".join([heading, *[str(kernel.ast) for kernel in schedule.kernels]])

    def _check_plans(self, schedule: Schedule) -> None:
        kernels = {kernel_name(kernel.ast): kernel for kernel in schedule.kernels}
        for name, plan in self.plans.items():
            if name not in kernels:  # a name holds a shape, so it may be for another trace
                message = f"there is a plan for {name!r}, but the kernels are {list(kernels)}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                continue
            schedule.device.renderer.plan(kernels[name].ast, choices := Choices(plan))
            for key, value in plan.items():
                if key not in choices.made:
                    raise ValueError(f"{name} has no choice {key!r}: it has {list(choices.made)}")
                if value not in (options := choices.made[key].options):
                    raise ValueError(f"{key} of {name} is one of {list(options)}, not {value!r}")


def compile_with(schedule: Schedule, plans: Sequence[Plan]) -> Executable:
    """Compile each kernel for its exact shapes, with a plan."""
    device = schedule.device
    programs = [get_program(x.ast, device.renderer, p) for x, p in zip(schedule.kernels, plans)]
    return Executable(device, schedule.inputs, schedule.steps, schedule.outputs, programs)
