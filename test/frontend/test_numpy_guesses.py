"""A replay counts on the small values that its trace read, and checks them."""

import numpy as np
import pytest

from llgrad import grad, jit
from test.frontend.both_ways import agrees, assert_same, data, how, replays

SHIFTS = np.array([(0, 1), (1, 0), (-1, 2)])
MATRIX = np.array([[2.0, 1.0], [0.0, 4.0]])


def stream(x):
    for _ in range(10):
        for dx, dy in SHIFTS:
            x += np.roll(x, (dy, dx), (0, 1)) * (dx / 8 if dx else -0.5)
    return x


def unproject(x):
    return x[:, :2] @ np.linalg.tensorinv(MATRIX, 1)


def totals(x, labels):
    x += 1
    return np.bincount(labels, x, 4)


@pytest.mark.parametrize(("f", "table"), [(stream, SHIFTS), (unproject, MATRIX)])
def test_a_captured_table_is_replayed_until_it_changes(f, table):
    replays(f, data(30, 30), calls=3)
    jitted = jit(f)
    for _ in range(4):
        jitted(data(30, 30))
    table[0, 1] += 1
    try:
        for _ in range(2):
            assert_same(jitted(data(30, 30)), f(data(30, 30)))
    finally:
        table[0, 1] -= 1
    assert "1 trace, 3 replays" in jitted.report() and how(jitted) == "parts"


def test_an_argument_that_is_read_directly_is_checked_at_each_call():
    f, x = jit(lambda x, shift: np.roll(x, shift, 0) + 1), data(5)
    for shift in (1, 1, 1, 1, 2, 1):
        assert_same(f(x, np.array([shift])), np.roll(x, shift) + 1)


def test_a_wrong_guess_makes_each_write_once():
    f, ours, theirs = jit(totals), data(3), data(3)
    for labels in ([0, 1, 2], [3, 3, 0], [1, 1, 1], [0, 6, 1], [0, 1, 2]):
        assert_same(f(ours, np.array(labels)), totals(theirs, np.array(labels)))
        assert_same(ours, theirs)
    assert "1 trace, 2 replays" in f.report()


@pytest.mark.parametrize(
    ("f", "bad", "error"),
    [
        (lambda w: np.bincount(w, minlength=5), [1, -1], ValueError),
        (lambda w: np.average(w * 2, weights=w), [1, -1], ZeroDivisionError),
        (lambda w: np.digitize(1.5, w), [1, 3, 2], ValueError),
    ],
)
def test_a_replay_raises_for_what_numpy_checks(f, bad, error):
    jitted = jit(f)
    for start in range(3):
        good = np.arange(len(bad)) + start
        assert_same(jitted(good), f(good))
    assert how(jitted) == "replayed"
    with pytest.raises(error):
        jitted(np.array(bad))


def test_a_gradient_is_traced_again_after_a_wrong_guess():
    f = grad(lambda x: (x[: x.argmax()] ** 2).sum())
    for x in ([1.0, 2, 0], [1.0, 3, 0], [1.0, 2, 3]):
        x = np.array(x)
        assert_same(f(x), 2 * x * (np.arange(3) < x.argmax()))


def test_floats_and_branches_that_depend_on_an_argument_are_not_guessed():
    assert agrees(lambda x: x * float(x[0]), data(3)) == "parts"
    assert agrees(lambda x: x + 1 if x.sum() > 0 else -x, data(3)) == "parts"


def test_a_strict_function_makes_no_guess():
    f = jit(lambda x: x[: x.argmax()], strict=True)
    assert [len(f(x)) for x in np.eye(3)] == [0, 1, 2]
    assert f.report().traces == 1


def test_an_array_is_dumped_at_each_call(tmp_path):
    f, name = jit(lambda x, name: (x + 1).dump(name)), str(tmp_path / "array")
    for _ in range(3):
        f(np.arange(3), name)
        assert np.load(name, allow_pickle=True).tolist() == [1, 2, 3]
        (tmp_path / "array").unlink()
