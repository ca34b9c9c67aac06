"""The GPU's approximate functions of a `float`, each within the error that PTX documents.

They are built from IEEE operations alone, with no branch. So LLVM can vectorise them, and vectorised, scalar and
constant-folded code all give the same bits.
"""

import math
from collections.abc import Sequence

from kfuse.backends.host.code import Term
from kfuse.ir.types import F32, F64

_BIAS, _FRACTION_BITS = 127, 23
_ROUNDER = 1.5 * 2**_FRACTION_BITS  # adding it leaves a number's nearest integer in the low bits


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("fma", x, coefficient)
    return total


def _power_of_two(exponent: Term) -> Term:
    return ((exponent + _BIAS) << _FRACTION_BITS).cast("bitcast", F32)


def ex2(x: Term) -> Term:
    """Split off the nearest integer, and sum Taylor's series for the rest."""
    x = x.unless(x < -160, -160).unless(x > 130, 130)
    rounded = x + _ROUNDER
    whole = rounded.bits - x.like(_ROUNDER).bits
    power = _polynomial(x - (rounded - _ROUNDER), [math.log(2) ** n / math.factorial(n) for n in range(8)])
    half = x.code.term(x.code.binary("ashr", whole, 1))  # in two steps, to reach subnormal numbers and infinity
    return power * _power_of_two(half) * _power_of_two(whole - half)


def lg2(x: Term) -> Term:
    """Split off the exponent, so that the rest is within a factor of sqrt(2) of one, and sum a series for that."""
    is_tiny = x < 2.0 ** (1 - _BIAS)
    bits = x.unless(is_tiny, x * 2.0**32).bits
    exponent = x.code.term(x.code.binary("ashr", bits - x.like(math.sqrt(0.5)).bits, _FRACTION_BITS))
    near_one = (bits - (exponent << _FRACTION_BITS)).cast("bitcast", F32)
    ratio = (near_one - 1) / (near_one + 1)  # ln m = 2 atanh((m - 1) / (m + 1))
    series = _polynomial(ratio * ratio, [2 / math.log(2) / n for n in range(1, 11, 2)])
    result = ratio.apply("fma", series, exponent.unless(is_tiny, exponent - 32).cast("sitofp", F32))
    return result.where(x < math.inf, x).unless(x.equals(0), -math.inf).unless(x < 0, math.nan)


def _turns(x: Term) -> Term:
    """Return an angle in whole turns, from -1/2 to 1/2."""
    turns = x.to(F64) * (1 / math.tau)
    return turns - turns.apply("roundeven")


def _series_of_turns(turns: Term, first_power: int) -> Term:
    """Return Taylor's series of the cosine if `first_power` is 0, and of the sine over `turns` if it is 1."""
    powers = range(first_power, 22, 2)
    return _polynomial(turns * turns, [(-1) ** (n // 2) * math.tau**n / math.factorial(n) for n in powers])


def sin(x: Term) -> Term:
    turns = _turns(x)
    return (turns * _series_of_turns(turns, 1)).to(F32).unless(x.equals(0), x)


def cos(x: Term) -> Term:
    return _series_of_turns(_turns(x), 0).to(F32)


def tanh(x: Term) -> Term:
    near_zero = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    elsewhere = x.like(1) - x.like(2) / (ex2(abs(x) * (2 / math.log(2))) + 1)
    return near_zero.where(abs(x) < 0.25, elsewhere.apply("copysign", x))
