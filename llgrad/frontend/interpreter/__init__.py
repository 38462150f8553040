"""An interpreter of CPython's bytecode. It leaves every operation on an object to its `Objects`."""

__all__: list[str] = []
