"""A routine as an object file, behind a C function that runs it on one thread.

The object is its own host. It takes memory from `malloc`, chains it to the word before the frame,
and frees it all at the end. A record's memory at least doubles, so less than half is wasted.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from llgrad.engine.executable import scalar_bits
from llgrad.engine.memory import address_of
from llgrad.ir.dtype import POINTER
from llgrad.ir.index import Index
from llgrad.llvm.loader import compile_for_linker
from llgrad.llvm.routines.statements import HEADER_WORDS, HOST, STATUS, RoutineText
from llgrad.llvm.standalone import BAD_INDEX, BAD_SIZE, NO_MEMORY, data_global, require_room
from llgrad.llvm.target import CPUTarget
from llgrad.lower.control.plans import Processor, plan
from llgrad.lower.control.routine import OUT_OF_MEMORY, Routine

FIRST_CHECK = BAD_SIZE + 1  # the statuses from here on are those of one function's other checks
_LINK_BYTES = 16  # before each allocation, which so keeps the alignment that `malloc` gave it

_MODULE = """\
{data}
@llgrad.statuses = private constant [{count} x i32] [{statuses}]
declare ptr @malloc(i64)
declare void @free(ptr)

define private void @llgrad.host(ptr %frame, ptr %record, i64 %needed, i64 %keeps) #0 {{
entry:
  %size.at = getelementptr i64, ptr %record, i64 1
  %old.size = load i64, ptr %size.at
  %twice = shl i64 %old.size, 1
  %size = call i64 @llvm.smax(i64 %needed, i64 %twice)
  %total = add i64 %size, {link}
  %memory = call ptr @malloc(i64 %total)
  %lacks = icmp eq ptr %memory, null
  br i1 %lacks, label %fail, label %link
link:
  %latest.at = getelementptr i64, ptr %frame, i64 -1
  %latest = load ptr, ptr %latest.at
  store ptr %latest, ptr %memory
  store ptr %memory, ptr %latest.at
  %old = load ptr, ptr %record
  %new = getelementptr i8, ptr %memory, i64 {link}
  %kept = mul i64 %old.size, %keeps
  call void @llvm.memcpy(ptr %new, ptr %old, i64 %kept, i1 false)
  store ptr %new, ptr %record
  store i64 %size, ptr %size.at
  ret void
fail:
  %status.at = getelementptr i64, ptr %frame, i64 {status}
  store i64 {no_memory}, ptr %status.at
  ret void
}}

define i32 @{name}({parameters}) #0 {{
entry:
  %words = alloca [{words} x i64]
  store [{words} x i64] zeroinitializer, ptr %words
  %frame = getelementptr i64, ptr %words, i64 1
{setup}
  call void @llgrad.routine(ptr %frame) noinline
  %latest = load ptr, ptr %words
  br label %release
release:
  %memory = phi ptr [%latest, %run], [%earlier, %free]
  %is_done = icmp eq ptr %memory, null
  br i1 %is_done, label %done, label %free
free:
  %earlier = load ptr, ptr %memory
  call void @free(ptr %memory)
  br label %release
done:
  %status.at = getelementptr i64, ptr %frame, i64 {status}
  %status = load i64, ptr %status.at
  %result.at = getelementptr i32, ptr @llgrad.statuses, i64 %status
  %result = load i32, ptr %result.at
  ret i32 %result
bad_size:
  ret i32 {bad_size}
}}
"""


class CParameter(NamedTuple):
    position: int


class RoutineSignature(NamedTuple):
    """The function takes its arrays, and then the sizes."""

    name: str
    arrays: int
    sizes: Sequence[Index]
    sources: Sequence[Any]  # for each input of the routine: a CParameter, an ndarray or a number


def compile_routine_standalone(
    routine: Routine, signature: RoutineSignature, target: CPUTarget
) -> tuple[bytes, dict[int, Any]]:
    """Gives the object, and the reason for each status from FIRST_CHECK on."""
    require_room(sum(_span(x) for x in signature.sources if isinstance(x, np.ndarray)))
    plan(routine, Processor(target.vector_bytes, 1))
    text = RoutineText(routine, target)
    statuses, checks = [0], dict[int, Any]()
    for reason in text.reasons:
        if reason[0] == OUT_OF_MEMORY:
            statuses.append(NO_MEMORY)
        elif reason[0].startswith("an index is out of range"):
            statuses.append(BAD_INDEX)
        else:
            statuses.append(FIRST_CHECK + len(checks))
            checks[statuses[-1]] = reason
    statuses.append(NO_MEMORY)  # the host's
    kinds = ["ptr"] * signature.arrays + ["i64"] * len(signature.sizes)
    parameters = [f"{kind} %parameter{at}" for at, kind in enumerate(kinds)]
    data, words = _words(routine, signature, parameters)
    driver = _MODULE.format(
        name=signature.name,
        parameters=", ".join(parameters),
        data="\n".join(data),
        setup="\n".join([*_size_checks(signature), *words]),
        words=1 + text.words,
        count=len(statuses),
        statuses=", ".join([f"i32 {x}" for x in statuses]),
        status=STATUS,
        no_memory=len(statuses) - 1,
        bad_size=BAD_SIZE,
        link=_LINK_BYTES,
    )
    # Nothing else is visible to the linker, or has a name that C could have.
    body = text.text.replace("define void @routine", "define private void @routine")
    body = re.sub(r"@(?=routine|poll|constant|rare)", "@llgrad.", body)
    return compile_for_linker(f"{body}\n{driver}", target, with_optimizer=True), checks


def _size_checks(signature: RoutineSignature) -> list[str]:
    lines = []
    for at, size in enumerate(signature.sizes, signature.arrays):
        lines += [
            f"%above{at} = sub i64 %parameter{at}, {size.low}",
            f"%fits{at} = icmp ule i64 %above{at}, {size.high - size.low}",
            f"br i1 %fits{at}, label %passed{at}, label %bad_size\npassed{at}:",
        ]
    return [*lines, "br label %run\nrun:"]


def _words(
    routine: Routine, signature: RoutineSignature, parameters: list[str]
) -> tuple[list[str], list[str]]:
    """The embedded data, and the lines that fill the frame."""
    data: list[str] = []
    words = {HOST: "ptr @llgrad.host"}
    for word, (value, source) in enumerate(zip(routine.inputs, signature.sources), HEADER_WORDS):
        if isinstance(source, CParameter):
            words[word] = parameters[source.position]
        elif isinstance(source, np.ndarray):
            name, (memory, first) = f"@llgrad.data{word}", _as_laid_out(source)
            data.append(data_global(name, memory))
            words[word] = f"ptr getelementptr (i8, ptr {name}, i64 {first})"
        else:
            bits = source if value.dtype == POINTER else scalar_bits(source, value.dtype)
            words[word] = f"i64 {bits}"
    return data, [
        f"%word{at} = getelementptr i64, ptr %frame, i64 {at}\nstore {typed}, ptr %word{at}"
        for at, typed in words.items()
    ]


def _span(array: NDArray[Any]) -> int:
    low, high = byte_bounds(array)
    return high - low if array.size else 0


def _as_laid_out(array: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """An array's bytes at its own strides, with zeros between, and where its first element is."""
    memory = np.zeros(_span(array), np.uint8)
    if not array.size:
        return memory, 0
    first = address_of(array) - byte_bounds(array)[0]
    np.ndarray(array.shape, array.dtype, memory, first, array.strides)[...] = array
    return memory, first
