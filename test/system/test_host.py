"""The system that the tests run on, whichever it is."""

import importlib
import os
import subprocess
import sys

import numpy as np
import pytest

from llgrad.engine.memory import MemoryPool
from llgrad.frontend.tracer.kinds import Origin, origin
from llgrad.llvm.device import Cpu
from llgrad.system import system

MB = 1 << 20


def test_it_knows_the_machine():
    assert 1 <= system.cores <= os.cpu_count()
    assert 64 * MB < system.memory < 1 << 50


def test_it_has_the_c_library():
    for name in ("malloc", "log1pf"):
        assert any(hasattr(library, name) for library in system.c_libraries)


def test_a_guard_page_faults():
    script = """
import mmap, numpy as np
from llgrad.system import system
pages = np.frombuffer(system.map_pages(2 * mmap.PAGESIZE), np.uint8)
system.guard_page(pages.ctypes.data + mmap.PAGESIZE)
print(pages[mmap.PAGESIZE - 1], flush=True)
print(pages[mmap.PAGESIZE], flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode != 0 and done.stdout == "0\n"


def test_the_cpu_keeps_within_the_limit(monkeypatch):
    monkeypatch.setattr(system, "memory", 80 * MB + 1)
    pool = Cpu().pool
    for nbytes in range(MB, 9 * MB, MB):
        pool.give(pool.take(nbytes), nbytes)
    assert 0 < pool.kept <= 10 * MB
    pool.give(pool.take(80 * MB + 1), 80 * MB + 1)
    with pytest.raises(MemoryError, match="container has 83,886,081"):
        pool.take(80 * MB + 2)


def test_kept_blocks_give_way_as_memory_fills():
    pool = MemoryPool(np.empty, limit=4096, capacity=32768)
    for block in [pool.take(1024) for _ in range(4)]:
        pool.give(block, 1024)
    kept = []
    for nbytes in (16384, 12288, 4096):
        pool.take(nbytes)
        kept.append(pool.kept)
    assert kept == [4096, 2048, 0]


def test_the_standard_library_is_not_taken_for_a_package():
    for name, expected in ("functools", Origin.LIBRARY), ("_ctypes", Origin.OPAQUE):
        assert origin(importlib.import_module(name).__name__) is expected
    assert origin("pytest") is Origin.INSTALLED
