"""The options of a trace: those that the user gives, and those that earlier traces have learned."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llgrad.frontend.report import Finding
from llgrad.frontend.shapes import ShapeLog

if TYPE_CHECKING:
    from llgrad.engine.options import CompileOptions


@dataclass
class Options:
    """How one function is traced. Its traces share this object, and change the later fields."""

    device: str | None = None  # where NumPy code runs
    compile_options: "CompileOptions | None" = None
    is_strict: bool = False
    is_forced: bool = False  # compile without timing the plain function, which is known to be slow
    # The call must stay one graph, as under `grad`. So the tracer can't break, and makes a call
    # that it doesn't understand at once.
    needs_graph: bool = False
    has_effects: bool = True  # False under `explain` and `export`, which must change nothing
    is_final: bool = False  # no other trace can replace this one later, as in an export
    reads_checks: bool = False  # linear algebra raises at once, so that the function can catch that

    # Learned from earlier traces
    needs_routine: bool = False  # a graph would break, and the call must be compiled whole
    may_loop: bool = True  # a routine is worth trying
    was_too_long: bool = False  # a routine was given up after a long trace
    may_guess: bool = True  # a value that Python reads may be assumed to be the same in each call
    takes_sizes: bool = True  # ints and extents may become run-time sizes
    copies_views: bool = True  # a tensor's view at a changing offset may be copied, and not guarded
    keeps_constants: bool = True  # NumPy may work on arrays that have no proxy: see constants.py
    seen: dict[Hashable, Any] = field(default_factory=dict)  # the numbers and views read, by path
    shapes: ShapeLog | None = None  # the shapes that were read. With None, each shape is exact
    # For a break inside an instruction: how many calls its next replay may serve. See stretch.py.
    repeats: dict[Hashable, float] = field(default_factory=dict)
    resumed_loops: set[Hashable] = field(default_factory=set)  # loops with a side exit to Python
    faults: dict[Finding, None] | None = None  # compiler errors to report. If None, they raise
