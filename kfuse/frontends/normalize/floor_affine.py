"""Functions of the form `floor((slope * x + offset) / divisor)`, on unbounded integers. Every operation is exact."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class FloorAffine:
    """It is monotonic, so its values at the ends of a range bound all the others."""

    slope: int
    offset: int
    divisor: int = 1

    def __call__(self, x: int) -> int:
        return (self.slope * x + self.offset) // self.divisor

    def __neg__(self) -> FloorAffine:
        return FloorAffine(-self.slope, self.divisor - 1 - self.offset, self.divisor)

    def __floordiv__(self, divisor: int) -> FloorAffine:
        return FloorAffine(self.slope, self.offset, self.divisor * divisor)

    def shifted(self, slope: int, offset: int) -> FloorAffine:
        """Return the sum with `slope * x + offset`."""
        return FloorAffine(self.slope + slope * self.divisor, self.offset + offset * self.divisor, self.divisor)

    def times(self, other: FloorAffine) -> FloorAffine | None:
        """Return the product, if that is of this form too."""
        if self.divisor != 1 or other.divisor != 1 or (self.slope and other.slope):
            return None
        return FloorAffine(self.slope * other.offset + self.offset * other.slope, self.offset * other.offset)

    def plus(self, other: FloorAffine) -> FloorAffine | None:
        """Return the sum, if that is of this form too."""
        fine, coarse = sorted((self, other), key=lambda each: each.divisor)
        if fine.divisor == 1:
            return coarse.shifted(fine.slope, fine.offset)
        # (line - fine) // 2 + fine is (line + fine) // 2, as compilers spell a mean that must not overflow.
        line = (coarse.slope + fine.slope) // fine.divisor, (coarse.offset + fine.offset) // fine.divisor
        return fine.shifted(*line) // 2 if coarse == (-fine).shifted(*line) // 2 else None

    def first_rise(self) -> int:
        """Return the least x at which a rising function is higher than at zero."""
        return -((self.offset % self.divisor - self.divisor) // self.slope)

    def equals(self, quotient: FloorAffine, low: int, high: int) -> bool:
        """Whether this is the same, from `low` to `high`, as a function whose slope is one.

        Being monotonic, it is if they agree at both ends of each of the quotient's steps. For either end that is two
        inequalities that are linear in the number of the step, so the first and the last step in range settle it.
        """
        width = quotient.divisor
        first, last = low + -(low + quotient.offset) % width, high - (high + quotient.offset) % width
        ends = (low, first - 1, first, first + width - 1, last - 1, last, high)
        return all(self(x) == quotient(x) for x in ends if low <= x <= high)
