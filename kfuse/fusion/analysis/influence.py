"""What some values may decide: other values, by being their operands or by choosing the path to them, and branches."""

from collections.abc import Callable, Iterable

import networkx as nx

from kfuse.ir.cfg import ControlFlow
from kfuse.ir.model import Instruction
from kfuse.ir.values import Local

_EXIT = ""


def steered_regions(
    flow: ControlFlow, sources: Iterable[Instruction], may_differ: Callable[[str], bool] = lambda _: True
) -> dict[str, set[str]]:
    """Return, for each branch that `sources` may decide, the blocks that run before its ways meet again.

    `may_differ` can rule out a block's branch. What goes through memory is not followed.
    """
    joins, decided = _joins(flow), {each.name for each in sources if each.name}
    regions: dict[str, set[str]] = {}
    judged: set[str] = set()
    count = -1
    while count != len(decided) + len(judged):
        count = len(decided) + len(judged)
        for instruction, label in flow.home.items():
            if not any(isinstance(value, Local) and value.name in decided for value in instruction.uses()):
                continue
            if instruction.name is not None:
                decided.add(instruction.name)
            elif instruction.labels and label not in judged:
                judged.add(label)
                if may_differ(label):
                    regions[label] = _region(flow, label, joins.get(label, _EXIT))
                    merges = regions[label] | {joins.get(label, _EXIT)} - {_EXIT}
                    decided |= {phi.result.name for merge in merges for phi in flow.blocks[merge].phis}
    return regions


def doomed_blocks(flow: ControlFlow) -> set[str]:
    """Return the blocks from which no path returns, or goes round a loop."""
    ends = [label for label, block in flow.blocks.items() if block.terminator.opcode == "ret" or label in flow.loops]
    return set(flow.blocks).difference(ends, *(nx.ancestors(flow.graph, label) for label in ends))


def _joins(flow: ControlFlow) -> dict[str, str]:
    """Return each block's immediate post-dominator. Runs that abort do not count."""
    backwards = flow.graph.reverse()
    backwards.add_node(_EXIT)
    backwards.add_edges_from((_EXIT, label) for label, block in flow.blocks.items() if block.terminator.opcode == "ret")
    return dict(nx.immediate_dominators(backwards, _EXIT))


def _region(flow: ControlFlow, branch: str, join: str) -> set[str]:
    """Return the blocks that may run after a branch and before its join."""
    region, pending = set(), list(flow.graph.successors(branch))
    while pending:
        if (label := pending.pop()) != join and label not in region:
            region.add(label)
            pending += flow.graph.successors(label)
    return region
