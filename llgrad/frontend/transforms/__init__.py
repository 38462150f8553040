"""The public transforms of functions: `grad`, `jvp`, `vjp`, `jacobian`, `hessian` and `vmap`.

They are plain Python over a few primitives, so the tracer enters them as it does the user's code.
Only the primitives have rules, which are in `tracer/transforms.py`.

| module | holds |
|---|---|
| `public` | the public functions, which only check their arguments until a call is made |
| `bodies`, `derivatives`, `mapping` | what they then do, on trees of arguments and results |
| `trees` | nested tuples, lists and dicts, to and from flat lists |
| `calls` | whether a call runs at once, or is traced and replayed |
| `tapes`, `batches` | the primitives, on flat lists of Tensors or Arrays |
"""

__all__: list[str] = []
