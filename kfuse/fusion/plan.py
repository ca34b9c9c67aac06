"""The plan of a batch: plain data, which processes exchange and the disk cache keeps, and its text form."""

from collections.abc import Iterator
from typing import NamedTuple

from kfuse.frontends.listing import Listing
from kfuse.fusion.bounds import Written
from kfuse.fusion.emission.temporaries import Eliminated
from kfuse.fusion.emission.writer import Argument, Scalar, Scratch
from kfuse.fusion.launch import Address, Batch
from kfuse.fusion.refusal import Refusal


class FusedCall(NamedTuple):
    """The launch of a kernel that fusion wrote, on a grid of one dimension."""

    listing: int
    """Its place in `Plan.listings`."""
    positions: tuple[int, ...]
    blocks: int
    block_threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    """One for each scalar in the parameters."""
    eliminated: tuple[Eliminated, ...]
    steps: int
    """How many steps of a time loop it runs, or 1."""


class Step(NamedTuple):
    """Launches that run as one kernel, or as several that share scratch. Memory is right only at the end."""

    positions: tuple[int, ...]
    rivals: tuple[tuple[FusedCall, ...], ...] = ()
    """Ways to run them that give the same bits, or none if a launch runs as written. The first runs unless another is
    measured to be faster."""
    scratch_bytes: int = 0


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
    """What is certainly written, by the launches that follow too, since a store may be dropped for their sake."""
    remarks: tuple[str, ...] = ()
    """Why a batch that was planned only for its loops has no steps."""


def plan_text(plan: Plan, batch: Batch) -> str:
    """Return a plan as people and diffs read it."""
    return "".join(f"{line}\n" for line in _lines(plan, batch))


def _lines(plan: Plan, batch: Batch) -> Iterator[str]:
    for number, (positions, rivals, scratch_bytes) in enumerate(plan.steps):
        after = [str(before) for before, later in plan.edges if later == number]
        calls = rivals[0] if rivals else ()
        name = plan.listings[calls[0].listing].name if calls else "as written" if len(positions) == 1 else "no code yet"
        yield f"kernel {number}: {name}" + (f", after {', '.join(after)}" if after else "")
        for position in positions:
            launch = batch.launches[position]
            yield f"  launch {position}: {launch.kernel.name} {launch.grid} {launch.block}"
        if scratch_bytes:
            yield f"  scratch bytes {scratch_bytes}"
        if any(call.steps > 1 for call in calls):
            yield f"  passes of {' or '.join(' + '.join(str(call.steps) for call in rival) for rival in rivals)} steps"
        for call in calls:
            alike = (each for rival in rivals for each in rival if each[:2] == call[:2])
            shapes = " or ".join(dict.fromkeys(f"{each.blocks} x {each.block_threads}" for each in alike))
            yield f"  threads {shapes}, shared bytes {call.shared_bytes}"
            yield f"  arguments {', '.join(map(_spelling, call.arguments))}"
            for position, index, nbytes in call.eliminated:
                yield f"  eliminates {nbytes} bytes of launch{position}.{index}"
    yield from (f"refused {refusal}" for refusal in plan.refusals)
    yield from (f"writes buffer{buffer}[{start}:{stop}]" for buffer, start, stop in plan.written)


def _spelling(argument: Argument) -> str:
    if isinstance(argument, Address):
        return f"buffer{argument.buffer.number}{argument.offset:+}"
    if isinstance(argument, Scratch):
        return f"scratch{argument.offset:+}"
    return f"launch{argument.launch}.{argument.input}" if isinstance(argument, Scalar) else str(argument[-1])
