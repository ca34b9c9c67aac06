"""Writes the kernel of a time loop.

A block loads its tile, runs some periods in a loop, and stores the tile's core. The number of periods and the size of
the core are arguments, so one kernel serves every depth. It has two bodies: one for tiles in which no guard can fail,
and one for those at an edge or around a source.

A tile that streams has the loop over planes instead, and in it a copy of the period for each that it can run.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from kfuse.fusion.emission.scalars import ScalarTable
from kfuse.fusion.emission.tiles.memory import SNAPSHOT, TARGET, FieldMemory, Site
from kfuse.fusion.emission.tiles.points import PointFunction
from kfuse.fusion.emission.tiles.positions import Sites, TilePosition, setting
from kfuse.fusion.emission.tiles.registers import TileRegisters, shared_bytes
from kfuse.fusion.emission.tiles.shape import Point, TileShape
from kfuse.fusion.emission.tiles.wavefront import lags_of, planes_behind
from kfuse.fusion.emission.writer import Blank, Draft, KernelWriter
from kfuse.fusion.isl import sets
from kfuse.fusion.time_loop import MOST_RADIUS, Box, Field, Shift, TimeLoop
from kfuse.ir.types import I32
from kfuse.ir.values import TRUE, Value, integer, zero

PERIODS, IS_LAST_PASS, IS_OUTWARD, ZERO = map(Blank, ("periods", "is_last_pass", "is_outward", "zero"))
_PREFETCHED_PLANES = 3
_EDGE = 2 * MOST_RADIUS  # guards and ghost layers lie within so many sites of the lattice's ends


@dataclass(frozen=True)
class Tiling:
    """All that a loop's kernel is written from."""

    loop: TimeLoop
    shape: TileShape
    most_periods: int
    kept: tuple[Field, ...]
    """The fields that are not renamed, and that somebody may read after the loop. Only the last pass stores them."""
    resident_blocks: int


def emit_tiles(tiling: Tiling) -> Draft:
    """Return the kernel, with `Blank`s among its arguments."""
    loop, shape = tiling.loop, tiling.shape
    writer = KernelWriter(loop.members, {field.buffer for field in loop.fields})
    position = TilePosition(writer, loop.box, shape)
    interior = tuple((low + _EDGE, high - _EDGE) for low, high in loop.box)
    if all(high - low + 1 >= extent for (low, high), extent in zip(interior, shape.extents, strict=True)):
        rare = [sweep.box for sweep in loop.sweeps if loop.is_rare(sweep)]
        with writer.builder.when(position.is_plain(interior, rare), "interior"):
            _Body(writer, tiling, position, interior).write()
            writer.builder.ret()
    _Body(writer, tiling, position, loop.box).write()
    dead = [(k, access) for k, access, field in loop.writes if field not in (*tiling.kept, *loop.renamed)]
    return writer.draft(0, shape.block_threads, shared_bytes(loop, shape), dead, tiling.resident_blocks)


class _Body:
    """The code for tiles that lie in a box. If that is not the whole lattice, they meet no rare sweep."""

    def __init__(self, writer: KernelWriter, tiling: Tiling, position: TilePosition, box: Box) -> None:
        loop, shape, context = tiling.loop, tiling.shape, sets.box(box)
        self._writer, self._builder, self._tiling, self._loop = writer, writer.builder, tiling, loop
        self._position, self._wraps = position, box == loop.box
        self._memory = {each: FieldMemory(writer, loop, each, context, wraps=self._wraps) for each in loop.fields}
        self._functions = {
            sweep: PointFunction(writer, sweep, context, is_rare=loop.is_rare(sweep))
            for sweep in loop.sweeps
            if (self._wraps or not loop.is_rare(sweep)) and not sweep.turn.cells.is_disjoint(context)
        }
        self._phases = [[sweep for sweep in phase if sweep in self._functions] for phase in loop.phases]
        self._stage_of = {sweep: number for number, stage in enumerate(loop.stages) for sweep in stage.sweeps}
        self._table = ScalarTable(writer, loop.members, loop.moving, tiling.most_periods)
        behind = planes_behind(loop, tiling.most_periods) if shape.planes else 0
        self._registers = TileRegisters(writer, loop, shape, position.thread, behind)
        self._rows = [[(*row, x) for x in range(shape.points[-1])] for row in shape.rows]
        self._periods = setting(writer, PERIODS)

    def write(self) -> None:
        if self._tiling.shape.planes:
            self._stream()
            return
        sites = self._sites()
        self._load(sites)
        with self._builder.loop(integer(I32, 0), self._periods, "period") as period:
            for index in range(len(self._loop.phases)):
                self._run_phase(index, period, sites)
                self._keep(index, period, functools.partial(self._sites, period))
        self._hand_on(self._loop.renamed, self._sites(self._periods))

    def _stream(self) -> None:
        builder, lags = self._builder, lags_of(self._loop, self._tiling.most_periods)
        self._registers.clear()
        with builder.loop(integer(I32, 0), builder.binary("add", self._position.core_end, lags[-1]), "plane") as newest:
            self._run_round(newest, lags)

    def _run_round(self, newest: Value, lags: list[int]) -> None:
        builder, loop, registers, length = self._builder, self._loop, self._registers, len(self._loop.phases)

        def sites_at(lag: int) -> Sites:
            registers.lag = lag
            return self._sites(plane=builder.binary("sub", newest, lag))

        coming = sites_at(-_PREFETCHED_PLANES)
        for field, row in itertools.product(loop.renamed, self._rows):
            self._memory[field].prefetch(coming.of(row[-1]))
        self._load(sites_at(0))
        for first in range(0, len(lags), length):
            period = integer(I32, first // length)
            with builder.when(builder.compare("ult", period, self._periods) if first else TRUE, "period"):
                for index, lag in enumerate(lags[first : first + length]):
                    self._run_phase(index, period, sites_at(lag))
                    self._keep(index, period, functools.partial(sites_at, lag))
        for index, lag in enumerate(lags[-length:]):
            self._hand_on(self._finished_by(index, loop.renamed), sites_at(lag))
        registers.advance()

    def _sites(self, unforeseen: Value | None = None, plane: Value | None = None) -> Sites:
        """Return the thread's sites, computed no earlier than an `unforeseen` value."""
        nothing = 0 if unforeseen is None else self._builder.binary("mul", unforeseen, setting(self._writer, ZERO))
        return self._position.sites(wraps=self._wraps, zero=nothing, plane=plane)

    def _load(self, sites: Sites) -> None:
        for field in self._loop.fields:
            for row in self._rows:
                for point, value in zip(row, self._memory[field].load(list(map(sites.of, row))), strict=True):
                    self._registers.set(field, point, value)
        if self._loop.masked:
            with self._builder.when(self._is(IS_OUTWARD), "snapshot"):
                self._store(self._loop.masked, sites, SNAPSHOT)

    def _finished_by(self, phase: int, fields: Iterable[Field]) -> list[Field]:
        """Return those of some fields that a phase is the last of its period to write."""
        return [field for field in fields if self._writers(field)[-1:] == [phase]]

    def _writers(self, field: Field) -> list[int]:
        return [k for k, phase in enumerate(self._phases) if any(field in sweep.written for sweep in phase)]

    def _keep(self, phase: int, period: Value, sites: Callable[[], Sites]) -> None:
        """Store work arrays where they are finished, and not after the loop, which frees their registers."""
        builder = self._builder
        if fields := self._finished_by(phase, self._tiling.kept):
            is_last = builder.compare("eq", builder.binary("add", period, 1), self._periods)
            with builder.when(builder.binary("and", is_last, self._is(IS_LAST_PASS)), "keep"):
                self._store(fields, sites())

    def _run_phase(self, index: int, period: Value, sites: Sites) -> None:
        inputs = functools.cache(functools.partial(self._table.input, period))
        registers, points, sweeps = self._registers, list(self._tiling.shape.every_point), self._phases[index]
        registers.exchange([each for sweep in sweeps for each in self._functions[sweep].neighbours if any(each[1])])
        for field in self._loop.fields:  # or the sites that it lacks would hold a register all through the loop
            if field in self._loop.temporaries and self._writers(field)[:1] == [index]:
                for point in points:
                    registers.set(field, point, zero(field.type))
        is_one_stage = len({self._stage_of[sweep] for sweep in sweeps}) < 2
        for together in ([sweep] for sweep in sweeps) if is_one_stage else [sweeps]:
            if is_rare := self._loop.is_rare(together[0]):  # every thread must take part in a shuffle
                self._fetch(self._functions[together[0]].neighbours, points)
            given = {
                sweep: {k: inputs(self._stage_of[sweep], k) for k in self._functions[sweep].inputs}
                for sweep in together
            }
            with self._builder.when(self._position.meets(sites, together[0].box) if is_rare else TRUE, "rare"):
                for point, sweep in itertools.product(points, together):
                    read = functools.partial(registers.read, point)
                    results = self._functions[sweep].call(sites.of(point), sites.owned[point], read, given[sweep])
                    for field, value in zip(sweep.written, results, strict=True):
                        registers.set(field, point, value)

    def _fetch(self, neighbours: Collection[tuple[Field, Shift]], points: list[Point]) -> None:
        for point in points:
            for field, shift in neighbours:
                self._registers.read(point, field, shift)

    def _hand_on(self, fields: Collection[Field], sites: Sites) -> None:
        """Store renamed fields for the next pass."""
        self._store([field for field in fields if field not in self._loop.masked], sites)
        if masked := [field for field in fields if field in self._loop.masked]:
            with self._builder.when(self._is(IS_OUTWARD), "outward"):
                self._store(masked, sites)
            with self._builder.when(self._builder.binary("xor", self._is(IS_OUTWARD), TRUE), "homeward"):
                for field in masked:
                    self._store_changes(field, sites)

    def _store_changes(self, field: Field, sites: Sites) -> None:
        """The loads all come first, or each would wait for the store before it."""
        memory = self._memory[field]
        snapshot = [memory.load(list(map(sites.of, row)), SNAPSHOT) for row in self._rows]
        for row, old in zip(self._rows, snapshot, strict=True):
            memory.store_changes(*self._row_of(field, row, sites), old)

    def _store(self, fields: Iterable[Field], sites: Sites, role: str = TARGET) -> None:
        for field, row in itertools.product(fields, self._rows):
            self._memory[field].store(*self._row_of(field, row, sites), role)

    def _row_of(self, field: Field, row: list[Point], sites: Sites) -> tuple[list[Site], list[Value], list[Value]]:
        """Return a row's sites, its values, and whether each is the tile's own."""
        values = [self._registers.get(field, point) for point in row]
        return list(map(sites.of, row)), values, [sites.owned[point] for point in row]

    def _is(self, flag: Blank) -> Value:
        return self._builder.compare("ne", setting(self._writer, flag), 0)
