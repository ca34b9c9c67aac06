"""LLVM's integer operations on isl functions.

An n-bit value is a function that is congruent to it modulo 2^n, so sums and products need no care. Only an operation
that reads a value as a number asks for its `signed` or `unsigned` reading. The functions are partial: where a value may
have wrapped, or depends on data, they are undefined, and that means "unknown".
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import islpy as isl

from kfuse.fusion.isl import sets
from kfuse.fusion.isl.coalescing import coalesce
from kfuse.ir.values import signed as wrap_signed

_MOST_PIECES = 16
_MOST_DIVISIONS = 6
_MOST_RUNS = 3
_MOST_PERIODS = 3
_LARGEST_DIVISOR = 2**40
_WORD_MODULUS = 2**31

_COMPARISONS: dict[str, tuple[Callable[[isl.PwAff, isl.PwAff], isl.Set], ...]] = {
    "eq": (isl.PwAff.eq_set, isl.PwAff.ne_set),
    "ne": (isl.PwAff.ne_set, isl.PwAff.eq_set),
    "lt": (isl.PwAff.lt_set, isl.PwAff.ge_set),
    "le": (isl.PwAff.le_set, isl.PwAff.gt_set),
    "gt": (isl.PwAff.gt_set, isl.PwAff.le_set),
    "ge": (isl.PwAff.ge_set, isl.PwAff.lt_set),
}

BIT_COUNTS: dict[str, Callable[[int, int], int]] = {
    "ctpop": lambda number, _: number.bit_count(),
    "ctlz": lambda number, bits: bits - number.bit_length(),
    "cttz": lambda number, bits: (number & -number).bit_length() - 1 if number else bits,
}


class Truth(NamedTuple):
    """Where a condition is known to hold, and where it is known not to."""

    true: isl.Set
    false: isl.Set

    def negated(self) -> "Truth":
        return Truth(self.false, self.true)

    def both(self, other: "Truth") -> "Truth":
        return Truth(self.true.intersect(other.true), coalesce(self.false.union(other.false)))

    def either(self, other: "Truth") -> "Truth":
        return self.negated().both(other.negated()).negated()

    def choose(self, if_true: isl.PwAff, if_false: isl.PwAff) -> isl.PwAff:
        return if_true.intersect_domain(self.true).union_add(if_false.intersect_domain(self.false))


def _is_tractable(value: isl.PwAff) -> bool:
    """Hashes and the like would cost isl seconds, and prove nothing."""
    forms = [form for _, form in value.get_pieces()]
    divisors = (form.get_div(k).get_denominator_val() for form in forms for k in range(form.dim(sets.DIV)))
    return (
        value.n_piece() <= _MOST_PIECES
        and all(form.dim(sets.DIV) <= _MOST_DIVISIONS for form in forms)
        and all(sets.number(divisor) <= _LARGEST_DIVISOR for divisor in divisors)
        and not any(map(_mixes_moduli, forms))
    )


def _mixes_moduli(form: isl.Aff) -> bool:
    """Whether one number is divided in ways that are not its digits, as in `i % 7 + i % 11`.

    isl's numbers then grow so long that its budget, which counts steps, no longer bounds its time.
    """
    divisors: dict[tuple[bool, ...], set[int]] = {}
    for division in map(form.get_div, range(form.dim(sets.DIV))):
        divisor = division.get_denominator_val()
        plain, nested = (
            [abs(sets.number(division.get_coefficient_val(kind, k).mul(divisor))) for k in range(division.dim(kind))]
            for kind in (sets.IN, sets.DIV)
        )
        if not any(nested):
            divisors.setdefault(tuple(map(bool, plain)), set()).add(sets.number(divisor))
        elif 1 not in plain + nested:  # a scrambled number is divided again
            return True
    return any(large % small for each in divisors.values() for small, large in itertools.pairwise(sorted(each)))


class Arithmetic:
    """Operations on values of `bits` bits. Results hold within `context`, where the operation may run."""

    def __init__(self, bits: int, context: isl.Set) -> None:
        self.bits, self.context = bits, context
        self.rank = sets.rank_of(context)
        self.unknown = sets.constant(self.rank, 0).intersect_domain(sets.empty(self.rank))

    def signed(self, value: isl.PwAff) -> isl.PwAff:
        return self._reading(value, -(1 << self.bits - 1))

    def unsigned(self, value: isl.PwAff) -> isl.PwAff:
        return self._reading(value, 0)

    def _reading(self, value: isl.PwAff, least: int) -> isl.PwAff:
        modulus = 1 << self.bits
        if (known := sets.as_constant(value)) is not None:
            return sets.plus(value, (known - least) % modulus + least - known)
        fits = sets.between(value, least, least + modulus - 1)
        if self.context.intersect(value.domain()).is_subset(fits):
            return value
        reading = value.intersect_domain(fits)
        if least == 0:  # a small negative number, as in the range check `unsigned(i - 1) < n`
            negative = sets.between(value, -modulus, -1)
            if not self.context.is_disjoint(negative):
                reading = reading.union_add(sets.plus(value, modulus).intersect_domain(negative))
        return reading

    def compare(self, predicate: str, left: isl.PwAff, right: isl.PwAff) -> Truth:
        read = self.unsigned if predicate[0] == "u" else self.signed
        left, right = read(left), read(right)
        return Truth(*(where(left, right) for where in _COMPARISONS[predicate[-2:]]))

    def count_bits(self, operation: str, value: isl.PwAff) -> isl.PwAff:
        """Only for a constant, such as an extent that the kernel tests for being a power of two."""
        if (known := sets.as_constant(value)) is None:
            return self.unknown
        count = BIT_COUNTS[operation](known % (1 << self.bits), self.bits)
        return sets.constant(self.rank, count).intersect_domain(value.domain())

    def apply(self, operation: str, left: isl.PwAff, right: isl.PwAff) -> isl.PwAff:
        result = self._apply(operation, left, right)
        if result.n_piece() > _MOST_PIECES:  # an index that is clamped at both ends often reaches only one
            result = result.intersect_domain(self.context)
        if result.n_piece() > 1:
            result = coalesce(result)
        return result if _is_tractable(result) else self.unknown

    def _apply(self, operation: str, left: isl.PwAff, right: isl.PwAff) -> isl.PwAff:
        match operation:
            case "add":
                return left.add(right)
            case "sub":
                return left.sub(right)
            case "smin" | "smax" | "umin" | "umax":
                read = self.signed if operation[0] == "s" else self.unsigned
                return read(left).min(read(right)) if operation.endswith("min") else read(left).max(read(right))
            case "usub.sat":
                return self.unsigned(left).sub(self.unsigned(right)).max(sets.constant(self.rank, 0))
            case "abs":
                return self.signed(left).max(self.signed(left).neg())
        if operation in ("mul", "and", "or", "xor") and self._constant(right) is None:
            left, right = right, left
        if (constant := self._constant(right)) is None:
            return self._disjoint_sum(left, right) if operation in ("or", "xor") else self.unknown
        return self._with_constant(operation, left, constant).intersect_domain(right.domain())

    def _constant(self, value: isl.PwAff) -> int | None:
        known = sets.as_constant(value)
        return None if known is None else wrap_signed(known, self.bits)

    def _with_constant(self, operation: str, value: isl.PwAff, constant: int) -> isl.PwAff:
        if (known := self._constant(value)) is not None and operation in ("and", "or", "xor"):
            result = {"and": known & constant, "or": known | constant, "xor": known ^ constant}[operation]
            return sets.constant(self.rank, result).intersect_domain(value.domain())
        divisor = constant % (1 << self.bits)
        match operation:
            case "mul":
                return self._times(value, constant)
            case "shl" if 0 <= constant < self.bits:
                return self._times(value, 1 << constant)
            case "lshr" | "ashr" if 0 <= constant < self.bits:
                read = self.unsigned if operation == "lshr" else self.signed
                is_sign = constant == self.bits - 1  # as Python's `//` asks for
                return (self._floor_divide if is_sign else sets.floor_divide)(read(value), 1 << constant)
            case "udiv" if constant:
                return self._floor_divide(self.unsigned(value), divisor)
            case "urem" if constant:
                value = self.unsigned(value)
                return value.sub(self._floor_divide(value, divisor).scale_val(sets.val(divisor)))
            case "sdiv" | "srem" if constant:
                quotient = self._truncating_divide(self.signed(value), constant)
                return quotient if operation == "sdiv" else value.sub(quotient.scale_val(sets.val(constant)))
            case "and":
                return self._masked(value, constant)
            case "or":
                return sets.plus(value.sub(self._masked(value, constant)), constant)
            case "xor":
                return sets.plus(value.sub(self._masked(value, constant).scale_val(sets.val(2))), constant)
        return self.unknown

    def _times(self, value: isl.PwAff, factor: int) -> isl.PwAff:
        """LLVM clears the bits that a product drops, so that `(i - 1) * 4` has a huge constant in place of -1."""
        product, modulus = value.scale_val(sets.val(factor)), 1 << self.bits
        constants = (form.get_constant_val().floor() for _, form in product.get_pieces())
        turns = {(sets.number(constant) + modulus // 4) // modulus for constant in constants}
        return sets.plus(product, -modulus * min(turns)) if len(turns) == 1 and min(turns) > 0 else product

    def _floor_divide(self, value: isl.PwAff, divisor: int) -> isl.PwAff:
        """A quotient with few values, as at a periodic edge, is a choice of constants, which isl finds far easier."""
        extent = sets.extent(self.context.apply(value.as_map()))
        quotients = range(extent[0] // divisor, extent[1] // divisor + 1) if extent else range(0)
        if not quotients or quotients.stop - quotients.start > _MOST_PERIODS:
            return sets.floor_divide(value, divisor)
        pieces = (
            sets.constant(self.rank, each).intersect_domain(
                sets.between(value, each * divisor, (each + 1) * divisor - 1)
            )
            for each in quotients
        )
        return functools.reduce(isl.PwAff.union_add, pieces)

    def _truncating_divide(self, value: isl.PwAff, divisor: int) -> isl.PwAff:
        quotient = self._floor_divide(value, abs(divisor))
        if not self.context.is_subset(value.nonneg_set()):
            towards_zero = self._floor_divide(value.neg(), abs(divisor)).neg()
            quotient = Truth(value.nonneg_set(), value.neg().pos_set()).choose(quotient, towards_zero)
        return quotient if divisor > 0 else quotient.neg()

    def _masked(self, value: isl.PwAff, mask: int) -> isl.PwAff:
        """Return `value & mask` for a mask that is a few runs of ones, or the complement of such."""
        if mask < 0:
            return value.sub(self._masked(value, ~mask))
        flips = mask ^ mask << 1  # where a run starts or stops
        edges = [1 << bit for bit in range(flips.bit_length()) if flips >> bit & 1] or [1, 1]
        if len(edges) > 2 * _MOST_RUNS:
            return self.unknown
        runs = zip(edges[::2], edges[1::2], strict=True)
        return functools.reduce(isl.PwAff.add, (self._modulo(value, b).sub(self._modulo(value, a)) for a, b in runs))

    def _modulo(self, value: isl.PwAff, modulus: int) -> isl.PwAff:
        if modulus > 1 and self.context.is_subset(sets.between(value, 0, modulus - 1)):
            return value
        if modulus >= _WORD_MODULUS and sets.extent(self.context.apply(value.as_map())) is None:
            # A counter that is cut to a word. Its loop ends long before a second wrap, which costs isl dearly.
            near_zero = value.intersect_domain(sets.between(value, -modulus, modulus - 1))
            return Truth(value.nonneg_set(), value.neg().pos_set()).choose(near_zero, sets.plus(near_zero, modulus))
        return value.mod_val(sets.val(modulus))

    def _disjoint_sum(self, left: isl.PwAff, right: isl.PwAff) -> isl.PwAff:
        """Return `left | right` where one is a multiple of a power of two, and the other is smaller than that."""
        for high, low in ((left, right), (right, left)):
            bounds = sets.extent(self.context.apply(low.as_map()))
            if bounds is not None and bounds[0] >= 0:
                apart = high.mod_val(sets.val(1 << bounds[1].bit_length())).zero_set()
                if self.context.is_subset(apart):
                    return high.add(low)
        return self.unknown
