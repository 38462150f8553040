"""Records what a trace does to arrays, tensors and run-time numbers, and schedules it."""

__all__: list[str] = []
