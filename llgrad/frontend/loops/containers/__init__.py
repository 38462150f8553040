"""The rules for Python's lists, deques, dicts, sets and strings."""

__all__: list[str] = []
