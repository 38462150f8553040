"""From LLVM IR to object code, and from object code to addresses that can be called."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

from llgrad.engine import disk_cache
from llgrad.engine.locks import hold_across_fork
from llgrad.engine.signals import Uninterrupted, finalizer
from llgrad.llvm.target import CPUTarget
from llgrad.system import system

__all__ = [
    "Library",
    "assembly",
    "cached_object",
    "compile_for_linker",
    "compile_object",
    "compile_unoptimized",
    "compile_with_optimizer",
    "load",
    "object_key",
]

# An ORC execution session keeps a record of each library until it is destroyed, so each takes
# only this many. More would let those records pile up; fewer would need more execution sessions.
LIBRARIES_PER_SESSION = 64

# LLVM's levels of code generation. The lowest takes a fifth of the time, and keeps values on
# the stack between blocks.
OPTIMIZED, UNOPTIMIZED = 2, 0

# llvmlite holds this re-entrant lock around each call. Sharing it, rather than adding another,
# leaves no order to get wrong when a finalizer calls LLVM.
# Signal handlers wait meanwhile: llvmlite frees a string twice if one raises while it does so.
_lock = llvm.ffi.lib._lock._lock
hold_across_fork(_lock)  # a child must not inherit LLVM in the middle of another thread's call
llvm.ffi.ObjectRef.__del__ = finalizer(llvm.ffi.ObjectRef.__del__)


def compile_object(source: str, target: CPUTarget) -> bytes:
    """Compile a module that names no triple or data layout. Invalid IR raises RuntimeError."""
    with _parsed(source, target, OPTIMIZED) as (machine, module):
        return bytes(machine.emit_object(module))


def compile_with_optimizer(source: str, target: CPUTarget) -> bytes:
    """Like `compile_object`, for scalar code with branches, which LLVM's optimizer improves."""
    with _parsed(source, target, OPTIMIZED) as (machine, module):
        _optimize(machine, module)
        return bytes(machine.emit_object(module))


def _optimize(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> None:
    with llvm.create_pipeline_tuning_options(speed_level=OPTIMIZED) as options:
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        options.loop_unrolling = False
        with llvm.create_pass_builder(machine, options) as passes:
            passes.getModulePassManager().run(module, passes)


def compile_unoptimized(source: str, target: CPUTarget) -> bytes:
    """Like `compile_object`, for code that takes longer to compile than it will ever run."""
    with _parsed(source, target, UNOPTIMIZED) as (machine, module):
        return bytes(machine.emit_object(module))


def compile_for_linker(
    source: str, target: CPUTarget, with_optimizer: bool = False, routines: Sequence[str] = ()
) -> bytes:
    """Like `compile_object`, but position-independent, and in the format of the system's linker.

    The `routines` are further modules. They go through the optimizer, and become private parts.
    """
    if target.probes_stack:
        source += Path(__file__).with_name("stack_probe.ll").read_text(encoding="utf-8")
    with _parsed(source, target, OPTIMIZED, for_linker=True) as (machine, module):
        if with_optimizer:
            _optimize(machine, module)
        for text in routines:
            part = llvm.parse_assembly(_machine(target, OPTIMIZED, True)[1] + text, module._context)
            _optimize(machine, part)
            names = [x.name for x in part.functions if x.name.startswith("llgrad.")]
            module.link_in(part)
            for name in names:
                module.get_function(name).linkage = "private"
        return bytes(machine.emit_object(module))


def assembly(source: str, target: CPUTarget, with_optimizer: bool = False) -> str:
    """The code that `compile_object` or `compile_with_optimizer` generates, as text."""
    with _parsed(source, target, OPTIMIZED) as (machine, module):
        if with_optimizer:
            _optimize(machine, module)
        return str(machine.emit_assembly(module))


def object_key(target: CPUTarget) -> str:
    """What object code depends on besides its source, for use in a cache's key."""
    return f"LLVM {llvm.llvm_version_info} {target.triple} {target.cpu} {target.features}"


def cached_object(
    source: str, target: CPUTarget, build: Callable[[str, CPUTarget], bytes]
) -> bytes:
    """A module's object code from the disk cache. If it isn't there, `build` compiles it."""
    key = f"{object_key(target)}\n{source}"
    if (code := disk_cache.load(key, maker="llvm")) is None:
        disk_cache.store(key, code := build(source, target), maker="llvm")
    return code


class Library(ABC):
    """Loaded code. It is unmapped when this object dies, so whatever can call it must hold it."""

    @abstractmethod
    def address(self, name: str) -> int:
        """The address of a function. Raises RuntimeError if it is missing or doesn't link."""


def load(obj: bytes, target: CPUTarget) -> Library:
    """Load what `compile_object` returned. It may call the C and mathematics libraries."""
    with _lock, Uninterrupted():
        _initialize()
        return _OrcLibrary(obj) if target.is_x86_linux else _McjitLibrary(obj, target)


class _OrcLibrary(Library):
    _current_session: llvm.LLJIT = None
    _count = 0

    def __init__(self, obj: bytes) -> None:
        if _OrcLibrary._count % LIBRARIES_PER_SESSION == 0:
            # JITLink keeps an object's sections together. The older linker maps them one by
            # one, and a large array between them would overflow their 32-bit offsets.
            _OrcLibrary._current_session = llvm.create_lljit_compiler(use_jit_link=True)
        _OrcLibrary._count += 1
        self._name = f"library{_OrcLibrary._count}"
        self._session = _OrcLibrary._current_session
        builder = llvm.JITLibraryBuilder().add_object_img(obj).add_current_process()
        self._tracker = builder.link(self._session, self._name)
        # Each look-up gives another tracker, and dropping any of them unmaps the library.
        self._symbols: dict[str, llvm.ResourceTracker] = {}

    def address(self, name: str) -> int:
        with _lock, Uninterrupted():
            if name not in self._symbols:
                self._symbols[name] = self._session.lookup(self._name, name)
            return int(self._symbols[name][name])


class _McjitLibrary(Library):
    def __init__(self, obj: bytes, target: CPUTarget) -> None:
        # An engine takes ownership of its module and its machine, so neither can be shared.
        module, machine = llvm.parse_assembly(""), _new_machine(target, UNOPTIMIZED, False)
        module.triple = machine.triple
        self._engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(obj))
        self._object = obj  # the engine reads these bytes in place
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        if address := self._engine.get_function_address(name):
            return int(address)
        raise RuntimeError(f"Symbols not found: [ {name} ]")


@cache
def _initialize() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # At its usual limit of 32, LLVM 22 leaves a sum unsimplified and then recurses on it without
    # end, as when one value depends on that many loops' counters.
    llvm.set_option("llgrad", "--scalar-evolution-max-arith-depth=1024")
    for name, address in system.link_c_library().items():
        llvm.add_symbol(name, address)


def _new_machine(target: CPUTarget, level: int, is_small: bool) -> llvm.TargetMachine:
    """Linkers and ORC take the small code model. MCJIT needs the large one, and ELF on Windows."""
    _initialize()
    model = {"reloc": "pic", "codemodel": "small"} if is_small else {"jit": True}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=level, **model
    )


@cache
def _machine(target: CPUTarget, level: int, is_small: bool) -> tuple[llvm.TargetMachine, str]:
    """The shared machine for a target, and the header that its modules need."""
    machine = _new_machine(target, level, is_small)
    # Without a line break, so that errors give the source's own line numbers.
    header = f'target triple = "{machine.triple}" target datalayout = "{machine.target_data}" '
    return machine, header


@contextlib.contextmanager
def _parsed(
    source: str, target: CPUTarget, level: int, for_linker: bool = False
) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with _lock, Uninterrupted(), llvm.create_context() as context:
        machine, header = _machine(target, level, for_linker or target.is_x86_linux)
        with llvm.parse_assembly(header + source, context) as module:
            module.verify()
            yield machine, module
