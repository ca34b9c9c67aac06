"""Writes the kernel of a group that has the structure of a block kernel."""

from kfuse.fusion.emission.indexing import Indexer, unflatten
from kfuse.fusion.emission.instances import Instance, MemberAccess, instantiate
from kfuse.fusion.emission.phases import crossing_buffers, plan_phases
from kfuse.fusion.emission.regions import Region, RegionWriter
from kfuse.fusion.emission.shared_memory import Tile, plan_tiles
from kfuse.fusion.emission.writer import FusedKernel, KernelWriter
from kfuse.fusion.group import Group
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Buffer
from kfuse.fusion.placement import Placement
from kfuse.fusion.target import Target
from kfuse.ir import edit
from kfuse.ir.model import Block, Instruction
from kfuse.ir.types import I64
from kfuse.ir.values import Value, integer

_TILE_BYTES_PER_THREAD = 256  # leaves a multiprocessor enough threads to keep memory busy
_LEAST_TILE_ROOM = 16 * 1024


def emit_on_blocks(group: Group, dead: frozenset[MemberAccess], target: Target) -> FusedKernel:
    """Write a group on the blocks of its cell space. `dead` are the writes that nobody outside the group reads.

    Legality has assumed a barrier between all members. `plan_phases` keeps those that a conflict needs.
    """
    return _BlockKernel(group, dead, target).write()


class _BlockKernel:
    def __init__(self, group: Group, dead: frozenset[MemberAccess], target: Target) -> None:
        self._group, self._dead, space = group, dead, group.space
        members = [placement.member for placement in group.placements]
        self._phases = plan_phases(group)
        self._writer = KernelWriter(members, crossing_buffers(group))
        self._blocks, self._threads = group.bounds[: space.block_rank], [(0, extent - 1) for extent in space.threads]
        self._all_threads = sets.box([*self._blocks, *self._threads])

        # Registers come first. Only a temporary that they cannot hold is offered a tile.
        self._tiles: dict[Buffer, Tile] = {}
        self._plan_regions()
        in_memory = {use.access.buffer for use in self._stores if use.access.buffer}
        start, room = self._phases.shared_bytes, max(_TILE_BYTES_PER_THREAD * space.block_threads, _LEAST_TILE_ROOM)
        candidates = filter(self._writer.is_tracked, in_memory)
        self._tiles = plan_tiles(group, list(candidates), dead, start, min(start + room, target.shared_bytes))
        if self._tiles:
            self._plan_regions()

    def _is_promotable(self, buffer: Buffer | None) -> bool:
        return self._writer.is_per_thread(buffer) and buffer not in self._tiles

    def _plan_regions(self) -> None:
        placements, rank = self._group.placements, self._group.space.rank - 1
        outside = [(index, each) for index, each in enumerate(placements) if each.inside is None]
        in_loops = {access.buffer for each in placements if each.inside for access in each.member.accesses}
        instances = instantiate(outside, [[*sets.identity(rank), sets.constant(rank, 0)]], self._all_threads)
        self._outer = Region(instances, self._dead, lambda each: self._is_promotable(each) and each not in in_loops)
        loop_owners = dict.fromkeys(each.inside for each in placements if each.inside)
        self._loops = {placements.index(each): self._loop_region(each) for each in loop_owners}
        in_regions = (self._outer, *self._loops.values())
        self._stores = [use for region in in_regions for use in region.traffic if use.site.writes]

    def _loop_region(self, owner: Placement) -> Region:
        """Return the members at the top of a loop. What only they and the loop's reads touch can stay in registers."""
        group, iteration = self._group, owner.iteration
        assert iteration is not None
        cell = sets.identity(group.space.rank)
        guests = [(index, each) for index, each in enumerate(group.placements) if each.inside is owner]
        looping = Instance(group.placements.index(owner), iteration, sets.stack(cell), iteration.cells)
        written = {access.buffer for _, guest in guests for access in guest.member.accesses if access.writes}
        written -= {access.buffer for access in owner.member.accesses if access.writes}
        reads = [
            use
            for use in looping.uses
            if use.access.buffer in written
            and use.access.pattern
            and use.access.pattern.loops == iteration.member.split
        ]
        seen = {use.site for use in reads}
        others = (each for each in group.placements if each.inside is not owner)
        elsewhere = {
            access.buffer
            for each in others
            for access in each.member.accesses
            if not (each is owner and access.pattern and access.pattern.site in seen)
        }
        dead = {key for key in self._dead if key[1].buffer not in elsewhere}
        return Region(instantiate(guests, [cell], iteration.cells), dead, self._is_promotable, later_reads=reads)

    def write(self) -> FusedKernel:
        writer, builder = self._writer, self._writer.builder
        coordinates = unflatten(writer, writer.register("ctaid"), sets.volume(self._blocks), self._blocks)
        coordinates += unflatten(writer, writer.register("tid"), sets.volume(self._threads), self._threads)
        indexer, outer = Indexer(writer, coordinates, self._all_threads), RegionWriter(self._outer, writer, self._tiles)
        barriers = sorted(self._phases.barriers)
        for run in outer.runs(indexer):
            for instance in run:
                while barriers and barriers[0] <= instance.index:
                    writer.barrier()
                    barriers.pop(0)
                with builder.when(indexer.holds(instance.active), "active"):
                    self._write_instance(instance, outer, indexer)

        in_memory = {use.key for use in self._stores if use.access.buffer not in self._tiles}
        shared_bytes = max([self._phases.shared_bytes, *(tile.start + tile.size for tile in self._tiles.values())])
        blocks, block_threads = sets.volume(self._blocks), sets.volume(self._threads)
        return writer.draft(blocks, block_threads, shared_bytes, self._dead - in_memory).finish()

    def _write_instance(self, instance: Instance, outer: RegionWriter, indexer: Indexer) -> None:
        body = outer.body(instance, indexer, self._phases.variables[instance.index])
        if (region := self._loops.get(instance.index)) is None:
            body.emit()
            return
        inner = RegionWriter(region, self._writer, self._tiles)
        for use in region.uses:
            if use.instance.index == instance.index:
                inner.serve(use, body)
        iteration = self._group.placements[instance.index].iteration
        assert iteration is not None
        (loop,), blocks = iteration.member.split, body.emit()
        header = blocks[loop.header]
        step = self._count_iterations(header, blocks[loop.latches[0]])
        with edit.before(self._writer.builder, header, header.instructions[len(header.phis)]):
            inner.write(Indexer(self._writer, [*indexer.coordinates, step], iteration.cells))

    def _count_iterations(self, header: Block, latch: Block) -> Value:
        builder = self._writer.builder
        sources = [
            each for each in builder.function.blocks if each.is_terminated and header.label in each.terminator.labels
        ]
        counter = Instruction("phi", I64, builder.fresh("step"), labels=[each.label for each in sources])
        with edit.before(builder, latch, latch.terminator):
            following = builder.binary("add", counter.result, 1, "nsw")
        counter.operands = [following if each is latch else integer(I64, 0) for each in sources]
        header.instructions.insert(0, counter)
        return counter.result
