"""Linear algebra as loops over a `LoopWriter`. `ops/linalg.py` makes procedures of them."""
