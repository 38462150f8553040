"""Control flow: branches on data, loops, generators and side exits."""

__all__: list[str] = []
