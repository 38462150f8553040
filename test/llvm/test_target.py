"""Describing the processor."""

import platform
from dataclasses import replace

import llvmlite.binding as llvm
import pytest

from llgrad.ir.dtype import BOOL, INT32
from llgrad.ir.ops import Op
from llgrad.ir.uop import UOp
from llgrad.llvm import standalone, target
from llgrad.llvm.loader import assembly
from llgrad.llvm.passes import finish
from llgrad.llvm.render import render
from llgrad.llvm.target import describe_other_machine, describe_target
from support.loop_programs import load, param, program, store

x86_only = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors"
)


def pretend_host_has(monkeypatch, features):
    everything = {name: name in features for name in target._AVX512 | {"lse", *features}}
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: everything)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "host")
    return describe_target.__wrapped__  # past the cache


def test_native_is_the_host():
    assert describe_target("native") == describe_target()
    assert describe_target().cpu == llvm.get_host_cpu_name()


def test_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match="LLGRAD_CPU: 'hasswell' is not a known .* native"):
        describe_target("hasswell")


@x86_only
def test_processor_that_the_host_cannot_run_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="can't run code for 'x86-64-v4'.*avx512f"):
        pretend_host_has(monkeypatch, target._AVX2)("x86-64-v4")


@x86_only
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("x86-64", (16, 16, False)), ("haswell", (32, 16, True)), ("znver4", (64, 32, True))],
)
def test_named_processor_sets_the_vectors(monkeypatch, cpu, expected):
    found = pretend_host_has(monkeypatch, target._AVX512)(cpu)
    assert (found.vector_bytes, found.vector_registers, found.has_fma) == expected


@x86_only
@pytest.mark.parametrize(
    ("cpu", "has_them", "is_allowed", "expected"),
    [
        (None, True, True, (True, False)),
        (None, True, False, (False, False)),
        ("sapphirerapids", True, True, (True, False)),
        ("sapphirerapids", False, True, (False, False)),
        ("x86-64-v4", True, True, (False, False)),
        ("znver4", True, True, (False, True)),
        ("znver4", False, True, (False, False)),
    ],
)
def test_instructions_for_bfloat16(monkeypatch, cpu, has_them, is_allowed, expected):
    monkeypatch.setattr(target.system, "allow_matrix_tiles", lambda: is_allowed)
    features = target._AVX512.union(target._TILES | target._DOTS if has_them else ())
    found = pretend_host_has(monkeypatch, features)(cpu)
    assert (found.has_matrix_tiles, found.has_fast_dots) == expected


def test_an_export_asks_for_no_tiles(monkeypatch):
    with_tiles = replace(describe_target(), has_matrix_tiles=True)
    monkeypatch.setattr(standalone, "describe_target", lambda _: with_tiles)
    assert not standalone.target_named(None).has_matrix_tiles


def test_llvm_knows_every_name_and_uses_its_vectors(monkeypatch, capfd):
    describe = pretend_host_has(monkeypatch, target._AVX512 | {"lse"})
    architecture = target._architecture(llvm.get_process_triple())
    source = """define void @double(ptr %p) "min-legal-vector-width"="512" {
      %x = load <16 x float>, ptr %p
      %y = fadd <16 x float> %x, %x
      store <16 x float> %y, ptr %p
      ret void
    }"""
    for cpu in target._PROCESSORS[architecture]:
        found = describe(cpu)
        text = assembly(source, found)
        assert text.count("addps") + text.count("fadd") == 64 // found.vector_bytes, cpu
    assert capfd.readouterr().err == ""


def test_other_architectures_get_nothing_of_x86():
    found = target._describe("arm64-apple-darwin", "apple-m1", {})
    assert (found.vector_bytes, found.vector_registers, found.has_fma) == (16, 32, True)
    assert "isb" in found.code_barrier and not (found.streaming_fence or found.is_x86_linux)


@x86_only
def test_a_masked_store_of_one_lane_keeps_its_width():
    """LLVM 22 would store all 8 bytes of the int64 that is being narrowed."""
    avx512 = describe_other_machine("x86-64-v4")
    last = UOp(Op.LANES, BOOL, (), (False,) * 7 + (True,))
    narrowed = load(param(1, "int64"), 0, 8).cast(INT32)
    code = program(store(param(0, "int32"), 0, narrowed, 8, last))
    text = assembly(render(finish(code, avx512), avx512), avx512)
    assert "k1}" in text and "vpextrq" not in text
