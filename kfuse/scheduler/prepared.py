"""Plans made ready for one device: compiled, and with a recipe for their packed arguments."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kfuse.backends.cache import compile_ahead
from kfuse.backends.device import Call, Device, Stream
from kfuse.fusion.bounds import Written
from kfuse.fusion.emission.writer import Argument, Scalar
from kfuse.fusion.launch import Address, Batch, Buffer, Launch
from kfuse.fusion.plan import FusedCall, Plan
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.memos import memoized
from kfuse.report import KernelReport, Submission, Temporary
from kfuse.scheduler.commands import Command
from kfuse.scheduler.launcher import Compiled, Shape, compile_listing
from kfuse.scheduler.memory import Allocation
from kfuse.scheduler.naming import arrays_of_members
from kfuse.scheduler.packing import packer_for


class _Kernel(NamedTuple):
    compiled: Compiled
    call: Call
    arguments: tuple[Argument, ...]

    @property
    def buffers(self) -> set[Buffer]:
        return {each.buffer for each in self.arguments if isinstance(each, Address)}


class Segment:
    """Kernels that are launched in one go, and the abandoned buffers that no later one needs."""

    def __init__(self, kernels: Sequence[_Kernel], releases: Iterable[Buffer], device: Device) -> None:
        self.chain = device.chain([kernel.call for kernel in kernels])
        self.releases = [buffer.number for buffer in releases]
        self.buffers = {buffer.number for kernel in kernels for buffer in kernel.buffers}
        layouts = (each.compiled.layout([isinstance(one, Address) for one in each.arguments]) for each in kernels)
        self.arguments = packer_for([each for kernel in kernels for each in kernel.arguments], "".join(layouts))


@dataclass(frozen=True, eq=False)
class ReadyPlan:
    segments: tuple[Segment, ...]
    submission: Submission
    batch: Batch
    name: str = ""
    """What the disk cache knows it by, if it was planned."""
    written: tuple[Written, ...] = ()

    def run(
        self,
        stream: Stream,
        commands: Sequence[Command],
        start: int,
        allocations: list[Allocation],
        bases: Sequence[int],
    ) -> None:
        for segment in self.segments:
            stream.run(segment.chain, segment.arguments(commands, start, allocations, bases))
            for buffer in segment.releases:
                allocations[buffer].release()


def prepare(name: str, plan: Plan, batch: Batch, shapes: Sequence[Shape], device: Device) -> ReadyPlan:
    alone = (shapes[positions[0]].launcher.still_to_compile() for positions, fused in plan.steps if not fused)
    compile_ahead(device, [*plan.listings, *filter(None, alone)])
    compiled = [compile_listing(device, listing) for listing in plan.listings]
    kernels = [
        _fused(fused, compiled[fused.listing], [batch.launches[k] for k in positions])
        if fused
        else _as_written(positions[0], batch, shapes)
        for positions, fused in plan.steps
    ]
    names = tuple(launch.kernel.name for launch in batch.launches)
    reports = (
        KernelReport.of(kernel.call, kernel.compiled.llvm_ir, positions, names)
        for (positions, _), kernel in zip(plan.steps, kernels, strict=True)
    )
    temporaries = tuple(
        Temporary(position, names[position], batch.launches[position].kernel.input_name(index), nbytes)
        for position, index, nbytes in sorted(each for _, fused in plan.steps if fused for each in fused.eliminated)
    )
    submission = Submission(len(names), tuple(reports), plan.edges, plan.refusals, temporaries, plan.dependencies)
    return ReadyPlan(tuple(_segments(kernels, batch, device)), submission, batch, name, plan.written)


def prepare_unplanned(batch: Batch, shapes: Sequence[Shape], device: Device) -> ReadyPlan:
    """Return launches as written and in order, without looking into them."""
    kernels = [_as_written(position, batch, shapes) for position in range(len(batch.launches))]
    return ReadyPlan((Segment(kernels, (), device),), unplanned(tuple(shapes[: len(kernels)])), batch)


@memoized(1024)
def as_written(shape: Shape) -> Submission:
    return Submission(1, (KernelReport.of(shape.call, shape.compiled.llvm_ir, (0,), (shape.launcher.kernel.name,)),))


@functools.lru_cache(maxsize=64)
def not_deferred(lender: str) -> Submission:
    detail = f"it ran at once for the sake of a {lender}; to let it fuse, pass queue.array(x), and flush before using x"
    return Submission(0, refusals=(Refusal(0, 0, Reason.FOREIGN_ARRAY, detail),))


@memoized(256)
def unplanned(shapes: tuple[Shape, ...]) -> Submission:
    names, last = [shape.launcher.kernel.name for shape in shapes], len(shapes) - 1
    kernels = tuple(KernelReport.of(shape.call, shape.compiled.llvm_ir, (k,), names) for k, shape in enumerate(shapes))
    detail = f"the sizes or offsets of {names[0]} and what follows it are new at every step, so they were not planned"
    refusals = (Refusal(0, last, Reason.CHANGING, detail),) if last else ()
    return Submission(len(shapes), kernels, tuple(itertools.pairwise(range(len(shapes)))), refusals)


def _fused(fused: FusedCall, compiled: Compiled, members: Sequence[Launch]) -> _Kernel:
    blocks, threads = fused.geometries[0]
    call = compiled.call((blocks, 1, 1), (threads, 1, 1), fused.shared_bytes)
    arrays = functools.partial(arrays_of_members, members, fused.arguments, compiled.fields)
    call = call._replace(members=tuple(launch.kernel.name for launch in members), arrays=arrays)
    return _Kernel(compiled, call, fused.arguments)


def _as_written(position: int, batch: Batch, shapes: Sequence[Shape]) -> _Kernel:
    inputs = enumerate(batch.launches[position].inputs)
    arguments = tuple(value if isinstance(value, Address) else Scalar(position, index) for index, value in inputs)
    return _Kernel(shapes[position].compiled, shapes[position].call, arguments)


def _segments(kernels: list[_Kernel], batch: Batch, device: Device) -> Iterable[Segment]:
    """Cut where memory can be given back, so that the temporaries of a long batch are not all there at once."""
    device.reserve([kernel.call for kernel in kernels])
    last_uses = {buffer: index for index, kernel in enumerate(kernels) for buffer in kernel.buffers}
    needed = {value.buffer for launch in batch.following for value in launch.inputs if isinstance(value, Address)}
    releases: dict[int, list[Buffer]] = {len(kernels) - 1: []}
    for buffer in () if batch.repeats else (batch.abandoned - needed).intersection(last_uses):
        releases.setdefault(last_uses[buffer], []).append(buffer)
    for before, last in itertools.pairwise([-1, *sorted(releases)]):
        yield Segment(kernels[before + 1 : last + 1], releases[last], device)
