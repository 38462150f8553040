"""The processor's FMA peak and copy bandwidth, from two small loops on llgrad's thread pool."""

import timeit

from llgrad.engine.device import Roofline
from llgrad.llvm.loader import compile_object, load
from llgrad.llvm.memory import allocate
from llgrad.llvm.pool import PoolLaunch, Sequence, Word
from llgrad.llvm.target import CPUTarget

ACCUMULATORS = 12  # more than the FMAs in flight, and few enough for 16 registers
FMA_STEPS = 1 << 16  # in a task
TASKS_PER_THREAD = 32
COPY_TASK_BYTES = 1 << 20
MIN_COPY_BYTES, MAX_COPY_BYTES = 64 << 20, 512 << 20  # each way; twice the last-level cache
REPEATS = 6


def measure(target: CPUTarget) -> Roofline:
    peak = _fma_peak(target)
    return Roofline(peak, peak / 2, _copy_bandwidth(target))


def _fma_peak(target: CPUTarget) -> float:
    lanes = target.vector_bytes // 4
    vector, each = f"<{lanes} x float>", range(ACCUMULATORS)
    fma = f"{vector} @llvm.fmuladd.v{lanes}f32"
    # Volatile accesses hide that the accumulators are equal, and keep their results alive.
    loads = "\n".join(f"%first{i} = load volatile {vector}, ptr %memory" for i in each)
    phis = "\n".join(f"%sum{i} = phi {vector} [%first{i}, %entry], [%new{i}, %loop]" for i in each)
    steps = "\n".join(
        f"%new{i} = call {fma}({vector} %sum{i}, {vector} %x, {vector} %x)" for i in each
    )
    stores = "\n".join(f"store volatile {vector} %new{i}, ptr %memory" for i in each)
    source = f"""
        declare {fma}({vector}, {vector}, {vector})
        define void @kernel(ptr %args, i64 %begin, i64 %end, ptr %scratch, i64 %ended) {{
        entry:
            %memory = alloca {vector}
            store volatile {vector} zeroinitializer, ptr %memory
            %x = load volatile {vector}, ptr %memory
            {loads}
            %start = mul i64 %begin, {FMA_STEPS}
            %stop = mul i64 %end, {FMA_STEPS}
            br label %loop
        loop:
            %step = phi i64 [%start, %entry], [%next, %loop]
            {phis}
            {steps}
            %next = add i64 %step, 1
            %more = icmp ult i64 %next, %stop
            br i1 %more, label %loop, label %done
        done:
            {stores}
            ret void
        }}"""
    tasks = TASKS_PER_THREAD * target.threads
    return 2 * lanes * ACCUMULATORS * FMA_STEPS * tasks / _best_seconds(source, tasks, (), target)


def _copy_bandwidth(target: CPUTarget) -> float:
    """Bytes read and written a second, with whichever kind of store is faster."""
    size = min(max(2 * target.l3_bytes, MIN_COPY_BYTES), MAX_COPY_BYTES)
    origin, destination = allocate(size), allocate(size)
    origin.bytes[:] = 1  # untouched pages would all be the same page of zeros
    addresses = (origin.address, destination.address)
    tasks = size // COPY_TASK_BYTES
    hints = ("", ", !nontemporal !{i32 1}")
    seconds = min(_best_seconds(_copy_source(hint), tasks, addresses, target) for hint in hints)
    return 2 * tasks * COPY_TASK_BYTES / seconds


def _copy_source(hint: str) -> str:
    return f"""
        define void @kernel(ptr %args, i64 %begin, i64 %end, ptr %scratch, i64 %ended) {{
        entry:
            %origin = load ptr, ptr %args
            %second = getelementptr ptr, ptr %args, i64 1
            %destination = load ptr, ptr %second
            %start = mul i64 %begin, {COPY_TASK_BYTES}
            %stop = mul i64 %end, {COPY_TASK_BYTES}
            br label %loop
        loop:
            %offset = phi i64 [%start, %entry], [%next, %loop]
            %from = getelementptr i8, ptr %origin, i64 %offset
            %to = getelementptr i8, ptr %destination, i64 %offset
            %line = load <16 x float>, ptr %from, align 64
            store <16 x float> %line, ptr %to, align 64{hint}
            %next = add i64 %offset, 64
            %more = icmp ult i64 %next, %stop
            br i1 %more, label %loop, label %done
        done:
            ret void
        }}"""


def _best_seconds(source: str, tasks: int, arguments: tuple[int, ...], target: CPUTarget) -> float:
    library = load(compile_object(source, target), target)
    words = tuple(Word(0, argument) for argument in arguments)
    sequence = Sequence([PoolLaunch(library.address("kernel"), Word(0, tasks), words)], 0, target)
    return min(timeit.repeat(lambda: sequence.run([0]), number=1, repeat=REPEATS))
