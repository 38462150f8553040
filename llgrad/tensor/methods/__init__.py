"""Tensor's methods, as one mixin for each topic. They add names, defaults and type promotion."""

__all__: list[str] = []
