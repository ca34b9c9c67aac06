"""isl's coalescing, made safe. By itself it can crash on an empty piece with divisions, or silently add a point."""

import functools
from typing import NamedTuple, TypeVar

import islpy as isl

from kfuse.fusion.isl.budgets import OverBudgetError

Pieced = TypeVar("Pieced", isl.Set, isl.Map, isl.PwAff)


class _Piece(NamedTuple):
    points: isl.BasicSet
    form: isl.Aff | None = None
    """A function's value there."""

    def lies_in(self, other: "_Piece") -> bool:
        is_alike = self.form is None or other.form is None or self.form.plain_is_equal(other.form)
        return is_alike and self.points.is_subset(other.points)


def coalesce(of: Pieced) -> Pieced:
    """Merge the pieces that make one, or raise `OverBudgetError` if isl does that wrongly.

    Pieces with a variable that no division defines stay apart, since checking their merger can take seconds.
    """
    of = _without_empty_pieces(of)
    if len(before := _convex_pieces(of)) < 2:
        return of.coalesce()
    if not all(points.remove_unknown_divs().plain_is_equal(points) for points, _ in before):
        return of
    merged = (of.neg().neg() if isinstance(of, isl.PwAff) else of).coalesce()  # a function is changed in place
    if len(after := _convex_pieces(merged)) < len(before) and not _is_merger(before, after):
        raise OverBudgetError
    return merged


def _convex_pieces(of: isl.Set | isl.Map | isl.PwAff) -> list[_Piece]:
    if isinstance(of, isl.PwAff):
        return [_Piece(points, form) for domain, form in of.get_pieces() for points in domain.get_basic_sets()]
    return list(map(_Piece, (of.wrap() if isinstance(of, isl.Map) else of).get_basic_sets()))


def _is_merger(parts: list[_Piece], wholes: list[_Piece]) -> bool:
    """Whether each whole is made of the parts in it, and no part is lost. Comparing the two unions takes far longer."""
    lost = dict(enumerate(parts))
    for whole in wholes:
        covered = isl.Set.empty(whole.points.get_space())
        for number, part in enumerate(parts):
            if part.lies_in(whole):
                covered = covered.union(part.points)
                lost.pop(number, None)
        if not whole.points.to_set().is_subset(covered):
            return False
    return all(part.points.is_empty() for part in lost.values())


def _without_empty_pieces(of: Pieced) -> Pieced:
    if isinstance(of, isl.Map):
        return _without_empty_pieces(of.wrap()).unwrap() if of.n_basic_map() > 1 else of
    if isinstance(of, isl.Set):
        if of.n_basic_set() == 1 or not _has_empty_piece(of):
            return of
        kept = (each.to_set() for each in of.get_basic_sets() if not each.is_empty())
        return functools.reduce(isl.Set.union, kept, isl.Set.empty(of.get_space()))
    if not any(_has_empty_piece(domain) for domain, _ in of.get_pieces()):
        return of
    pieces = (isl.PwAff.alloc(_without_empty_pieces(on), form) for on, form in of.get_pieces() if not on.is_empty())
    return functools.reduce(isl.PwAff.union_add, pieces, isl.PwAff.empty(of.get_space()))


def _has_empty_piece(points: isl.Set) -> bool:
    return points.involves_locals() and any(piece.is_empty() for piece in points.get_basic_sets())
