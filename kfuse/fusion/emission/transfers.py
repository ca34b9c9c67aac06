"""Moves windows between memory and registers, in the widest accesses that are proved aligned."""

import math
from collections.abc import Collection, Iterator

from kfuse.fusion.emission.indexing import Indexer
from kfuse.fusion.emission.windows import Window
from kfuse.fusion.emission.writer import BUFFER_ALIGNMENT, KernelWriter
from kfuse.fusion.isl import sets
from kfuse.ir.types import I8, I32, Array, Int, Type, Vector, scalar_type
from kfuse.ir.values import Value, undefined


class Registers:
    """A window's storage: an alloca that is only ever indexed by constants, so that SROA removes it."""

    def __init__(self, window: Window, writer: KernelWriter) -> None:
        self.window, self._builder = window, writer.builder
        self._start = window.start
        self._storage = self._builder.alloca(Array(window.stop - self._start, I8), BUFFER_ALIGNMENT, "window")
        types = {scalar_type(use.site.instruction.accessed_type) for use in window.positions}
        self._word = next(iter(types)) if len(types) == 1 and next(iter(types)).size in (4, 8) else I32

    def at(self, position: int) -> Value:
        return self._builder.offset(self._storage, position - self._start)

    def load(self, indexer: Indexer) -> None:
        builder, is_read_only = self._builder, indexer.writer.is_read_only(self.window.buffer)
        for position, chunk in self._chunks(self.window.loaded):
            value = builder.load(chunk, self._address(position, indexer), invariant=is_read_only)
            words = [builder.extract(value, k) for k in range(chunk.count)] if isinstance(chunk, Vector) else [value]
            for k, word in enumerate(words):
                builder.store(word, self.at(position + k * word.type.size), 1)

    def store(self, indexer: Indexer) -> None:
        builder = self._builder
        for position, chunk in self._chunks(self.window.stored):
            if isinstance(chunk, Vector):
                value: Value = undefined(chunk)
                for k in range(chunk.count):
                    word = builder.load(chunk.element, self.at(position + k * chunk.element.size), 1)
                    value = builder.insert(value, word, k)
            else:
                value = builder.load(chunk, self.at(position), 1)
            builder.store(value, self._address(position, indexer))

    def _address(self, position: int, indexer: Indexer) -> Value:
        return indexer.address(self.window.buffer, sets.plus(self.window.lane, position))

    def _chunks(self, positions: Collection[int]) -> Iterator[tuple[int, Type]]:
        remaining = set(positions)
        while remaining:
            position = min(remaining)
            size = self._alignment(position)
            while not remaining.issuperset(range(position, position + size)):
                size //= 2
            remaining.difference_update(range(position, position + size))
            count = size // self._word.size
            yield position, Vector(count, self._word) if count > 1 else self._word if count else Int(8 * size)

    def _alignment(self, position: int) -> int:
        """Return the better of what the index proves, and what the author's own access at this place relied on."""
        form = self.window.form
        proved = math.gcd(BUFFER_ALIGNMENT, *form.coefficients, form.constant + position) if form else 1
        promised = (
            math.gcd(BUFFER_ALIGNMENT, use.site.instruction.align or 1, position - start)
            for use, start in self.window.positions.items()
            if start <= position < start + use.site.size and use.instance.region.is_subset(use.must)
        )
        return max(proved, max(promised, default=1))
