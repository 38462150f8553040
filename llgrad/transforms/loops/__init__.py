"""Derivatives of a routine's statements, which go through its loops and branches as they stand.

`region.py` finds the values that have a derivative. `forward.py` puts a tangent beside each.
`reverse.py` runs the statements backwards, by way of `scopes.py`, `tape.py` and `shadows.py`.
"""
