"""Traces a stretch as a *routine*: one native function that has the user's loops and branches.

The tracer is the usual one, so helpers, attributes and guards work as they do elsewhere. But a loop
is followed once, with a counter that has no value, and a branch on data is followed both ways.
Arrays are views of memory, which a write changes in place.

| part | job |
|---|---|
| `routines`, `tracer`, `rules` | try to trace a stretch, and find the rule for each call |
| `replay`, `results`, `front_replay` | run the compiled routine, and make its results Python's |
| `control` | follows branches, loops and generators |
| `numpy`, `containers`, `draws`, `transforms`, `front_calls` | the rules, by topic |
| `launch` | hands large array statements to a graph's kernels |
| `core` | the proxies and the context, which all of these build on |
"""

__all__: list[str] = []
