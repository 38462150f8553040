"""The OpenCL backend: a target, plans for work-groups, a renderer for OpenCL C, and a device."""

__all__: list[str] = []
