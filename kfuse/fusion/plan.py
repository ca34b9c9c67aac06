"""The plan of a batch: plain data, which processes exchange and the disk cache keeps, and its text form."""

from collections.abc import Iterator
from typing import NamedTuple

from kfuse.frontends.listing import Listing
from kfuse.fusion.bounds import Written
from kfuse.fusion.emission.temporaries import Eliminated
from kfuse.fusion.emission.writer import Argument, Scalar
from kfuse.fusion.launch import Address, Batch
from kfuse.fusion.refusal import Refusal


class Geometry(NamedTuple):
    """A grid and a block of one dimension."""

    blocks: int
    block_threads: int


class FusedCall(NamedTuple):
    """The launch of a kernel that fusion wrote."""

    listing: int
    """Its place in `Plan.listings`."""
    geometries: tuple[Geometry, ...]
    """Each gives the same bits. The first runs unless another is measured to be faster."""
    shared_bytes: int
    arguments: tuple[Argument, ...]
    """One for each scalar in the parameters."""
    eliminated: tuple[Eliminated, ...]


class Step(NamedTuple):
    """One kernel to run."""

    positions: tuple[int, ...]
    fused: FusedCall | None = None
    """None for a launch that runs as written."""


class Plan(NamedTuple):
    """The kernels of a batch, and why there are not fewer."""

    steps: tuple[Step, ...]
    """In an order that keeps every edge."""
    listings: tuple[Listing, ...] = ()
    """The code of the fused kernels. Many steps may share one."""
    edges: tuple[tuple[int, int], ...] = ()
    """The dependencies between steps."""
    refusals: tuple[Refusal, ...] = ()
    dependencies: tuple[tuple[int, int], ...] = ()
    """The edges of the command graph, which join launches and not steps."""
    written: tuple[Written, ...] = ()
    """Those of the launches that follow too, since a store may be dropped for their sake."""


def plan_text(plan: Plan, batch: Batch) -> str:
    """Return a plan as people and diffs read it."""
    return "".join(f"{line}\n" for line in _lines(plan, batch))


def _lines(plan: Plan, batch: Batch) -> Iterator[str]:
    for number, (positions, fused) in enumerate(plan.steps):
        after = [str(before) for before, later in plan.edges if later == number]
        name = plan.listings[fused.listing].name if fused else "as written" if len(positions) == 1 else "no code yet"
        yield f"kernel {number}: {name}" + (f", after {', '.join(after)}" if after else "")
        for position in positions:
            launch = batch.launches[position]
            yield f"  launch {position}: {launch.kernel.name} {launch.grid} {launch.block}"
        if fused:
            shapes = " or ".join(f"{blocks} x {threads}" for blocks, threads in fused.geometries)
            yield f"  threads {shapes}, shared bytes {fused.shared_bytes}"
            yield f"  arguments {', '.join(map(_spelling, fused.arguments))}"
            for position, index, nbytes in fused.eliminated:
                yield f"  eliminates {nbytes} bytes of launch{position}.{index}"
    yield from (f"refused {refusal}" for refusal in plan.refusals)
    yield from (f"writes buffer{buffer}[{start}:{stop}]" for buffer, start, stop in plan.written)


def _spelling(argument: Argument) -> str:
    if isinstance(argument, Address):
        return f"buffer{argument.buffer.number}{argument.offset:+}"
    return f"launch{argument.launch}.{argument.input}" if isinstance(argument, Scalar) else str(argument.value)
