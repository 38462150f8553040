"""What each transform does, under the name by which `entry.run` asks for it."""

from collections.abc import Callable
from typing import Any

from llgrad.frontend.transforms import derivatives, mapping

# Each takes the function, a tuple of options, and then the call's arguments.
BODIES: dict[str, Callable[..., Any]] = {
    "grad": derivatives.gradient,
    "jacobian": derivatives.jacobian,
    "jvp": derivatives.jvp,
    "vjp": derivatives.vjp,
    "pullback": derivatives.pullback,
    "vmap": mapping.mapped,
}

# The bodies that work on ndarrays too, if slowly, so that their trace may break.
MAY_BREAK = {"vmap"}
