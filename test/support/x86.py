"""A CPU that has instructions for bfloat16 on any host, where x86.ll stands in for them."""

import re
from dataclasses import replace
from pathlib import Path

from llgrad.llvm.device import Cpu
from llgrad.llvm.renderer import LlvmRenderer
from llgrad.llvm.target import describe_target

_EMULATION = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
_CALL = re.compile(r"@llvm\.x86\.(\w*tile\w*|tdpbf16ps|avx512bf16[\w.]*)\(")
_STATE = "entry:\n  %state = alloca %State\n  store <64 x i8> zeroinitializer, ptr %state\n"


class _Renderer(LlvmRenderer):
    def __init__(self, target):
        super().__init__(target)
        self.key += _EMULATION

    def compile(self, source):
        source, calls = _CALL.subn(r"@\1(ptr %state, ", source)
        if calls:
            source = source.replace("%state, )", "%state)").replace("x bfloat>", "x i16>")
            source = _EMULATION + source.replace("entry:\n", _STATE)
        return super().compile(source)


def emulating(**changes):
    """A device with these changes to the host's target, such as `has_matrix_tiles=True`."""
    device = Cpu()
    plain = {"has_matrix_tiles": False, "has_fast_dots": False}
    device.target = replace(describe_target(), **plain | changes)
    device.renderer = _Renderer(device.target)
    return device
