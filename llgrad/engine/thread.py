"""What the current thread is in the middle of. Each call of a jitted function looks here first."""

import threading
import weakref
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llgrad.engine.cell import Cell, Trace


class _Thread(threading.local):
    trace: "Trace | None" = None
    batch: Any = None  # the innermost `OpenBatch`, while a function runs under `vmap`

    def __init__(self) -> None:
        # Cells that this thread has written and not yet computed, by id, in order.
        self.written: dict[int, weakref.ref[Cell]] = {}


this_thread = _Thread()
