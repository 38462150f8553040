"""The front end behind `jit` and `grad`: from a Python function to kernels, guards and effects.

A call is divided into *stretches*. Each is traced once, which changes nothing, and then replayed
for as long as its guard holds. Most functions are one stretch. A *break* ends one: an instruction
that isn't understood, such as a call of `print`, which then runs on real objects.

| part | job |
|---|---|
| `interpreter` | runs bytecode, and hands unfinished frames back to CPython |
| `tracer` | what each operation means while tracing: reads become guards, and writes a log |
| `graph` | records the operations on arrays and tensors, and schedules them |
| `compile`, `replay`, `shortcut` | turn a trace into something that runs |
| `run`, `dispatch`, `policy` | take a call through its stretches, or leave it to Python |
"""

__all__: list[str] = []
