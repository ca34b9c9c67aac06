"""Finds code that looks like copies of one loop body. These are guesses, made without isl: `rerolling` proves them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kfuse.fusion.analysis.effects import Effect, effect_of
from kfuse.fusion.analysis.summary import Code
from kfuse.ir.cfg import ControlFlow, Loop
from kfuse.ir.model import MEMORY, Instruction
from kfuse.ir.values import Value

_MOST_REMAINDER_BLOCKS = 8


def is_event(instruction: Instruction) -> bool:
    """Whether it matters when, and how often, an instruction runs."""
    return instruction.opcode in MEMORY or instruction.opcode == "alloca" or effect_of(instruction) is not Effect.NONE


@dataclass(eq=False)
class Copy:
    """One copy of the body: a run of a block's memory accesses."""

    code: Code
    label: str
    accesses: Sequence[Instruction]
    _shapes: dict[Instruction, int | None] = field(default_factory=dict)

    def shape(self, value: Value) -> int | None:
        """Return a hash of how a value derives from this copy's accesses, or None if it does not."""
        source = self.code.integers.source(value)
        if source is None or source.opcode == "phi" or self.code.flow.home[source] != self.label:
            return None
        if is_event(source):
            return self.accesses.index(source) + 1 if source in self.accesses else None
        if source not in self._shapes:
            shapes = sorted(filter(None, map(self.shape, source.operands)))
            self._shapes[source] = hash((source.opcode, source.callee, *shapes)) if shapes else None
        return self._shapes[source]


@dataclass(frozen=True)
class Region:
    """The blocks between `start` and `end`. They are entered only from `start`, and have no events but the copies'."""

    start: str
    blocks: tuple[str, ...]
    """In an order in which any thread meets them, with each loop's blocks together."""
    end: str
    main: Loop
    copies: tuple[Copy, ...]


def find_regions(code: Code) -> Iterator[Region]:
    """Yield each innermost loop whose accesses repeat, with what may be its remainder. The likeliest come first."""
    flow = code.flow
    events = {label: list(filter(is_event, flow.blocks[label].instructions)) for label in flow.order}
    outer = {loop.parent for loop in flow.loops.values()}
    for loop in (loop for loop in flow.loops.values() if loop not in outer):
        order = _execution_order(flow, loop.parent)
        busy = [label for label in order if events[label]]
        inside = [label for label in busy if label in loop.blocks]
        kinds = [_kind(code, each) for label in inside for each in events[label]]
        for period in range(1, len(kinds) // 2 + 1):
            alike = {label for label in busy if _repeats(code, events[label], kinds[:period])}
            if None in kinds or not alike.issuperset(inside):
                continue
            for labels in _with_remainders(busy, inside, alike):
                copies = tuple(
                    Copy(code, label, events[label][first : first + period])
                    for label in labels
                    for first in range(0, len(events[label]), period)
                )
                region = _enclose(flow, order, loop, copies)
                if region and labels == [label for label in region.blocks if events[label]]:
                    yield region


def _kind(code: Code, event: Instruction) -> object:
    """Return what two accesses must share to be copies of each other, or None for any other event."""
    if event.opcode not in MEMORY:
        return None
    address = event.address
    source = code.integers.source(address)
    root = source.operands[0] if source and source.opcode == "getelementptr" else address
    return event.opcode, event.accessed_type, root


def _repeats(code: Code, events: list[Instruction], pattern: list[object]) -> bool:
    return [_kind(code, each) for each in events] == pattern * (len(events) // len(pattern))


def _execution_order(flow: ControlFlow, parent: Loop | None) -> list[str]:
    depth = parent.depth if parent else 0
    rank = {label: position for position, label in enumerate(flow.order)}

    def place(label: str) -> int:
        nest = flow.nest(label)
        return rank[nest[depth].header if len(nest) > depth else label]

    return sorted((label for label in flow.order if parent is None or label in parent.blocks), key=place)


def _with_remainders(busy: list[str], inside: list[str], alike: set[str]) -> Iterator[list[str]]:
    """Yield the loop's blocks with some of their neighbours on one side, the most first."""
    first, stop = busy.index(inside[0]), busy.index(inside[-1]) + 1
    for count in range(_MOST_REMAINDER_BLOCKS, 0, -1):
        for labels in (busy[max(first - count, 0) : stop], busy[first : stop + count]):
            if len(labels) == len(inside) + count and alike.issuperset(labels):
                yield labels
    yield inside


def _enclose(flow: ControlFlow, order: list[str], main: Loop, copies: tuple[Copy, ...]) -> Region | None:
    """Return the smallest region with one way in and one way out that holds the copies."""
    labels = {copy.label for copy in copies}
    level = [label for label in order if flow.loop_of(label) is main.parent]
    start = next((x for x in reversed(level) if all(x in flow.dominators(label) for label in labels)), None)
    later = (label for label in order[order.index(copies[-1].label) + 1 :] if label in level)
    end = start and next((label for label in later if flow.always_reaches(start, {label}, ())), None)
    if start is None or end is None:
        return None
    reached = {start}
    for label in order[order.index(start) : order.index(end)]:
        if label in reached:
            reached.update(flow.graph.successors(label))
    blocks = tuple(label for label in order if label in reached and label not in (start, end))
    is_closed = all(start in flow.dominators(x) and len(flow.nest(x)) <= main.depth for x in blocks)
    return Region(start, blocks, end, main, copies) if is_closed else None
