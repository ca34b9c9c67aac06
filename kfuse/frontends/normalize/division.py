"""Restores the divisions by a constant that a compiler has spelled as multiplications and shifts.

No sequence is matched. Whatever is computed from one integer `x` and constants is followed as an exact function of
`x`, for negative, zero and positive `x` apart, so that sign bits are constants. A value becomes `x / d` only if it is
that for every `x` that the code can produce. This runs before instcombine, which would mix the steps with their
surroundings. LLVM's back ends turn the divisions into multiplications again.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kfuse.frontends.normalize.floor_affine import FloorAffine
from kfuse.frontends.normalize.unit import Unit
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Instruction
from kfuse.ir.rewriting import rewrite
from kfuse.ir.types import Int
from kfuse.ir.values import Integer, Local, Value, signed

_CASTS = ("zext", "sext", "trunc")
_LARGEST_IDS = {"tid.": 1023, "ntid.": 1024, "ctaid.x": 2**31 - 1, "ctaid.": 65535, "laneid": 31}
_DEEPEST_BOUND = 8
# A division takes up to eight steps. Without a limit, each link of a chain of multiplications, such as an unrolled
# random number generator, would be followed to the chain's end.
_LONGEST_SEQUENCE = 24


class _Quotient(NamedTuple):
    dividend: Value
    divisor: int
    is_signed: bool

    def build(self, builder: Builder, like: Value) -> Value:
        quotient = builder.binary("sdiv" if self.is_signed else "udiv", self.dividend, self.divisor)
        return builder.resize(quotient, like.type, signed=self.is_signed)


def restore_divisions(unit: Unit) -> None:
    """Make each quotient by a constant a `udiv` or an `sdiv`, which footprints can follow."""
    search = _Search(unit.entry)

    def restore(builder: Builder, instruction: Instruction) -> Value | None:
        if (quotient := search.quotients.get(instruction)) is None:
            return None
        value = quotient.build(builder, instruction.result)
        if mask := search.mask(instruction):
            return builder.binary("and", builder.binary("mul", value, _lowest_bit(mask)), mask)
        return value

    if search.quotients:
        rewrite(unit.entry, restore)


class _Search:
    """Tries each integer that may be a dividend, and collects the instructions that are its quotients."""

    def __init__(self, function: Function) -> None:
        self._sources: dict[Value, Instruction] = {}
        self._users: dict[Value, list[Instruction]] = defaultdict(list)
        for instruction in function.instructions():
            if isinstance(instruction.type, Int) and instruction.name is not None:
                self._sources[instruction.result] = instruction
                for operand in instruction.operands:
                    self._users[operand].append(instruction)
        self.quotients: dict[Instruction, _Quotient] = {}
        """For an `and`, the quotient is what its operand holds from the mask's lowest bit up."""
        for dividend in dict.fromkeys(self._dividends()):
            largest, half = self._largest(dividend), 1 << (_bits(dividend) - 1)
            if largest >= half:  # the top bit may be set, so it may be a signed number
                self._try(dividend, (1, half - 1), (0, 0), (-half, -1))
            if largest:
                self._try(dividend, (1, largest), (0, 0))

    def constant(self, value: Value) -> int | None:
        """Return the unsigned reading of a constant, which may still be behind casts."""
        if isinstance(value, Integer):
            return value.value % (1 << _bits(value))
        source = self._sources.get(value)
        if source is None or source.opcode not in _CASTS or (known := self.constant(source.operands[0])) is None:
            return None
        return (signed(known, _bits(source.operands[0])) if source.opcode == "sext" else known) % (1 << _bits(value))

    def mask(self, instruction: Instruction) -> int | None:
        return self.constant(instruction.operands[1]) if instruction.opcode == "and" else None

    def _dividends(self) -> Iterator[Value]:
        """Yield what is multiplied by a constant or asked for its sign, as it was before it was widened."""
        for instruction in self._sources.values():
            if instruction.opcode in ("mul", "lshr", "ashr"):
                value, amount = instruction.operands[0], self.constant(instruction.operands[1])
                if amount and (instruction.opcode == "mul" or amount >= _bits(value) // 2):
                    while (source := self._sources.get(value)) and source.opcode in ("zext", "sext"):
                        value = source.operands[0]
                    if isinstance(value, Local):
                        yield value

    def _try(self, dividend: Value, *ranges: tuple[int, int]) -> None:
        """Find the quotients of a dividend that lies in one of `ranges`, the first of which is the positive one."""
        is_signed, largest = any(low < 0 for low, _ in ranges), ranges[0][1]
        cases = [self._follow(dividend, low, high) for low, high in ranges]
        for value, positive in cases[0].results.items():
            if positive.slope <= 0 or positive.divisor == 1:
                continue
            divisor = positive.first_rise()
            is_plain = divisor == 1 or (not is_signed and divisor.bit_count() == 1)  # a shift says it as well
            if not is_plain and divisor <= largest and all(case.divides(value, divisor) for case in cases):
                self.quotients[self._sources[value]] = _Quotient(dividend, divisor, is_signed)

    def _follow(self, dividend: Value, low: int, high: int) -> "_Case":
        """Work out what is computed from a dividend and constants alone, within a few steps of it."""
        case, newest = _Case(self, dividend, low, high), [dividend]
        for _ in range(_LONGEST_SEQUENCE):
            newest = [user.result for value in newest for user in self._users[value] if case.learn(user)]
        return case

    def _largest(self, value: Value, depth: int = _DEEPEST_BOUND) -> int:
        """Return a bound on the unsigned reading. Compilers use shorter multipliers where they know one."""
        if (known := self.constant(value)) is not None:
            return known
        source, limit = self._sources.get(value), (1 << _bits(value)) - 1
        if source is None or not depth:
            return limit
        if source.opcode == "call":
            register = source.callee_name.partition("llvm.nvvm.read.ptx.sreg.")[2]
            return next((bound for name, bound in _LARGEST_IDS.items() if register.startswith(name)), limit)
        if divisor := self._modulus(source):
            return divisor - 1
        if (quotient := self._unsigned_quotient(value)) is not None:
            return min(limit, self._largest(quotient.dividend, depth - 1) // quotient.divisor)
        if source.opcode not in ("zext", "trunc", "and", "add", "mul", "lshr", "urem"):
            return limit
        first, *rest = (self._largest(operand, depth - 1) for operand in source.operands)
        match source.opcode:
            case "and" | "urem":
                return min(first, rest[0])
            case "add" | "mul":
                return min(limit, first + rest[0] if source.opcode == "add" else first * rest[0])
            case "lshr":
                return first >> min(self.constant(source.operands[1]) or 0, _bits(value))
        return min(limit, first)

    def _unsigned_quotient(self, value: Value) -> _Quotient | None:
        source = self._sources.get(value)
        quotient = self.quotients.get(source) if source and source.opcode != "and" else None
        return quotient if quotient and not quotient.is_signed else None

    def _modulus(self, instruction: Instruction) -> int | None:
        """Return `d` if an instruction is `x - x / d * d` or `x / d * -d + x`, without sign."""
        if instruction.opcode not in ("add", "sub"):
            return None
        whole, part = instruction.operands if instruction.opcode == "sub" else reversed(instruction.operands)
        product = self._sources.get(part)
        if product is None or product.opcode != "mul" or not (quotient := self._unsigned_quotient(product.operands[0])):
            return None
        factor = quotient.divisor if instruction.opcode == "sub" else (1 << _bits(whole)) - quotient.divisor
        return quotient.divisor if (quotient.dividend, factor) == (whole, self.constant(product.operands[1])) else None


class _Case:
    """Values as functions of a dividend from `low` to `high`. An n-bit value is congruent to its function mod 2^n."""

    def __init__(self, search: _Search, dividend: Value, low: int, high: int) -> None:
        self._search, self._low, self._high = search, low, high
        self._values = {dividend: FloorAffine(1, 0)}
        self.results: dict[Value, FloorAffine] = {}
        """The values that may be quotients; for an `and`, its operand from the mask's lowest bit up."""

    def learn(self, instruction: Instruction) -> bool:
        """Work out an instruction if its operands are known, and return whether its result has become known."""
        operands = [known for operand in instruction.operands if (known := self._known(operand)) is not None]
        if instruction.result in self._values or len(operands) < len(instruction.operands):
            return False
        if (mask := self._search.mask(instruction)) and mask % 2 == 0:
            self.results[instruction.result] = operands[0] // _lowest_bit(mask)
        elif (result := self._apply(instruction, *operands)) is not None:
            if result(self._low) == result(self._high):
                result = FloorAffine(0, result(self._low))
            self.results[instruction.result] = self._values[instruction.result] = result
        return instruction.result in self._values

    def divides(self, value: Value, divisor: int) -> bool:
        """Whether a result is the dividend over `divisor`, rounded towards zero."""
        if (result := self.results.get(value)) is None:
            return False
        quotient = FloorAffine(1, divisor - 1 if self._low < 0 else 0, divisor)
        excess = result(self._low) - quotient(self._low)
        return excess % (1 << _bits(value)) == 0 and result.shifted(0, -excess).equals(quotient, self._low, self._high)

    def _known(self, value: Value) -> FloorAffine | None:
        constant = self._search.constant(value)
        return self._values.get(value) if constant is None else FloorAffine(0, signed(constant, _bits(value)))

    def _apply(self, instruction: Instruction, *operands: FloorAffine) -> FloorAffine | None:
        bits = _bits(instruction.operands[0])
        match instruction.opcode, operands:
            case "trunc", (value,):
                return value
            case "zext" | "sext", (value,):
                return self._reading(value, bits, is_signed=instruction.opcode == "sext")
            case "add" | "sub", (left, right):
                return left.plus(right if instruction.opcode == "add" else -right)
            case "mul", (left, right):
                return left.times(right)
            case "shl", (value, FloorAffine(0, amount, 1)) if 0 <= amount < bits:
                return value.times(FloorAffine(0, 1 << amount))
            case "lshr" | "ashr", (value, FloorAffine(0, amount, 1)) if 0 <= amount < bits:
                number = self._reading(value, bits, is_signed=instruction.opcode == "ashr")
                return number and number // (1 << amount)
            case "and", (value, FloorAffine(0, mask, 1)) if mask > 0 and mask & (mask + 1) == 0:
                return self._reading(value, mask.bit_length(), is_signed=False)
        return None

    def _reading(self, value: FloorAffine, bits: int, *, is_signed: bool) -> FloorAffine | None:
        """Return the number that the low bits of a value spell, unless that wraps somewhere in the range."""
        least = -(1 << (bits - 1)) if is_signed else 0
        first, last = ((value(x) - least) >> bits for x in (self._low, self._high))
        return value.shifted(0, -first << bits) if first == last else None


def _lowest_bit(mask: int) -> int:
    return mask & -mask


def _bits(value: Value) -> int:
    assert isinstance(value.type, Int), value
    return value.type.bits
