"""What each of Python's operations means in a trace.

Objects that the trace makes are *local*, and are changed directly. All others are *outside*: a
read of one becomes a guard, and a write goes into a log. Only what these modules list is
understood. Anything else is a `Break`.
"""

__all__: list[str] = []
