"""Which of the CPU's fast paths a tensor's last kernel takes. Nothing is compiled."""

from llgrad.ir.graph import toposort
from llgrad.ir.index import high
from llgrad.ir.ops import Op
from llgrad.llvm.plans import build_program
from llgrad.lower.choices import Choices

# A decision that only one builder makes.
DECISIONS = {
    "block_k": "packed",
    "keeps_left": "paired",
    "strip_rows": "strips",
    "square": "squares",
    "rows": "dot tiles",
    "shares_filters": "winograd",
}


def paths(tensor, target, wanted=None):
    program = build_program(tensor.schedule()[-1].ast, target, choices := Choices(wanted))
    nodes = toposort(program)
    loads, stores = ([x for x in nodes if x.op is op] for op in (Op.LOAD, Op.STORE))
    taken = {DECISIONS.get(name.rpartition(".")[2]) for name in choices.made}
    signs = {
        "threads": any(high(phase.arg.tasks) > 1 for phase in program.src),
        "phases": len(program.src) > 1,
        "vectors": any(x.arg.lanes > 1 and x.src[0].op is Op.PARAM for x in loads),
        "scratch": any(x.src[0].op is Op.SCRATCH for x in stores),
        "streaming": any(x.arg.streaming for x in stores),
        "inherits": any(x.op is Op.COORDINATE and x.arg.name == "previous_end" for x in nodes),
        "lane bits": any(x.op is Op.LANE_BITS for x in nodes),
        "lazy": any(x.op is Op.RARE and x.arg for x in nodes),
        "prefetch": any(x.op is Op.PREFETCH for x in nodes),
    }
    return (taken - {None}) | {name for name, is_taken in signs.items() if is_taken}
