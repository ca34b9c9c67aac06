"""The bytes that each thread of a launch touches, relative to the kernel's pointer inputs."""

import collections
import functools
from contextlib import suppress
from dataclasses import dataclass, replace

import islpy as isl

from kfuse.fusion.analysis.arithmetic import Arithmetic
from kfuse.fusion.analysis.evaluation import Evaluation
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.summary import Code, Freedom, Site, Summary, summarize
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import OverBudgetError, bounded, budget
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.ir.cfg import Loop
from kfuse.ir.model import Module


@dataclass(frozen=True, eq=False)
class Access:
    """A site in one launch. Its space is the thread's coordinates, then a counter for each loop around it."""

    site: Site
    loops: tuple[Loop, ...]
    may: isl.Set
    must: isl.Set
    offset: isl.PwAff | None
    """Defined on all of `may`, or None if the index is unknown."""

    @functools.cached_property
    def bounds(self) -> list[tuple[int, int]]:
        """The bounding box of `may`."""
        return sets.bounds(self.may)

    @functools.cached_property
    def span(self) -> tuple[int, int] | None:
        """The first byte and the last."""
        return self._span_of(self.may)

    @functools.cached_property
    def certain_span(self) -> tuple[int, int] | None:
        """The first byte and the last that are certainly touched, if any is known."""
        with suppress(OverBudgetError), budget():
            return self.span if self.may.plain_is_equal(self.must) else self._span_of(self.must)
        return None

    def _span_of(self, points: isl.Set) -> tuple[int, int] | None:
        if self.offset is None or (starts := sets.extent(points.apply(self.offset.as_map()))) is None:
            return None
        return starts[0], starts[1] + self.site.size - 1


@dataclass(frozen=True, eq=False)
class Footprint:
    """The accesses of one launch. `code` does in that launch what the kernel does, but may have its loops reshaped.

    Each access that happens lies in its `may` set. All of its `must` set happens, unless the kernel aborts.
    """

    summary: Summary
    code: Code
    evaluation: Evaluation
    accesses: tuple[Access, ...]
    looping: "Footprint | None" = None
    """The footprint of the launch's own threads, if this one's are the iterations of their grid-stride loop."""

    def of_variant(self, module: Module) -> "Footprint | None":
        """Return the footprint, in the same launch, of other code with the same parameters."""
        return _analyze_on(summarize(module), self.evaluation.grid, self.evaluation.inputs)

    def with_pitch(self, pitch: int) -> "Footprint | None":
        """Return the footprint of the threads in the first `pitch` columns of a plane, numbered row after row."""
        grid = Grid(self.evaluation.grid.blocks, self.evaluation.grid.block, pitch=pitch)
        return _analyze_on(self.summary, grid, self.evaluation.inputs)


def analyze(summary: Summary, grid: Grid, inputs: tuple[int | None, ...]) -> Footprint | None:
    """Return the footprint in coordinates that make every offset linear, if there are such."""
    plain = _analyze_on(summary, grid, inputs)
    if plain is not None and (pieced := divisors_of_pieces(plain) - divisors_of(plain)):
        digits = grid.with_digits(divisors_of(plain) | pieced)
        if (cut := digits and _analyze_on(summary, digits, inputs)) and not divisors_of(cut):
            return cut
    if plain is not None and not divisors_of(plain):
        return plain
    others = [] if grid.iterations else [replace(grid, split=True)]
    if plain is not None and (digits := grid.with_digits(divisors_of(plain))):
        others.append(digits)
    found = (_analyze_on(summary, coordinates, inputs) for coordinates in others)
    return next((each for each in found if each is not None and (plain is None or not divisors_of(each))), plain)


def _analyze_on(summary: Summary, grid: Grid, inputs: tuple[int | None, ...]) -> Footprint | None:
    if summary.code is None:
        return None
    try:
        with budget():
            evaluation = Evaluation(summary.code, summary.fatal, grid, inputs)
            accesses = [_access(site, summary.code, evaluation) for site in summary.sites]
            accesses = _join_alternatives([each for each in accesses if not each.may.is_empty()], summary, evaluation)
            spanned = tuple(each if each.span else replace(each, offset=None) for each in accesses)
    except (OverBudgetError, RecursionError):
        return None
    return Footprint(summary, summary.code, evaluation, spanned)


def divisors_of(footprint: Footprint) -> set[int]:
    """Return the numbers that its offsets divide by."""
    offsets = (each.offset for each in footprint.accesses if each.offset is not None)
    return {divisor for offset in offsets for divisor in sets.divisors(offset)}


@bounded(otherwise=set[int]())
def divisors_of_pieces(footprint: Footprint) -> set[int]:
    """Return the divisors in the conditions under which a map's offsets jump, as they do at a periodic edge."""
    offsets = (each.offset for each in footprint.accesses if each.offset is not None and each.offset.n_piece() > 1)
    pieces = (where for offset in offsets for where, _ in offset.get_pieces())
    return set[int]().union(*map(sets.divisors, pieces)) if footprint.summary.freedom is Freedom.MAP else set()


def _access(site: Site, code: Code, evaluation: Evaluation) -> Access:
    label = code.flow.home[site.instruction]
    loops, reach = tuple(code.flow.nest(label)), evaluation.reach[label]
    rank = evaluation.grid.rank + len(loops)
    may, must = (sets.tidy(sets.keep_dims(side, rank)) for side in reach)
    if site.offset is not None:
        offset = Arithmetic(64, reach.may).signed(evaluation.value(site.offset, label))
        if reach.may.is_subset(offset.domain()):
            return Access(site, loops, may, must, sets.simplify(sets.keep_arguments(offset, rank), may))
    return Access(site, loops, may, must, None)


def _join_alternatives(accesses: list[Access], summary: Summary, evaluation: Evaluation) -> list[Access]:
    """Make a write certain when every arm of a branch on data writes the same bytes.

    The last of the alternatives then stands for all: wherever it `must` run, one of them has run by then.
    """
    assert summary.code is not None
    flow = summary.code.flow
    widened = {}
    for alike in _uncertain_stores(accesses):
        for end, last in enumerate(alike):
            labels = {flow.home[each.site.instruction] for each in alike[: end + 1] if _stands_for(last, each)}
            home = flow.home[last.site.instruction]
            peers = (each for each in flow.dominators(home) if flow.loop_of(each) is flow.loop_of(home))
            if covered := flow.always_reaching(peers, labels, summary.fatal):
                must = sets.keep_dims(evaluation.reach[covered[-1]].must, sets.rank_of(last.may))
                widened[last] = replace(last, must=coalesce(last.must.union(must.intersect(last.may))))
    return [widened.get(each, each) for each in accesses]


def _uncertain_stores(accesses: list[Access]) -> list[list[Access]]:
    """Group the stores that may not run by input, size, loops and, if it is linear, offset. Each group is in order."""
    groups: dict[object, list[Access]] = collections.defaultdict(list)
    for each in accesses:
        if each.site.instruction.opcode == "store" and each.offset is not None and not each.may.is_subset(each.must):
            groups[each.site.origin, each.site.size, each.loops, sets.as_linear(each.offset)].append(each)
    return list(groups.values())


def _stands_for(last: Access, other: Access) -> bool:
    """Whether what a certain store implies, its bytes and their alignment, holds when another of its group runs."""
    assert last.offset is not None and other.offset is not None
    is_as_aligned = (other.site.instruction.align or 1) >= (last.site.instruction.align or 1)
    return is_as_aligned and other.may.is_subset(other.offset.eq_set(last.offset))
