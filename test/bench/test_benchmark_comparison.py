"""`python -m bench --against`: which differences count."""

import pytest

from bench import compare


def run(*rounds, size="8", machine="a"):
    entry = {"seconds": min(rounds), "rounds": rounds} if rounds else {"failure": "wrong"}
    row = {"label": "sum", "size": size, "dtype": "float32", "times": {"llgrad": entry}}
    return {"machine": {"name": machine}, "rows": [row]}


@pytest.mark.parametrize(
    ("now", "words"),
    [
        (run(0.5, 0.5), ["2.00x", "±10%", "faster"]),
        (run(2, 2), ["0.50x", "slower"]),
        (run(1.05, 1.05), ["same"]),
        (run(1.3, 2.6), ["±100%", "same"]),
        (run(0.5), ["needs 2 rounds"]),
        (run(), ["fails now"]),
        (run(1, 1, size="9"), ["none of these cases"]),
        (run(1, 1, machine="b"), ["another machine"]),
    ],
)
def test_a_difference_counts_only_beyond_the_noise(now, words):
    text = compare.markdown(run(1, 1.1), now)
    assert all(word in text for word in words)
