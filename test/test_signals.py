"""Python's signal handlers see whole updates, and what they raise is never dropped."""

import ctypes
import faulthandler
import operator
import os
import random
import signal
import sys
import weakref
from functools import partial

import numpy as np
import pytest

from llgrad import Tensor, jit, nn, no_grad
from llgrad.engine.signals import Uninterrupted, finalizer, guard_removals, wrap_handlers
from llgrad.nn.state import get_parameters, get_state_dict, load_state_dict

SIGNAL = signal.SIGVTALRM if os.name == "posix" else signal.SIGBREAK


@pytest.fixture
def handle():
    """Installs a handler for a signal that nothing else uses."""
    previous = signal.getsignal(SIGNAL)
    yield lambda handler: signal.signal(SIGNAL, handler)
    signal.signal(SIGNAL, previous)


def send():
    signal.raise_signal(SIGNAL)


def stop(*_):
    raise TimeoutError


def with_signal_at(call, function):
    """Run a function, and send a signal at that one of its Python calls. Gives their count."""
    calls = 0

    def count(frame, event, arg):
        nonlocal calls
        calls += 1
        if calls == call:
            sys.settrace(None)
            send()

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        function()
    finally:
        sys.settrace(previous)
    return calls


def test_handlers_wait_for_the_outermost_block(handle):
    heard = []
    handle(lambda *_: heard.append("handler"))
    with Uninterrupted():
        with Uninterrupted():
            send()
        heard.append("block")
    assert heard == ["block", "handler"]


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_a_handler_reads_whole_steps(handle, wrap):
    weights = [Tensor(np.zeros(3, np.float32)) for _ in range(3)]
    optimizer = nn.optim.SGD(weights, lr=1.0, momentum=1.0)

    def step():
        optimizer.zero_grad()
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()

    def check(*_):
        state = get_state_dict(optimizer)
        (steps,) = {state[f"velocity.{n}"].numpy()[0] for n in range(3)}
        assert [weight.numpy()[0] for weight in weights] == [-steps * (steps + 1) / 2] * 3
        seen.append(steps)

    seen, draw, kept = [], random.Random(0), wrap(step)
    handle(check)
    for make in (lambda: kept, lambda: wrap(step)):  # replayed, and traced anew
        make()(), make()()
        calls = with_signal_at(0, make())
        for call in draw.sample(range(1, calls), min(calls - 1, 25)):
            with_signal_at(call, make())
    check()
    assert len(seen) > 30 and seen == sorted(seen)


def test_loading_is_whole_or_undone(handle):
    model = [Tensor([0.0]) for _ in range(4)]
    handle(lambda *_: seen.append({tensor.item() for tensor in model}))
    seen = []

    def load():
        load_state_dict(model, {str(n): Tensor([float(len(seen))]) for n in range(4)})

    load()
    calls = with_signal_at(0, load)
    for call in range(calls - 120, calls, 4):
        with_signal_at(call, load)
    assert len(seen) > 20 and all(len(values) == 1 for values in seen)


@pytest.mark.parametrize("kind", ["tensor", "written tensor", "weak set", "finalizer"])
def test_an_error_that_a_handler_raises_in_a_finalizer_is_delivered(handle, kind):
    class Thing:
        pass

    members = guard_removals(weakref.WeakSet())
    if kind == "finalizer":
        Thing.__del__ = finalizer(lambda _: None)
    held = [Tensor([1.0]) if "tensor" in kind else Thing()]
    if kind == "written tensor":
        held[0] += 1
    elif kind == "weak set":
        members.add(held[0])
    handle(stop)
    # Both calls are made from C, so the signal is still pending when the object dies.
    trip = partial(ctypes.pythonapi.PyErr_SetInterruptEx, int(SIGNAL))
    with pytest.raises(TimeoutError):
        list(map(operator.call, [trip, held.clear]))
        len(held)


def test_an_interrupt_leaves_no_mode_behind(handle):
    handle(stop)
    trip = partial(ctypes.pythonapi.PyErr_SetInterruptEx, int(SIGNAL))
    pending = map(operator.call, [trip])
    with pytest.raises(TimeoutError) as caught:
        with no_grad():
            [_] = pending
        len(())
    assert caught and (Tensor([1.0], requires_grad=True) * 2).requires_grad


@pytest.mark.skipif(os.name != "nt", reason="needs Windows's C library")
def test_what_c_code_installed_survives_on_windows(handle):
    install, ignore = ctypes.CDLL("ucrtbase").signal, 1
    handle(stop)
    install(SIGNAL, ctypes.c_void_p(ignore))
    wrap_handlers(operator.call)()
    assert install(SIGNAL, ctypes.c_void_p(ignore)) == ignore and signal.getsignal(SIGNAL) is stop


@pytest.mark.skipif(os.name != "posix", reason="needs sigaction")
def test_what_c_code_installed_survives(handle):
    def action():
        found = ctypes.create_string_buffer(512)
        ctypes.CDLL(None).sigaction(SIGNAL, None, found)
        return found.raw[:16], found.raw[136:140]  # the function, and the flags on Linux

    handle(stop)
    signal.siginterrupt(SIGNAL, False)
    faulthandler.register(SIGNAL, file=sys.__stderr__, chain=True)
    try:
        before, layer = action(), nn.Linear(2, 2)
        optimizer = nn.optim.SGD(get_parameters(layer))
        step = jit(lambda x: (layer(x).sum().backward(), optimizer.step())[1])
        for _ in range(3):
            step(Tensor([1.0, 2.0]))
        assert action() == before and signal.getsignal(SIGNAL) is stop
    finally:
        faulthandler.unregister(SIGNAL)
