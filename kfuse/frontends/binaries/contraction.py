"""Tells whether the assembler is free to contract a multiply and an add of some PTX, and takes that freedom away.

An operation is open if it has no rounding, and closed if it has one. Nothing checks these answers afterwards, so each
must err towards saying that the assembler has a choice.
"""

import collections
import re
from collections.abc import Iterator

from kfuse.frontends.binaries.scanning import FLOAT_SUFFIX, NAME, OPERAND, bodies, without_comments

_MULTIPLY = re.compile(rf"(?<![\w.%$])mul{FLOAT_SUFFIX}\s{OPERAND},")
_INSTRUCTION = re.compile(r"(?<![\w.%$])([a-z]\w*\.[\w.]+)\s+(%?[\w$]+)\s*,([^;]+);")
_LOAD = re.compile(r"(?<![\w.%$])ld\.global\S*([^[;]*)\[")
_CLOSED = re.compile(r"(?:setp|mul|(?:add|sub|fma|div|rcp|sqrt|cvt)\.r[nzmp]i?)\..*")
"""What cannot be contracted with its operands, unless the assembler drops it."""
_NOT_ONE = re.compile(r"0(?:x0+)?|0[fF](?![3Bb][Ff]80{5})\w{8}|0[dD](?![3Bb][Ff]{2}0{13})\w{16}")
_NO_HIDDEN_PRODUCT = re.compile(
    rf"mul{FLOAT_SUFFIX}|(?:cvt|copysign|atom|red)\..*|(?:div|rcp|sqrt)\.r[nzmp]\..*|r\w+\.approx\.ftz\.f64"
    r"|(?:ex2|lg2|rcp|r?sqrt)\.approx\.ftz\.f32"
)
_SUM_WITH_A_CONSTANT = re.compile(r"(?<![\w.%$])add\.f32\s[^,;]+,\s*(%?[\w$]+)\s*,\s*0[fF][1-79A-Fa-f]\w{7}\s*;")
"""One of at least 2^-95. `ex2.approx.f32` multiplies only for a subnormal result, which such a sum loses either way."""
_OPEN_SUM = re.compile(r"\b(?:add|sub|mad)(?![\w.]*\.r[nzmp]\b)[\w.]*\.b?f(?:16|32|64)")
_NO_PRODUCT = r"(?:add|sub|fma|ld|st|mov|setp|selp|min|max|abs|neg|mul\.r[nzmp])\."
_PRODUCT = re.compile(rf"(?<![\w.:%$])(?!{_NO_PRODUCT})[a-z][\w.]*\.b?f(?:16|32|64)")
"""Whatever the assembler may make a multiply of, such as an approximate division."""
_PACKED = ".f32x2"
_RESULT = re.compile(r"\s+(%?[\w$]+)\s*,")


def may_contract(text: str, symbol: str) -> bool:
    """Whether the assembler may have any choice in a kernel. The answer is yes if its code is not found."""
    code = _code_of(text, symbol)
    return not code or bool(_OPEN_SUM.search(code) and _PRODUCT.search(code)) or _PACKED in code


def has_packed_floats(text: str, symbol: str) -> bool:
    """Whether a kernel has operations on pairs of floats, which some assemblers contract whatever their rounding."""
    return _PACKED in text and _PACKED in _code_of(text, symbol)


def with_rounded_products(text: str, symbol: str) -> str | None:
    """Return PTX that leaves the assembler no product of a kernel to contract, or None if it would find one itself.

    One that cannot reach an open sum is left as it is, since a rounding changes what else the assembler does with it.
    """
    parts, end = [], 0
    for start, stop in bodies(text, symbol):
        body = text[start:stop]
        mentions = collections.Counter(NAME.findall(body))
        mentions.subtract(_closed_uses(body))
        kept = {found[1] for found in _MULTIPLY.finditer(body) if mentions[found[1]] == 1}
        closed = _MULTIPLY.sub(lambda found: found[0] if found[1] in kept else f"mul.rn{found[0][3:]}", body)  # noqa: B023
        if _has_a_hidden_product(closed, mentions):
            return None
        parts += [text[end:start], closed]
        end = stop
    return "".join([*parts, text[end:]])


def _closed_uses(body: str) -> Iterator[str]:
    """Yield a register for each use of it that cannot be contracted.

    A multiply by what may be 1 or -1 is no such use, since the assembler drops it whatever its rounding.
    """
    constants, ones = set[str](), set[str]()
    loaded = {name for results in _LOAD.findall(body) for name in NAME.findall(results)}
    for opcode, result, rest in _INSTRUCTION.findall(body):
        operands = [each.strip() for each in rest.split(",")]
        are_constant = [each in constants or each[:1] in "-.0123456789" for each in operands]
        may_be_one = [
            each in ones or (is_constant and each not in constants and not _NOT_ONE.fullmatch(each))
            for each, is_constant in zip(operands, are_constant, strict=True)
        ]
        if _CLOSED.fullmatch(opcode) and not (opcode.startswith("mul.") and any(may_be_one)):
            yield from NAME.findall(rest)
        if all(are_constant) and result not in loaded:
            constants.add(result)
        if any(may_be_one) if opcode.startswith(("mov.", "selp.")) else all(are_constant):
            ones.add(result)


def _has_a_hidden_product(body: str, open_mentions: collections.Counter[str]) -> bool:
    """Whether an instruction that may end in a multiply has a result that may reach an open sum."""
    absorbed = collections.Counter(_SUM_WITH_A_CONSTANT.findall(body))
    for found in _PRODUCT.finditer(body):
        result = _RESULT.match(body, found.end())
        uses = result and open_mentions[result[1]] - 1 - absorbed[result[1]] * (found[0] == "ex2.approx.f32")
        has_its_own_sum = found[0].startswith("mad.")
        if has_its_own_sum or (uses != 0 and not _NO_HIDDEN_PRODUCT.fullmatch(found[0])):
            return True
    return False


def _code_of(text: str, symbol: str) -> str:
    text = without_comments(text)
    return "".join(text[start:end] for start, end in bodies(text, symbol))
