"""Pauses Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused(ages: bool = False) -> Iterator[None]:
    """No collection starts in this block, in any thread.

    With `ages`, all objects then join the oldest generation unscanned, which suits a block whose
    objects live for ever. Otherwise the next allocation would make up for the pause.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        if ages and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
