"""Frees the history of a value that only a detached view can still see.

A view shares its base's cell, so `outputs.append(model(x).detach())` would keep every batch's
graph. Each new detached view therefore looks at a few earlier ones, whose bases may have gone.
"""

import weakref
from collections import deque

from llgrad.cpython import getrefcount
from llgrad.engine.cell import this_thread
from llgrad.engine.pinning import watch
from llgrad.ir.ops import Op
from llgrad.ir.uop import GRAD
from llgrad.ops.wrappers import detach
from llgrad.tensor.front import Front
from llgrad.tensor.view import is_detached

VISITS = 3  # for each new view: more than one, so that the queue stays short

_waiting: deque[weakref.ref[Front]] = deque()


def note_view(tensor: Front) -> None:
    """Call this with each new view that may be detached."""
    if this_thread.trace or not _hides_history(tensor):
        return
    _waiting.append(weakref.ref(tensor))
    for _ in range(min(VISITS, len(_waiting) - 1)):
        try:
            reference = _waiting.popleft()
        except IndexError:  # another thread has emptied it
            return
        if (earlier := reference()) is not None and _hides_history(earlier):
            if getrefcount(earlier._cell) == 2:  # the view's and the call's
                _drop_history(earlier)
            else:
                _waiting.append(reference)


def _hides_history(tensor: Front) -> bool:
    value, view = tensor._cell.value, tensor._view
    has_history = value.flags & GRAD and value.op is not Op.LEAF
    return bool(has_history) and view is not None and is_detached(view)


def _drop_history(tensor: Front) -> None:
    cell = tensor._cell
    old = cell.value
    new = detach(old)
    if cell.value is old:  # unless another thread has written it meanwhile
        cell.value = new
        del old  # which would count as a user of the history
        watch(new, cell.device)
