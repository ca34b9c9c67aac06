"""A finished kernel as text, which is how the caches name it and keep it."""

import functools
from dataclasses import dataclass, field

from kfuse.cache import digest
from kfuse.ir import llvm, types
from kfuse.ir.model import Module
from kfuse.ir.printer import print_module


@dataclass(frozen=True)
class Listing:
    """A module with one kernel, and enough about it to launch its machine code without reading it."""

    text: str = field(repr=False)
    name: str
    fields: tuple[tuple[int, int], ...]
    """The offset and the size of each scalar in the packed arguments."""
    argument_bytes: int
    pointers: frozenset[int]
    """The scalars that are pointers."""
    static_shared: int

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(module: Module) -> "Listing":
        """The module must not change any more."""
        parameters = [each.byval or each.type for each in module.entry.parameters]
        scalars = list(types.scalars_in(types.Struct(tuple(parameters))))
        listing = Listing(
            print_module(module),
            module.entry.name,
            tuple((offset, of.size) for offset, of in scalars),
            types.lay_out(parameters)[1],
            frozenset(index for index, (_, of) in enumerate(scalars) if isinstance(of, types.Pointer)),
            sum(
                each.type.size for each in module.variables.values() if each.space == types.SHARED and each.initializer
            ),
        )
        vars(listing)["module"] = module
        return listing

    @functools.cached_property
    def module(self) -> Module:
        return llvm.read(self.text)

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.text)
