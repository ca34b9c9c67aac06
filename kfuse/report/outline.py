"""Chooses what a page shows, so that its size is bounded however long the region is.

Repeats are folded on three levels: submissions, the kernels of a submission, and the launches of a kernel. A fold is
one node, which takes over the edges of the launches that it stands for. The passes of a time loop are one row.
"""

import collections
import enum
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kfuse.fusion.refusal import Reason, Refusal
from kfuse.report.history import Tally
from kfuse.report.records import KernelReport, Submission, Temporary, step_of
from kfuse.report.repeats import Fold, fold_repeats
from kfuse.report.wording import counted, ranges

_FEW_LAUNCHES, _MOST_LAUNCHES = 12, 24  # of a kernel
_FEW_KERNELS, _MOST_KERNELS = 6, 24  # of a submission
_MOST_NODES = 192  # of a submission, whose kernels share them evenly
_MOST_REFUSALS = 3  # of a kernel
_MOST_ROWS = {"new": 60, "familiar": 16, "without launches": 40}  # of a page; a section that has begun is finished


class Kind(enum.Enum):
    LAUNCH = "launch"
    FOLD = "fold"
    REFUSAL = "refusal"


@dataclass(frozen=True, eq=False)
class Node:
    """A launch, a fold of launches, or the reason on a refused edge."""

    kind: Kind
    label: str
    positions: Sequence[int] = ()
    temporaries: Sequence[Temporary] = ()


class Edge(NamedTuple):
    before: Node
    after: Node
    is_refused: bool = False


class KernelRow(NamedTuple):
    nodes: list[Node]
    kernel: KernelReport
    """That of a time loop is its first pass, with the launches, the steps and the times of them all."""
    passes: int


class FoldRow(NamedTuple):
    """Kernels that are shown as one node."""

    nodes: list[Node]
    fold: Fold
    kernels: int
    has_other_grids: bool
    """Whether any has a grid that none of the kernels before it has."""


class RefusalRow(NamedTuple):
    """It stands right above the later of its two kernels."""

    nodes: list[Node]
    refusal: Refusal
    left_out: int
    """How many more refusals of that kernel follow it, and have no room."""


Row = KernelRow | FoldRow | RefusalRow


class Section(NamedTuple):
    """A submission, where it was first made. Every edge leads to a later row, or a later node of its own row."""

    positions: range
    times: int
    is_familiar: bool
    """Whether earlier sections have all its kernels and refusals, as when the last stretch of a loop is shorter."""
    rows: list[Row]
    edges: list[Edge]


def outline(tallies: dict[Submission, Tally]) -> list[Section]:
    """Return a section for the first of each set of submissions that look alike, as long as there is room.

    What ran while its plan was made, or with fusion off, comes last, or it could leave the plans no room.
    """
    alike: dict[object, list[Submission]] = collections.defaultdict(list)
    for each in tallies:
        if each.kernels or each.refusals:  # an empty one only marks an early submission
            alike[each.kernels, each.dependencies, each.temporaries, each.refusals].append(each)
    sections: list[Section] = []
    seen: set[object] = set()
    room = dict(_MOST_ROWS)
    for first, *others in sorted(alike.values(), key=lambda each: _had_no_plan(each[0])):
        features = {each.member_names for each in first.kernels} | {each.reason for each in first.refusals}
        sort = "without launches" if not first.kernels else "familiar" if features <= seen else "new"
        if room[sort] > 0:
            start, times = tallies[first].first_position, sum(tallies[each].times for each in (first, *others))
            outliner = _Outliner(first, start)
            rows = list(outliner.rows())
            positions = range(start, start + first.launches)
            sections.append(Section(positions, times, sort == "familiar", rows, outliner.edges(rows)))
            room[sort] -= len(rows)
            seen |= features
    return sections


def _had_no_plan(submission: Submission) -> bool:
    return submission.launches == 1 and all(each.reason is Reason.NO_PLAN for each in submission.refusals)


class _Outliner:
    """Finds the rows and edges of one submission."""

    def __init__(self, submission: Submission, start: int) -> None:
        self._dependencies = submission.dependencies_from(start)
        loops = _passes_of_each_loop(submission.kernels_from(start), self._dependencies)
        self._kernels = kernels = [functools.reduce(_joined, passes) for passes in loops]
        self._passes = list(map(len, loops))
        self._kernel_of = {member: index for index, kernel in enumerate(kernels) for member in kernel.members}
        self._name_of = {
            member: name for each in kernels for member, name in zip(each.members, each.member_names, strict=True)
        }
        self._temporaries: dict[int, list[Temporary]] = collections.defaultdict(list)
        for temporary in submission.temporaries_from(start):
            self._temporaries[temporary.position].append(temporary)
        self._refusals: dict[int | None, list[Refusal]] = collections.defaultdict(list)
        """By the later of their two kernels. Those under None are about launches that were submitted afterwards."""
        for refusal in submission.refusals_from(start):
            ends = self._ends(refusal)
            self._refusals[self._kernel_of[ends[-1]] if ends else None].append(refusal)

    def rows(self) -> Iterator[Row]:
        yield from _refusal_rows(self._refusals[None])
        names = [kernel.member_names for kernel in self._kernels]
        pieces = fold_repeats(names, _FEW_KERNELS, _MOST_KERNELS)
        for piece in pieces:
            if isinstance(piece, Fold):
                node = self._fold_node(piece, [kernel.members for kernel in self._kernels])
                yield from _refusal_rows(self._new_refusals(piece))
                grids = [kernel.grid for kernel in self._kernels[: piece.stop]]
                count = sum(self._passes[piece.start : piece.stop])
                yield FoldRow([node], piece, count, has_other_grids=set(grids) != set(grids[: piece.start]))
            else:
                yield from _refusal_rows(self._refusals[piece])
                nodes = self._nodes(self._kernels[piece], most=min(_MOST_LAUNCHES, _MOST_NODES // len(pieces)))
                yield KernelRow(list(nodes), self._kernels[piece], self._passes[piece])

    def edges(self, rows: list[Row]) -> list[Edge]:
        """A refused edge runs through its refusal's node, and takes the place of a dependency with the same ends."""
        node_of = {position: node for row in rows for node in row.nodes for position in node.positions}
        row_of = {node: index for index, row in enumerate(rows) for node in row.nodes}
        dependencies = dict.fromkeys(Edge(node_of[before], node_of[after]) for before, after in self._dependencies)
        refused = []
        for row in rows:
            if isinstance(row, RefusalRow) and (ends := self._ends(row.refusal)):
                before, after = (node_of[each] for each in ends)
                refused.append(Edge(row.nodes[0], after, is_refused=True))
                if row_of[before] < row_of[after]:
                    refused.append(Edge(before, row.nodes[0], is_refused=True))
                    dependencies.pop(Edge(before, after), None)
        return [edge for edge in dependencies if edge.before is not edge.after] + refused

    def _ends(self, refusal: Refusal) -> list[int]:
        """Return its two launches in the order in which they run, or none if they are not in this submission."""
        ends = refusal.first, refusal.second
        return sorted(ends, key=self._kernel_of.__getitem__) if all(each in self._kernel_of for each in ends) else []

    def _new_refusals(self, fold: Fold) -> list[Refusal]:
        """Return one of each sort of refusal that first appears within a fold, such as that between two steps."""
        firsts: dict[object, tuple[int, Refusal]] = {}
        for index in range(fold.stop):
            for each in self._refusals[index]:
                names = self._name_of[each.first], self._name_of[each.second]
                firsts.setdefault(each.reason if _is_consequence(each) else (each.reason, names), (index, each))
        return [refusal for index, refusal in firsts.values() if index >= fold.start]

    def _nodes(self, kernel: KernelReport, most: int) -> Iterator[Node]:
        step, launches = step_of(kernel), len(kernel.members)
        later_steps = [Fold(len(step), launches, len(step))] if kernel.steps > 1 else []
        for piece in [*fold_repeats(step, min(_FEW_LAUNCHES, most), most), *later_steps]:
            if isinstance(piece, Fold):
                yield self._fold_node(piece, [[member] for member in kernel.members])
            else:
                position = kernel.members[piece]
                yield Node(Kind.LAUNCH, kernel.member_names[piece], [position], self._temporaries[position])

    def _fold_node(self, fold: Fold, items: Sequence[Sequence[int]]) -> Node:
        """`items` are the positions of each thing in the sequence that was folded."""
        step = sorted(itertools.chain(*items[fold.start - fold.period : fold.start]))
        positions = sorted(itertools.chain(*items[fold.start : fold.stop]))
        label = f"like {ranges(step)}, {counted(fold.repeats, 'time')}" if step else f"{len(positions)} more"
        temporaries = [each for position in positions for each in self._temporaries[position]]
        return Node(Kind.FOLD, label, positions, temporaries)


def _passes_of_each_loop(kernels: list[KernelReport], dependencies: list[tuple[int, int]]) -> list[list[KernelReport]]:
    """A pass depends on the one before it, unlike a loop of the same step on other arrays. Other kernels come alone."""
    index_of = {member: index for index, kernel in enumerate(kernels) for member in kernel.members}
    edges = {(index_of[before], index_of[after]) for before, after in dependencies}
    loops: list[list[KernelReport]] = []
    for index, kernel in enumerate(kernels):
        before = kernels[index - 1]
        if (index - 1, index) in edges and min(before.steps, kernel.steps) > 1 and step_of(before) == step_of(kernel):
            loops[-1].append(kernel)
        else:
            loops.append([kernel])
    return loops


def _joined(first: KernelReport, second: KernelReport) -> KernelReport:
    """The passes of a loop are timed together, or not at all."""
    return replace(
        first,
        members=first.members + second.members,
        member_names=first.member_names + second.member_names,
        steps=first.steps + second.steps,
        seconds=first.seconds and first.seconds + (second.seconds or 0),
        unfused_seconds=first.unfused_seconds and first.unfused_seconds + (second.unfused_seconds or 0),
    )


def _is_consequence(refusal: Refusal) -> bool:
    """A cycle comes of another refusal, which says more."""
    return refusal.reason is Reason.CYCLE


def _refusal_rows(refusals: list[Refusal]) -> Iterator[RefusalRow]:
    for count, refusal in enumerate(sorted(refusals, key=_is_consequence)[:_MOST_REFUSALS], start=1):
        left_out = len(refusals) - count if count == _MOST_REFUSALS else 0
        yield RefusalRow([Node(Kind.REFUSAL, refusal.reason.name)], refusal, left_out)
