"""Decides by timing whether a call is compiled or left to Python, where that is in doubt.

The faster way runs, and earns credit as it does. The credit pays for an occasional try of the
slower way, in case the timings have changed.
"""

from collections import deque
from collections.abc import Hashable
from enum import Enum, auto

from llgrad.engine.cache import LRUCache

# This many first calls are compiled, so that a warm replay is timed. Long calls get fewer.
PATIENCE, LONG_PATIENCE, LONG_SECONDS = 5, 3, 0.5
# Lazy tensors compile kernels too, so a function of them gets many more traces.
TENSOR_PATIENCE = 64
# The share of its time that the faster way gives up, so that the slower one is tried again.
SHARE = 0.04
# Where plain calls beat those with breaks, another try seldom pays. It is charged this many times
# what the latest one lost, and at least this part of a plain call.
CAUTION, LEAST_LOSS = 2, 0.5
# A replay that is this brief, or this far below the estimate for NumPy, needs no comparison.
BRIEF_SECONDS, CLEAR_WIN = 2e-4, 1.5
COLD_SECONDS = 0.1  # a shorter plain call may be mostly imports or cache misses: it is timed twice
# NumPy takes new pages for the first large results, so a lone call below this is timed more often.
LONE_SECONDS, LONE_TIMINGS = 1e-2, 4
TIMINGS = 2  # each new replay is timed at least this often
# After this many plain calls in a row, as many brief ones skip the dispatcher's checks, or fewer
# longer ones.
STREAK = 64
LONE_STREAK_SECONDS = 1e-3  # those checks cost more after a large call has emptied the caches


class Outcome(Enum):
    """How much of a call was compiled."""

    NOTHING = auto()
    PARTS = auto()
    WHOLE = auto()
    TENSORS = auto()  # all of it, and it works on tensors


_BROKEN = (Outcome.NOTHING, Outcome.PARTS)


class Policy:
    """The timings of one function's calls, for arguments of about one size."""

    def __init__(self) -> None:
        self.outcome: Outcome | None = None  # the latest
        self._compiled, self._plain = deque[float](maxlen=2), deque[float](maxlen=2)  # seconds
        self._best_plain: float | None = None  # since the latest two may both be disturbed
        self._tries = self._streak = 0
        self._lone_timings = 0
        self._credit = 0.0  # seconds that may go on the slower way
        self._replays = 0  # the function's count of replays, at the latest `compiles`
        self._waited = LRUCache[Hashable, float](256)  # plain seconds for each untraced shape

    @property
    def has_compared(self) -> bool:
        return bool(self._plain)

    def compiles(self, new_shapes: Hashable | None, replays: int) -> bool:
        """Whether to compile the next call.

        `new_shapes` is None if its shapes have been traced before.
        """
        saved, self._replays = replays - self._replays, replays
        if self.outcome is Outcome.TENSORS and (new_shapes or self._tries < TENSOR_PATIENCE):
            return True
        compiled = min(self._compiled, default=0.0)
        patience = LONG_PATIENCE if compiled > LONG_SECONDS else PATIENCE
        if self._tries < patience and self.outcome is not Outcome.NOTHING:
            return True
        if len(self._plain) < (2 if sum(self._plain) < COLD_SECONDS else 1):
            return False
        plain = min(self._plain)
        if 0 < self._lone_timings < LONE_TIMINGS and plain < LONE_SECONDS:
            return False
        wins = compiled < plain and self.outcome is not Outcome.NOTHING
        self._credit += SHARE * min(compiled, plain) + (0 if wins else saved * plain)
        if new_shapes and self.outcome is Outcome.WHOLE and not wins:
            # Trace once these shapes have cost as much in Python as a trace would.
            waited = self._waited[new_shapes] = (self._waited.get(new_shapes) or 0) + plain
            if waited > compiled:
                return True
        loss = abs(compiled - plain)
        if not wins and self.outcome in _BROKEN:
            loss = max(CAUTION * (self._compiled[-1] - plain), LEAST_LOSS * plain)
        if self._credit < loss:
            return wins
        self._credit -= loss
        return not wins

    def note_compiled(self, seconds: float, outcome: Outcome, is_replay: bool) -> None:
        self._replays += is_replay and outcome is Outcome.WHOLE  # a timed replay earns no credit
        self._compiled.append(seconds)
        self._tries, self.outcome = self._tries + 1, outcome
        has_lost = outcome in _BROKEN and seconds > min(self._plain, default=seconds)
        self._streak = self._streak if has_lost else 0

    def note_plain(self, seconds: float, is_lone: bool = False) -> int:
        """Record a plain call. Returns how many further calls should run plain unchecked."""
        self._plain.append(seconds)
        self._best_plain = min(seconds, self._best_plain or seconds)
        self._streak += 1
        self._lone_timings = self._lone_timings + 1 if is_lone else 0
        is_settled = self._streak >= STREAK and self.outcome is not Outcome.WHOLE
        is_settled |= is_lone and self._streak > 1 and seconds < min(self._compiled, default=0)
        if not is_settled:
            return 0
        brief = LONE_STREAK_SECONDS if is_lone else BRIEF_SECONDS
        calls = STREAK if seconds <= brief else 0 if is_lone else int(STREAK * brief / seconds)
        self._credit += calls * SHARE * seconds
        return calls

    def vouches_for(self, seconds: float, estimate: float) -> bool:
        """Whether a replay that took this long is clearly better than the plain function."""
        return seconds < (self._best_plain or estimate / CLEAR_WIN)
