"""Arrays that NumPy makes from constants during a trace, and that no proxy can stand for.

An array of strings is one, and so is any view of it. NumPy works on them as the trace goes, and no
replay repeats that. If one is still needed at the end, the trace starts again without them.
"""

from typing import Any

import numpy as np

from llgrad.frontend.graph.caller import unfitness
from llgrad.frontend.stops import Break, Restart
from llgrad.frontend.tracer.context import Context
from llgrad.frontend.tracer.kinds import is_atom

# How many elements NumPy may work on in one trace, which is all in vain if that starts again.
MAX_ELEMENTS = 1 << 21
STEP_ELEMENTS = 1 << 11  # tracing one operation takes about as long as NumPy does for this many


def spend(t: Context, elements: int, reason: str) -> None:
    """Count NumPy's work on constants, and break once there has been too much."""
    t.elements_spent += elements
    options = t.recorder.options
    if t.elements_spent > MAX_ELEMENTS and not (options.is_strict or options.needs_graph):
        raise Break(reason)


def use(t: Context, array: Any, elements: int) -> None:
    """Account for an operation of NumPy's on a constant array."""
    reason = f"it uses an array of {array.dtype}"
    if array.dtype.hasobject and not all(map(is_atom, array.flat)):
        raise Break(reason)
    spend(t, STEP_ELEMENTS + (array.size if array.dtype.hasobject else elements), reason)


def keep(t: Context, array: Any, had_proxies: bool) -> bool:
    """Keep a result of NumPy's as a constant array, if it is one. Returns whether it is.

    An array over a proxy's memory is never one. It is read-only, or doesn't own its data.
    """
    if type(array) is not np.ndarray or not t.recorder.options.keeps_constants:
        return False
    owner = array.base if type(array.base) is np.ndarray else array
    if id(owner) not in t.constants:
        is_new = owner.flags.owndata and (array.flags.writeable or not had_proxies)
        if not (is_new and unfitness(array)):
            return False
        spend(t, owner.size, f"NumPy gives {unfitness(array)}")
    t.constants.update({id(owner): owner, id(array): array})
    return True


def outlive(t: Context) -> None:
    """A constant array is needed after the trace.

    Start again without them, unless there will be no replay.
    """
    if not t.recorder.is_committed:
        t.recorder.options.keeps_constants = False
        raise Restart
