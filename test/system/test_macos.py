"""What llgrad makes of a Mac, from a made-up `sysctlbyname`."""

import ctypes
from types import SimpleNamespace

import pytest

from llgrad.llvm import target
from llgrad.system.macos import MacOS

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
LONG, INT = ctypes.c_int64, ctypes.c_int32

M1 = {
    "hw.logicalcpu": INT(8),
    "hw.memsize": LONG(16 * GB),
    "hw.cachelinesize": LONG(128),
    "hw.l1dcachesize": LONG(64 * KB),
    "hw.l2cachesize": LONG(4 * MB),
    "hw.perflevel0.l1dcachesize": INT(128 * KB),
    "hw.perflevel0.l2cachesize": INT(12 * MB),
    "hw.perflevel0.cpusperl2": INT(4),
}
INTEL = {
    "hw.logicalcpu": INT(12),
    "hw.memsize": LONG(32 * GB),
    "hw.cachelinesize": LONG(64),
    "hw.l1dcachesize": LONG(32 * KB),
    "hw.l2cachesize": LONG(256 * KB),
    "hw.l3cachesize": LONG(12 * MB),
}


def mac(values):
    @ctypes.CFUNCTYPE(
        ctypes.c_int,
        ctypes.c_char_p,
        ctypes.c_void_p,
        ctypes.POINTER(ctypes.c_size_t),
        ctypes.c_void_p,
        ctypes.c_size_t,
    )
    def sysctlbyname(name, place, room, new, new_size):
        value = values.get(name.decode())
        if value is None or new or room[0] < ctypes.sizeof(value):
            return -1
        room[0] = ctypes.sizeof(value)
        ctypes.memmove(place, ctypes.byref(value), room[0])
        return 0

    system = MacOS()
    system._libc = SimpleNamespace(sysctlbyname=sysctlbyname)
    return system


@pytest.mark.parametrize(
    ("values", "cores", "memory", "caches"),
    [
        (M1, 8, 16 * GB, (128, 128 * KB, 3 * MB, 12 * MB)),
        (INTEL, 12, 32 * GB, (64, 32 * KB, 256 * KB, 12 * MB)),
        (
            INTEL | {"hw.perflevel0.cpusperl2": INT(2)},
            12,
            32 * GB,
            (64, 32 * KB, 256 * KB, 12 * MB),
        ),
    ],
)
def test_the_target_has_what_the_system_says(monkeypatch, values, cores, memory, caches):
    monkeypatch.setattr(target, "system", system := mac(values))
    monkeypatch.setattr(target, "settings", SimpleNamespace(num_threads=None))
    found = target._describe("arm64-apple-darwin23.0.0", "apple-m1", {})
    assert (found.cache_line, found.l1_bytes, found.l2_bytes, found.l3_bytes) == caches
    assert (found.threads, system.memory) == (cores, memory)


def test_a_system_that_says_nothing():
    system = mac({})
    assert (system.cores, system.cache_sizes()) == (1, (0, 0, 0, 0))
    assert system.memory > 1 << 50
