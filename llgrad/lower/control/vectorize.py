"""Runs several iterations of a loop at once, one in each lane.

Branches become masks, and a loop within goes on while any lane is still in it. A value stays a
scalar for as long as it is the same in every lane.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from llgrad.ir.dtype import BOOL, INT64, POINTER
from llgrad.ir.graph import toposort
from llgrad.ir.index import Index, as_index, as_value, plain, stride, terms
from llgrad.ir.ops import TRANSPARENT, Op, Size
from llgrad.ir.uop import FALSE, TRUE, UOp, both, const, identity
from llgrad.lower.control.builder import either, negation, select
from llgrad.lower.control.facts import bounded_atoms
from llgrad.lower.control.routine import (
    Access,
    Allocate,
    Check,
    Jump,
    Label,
    Load,
    Loop,
    Statement,
    in_lanes,
    temporary,
    values_of,
    walk,
)
from llgrad.lower.loops.vectors import combine_lanes, lane, ramp, shuffle, splat, stack

SLOWEST_LANE = 1.5  # where lanes leave a loop one by one, how much longer the last one stays
_OWN_NUMBERS = 1 << 30  # the temporaries that this pass adds are numbered from here
Arrivals = dict[Label, list[UOp]]  # for each label: the mask of the lanes there, and their values


class NotVectorizable(Exception):
    pass


def arithmetic(index: Index, sources: list[UOp]) -> UOp:
    """An index as an ordinary int64, given the values of its sources."""
    if index.op is Op.BOUNDED:
        return sources[0]
    if index.op is Op.LEAST:
        return sources[0].apply(Op.MIN, sources[1])
    if index.op is not Op.POLYNOMIAL:
        return sources[0].apply(Op.FLOORDIV if index.op is Op.QUOTIENT else Op.MOD, sources[1])
    values = dict(zip(index.src, sources))
    parts = [
        reduce(UOp.__mul__, [values[atom] for atom in atoms], const(coefficient, INT64))
        for atoms, coefficient in terms(index).items()
    ]
    return reduce(UOp.__add__, parts) if parts else const(0, INT64)


def without_indices(roots: list[UOp]) -> dict[UOp, UOp]:
    """Rewrite values with ordinary integer arithmetic for indices, and no gradient rules."""
    found: dict[UOp, UOp] = {}
    for node in toposort(*roots):
        sources = [found[source] for source in node.src]
        if isinstance(node, Index):
            found[node] = arithmetic(node, sources)
        elif node.op is Op.NONNEGATIVE:
            found[node] = sources[0] >= 0
        elif node.op in TRANSPARENT:
            found[node] = sources[0]
        else:
            found[node] = node.replace(tuple(sources))
    return found


def any_lane(mask: UOp) -> UOp:
    return UOp(Op.RANGE_REDUCE, BOOL, (mask,), Op.MAX) if mask.shape else mask


def vectorized(loop: Loop, lanes: int, is_masked: bool) -> list[Statement]:
    """The vectorized form of a loop, which sets the same carries.

    Unless `is_masked`, the trip count must be a multiple of `lanes`.
    """
    assert loop.stop is not None
    pass_ = _Vectorizer(loop, lanes)
    mask = pass_.value(loop.counter) < as_value(loop.stop) if is_masked else TRUE
    wide = replace(loop, body=[], step=lanes)
    if not (loop.folds and loop.carries):
        pass_.run(loop.body, wide.body, mask, {})
        if loop.carries:
            _carry_in_order(wide, [pass_.value(x) for x in loop.nexts], mask)
        return [wide]
    totals = wide.carries = [in_lanes(x, lanes) for x in loop.carries]
    pass_.values.update(zip(loop.carries, totals))
    pass_.run(loop.body, wide.body, mask, {})
    wide.firsts = [splat(identity(op, x.dtype), lanes) for op, x in zip(loop.folds, totals)]
    wide.nexts = [select(mask, pass_.value(x), total) for x, total in zip(loop.nexts, totals)]
    results = [
        x.apply(op, combine_lanes(op, y)) for op, x, y in zip(loop.folds, loop.firsts, totals)
    ]
    return [wide, Jump(TRUE, end := Label(loop.carries), results), end]


def _carry_in_order(loop: Loop, nexts: list[UOp], mask: UOp) -> None:
    """Update the carries one lane at a time, so that the user's sum keeps its order."""
    checks = [x for x in loop.body if isinstance(x, Check)]
    others = [value for x in walk(loop.body) if x not in checks for value in values_of(x)]
    chain: dict[UOp, None] = dict.fromkeys(loop.carries)
    for node in toposort(*nexts, *[x.condition for x in checks], *others):
        if any(source in chain for source in node.src):
            chain[node] = None
    if any(x in chain for x in others) or any(x.dtype == POINTER for x in loop.carries):
        raise NotVectorizable
    checks = [x for x in checks if x.condition in chain]
    loop.body, carried = [x for x in loop.body if x not in checks], loop.carries
    for number in range(loop.step):
        new = dict(zip(loop.carries, carried))
        here = partial(_in_lane, new, number)
        for node in chain:
            if node not in new:
                sources = tuple(map(here, node.src))
                new[node] = sources[0] if node.op is Op.STACK else node.replace(sources)
        loop.body += [Check(here(x.condition), x.reason) for x in checks]
        carried = [select(here(mask), here(x), old) for x, old in zip(nexts, carried)]
    loop.nexts = carried


def _in_lane(known: dict[UOp, UOp], number: int, node: UOp) -> UOp:
    return known[node] if node in known else lane(node, number)


class Masker:
    """Runs both ways of each branch, each under its own mask."""

    def __init__(self) -> None:
        self.values: dict[UOp, UOp] = {}
        self._occupied: set[UOp] = set()  # masks in which some lane is known to be true

    def value(self, root: UOp) -> UOp:
        values = self.values
        for node in toposort(root, sources=lambda x: () if x in values else x.src):
            if node in values:
                continue
            sources = [values[source] for source in node.src]
            if tuple(sources) == node.src:
                values[node] = node
            elif isinstance(node, Index):
                values[node] = arithmetic(node, sources)
            elif node.op is Op.NONNEGATIVE:
                values[node] = sources[0] >= 0
            else:
                values[node] = node.replace(tuple(sources))
        return values[root]

    def run(self, body: list[Statement], out: list[Statement], entry: UOp, exits: Arrivals) -> UOp:
        """Append the masked form of `body` to `out`, and return the mask at its end.

        `exits` collects the lanes that jump to labels outside the body.
        """
        own = {x for x in body if isinstance(x, Label)}
        mask, has_left = entry, False
        self._occupied.add(entry)
        for x in body:
            before = dict(exits)
            if isinstance(x, Label):
                mask, *values = exits.pop(x)
                self.values.update(zip(x.parameters, values))
                mask = entry if not has_left and own.isdisjoint(exits) else mask
            elif isinstance(x, Jump):
                condition = self.value(x.condition)
                self._arrive(exits, x.label, both(mask, condition), [*map(self.value, x.values)])
                mask = both(mask, negation(condition))
            elif isinstance(x, Check):
                out.append(Check(either(negation(mask), self.value(x.condition)), x.reason))
            else:
                mask = self._other(x, mask, out, exits)
            has_left |= any(exits[key] is not before.get(key) for key in exits if key not in own)
        return mask

    def _arrive(self, exits: Arrivals, label: Label, mask: UOp, values: list[UOp]) -> None:
        if any(value.dtype == POINTER for value in values):
            raise NotVectorizable
        if label in exits:
            earlier, *others = exits[label]
            mask, values = either(earlier, mask), [select(mask, *x) for x in zip(values, others)]
        exits[label] = [mask, *values]

    def _other(self, x: Statement, mask: UOp, out: list[Statement], exits: Arrivals) -> UOp:
        raise NotVectorizable


class _Unpaired(NamedTuple):
    """An access to every other element, such as the real parts of complex numbers."""

    access: Access
    value: UOp  # in lanes
    mask: UOp
    statements: list[Statement]  # that do it alone


class _Vectorizer(Masker):
    def __init__(self, loop: Loop, lanes: int) -> None:
        super().__init__()
        self._loop, self._lanes, counter = loop, lanes, loop.counter.src[0]
        self.values[counter] = counter + ramp(lanes, 1, INT64)
        self._unpaired: _Unpaired | None = None
        self._numbers = iter(range(_OWN_NUMBERS, 2 * _OWN_NUMBERS))

    def _other(self, x: Statement, mask: UOp, out: list[Statement], exits: Arrivals) -> UOp:
        if isinstance(x, Loop):
            return self._inner_loop(x, mask, out, exits)
        if isinstance(x, Access):
            self._access(x, mask, out)
        elif isinstance(x, Allocate) and isinstance(x.nbytes, int):
            out.append(Allocate(x.block, x.nbytes * self._lanes))
        else:
            raise NotVectorizable
        return mask

    def _slope(self, index: Size) -> Size | None:
        """How far an index moves from one lane to the next, if it moves evenly."""
        slope = stride(index, counter := self._loop.counter)
        if slope is None:
            return None
        atoms = bounded_atoms(index - slope * counter) + bounded_atoms(slope)
        return slope if all(self.value(atom) is atom for atom in atoms) else None

    def _access(self, access: Access, mask: UOp, out: list[Statement]) -> None:
        lanes, is_load, start = self._lanes, isinstance(access, Load), plain(access.index)
        mask, slope = both(mask, self.value(access.mask)), self._slope(start)
        places, block = self.value(access.index), access.element.layout.block
        if block.number >= self._loop.number:  # the lanes' own arrays are interleaved
            if block.sources:
                raise NotVectorizable
            start, slope = start * lanes, 1 if slope == 0 else None
            places = places if slope == 1 else places * lanes + ramp(lanes, 1, INT64)
        if is_load and slope == 0:
            out.append(replace(access, mask=TRUE if mask in self._occupied else any_lane(mask)))
            return
        value, first_new = access.value, len(out)
        value = in_lanes(value, lanes) if is_load else self._wide(value)
        if slope == 1:
            out.append(replace(access, value=value, index=as_index(start), mask=mask, lanes=lanes))
        elif slope == -1:
            stored, first = value if is_load else self._reversed(value), as_index(start - lanes + 1)
            mask, value = self._reversed(mask), self._reversed(value)
            out.append(replace(access, value=stored, index=first, mask=mask, lanes=lanes))
        elif slope == 2 and (mask is TRUE or not is_load) and self._pair(access, value, mask, out):
            return
        elif mask is TRUE:
            parts = []
            for k in range(lanes):
                at = lane(places, k) if slope is None else as_index(start + slope * k)
                part = temporary(next(self._numbers), value.dtype) if is_load else lane(value, k)
                out.append(replace(access, value=part, index=at))
                parts.append(part)
            value = stack(parts)
        else:  # the lanes may have one place, where checks leave at most one of them to store
            places = splat(as_value(start), lanes) if slope == 0 else places
            out.append(replace(access, value=value, index=places, mask=splat(mask, lanes)))
        if is_load:
            self.values[access.value] = value
        if slope == 2:
            self._unpaired = _Unpaired(access, value, mask, out[first_new:])

    def _pair(self, second: Access, value: UOp, mask: UOp, out: list[Statement]) -> bool:
        """Merge this stride-2 access with the previous one into contiguous vectors, if they
        interleave.
        """
        if self._unpaired is None:
            return False
        (first, before, first_mask, statements), lanes = self._unpaired, self._lanes
        is_alike = type(first) is type(second) and first.element.layout == second.element.layout
        is_next = plain(second.index) - plain(first.index) == 1 and out[-1:] == statements[-1:]
        if not (is_alike and is_next and first_mask is mask):
            return False
        del out[-len(statements) :]
        halves = []
        for start in (0, lanes):
            places = range(start, start + lanes)
            if isinstance(first, Load):
                halves.append(in_lanes(temporary(next(self._numbers), value.dtype), lanes))
            else:
                halves.append(shuffle([before, value], [k // 2 + k % 2 * lanes for k in places]))
            index, kept = (
                as_index(plain(first.index) + start),
                shuffle([mask], [k // 2 for k in places]),
            )
            out.append(replace(first, value=halves[-1], index=index, mask=kept, lanes=lanes))
        for part, load in enumerate((first, second) if isinstance(first, Load) else ()):
            self.values[load.value] = shuffle(halves, range(part, 2 * lanes, 2))
        return True

    def _wide(self, node: UOp) -> UOp:
        return splat(self.value(node), self._lanes)

    def _reversed(self, vector: UOp) -> UOp:
        return shuffle([vector], range(self._lanes)[::-1])

    def _inner_loop(self, loop: Loop, mask: UOp, out: list[Statement], exits: Arrivals) -> UOp:
        stop, after, body = as_index(loop.stop or 0), Label(loop.carries), loop.body
        if is_ragged := self.value(stop) is not stop:  # the lanes have different counts
            is_done = as_value(loop.counter) >= as_value(plain(stop))
            body = [Jump(is_done, after, loop.carries), *body]
        own = {x for x in walk(body) if isinstance(x, Label)}
        jumps = [x for x in walk(body) if isinstance(x, Jump) and x.label not in own]
        targets = list(dict.fromkeys(x.label for x in jumps))
        firsts = [*map(self.value, loop.firsts), *([mask] if targets else [])]
        for label in targets:
            firsts += exits.get(label) or [FALSE, *[const(0, x.dtype) for x in label.parameters]]
        if any(first.dtype == POINTER for first in firsts):
            raise NotVectorizable
        added = [temporary(next(self._numbers), x.dtype) for x in firsts[len(loop.carries) :]]
        known, are_wide = self.values, [bool(first.shape) for first in firsts]
        guess = loop.trips * (SLOWEST_LANE if targets else 1)
        new = replace(loop, stop=None if is_ragged else loop.stop, folds=(), guess=guess)
        while True:  # until it is clear which of the carries differ between lanes
            widths = [self._lanes if is_wide else 1 for is_wide in are_wide]
            new.carries = [*map(in_lanes, [*loop.carries, *added], widths)]
            self.values = known | dict(zip(loop.carries, new.carries))
            rest = new.carries[len(loop.carries) :]
            active = rest.pop(0) if targets else mask
            left = {x: [rest.pop(0) for _ in range(1 + len(x.parameters))] for x in targets}
            inner, empty = dict(left), Label()
            may_be_empty = bool(targets) or mask not in self._occupied
            new.body = [Jump(negation(any_lane(active)), empty)] if may_be_empty else []
            was_occupied = set(self._occupied)
            staying = self.run(body, new.body, active, inner)
            self._occupied = was_occupied
            nexts = [*map(self.value, loop.nexts or loop.carries), *([staying] if targets else [])]
            nexts += [value for label in targets for value in inner[label]]
            if are_wide == (are_wide := [x or bool(y.shape) for x, y in zip(are_wide, nexts)]):
                break
        new.firsts, new.nexts = ([*map(splat, values, widths)] for values in (firsts, nexts))
        out += [new, Jump(TRUE, empty), empty]
        exits.update(left)
        self.values = known | dict(zip(loop.carries, new.carries))
        if is_ragged:
            active, *values = exits.pop(after)
            self.values.update(zip(loop.carries, values))
            return active if targets[1:] else mask
        return active
