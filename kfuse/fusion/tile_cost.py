"""The time of a loop that runs in tiles, by which their shape and depth are chosen.

A pass takes a launch, and moves its fields while other blocks compute. A deeper one moves less for each step, but
computes a wider halo again.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from kfuse.frontends.architectures import WARP_SIZE
from kfuse.fusion import cost
from kfuse.fusion.emission.tiles.points import is_inlined
from kfuse.fusion.emission.tiles.registers import shared_bytes
from kfuse.fusion.emission.tiles.shape import Axis, TileShape
from kfuse.fusion.halos import LONGEST_TILE, halos_of
from kfuse.fusion.isl import sets
from kfuse.fusion.target import Target
from kfuse.fusion.time_loop import Sweep, TimeLoop
from kfuse.memos import memoized

_ROWS_AND_WARPS: dict[int, list[tuple[tuple[int, ...], tuple[int, ...]]]] = {
    1: [((), ())],
    2: [((rows,), (warps,)) for rows in (8, 6, 4, 3, 2, 1) for warps in (4, 8, 16)],
    3: [(rows, warps) for rows in ((8, 2), (4, 4), (4, 2), (2, 2), (2, 1)) for warps in ((2, 4), (2, 8), (4, 4))],
}
_MOST_VECTORS = {1: 4, 2: 1, 3: 1}  # in a thread's row
_STREAMING_ROWS_AND_WARPS = [(rows, warps) for rows in (4, 2, 1) for warps in (8, 16)]
_PLANES, _MOST_UNROLLED = (32, 48), 4  # longer tiles drift apart, and no longer find their halo in the cache
_LEAST_REGISTERS, _MOST_REGISTERS, _BASE_REGISTERS, _DIVISION_REGISTERS = 64, 168, 32, 24
_MOST_INSTRUCTIONS = 2_500  # of one period in one thread
_SATURATING_WARPS = 16  # with fewer, each thread's own points hide a part of the latency
_PASS_SECONDS = 1e-6  # a launch, and a round trip to memory
_ELEMENT_SECONDS = 7.5e-8  # at an edge, a thread moves its elements one by one
_SETUP = 225  # instructions for a thread to find its sites, and to load and store them
_GUARDS = 1.1  # what a tile at an edge has for each instruction of one in the interior
_PLANE_SECONDS = 7e-7  # a round of a tile that streams waits for its load
_HALO_MISSES = 0.3  # the rest of a halo is found in the cache, where its owner has just loaded it


@dataclass(frozen=True)
class TileCost:
    loop: TimeLoop
    shape: TileShape
    target: Target
    unrolled: int = 1
    """The periods that its code has. A tile that streams can run no more than those."""

    @functools.cached_property
    def code_size(self) -> int:
        """About how many instructions its periods have in a thread."""
        total = 0
        for sweep in self.loop.sweeps:
            member = sweep.turn.member
            fields = [*sweep.writes.values(), *(read.field for read in sweep.reads.values())]
            size = max(cost.code_size(member.footprint) - sum(each in self.loop.temporaries for each in fields), 1)
            if is_inlined(sweep, is_rare=self.loop.is_rare(sweep)):
                if len(member.footprint.code.flow.loops) > len(member.split):  # the compilers unroll those
                    size = max(size, cost.work_of(member))
                total += size * self.unrolled * math.prod(self.shape.points)
            else:
                total += size // 2  # only one of the two bodies has it
        return total

    @functools.cached_property
    def registers(self) -> int:
        """A field that is not renamed is alive for a part of the period only, and most temporaries at one site."""
        loop = self.loop
        copies = {field: 1 if field in loop.renamed else 0.5 * (field not in loop.temporaries) for field in loop.fields}
        if self.shape.planes:  # the plane on its way, the one just computed, and those that each phase reads again
            for field in loop.renamed:
                copies[field] += 1
            for phase, field in itertools.product(loop.phases, loop.fields):
                steps = [shift[0] for sweep in phase for each, shift in sweep.neighbours if each is field]
                copies[field] += self.unrolled * (max([0, *steps]) - min([0, *steps]))
        words = sum(-(-field.type.size // 4) * count for field, count in copies.items()) + _words_handed_on(loop)
        if not self.shape.planes:  # LLVM loads coefficients once, in front of the loop
            words += sum(-(-size // 4) for size in _coefficient_sizes(loop))
        return _BASE_REGISTERS + int(words * math.prod(self.shape.points))

    @functools.cached_property
    def resident_blocks(self) -> int:
        """How many blocks a multiprocessor has room for."""
        threads, shared = self.shape.block_threads, shared_bytes(self.loop, self.shape)
        divides = any(cost.divides(sweep.turn.member.footprint) for sweep in self._common_sweeps)
        registers = max(self.registers * 6 // 5, self.registers + _DIVISION_REGISTERS * divides, _LEAST_REGISTERS)
        return self.target.architecture.resident_blocks(threads, registers, shared)

    @property
    def fits(self) -> bool:
        is_small = self.code_size <= _MOST_INSTRUCTIONS and max(self.shape.extents) <= LONGEST_TILE
        return is_small and self.registers <= _MOST_REGISTERS and self.resident_blocks > 0

    def cover(self, periods: int) -> list[Axis] | None:
        return self.shape.cover(self.loop.box, halos_of(self.loop)[periods])

    def seconds(self, periods: int) -> float:
        """Return the time of a pass of so many periods."""
        if (axes := self.cover(periods)) is None or (self.shape.planes and periods > self.unrolled):
            return math.inf
        rates, blocks, sites = self.target.rates, math.prod(axis.tiles for axis in axes), math.prod(self.shape.extents)
        turns = -(-blocks // self.target.multiprocessors)
        together = min(turns, self.resident_blocks)
        busy = math.sqrt(min(together * self.shape.block_threads / WARP_SIZE / _SATURATING_WARPS, 1))
        at_an_edge = 1 - math.prod(max(axis.tiles - 2, 0) for axis in axes) / blocks
        work = periods * sites * self._work * (1 + _GUARDS * at_an_edge) + _SETUP * self.shape.block_threads
        computing = turns * work * self.target.multiprocessors / (rates.instructions_per_second * busy)
        own, renamed = sets.volume(self.loop.box), self.loop.renamed
        state, loaded = sum(field.type.size for field in renamed), own + _HALO_MISSES * (blocks * sites - own)
        stored = state + sum(field.type.size for field in self.loop.masked)  # a snapshot is stored, or else loaded
        moving = (stored * own + (state + sum(_coefficient_sizes(self.loop))) * loaded) / rates.bytes_per_second
        if self.shape.planes:
            waiting = turns / together * self.shape.planes * _PLANE_SECONDS
            return _PASS_SECONDS + max(computing, moving, waiting) + computing / (together + 1)
        latency = _PASS_SECONDS + _ELEMENT_SECONDS * len(renamed) * math.prod(self.shape.points)
        return latency + max(computing, moving) + min(computing, moving) / together

    @property
    def _common_sweeps(self) -> Iterator[Sweep]:
        return itertools.filterfalse(self.loop.is_rare, self.loop.sweeps)

    @functools.cached_property
    def _work(self) -> float:
        """The instructions of one period at one site. Taking a value from another thread is dearer than arithmetic."""
        total = 0.0
        for sweep in self._common_sweeps:
            words = max((-(-field.type.size // 4) for field in sweep.written), default=1)
            arithmetic = cost.work_of(sweep.turn.member) - len(sweep.reads) - len(sweep.writes)
            shares = (
                abs(step) / size
                for _, shift in sweep.neighbours
                for step, size, threads in zip(shift, self.shape.points, self.shape.threads, strict=True)
                if threads > 1
            )
            total += words * (max(arithmetic, 1) + 2 * sum(min(share, 1) for share in shares))
        return total


@memoized(256)
def _words_handed_on(loop: TimeLoop) -> int:
    """Return the most registers of a site that hold temporaries between two phases."""
    used = [{each for sweep in phase for each, _ in sweep.neighbours} for phase in loop.phases]
    made = [{each for sweep in phase for each in sweep.written if not loop.is_rare(sweep)} for phase in loop.phases]
    alive = (loop.temporaries & set().union(*made[:k]) & set().union(*used[k:]) for k in range(len(used)))
    return max(sum(-(-field.type.size // 4) for field in fields) for fields in alive)


@memoized(256)
def _coefficient_sizes(loop: TimeLoop) -> list[int]:
    """Return the bytes of each value that a site reads from an array that the loop does not write."""
    reads = (each for sweep in loop.sweeps if not loop.is_rare(sweep) for each in sweep.in_memory if each.reads)
    varying = (each for each in reads if each.offset is not None and not each.offset.is_cst())
    return list({(each.buffer, each.span): each.pattern.site.size for each in varying if each.pattern}.values())


def shapes_for(loop: TimeLoop, target: Target) -> list[TileCost]:
    """Return the shapes that fit. A thread's row is as wide as its widest accesses."""
    width = min(target.vector_bytes // max(field.type.size for field in loop.fields), 4)
    lengths = [each for each in (16, 8, 4, 2, 1) if each <= width * _MOST_VECTORS[loop.rank]]
    tiles = [
        TileCost(loop, TileShape((*rows, length), (*warps, WARP_SIZE)), target)
        for (rows, warps), length in itertools.product(_ROWS_AND_WARPS[loop.rank], lengths)
    ]
    tiles += [
        TileCost(loop, TileShape((1, rows, width), (1, warps, WARP_SIZE), planes), target, unrolled + 1)
        for (rows, warps), planes in itertools.product(_STREAMING_ROWS_AND_WARPS, _PLANES * (loop.rank == 3))
        for unrolled in range(_MOST_UNROLLED)
    ]
    return [tile for tile in tiles if tile.fits]
