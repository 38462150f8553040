"""Kernels compiled for AArch64 give the interpreter's values under qemu-user.

Only the kernels run there. `.ci/check-aarch64` runs the whole library.
"""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from random import Random

import llvmlite.binding as llvm
import numpy as np
import pytest

from llgrad import Tensor
from llgrad.engine import get_program
from llgrad.engine.device import Require
from llgrad.ir.index import evaluate
from llgrad.llvm import loader
from llgrad.llvm.device import Cpu
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import _describe
from llgrad.testing import check_program, generator, sample_array

SYSROOT = Path("/usr/aarch64-linux-gnu")
LINKER, EMULATOR = "aarch64-linux-gnu-ld", "qemu-aarch64"
BASE = 0x1000_0000  # where the memory image is linked

# Reads the image, which starts with the arguments, runs the phases, and writes the image back.
START = """
@image = global [{size} x i8] zeroinitializer, section ".image", align 64
declare i64 @read(i32, ptr, i64)
declare i64 @write(i32, ptr, i64)
declare void @_exit(i32)
{declarations}
define void @_start() {{
  %scratch = getelementptr i8, ptr @image, i64 {scratch}
  call i64 @read(i32 0, ptr @image, i64 {scratch})
  {calls}
  call i64 @write(i32 1, ptr @image, i64 {scratch})
  call void @_exit(i32 0)
  unreachable
}}
"""


def arm_target(cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = _describe("aarch64-unknown-linux-gnu", cpu, {"neon": True})
    return replace(target, cache_line=64, l1_bytes=64 << 10, l2_bytes=1 << 20, threads=4)


class Emulated(Cpu):
    """Runs each kernel as a program of its own, on a copy of its buffers."""

    name = "AARCH64"

    def __init__(self, folder):
        super().__init__()
        self.target = arm_target("cortex-a72")
        self.renderer, self.folder = LlvmRenderer(self.target), folder

    def link(self, steps, blocks):
        def run(memory, scalars):
            frame = [*memory, *scalars]
            for position, step in enumerate(steps):
                if not isinstance(step, Require):
                    self.call(step.program, [frame[slot] for slot in step.slots])
                elif not frame[step.slot].bytes[0]:
                    return position
            return -1

        return run

    def call(self, program, arguments):
        offsets, end = {}, 8 * len(arguments)
        for block in (x for x in dict.fromkeys(arguments) if not isinstance(x, int)):
            offsets[block] = end = end + -end % 64
            end += len(block.bytes)
        words = [x if isinstance(x, int) else BASE + offsets[x] for x in arguments]
        image = np.zeros(end + -end % 64, np.uint8)
        image[: 8 * len(words)] = np.array(words, np.uint64).view(np.uint8)
        for block, offset in offsets.items():
            image[offset : offset + len(block.bytes)] = block.bytes
        image = self.execute(
            program, [evaluate(grid.tasks, words) for grid in program.grids], image
        )
        for block, offset in offsets.items():
            block.bytes[:] = image[offset : offset + len(block.bytes)]

    def execute(self, program, tasks, image):
        start = START.format(
            size=len(image) + program.scratch,
            scratch=len(image),
            declarations="".join(
                f"declare void @phase{at}(ptr, i64, i64, ptr)\n" for at in range(len(tasks))
            ),
            calls="".join(
                f"call void @phase{at}(ptr @image, i64 0, i64 {count}, ptr %scratch, i64 0)\n"
                for at, count in enumerate(tasks)
            ),
        )
        (self.folder / "kernel.o").write_bytes(program.binary)
        (self.folder / "start.o").write_bytes(loader.compile_unoptimized(start, self.target))
        libraries = [SYSROOT / "lib" / name for name in ("libc.so.6", "libm.so.6")]
        link = [LINKER, "start.o", "kernel.o", *libraries, f"--section-start=.image={BASE:#x}"]
        link += ["-rpath-link", SYSROOT / "lib", "-dynamic-linker", "/lib/ld-linux-aarch64.so.1"]
        subprocess.run(link, cwd=self.folder, check=True)
        image.tofile(self.folder / "before")
        with open(self.folder / "before") as before, open(self.folder / "after", "w") as after:
            command = [EMULATOR, "-cpu", "cortex-a72", "-L", SYSROOT, "a.out"]
            subprocess.run(command, cwd=self.folder, stdin=before, stdout=after, check=True)
        return np.fromfile(self.folder / "after", np.uint8)


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    if not (shutil.which(LINKER) and shutil.which(EMULATOR) and SYSROOT.exists()):
        packages = "qemu-user binutils-aarch64-linux-gnu libc6-arm64-cross"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"apt-get install {packages}")
    return Emulated(tmp_path_factory.mktemp("aarch64"))


def sample(shape, dtype="float32", kind="whole", seed=0):
    return Tensor(sample_array(shape, dtype, kind, seed))


def test_each_kind_of_kernel(device):
    def program():
        x, y = sample([37, 70]), sample([70, 45], seed=1)
        yield (x @ y).relu()
        yield x.softmax()
        yield x.T.cumsum(0) % 7
        yield sample([301], kind="awkward").sort()[1]
        yield sample([2, 3, 9, 9]).conv2d(sample([5, 3, 3, 3]), padding=1).max_pool2d()
        yield x[:, :16].scaled_dot_product_attention(y[:, :16], y[:, 16:32], is_causal=True)

    check_program(program, device=device)


@pytest.mark.parametrize(
    ("program", "sums"),
    [
        (lambda: sample([384, 256]) @ sample([256, 256]), 24),
        (lambda: sample([8, 64, 14, 14]).conv2d(sample([64, 64, 5, 5])), 20),
        (lambda: sample([512, 64]).scaled_dot_product_attention(*[sample([512, 64])] * 2), 16),
    ],
    ids=["product", "convolution", "attention"],
)
def test_inner_loops_keep_their_sums_in_registers(program, sums):
    target = arm_target("neoverse-n1")
    source = get_program(program().schedule()[-1].ast, LlvmRenderer(target)).src
    loops = re.findall(
        r"^(\.LBB\w+):\n((?:\t.*\n)+?)\t.*\1$", loader.assembly(source, target), re.M
    )
    products = [body for _, body in loops if 2 * body.count("fmla") > body.count("\n")]
    assert max(len(set(re.findall(r"fmla\t(v\d+)", body))) for body in products) >= sums
    assert not any("[sp" in body for body in products)


@pytest.mark.stress
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int8", "uint64"])
def test_awkward_values(device, dtype):
    def program():
        x, y = (sample([203], dtype, "awkward", seed) for seed in (0, 1))
        yield x + y, x * y, x / y, x // y, x % y, x.maximum(y), x < y, x.round(), x.sqrt()
        yield x.exp(), x.log(), x.sin(), x.tanh(), x.erf(), x.float() ** y.float()
        yield tuple(x.cast(to) for to in ("float16", "bfloat16", "float64", "int32", "uint8"))

    check_program(program, device=device)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(15))
def test_random_programs(device, seed, monkeypatch):
    monkeypatch.setattr(generator, "NUMPY_SHARE", 0)
    program = generator.generate(Random(seed))
    check_program(program._function(), program.lengths, device=device, plan=program.plan)
