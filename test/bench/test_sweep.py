"""The sweep has a call for each compiled function."""

from bench import sweep


def test_no_function_lacks_a_call():
    assert not sweep.missing()


def test_a_call_is_timed_on_both_sides():
    (timing,) = sweep.sweep(["np.clip("], ["small"])
    assert timing.call == "np.clip(a, 0.2, 0.8)" and timing.ours > 0 < timing.theirs
