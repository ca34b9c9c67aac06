"""The little that launching needs of a kernel's analysis. With this on disk, a known kernel is not analysed again."""

from typing import NamedTuple

from kfuse.cache import Shelf
from kfuse.errors import CompileError
from kfuse.frontends.kernel import Kernel
from kfuse.fusion.analysis.directions import forward_arrays
from kfuse.fusion.analysis.effects import Effect, effect_of
from kfuse.fusion.analysis.origins import ANYWHERE, Origins
from kfuse.fusion.analysis.summary import Freedom, summary_of
from kfuse.fusion.isl import sets
from kfuse.ir.model import MEMORY
from kfuse.ir.types import Int


class Traits(NamedTuple):
    """A kernel's traits. Fields without a description are as in its `Summary`."""

    is_opaque: bool
    constraint: str
    roams: bool
    """Whether it may reach memory through pointers of unknown origin."""
    escaping: frozenset[int]
    index_inputs: frozenset[int]
    store_indices: frozenset[int]
    """Those of them that a store's address is computed from."""
    tested_pointers: frozenset[int]
    written: frozenset[int]
    """The origins of its stores. An opaque kernel may have others."""
    read: frozenset[int]
    is_map: bool
    may_be_stencil: bool
    """Whether it has several loads from one origin."""
    forward: dict[int, frozenset[int]]
    """As `forward_arrays` returns it."""
    double_words: frozenset[int]
    """The origins that it accesses 8 bytes at a time."""


_TRAITS: Shelf[Traits] = Shelf("analysis", Traits)


def traits_of(kernel: Kernel) -> Traits:
    try:
        key = kernel.body.listing.digest
    except CompileError:
        return _analyze(kernel)
    return _TRAITS.fetch(key, lambda: _analyze(kernel))


def _analyze(kernel: Kernel) -> Traits:
    with sets.LOCK:
        summary = summary_of(kernel)
    is_opaque = summary.freedom is Freedom.OPAQUE
    read = [site.origin for site in summary.sites if site.reads]
    stores = [site.offset for site in summary.sites if site.writes and site.offset is not None]
    return Traits(
        is_opaque,
        summary.constraint,
        is_opaque or any(site.origin == ANYWHERE for site in summary.sites),
        summary.escaping,
        summary.index_inputs,
        summary.code.integers.inputs_of(stores, Int) if summary.code else frozenset(),
        summary.tested_pointers,
        _visible_stores(kernel) if is_opaque else frozenset(site.origin for site in summary.sites if site.writes),
        frozenset(read),
        summary.freedom is Freedom.MAP,
        len(set(read)) < len(read),
        forward_arrays(summary),
        frozenset(site.origin for site in summary.sites if site.size == 8),
    )


def _visible_stores(kernel: Kernel) -> frozenset[int]:
    """Return the origins of an opaque kernel's stores, which its summary does not list."""
    try:
        module = kernel.body.module
    except CompileError:
        return frozenset()
    origins, instructions = Origins(module, module.entry), list(module.entry.instructions())
    targets = [each.address for each in instructions if each.opcode in MEMORY and each.opcode != "load"]
    targets += [each.operands[0] for each in instructions if effect_of(each) is Effect.BULK]
    return frozenset(origin for target in targets for origin in origins.of(target))
