"""The text form of a routine, for people."""

from llgrad.ir.dtype import POINTER
from llgrad.ir.index import as_index
from llgrad.ir.printer import ValueListing
from llgrad.ir.uop import TRUE, UOp
from llgrad.lower.control import routine as ir


def format_routine(routine: ir.Routine) -> str:
    printer = _Printer()
    printer.lines.append(f"routine {printer.define(routine.inputs)}:")
    printer.body(routine.body, "  ")
    printer.lines.append(f"  return {', '.join(printer.values(routine.outputs, '  '))}")
    return "\n".join(printer.lines)


class _Printer(ValueListing):
    def __init__(self) -> None:
        super().__init__()
        self._labels: dict[ir.Label, int] = {}

    def define(self, temporaries: list[UOp]) -> str:
        dtypes = ["pointer" if x.dtype == POINTER else x.dtype.name for x in temporaries]
        kinds = [f"{dtype}{[*x.shape] or ''}" for dtype, x in zip(dtypes, temporaries)]
        names = [self.names.get(x) or self.number(x) for x in temporaries]
        return ", ".join([f"{name}: {kind}" for name, kind in zip(names, kinds)])

    def body(self, body: list[ir.Statement], indent: str) -> None:
        for x in body:
            if not isinstance(x, ir.Loop):
                self.lines.append(indent + self._line(x, indent))
                continue
            bounds = [as_index(x.start), as_index(x.stop or 0)]
            start, stop, *firsts = self.values([*bounds, *x.firsts], indent)
            head = f"for {self.define([x.counter.src[0]])} in {start}.."
            head += "" if x.stop is None else stop
            head += f" by {x.step}" * (x.step > 1) + " threaded" * (x.cycles is not None)
            head += "".join([f", {self.define([a])} = {b}" for a, b in zip(x.carries, firsts)])
            self.lines.append(f"{indent}{head}:" + (f"  # line {x.place[1]}" if x.place else ""))
            self.body(x.body, inner := indent + "  ")
            if x.nexts:
                self.lines.append(f"{inner}next {', '.join(self.values(x.nexts, inner))}")

    def _line(self, x: ir.Statement, indent: str) -> str:
        names = self.values(ir.values_of(x), indent)
        match x:
            case ir.Access():
                place = f"{names[0]}[{names[1]}]" + f" if {names[2]}" * (x.mask is not TRUE)
                if isinstance(x, ir.Store):
                    return f"store {names[3]} in {place}"
                return f"{self.define([x.value])} = {place}"
            case ir.Check():
                return f"check {names[0]}  # {x.reason[0]}"
            case ir.Jump():
                target = f"jump label{self._labels.setdefault(x.label, len(self._labels))}"
                condition = "" if x.condition is TRUE else f" if {names[0]}"
                return f"{target}({', '.join(names[1:])}){condition}"
            case ir.Label():
                return f"label{self._labels[x]}({self.define(x.parameters)})"
            case ir.Allocate():
                return f"{self.define([x.block.pointer])} = allocate {names[0]}"
            case ir.Launch():
                return f"{self.define(x.results) or '()'} = kernels {', '.join(names)}"
            case ir.Listen():
                return f"{self.define([x.value])} = listen"
            case ir.NativeCall():
                return f"{self.define([x.value])} = call {', '.join(names)}"
        return f"reserve {', '.join(names)}"
