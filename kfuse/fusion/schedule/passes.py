"""Deals a loop's periods out to passes, and gives each pass its arguments.

Passes read their renamed fields from one copy and write them to the other, in turn. Their number is even, so the last
leaves every array at its own address. Where each period makes a new array, the first pass reads the oldest, and the
others go between scratch and the youngest.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfuse.fusion.emission.scalars import TABLE, columns_of
from kfuse.fusion.emission.tiles.kernel import IS_LAST_PASS, IS_OUTWARD, PERIODS, ZERO, Tiling
from kfuse.fusion.emission.tiles.memory import SNAPSHOT, SOURCE, TARGET
from kfuse.fusion.emission.writer import Argument, Blank, Constant, FusedKernel, KernelWriter, Scalar, Scratch
from kfuse.fusion.halos import halos_of
from kfuse.fusion.launch import Address, Buffer, Launch
from kfuse.fusion.search.periods import Repeat
from kfuse.fusion.time_loop import Field, TimeLoop
from kfuse.ir.types import I32, round_up

_SCRATCH_ALIGNMENT = 256


class Pass(NamedTuple):
    """One launch of a kernel that fusion wrote, and the launches that it stands for."""

    positions: tuple[int, ...]
    kernel: FusedKernel
    steps: int = 1
    """How many steps of a time loop it runs."""


def depths(periods: int, passes: int) -> list[int]:
    """Return the periods of each pass, as evenly as can be."""
    return [periods // passes + (index < periods % passes) for index in range(passes)]


def scratch_bytes_of(loop: TimeLoop) -> int:
    return _lay_out_scratch(loop)[-1]


def _lay_out_scratch(loop: TimeLoop) -> tuple[dict[Buffer, int], dict[Buffer, int], int]:
    """Return the places of the second copies and of the snapshots, and the size of all."""
    copies, middle = _lay_out(loop, loop.renamed, 0)
    return copies, *_lay_out(loop, loop.masked, middle)


def _lay_out(loop: TimeLoop, fields: Sequence[Field], end: int) -> tuple[dict[Buffer, int], int]:
    """Put copies of some fields behind an end. Return where each buffer's offset 0 would lie, and the new end."""
    origins = {}
    for buffer in dict.fromkeys(field.buffer for field in fields):
        spans = [(field.span(loop.written[field]), field.type.size) for field in fields if field.buffer == buffer]
        origins[buffer] = end - (min(first for (first, _), _ in spans) & -_SCRATCH_ALIGNMENT)
        end = round_up(origins[buffer] + max(last + size for (_, last), size in spans), _SCRATCH_ALIGNMENT)
    return origins, end


def passes_of(
    repeat: Repeat, launches: Sequence[Launch], tiling: Tiling, kernel: FusedKernel, count: int
) -> Iterator[Pass]:
    """Yield `count` passes of a tiling's kernel."""
    loop, length = tiling.loop, len(repeat.period)
    origin, (scratch, snapshots, _) = KernelWriter(loop.members).origin, _lay_out_scratch(loop)
    starts = itertools.accumulate(depths(repeat.periods, count), initial=0)
    for index, (first, last) in enumerate(itertools.pairwise(starts)):
        positions = repeat.positions[first * length : last * length]
        axes = tiling.shape.cover(loop.box, halos_of(loop)[last - first])
        assert axes is not None
        numbers = {PERIODS: last - first, IS_LAST_PASS: int(index == count - 1), IS_OUTWARD: 1 - index % 2, ZERO: 0}
        numbers |= {Blank(name, k): value for k, axis in enumerate(axes) for name, value in axis._asdict().items()}
        filled: dict[Blank, list[Argument]] = {blank: [Constant(I32, value)] for blank, value in numbers.items()}
        for buffer, start in scratch.items():
            copies: list[Argument] = [Address(buffer, origin(buffer)), Scratch(start + origin(buffer))]
            source = copies[index % 2] if index else Address(dict(repeat.entering).get(buffer, buffer), origin(buffer))
            filled[Blank(SOURCE, buffer)], filled[Blank(TARGET, buffer)] = [source], [copies[1 - index % 2]]
        filled |= {Blank(SNAPSHOT, buffer): [Scratch(start + origin(buffer))] for buffer, start in snapshots.items()}
        rows = (min(row, last - first - 1) * length for row in range(tiling.most_periods))
        filled[TABLE] = [
            _input(launches, positions[row + stage], input)
            for row in rows
            for stage, input in columns_of(loop.members, loop.moving)
        ]
        arguments = tuple(
            value for each in kernel.arguments for value in (filled[each] if isinstance(each, Blank) else [each])
        )
        eliminated = tuple(
            each._replace(launch=positions[each.launch - length]) for each in kernel.eliminated if index == count - 1
        )
        own = replace(kernel, blocks=math.prod(axis.tiles for axis in axes), arguments=arguments, eliminated=eliminated)
        yield Pass(tuple(positions), own, (last - first) * repeat.steps_in_a_period)


def _input(launches: Sequence[Launch], position: int, index: int) -> Argument:
    return given if isinstance(given := launches[position].inputs[index], Address) else Scalar(position, index)
