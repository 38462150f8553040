"""All native code compiles for macOS and Windows, and needs only symbols that they have.

Nothing runs here. Each kind of code is compiled both as `jit` loads it and as `export` writes it.
"""

import ctypes
import math
import os
import struct
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import pytest

import llgrad
from llgrad import Tensor, export
from llgrad.ir.ops import TRANSCENDENTAL, Op
from llgrad.llvm import (
    entry,
    loader,
    owners,
    pool,
    roofline,
    standalone,
    standalone_routine,
    target,
)
from llgrad.lower.control.plans import Processor
from llgrad.system import windows
from llgrad.system.macos import MacOS

pytestmark = pytest.mark.skipif(os.name == "nt", reason="llvmlite loads only ELF there")

# C99's, which both systems export. They have no `roundeven`, `sincos` or `exp10`, and neither has
# the compiler's helpers for halves.
MATH = """
    acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp exp2 expm1 floor fma fmod log log10
    log1p log2 pow sin sinh sqrt tan tanh trunc
"""
OTHERS = "ldexp malloc calloc realloc free memcmp memcpy memmove memset"
C_LIBRARY = {*MATH.split(), *[f"{x}f" for x in MATH.split()], *OTHERS.split()}
LIBSYSTEM = """
    pthread_create pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock pthread_cond_init
    pthread_cond_wait pthread_cond_signal sched_yield clock_gettime
    bzero __bzero memset_pattern16 ldexpf __exp10 __exp10f __sincos_stret __sincosf_stret
"""
KERNEL32 = """
    CreateThread InitializeSRWLock AcquireSRWLockExclusive ReleaseSRWLockExclusive SwitchToThread
    InitializeConditionVariable SleepConditionVariableSRW WakeConditionVariable __chkstk
    QueryPerformanceCounter QueryPerformanceFrequency
"""
MAC = SimpleNamespace(system=MacOS(), symbols=C_LIBRARY | {*LIBSYSTEM.split()})
# `_fltused` is only a note for the linker, to which no code refers.
PC = SimpleNamespace(system=windows.Windows(), symbols=C_LIBRARY | {*KERNEL32.split(), "_fltused"})


def slow(*values, id):
    return pytest.param(values, id=id, marks=pytest.mark.stress)


@pytest.fixture(
    params=[
        pytest.param((MAC, "arm64-apple-darwin23.0.0", "apple-m1"), id="Apple M1"),
        pytest.param((PC, "x86_64-pc-windows-msvc", "x86-64-v3"), id="Windows"),
        slow(MAC, "x86_64-apple-darwin22.0.0", "skylake", id="Intel Mac"),
        slow(PC, "x86_64-pc-windows-msvc", "x86-64", id="Windows on SSE2"),
    ]
)
def platform(request):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    known, triple, cpu = request.param
    features = dict.fromkeys(target._PROCESSORS["x86_64"].get(cpu, ()), True)
    described = replace(target._describe(triple, cpu, features), threads=4)
    return SimpleNamespace(target=described, **vars(known))


def undefined_symbols(code):
    """Of a Mach-O or COFF object, by their names in C."""
    name_at = lambda start: code[start : code.index(0, start)].decode()
    if code.startswith(b"\xcf\xfa\xed\xfe"):
        command = 32
        while (header := struct.unpack_from("<6I", code, command))[0] != 2:  # LC_SYMTAB
            command += header[1]
        _, _, table, count, strings, _ = header
        symbols = struct.iter_unpack("<IB11x", code[table : table + 16 * count])
        return {name_at(strings + name + 1) for name, kind in symbols if kind == 1}
    machine, table, count = struct.unpack_from("<H6xII", code)
    assert machine == 0x8664
    found, strings = set(), table + 18 * count
    while table < strings:
        name, section, extras = struct.unpack_from("<8s4xh3xB", code, table)
        if section == 0:
            is_long, offset = not name[0], int.from_bytes(name[4:], "little")
            found.add(name_at(strings + offset) if is_long else name.rstrip(b"\0").decode())
        table += 18 * (1 + extras)
    return found


@pytest.fixture
def needs(platform, monkeypatch, tmp_path):
    """Gives the symbols that a function's code needs, and checks that the platform has them."""
    objects = []

    def compile_both_ways(source, target, with_optimizer=False, routines=()):
        needs.source = source
        for_jit = loader.compile_with_optimizer if with_optimizer else loader.compile_object
        objects.extend(loader.compile_with_optimizer(text, target) for text in routines)
        objects.extend([] if routines else [for_jit(source, target)])
        objects.append(loader.compile_for_linker(source, target, with_optimizer, routines))
        assert objects[-1][:2] == (b"\xcf\xfa" if "apple" in target.triple else b"\x64\x86")
        return objects[-1]

    for module in (standalone, standalone_routine):
        monkeypatch.setattr(module, "compile_for_linker", compile_both_ways)
    monkeypatch.setitem(export.__globals__, "target_named", lambda _: platform.target)

    def needs(function, *examples, **options):
        objects.clear()
        export(function, *examples, path=tmp_path / "f", **options)
        symbols = set().union(*map(undefined_symbols, objects))
        assert objects and symbols <= platform.symbols
        return symbols

    return needs


def test_the_handwritten_code(platform, monkeypatch):
    symbols, files, read_text = set(), set(), Path.read_text

    def load(code, _):
        symbols.update(undefined_symbols(code))
        return SimpleNamespace(address=lambda _: 0)

    monkeypatch.setattr(Path, "read_text", lambda x, **k: files.add(x.name) or read_text(x, **k))
    monkeypatch.setattr(type(platform.system), "at_fork", lambda *_, **hooks: None)
    changes = {"load": load, "system": platform.system, "_functions": {}, "_pools": {}}
    for name, value in changes.items():
        monkeypatch.setattr(pool, name, value)
    pool.Sequence([pool.PoolLaunch(1, pool.Word(0, 2), ())], 0, platform.target)
    entry._code.__wrapped__(platform.target)
    owners.owner_maker(platform.target)
    others = {x.name for x in Path(llgrad.__file__).parent.rglob("*.ll")} - files
    assert others - {"stack_probe.ll"} == {
        "windows.ll" if "apple" in platform.target.triple else "posix.ll"
    }
    of_python = {x for x in symbols if x.startswith("Py") and hasattr(ctypes.pythonapi, x)}
    assert "malloc" in symbols and symbols - of_python <= platform.symbols


def test_an_export_has_its_own_stack_probe(platform):
    source = """define void @f(i64 %at) {
      %frame = alloca [9000 x i8]
      %place = getelementptr i8, ptr %frame, i64 %at
      store volatile i8 1, ptr %place
      ret void
    }"""
    probe = {"__chkstk"} if platform.target.probes_stack else set()
    assert undefined_symbols(loader.compile_object(source, platform.target)) == probe
    assert not undefined_symbols(loader.compile_for_linker(source, platform.target))


def test_the_roofline_kernels(platform, monkeypatch):
    sources = [roofline._copy_source(", !nontemporal !{i32 1}")]
    monkeypatch.setattr(roofline, "_best_seconds", lambda source, *_: sources.append(source) or 1)
    roofline._fma_peak(platform.target)
    for source in sources:
        assert undefined_symbols(loader.compile_object(source, platform.target)) <= platform.symbols


def test_each_kind_of_kernel(needs):
    def program(x, y, images):
        return (
            (x @ y).relu().softmax(),
            x.T.cumsum(0) % 7,
            x[0].sort()[1],
            images.conv2d(images[:, :, :3, :3]).max_pool2d(),
            x[:, :16].scaled_dot_product_attention(y[:, :16], y[:, 16:32], is_causal=True),
        )

    examples = Tensor.ones(24, 32), Tensor.ones(32, 32), Tensor.ones(2, 3, 6, 6)
    assert {"malloc", "free"} <= needs(program, *examples)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "uint64"])
def test_roundings_and_conversions(needs, dtype):
    def program(x, y):
        casts = [x.cast(to) for to in ("float16", "bfloat16", "float32", "float64", "int64")]
        return x / y, x // y, x.round(), x.floor(), x.sqrt(), x.exp(), *casts

    needs(program, *[Tensor.ones(17, dtype=dtype) for _ in range(2)])


FUNCTIONS = (
    *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log10, np.log1p, np.sin, np.cos, np.tan),
    *(np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh, np.arcsinh, np.arccosh),
    *(np.arctanh, np.rint, np.floor),
)


def scalar_functions(a):
    """LLVM turns some of these into others: a sine with its cosine, and powers of 2 and 10."""
    x = a[0]
    for i in range(len(a)):
        for function in FUNCTIONS:
            x = x + function(x * a[i])
        y = np.sin(x) * np.cos(x) + np.arctan2(x, a[i]) + np.hypot(x, a[i]) + x % a[i]
        a[i] = y + x ** a[i] + 2.0**x + 10.0**x + 2.0**i + math.erf(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loop_that_calls_the_c_library(needs, dtype):
    symbols = needs(scalar_functions, np.ones(50, dtype), sizes=[{0: "n"}])
    called = {op.name.lower() for op in TRANSCENDENTAL - {Op.SIGMOID}}
    assert called <= symbols | {name.removesuffix("f") for name in symbols}


def test_threaded_loops_and_lists(needs, monkeypatch):
    def program(a):
        kept = []
        for i in range(len(a)):
            while a[i] > 1:
                a[i] = a[i] * 0.5
        for x in a:
            if x > 0:
                kept.append(x)
        return len(kept), a.copy()

    monkeypatch.setattr(standalone_routine, "Processor", lambda width, _: Processor(width, 4))
    assert "malloc" in needs(program, np.ones(5000), sizes=[{0: "n"}])
    assert "@tasks" in needs.source


@pytest.mark.stress
def test_the_numerical_library(needs):
    needs(lambda a: (np.fft.rfft(a).real, np.linalg.solve(a, a[0])), np.eye(12))


def test_windows_takes_each_c_function_from_pythons_own_library(monkeypatch):
    system = windows.Windows()
    system._crt = SimpleNamespace(**dict.fromkeys(C_LIBRARY))
    monkeypatch.setattr(windows, "function_address", lambda library, name: 1)
    assert system.link_c_library().keys() == C_LIBRARY
