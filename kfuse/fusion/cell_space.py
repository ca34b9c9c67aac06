"""The structure of a fused kernel: its cells, and which of them are ordered.

A *cell* is a run of work that one thread does in one go, member after member.
"""

import functools
import math
from dataclasses import dataclass

import islpy as isl

from kfuse.fusion.isl import sets

Order = str
"""The pairs of cells in which an earlier member certainly runs before a later one; as isl text, to key caches."""

BEFORE_LOOP, AFTER_LOOP = -1, 2**48


@dataclass(frozen=True)
class CellSpace:
    """Without `threads`, the space of maps: its cells are independent, so any layout of them on threads is legal.

    With `threads`, the structure of a block kernel: a cell is `[*block, *thread, step]`, where `step` is the iteration
    of a loop that members are placed in, and otherwise 0.
    """

    rank: int
    threads: tuple[int, ...] = ()
    """The extent of each thread coordinate."""

    @property
    def block_rank(self) -> int:
        return self.rank - len(self.threads) - 1

    @property
    def block_threads(self) -> int:
        return math.prod(self.threads)

    @functools.cached_property
    def cells(self) -> isl.Set:
        """The cells that could exist outside loops."""
        if not self.threads:
            return sets.universe(self.rank)
        within = sets.box([*((0, extent - 1) for extent in self.threads), (0, 0)])
        return within.insert_dims(sets.SET, 0, self.block_rank)

    @property
    def same_cell(self) -> Order:
        """The only order among independent cells."""
        return _agreeing(self.rank, self.rank)

    @property
    def same_thread(self) -> Order:
        """The order between members that no barrier parts."""
        return _agreeing(self.rank, self.rank - 1) if self.threads else self.same_cell

    @property
    def same_thread_from_step(self) -> Order:
        """The order inside one loop."""
        return _agreeing(self.rank, self.rank - 1, f"a{self.rank - 1} <= b{self.rank - 1}")

    @property
    def same_block(self) -> Order:
        """The order across a barrier."""
        return _agreeing(self.rank, self.block_rank) if self.threads else self.same_cell

    @property
    def never(self) -> Order:
        """The order when the later member in the program runs first."""
        return _agreeing(self.rank, 0, "false")


ROW = CellSpace(1)


@functools.cache
def _agreeing(rank: int, count: int, condition: str = "true") -> Order:
    first, second = (", ".join(f"{name}{axis}" for axis in range(rank)) for name in "ab")
    return f"{{ [{first}] -> [{second}] : {' and '.join([condition, *(f'a{k} = b{k}' for k in range(count))])} }}"
