"""Plans for maps and reductions. Other strategies use these for their simpler phases."""

from llgrad.ir.uop import UOp
from llgrad.lower.partials import Phases
from llgrad.opencl.points import plan_points
from llgrad.opencl.target import Target


def plan_plain(ast: UOp, target: Target, phases: Phases) -> bool:
    """Add the phases of any kernel that doesn't sort."""
    return plan_points(ast, target, phases)
