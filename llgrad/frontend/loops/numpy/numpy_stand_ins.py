"""NumPy's functions that give Python bools, written in terms of others."""

from typing import Any

import numpy as np

from llgrad.frontend.loops.core.context import LoopContext
from llgrad.frontend.loops.core.scalars import is_dynamic
from llgrad.frontend.loops.core.stand_ins import require, stands_in
from llgrad.frontend.loops.core.values import is_ndarray


def _have_array(t: LoopContext, a: Any, b: Any, /, *others: Any, **options: Any) -> bool:
    return any(is_ndarray(x) or is_dynamic(x) for x in (a, b))


@stands_in(_have_array, np.allclose)
def _are_close(*args: Any, **options: Any) -> bool:
    return bool(np.all(np.isclose(*args, **options)))


@stands_in(lambda t, a, b, /: is_ndarray(a) and is_ndarray(b), np.array_equal)
def _are_equal(a: Any, b: Any) -> bool:
    if a.ndim != b.ndim:
        return False
    require(a.shape == b.shape)
    return bool((a == b).all())
