"""What `grad`, `jvp`, `vjp`, `jacobian`, `hessian` and `vmap` do when they are called.

They are plain Python over a few primitives, so the tracer enters them as it does the user's code.
Only the primitives have rules, which are in `tracer/transforms.py`.

| module | holds |
|---|---|
| `entry` | the one function that the public ones call |
| `bodies`, `derivatives`, `mapping` | what each transform does, on trees of arguments and results |
| `trees` | nested tuples, lists and dicts, to and from flat lists |
| `tapes`, `batches` | the primitives, on flat lists of Tensors or Arrays |
"""

__all__: list[str] = []
