"""Programs that once differed under `jit` or `grad`."""

import collections
import gc
import itertools
import math
import sys
import typing
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import llgrad
from llgrad import Tensor, jit, nn
from llgrad import numpy as xp
from llgrad.frontend.graph.cells import UNROLLED_CELLS
from llgrad.frontend.source import SourceWriter
from test.frontend.both_ways import agrees, data, replays


def test_a_list_plus_an_array_in_place_is_an_array():
    def f(x):
        total, items = [1.0, 2.0, 3.0], [1]
        total += x
        items += [2]
        return total, items

    replays(f, data(3))
    assert type(jit(f)(Tensor.ones(3))[0]) is type(f(Tensor.ones(3))[0])


def test_an_ndarray_that_takes_an_arrays_values_stays_an_ndarray():
    def f(x, host):
        return np.add(x, 1, out=host * 2)

    result = jit(f)(xp.ones(3), np.ones(3))
    assert type(result) is np.ndarray and result.tolist() == [2, 2, 2]


def test_a_numpy_scalar_times_a_tensor_compiles():
    f = jit(lambda x: np.sqrt(4) * x + np.float32(1) * x, strict=True)
    assert f(Tensor.ones(2)).tolist() == [3, 3]


def test_comparing_a_dtype_with_a_class_compiles():
    replays(lambda x: x * (x.dtype == float) + (x.dtype in (np.int8, np.float32)), data(3))
    assert jit(lambda x: x.dtype != np.float32, strict=True)(Tensor.ones(1)) is False


def test_a_step_that_makes_tensors_of_its_batches_replays():
    def step(weight, batch):
        x = Tensor(batch["x"], dtype=np.float32)
        loss = (x * weight - Tensor(batch["y"])).square().sum()
        loss.backward()
        x += 1
        return x

    jitted, (ours, theirs) = jit(step), [Tensor.ones(3, requires_grad=True) for _ in range(2)]
    for seed in range(6):
        batch = {"x": data(3, seed=seed), "y": data(3, seed=seed + 9, dtype="f4")}
        assert jitted(ours, batch).tolist() == step(theirs, batch).tolist()
        np.testing.assert_allclose(ours.grad.numpy(), theirs.grad.numpy(), 1e-5)
    assert jitted.report().latest == "replayed"


def test_a_tensor_of_an_argument_is_a_copy_of_its_values_at_the_time():
    def f(host):
        before = Tensor(host)
        host += 1
        return before, Tensor(host)

    jitted, copy = jit(f), jit(Tensor, strict=True)
    for start in range(4):
        host = np.full(2, float(start))
        results = *jitted(host), copy(host)
        host[:] = -1
        assert [x.tolist()[0] for x in results] == [start, start + 1, start + 1]


def test_a_new_array_owns_its_memory():
    def grown(x):
        y = x * 2
        y.resize(8, refcheck=False)
        return y

    agrees(grown, data(3))
    agrees(lambda x: ((x * 2).base, (x * 2).flags.owndata), data(3))


@pytest.mark.parametrize("size", [3, 3000])
def test_an_array_from_before_a_break_owns_its_memory(size):
    def f(x):
        y, z = x * 2, x + 1
        rest = z[1:]
        print(end="")
        y.resize(size + 5)
        return y, z.base, z.flags.owndata, rest.base is z

    assert agrees(f, data(2, size), calls=3) == "parts"


def smoothed(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = y[i - 1] / 2 + x[i]
    return y


@pytest.mark.parametrize("function", [lambda x: x * 2, smoothed])
def test_a_large_result_owns_its_memory(function):
    jitted, x = jit(function, strict=True), data(300, 100)
    jitted(x)
    held, y = llgrad.stats().bytes_in_use, jitted(x)
    assert y.flags.owndata and y.base is None and llgrad.stats().bytes_in_use > held
    y.flags.writeable = False
    y.flags.writeable = True
    for size in (40_000, 50_000, 7):
        y.resize(size, refcheck=False)
        np.testing.assert_allclose(y[:7], function(x)[0, :7])
        assert not y[30_000:].any()
    del y
    assert llgrad.stats().bytes_in_use == held


def test_two_names_for_a_view_that_data_chose_are_one_object():
    def f(a):
        best = other = third = a[:2]
        for i in range(30):
            if a[i] > best[0]:
                best = other = a[i : i + 2]
                third = a[i : i + 2]
        return best, other, third

    assert agrees(f, data(40)) == "replayed"


def test_flat():
    def f(x):
        y = x * 2
        y.flat[::4] += 1
        return y, list(y.flat), next(y.flat), len(y.flat)

    agrees(f, data(3, 3))


def test_standard_classes_compile():
    def f(x):
        groups = collections.defaultdict(list)
        groups[isinstance(groups, typing.Mapping)].append(x * 2)
        return groups

    replays(f, data(3))


def test_sorting_follows_the_state_that_lt_reads():
    class Job(SimpleNamespace):
        __eq__, __hash__ = object.__eq__, object.__hash__

        def __lt__(self, other):
            return self.rank < other.rank

    jobs = Job(rank=1), Job(rank=2)
    f = jit(lambda x: x * (2 if sorted(jobs)[0] is jobs[0] else 3), strict=True)
    assert f(np.ones(1)) == f(np.ones(1)) == 2
    jobs[0].rank = 5
    assert f(np.ones(1)) == 3


def test_corners_of_builtins():
    class Table(dict):
        def __getitem__(self, key):
            return 9

    def equal_keys(table):
        table[1] = 1
        table[True] = 2

    def missing(holder):
        try:
            return holder.absent
        except AttributeError as error:
            return error.name

    agrees(lambda table: (dict(table), {**table}), Table(a=1))
    agrees(equal_keys, {})
    agrees(missing, SimpleNamespace())
    agrees(lambda: max(1, 2, default=3))


def test_issubclass_follows_a_change_of_bases():
    first, second = type("First", (), {}), type("Second", (), {})
    kind = type("Kind", (first,), {})
    f = jit(lambda: issubclass(kind, second))
    assert not (f() or f())
    kind.__bases__ = (second,)
    assert f()


def test_an_exit_gets_a_traceback():
    class Transaction:
        def __enter__(self):
            pass

        def __exit__(self, kind, error, traceback):
            self.is_committed = traceback is None
            return True

    def f(transaction):
        with transaction:
            raise ValueError
        return transaction.is_committed

    assert jit(f, strict=True)(Transaction()) is False


def test_a_generator_that_a_loop_leaves_after_a_break_is_closed_at_once():
    def count(closed):
        try:
            yield from (1, 2)
        finally:
            closed.append(True)

    def f(x):
        closed = []
        for _ in count(closed):
            print(end="")
            x = x + 1
            break
        return x * len(closed)

    assert agrees(f, data(3)) == "parts"


def test_a_finalizer_runs_where_its_object_is_dropped():
    def f(x, log):
        class Resource:
            def __del__(self):
                log.append("freed")

        held = Resource()
        x = x * 2
        del held
        log.append("deleted")
        held = Resource()
        x = x * 2
        held = None
        return x * len(log), held

    assert agrees(f, data(3), []) == "parts"


@pytest.mark.parametrize(
    "drop",
    [
        lambda state: setattr(state, "source", None),
        lambda state: state.source and setattr(state, "source", None),
        lambda state: delattr(state, "source"),
        lambda state: vars(state).clear(),
    ],
)
def test_a_generator_from_outside_is_closed_where_it_is_dropped(drop):
    def count():
        try:
            yield
        finally:
            closed[0] += 1

    f, closed = jit(lambda x, state: (drop(state), x * closed[0])[1]), [0]
    f(np.ones(1), SimpleNamespace(source=1))
    for expected in (1, 2, 3):
        next((state := SimpleNamespace(source=count())).source)
        assert f(np.ones(1), state) == expected


def test_a_computed_nan_is_a_new_object_and_a_given_one_is_itself():
    def f(seen, given):
        seen.add(math.inf - math.inf)
        seen.add((0, np.float32("nan")))
        seen.add(given[0])

    jitted, seen = jit(f, strict=True), set()
    for given in [math.nan] * 3 + [float("nan")] * 2:
        jitted(seen, [given])
    assert len(seen) == 12 and jitted.report().replayed


def test_a_list_finds_its_own_nan():
    f, items = jit(lambda items: (items[0] in items, items.count(items[0]))), [0.0, math.nan]
    for _ in range(4):
        assert f(items) == (True, 1)
        items.reverse()


def test_an_iterator_that_has_run_out_keeps_its_type():
    def f(x):
        items = [1]
        iterators = [iter(items), reversed(items), iter({1: 2}), zip(x, items), iter("a")]
        total = sum(len([*iterator]) for iterator in iterators)
        items.append(2)
        return x * total, [(type(iterator), next(iterator, 0)) for iterator in iterators], iterators

    def others(x):
        [*(first := enumerate([1]))], [*(second := itertools.chain([1]))]
        return x + 1, first, second

    found = jit(f, strict=True)(data(1))
    assert [(type(x), next(x, 0)) for x in found[2]] == found[1] == f(data(1))[1]
    assert [*map(type, jit(others)(data(1)))] == [*map(type, others(data(1)))]


@pytest.mark.parametrize(
    "misuse",
    ["k()", "max(*k)", "[1, *k]", "max(**k)", "max(a=1, **k)", "dict(a=1, **{'a': k})", "{**k}"]
    + ["with k: pass", "from os import absent", "match k:\n   case int(a, b): pass"],
)
@pytest.mark.parametrize("before", ["print(end='')", "pass"])
def test_an_instructions_error_has_cpythons_words(misuse, before):
    source = f"def f(x, k):\n x = x + 1\n {before}\n try:\n  {misuse}\n"
    exec(source + " except Exception as error:\n  return repr(error)", scope := {})
    agrees(scope["f"], data(2), 1, calls=2)


def warns(x, level):
    x = x * 2
    warnings.warn("careful", stacklevel=level)
    return x + 1


def warns_in_python(x, level):
    return warns(x, level) if locals() else None


@pytest.mark.parametrize("level", [1, 2, 3, 4])
@pytest.mark.parametrize("f", [warns, lambda x, level: warns(x, level) + 1, warns_in_python])
def test_a_warning_names_the_line_that_its_level_asks_for(f, level):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (f, *[jit(f)] * 8):
            function(data(2), level)
    assert len(caught) == 9 and len({(x.filename, x.lineno) for x in caught}) == 1


def test_a_numpy_scalars_text_follows_the_print_options():
    f = jit(lambda: (repr(np.int8(1)), f"{[np.int8(1)]}"), strict=True)
    for legacy in (False, False, "1.25", False):
        with np.printoptions(legacy=legacy):
            assert f() == f.__wrapped__()


def test_a_trace_keeps_no_key_alive():
    class Key: ...

    f = jit(lambda x, table, key: x * table[key] * table[key, 0], strict=True)
    for gain in (2.0, 3.0, 4.0):
        table = dict.fromkeys([key := Key(), (key, 0)], gain)
        assert [f(np.ones(1), table, key) for _ in range(3)] == [gain**2] * 3
        reference = weakref.ref(key)
        del key, table
        gc.collect()
        assert reference() is None
    assert f.report().replayed


def test_two_threads_that_write_shortcuts_get_distinct_names():
    source, values, names = SourceWriter(), [object()], []

    def interleave(frame, event, arg):
        values.append(object())
        names.append(source.branch().constant(values[-1]))
        return interleave

    previous = sys.gettrace()
    sys.settrace(interleave)
    first = source.constant(values[0])
    sys.settrace(previous)
    assert [source.namespace[name] for name in (first, *names)] == values


def test_reasons_are_grammatical():
    def f(x):
        with np.errstate(all="ignore"):
            print(end="")
            return x * 2

    (jitted := jit(f))(data(3))
    assert jitted.report().breaks[0].reason == "it keeps an errstate"


def test_a_poly1d_is_compiled_and_its_changes_are_seen():
    p = np.poly1d([1.0, 2.0, 3.0])
    f = jit(lambda x: p(x) + np.poly1d([2.0, 1.0])(x), strict=True)
    x = np.arange(3.0)
    for constant in (3.0, 3.0, 3.0, 7.0):
        p[0] = constant
        assert f(x).tolist() == (x * x + 4 * x + constant + 1).tolist()
    assert f.report().replayed


def test_mask_indices_is_compiled():
    replays(lambda x: x[np.mask_indices(4, np.triu, 1)], data(4, 4))


def test_a_layer_made_in_the_function_is_compiled_and_drawn_afresh():
    def f(x):
        return nn.LayerNorm(3)(nn.Linear(in_features=4, out_features=3)(x))

    def results(function):
        Tensor.manual_seed(0)
        return [function(Tensor.ones(2, 4)).numpy() for _ in range(4)]

    jitted = jit(f, strict=True)
    np.testing.assert_allclose(results(jitted), results(f), atol=1e-5)
    assert jitted.report().replayed


def test_each_of_many_tensors_is_guarded():
    weights = [Tensor([1.0]) for _ in range(UNROLLED_CELLS + 2)]
    f = jit(lambda: sum(weights), strict=True)
    changes = (
        Tensor([2.0]),
        Tensor([1.0, 3.0]),
        Tensor(np.ones(1)),
        Tensor([1.0], requires_grad=True),
    )
    for weight in (weights[5], *changes):
        weights[5] = weight
        ours, theirs = f(), sum(weights)
        assert (ours.tolist(), ours.dtype) == (theirs.tolist(), theirs.dtype)
        assert ours.requires_grad == theirs.requires_grad
    assert (f.report().traced, f.report().replayed) == (4, 1)
