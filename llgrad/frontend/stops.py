"""The ways in which a trace stops early. None is an Exception, so no user's handler sees one."""

from typing import Any

FORMATTING = "formatting"  # the reason of a break at the text of a number or an array


class Break(BaseException):
    """The current instruction must run on real objects."""

    def __init__(self, reason: str, reads: bool = False, error: Exception | None = None) -> None:
        self.reason = reason
        self.reads = reads  # whether it only reads an array's values
        self.error = error  # what the instruction raised. The proxies may be the cause


class GiveUp(BaseException):
    """The rest of the call must run as plain Python."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Restart(BaseException):
    """The trace has learned something that it needed from the start."""


class NeedsShapes(BaseException):
    """The trace can't go on with run-time extents for its inputs."""


class NeedsRoutine(BaseException):
    """The stretch has a long loop, or a break inside one, and should be traced as a routine."""


class StopEarlier(BaseException):
    """The trace must be made again, with a break at an instruction that has already run."""

    def __init__(self, mark: int, reason: str) -> None:
        self.mark, self.reason = mark, reason


class Raised(BaseException):
    """Carries an exception of the user's program, to tell it from a fault of the interpreter."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
        self.frames: list[Any] = []  # the frames that it has left, innermost first


class OfTensors(BaseException):
    """A function under `grad` turns out not to be NumPy code, and so needs no trace."""
