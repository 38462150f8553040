"""What becomes of an error of llgrad's own: a line in the report, while the plain function runs."""

from collections.abc import Callable
from typing import TypeVar

from llgrad.engine.signals import Uninterrupted
from llgrad.frontend.options import Options
from llgrad.frontend.report import MAX_FINDINGS, Finding
from llgrad.settings import settings

T = TypeVar("T")

MAX_TEXT = 200  # characters of the error. LLVM's may quote a whole function

are_raised = settings.raise_faults


def is_forgiven(options: Options) -> bool:
    """Whether a call can do without what failed. With compile options, the user may be at fault."""
    is_needed = options.is_strict or options.needs_graph or options.compile_options
    return options.faults is not None and not (is_needed or are_raised)


def note(error: Exception, options: Options) -> Finding:
    text = " ".join(f"{type(error).__name__}: {error}".split())[:MAX_TEXT]
    finding = Finding(f"llgrad has a fault: {text}")
    if options.faults is not None and len(options.faults) < MAX_FINDINGS:
        options.faults[finding] = None
    return finding


def attempt(build: Callable[[], T], options: Options) -> T | None:
    """Build something that only saves time. Gives None after a fault."""
    with Uninterrupted():  # or a signal handler's exception would be taken for one
        try:
            return build()
        except Exception as error:
            if options.is_strict or are_raised:
                raise
            note(error, options)
    return None
