"""Compiling IR, loading the code and unmapping it again."""

import ctypes
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from llgrad.llvm import loader
from llgrad.llvm.loader import assembly, compile_object, load, object_key
from llgrad.llvm.target import CPUTarget, describe_target

TARGET = describe_target()

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
orc_only = pytest.mark.skipif(not TARGET.is_x86_linux, reason="MCJIT can't report this")


class OtherPlatform(CPUTarget):
    is_x86_linux = False


@pytest.fixture(params=[TARGET, OtherPlatform(**vars(TARGET))], ids=["host", "mcjit"])
def library_of(request):
    return lambda source: load(compile_object(source, request.param), request.param)


def constant(value):
    return f"define i64 @answer() {{ ret i64 {value} }}"


def answer(library):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("answer"))()


def executable_ranges():
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    bounds = (fields[0].split("-") for fields in lines if "x" in fields[1])
    return [range(int(start, 16), int(end, 16)) for start, end in bounds]


def test_libraries_share_names_and_outlive_their_session(library_of):
    count = loader.LIBRARIES_PER_SESSION + 2
    libraries = [library_of(constant(value)) for value in range(count)]
    assert [answer(library) for library in libraries] == list(range(count))
    del libraries[::2]
    assert [answer(library) for library in libraries] == list(range(1, count, 2))


def test_code_reaches_its_constants_and_libm(library_of):
    library = library_of("""define double @f(double %x) {
      %scaled = fmul double %x, 1.25
      %y = call double @llvm.sin.f64(double %scaled)
      ret double %y
    }""")
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))
    assert function(2.0) == math.sin(2.5)


def test_missing_function_raises(library_of):
    library = library_of(constant(7))
    with pytest.raises(RuntimeError, match="absent"):
        library.address("absent")
    assert answer(library) == 7


def test_invalid_ir_raises():
    with pytest.raises(RuntimeError, match=":2:"):
        compile_object("define void @f() {\n nonsense }", TARGET)
    with pytest.raises(RuntimeError, match="reference their own value"):
        compile_object("define i64 @f() { %x = add i64 %x, 1 ret i64 %x }", TARGET)


@orc_only
def test_code_that_does_not_link_raises():
    source = "declare i64 @absent() define i64 @answer() { %x = call i64 @absent() ret i64 %x }"
    with pytest.raises(RuntimeError):
        answer(load(compile_object(source, TARGET), TARGET))
    with pytest.raises(RuntimeError):
        answer(load(compile_object(constant(1), TARGET)[:100], TARGET))


def test_assembly_is_text():
    assert "answer:" in assembly(constant(7), TARGET)


def test_key_covers_the_processor_but_not_the_threads():
    assert object_key(replace(TARGET, threads=99)) == object_key(TARGET)
    assert object_key(replace(TARGET, cpu="other")) != object_key(TARGET)
    assert object_key(replace(TARGET, features="+other")) != object_key(TARGET)


def test_eight_threads_compile_load_and_drop(library_of):
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda value: answer(library_of(constant(value))), range(80))
        assert list(answers) == list(range(80))


@linux_only
def test_dropped_code_is_unmapped(library_of):
    library = library_of(constant(7))
    address = library.address("answer")
    assert any(address in mapped for mapped in executable_ranges())
    del library
    assert not any(address in mapped for mapped in executable_ranges())


@linux_only
@pytest.mark.stress
def test_memory_levels_off_over_5000_libraries(library_of):
    def usage_after(values):
        for value in values:
            assert answer(library_of(constant(value))) == value
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        return sum(map(len, executable_ranges())), resident_pages

    code_before, pages_before = usage_after(range(1000))
    code_after, pages_after = usage_after(range(1000, 5000))
    assert code_after - code_before < 1 << 18
    assert pages_after - pages_before < 1000
