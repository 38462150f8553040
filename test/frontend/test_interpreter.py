"""The interpreter against CPython, on the same functions. No kernel is compiled."""

import dis
import sys
import textwrap
from collections import Counter
from functools import cache

import pytest

from llgrad import jit
from llgrad.frontend import run
from llgrad.frontend.graph.recorder import Recorder
from llgrad.frontend.interpreter import bytecode, machine
from llgrad.frontend.stops import Break, GiveUp
from llgrad.frontend.tracer.tracer import Tracer
from test.frontend import control_constructs  # noqa: F401  (it registers its functions)
from test.frontend.constructs import CONSTRUCTS

LONG = 1000  # instructions: in a longer function, only some get a break

constructs = pytest.mark.parametrize("function", CONSTRUCTS.values(), ids=CONSTRUCTS)


def outcome(function, n):
    """As text, so that 1 isn't 1.0 or True."""
    log = []
    try:
        return repr((function(log, n), log))
    except Exception as error:
        return repr((error, log))


@constructs
def test_a_construct_is_interpreted_and_replayed(function):
    for n in range(4):
        expected, jitted = outcome(function, n), jit(function, strict=True)
        assert [outcome(jitted, n) for _ in range(4)] == [expected] * 4
        report = jitted.report()
        assert (report.latest, report.plain, report.parts) == ("replayed", 0, 0)


@constructs
def test_one_jitted_function_follows_its_argument(function):
    jitted = jit(function)
    for n in (2, 1, 0, 3, 2):
        assert outcome(jitted, n) == outcome(function, n)


@cache
def places(code):
    """A frame can be resumed between two of CPython's instructions, once it has its cells."""
    start = next(x.offset for x in dis.get_instructions(code.source) if x.opname == "RESUME")
    firsts = {x.offset: at for at, x in reversed([*enumerate(code.instructions)])}
    return {at for offset, at in firsts.items() if offset > start}


def stop_at(monkeypatch, stops):
    """`stops` gives what to raise before an instruction, from its machine. Each step asks it."""

    def stopping(instruction):
        def step(self, frame, arg):
            if frame.begun in places(frame.code) and (stop := stops(self)):
                raise stop
            return instruction(self, frame, arg)

        return step

    table = {name: stopping(x) for name, x in machine.Machine.instructions.items()}
    monkeypatch.setattr(machine.Machine, "instructions", table)
    monkeypatch.setattr(Recorder, "prefer_routine", lambda self: None)


@constructs
@pytest.mark.parametrize("then", ["a new stretch", "CPython"])
def test_a_break_at_every_instruction(function, then, monkeypatch):
    """The frames are rebuilt there, and the call goes on in the interpreter or is handed back."""
    tried, resumed, step, is_paused = Counter(), 0, None, False

    def stops(self):
        nonlocal step
        if not isinstance(self.objects, Tracer):
            return then == "CPython" and GiveUp("a test")
        place = self.frames[-1].code, self.frames[-1].begun
        # The second visit to an instruction, as in a loop, has other things on the stack.
        is_new = (place, self.steps) not in tried and tried[place] < 2
        if step is None and is_new and (len(place[0].instructions) < LONG or place[1] % 199 == 0):
            tried.update([place, (place, step := self.steps)])
        return not is_paused and self.steps == step and Break("a test")

    def finish(self, *args, real=run.Run.finish):
        nonlocal is_paused, resumed
        is_paused, resumed = True, resumed + 1
        return real(self, *args)

    stop_at(monkeypatch, stops)
    monkeypatch.setattr(run.Run, "finish", finish)
    monkeypatch.setattr(run, "ALLOWANCE", 100)
    for n in (2, 0, 1):
        expected, step = outcome(function, n), 0
        while step is not None:
            step, is_paused = None, False
            assert outcome(jit(function), n) == expected, f"n is {n}; the break is at step {step}"
    assert resumed > 2


def test_every_opcode_of_the_constructs_is_known():
    for function in CONSTRUCTS.values():
        code = bytecode.decode(function.__code__)
        assert not [x.arg for x in code.instructions if x.op == "unknown"], function.__name__


UNCLAIMED = {
    "class": """
        class Local:
            size = n
        return Local.size
    """,
    "except*": """
        try:
            raise ExceptionGroup('', [KeyError(n)])
        except* KeyError:
            log.append(1)
    """,
    "coroutine": """
        async def f(): return n
        try: f().send(None)
        except StopIteration as x: return x.value
    """,
    "del global": "global G; G = n; del G",
    "locals": "k = n + 1; return sorted(locals())",
    "eval": "k = n + 1; return eval('k * n')",
    "generator": """
        def g():
            try: yield 1
            finally: log.append('closed')
        for x in g(): break
        log.append(x)
    """,
    "throw": """
        def g():
            try: yield 1
            except KeyError: yield n
        x = g(); next(x); return x.throw(KeyError())
    """,
    "stop": """
        def g(): yield next(iter(()))
        return list(g())
    """,
    "exc_info": """
        try: 1 / 0
        except ZeroDivisionError: return __import__('sys').exc_info()[0]
    """,
    "context": """
        try:
            try: 1 / 0
            except Exception: raise KeyError
        except KeyError as x: return x.__context__
    """,
    "bad call": "return (lambda a: a)(n, n)",
    "bad raise": "raise n",
    "no name": "return nowhere",
    "deep": """
        def f(k): return k and 1 + f(k - 1)
        return f(400)
    """,
}
if sys.version_info >= (3, 12):
    UNCLAIMED["generic"] = "def f[T](x: T) -> T: return x\ntype A = int\nreturn f(n), A"
if sys.version_info >= (3, 14):
    UNCLAIMED["template"] = "return t'a{n}'.values"
if sys.version_info >= (3, 15):
    UNCLAIMED["starred comprehension"] = "return [*x for x in ([n], [1])], {**x for x in [{1: n}]}"


@pytest.mark.parametrize("start", ["log.append(0)", "print(end='')"])
@pytest.mark.parametrize("body", UNCLAIMED.values(), ids=UNCLAIMED)
def test_anything_else_is_left_to_cpython(body, start):
    body = textwrap.indent(f"{start}\n{textwrap.dedent(body)}", "    ")
    exec(f"def f(log, n):\n{body}", scope := {"__name__": __name__})
    jitted = jit(scope["f"])
    assert [outcome(jitted, 2) for _ in range(2)] == [outcome(scope["f"], 2)] * 2


@pytest.mark.parametrize("start", ["pass", "print(end='')"])
@pytest.mark.parametrize("misuse", ["dict(*n)", "[*n]", "dict(a=1, **{'a': n})", "with n: pass"])
def test_a_misuse_of_syntax_is_a_type_error(misuse, start):
    exec(f"def f(n):\n    {start}\n    {misuse}", scope := {"__name__": __name__})
    with pytest.raises(TypeError, match="iterable|multiple values|context manager"):
        jit(scope["f"])(2)
