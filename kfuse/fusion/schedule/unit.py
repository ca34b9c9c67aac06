"""The state of one planning, which each stage advances."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx

from kfuse import workers
from kfuse.frontends.listing import Listing
from kfuse.fusion.emission.writer import Draft, FusedKernel
from kfuse.fusion.group import Group
from kfuse.fusion.launch import Launch
from kfuse.fusion.liveness import Liveness
from kfuse.fusion.numbering import NO_BUFFERS, Numbering
from kfuse.fusion.refusal import Refusal
from kfuse.fusion.schedule.candidates import Assemble, Candidate
from kfuse.fusion.schedule.kernel_graph import KernelGraph
from kfuse.fusion.schedule.passes import Pass
from kfuse.fusion.schedule.work import WorkBudget, steps_to_compile_module
from kfuse.fusion.target import Target

_STEPS_WORTH_A_HANDOVER = 1000


@dataclass(frozen=True, eq=False)
class Node:
    """Launches that run as one kernel, or as several that share scratch memory."""

    positions: tuple[int, ...]
    group: Group | None = None
    """The placements that prove it legal, until the kernel is written."""
    numbering: Numbering = NO_BUFFERS
    """How the group numbers its buffers."""
    candidate: Candidate | None = None
    """What the kernel was written from, unless it runs several side by side."""
    kernel: FusedKernel | None = None
    """None for a launch that runs as written."""
    passes: tuple[tuple[Pass, ...], ...] = ()
    """Instead, for a time loop or a prologue: each of some ways to run it. No other launch can join it."""
    scratch_bytes: int = 0


class Remark(NamedTuple):
    """Why a stage did not overcome the first refusal between some launches."""

    positions: Collection[int]
    text: str


@dataclass(eq=False)
class Unit:
    """A convex set of a batch's launches, and their kernels so far."""

    launches: Sequence[Launch]
    """All launches of the batch, in a `part` too."""
    commands: nx.DiGraph[int]
    """The positions that are being planned, and their dependencies."""
    liveness: Liveness
    target: Target
    assemble: Assemble
    work: WorkBudget
    is_recorded: bool = False
    """Whether the batch is a recorded graph."""
    limits: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """The batch's limits, by launch and input."""
    graph: KernelGraph[Node] = field(default_factory=KernelGraph)
    refusals: list[Refusal] = field(default_factory=list)
    """Those of later stages come first, since the first that names a pair of kernels is the one reported."""
    loops: dict[int, Node] = field(default_factory=dict)
    """The node of each launch that runs in tiles, or in a recurrence's loop."""
    remarks: list[Remark] = field(default_factory=list)

    def predecessors_of(self, node: Node) -> set[int]:
        before = {each for position in node.positions for each in self.commands.predecessors(position)}
        return before.difference(node.positions)

    def assemble_ahead(self, kernels: Iterable[FusedKernel]) -> None:
        """Assemble kernels in parallel. The device remembers each answer, and a failure recurs when it is asked."""
        distinct = {Listing.of(kernel.module): kernel.module for kernel in kernels}
        steps = sorted(map(steps_to_compile_module, distinct.values()))
        if sum(steps[:-1]) > _STEPS_WORTH_A_HANDOVER:
            workers.run_each(self.assemble, list(distinct.values()), workers.side_by_side())

    def compile_ahead(self, drafts: Sequence[Draft]) -> None:
        """Clean up large kernels in parallel too, since that takes as long as assembling them."""
        workers.run_each(lambda draft: self.assemble(draft.cleaned_up()), drafts, workers.side_by_side())

    def part(self, positions: tuple[int, ...]) -> Unit:
        """Return a convex part of these launches, to be planned anew from the same budget."""
        commands = self.commands.subgraph(positions)
        return Unit(self.launches, commands, self.liveness, self.target, self.assemble, self.work)
