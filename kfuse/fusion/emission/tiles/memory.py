"""Loads a tile's fields, and stores its core.

A renamed field is read from one copy and written to the other, but only at the sites that the loop writes. Any other
site is always read where the program keeps it, and is never stored.

A site that a mask spares may be another stream's to write. So the pass that takes a masked field from the program also
saves a *snapshot* of it, and the pass that brings it home stores only what differs from that.
"""

import math
from collections.abc import Callable, Sequence

import islpy as isl

from kfuse.fusion.emission.indexing import Evaluator
from kfuse.fusion.emission.tiles.registers import chunks, join, split
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT, Blank, KernelWriter
from kfuse.fusion.isl import sets
from kfuse.fusion.time_loop import Field, TimeLoop
from kfuse.ir.builder import Builder
from kfuse.ir.model import Parameter
from kfuse.ir.types import GLOBAL, I1, I32, I64, PTR, VOID, Int, Pointer, Type
from kfuse.ir.values import FALSE, TRUE, Value, integer, zero

SOURCE, TARGET, SNAPSHOT = "source", "target", "snapshot"
Site = Sequence[Value]


class FieldMemory:
    """One field, for tiles whose sites lie in `context`. If they may wrap round, each site is moved by itself."""

    def __init__(self, writer: KernelWriter, loop: TimeLoop, field: Field, context: isl.Set, *, wraps: bool) -> None:
        self._writer, self._builder, self._field, self._context = writer, writer.builder, field, context
        self._is_renamed, written, live = field in loop.renamed, loop.written[field], loop.live_in[field]
        self._is_dense = not wraps and field.strides[-1] == field.type.size
        self._is_live = not live.is_disjoint(context)
        self._is_written = self._test_of(written)
        self._touched, self._reached = field.span(live.union(written)), field.span(context)

    def load(self, row: Sequence[Site], role: str = SOURCE) -> list[Value]:
        """Return the values at a thread's row of sites."""
        builder, field = self._builder, self._field
        if not self._is_live:
            return [zero(field.type)] * len(row)
        home = self._writer.pointer(field.buffer)
        source = self._copy(role) if self._is_renamed else home
        if self._is_dense and not self._is_written:
            parts = (builder.load(of, self._address(source, row[first])) for first, of in self._chunks(len(row)))
            return [value for part in parts for value in split(builder, part)]
        values = []
        for site in row:
            builder.store(zero(field.type), slot := builder.alloca(field.type))
            is_written = self._is_written(site) if self._is_written else TRUE
            with builder.when(TRUE if self._is_renamed else builder.binary("xor", is_written, TRUE), "load"):
                address = self._nearest_address(builder.select(is_written, source, home), site)
                builder.store(builder.load(field.type, address), slot)
            values.append(builder.load(field.type, slot))
        return values

    def prefetch(self, site: Site) -> None:
        """Have the cache fetch a renamed field's site."""
        builder = self._builder
        with builder.when(self._is_written(site) if self._is_written else TRUE, "prefetch"):
            address = builder.cast("addrspacecast", self._address(self._copy(SOURCE), site), Pointer(GLOBAL))
            builder.call(VOID, "llvm.nvvm.prefetch.global.L2", address)

    def store(self, row: Sequence[Site], values: list[Value], owned: Sequence[Value], role: str = TARGET) -> None:
        """`owned` says for each site whether it is in the tile's core. Unless the row wraps, all are or none is."""
        builder = self._builder
        target = self._copy(role) if self._is_renamed else self._writer.pointer(self._field.buffer)
        if self._is_dense and not self._is_written:
            with builder.when(owned[0], "store"):
                for first, of in self._chunks(len(row)):
                    builder.store(join(builder, of, values[first:]), self._address(target, row[first]))
        else:
            self._store_each(target, row, values, owned)

    def store_changes(self, row: Sequence[Site], values: list[Value], owned: Sequence[Value], old: list[Value]) -> None:
        """Store those values whose bits are not the `old` ones."""
        builder, bits = self._builder, Int(8 * self._field.type.size)
        pairs = ([builder.cast("bitcast", each, bits) for each in pair] for pair in zip(values, old, strict=True))
        changed = (builder.compare("ne", *pair) for pair in pairs)
        wanted = [builder.binary("and", *both) for both in zip(owned, changed, strict=True)]
        self._store_each(self._copy(TARGET), row, values, wanted)

    def _store_each(self, target: Value, row: Sequence[Site], values: list[Value], wanted: Sequence[Value]) -> None:
        builder = self._builder
        for site, value, is_wanted in zip(row, values, wanted, strict=True):
            is_written = self._is_written(site) if self._is_written else TRUE
            with builder.when(builder.binary("and", is_wanted, is_written), "store"):
                builder.store(value, self._address(target, site))

    def _copy(self, role: str) -> Value:
        return self._writer.parameter(Blank(role, self._field.buffer), PTR, role)

    def _chunks(self, count: int) -> list[tuple[int, Type]]:
        """A thread's row starts at a multiple of its length."""
        field = self._field
        return chunks(
            field, count, math.gcd(BUFFER_ALIGNMENT, field.base, *field.strides[:-1], count * field.type.size)
        )

    def _address(self, pointer: Value, site: Site) -> Value:
        offset = sets.plus(self._field.offset, -self._writer.origin(self._field.buffer))
        return self._builder.offset(pointer, Evaluator(self._builder, site, self._context).value(offset))

    def _nearest_address(self, pointer: Value, site: Site) -> Value:
        """Whatever lies between bytes that the loop touches can be read. Any other site gets the nearest of those."""
        builder, (first, last), (lowest, highest) = self._builder, self._touched, self._reached
        of = I32 if max(highest, last) - min(lowest, first) < 2**31 else I64
        distance = Evaluator(builder, site, self._context).value(sets.plus(self._field.offset, -first))
        distance = builder.resize(distance, of)
        if lowest < first:
            distance = builder.call(of, f"llvm.smax.{of}", distance, integer(of, 0))
        if highest > last:
            distance = builder.call(of, f"llvm.smin.{of}", distance, integer(of, last - first))
        start = builder.offset(pointer, first - self._writer.origin(self._field.buffer))
        return builder.offset(start, builder.resize(distance, I64))

    def _test_of(self, sites: isl.Set) -> Callable[[Site], Value] | None:
        """Return what tests a site, or None if every one passes. isl writes the test once, as a function."""
        if self._context.is_subset(sites):
            return None
        function = self._writer.helper("holds", I1)
        function.parameters = [Parameter(I64, f"site{axis}") for axis in range(sets.rank_of(sites))]
        builder, is_never = Builder(function), sites.is_disjoint(self._context)
        coordinates = [each.value for each in function.parameters]
        builder.ret(FALSE if is_never else Evaluator(builder, coordinates, self._context).holds(sites))
        return lambda site: self._builder.call(I1, function.name, *site)
