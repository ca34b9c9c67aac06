"""Reads literals, and evaluates constant expressions by C's precedence in 64 bits."""

import operator
import re
from collections.abc import Callable
from typing import Any

from kfuse.frontends.ptx.datatypes import DataType
from kfuse.frontends.ptx.syntax import Number, Real
from kfuse.frontends.ptx.tokens import Tokens
from kfuse.ir.types import F16, F32, F64
from kfuse.ir.values import signed

_INTEGER = re.compile(r"(?:0[xX]([0-9A-Fa-f]+)|0[bB]([01]+)|(0[0-7]*)|([1-9][0-9]{0,19}))(U?)")
_BASES = (16, 2, 8, 10)
_FLOAT_BITS = re.compile(r"0[fF][0-9A-Fa-f]{8}|0[dD][0-9A-Fa-f]{16}")
_DECIMAL_FLOAT = re.compile(r"(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]+)?")
_WORD = 2**64


class _Unsigned(int):
    """A `.u64` constant. It makes unsigned whatever it is combined with."""


def _quotient(left: Any, right: Any) -> Any:
    if isinstance(left, float):
        return left / right
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[Any, Any], Any]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda left, right: left << min(right % _WORD, 64), ">>": lambda left, right: left >> (right % _WORD)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left % _WORD % (right % _WORD)},
)
_PRECEDENCE = {symbol: level for level, operators in enumerate(_LEVELS) for symbol in operators}


def read_constant(tokens: Tokens) -> Number:
    """Read a constant expression, and return its value."""
    value = _binary(tokens, 0)
    if not tokens.accept("?"):
        return value
    if_true = read_constant(tokens)
    tokens.expect(":")
    if_false = read_constant(tokens)
    return if_true if float(value) else if_false


def read_integer(tokens: Tokens) -> int:
    value = read_constant(tokens)
    if isinstance(value, Real):
        raise tokens.error("expected an integer, found a floating-point number")
    return int(value)


def read_count(tokens: Tokens) -> int:
    """Read an integer literal alone, where what follows might pass for an operator."""
    if not _INTEGER.fullmatch(tokens.peek()):
        raise tokens.expected("an integer")
    value = _literal(tokens)
    assert isinstance(value, int)
    return int(value)


def bits_of(number: Number, of: DataType) -> int:
    """Return the bits that a constant has where a value of type `of` is wanted."""
    if of.ir in (F32, F64) or (of.ir == F16 and isinstance(number, Real)):
        is_exact = isinstance(number, Real) and number.width == of.bits
        number = number if is_exact else Real.of(float(number), of.bits)
    elif isinstance(number, Real) and number.width != of.bits and of.bits in (32, 64):
        number = Real.of(float(number), of.bits)
    bits = number.bits if isinstance(number, Real) else number
    return int(bits != 0) if of.bits == 1 else bits % (1 << of.bits)


def _binary(tokens: Tokens, lowest: int) -> Number:
    left = _unary(tokens)
    while (level := _PRECEDENCE.get(tokens.peek(), -1)) >= lowest:
        symbol = tokens.take()
        right = _binary(tokens, level + 1)
        try:
            left = _apply(symbol, left, right)
        except ZeroDivisionError:
            raise tokens.error("a constant is divided by zero") from None
        except TypeError:
            raise tokens.error(f"{symbol!r} takes integers") from None
    return left


def _apply(symbol: str, left: Number, right: Number) -> Number:
    function = _LEVELS[_PRECEDENCE[symbol]][symbol]
    if isinstance(left, Real) or isinstance(right, Real):
        result = function(float(left), float(right))
        return int(result) if isinstance(result, bool) else Real.of(result)
    if isinstance(left, _Unsigned) or (isinstance(right, _Unsigned) and symbol not in ("<<", ">>")):
        result = function(left % _WORD, right % _WORD)
        return int(result) if isinstance(result, bool) else _Unsigned(result % _WORD)
    return signed(function(left, right), 64)


def _unary(tokens: Tokens) -> Number:
    if tokens.accept("("):
        if tokens.peek() not in (".s64", ".u64"):
            value = read_constant(tokens)
            tokens.expect(")")
            return value
        symbol = tokens.take()
        tokens.expect(")")
    elif tokens.peek() in ("+", "-", "!", "~"):
        symbol = tokens.take()
    else:
        return _literal(tokens)
    match symbol, _unary(tokens):
        case "+", operand:
            return operand
        case "-", Real(bits, width):
            return Real(bits ^ (1 << (width - 1)), width)
        case "-", operand:
            return _apply("-", 0, operand)
        case "!", int(operand):
            return int(not operand)
        case "~", int(operand):
            return _Unsigned(~operand % _WORD)
        case ".u64", int(operand):
            return _Unsigned(operand % _WORD)
        case ".s64", int(operand):
            return signed(operand, 64)
    raise tokens.error(f"{symbol!r} takes an integer")


def _literal(tokens: Tokens) -> Number:
    text = tokens.peek()
    value: Number
    if found := _INTEGER.fullmatch(text):
        value = next(int(digits, base) for digits, base in zip(found.groups(), _BASES, strict=False) if digits)
        if value >= _WORD:
            raise tokens.error(f"{text} does not fit in 64 bits")
        value = _Unsigned(value) if found[5] or value >= _WORD // 2 else value
    elif _FLOAT_BITS.fullmatch(text):
        value = Real(int(text[2:], 16), 4 * len(text[2:]))
    elif _DECIMAL_FLOAT.fullmatch(text):
        value = Real.of(float(text))
    elif text == "WARP_SZ":
        value = 32
    else:
        raise tokens.expected("a constant")
    tokens.take()
    return value
