"""What the compiler knows about the processor. No other module may know an architecture."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

from llgrad.settings import MAX_THREADS, settings
from llgrad.system import system

__all__ = ["PARALLEL_ROWS", "CPUTarget", "describe_other_machine", "describe_target"]

PARALLEL_ROWS = 16  # with fewer independent results, a long reduction is cut into blocks


@dataclass(frozen=True)
class CPUTarget:
    """A processor to compile for. The defaults are safe on any architecture."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int = 16
    vector_registers: int = 16
    has_fma: bool = False
    has_half_conversion: bool = False  # between float16 and float32
    has_rounding: bool = False  # floor and roundeven need no call into libm
    has_mask_registers: bool = False
    has_masked_memory: bool = False  # masked loads and stores of 32 and 64-bit lanes
    has_streaming_stores: bool = False
    has_paired_loads: bool = False  # LLVM then loads neighbours together, into two registers
    has_fast_dots: bool = False  # of bfloat16 pairs, faster than two fused multiply-adds
    has_matrix_tiles: bool = False  # for bfloat16, and the system lets this process use them
    cache_line: int = 64
    l1_bytes: int = 32 << 10  # data only
    l2_bytes: int = 512 << 10
    l3_bytes: int = 8 << 20  # the last level, whole: cores share it
    threads: int = 1
    streaming_fence: str = ""  # a void intrinsic that orders streaming stores
    spin_hint: str = ""  # an LLVM instruction for the body of a busy wait
    code_barrier: str = ""  # one that a thread needs before it runs code that another has loaded

    @property
    def is_x86_linux(self) -> bool:
        """Whether this is x86-64 Linux, the platform where LLVM's ORC linker is dependable."""
        return self.triple.startswith("x86_64") and "linux" in self.triple

    @property
    def probes_stack(self) -> bool:
        """Whether a function with a large frame calls the one in stack_probe.ll."""
        return self.triple.startswith("x86_64") and "windows" in self.triple


# On Arm, this drops the instructions that a core has fetched ahead. Unlike `yield`, it pauses.
_ISB = "call void @llvm.aarch64.isb(i32 15)"

_SSE2 = frozenset({"sse2"})
_SSE4 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}
_AVX = _SSE4 | {"avx"}
_AVX2 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"}
_DOTS, _TILES = frozenset({"avx512bf16"}), frozenset({"amx-tile", "amx-bf16"})


def _named(features: frozenset[str], names: str) -> dict[str, frozenset[str]]:
    return dict.fromkeys(names.split(), features)


# The processors that can be asked for by name, and the features that each needs of the host.
# LLVM ends the process on a name that it doesn't know, so no other name may reach it.
_PROCESSORS = {
    "x86_64": {
        **_named(_SSE2, "x86-64 core2"),
        **_named(_SSE4, "x86-64-v2 nehalem westmere"),
        **_named(_AVX, "sandybridge"),
        **_named(_AVX | {"f16c"}, "ivybridge"),
        **_named(_AVX2, "x86-64-v3 haswell broadwell skylake alderlake znver1 znver2 znver3"),
        **_named(_AVX512, "x86-64-v4 skylake-avx512 cascadelake icelake-client icelake-server"),
        **_named(_AVX512, "tigerlake sapphirerapids znver4 znver5"),
    },
    "aarch64": {
        **_named(frozenset(), "generic cortex-a53 cortex-a57 cortex-a72"),
        **_named(frozenset({"lse"}), "cortex-a76 neoverse-n1"),
    },
}
# Further features of some. The host may lack these.
_OPTIONAL = {**_named(_DOTS, "znver4 znver5"), "sapphirerapids": _TILES}


@cache
def describe_target(cpu: str | None = None) -> CPUTarget:
    """Describe the processor that LLVM calls `cpu`, or the host's for None or "native"."""
    triple = llvm.get_process_triple()
    features = dict(llvm.get_host_cpu_features())
    host_cpu = llvm.get_host_cpu_name()
    if cpu is None or cpu in ("native", host_cpu):
        cpu = host_cpu
    else:
        features = _restrict(features, cpu, _architecture(triple))
    target = _describe(triple, cpu, features)
    has_tiles = target.has_mask_registers and all(map(features.get, _TILES))
    return replace(target, has_matrix_tiles=has_tiles and system.allow_matrix_tiles())


def describe_other_machine(cpu: str) -> CPUTarget:
    """Describe a processor of the host's architecture, whether or not the host can run its code."""
    triple = llvm.get_process_triple()
    known = _PROCESSORS.get(_architecture(triple), {})
    if cpu not in known:
        raise ValueError(f"unknown cpu {cpu!r}: choose from {', '.join(known)}")
    return _describe(triple, cpu, dict.fromkeys(known[cpu].union(_OPTIONAL.get(cpu, ())), True))


def _architecture(triple: str) -> str:
    name = triple.partition("-")[0]
    return "aarch64" if name == "arm64" else name


def _restrict(host_features: dict[str, bool], cpu: str, architecture: str) -> dict[str, bool]:
    """The features with which to compile for `cpu` so that the host can run the code."""
    known = _PROCESSORS.get(architecture, {})
    if cpu not in known:
        raise ValueError(
            f"LLGRAD_CPU: {cpu!r} is not a known {architecture} processor; "
            f"choose from {', '.join(['native', *known])}"
        )
    if missing := sorted(name for name in known[cpu] if not host_features.get(name)):
        raise ValueError(
            f"LLGRAD_CPU: this machine can't run code for {cpu!r}: it lacks {', '.join(missing)}"
        )
    # A name also implies minor extensions, so switch off whatever the host lacks.
    absent = {name: False for name, present in host_features.items() if not present}
    further = filter(host_features.get, _OPTIONAL.get(cpu, ()))
    return absent | dict.fromkeys(known[cpu].union(further), True)


def _describe(triple: str, cpu: str, features: dict[str, bool]) -> CPUTarget:
    present = {name for name, enabled in features.items() if enabled}
    x86 = _architecture(triple) == "x86_64"
    arm = _architecture(triple) == "aarch64"
    avx = x86 and "avx" in present
    avx512 = x86 and present >= _AVX512
    caches = system.cache_sizes()
    return CPUTarget(
        triple=triple,
        cpu=cpu,
        features=",".join(("+" if name in present else "-") + name for name in sorted(features)),
        vector_bytes=64 if avx512 else 32 if avx else 16,
        vector_registers=32 if avx512 or arm else 16,
        has_fma=arm or (avx and "fma" in present),
        has_half_conversion=arm or (avx and "f16c" in present),
        has_rounding=arm or "sse4.1" in present,
        has_mask_registers=avx512,
        has_masked_memory=avx,
        has_streaming_stores=x86,
        has_paired_loads=arm,
        has_fast_dots=avx512 and present >= _DOTS and cpu.startswith("znver"),  # Intel's are slow
        cache_line=caches.line or CPUTarget.cache_line,
        l1_bytes=caches.l1 or CPUTarget.l1_bytes,
        l2_bytes=caches.l2 or CPUTarget.l2_bytes,
        l3_bytes=caches.l3 or caches.l2 or CPUTarget.l3_bytes,
        threads=settings.num_threads or min(system.cores, MAX_THREADS),
        streaming_fence="llvm.x86.sse.sfence" if x86 else "",
        spin_hint="call void @llvm.x86.sse2.pause()" if x86 else _ISB if arm else "",
        code_barrier=_ISB if arm else "",
    )
