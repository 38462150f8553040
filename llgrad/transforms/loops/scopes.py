"""The bodies of a region and of its loops: what each sets, and when a statement is reached."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, cast

from llgrad.ir.dtype import BOOL, INT64, DType
from llgrad.ir.graph import toposort
from llgrad.ir.index import greatest, nonnegative
from llgrad.ir.ops import Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const
from llgrad.lower.control import routine as ir
from llgrad.lower.control.builder import MAX_EXTENT, either, negation
from llgrad.transforms.loops.region import ActiveRegion

AT_START = -1  # the place of a loop's counter and carries, in its body


class NoteUpdate(NamedTuple):
    """An assignment to a note before the statement at `place`. It may use the old value."""

    scope: Scope
    place: int
    value: UOp


class Scope:
    """The body of a region or of one of its loops.

    A *note* is a value that is recorded only for the backward pass, such as whether a jump was
    taken.
    """

    def __init__(
        self,
        region: ActiveRegion,
        body: list[ir.Statement],
        loop: ir.Loop | None,
        parent: Scope | None,
    ) -> None:
        self.region, self.body, self.loop, self.parent = region, body, loop, parent
        self.notes: dict[UOp, list[NoteUpdate]] = {}
        self.children: dict[ir.Statement, Scope] = {}
        self.counter = loop.counter.src[0] if loop else None
        self.places = dict.fromkeys([loop.counter.src[0], *loop.carries] if loop else [], AT_START)
        for place, x in enumerate(body):
            self.places.update(dict.fromkeys(_sets(x), place))
            if isinstance(x, ir.Loop):
                self.children[x] = Scope(region, x.body, x, self)
        self._latest: dict[UOp, int | None] = {}
        self.exits: list[tuple[Scope, int]] = []  # the jumps that leave it
        # The condition that each statement is reached, or for a jump taken. Then one for the end.
        self.conditions = self._follow_jumps()

    def nested(self) -> Iterator[Scope]:
        """This scope and those within it, each after its children."""
        for child in self.children.values():
            yield from child.nested()
        yield self

    def around(self) -> list[Scope]:
        """This scope and those around it, from the innermost."""
        return [self, *self.parent.around()] if self.parent else [self]

    @cached_property
    def place(self) -> int:
        """The position of its loop in the parent's body."""
        assert self.parent is not None
        return self.parent.body.index(self.loop)  # type: ignore[arg-type]

    def latest(self, root: UOp) -> int | None:
        """The place in this body after which a value can be computed. None if it is invariant."""
        known = self._latest
        for node in toposort(root, sources=lambda x: () if x in known else x.src):
            if node not in known:
                places = [known[source] for source in node.src]
                places.append(AT_START if node in self.notes else self.places.get(node))
                known[node] = max([x for x in places if x is not None], default=None)
        return known[root]

    def owner(self, temporary: UOp) -> Scope | None:
        return next((x for x in self.around() if x.latest(temporary) is not None), None)

    def is_reached(self, place: int) -> bool:
        """Whether a statement other than a jump runs each time that the body does."""
        return place == AT_START or self.conditions[place] is TRUE

    def note(self, dtype: DType, *updates: NoteUpdate) -> UOp:
        self.notes[note := self.region.builder.temporary(dtype)] = list(updates)
        return note

    # Trip counts

    @cached_property
    def is_regular(self) -> bool:
        """Whether its loop has one trip count, which is known before the region."""
        stop = None if self.loop is None else self.loop.stop
        return stop is not None and not self.exits and ir.newest(stop) < self.region.number

    @cached_property
    def count(self) -> Size:
        """The number of iterations that its loop has begun, as a value of the parent."""
        assert self.loop is not None and self.parent is not None
        if self.loop.stop is not None and not self.exits:
            return greatest(self.loop.stop, 0)
        none = NoteUpdate(self.parent, self.place, const(0, INT64))
        note = self.parent.note(INT64, none, NoteUpdate(self, 0, self.loop.counter.src[0] + 1))
        return self.region.builder.atom(note, 0, MAX_EXTENT, round(self.loop.trips))

    @property
    def has_run(self) -> UOp:
        """The condition that its loop has begun an iteration."""
        return nonnegative(self.count - 1)

    @property
    def is_always_run(self) -> bool:
        """Whether its loop is reached each time that the parent's body runs."""
        return self.parent is not None and self.parent.is_reached(self.place)

    # Jumps

    def jump(self, place: int) -> ir.Jump:
        return cast(ir.Jump, self.body[place])

    def _follow_jumps(self) -> list[UOp]:
        conditions, reached, arrivals = [], TRUE, dict[ir.Label, UOp]()
        for place, x in enumerate(self.body):
            if isinstance(x, ir.Label):
                arrived = arrivals.pop(x, FALSE)
                reached = either(reached, arrived) if arrivals else TRUE
            taken = self._departures(x, place)
            conditions.append(both(reached, taken[x.label]) if type(x) is ir.Jump else reached)
            for label, condition in taken.items():
                arrivals[label] = either(arrivals.get(label, FALSE), both(reached, condition))
                reached = both(reached, negation(condition))
        self.exits = [(scope, at) for scope, at in self.exits if scope.jump(at).label in arrivals]
        return [*conditions, reached]

    def _departures(self, x: ir.Statement, place: int) -> dict[ir.Label, UOp]:
        """Where a statement may jump to, each with the condition that it does."""
        if isinstance(x, ir.Jump):
            self.exits.append((self, place))
            own = [y for y in temporaries(x.condition) if y in self.places]
            is_kept = any(y is not self.counter for y in own)
            kept = self.note(BOOL, NoteUpdate(self, place, x.condition)) if is_kept else x.condition
            return {x.label: kept}
        if not (x in self.children and (exits := self.children[x].exits)):
            return {}
        self.exits += exits
        note, numbers = (
            self.note(INT64, NoteUpdate(self, place, const(0, INT64))),
            dict[ir.Label, int](),
        )
        for scope, at in exits:
            jump = scope.jump(at)
            number = const(numbers.setdefault(jump.label, 1 + len(numbers)), INT64)
            self.notes[note].append(NoteUpdate(scope, at, jump.condition.where(number, 0)))
        return {label: note.eq(number) for label, number in numbers.items()}

    # Memory

    @cached_property
    def written(self) -> list[UOp]:
        """The pointers that it stores through, or that its loops do."""
        stores = [x for x in ir.walk(self.body) if isinstance(x, ir.Store)]
        return list(dict.fromkeys(x.element.layout.block.pointer for x in stores))

    def may_write(self, pointer: UOp) -> bool:
        return any(self.region.may_overlap(pointer, other) for other in self.written)


def _sets(x: ir.Statement) -> list[UOp]:
    """The temporaries that a statement sets. A loop sets its carries to their last values."""
    if isinstance(x, ir.Load | ir.NativeCall):
        return [x.value]
    if isinstance(x, ir.Allocate):
        return [x.block.pointer]
    return x.parameters if isinstance(x, ir.Label) else x.carries if isinstance(x, ir.Loop) else []


def temporaries(*values: UOp) -> list[UOp]:
    return [node for node in toposort(*values) if node.op is Op.CARRY]


def free_temporaries(body: list[ir.Statement]) -> list[UOp]:
    """The temporaries that some statements use but don't set."""
    statements = list(ir.walk(body))
    own = {y for x in statements for y in _sets(x)}
    own |= {x.counter.src[0] for x in statements if isinstance(x, ir.Loop)}
    used = temporaries(*[value for x in statements for value in ir.values_of(x)])
    return [x for x in used if x not in own]
