"""Bitonic networks on the records that a few vectors hold."""

from collections.abc import Sequence

from llgrad.ir.dtype import is_float
from llgrad.ir.ops import Op
from llgrad.lower.loops.sort import Record, choose, precedes
from llgrad.lower.loops.vectors import shuffle
from llgrad.lower.machine import at_least, at_most, lanes_of


def exchanged(a: Record, b: Record) -> tuple[Record, Record]:
    """The lesser and the greater of two records, lane by lane."""
    if is_float(a[0].dtype):
        return [at_most(a[0], b[0])], [at_least(a[0], b[0])]
    if not a[1:]:
        lesser = a[0].apply(Op.MIN, b[0])
        # Intel has one port for the extremes of 64 bytes of integers, and two for their logic.
        is_widest = lanes_of(lesser) * lesser.dtype.itemsize == 64
        return [lesser], [a[0] ^ b[0] ^ lesser if is_widest else a[0].apply(Op.MAX, b[0])]
    is_first = precedes(a, b)
    return choose(is_first, a, b), choose(is_first, b, a)


def bitonic_sort(vectors: Sequence[Record]) -> list[Record]:
    """Sort all the lanes of two or more vectors. Their count is a power of two."""
    network = _Network(vectors)
    for bit in range(1, network.size.bit_length()):
        network.compare((1 << bit) - 1)
        network.halve(1 << bit - 1)
    return network.in_order()


def bitonic_merge(vectors: Sequence[Record]) -> list[Record]:
    """Sort all the lanes, which must hold a rotation of a sequence that rises and then falls."""
    network = _Network(vectors)
    network.halve(network.size)
    return network.in_order()


class _Network:
    """Tracks which position of the sequence each lane holds, and shuffles only when it must."""

    def __init__(self, vectors: Sequence[Record]) -> None:
        lanes = lanes_of(vectors[0][0])
        self.size = lanes * len(vectors)
        self._natural = [tuple(range(at, at + lanes)) for at in range(0, self.size, lanes)]
        self._vectors = dict(zip(self._natural, vectors))

    def halve(self, width: int) -> None:
        """Sort bitonic runs of this width."""
        while width := width // 2:
            self.compare(width)

    def compare(self, gap: int) -> None:
        """Put each position in order with the one whose number differs in the bits of `gap`."""
        new: dict[tuple[int, ...], Record] = {}
        for held in self._vectors:
            if any(held[0] in done for done in new):
                continue
            firsts = _apart(held, gap)
            seconds = tuple([at ^ gap for at in firsts])
            lesser, greater = exchanged(self._pick(firsts), self._pick(seconds))
            new[tuple(map(min, firsts, seconds))] = lesser
            new[tuple(map(max, firsts, seconds))] = greater
        self._vectors = new

    def in_order(self) -> list[Record]:
        return [self._pick(positions) for positions in self._natural]

    def _pick(self, positions: tuple[int, ...]) -> Record:
        if positions in self._vectors:
            return self._vectors[positions]
        sources = [held for held in self._vectors if not set(held).isdisjoint(positions)]
        picks = [*map(sum(sources, ()).index, positions)]
        return [shuffle(words, picks) for words in zip(*[self._vectors[x] for x in sources])]


def _apart(held: tuple[int, ...], gap: int) -> tuple[int, ...]:
    """The positions for one operand of a comparison, none of which is paired with another.

    If a vector holds both of each pair, it trades half of its lanes with its neighbour.
    """
    if held[0] ^ gap not in held:
        return held
    step = next(1 << bit for bit in range(len(held)) if held[0] ^ 1 << bit not in held)
    return tuple([x if at < held.index(x ^ gap) else x ^ gap ^ step for at, x in enumerate(held)])
