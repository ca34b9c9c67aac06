"""Small conveniences over isl. Every space is an unnamed tuple of integers, without parameters."""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import islpy as isl

from kfuse.fusion.isl.budgets import OverBudgetError, has_budget_left, one_question
from kfuse.fusion.isl.coalescing import coalesce

IN, OUT, SET, DIV = isl.dim_type.in_, isl.dim_type.out, isl.dim_type.set, isl.dim_type.div

P = ParamSpec("P")
T = TypeVar("T")
Simplified = TypeVar("Simplified", isl.Set, isl.PwAff)

LOCK = threading.RLock()
"""Guards isl's one context, and so all of fusion."""

_MOST_REMEMBERED = 4096


class Form(NamedTuple):
    """A linear function with integer coefficients."""

    coefficients: tuple[int, ...]
    constant: int

    @property
    def function(self) -> isl.PwAff:
        return _linear(self.coefficients, self.constant)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def compose(outer: Form, arguments: tuple[Form, ...]) -> Form:
    """Return a form of other forms. This is much quicker than isl's composition."""
    terms = list(zip(outer.coefficients, arguments, strict=True))
    axes = range(len(arguments[0].coefficients))
    coefficients = tuple(sum(weight * form.coefficients[axis] for weight, form in terms) for axis in axes)
    return Form(coefficients, outer.constant + sum(weight * form.constant for weight, form in terms))


# Text, numbers and remembered questions


def text(of: Any) -> str:
    """Return the text of an isl object. Use it for `str`, since isl prints nonsense or crashes as a budget ends."""
    context = isl.DEFAULT_CONTEXT
    limit = context.get_max_operations()
    context.set_max_operations(0)
    try:
        printed: str | None = of.to_str()
    finally:
        context.set_max_operations(limit)
    if printed is None or not has_budget_left():
        raise OverBudgetError
    return printed


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def parse_relation(spelling: str) -> isl.Map:
    """isl's parser takes longer than most questions do."""
    return isl.Map(spelling)


def val(number: int) -> isl.Val:
    """Return a Python integer of any size as an isl value."""
    return isl.Val(number) if abs(number) < 2**62 else isl.Val(str(number))


def number(value: isl.Val) -> int:
    if (digits := value.to_str()) is None:  # the budget ended as isl printed
        raise OverBudgetError
    return int(digits)


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """Memoise a function of isl objects by their text, since members that index alike ask the same questions.

    Printing takes about as long as one easy question, so this pays only around hard ones. Each counts as
    `one_question`.
    """
    answers: dict[tuple[str, ...], T] = {}

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        assert not keywords
        if (key := tuple(map(text, arguments))) not in answers:
            if len(answers) >= _MOST_REMEMBERED:
                answers.clear()
            with one_question():
                answers[key] = function(*arguments, **keywords)
        return answers[key]

    return call


@remembered
def is_subset(one: isl.Map, other: isl.Map) -> bool:
    return one.is_subset(other)


@remembered
def is_singleton(points: isl.Set) -> bool:
    return points.is_singleton()


# Making sets


@functools.cache
def universe(rank: int) -> isl.Set:
    return isl.Set.universe(isl.Space.set_alloc(isl.DEFAULT_CONTEXT, 0, rank))


def empty(rank: int) -> isl.Set:
    return isl.Set.empty(universe(rank).get_space())


def box(bounds: Iterable[tuple[int, int]]) -> isl.Set:
    """Return the points between inclusive bounds."""
    bounds = list(bounds)
    points = universe(len(bounds))
    for axis, (low, high) in enumerate(bounds):
        points = points.lower_bound_val(SET, axis, val(low)).upper_bound_val(SET, axis, val(high))
    return points


def single(point: Iterable[int]) -> isl.Set:
    """Return the set of one point."""
    return _point(tuple(point)).to_set()


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _point(coordinates: tuple[int, ...]) -> isl.Point:
    point = isl.Point.zero(universe(len(coordinates)).get_space())
    for axis, value in enumerate(coordinates):
        point = point.set_coordinate_val(SET, axis, val(value))
    return point


def between(function: isl.PwAff, low: int, high: int) -> isl.Set:
    """Return where `low <= function <= high`."""
    return plus(function, -low).nonneg_set().intersect(plus(function.neg(), high).nonneg_set())


def union(parts: Iterable[isl.Set], rank: int) -> isl.Set:
    return coalesce(functools.reduce(isl.Set.union, parts, empty(rank)))


def keep_dims(points: isl.Set, count: int) -> isl.Set:
    """Return the set on its first `count` dimensions, by projecting others out or by adding free ones."""
    extra = rank_of(points) - count
    return points.project_out(SET, count, extra) if extra >= 0 else points.add_dims(SET, -extra)


# Making functions and relations


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def constant(rank: int, value: int) -> isl.PwAff:
    return isl.PwAff.val_on_domain(universe(rank), val(value))


@functools.cache
def coordinate(rank: int, axis: int) -> isl.PwAff:
    return isl.PwAff.var_on_domain(isl.LocalSpace.from_space(universe(rank).get_space()), SET, axis)


@functools.cache
def identity(rank: int) -> tuple[isl.PwAff, ...]:
    """Return the function of each coordinate."""
    return tuple(coordinate(rank, axis) for axis in range(rank))


def linear(coefficients: Sequence[int], offset: int = 0) -> isl.PwAff:
    return _linear(tuple(coefficients), offset)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _linear(coefficients: tuple[int, ...], offset: int) -> isl.PwAff:
    rank = len(coefficients)
    total = constant(rank, offset)
    for axis, coefficient in enumerate(coefficients):
        total = total.add(coordinate(rank, axis).scale_val(val(coefficient))) if coefficient else total
    return total


def plus(function: isl.PwAff, amount: int) -> isl.PwAff:
    return function.add_constant_val(val(amount)) if amount else function


def floor_divide(function: isl.PwAff, divisor: int) -> isl.PwAff:
    return (function if divisor > 0 else function.neg()).scale_down_val(val(abs(divisor))).floor()


def flatten(functions: Sequence[isl.PwAff], extents: Sequence[int]) -> isl.PwAff:
    """Return the row-major number of these coordinates."""
    total = functions[0]
    for function, size in zip(functions[1:], extents[1:], strict=True):
        total = total.scale_val(val(size)).add(function)
    return total


def unflatten(index: isl.PwAff, box: Sequence[tuple[int, int]]) -> list[isl.PwAff]:
    """Return the coordinates of a row-major number in a box. The outermost may run past its end."""
    coordinates = []
    for low, high in reversed(box[1:]):
        coordinates.append(plus(index.mod_val(val(high - low + 1)), low))
        index = floor_divide(index, high - low + 1)
    return [plus(index, box[0][0]), *reversed(coordinates)]


def stack(functions: Sequence[isl.PwAff]) -> isl.PwMultiAff:
    """Return the function to the tuple of these functions' values."""
    return functools.reduce(isl.PwMultiAff.flat_range_product, map(isl.PwMultiAff.from_pw_aff, functions))


def translation(step: Sequence[int]) -> isl.Map:
    """Return the relation from each point to the one that lies `step` further on."""
    return stack(list(map(plus, identity(len(step)), step))).as_map()


def bytes_at(offset: isl.PwAff, size: int) -> isl.Map:
    """Return the relation to the `size` bytes that start at `offset`."""
    return offset.as_map().apply_range(_spread(size))


@functools.cache
def _spread(size: int) -> isl.Map:
    return isl.Map(f"{{ [start] -> [byte] : start <= byte < start + {size} }}")


def keep_inputs(relation: isl.Map, count: int) -> isl.Map:
    """As `keep_dims`, for the domain of a relation."""
    extra = relation.dim(IN) - count
    return relation.project_out(IN, count, extra) if extra >= 0 else relation.add_dims(IN, -extra)


def keep_arguments(function: isl.PwAff, count: int) -> isl.PwAff:
    """Return the function of its first `count` arguments, with any others at 0."""
    given = function.dim(IN)
    arguments = [coordinate(count, axis) if axis < count else constant(count, 0) for axis in range(given)]
    return function.pullback_pw_multi_aff(stack(arguments))


# Reading sets


def rank_of(points: isl.Set) -> int:
    return points.dim(SET)


def extent(points: isl.Set, axis: int = 0) -> tuple[int, int] | None:
    """Return the least and the greatest coordinate, or None if the set is empty or has no bound."""
    ends = [end for piece in _pieces(points) for end in (piece.dim_min_val(axis), piece.dim_max_val(axis))]
    numbers = [number(end) for end in ends if end.is_int()]
    return (min(numbers), max(numbers)) if ends and len(numbers) == len(ends) else None


def _pieces(points: isl.Set) -> list[isl.Set]:
    """Return convex parts to optimise over one by one. Over a union whose first part is empty, isl counts 0 in."""
    if points.n_basic_set() == 1:
        return [points]
    return [isl.Set.from_basic_set(piece) for piece in points.get_basic_sets() if not piece.is_empty()]


def bounds(points: isl.Set) -> list[tuple[int, int]]:
    """Return the bounding box, which is empty if the set is."""
    return [extent(points, axis) or (0, -1) for axis in range(rank_of(points))]


def boxes(points: isl.Set) -> list[list[tuple[int, int]]]:
    """Return the bounding box of each convex part."""
    return list(map(bounds, _pieces(points)))


def volume(box: Iterable[tuple[int, int]]) -> int:
    return math.prod(high - low + 1 for low, high in box)


def centre(box: Iterable[tuple[int, int]]) -> list[int]:
    return [(low + high) // 2 for low, high in box]


def sample(points: isl.Set) -> list[int]:
    """Return some point of a set that is not empty."""
    point = points.sample_point()
    return [number(point.get_coordinate_val(SET, axis)) for axis in range(rank_of(points))]


def ascending(numbers: isl.Set) -> Iterator[int]:
    """Yield a bounded set of one dimension, as far as it is asked for."""
    while not numbers.is_empty():
        yield (first := least(numbers)[0])
        numbers = numbers.lower_bound_val(SET, 0, val(first + 1))


def least(points: isl.Set) -> list[int]:
    """Return the lexicographically first point of a bounded set that is not empty. isl's `lexmin` fails on some."""
    return min(map(_least_of_convex, _pieces(points)))


def _least_of_convex(points: isl.Set) -> list[int]:
    point = []
    for axis in range(rank_of(points)):
        points = points.fix_val(SET, axis, lowest := points.dim_min_val(axis))
        point.append(number(lowest))
    return point


# Reading functions


def value_at(function: isl.PwAff, point: Sequence[int]) -> int | None:
    """Return a function's value, or None where it has none."""
    value = function.eval(_point(tuple(point)))
    return number(value) if value.is_int() else None


def as_constant(function: isl.PwAff) -> int | None:
    """Return the value of a function that is spelled as one constant."""
    if not function.is_cst():
        return None
    values = {number(piece.get_constant_val()) for _, piece in function.get_pieces()}
    return values.pop() if len(values) == 1 else None


def as_linear(function: isl.PwAff) -> Form | None:
    """Return the form of a function that is spelled as one linear piece with integer coefficients."""
    if function.n_piece() != 1:
        return None
    ((_, form),) = function.get_pieces()
    if form.involves_locals() or not form.get_denominator_val().is_one():
        return None
    coefficients = tuple(number(form.get_coefficient_val(IN, axis)) for axis in range(form.dim(IN)))
    return Form(coefficients, number(form.get_constant_val()))


def linear_hull(graph: isl.Map) -> Form | None:
    """Return the linear form of a function's graph, if it has one."""
    hull = isl.Map.from_basic_map(graph.affine_hull().remove_divs())
    return as_linear(hull.as_pw_multi_aff().get_at(0)) if hull.is_single_valued() else None


def divisors(of: isl.PwAff | isl.Set) -> set[int]:
    """Return the numbers that a function's values, or a set's constraints, divide by."""
    forms = [form for _, form in of.get_pieces()] if isinstance(of, isl.PwAff) else of.compute_divs().get_basic_sets()
    return {number(form.get_div(k).get_denominator_val()) for form in forms for k in range(form.dim(DIV))}


# Simplifying and solving


def tidy(points: isl.Set) -> isl.Set:
    """Return the same set, without the divisions that it does not need."""
    points = coalesce(points)
    if not points.involves_locals():
        return points
    with one_question():
        plain = coalesce(points.remove_divs())
        return plain if plain.is_subset(points) else points


def gist(of: Simplified, context: isl.Set) -> Simplified:
    """Return what is equal within `context`, and simpler if isl manages: some divisions trip its own assertion."""
    try:
        with one_question():
            return of.gist(context)
    except isl.Error as error:
        if "dim == bmap_total" not in str(error):
            raise
        return of


def simplify(function: isl.PwAff, domain: isl.Set) -> isl.PwAff:
    """Return a function that is equal on `domain`: a linear one, defined everywhere, if there is one.

    It is an integer outside `domain` too. On even numbers isl spells `floor(i / 2)` as `i / 2`, and would then drop the
    odd ones from the function's graph without a word.
    """
    return form.function if (form := as_linear(function)) else _simplify_bent(function, domain)


@remembered
def _simplify_bent(function: isl.PwAff, domain: isl.Set) -> isl.PwAff:
    function = coalesce(gist(function, domain))
    form = as_linear(function) or linear_hull(function.intersect_domain(domain).as_map())
    return form.function if form else function.floor()


def simplify_tuple(function: isl.PwMultiAff, domain: isl.Set) -> isl.PwMultiAff:
    return stack([simplify(function.get_at(axis), domain) for axis in range(function.dim(OUT))])


def lexmin(relation: isl.Map) -> isl.PwMultiAff:
    """Return the function from each argument to the lexicographically first of its values.

    isl's answer is checked, since it is wrong for some relations with a modulus, and raises no error then. That depends
    on how the relation was built, so its text gets a second try.
    """
    if _is_lexmin(function := relation.lexmin_pw_multi_aff(), relation):
        return function
    if _is_lexmin(function := parse_relation(text(relation)).lexmin_pw_multi_aff(), relation):
        return function
    raise OverBudgetError


def _is_lexmin(function: isl.PwMultiAff, relation: isl.Map) -> bool:
    graph = function.as_map()
    earlier = graph.apply_range(isl.Map.lex_gt(relation.get_space().range()))
    return graph.is_subset(relation) and relation.domain().is_subset(graph.domain()) and earlier.is_disjoint(relation)
