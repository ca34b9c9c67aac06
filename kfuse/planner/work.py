"""What the planner's worker does. It keeps kernels between calls, and with them all that fusion remembers of them."""

import collections
import functools
import importlib
from dataclasses import replace

import cachetools

from kfuse import workers
from kfuse.backends.nvptx import codegen
from kfuse.backends.nvptx.resources import Resources
from kfuse.frontends.architectures import MAX_LOCAL_BYTES
from kfuse.frontends.kernel import Kernel
from kfuse.frontends.listing import Listing
from kfuse.fusion.accesses import accesses_of
from kfuse.fusion.allowances import Allowances, allowances_for
from kfuse.fusion.bounds import explain_overrun, reach_in_guessed
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Batch
from kfuse.fusion.liveness import reads_from_before
from kfuse.ir import native
from kfuse.ir.model import Module
from kfuse.planner import compilers
from kfuse.planner.jobs import ANSWERS, Answer, Job, Traffic, with_kernels

_KERNELS: cachetools.LRUCache[tuple[str, int], Kernel] = cachetools.LRUCache(1024)


def get_ready() -> None:
    """Load the compilers before the first job comes."""
    importlib.import_module("kfuse.fusion.pipeline")
    native.initialize()
    codegen.assembler_version()


def plan(job: Job, name: str) -> tuple[Answer, list[codegen.Cubin]]:
    """Plan a job and store it. Return its answer, and on a GPU the machine code of each of the plan's listings."""
    from kfuse.fusion import cost, pipeline  # slow to import, and callers only name this function

    if job.architecture and job.fuses:  # several kernels are compiled side by side, and these start meanwhile
        compilers.warm_up(workers.spare(), workers.spare())
    with sets.LOCK:
        batch = _batch_of(job)
        if job.fuses:
            made = pipeline.plan_fusion(batch, job.target, functools.partial(_assess, job.architecture))
        else:
            made = pipeline.plan_as_written(batch)
        traffic = _traffic(batch) if batch.repeats else None
        reached, unbounded = reach_in_guessed(batch.launches + batch.following)
        answer = Answer(made, reached, traffic, unbounded, cost.least_seconds(batch.launches, job.target))
    cubins = []
    if architecture := job.architecture:
        cubins = [codegen.build(listing, architecture) for listing in made.listings]
    return ANSWERS.put(name, answer), cubins


def explain_overruns(job: Job, room: dict[int, range]) -> list[str | None]:
    """Say for each launch, those that follow too, how it certainly writes outside the offsets that `room` allows."""
    with sets.LOCK:
        batch = _batch_of(job)
        return [explain_overrun(launch, room) for launch in batch.launches + batch.following]


def allowances(job: Job, groups: list[tuple[int, ...]]) -> list[Allowances | None]:
    """Return where each group's fused kernel may differ from its members."""
    with sets.LOCK:
        batch = _batch_of(job)
        return [allowances_for(batch, positions) for positions in groups]


def _batch_of(job: Job) -> Batch:
    kernels, twins = [], collections.Counter[str]()
    for image in job.kernels:
        twins[image.digest] += 1
        kernels.append(_KERNELS.setdefault((image.digest, twins[image.digest]), image.to_kernel()))
    return with_kernels(job.batch, kernels)


def _assess(architecture: str | None, module: Module) -> Resources | None:
    """The members' local arrays add up. A frame that no GPU takes counts as spilled, so that the kernel is cut."""
    if architecture is None:
        return None
    found = codegen.build(Listing.of(module), architecture).resources
    return replace(found, spilled_bytes=found.local_bytes) if found.local_bytes > MAX_LOCAL_BYTES else found


def _traffic(batch: Batch) -> Traffic:
    writes = (access for launch in batch.launches for access in accesses_of(launch) if access.writes)
    return Traffic(*(tuple((each.buffer, each.span) for each in side) for side in (reads_from_before(batch), writes)))
