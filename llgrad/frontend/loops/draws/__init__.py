"""The rules for random draws, from NumPy's generators and from Python's."""

__all__: list[str] = []
