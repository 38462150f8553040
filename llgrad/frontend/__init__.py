"""The front end behind `jit` and `grad`: from a Python function to kernels, guards and effects.

A call is divided into *stretches*. Each is traced once, which changes nothing, and then replayed
for as long as its guard holds. Most functions are one stretch. A *break* ends one: an instruction
that isn't understood, such as a call of `print`, which then runs on real objects.

| part | job |
|---|---|
| `jit`, `public` | the decorators, which load the rest at their first call |
| `dispatch`, `policy`, `transform_calls` | send a call to a replay, to a trace, or to Python |
| `run` | takes a call through its stretches |
| `tiers`, `stretch` | trace one stretch, as a graph or as a routine |
| `loops` | traces a stretch that has long loops as one native routine |
| `compile`, `replay`, `shortcut` | turn a trace into something that runs |
| `tracer` | what each operation means while tracing: reads become guards, and writes a log |
| `transforms` | `grad`, `vmap` and the like, as Python that the tracer enters |
| `graph` | records the operations on arrays and tensors, and schedules them |
| `interpreter` | runs bytecode, and hands unfinished frames back to CPython |

| term | meaning |
|---|---|
| guard | generated Python that checks what a trace read, and fetches a replay's inputs |
| ending | generated Python that builds a replay's result, and repeats the function's effects |
| proxy | what a trace uses in place of an ndarray, a changing number or a builtin iterator |
| local, outside | an object that the trace made, and one that existed before it |
| atom | a value that is immutable throughout, such as a number, a string or a tuple of those |
| cell | the mutable holder of a tensor's value, which its views share |
| turn | one iteration of a loop |
"""

__all__: list[str] = []
