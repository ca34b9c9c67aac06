"""Unrolls a launch's short loops, so that each of their accesses is at one known place and can stay in a register."""

from collections.abc import Collection

from kfuse.fusion.analysis.footprint import Footprint
from kfuse.ir.builder import Builder
from kfuse.ir.cfg import ControlFlow, Loop
from kfuse.ir.model import Block, Function, Instruction, Module
from kfuse.ir.values import Local, Value

_MOST_TRIPS = 32
_MOST_INSTRUCTIONS = 3000
_MOST_ACCESSES = 160


def unroll_short_loops(footprint: Footprint, keep: Collection[Loop] = ()) -> Footprint:
    """Return the footprint of code that does the same in this launch. It is the same object if nothing was unrolled."""
    accessing = dict.fromkeys(loop for access in footprint.accesses for loop in access.loops if loop not in keep)
    module = unrolled_module(footprint, accessing)
    return (module and footprint.of_variant(module)) or footprint


def dissolve_alternative_loops(footprint: Footprint) -> Footprint:
    """Compilers give each arm of a branch a copy of the loop around it. Without the loops, the arms' stores can be seen
    to be alternatives, and so certain."""
    stores = (each for each in footprint.accesses if each.site.writes and each.offset is not None)
    loops = dict.fromkeys(each.loops[0] for each in stores if len(each.loops) == 1 and each.must.is_empty())
    once = [loop for loop in loops if footprint.evaluation.most_trips(loop) == 1]
    module = unrolled_module(footprint, once) if len(once) > 1 else None
    return (module and footprint.of_variant(module)) or footprint


def unrolled_module(footprint: Footprint, loops: Collection[Loop]) -> Module | None:
    """Return the code with those of `loops` unrolled that are short in this launch, if any is."""
    copies = dict.fromkeys(footprint.code.flow.blocks, 1)
    chosen: dict[Loop, int] = {}
    for loop in sorted(loops, key=lambda loop: -loop.depth):
        trips = footprint.evaluation.most_trips(loop)
        if trips is not None and trips <= _MOST_TRIPS:
            grown = copies | {label: copies[label] * trips for label in loop.blocks}
            if _is_small(footprint, grown):
                copies, chosen[loop] = grown, trips
    if not chosen:
        return None
    module = footprint.code.module.copy()
    for loop, trips in chosen.items():
        _unroll(module.entry, ControlFlow(module.entry).loops[loop.header], trips)
    return module


def _is_small(footprint: Footprint, copies: dict[str, int]) -> bool:
    home = footprint.code.flow.home
    accesses = sum(copies[home[access.site.instruction]] for access in footprint.accesses)
    return accesses <= _MOST_ACCESSES and sum(map(copies.__getitem__, home.values())) <= _MOST_INSTRUCTIONS


def _unroll(function: Function, loop: Loop, trips: int) -> None:
    """Chain `trips` copies of a loop in loop-closed form. Each keeps its exits, and the last cannot go round again."""
    builder = Builder(function)
    body = [block for block in function.blocks if block.label in loop.blocks]
    outside = [block for block in function.blocks if block.label not in loop.blocks]
    defined = [*loop.blocks, *(each.name for block in body for each in block.instructions if each.name)]
    names = [{name: builder.fresh(name) if trip else name for name in sorted(defined)} for trip in range(trips)]
    beyond = Block(builder.fresh("beyond"), [Instruction("unreachable")])

    def renamed(value: Value, trip: int) -> Value:
        return Local(value.type, names[trip].get(value.name, value.name)) if isinstance(value, Local) else value

    def incoming(phi: Instruction, trip: int, *, inside: bool) -> list[tuple[Value, str]]:
        pairs = (pair for pair in zip(phi.operands, phi.labels, strict=True) if (pair[1] in loop.blocks) == inside)
        return [(renamed(value, trip), names[trip].get(label, label)) for value, label in pairs]

    def set_incoming(phi: Instruction, pairs: list[tuple[Value, str]]) -> None:
        phi.operands, phi.labels = [value for value, _ in pairs], [label for _, label in pairs]

    function.blocks = [*outside, beyond]
    for trip in range(trips):
        targets = names[trip] | {loop.header: names[trip + 1][loop.header] if trip + 1 < trips else beyond.label}
        for block in body:
            function.blocks.append(Block(names[trip][block.label]))
            for original in block.instructions:
                function.blocks[-1].instructions.append(copy := original.copy())
                copy.name = copy.name and names[trip][copy.name]
                if copy.opcode != "phi":
                    copy.operands = [renamed(operand, trip) for operand in copy.operands]
                    copy.callee = copy.callee and renamed(copy.callee, trip)
                    copy.labels = [targets.get(label, label) for label in copy.labels]
                elif block.label == loop.header:
                    set_incoming(copy, incoming(original, max(trip - 1, 0), inside=trip > 0))
                else:
                    set_incoming(copy, incoming(original, trip, inside=True))
    for phi in (phi for block in outside for phi in block.phis):
        exits = [pair for trip in range(trips) for pair in incoming(phi, trip, inside=True)]
        set_incoming(phi, incoming(phi, 0, inside=False) + exits)
