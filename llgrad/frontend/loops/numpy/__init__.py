"""The rules for ndarrays: subscripts, operators, methods and NumPy's functions."""

__all__: list[str] = []
