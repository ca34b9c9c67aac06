"""The caller's side of the planner: the disk cache first, and then a worker, under a deadline."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar, TypeVarTuple

from kfuse import workers
from kfuse.backends.cache import compile_ahead
from kfuse.backends.device import Device
from kfuse.backends.nvptx import codegen
from kfuse.frontends.listing import Listing
from kfuse.planner import work
from kfuse.planner.jobs import ANSWERS, Answer, Job

R = TypeVar("R")
Arguments = TypeVarTuple("Arguments")

DEADLINE_SECONDS = 120.0
"""The planner's budgets count steps, and end it long before this. But isl can take minutes over one step."""


@dataclass(eq=False)
class Request:
    job: Job
    device: Device
    uncompiled: Sequence[Listing | None]
    """For each launch, its kernel's own code if that is still to be compiled."""

    @functools.cached_property
    def name(self) -> str:
        """Finding the toolchain may take a worker, so that is left to whoever fulfils it."""
        return self.job.name(self.job.architecture and codegen.toolchain(self.job.architecture))


def ask(question: Callable[[*Arguments], R], *arguments: *Arguments) -> R:
    """Call a function of `work`."""
    return workers.call(question, *arguments, deadline=DEADLINE_SECONDS)


def fulfil(request: Request, future: Future[Answer]) -> None:
    """Give a future its plan, with the kernels compiled as far as that needs no driver. Any thread may call this."""
    try:
        future.set_result(_answer_to(request))
    except Exception as error:
        future.set_exception(error)


def _answer_to(request: Request) -> Answer:
    job, name = request.job, request.name
    if (answer := ANSWERS.get(name)) is None:
        answer, cubins = ask(work.plan, job, name)
        for listing, cubin in zip(answer.plan.listings, cubins, strict=False):
            codegen.remember(listing, job.architecture or "", cubin)
    alone = (request.uncompiled[positions[0]] for positions, rivals, _ in answer.plan.steps if not rivals)
    tried = None if request.device.is_hardware else 1  # only a GPU times rivals
    calls = (call for step in answer.plan.steps for rival in step.rivals[:tried] for call in rival)
    compile_ahead(request.device, [*(answer.plan.listings[call.listing] for call in calls), *filter(None, alone)])
    return answer
