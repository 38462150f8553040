"""`jit` for NumPy code: the function runs on Arrays that stand in for the caller's ndarrays.

`call` decides whether a call is replayed, traced or left to NumPy, and `run` takes one trace
through these steps:

1. `reach` finds all that the function can read, and starts the guard.
2. `spans` groups the ndarrays that overlap, and `caller` gives each an Array.
3. `mirror` copies the Python objects, through `holders`. The copy has those Arrays, and the
   stand-ins of `library` and `numbers` for modules and floats.
4. The function runs in the copy. `recorder` sees each operation, and has `program` compute a
   segment when a value is read or `pacing` cuts a loop. If NumPy must take over halfway, each Array
   becomes a `plain` cover.
5. `caller` makes the writes, and `restore` copies changed objects back.
6. If nothing stood in the way, the guard, the segments and `outcome`'s recipe for the result become
   a `replay`. `direct` is a shorter way through one.

Tensor code, in the folder above, shares the walk, the guards and the tape of floats. It has its own
recorder and replay, because it computes nothing while it is traced, and its results are cells.
"""

__all__: list[str] = []
