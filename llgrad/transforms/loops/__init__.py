"""Derivatives of a routine's statements, which keep its loops and branches.

`region.py` finds the values that have a derivative. `forward.py` puts a tangent beside each.
`reverse.py` emits the statements backwards, with the help of `scopes.py`, `tape.py` and
`shadows.py`.
"""
