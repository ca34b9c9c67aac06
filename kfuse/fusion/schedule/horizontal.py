"""Chooses independent kernels to run as one, which saves their launches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kfuse.frontends.listing import Listing
from kfuse.fusion import cost
from kfuse.fusion.analysis.divergence import WARP_THREADS
from kfuse.fusion.emission.side_by_side import emit_side_by_side, row_type
from kfuse.fusion.emission.writer import FusedKernel
from kfuse.fusion.isl.budgets import bounded
from kfuse.fusion.schedule.drafts import Assemble, Draft
from kfuse.fusion.target import Target

_SMALL_IN_LAUNCHES = 3
_MOST_LARGE = 4  # they gain little, and all their temporaries in memory would be alive at once
_MOST_KINDS = 32
_TABLE_MARGIN = 16 * _MOST_KINDS
_KEPT_OCCUPANCY = 0.75
_GOOD_BLOCKS = range(2 * WARP_THREADS, 16 * WARP_THREADS + 1, WARP_THREADS)


@bounded(otherwise=False)
def is_small(draft: Draft) -> bool:
    """Whether a kernel's time is mostly that of its launch."""
    return cost.seconds(draft.group, draft.target) < _SMALL_IN_LAUNCHES * draft.target.rates.launch_seconds


def merge_independent(
    drafts: Sequence[Draft], assemble: Assemble, target: Target
) -> Iterator[tuple[list[Draft], FusedKernel]]:
    """Yield the drafts that are worth merging, with their kernel. No draft may depend on another."""
    own_blocks = [draft.group.host.block_threads for draft in drafts if draft.group.host.threads]
    common = next((threads for threads in own_blocks if threads in _GOOD_BLOCKS), target.block_threads)
    by_block: dict[int, list[Draft]] = {}
    for draft in drafts:
        by_block.setdefault(draft.group.host.block_threads if draft.group.host.threads else common, []).append(draft)
    for threads, alike in by_block.items():
        for chunk in _chunks(alike, threads, target) if len(alike) > 1 else ():
            small = [draft for draft in chunk if is_small(draft)]
            for candidates in (chunk, small) if len(small) < len(chunk) else (chunk,):
                if len(candidates) > 1:
                    merged = emit_side_by_side([draft.emit(threads) for draft in candidates])
                    if _slows_none(merged, candidates, assemble, target):
                        yield candidates, merged
                        break


def _chunks(drafts: list[Draft], threads: int, target: Target) -> Iterator[list[Draft]]:
    """Split where the parameters, the grid or the code would grow too large."""
    limits = target.parameter_bytes - _TABLE_MARGIN, target.max_grid[0], _MOST_LARGE
    chunk: list[Draft] = []
    totals, kinds = [0] * len(limits), set[Listing]()
    for draft in drafts:
        kernel = draft.emit(threads)
        kind, needs = Listing.of(kernel.module), [row_type(kernel).stride, kernel.blocks, not is_small(draft)]
        is_full = any(total + need > limit for total, need, limit in zip(totals, needs, limits, strict=True))
        if is_full or len(kinds | {kind}) > _MOST_KINDS:
            yield chunk
            chunk, totals, kinds = [], [0] * len(limits), set()
        chunk.append(draft)
        kinds.add(kind)
        totals = [total + need for total, need in zip(totals, needs, strict=True)]
    yield chunk


def _slows_none(merged: FusedKernel, drafts: list[Draft], assemble: Assemble, target: Target) -> bool:
    """Every part gets the registers and shared memory of the hungriest, and a large one would feel that."""

    def occupancy(kernel: FusedKernel) -> int:
        assembled = assemble(kernel.module)
        registers = assembled.registers if assembled else 0
        return cost.resident_threads(registers, kernel.shared_bytes, kernel.block_threads, target)

    if (assembled := assemble(merged.module)) is not None and assembled.spilled_bytes:
        return False
    return all(is_small(draft) or occupancy(merged) >= _KEPT_OCCUPANCY * occupancy(draft.emit()) for draft in drafts)
