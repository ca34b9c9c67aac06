"""Plans as plain data, which is how the disk cache keeps them."""

from typing import NamedTuple

import networkx as nx

from kfuse.backends.device import Device
from kfuse.cache import Shelf, digest
from kfuse.frontends.listing import Listing
from kfuse.fusion import sets
from kfuse.fusion.bounds import Written, written_extents
from kfuse.fusion.emission.temporaries import Eliminated
from kfuse.fusion.emission.writer import Argument, Constant, Scalar
from kfuse.fusion.launch import Address, Batch, Buffer
from kfuse.fusion.plan import Plan, plan_as_written, plan_fusion
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.ir.types import Int
from kfuse.scheduler.dependencies import build_command_graph, without_shortcuts
from kfuse.scheduler.snapshots import Snapshot


class FusedCall(NamedTuple):
    """As in `FusedKernel`."""

    listing: int
    blocks: int
    block_threads: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    eliminated: tuple[Eliminated, ...]


class Blueprint(NamedTuple):
    """As in `Plan`."""

    steps: tuple[tuple[tuple[int, ...], FusedCall | None], ...]
    listings: tuple[Listing, ...]
    """The code of the fused kernels. Many steps may share one."""
    edges: tuple[tuple[int, int], ...]
    refusals: tuple[Refusal, ...]
    dependencies: tuple[tuple[int, int], ...]
    """The edges of the command graph, which join launches and not steps."""
    written: tuple[Written, ...]
    """Those of the launches that follow too, since a store may be dropped for their sake."""


_BLUEPRINTS: Shelf[Blueprint] = Shelf(
    "plan", Blueprint, FusedCall, Eliminated, Listing, Address, Buffer, Scalar, Constant, Int, Refusal, Reason, Written
)


def name_by_content(snapshot: Snapshot, device: Device) -> str:
    """Return what stands for a snapshot in any process. Kernels that are alike but not the same are told apart."""
    launchers = {launcher: k for k, launcher in enumerate(dict.fromkeys(shape.launcher for shape in snapshot.shapes))}
    shapes = [(launchers[each.launcher], each.grid, each.block, each.shared_bytes) for each in snapshot.shapes]
    rest = [value for field, value in snapshot._asdict().items() if field != "shapes"]
    return digest([launcher.digest for launcher in launchers], shapes, rest, device.target, device.assessor())


def blueprint_for(name: str, batch: Batch, device: Device, *, fuses: bool) -> Blueprint:
    def make() -> Blueprint:
        with sets.LOCK:
            commands = build_command_graph(batch)
            plan = plan_fusion(batch, commands, device.target, device.assess) if fuses else plan_as_written(commands)
        return _blueprint_of(plan, batch, commands)

    return _BLUEPRINTS.fetch(name, make)


def _blueprint_of(plan: Plan, batch: Batch, commands: "nx.DiGraph[int]") -> Blueprint:
    listings: dict[Listing, int] = {}
    steps: list[tuple[tuple[int, ...], FusedCall | None]] = []
    for step in plan.steps:
        call = None
        if fused := step.fused:
            listing = listings.setdefault(Listing.of(fused.module), len(listings))
            call = FusedCall(
                listing, fused.blocks, fused.block_threads, fused.shared_bytes, fused.arguments, fused.eliminated
            )
        steps.append((step.positions, call))
    dependencies = tuple(sorted(without_shortcuts(commands.edges)))
    with sets.LOCK:
        written = written_extents(batch.launches + batch.following)
    return Blueprint(tuple(steps), tuple(listings), plan.edges, plan.refusals, dependencies, written)
