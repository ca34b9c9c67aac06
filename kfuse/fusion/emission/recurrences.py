"""Writes a run of launches as a loop in each of their threads. A table among the arguments has each round's scalars."""

import math
from collections.abc import Sequence

from kfuse.fusion.analysis.effects import thread_id
from kfuse.fusion.emission.indexing import unflatten
from kfuse.fusion.emission.scalars import ScalarTable
from kfuse.fusion.emission.writer import FusedKernel, KernelWriter
from kfuse.fusion.members import Member
from kfuse.ir import edit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Instruction
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import I32
from kfuse.ir.values import Local, Value, integer


def emit_recurrence(members: Sequence[Member], periods: int) -> FusedKernel:
    """Return the kernel, with `TABLE` among its arguments. The members must have one grid and block."""
    writer, launch = KernelWriter(members), members[0].launch
    builder, table, ids = writer.builder, ScalarTable(writer, members, (), periods), dict[tuple[str, int], Value]()
    for register, shape in (("tid", launch.block), ("ctaid", launch.grid)):
        box = [(0, extent - 1) for extent in reversed(shape)]
        for axis, value in enumerate(reversed(unflatten(writer, writer.register(register), math.prod(shape), box))):
            ids[register, axis], ids[f"n{register}", axis] = builder.resize(value, I32), integer(I32, shape[axis])

    def with_free_ids(_builder: Builder, instruction: Instruction) -> Value | None:
        instruction.invariant = False  # it was true of one launch only
        return Local(I32, f"kfuse.{read[0]}.{read[1]}") if (read := thread_id(instruction)) else None

    with builder.loop(integer(I32, 0), integer(I32, periods), "period") as period:
        for stage, member in enumerate(members):
            rewrite(body := writer.body(member, {}), with_free_ids)
            given = {f"kfuse.{register}.{axis}": value for (register, axis), value in ids.items()}
            given |= {each.name: table.input(period, stage, index) for index, each in enumerate(body.parameters)}
            edit.splice(builder, body, lambda value, given=given: given[value.name], "round")  # type: ignore[misc]
    return writer.draft(math.prod(launch.grid), math.prod(launch.block), 0, ()).finish()
