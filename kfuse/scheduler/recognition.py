"""The quick way from a repeated block to its plan: a function written for one snapshot.

It asks whether `take_snapshots` would give that snapshot again, in straight code and without building or hashing it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from kfuse.fusion.bounds import Written
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT
from kfuse.scheduler.commands import ADDRESS, Pending
from kfuse.scheduler.memory import Allocation
from kfuse.scheduler.snapshots import Snapshot

Recognizer = Callable[[Pending], tuple[list[Allocation], list[int]] | None]
"""Returns each buffer's allocation and the place that its offsets count from, or None for any other batch."""

_TEMPLATE = """
def recognize(pending):
    try:
        [{commands}] = pending.commands
        [{discards}] = pending.discards
    except ValueError:
        return None
    {buffers}
    if {checks}:
        return [{allocations}], [{bases}]
"""


def recognizer_for(snapshot: Snapshot, written: Iterable[Written]) -> Recognizer:
    """The snapshot is that of a whole batch, which fuses and is not replayed. What is `written` must fit."""
    numbers, buffers = itertools.count(), range(len(snapshot.fates))
    pointers = [[f"p{next(numbers)}" for fact in facts if fact is ADDRESS] for facts in snapshot.facts]
    firsts = [f"p{snapshot.buffers.index(k)}" for k in buffers]
    names: dict[str, Any] = {"ORDERINGS": list(snapshot.orderings)}
    checks = ["pending.orderings == ORDERINGS"]
    for k, (shape, facts) in enumerate(zip(snapshot.shapes, snapshot.facts, strict=True)):
        names |= {f"S{k}": shape, f"F{k}": facts}
        checks.append(f"s{k} is S{k} and f{k} == F{k}")
    for k, (buffer, offset) in enumerate(zip(snapshot.buffers, snapshot.offsets, strict=True)):
        checks.append(_points_to(f"p{k}", buffer, offset))
    for k, (position, buffer, offset, *layout) in enumerate(snapshot.discards):
        names[f"D{k}"] = position, *layout
        checks.append(f"(at{k}, v{k}.shape, v{k}.strides, v{k}.dtype.itemsize) == D{k}")
        checks.append(_points_to(f"v{k}.start", buffer, offset))
    allocations = "".join(f"a{k}, " for k in buffers)
    checks.append(f"len({{{allocations}}}) == {len(buffers)}")
    checks += [f"a{k}.fate() == {fate}" for k, fate in enumerate(snapshot.fates)]
    checks += [f"{-start} <= b{k} <= a{k}.nbytes - {stop}" for k, start, stop in written]
    source = _TEMPLATE.format(
        commands=", ".join(f"(s{k}, f{k}, [{', '.join(own)}], _)" for k, own in enumerate(pointers)),
        discards=", ".join(f"(at{k}, v{k})" for k in range(len(snapshot.discards))),
        buffers="; ".join(
            f"a{k} = {first}.allocation; b{k} = {first}.offset & {-BUFFER_ALIGNMENT}" for k, first in enumerate(firsts)
        ),
        checks=" and ".join(checks),
        allocations=allocations,
        bases=", ".join(f"b{k}" for k in buffers),
    )
    exec(source, names)
    recognizer: Recognizer = names["recognize"]
    return recognizer


def _points_to(pointer: str, buffer: int, offset: int) -> str:
    return f"{pointer}.allocation is a{buffer} and {pointer}.offset - b{buffer} == {offset}"
