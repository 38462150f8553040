"""Hands a routine's large array statements to a graph's kernels."""

__all__: list[str] = []
