"""Running NumPy code with and without `jit`, and comparing all that a caller can see."""

import copy
import dataclasses
import itertools

import numpy as np

from llgrad import Tensor, jit
from llgrad.numpy import Array


def data(*shape, seed=0, dtype=float):
    return (np.random.default_rng(seed).normal(size=shape) * 4).astype(dtype)


def waves(*shape, seed=0, dtype=complex):
    return (data(*shape, seed=seed) + 1j * data(*shape, seed=seed + 100)).astype(dtype) / 4


def leaves(value):
    if isinstance(value, dict):
        return [type(value), *leaves(list(value.items()))]
    if isinstance(value, list | tuple):
        return [type(value), *[leaf for item in value for leaf in leaves(item)]]
    if dataclasses.is_dataclass(value) or type(value).__module__.startswith("test"):
        return [type(value), *leaves(getattr(value, "__dict__", {}))]
    return [value]


def assert_same(got, want):
    got, want = leaves(got), leaves(want)
    assert [type(x) for x in got] == [type(x) for x in want]
    for ours, theirs in zip(got, want):
        if isinstance(theirs, np.ndarray | np.generic | float | complex):
            tolerance = 1e-4 if np.asarray(theirs).real.itemsize < 8 else 1e-10
            if np.asarray(theirs).dtype.kind in "fc":
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)
        elif not isinstance(theirs, np.random.Generator):
            assert ours == theirs
    arrays = [pair for pair in zip(got, want) if isinstance(pair[1], np.ndarray)]
    for ours, theirs in arrays:
        assert [ours.flags[x] for x in "CFW"] == [theirs.flags[x] for x in "CFW"]
    for (a, their_a), (b, their_b) in itertools.combinations(arrays, 2):
        assert (a is b) == (their_a is their_b)
        assert np.shares_memory(a, b) == np.shares_memory(their_a, their_b)


def outcome(function, args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error)


def agrees(function, *args, make=None, calls=5, **options):
    """Call it on two sets of arguments, several times. Gives how the last calls ran."""
    make = make or (lambda: copy.deepcopy(args))
    jitted, ours, theirs, kept = jit(function, **options), make(), make(), ([], [])
    for _ in range(calls):
        kept[0].append(outcome(jitted, ours))
        kept[1].append(outcome(function, theirs))
        assert_same((kept[0], ours), (kept[1], theirs))
    return how(jitted)


def how(jitted):
    report = jitted.report()
    if report.plain:
        return "plain"
    return "parts" if report.parts else "replayed" if report.replayed else "traced"


def replays(function, *args, **options):
    assert agrees(function, *args, **options) == "replayed"


def fronts_agree(function, make, calls=2, **options):
    """As `agrees`, for Tensors and Arrays. Gives the report."""

    def described(value):
        found = leaves(value)
        fronts = [x for x in found if isinstance(x, Tensor | Array)]
        ties = [(a is b, a._cell is b._cell) for a, b in itertools.combinations(fronts, 2)]
        kinds = [(type(x), x.device, getattr(x, "_role", None)) for x in fronts]
        values = [x if not isinstance(x, Tensor | Array) else np.array(x) for x in found]
        return ties, kinds, [x.copy() if isinstance(x, np.ndarray) else x for x in values]

    jitted, ours, theirs = jit(function, **options), make(), make()
    for _ in range(calls):
        got, want = described((jitted(*ours), ours)), described((function(*theirs), theirs))
        assert_same(got, want)
    return jitted.report()
