"""`jit` for NumPy code: the function runs on Arrays that stand in for the caller's ndarrays."""

__all__: list[str] = []
