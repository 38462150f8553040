"""Traces a stretch as a *routine*: one native function that has the user's loops and branches.

The tracer is the usual one, so helpers, attributes and guards work as they do elsewhere. But a loop
is followed once, with a counter that has no value, and a branch on data is followed both ways.
Arrays are views of memory, which a write changes in place.
"""

__all__: list[str] = []
