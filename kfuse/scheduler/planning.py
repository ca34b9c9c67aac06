"""The plan cache, and plans made ready for one device."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from kfuse.backends.device import Device, Stream
from kfuse.counters import COUNTERS
from kfuse.frontends.kernel import Dim3
from kfuse.fusion import sets
from kfuse.fusion.emission.writer import Argument, Constant
from kfuse.fusion.launch import Address, Batch, Buffer
from kfuse.fusion.plan import Plan, Step, plan_fusion
from kfuse.scheduler.graph import build_command_graph
from kfuse.scheduler.launcher import Compiled, Shape, Value, compile_module
from kfuse.scheduler.memory import Pointer
from kfuse.scheduler.pending import Pending, Snapshot
from kfuse.scheduler.report import KernelReport, Submission


class _Input(NamedTuple):
    position: int
    input: int


class _Place(NamedTuple):
    buffer: int
    offset: int


class _Run(NamedTuple):
    compiled: Compiled
    grid: Dim3
    block: Dim3
    shared_bytes: int
    sources: tuple[_Input | _Place | bytes, ...]
    releases: tuple[int, ...]
    """The abandoned buffers that no later kernel needs."""


@dataclass(frozen=True)
class ReadyPlan:
    runs: tuple[_Run, ...]
    submission: Submission

    def run(self, pending: Pending, stream: Stream) -> None:
        commands, allocations = pending.commands, list(pending.allocations)
        for compiled, grid, block, shared_bytes, sources, releases in self.runs:
            values: list[Value] = []
            for source in sources:
                if isinstance(source, _Input):
                    values.append(commands[source.position].values[source.input])
                elif isinstance(source, _Place):
                    values.append(Pointer(allocations[source.buffer], source.offset))
                else:
                    values.append(source)
            compiled.launch(stream, grid, block, shared_bytes, values)
            for buffer in releases:
                allocations[buffer].release()


def find_plan(snapshot: Snapshot, device: Device) -> ReadyPlan:
    slot = _slot(snapshot, device)
    if slot:
        COUNTERS.plan_hits += 1
    else:
        batch = snapshot.to_batch()
        with sets.LOCK:
            plan = plan_fusion(batch, build_command_graph(batch), device.target, device.assess)
        slot.append(_prepare(plan, batch, snapshot.shapes, device))
    return slot[0]


@functools.lru_cache(maxsize=256)
def _slot(snapshot: Snapshot, device: Device) -> list[ReadyPlan]:
    return []


def _prepare(plan: Plan, batch: Batch, shapes: list[Shape], device: Device) -> ReadyPlan:
    runs, needed_later = [], set[Buffer]()
    for step in reversed(plan.steps):
        inputs = (value for position in step.positions for value in batch.launches[position].inputs)
        used = {value.buffer for value in inputs if isinstance(value, Address)}
        releases = tuple(buffer.number for buffer in (used & batch.abandoned) - needed_later)
        needed_later |= used
        runs.append(_prepare_step(step, batch, shapes, device, releases))
    runs.reverse()

    names = tuple(launch.kernel.name for launch in batch.launches)
    kernels = (
        KernelReport.of(run.compiled, step.positions, names, run.grid, run.block, run.shared_bytes)
        for step, run in zip(plan.steps, runs, strict=True)
    )
    eliminated = sum(step.fused.eliminated_bytes for step in plan.steps if step.fused)
    return ReadyPlan(tuple(runs), Submission(len(names), tuple(kernels), plan.edges, plan.refusals, eliminated))


def _prepare_step(step: Step, batch: Batch, shapes: list[Shape], device: Device, releases: tuple[int, ...]) -> _Run:
    if (fused := step.fused) is not None:
        sources = tuple(_source(argument) for argument in fused.arguments)
        return _Run(
            compile_module(device, fused.module),
            (fused.blocks, 1, 1),
            (fused.block_threads, 1, 1),
            fused.shared_bytes,
            sources,
            releases,
        )
    (position,) = step.positions
    shape, count = shapes[position], len(batch.launches[position].inputs)
    sources = tuple(_Input(position, index) for index in range(count))
    return _Run(shape.compiled, shape.grid, shape.block, shape.shared_bytes, sources, releases)


def _source(argument: Argument) -> _Input | _Place | bytes:
    if isinstance(argument, Address):
        return _Place(argument.buffer.number, argument.offset)
    if isinstance(argument, Constant):
        return argument.value.to_bytes(argument.type.size, "little", signed=True)
    return _Input(*argument)
