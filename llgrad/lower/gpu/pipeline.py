"""Warp specialization: one warpgroup of a work-group copies panels, and the others multiply.

The panels pass through rings with any number of stages. Each stage has two signals: the producers
wait until it is empty, and the consumers until it is full. No barrier stops the whole group, so
copies run ahead, also from one tile into the next.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from llgrad.ir.dtype import INT32, INT64, UINT32, UINT64
from llgrad.ir.index import as_value, clamp, new_coordinate, nonnegative
from llgrad.ir.ops import Size
from llgrad.ir.uop import UOp, both
from llgrad.lower.gpu.copiers import (
    BulkCopier,
    Copier,
    Factor,
    ItemCopier,
    PanelSource,
    as_boxes,
    run_all,
)
from llgrad.lower.gpu.instructions import MAP_WORDS
from llgrad.lower.gpu.layouts import WARP, Panel
from llgrad.lower.gpu.multipliers import WARPGROUP, MatrixTiles, WarpgroupTiles
from llgrad.lower.loops.builder import Builder
from llgrad.lower.partials import Phases

UNIT_REGISTERS = 1 << 16  # of four bytes, shared by the work-groups on a compute unit
MOST_REGISTERS = 240  # that a consumer asks for
# What the producers keep of their registers, at least. The rest go to the consumers.
BULK_REGISTERS = 32
COPYING_REGISTERS = 88


def consumer_registers(consumers: int, is_bulk: bool) -> int:
    """The registers of each consumer, once the producers have given up their spare ones."""
    kept = BULK_REGISTERS if is_bulk else COPYING_REGISTERS
    spare = _even_share(consumers) * (consumers + WARPGROUP) - kept * WARPGROUP
    return min(spare // consumers // 8 * 8, MOST_REGISTERS)


def _even_share(consumers: int) -> int:
    return UNIT_REGISTERS // (consumers + WARPGROUP) // 8 * 8


class _Signals(NamedTuple):
    memory: UOp
    arrivals: int  # 0 for one from each producer


class Pipeline:
    """Builds one phase. The first `consumers` work-items of each group multiply."""

    def __init__(self, tiles: MatrixTiles, consumers: int, groups: int, phases: Phases) -> None:
        self.builder, self.tiles, self.instructions = Builder(), tiles, tiles.instructions
        self.consumers, self.groups, self._phases = consumers, groups, phases
        item = new_coordinate("item", consumers + WARPGROUP)
        # Broadcast the warpgroup's number, so that what depends only on it is computed once for
        # each warp.
        warpgroup = self.instructions.broadcast(
            self.builder, as_value(item // WARPGROUP).cast(INT32)
        )
        self.item = (
            clamp(warpgroup.cast(INT64), consumers // WARPGROUP + 1) * WARPGROUP + item % WARPGROUP
        )
        self.group = new_coordinate("task", groups)
        self._copiers: list[Copier] = []
        self._signals: list[_Signals] = []

    def copier(self, tiles: MatrixTiles, factor: Factor, lines: int) -> Copier:
        """The best copier of a factor's panels for `tiles`."""
        shape = tiles.panel_shape(lines, factor.reading.along_k)
        copier: Copier = ItemCopier(factor, shape, WARPGROUP, tiles.instructions)
        if isinstance(tiles, WarpgroupTiles) and (boxes := as_boxes(factor, shape)):
            maps, start = self._phases.workspace(UINT32, self.groups * MAP_WORDS), self.group
            copier = BulkCopier(factor, shape, boxes, tiles.instructions, maps, start * MAP_WORDS)
        self._copiers.append(copier)
        return copier

    def signals(self, count: int, arrivals: int = 0) -> Callable[[Size], UOp]:
        """Allocate `count` signals. Returns a function from a signal's number to its address."""
        memory = self.builder.scratch(UINT64, count, shared=True)
        self._signals.append(_Signals(memory, arrivals))
        return partial(self.builder.address, memory)

    def arrive_as_warp(self, signal: UOp) -> None:
        arrive = partial(self.instructions.arrive, self.builder, signal)
        self.builder.when(nonnegative(-(self.item % WARP)), arrive)

    @property
    def producers(self) -> int:
        return 1 if all(isinstance(x, BulkCopier) for x in self._copiers) else WARPGROUP

    def phase(self, produce: Callable[[], object], consume: Callable[[], object]) -> UOp:
        builder, item, consumers = self.builder, self.item, self.consumers
        bulk = [copier for copier in self._copiers if isinstance(copier, BulkCopier)]
        for warp, copier in enumerate(bulk, 1):
            is_own = both(
                nonnegative(item - warp * WARP), nonnegative(warp * WARP + WARP - 1 - item)
            )
            builder.when(is_own, partial(copier.describe, builder, item))
        builder.when(nonnegative(-item), self._initialize_signals)
        builder.barrier()

        def copy() -> None:
            for copier in bulk:
                copier.acquire(builder)
            produce()
            if self.producers > 1:
                self.instructions.await_copies(builder)

        share, taken = _even_share(consumers), consumer_registers(consumers, self.producers == 1)

        def producer() -> None:
            self._set_registers(share - (taken - share) * consumers // WARPGROUP)
            builder.when(nonnegative(self.producers - 1 - item % WARPGROUP), copy)

        def consumer() -> None:
            self._set_registers(taken)
            consume()

        is_producer = nonnegative(item - consumers)
        builder.when(is_producer, producer)
        builder.when(~is_producer, consumer)
        return builder.phase(self.groups, consumers + WARPGROUP)

    def _initialize_signals(self) -> None:
        for memory, arrivals in self._signals:
            for at in range(memory.arg.length):
                signal = self.builder.address(memory, at)
                self.instructions.initialize_signal(
                    self.builder, signal, arrivals or self.producers
                )
        if isinstance(self.tiles, WarpgroupTiles):
            self.tiles.instructions.publish(self.builder)

    def _set_registers(self, count: int) -> None:
        share = _even_share(self.consumers)
        if isinstance(self.tiles, WarpgroupTiles) and share < MOST_REGISTERS:
            self.tiles.instructions.set_registers(self.builder, count, count > share)


class Ring:
    """A circular buffer whose stages each hold one panel from each copier.

    Both sides count the steps from the start of the kernel, or modulo twice the stages.
    """

    def __init__(self, pipeline: Pipeline, copiers: Sequence[Copier], stages: int) -> None:
        self.pipeline, self.copiers, self.stages = pipeline, copiers, stages
        builder, tiles = pipeline.builder, pipeline.tiles
        self._areas = [builder.scratch(tiles.dtype, stages * x.shape.length, True) for x in copiers]
        self._full = pipeline.signals(stages)
        self._empty = pipeline.signals(stages, tiles.items // WARP)

    def fill(self, step: Size, windows: Sequence[PanelSource]) -> None:
        """As a producer, copy a step's panels."""
        builder, instructions = self.pipeline.builder, self.pipeline.instructions
        item, full = self.pipeline.item % self.pipeline.producers, self._full(step % self.stages)
        transfers = [
            copier.fetch(builder, item, panel, window, full)
            for copier, panel, window in zip(self.copiers, self._panels(step), windows)
        ]
        empty = self._empty(step % self.stages)
        instructions.await_phase(builder, empty, (step // self.stages + 1) % 2)
        run_all([action for transfer in transfers for action in transfer.copies])
        run_all([action for transfer in transfers for action in transfer.stores])
        instructions.arrive(builder, full)

    def take(self, step: Size) -> list[Panel]:
        """As a consumer, wait for a step's panels."""
        builder, full = self.pipeline.builder, self._full(step % self.stages)
        self.pipeline.instructions.await_phase(builder, full, step // self.stages % 2)
        if not all(isinstance(copier, BulkCopier) for copier in self.copiers):
            self.pipeline.tiles.observe(builder)
        return self._panels(step)

    def release(self, step: Size) -> None:
        """As a consumer, give a step's stage back, once its products are finished."""
        self.pipeline.arrive_as_warp(self._empty(step % self.stages))

    def _panels(self, step: Size) -> list[Panel]:
        return [
            Panel(copier.shape, area, step % self.stages * copier.shape.length)
            for copier, area in zip(self.copiers, self._areas)
        ]


class Turns:
    """Teams of consumers take the tensor cores in turn, and do their other work in between.

    Turn n is that of team n % teams.
    """

    def __init__(self, pipeline: Pipeline, teams: int) -> None:
        self.pipeline, self.teams = pipeline, teams
        if teams > 1:
            self._signal = pipeline.signals(teams, pipeline.consumers // teams // WARP)

    def wait(self, turn: Size) -> None:
        if (teams := self.teams) > 1:
            signal, parity = self._signal(turn % teams), (turn + 2 * teams - 1) // teams % 2
            self.pipeline.instructions.await_phase(self.pipeline.builder, signal, parity)

    def end(self, turn: Size) -> None:
        if self.teams > 1:
            self.pipeline.arrive_as_warp(self._signal((turn + 1) % self.teams))
