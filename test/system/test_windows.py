"""The limits of a Windows process: made-up ones anywhere, and real ones on Windows."""

import ctypes
import os
import subprocess
import sys
from ctypes import c_size_t, c_uint32, c_uint64
from types import SimpleNamespace

import pytest

from llgrad.system.windows import Windows

MB, GB = 1 << 20, 1 << 30


class BasicLimits(ctypes.Structure):
    _fields_ = [
        ("times", c_uint64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
    ]


class JobLimits(ctypes.Structure):
    _fields_ = [
        ("basic", BasicLimits),
        ("counters", c_uint64 * 6),
        ("process_memory", c_size_t),
        ("job_memory", c_size_t),
        ("peaks", c_size_t * 2),
    ]


def limits(flags):
    return JobLimits(BasicLimits(flags=flags), process_memory=2 * GB, job_memory=3 * GB)


def rate(flags, share):
    return (c_uint32 * 2)(flags, share)


def machine(job, allowed):
    """It has 8 processors and 16 GB. `job` holds a record of each kind that the job has."""

    def query(handle, kind, place, size, _):
        is_known = kind in job and size == ctypes.sizeof(job[kind])
        return is_known and ctypes.memmove(place, ctypes.byref(job[kind]), size)

    def affinity(process, of_process, of_system):
        of_process._obj.value, of_system._obj.value = allowed, 0xFF

    def memory(status):
        if c_uint32.from_buffer(status).value == len(status) == 64:
            c_uint64.from_buffer(status, 8).value = 16 * GB

    system = Windows()
    system._kernel32 = SimpleNamespace(
        QueryInformationJobObject=query,
        GetProcessAffinityMask=affinity,
        GlobalMemoryStatusEx=memory,
    )
    return system


@pytest.mark.parametrize(
    ("job", "allowed", "cores", "memory"),
    [
        ({}, 0xFF, 8, 16),
        ({9: limits(0), 15: rate(0, 0)}, 0b10110, 3, 16),
        ({9: limits(0x100), 15: rate(0x5, 2000)}, 0xFF, 2, 2),
        ({9: limits(0x200), 15: rate(0x3, 5)}, 0xFF, 8, 3),  # a weight is no bound
        ({9: limits(0x2300), 15: rate(0x11, 5000 << 16 | 100)}, 0xFF, 4, 2),
    ],
)
def test_the_least_limit_holds(monkeypatch, job, allowed, cores, memory):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    system = machine(job, allowed)
    assert (system.cores, system.memory) == (cores, memory * GB)


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_a_process_that_is_bound_to_one_core():
    script = """
import ctypes
ctypes.windll.kernel32.SetProcessAffinityMask(ctypes.c_void_p(-1), ctypes.c_size_t(1))
from llgrad.system import system
line, l1, l2, _ = system.cache_sizes()
print(system.cores, 16 <= line < l1 < l2)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 True\n"
