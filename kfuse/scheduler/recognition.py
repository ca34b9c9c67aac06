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
from kfuse.scheduler.memory import KEPT, Allocation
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
    checked: dict[tuple[int, int], str] = {}

    def points_to(pointer: str, buffer: int, offset: int) -> str:
        """An array that is passed again brings the same object, which is the quickest to tell."""
        full = f"{pointer}.offset - b{buffer} == {offset}"
        if pointer != firsts[buffer]:
            full += f" and {pointer}.allocation is a{buffer}"
        first = checked.setdefault((buffer, offset), pointer)
        return full if first == pointer else f"({pointer} is {first} or {full})"

    for k, (buffer, offset) in enumerate(zip(snapshot.buffers, snapshot.offsets, strict=True)):
        checks.append(points_to(f"p{k}", buffer, offset))
    for k, (position, buffer, offset, extents, strides, itemsize) in enumerate(snapshot.discards):
        names |= {f"EXTENTS{k}": extents, f"STRIDES{k}": strides}
        checks.append(f"at{k} == {position} and v{k}.shape == EXTENTS{k} and v{k}.strides == STRIDES{k}")
        checks.append(f"v{k}.dtype.itemsize == {itemsize} and {points_to(f'v{k}.start', buffer, offset)}")
    allocations = "".join(f"a{k}, " for k in buffers)
    checks.append(f"len({{{allocations}}}) == {len(buffers)}")
    checks += [_fate_test(f"a{k}", fate) for k, fate in enumerate(snapshot.fates)]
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


def _fate_test(allocation: str, fate: int) -> str:
    """Most arrays are simply alive, which takes no call to tell. A merged allocation is exposed."""
    full = f"{allocation}.fate() == {fate}"
    return f"(not {allocation}.exposed and {allocation}._claim() is not None or {full})" if fate == KEPT else full
