"""Cuts a command graph into groups whose members each run once.

Each launch, in program order, tries to merge with the groups whose results it reads. Its other neighbours (those that
read what it reads, or whose arrays it overwrites) come a few launches later, since joining them early could part it
from the readers of its own results, and send a temporary through memory. So do producers that are slight, and
those whose results a stencil reads, which cross threads anyway.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import math

from kfuse.fusion.accesses import BufferAccess, accesses_of, spanned_bytes
from kfuse.fusion.analysis.summary import Freedom, summary_of
from kfuse.fusion.group import Group
from kfuse.fusion.launch import Buffer, Launch
from kfuse.fusion.numbering import NO_BUFFERS
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.fusion.schedule import work
from kfuse.fusion.schedule.growth import EMPTY, Rejection, extend, extend_gathering, on_its_blocks, why_unplaceable
from kfuse.fusion.schedule.prologues import is_left_to_a_prologue
from kfuse.fusion.schedule.unit import Node, Unit

_MOST_NEIGHBOURS = 16
_DELAY = 32  # launches, before the neighbours that are not producers have their turn
_LEAST_SHARED = 1 / 8  # of the bytes that a launch touches
_SLIGHT = 64  # times fewer threads
_MOST_REPLACED = 16  # placing a larger group anew, for each launch that fails to join it, would be quadratic
_MOST_TWINS = 4  # more independent launches of one kernel are better served by one copy of its code
_CONFLICTS = (Reason.CROSS_THREAD_READ, Reason.CROSS_THREAD_WRITE, Reason.NO_PLACEMENT)


def partition(unit: Unit) -> None:
    """Build the graph of kernels from that of the launches, and note each merge that was refused on the way."""
    partitioner = _Partitioner(unit)
    for position in sorted(unit.commands):
        if (loop := unit.loops.get(position)) is None:
            partitioner.add(position, sorted(unit.commands.predecessors(position)))
        elif position == loop.positions[0]:
            unit.graph.add(loop, unit.predecessors_of(loop))
    partitioner.catch_up(0)
    partitioner.gather_corners()


class _Partitioner:
    def __init__(self, unit: Unit) -> None:
        self._launches, self._target, self._work = unit.launches, unit.target, unit.work
        self._unit, self._graph, self._refusals = unit, unit.graph, unit.refusals
        self._last_reader: dict[Buffer, int] = {}
        self._delayed: collections.deque[tuple[int, list[int]]] = collections.deque()
        self._refused: set[tuple[Node, Node]] = set()
        self._extend = extend
        self._reads: dict[Buffer | None, list[tuple[int, BufferAccess]]] = collections.defaultdict(list)
        for position, launch in enumerate(self._launches):
            for access in (each for each in accesses_of(launch) if each.reads and each.offset is not None):
                self._reads[access.buffer].append((position, access))

    def add(self, position: int, predecessors: list[int]) -> None:
        self._graph.add(Node((position,)), predecessors)
        inputs = [access.buffer for access in accesses_of(self._launches[position]) if access.reads and access.buffer]
        readers = sorted({self._last_reader[buffer] for buffer in inputs if buffer in self._last_reader})
        siblings = [reader for reader in readers if self._gains_from(reader, position)]
        self._last_reader |= dict.fromkeys(inputs, position)

        nearest = predecessors[-_MOST_NEIGHBOURS:]
        producers = [each for each in nearest if self._feeds(each, position) and not self._is_slight(each, position)]
        if any(self._feeds_a_stencil(each, position) for each in producers) and self._makes_temporaries(position):
            producers = [each for each in producers if not self._feeds_a_stencil(each, position)]
        self._merge_with(position, producers)
        self._delayed.append((position, [*siblings, *(each for each in nearest if each not in producers)]))
        self.catch_up(_DELAY)

    def catch_up(self, delay: int) -> None:
        """Let all but the last `delay` launches merge with their other neighbours."""
        while len(self._delayed) > delay:
            self._merge_with(*self._delayed.popleft())

    def gather_corners(self) -> None:
        """Try again where threads conflict. This comes last, since little else can join cells that were gathered."""
        self._extend = extend_gathering
        for refusal in (each for each in self._refusals if each.reason in _CONFLICTS):
            old, new = self._graph.node_of[refusal.first], self._graph.node_of[refusal.second]
            if old is not new:
                self._merge(old, new, (refusal.first, refusal.second))

    def _merge_with(self, position: int, neighbours: list[int]) -> None:
        for neighbour in reversed(neighbours[-_MOST_NEIGHBOURS:]):
            nodes = self._graph.node_of[neighbour], self._graph.node_of[position]
            is_open = nodes[0] is not nodes[1] and nodes not in self._refused
            if is_open and (refusal := self._merge(*nodes, (neighbour, position))):
                self._refusals.append(refusal)
                self._refused.add(nodes)

    def _feeds(self, earlier: int, later: int) -> bool:
        writes = [access for access in accesses_of(self._launches[earlier]) if access.writes]
        return any(each.reads and any(map(each.may_overlap, writes)) for each in accesses_of(self._launches[later]))

    def _is_slight(self, producer: int, reader: int) -> bool:
        """Whether a producer has so few threads, as for an edge, that joining it would save only a launch."""
        own, theirs = (math.prod(self._launches[k].grid + self._launches[k].block) for k in (producer, reader))
        return own * _SLIGHT < theirs

    def _feeds_a_stencil(self, producer: int, reader: int) -> bool:
        """Whether a launch near `reader` reads the producer's result shifted, as array expressions spell stencils."""
        for write in accesses_of(self._launches[producer]):
            reads = self._reads[write.buffer] if write.writes and write.offset is not None else []
            ends = (bisect.bisect(reads, end, key=lambda each: each[0]) for end in (producer, reader + _DELAY))
            if any(_is_shifted(read, write) for position, read in reads[slice(*ends)][:_DELAY] if position != reader):
                return True
        return False

    def _makes_temporaries(self, position: int) -> bool:
        everywhere, writes = range(len(self._launches)), (x for x in accesses_of(self._launches[position]) if x.writes)
        return all(self._unit.liveness.is_dead(position, write, everywhere) for write in writes)

    def _gains_from(self, reader: int, position: int) -> bool:
        """Whether a launch shares enough of its reading with an earlier one."""
        launch = self._launches[position]
        twins = sum(self._launches[each].kernel is launch.kernel for each in self._graph.node_of[reader].positions)
        own, theirs = ([t for t in accesses_of(self._launches[k]) if t.offset is not None] for k in (position, reader))
        shared = spanned_bytes(access for access in own if any(access.may_overlap(other) for other in theirs))
        return twins < _MOST_TWINS and shared > _LEAST_SHARED * spanned_bytes(own)

    def _merge(self, old: Node, new: Node, pair: tuple[int, int]) -> Refusal | None:
        """Contract two nodes, or return why not. `pair` are the launches that a refusal names if it knows no better."""
        for position in pair:
            if objection := why_unplaceable(self._launches[position], self._target):
                return Refusal(*pair, *objection)
        if old.passes or new.passes:
            return Refusal(*pair, Reason.NO_PLACEMENT, "one of them runs in a fused loop")
        if between := self._graph.node_between((old, new)):
            detail = f"a launch of {self._launches[between.positions[0]].kernel.name} must run between them"
            return Refusal(*pair, Reason.CYCLE, detail)
        if self._steps_to_compile(together := old.positions + new.positions) > self._work.steps_per_kernel:
            return Refusal(*pair, *self._work.objection(f"compiling {len(together)} launches as one kernel"))

        receiver, guest = sorted((old, new), key=lambda node: (not self._has_blocks(node), -len(node.positions)))
        merged = self._absorb(receiver, guest, pair)
        can_swap = len(receiver.positions) <= _MOST_REPLACED and self._has_blocks(receiver) == self._has_blocks(guest)
        if isinstance(merged, Refusal) and can_swap:
            other_way = self._absorb(guest, receiver, pair)  # the guest's cells may suit both
            merged = other_way if isinstance(other_way, Node) else merged
        if isinstance(merged, Refusal) and merged.reason in _CONFLICTS and not self._has_blocks(receiver):
            merged = self._through_blocks(together, pair) or merged
        if isinstance(merged, Refusal):
            return merged
        if is_left_to_a_prologue(old, new, self._unit):
            return Refusal(*pair, Reason.SLOWER, "one block would do the work of several")
        self._graph.contract((old, new), merged)
        return None

    def _through_blocks(self, positions: tuple[int, ...], pair: tuple[int, int]) -> Node | None:
        """Place maps on the blocks of one of a pair: that with the fewest, whose tiles are the largest."""
        hosts = sorted(pair, key=lambda position: math.prod(self._launches[position].grid))
        for host in hosts if len(positions) <= _MOST_REPLACED and self._feeds(*sorted(pair)) else ():
            numbering = NO_BUFFERS.including([self._launches[host]])
            if group := on_its_blocks(numbering.renumber(self._launches[host])):
                guests = Node(tuple(each for each in sorted(positions) if each != host))
                merged = self._absorb(Node((host,), group, numbering), guests, pair)
                return merged if isinstance(merged, Node) else None
        return None

    def _has_blocks(self, node: Node) -> bool:
        if node.group is not None:
            return bool(node.group.space.threads)
        return summary_of(self._launches[node.positions[0]].kernel).freedom is Freedom.BLOCK

    def _steps_to_compile(self, positions: tuple[int, ...]) -> int:
        return sum(work.steps_to_compile_launch(self._launches[position]) for position in positions)

    def _absorb(self, receiver: Node, guest: Node, pair: tuple[int, int]) -> Node | Refusal:
        """Place the guest's launches one by one on the receiver's cells, each beside one that is there already."""
        group, positions = (receiver.group, list(receiver.positions)) if receiver.group else (EMPTY, [])
        waiting = [*([] if receiver.group else receiver.positions), *guest.positions]
        numbering = receiver.numbering.including(self._launches[position] for position in waiting)
        launches = {position: numbering.renumber(self._launches[position]) for position in waiting}
        while waiting:
            has_choice = positions and len(waiting) > 1
            position = max(waiting, key=lambda each: _closeness(launches[each], group)) if has_choice else waiting[0]
            index = bisect.bisect(positions, position)
            grown = self._extend(group, launches[position], index, self._target, self._work)
            if isinstance(grown, Rejection):
                first, second = sorted(pair if grown.rival is None else (positions[grown.rival], position))
                return Refusal(first, second, *grown.objection)
            group = grown
            positions.insert(index, position)
            waiting.remove(position)
        return Node(tuple(positions), group, numbering)


def _is_shifted(read: BufferAccess, write: BufferAccess) -> bool:
    """Whether it takes nearly the same bytes, from another start."""
    (start, stop), (first, last) = read.span, write.span
    return start != first and max(abs(start - first), abs(stop - last)) <= _LEAST_SHARED * (last - first)


def _closeness(launch: Launch, group: Group) -> int:
    """Return 2 if a launch conflicts with a group, 1 if it only reads the same, and otherwise 0."""
    placed = (access for placement in group.placements for access in placement.member.accesses)
    pairs = itertools.product(accesses_of(launch), placed)
    return max((access.may_overlap(other) + access.may_conflict(other) for access, other in pairs), default=0)
