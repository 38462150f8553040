"""What every rule builds on: proxies, inputs, the context, and the rules for numbers."""

__all__: list[str] = []
