"""The rules for `grad`, `jvp`, `vjp` and `vmap` inside a routine."""

__all__: list[str] = []
