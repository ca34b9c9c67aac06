"""isl's functions and sets as 64-bit integer instructions."""

import functools
from collections.abc import Sequence
from typing import Any

import islpy as isl

from kfuse.fusion.emission.writer import KernelWriter
from kfuse.fusion.isl import sets
from kfuse.fusion.isl.budgets import OverBudgetError, one_question
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.fusion.launch import Buffer
from kfuse.ir.builder import Builder
from kfuse.ir.types import I32, I64
from kfuse.ir.values import FALSE, TRUE, Integer, Value, integer

_Op: Any = isl.ast_expr_op_type  # islpy's stubs misdescribe its enumerations
_Kind: Any = isl.ast_expr_type
_ARITHMETIC = {_Op.add: "add", _Op.sub: "sub", _Op.mul: "mul"}
_LOGIC = {_Op.and_: "and", _Op.and_then: "and", _Op.or_: "or", _Op.or_else: "or"}
_COMPARISONS = {_Op.eq: "eq", _Op.le: "sle", _Op.lt: "slt", _Op.ge: "sge", _Op.gt: "sgt"}
_DIVISIONS = {_Op.pdiv_q: "udiv", _Op.pdiv_r: "urem", _Op.div: "sdiv", _Op.zdiv_r: "srem"}


class Evaluator:
    """Evaluates at `coordinates`, which are known to lie in the bounded set `context`.

    What isl is to build is coalesced first, since its builder would do that without a check.
    """

    def __init__(self, builder: Builder, coordinates: Sequence[Value], context: isl.Set) -> None:
        self._builder, self.coordinates, self.context = builder, coordinates, context

    def value(self, function: isl.PwAff) -> Value:
        """Build the value of a function of the coordinates."""
        if (form := sets.as_linear(function)) is None:
            for axis in range(len(self.coordinates)):
                function = function.set_dim_id(sets.IN, axis, _name(axis))
            function = function.move_dims(isl.dim_type.param, 0, sets.IN, 0, len(self.coordinates))
            with one_question():
                expression = self._build.expr_from_pw_aff(coalesce(function.project_domain_on_params()))
            return self._emit(expression)
        total = integer(I64, form.constant)
        for coordinate, coefficient in zip(self.coordinates, form.coefficients, strict=True):
            if coefficient:
                total = self._builder.binary("add", self._builder.binary("mul", coordinate, coefficient), total)
        return total

    def holds(self, where: isl.Set) -> Value:
        """Build the condition that the coordinates lie in a set, which must be bounded."""
        if self.context.is_subset(where):
            return TRUE
        box = sets.bounds(where)
        if len(box) == 1 and sets.box(box).is_subset(where):
            return self._in_range(*box[0])
        with one_question():
            condition = _as_parameters(sets.gist(where, self.context)).compute_divs()
            expression = self._build.expr_from_set(coalesce(condition))
        return self._condition(expression)

    def _in_range(self, low: int, high: int) -> Value:
        """Spell the commonest guard the same way for every size, so that launches can share their code."""
        builder, (coordinate,), (least, _) = self._builder, self.coordinates, sets.bounds(self.context)[0]
        below = builder.compare("sle", coordinate, self._bound(high))
        if low <= least:
            return below
        return builder.binary("and", builder.compare("sge", coordinate, self._hoisted(integer(I64, low))), below)

    @functools.cached_property
    def _build(self) -> isl.AstBuild:
        return isl.AstBuild.from_context(_as_parameters(self.context))

    def _condition(self, expression: isl.AstExpr) -> Value:
        value = self._emit(expression)
        return (TRUE if value.value else FALSE) if isinstance(value, Integer) else value

    def _emit(self, expression: isl.AstExpr) -> Value:
        builder = self._builder
        if expression.get_type() == _Kind.int:
            return integer(I64, sets.number(expression.get_val()))
        if expression.get_type() == _Kind.id:
            return self.coordinates[_axis(expression)]
        kind, arguments = expression.get_op_type(), _arguments(expression)
        if kind in _LOGIC:
            return builder.binary(_LOGIC[kind], self._condition(arguments[0]), self._condition(arguments[1]))
        if kind in (_Op.cond, _Op.select):
            return builder.select(self._condition(arguments[0]), *map(self._emit, arguments[1:]))
        if kind not in (*_ARITHMETIC, _Op.minus) and max(map(self._magnitude, arguments)) >= 2**63:
            raise OverBudgetError  # sums and products may wrap, but not what is divided or compared
        first, *others = map(self._emit, arguments)
        if kind in _COMPARISONS:
            return builder.compare(_COMPARISONS[kind], self._hoisted(first), self._hoisted(others[0]))
        if kind in _ARITHMETIC:
            return builder.binary(_ARITHMETIC[kind], first, others[0])
        if kind in (_Op.min, _Op.max):
            name = "llvm.smin.i64" if kind == _Op.min else "llvm.smax.i64"
            return functools.reduce(lambda a, b: builder.call(I64, name, a, b), others, first)
        if kind == _Op.minus:
            return builder.binary("sub", integer(I64, 0), first)
        (divisor,) = others
        assert isinstance(divisor, Integer), kind
        return self._divide(kind, first, divisor.value, max(map(self._magnitude, arguments)) < 2**30)

    def _divide(self, kind: int, dividend: Value, divisor: int, is_narrow: bool) -> Value:
        builder = self._builder
        dividend = builder.resize(dividend, I32 if is_narrow else I64)  # a GPU divides 32-bit numbers much faster
        if kind == _Op.fdiv_q:
            lowered = builder.binary("sub", dividend, divisor - 1)
            dividend = builder.select(builder.compare("slt", dividend, 0), lowered, dividend)
        return builder.resize(builder.binary(_DIVISIONS.get(kind, "sdiv"), dividend, divisor), I64, signed=True)

    def _magnitude(self, expression: isl.AstExpr) -> int:
        """Return a bound on the absolute value."""
        if expression.get_type() == _Kind.int:
            return abs(sets.number(expression.get_val()))
        if expression.get_type() == _Kind.id:
            return max(map(abs, sets.extent(self.context, _axis(expression)) or (2**63,)))
        kind, sizes = expression.get_op_type(), list(map(self._magnitude, _arguments(expression)))
        if kind in (_Op.pdiv_q, _Op.fdiv_q, _Op.div):
            return sizes[0] // sizes[1] + 1
        if kind in (_Op.pdiv_r, _Op.zdiv_r):
            return sizes[1]
        return sizes[0] * sizes[1] if kind == _Op.mul else sum(sizes)

    def _hoisted(self, value: Value) -> Value:
        """Treat a constant as a bound, since it usually follows the size of the problem."""
        return self._bound(value.value) if isinstance(value, Integer) and abs(value.value) > 1 else value

    def _bound(self, value: int) -> Value:
        return integer(I64, value)


class Indexer(Evaluator):
    """An evaluator in a kernel's own body. It takes bounds as arguments, so that other sizes share the code."""

    def __init__(self, writer: KernelWriter, coordinates: Sequence[Value], context: isl.Set) -> None:
        super().__init__(writer.builder, coordinates, context)
        self.writer = writer

    def within(self, context: isl.Set) -> "Indexer":
        """Return an indexer for code that only the threads in `context` run."""
        return Indexer(self.writer, self.coordinates, context)

    def address(self, buffer: Buffer, offset: isl.PwAff) -> Value:
        """Build a pointer to an offset in a buffer."""
        distance = self.value(sets.plus(offset, -self.writer.origin(buffer)))
        return self._builder.offset(self.writer.pointer(buffer), distance)

    def _bound(self, value: int) -> Value:
        return self.writer.bound(value)


@functools.cache
def _name(axis: int) -> isl.Id:
    return isl.Id(f"c{axis}")


def _axis(identifier: isl.AstExpr) -> int:
    return int(identifier.get_id().get_name()[1:])


def _arguments(operation: isl.AstExpr) -> list[isl.AstExpr]:
    return [operation.get_op_arg(index) for index in range(operation.get_op_n_arg())]


def _as_parameters(points: isl.Set) -> isl.Set:
    rank = sets.rank_of(points)
    for axis in range(rank):
        points = points.set_dim_id(sets.SET, axis, _name(axis))
    return points.move_dims(isl.dim_type.param, 0, sets.SET, 0, rank).params()


def unflatten(writer: KernelWriter, number: Value, count: int, box: Sequence[tuple[int, int]]) -> list[Value]:
    """Return the coordinates in a box of a row-major number below `count`."""
    indexer = Indexer(writer, [number], sets.box([(0, count - 1)]))
    return [indexer.value(coordinate) for coordinate in sets.unflatten(sets.coordinate(1, 0), box)]
