"""Under `jit`, a function sees each change to what it reads. See contract.py."""

import argparse
import contextlib
import decimal
import enum
import functools
import importlib
import os
import subprocess
import sys
from types import ModuleType
from unittest import mock

import numpy as np

import llgrad
from test.frontend.contract import Contract, State, fronts, twice_each

contract = Contract()
runs, numpy_only = contract.runs, contract.numpy_only
GAIN = 1.0


# What a function reads


@runs("ttrr")
def namespaces_as_arguments(jit, x):
    f = jit(lambda x, options: x * options.dt)
    for dt in (1.0, 2.0, 3.0, 4.0):
        f(x, argparse.Namespace(dt=dt))


@runs("trtt")
def a_set_of_tuples(jit, x):
    @jit
    def masked(x, walls):
        y = x * 1
        for at, value in walls:
            y[at] = value
        return y

    for walls in ({(0, 0)}, {(0, 0)}, {(1, 0)}, {(1, 0), (2, 5)}):
        masked(x, walls)


@runs("bbbb")
def a_global_by_each_path(jit, x):
    f = jit(lambda x: x * GAIN + sys.modules[__name__].GAIN + globals()["GAIN"])
    twice_each(f, lambda gain: globals().update(GAIN=gain), (3.0, 1.0), x)


@runs("trttt")
def a_closure_and_a_default(jit, x):
    def scaled(x, by=2.0, *, plus=0.0):
        return x * by * gain + plus

    f, gain = jit(lambda x: scaled(x)), 1.0
    f(x), f(x)
    gain = 2.0
    f(x)
    scaled.__defaults__ = (5.0,)
    f(x)
    scaled.__kwdefaults__["plus"] = 1.0
    f(x)


@runs("bbbb")
def a_view_of_a_dict(jit, x):
    view = (gains := {"a": 1.0}).values()
    twice_each(jit(lambda x: x * sum(view)), lambda gain: gains.update(a=gain), (1.0, 3.0), x)


@runs("trtr")
def a_list_in_an_enum(jit, x):
    class Mode(enum.Enum):
        FAST = [1.0]

    f = jit(lambda x: x * Mode.FAST.value[0])
    twice_each(f, functools.partial(Mode.FAST.value.__setitem__, 0), (1.0, 3.0), x)


@runs("bbbb")
def the_subclasses_of_a_class(jit, x):
    class Term: ...

    f, terms = jit(lambda x: x * sum(kind.k for kind in Term.__subclasses__())), []
    twice_each(f, lambda k: terms.append(type("Drag", (Term,), {"k": k})), (2.0, 3.0), x)


@runs("trtrt")
def a_patched_function(jit, x):
    helpers = ModuleType("helpers")
    helpers.step = lambda x: x + 1
    f = jit(lambda x: helpers.step(x))
    f(x), f(x)
    with mock.patch.object(helpers, "step", lambda x: x * 5):
        f(x)
    f(x)
    helpers.step.__code__ = (lambda x: x - 1).__code__
    f(x)


@runs("trttr")
def a_method_that_is_overridden_later(jit, x):
    class Base:
        def step(self, x):
            return x + 1

    class Model(Base): ...

    f, model = jit(lambda model, x: model.step(x)), Model()
    f(model, x), f(model, x)
    Model.step = lambda self, x: x * 2
    f(model, x)
    model.step = lambda x: -x
    f(model, x)
    del model.step
    f(model, x)


@runs("trt")
def a_builtin_that_is_shadowed_later(jit, x):
    scope = {"__name__": __name__}
    f = jit(eval("lambda x: x * len('ab')", scope))
    f(x), f(x)
    scope["len"] = lambda text: 5
    f(x)


@runs("trtt")
def what_is_absent(jit, x):
    f = jit(lambda x, o, table: x * getattr(o, "k", 1.0) + table.get("k", 0.0))
    state, table = State(), {}
    f(x, state, table), f(x, state, table)
    state.k = 2.0
    f(x, state, table)
    table["k"] = 3.0
    f(x, state, table)


@runs("bbb")
def the_decimal_context(jit, x):
    f = jit(lambda x: x * float(decimal.Decimal(1) / 3))
    for digits in (1, 1, 2):
        with decimal.localcontext(prec=digits):
            f(x)


@runs("bbb")
def the_environment(jit, x):
    f = jit(lambda x: x * float(os.environ["GAIN"]))
    for gain in "223":
        with mock.patch.dict(os.environ, GAIN=gain):
            f(x)


@runs("ttttr")
def equal_values_of_other_types(jit, x):
    f = jit(lambda x, k: (x * 2 if type(k) is int else x + 1, k))
    for k in (2, 3, 3.0, True, 1):
        f(x, k)


@runs("trtr")
def the_identity_of_infinity(jit, x):
    f = jit(lambda x, p: abs(x).max() if p is np.inf else abs(x).sum())
    for p in (np.inf, np.inf, 2.0, float("inf")):
        f(x, p)


@runs("bbbb")
def a_branch_on_a_value(jit, x):
    f = jit(lambda x: x * 2 if x.sum() > 0 else x - 1)
    for sign in (1, 1, -1, 1):
        f(x * sign)


@numpy_only("trt")
def a_match_on_a_scalar(jit, x):
    @jit
    def f(x):
        match x.sum():
            case float():
                return x * 2
        return -x

    f(x), f(x), f(x.astype(np.float32))


@numpy_only("bbb")
def a_copy_of_a_view_protects_the_caller(jit, x):
    @jit
    def f(x):
        x = x * 1 if x.base is not None else x
        x += 1
        return x * 2

    f(x[:]), f(x), f(x[:])


# Decorators


@runs("trrr")
def a_context_manager_that_sets_state(jit, x):
    class Config:
        scale = 1.0

    @contextlib.contextmanager
    def scaled(k):
        old, Config.scale = Config.scale, k
        try:
            yield
        finally:
            Config.scale = old

    @jit
    def f(x):
        with scaled(3.0):
            y = x * Config.scale
        return y + Config.scale

    f(x), f(x), f(x), f(x)


def a_decorated_method(decorate, jit, x):
    class Grid:
        @decorate
        def weight(self, k=1.0):
            return k * 2

    grid, f = Grid(), jit(lambda x, k: x * grid.weight(k) + grid.weight())
    f(x, 5.0), f(x, 5.0), f(x, 6.0)


@runs("btb")
def a_cached_method(jit, x):
    a_decorated_method(functools.cache, jit, x)


@runs("trr")
def a_method_under_errstate(jit, x):
    a_decorated_method(np.errstate(divide="ignore"), jit, x)


@runs("trtr")
def a_cached_dict(jit, x):
    settings = functools.cache(lambda: {"calls": 0, "scale": 2.0})

    @jit
    def f(x):
        settings()["calls"] += 1
        return x * settings()["scale"], settings()

    twice_each(f, lambda scale: settings().update(scale=scale), (2.0, 3.0), x)


@runs("btrb" if sys.version_info < (3, 12) else "ttrr")  # the older one takes a lock
def a_cached_property(jit, x):
    class Grid:
        @functools.cached_property
        def weights(self):
            return x * 3

    f, grid = jit(lambda grid, x: x * grid.weights), Grid()
    f(grid, x), f(grid, x), f(grid, x)
    del grid.weights
    f(grid, x)


test_a_program_runs_as_it_does_plain = contract.test()


@fronts
def test_a_file_that_appears(front, tmp_path):
    name = str(tmp_path / "flag")
    f = llgrad.jit(lambda x: x * (1.0 + os.path.exists(name)))
    assert f(front([1.0])).tolist() == f(front([1.0])).tolist() == [1]
    (tmp_path / "flag").touch()
    assert f(front([1.0])).tolist() == [2]
    (finding,) = f.report().breaks
    assert "exists" in finding.reason and finding.file == __file__
    assert finding.line == f.__wrapped__.__code__.co_firstlineno


@fronts
def test_a_relative_import(front, tmp_path, monkeypatch):
    (folder := tmp_path / "solver").mkdir()
    (folder / "__init__.py").touch()
    (folder / "units.py").write_text("SCALE = 2.0")
    (folder / "step.py").write_text("def f(x):\n    from .units import SCALE\n    return x * SCALE")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        f = llgrad.jit(importlib.import_module("solver.step").f)
        assert [f(front([1.0])).tolist() for _ in range(3)] == [[2]] * 3
        assert f.report().latest == "replayed"
        sys.modules["solver.units"].SCALE = 5.0
        assert f(front([1.0])).tolist() == [5]
    finally:
        for name in ("solver", "solver.units", "solver.step"):
            sys.modules.pop(name, None)


def test_the_jit_can_be_turned_off():
    script = """if True:
        import llgrad, numpy as np
        f = llgrad.jit(lambda x: x * 2)
        print(f(np.ones(1)), f.report().traces)"""
    environment = {**os.environ, "LLGRAD_DISABLE_JIT": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"[2.] 0\n"
