"""Plans as the forwarder reads them. plans.c has the layouts.

The forwarder holds entries with real addresses. It first moves their bytes onto the tape that a queue would have had,
and from there on the executor matches and packs as it does for a queue.
"""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence

from kfuse.backends.device import Call
from kfuse.executor import tables
from kfuse.executor.tables import Move
from kfuse.interop.driver.commands import Held, Piece
from kfuse.interop.driver.device import FusedCode
from kfuse.interop.driver.messages import ENTRY_HEAD, FIRST_KERNEL, WORD, words
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.memory.views import View
from kfuse.scheduler.plans.loaded import LoadedPlan, arguments_of
from kfuse.scheduler.plans.ready import ReadyPlan

_USE = struct.Struct("<4I")
_BOUNDED, _FORWARDS, _BOTH_WAYS = range(3)
_FUSED, _AS_WRITTEN, _MARK = range(3)
_NO_CALL = tables.call(0, [0] * 6, 0, False, range(0))


def plan_tables(piece: Piece, plan: ReadyPlan) -> bytes:
    """Return a plan's message, after its number and its context's."""
    layout, is_general = plan.layout, plan.key.facts != piece.part.key.facts
    moves, (uses, signs) = list(_discard_moves(piece, plan)), _uses(plan)
    conditions = layout.conditions(plan.answer) + signs
    for (source, held, command), start in zip(_commands(piece.entries), layout.starts, strict=False):
        moves += _record_moves(held, command, source + ENTRY_HEAD, start)
        signature = command.config.signature
        for k in signature.nulls:  # a queue has another launch configuration for those
            conditions += tables.equals(start + signature.fields[k][0], bytes(WORD))
    head = words(piece.length, len(piece.entries), is_general, layout.size, len(uses))
    shapes = (held.seen.entry.shape.encode() for held in piece.entries)
    return b"".join([head, *shapes, *uses, tables.table_of(moves), tables.key(layout.size, conditions)])


def way_tables(piece: Piece, loaded: LoadedPlan, number_of: Callable[[Call], int]) -> bytes:
    """Return a way's message, after its number. `number_of` gives that of a fused kernel's function."""
    sources = [source for source, _, _ in _commands(piece.entries)]
    fused = [kernel for kernel in loaded.kernels if isinstance(kernel.call.executable, FusedCode)]
    size, moves = arguments_of((kernel, 0) for kernel in fused)
    items, start = [], 0
    for segment in loaded.segments:
        for call, _, _, report in segment.kernels:
            if isinstance(call.executable, FusedCode):
                arguments, start = range(start, start + call.argument_bytes), start + call.argument_bytes
                row = tables.call(0, (*call.grid, *call.block), call.shared_bytes, False, arguments)
                items.append(words(_FUSED, number_of(call)) + row)
            else:
                items.append(words(_AS_WRITTEN, sources[report.members[0]]) + _NO_CALL)
        items.append(words(_MARK, 0) + _NO_CALL)
    return b"".join([words(loaded.submission.scratch_bytes, size, len(items)), *items, tables.table_of(moves)])


def _uses(plan: ReadyPlan) -> tuple[list[bytes], list[bytes]]:
    """Return the addresses of the tape, and the conditions that their directions rest on. A discard is a write."""
    key, layout, flags, conditions = plan.key, plan.layout, [], list[bytes]()
    inputs = (
        (each, start, k)
        for each, start in zip(key.configs, layout.starts, strict=False)
        for k in each.signature.addresses
    )
    for (config, start, k), buffer in zip(inputs, key.buffers, strict=True):
        traits, direction = config.launcher.traits, _BOUNDED
        if buffer in plan.answer.unbounded:
            direction = _FORWARDS if k in traits.forward else _BOTH_WAYS
            fields = (config.signature.fields[index] for index in sorted(traits.forward.get(k, ())))
            conditions += (tables.is_natural(start + at, size) for at, size in fields)
        flags.append((traits.roams or k in traits.written, direction))
    flags += [(True, _BOUNDED)] * len(key.discards)
    return [_USE.pack(*place, *own) for place, own in zip(layout.places, flags, strict=True)], conditions


def _starts(entries: Sequence[Held]) -> Iterator[tuple[int, Held]]:
    starts = itertools.accumulate((ENTRY_HEAD + held.size for held in entries), initial=0)
    return zip(starts, entries, strict=False)


def _commands(entries: Sequence[Held]) -> list[tuple[int, Held, Command]]:
    return [(start, held, held.work) for start, held in _starts(entries) if isinstance(held.work, Command)]


def _constant(start: int, data: bytes) -> Iterator[Move]:
    for at, (value,) in zip(itertools.count(start, WORD), struct.iter_unpack("<q", data)):
        yield Move(tables.CONSTANT, at, WORD, value=value)


def _record_moves(held: Held, command: Command, source: int, start: int) -> Iterator[Move]:
    """Only the addresses of a fill or a copy are not in its shape."""
    if held.seen.entry.shape.kernel >= FIRST_KERNEL:
        yield from _constant(start, command.record[:WORD])
        yield Move(tables.BYTES, start + WORD, held.size, (source, 0))
    else:
        yield from _constant(start, command.record)
        yield Move(tables.BYTES, start + WORD, WORD * len(command.allocations), (source, 0))


def _discard_moves(piece: Piece, plan: ReadyPlan) -> Iterator[Move]:
    frees = ((start, held.work) for start, held in _starts(piece.entries) if isinstance(held.work, View))
    sources = {view.start.allocation.state: start + ENTRY_HEAD for start, view in frees}
    for (_, buffer, _, _), (start, head, use) in zip(plan.key.discards, plan.layout.discards, strict=True):
        yield from _constant(start, head)
        yield Move(tables.BYTES, use.place[0], WORD, (sources[piece.part.allocations[buffer]], 0))
