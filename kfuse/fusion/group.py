"""Groups of launches that are proved to run as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

from kfuse.fusion.cell_space import ROW, CellSpace, Order
from kfuse.fusion.launch import Buffer
from kfuse.fusion.placement import Placement


@dataclass(frozen=True, eq=False)
class Group:
    """A group does not know its launches' positions, so a repeated step is proved once."""

    space: CellSpace = ROW
    placements: tuple[Placement, ...] = ()
    """In program order."""
    private: frozenset[Buffer] = frozenset()
    """The temporaries of which each cell computes a copy of its own."""

    @functools.cached_property
    def bounds(self) -> list[tuple[int, int]]:
        """The bounding box of the cells that have work."""
        return enclose(box for placement in self.placements for box in placement.bounds) or [(0, 0)] * self.space.rank

    def stage(self, placement: Placement) -> int:
        """Return when a member runs: by its own place, or by that of the member whose loop it is in."""
        return self.placements.index(placement.inside or placement)

    def order(self, earlier: Placement, later: Placement, *, barrier: bool = True) -> Order:
        """Return the order between two members, with or without a barrier between stages."""
        first, second = self.stage(earlier), self.stage(later)
        if first >= second:
            return self.space.same_thread_from_step if first == second else self.space.never
        return self.space.same_block if barrier else self.space.same_thread


def enclose(boxes: Iterable[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    """Return the bounding box of those boxes that are not empty."""
    axes = zip(*(box for box in boxes if box[0][0] <= box[0][1]), strict=True)
    return [(min(low for low, _ in axis), max(high for _, high in axis)) for axis in axes]
