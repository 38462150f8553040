"""What a program loads. A library that depends on llgrad pays for nothing until it is used."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import gc, sys
import numpy as np
import llgrad

def loaded(*prefixes):
    return [name for name in sys.modules if name.startswith(prefixes)]
"""


def run(script, **variables):
    own = {name: x for name, x in os.environ.items() if name not in ("LLGRAD_CPU", "LLGRAD_DEVICE")}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, env=own | variables)
    assert done.returncode == 0, done.stderr


def test_each_part_is_loaded_when_it_is_first_needed():
    run("""
        import pickle
        from llgrad import grad, hessian, jacobian, jit, jvp, value_and_grad, vjp, vmap

        for transform in (jit, jit(strict=True, device="OPENCL"), grad, value_and_grad, hessian):
            pickle.loads(pickle.dumps(vmap(jacobian(transform(np.sum)))))
        compiler = "llgrad.ir", "llgrad.lower", "llgrad.frontend.tracer", "llvmlite", "pyopencl"
        assert not loaded(*compiler) and len(loaded("llgrad")) < 24, loaded("llgrad")

        assert jit(lambda text: repr(sorted(text)))("ba") == "['a', 'b']"
        assert llgrad.Tensor(np.ones(2)).tolist() == [1, 1]
        assert not loaded("llvmlite")

        assert jit(lambda x: x * x + 1)(np.arange(3)).tolist() == [1, 2, 5]
        assert loaded("llvmlite") and gc.isenabled()
        assert not loaded("pyopencl", "llgrad.frontend.loops", "scipy", "torch", "hypothesis")
    """)


def test_rare_operations_are_loaded_by_the_trace_that_meets_them():
    run("""
        def total(x, term=abs):
            s = 0.0
            for value in x:
                s += term(value) if value > 0 else 0.0
            return s

        strict, x = llgrad.jit(strict=True), np.arange(1.0, 101)
        assert strict(total)(x) == 5050
        rare = "ops.linalg ops.sorting ops.fourier ops.attention numpy.extras transforms.loops.tape"
        assert not loaded("numpy.random", *[f"llgrad.{name}" for name in rare.split()])

        assert strict(lambda x: np.median(np.fft.fft(x[:1] + 0 * x[:4]).real))(x) == 0
        assert strict(llgrad.grad(total))(x).tolist() == [1] * 100

        import numpy.random

        ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
        assert strict(total)(x, ours.normal) == total(x, theirs.normal)
    """)


def test_a_disabled_jit_loads_no_compiler():
    run(
        "assert llgrad.jit(np.sum)([1, 2]) == 3 and not loaded('llgrad.ir')", LLGRAD_DISABLE_JIT="1"
    )


def test_numpy_functions_run_where_llvm_cannot_be_loaded():
    script = """
        sys.modules["llvmlite"] = None

        @llgrad.jit
        def running(x):
            for i in range(1, len(x)):
                x[i] += x[i - 1]
            return np.sqrt(x)[-1]

        assert running(np.ones(100)) == 10 and "llvmlite" in running.report(), running.report()
    """
    run(script, LLGRAD_RAISE_FAULTS="0")


def test_many_threads_can_make_the_first_call():
    run("""
        from concurrent.futures import ThreadPoolExecutor

        def total(x):
            s = 0.0
            for value in x:
                s += value
            return s

        functions = [llgrad.jit(np.sum), llgrad.grad(np.sum), llgrad.jit(total)] * 2
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(lambda f: np.sum(f(np.ones(50))), functions)) == [50] * 6
        assert gc.isenabled()
    """)


def test_ctrl_c_waits_for_the_compiler_to_load():
    run("""
        import signal

        class Interrupting:
            def find_spec(self, name, *_):
                if name == "llgrad.frontend.tracer.tracer":
                    signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        f = llgrad.jit(np.sum)
        sys.meta_path.insert(0, Interrupting())
        try:
            f(np.ones(3))
        except KeyboardInterrupt:
            assert loaded("llgrad.frontend.dispatch") and gc.isenabled()
        else:
            sys.exit("it was lost")
        assert f(np.ones(3)) == 3
    """)
