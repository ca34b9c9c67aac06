"""Guesses which multiplies and adds of some PTX its assembler has contracted, and writes those as FMAs.

No guess need be right, since `fmas.py` accepts only a guess that gives the same machine code.
"""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

_FLOAT = r"(?:\.ftz)?(?:\.sat)?\.(?:f32|f64|b?f16)(?:x2)?"
_OPERAND = r"\s*([^\s,;]+)\s*"
_OPEN = re.compile(rf"(@!?[%\w$]+\s+)?(?<![\w.])(mul|add|sub|neg)({_FLOAT})\s{_OPERAND},{_OPERAND}(?:,{_OPERAND})?;")
"""An operation without a rounding, which leaves the assembler free."""
_MULTIPLY = re.compile(rf"(?<![\w.%$])mul{_FLOAT}\s{_OPERAND},")
_INSTRUCTION = re.compile(r"(?<![\w.%$])([a-z]\w*\.[\w.]+)\s+(%?[\w$]+)\s*,([^;]+);")
_LOAD = re.compile(r"(?<![\w.%$])ld\.global\S*([^[;]*)\[")
_CLOSED = re.compile(r"(?:setp|mul|(?:add|sub|fma|div|rcp|sqrt|cvt)\.r[nzmp]i?)\..*")
"""What cannot be contracted with its operands, unless the assembler drops it."""
_NOT_ONE = re.compile(r"0(?:x0+)?|0[fF](?![3Bb][Ff]80{5})\w{8}|0[dD](?![3Bb][Ff]{2}0{13})\w{16}")
_NO_HIDDEN_PRODUCT = re.compile(
    rf"mul{_FLOAT}|(?:cvt|copysign|atom|red)\..*|(?:div|rcp|sqrt)\.r[nzmp]\..*|r\w+\.approx\.ftz\.f64"
    r"|(?:ex2|lg2|rcp|r?sqrt)\.approx\.ftz\.f32"
)
_SUM_WITH_A_CONSTANT = re.compile(r"(?<![\w.%$])add\.f32\s[^,;]+,\s*(%?[\w$]+)\s*,\s*0[fF][1-79A-Fa-f]\w{7}\s*;")
"""One of at least 2^-95. `ex2.approx.f32` multiplies only for a subnormal result, which such a sum loses either way."""
_OPEN_SUM = re.compile(r"\b(?:add|sub|mad)(?![\w.]*\.r[nzmp]\b)[\w.]*\.b?f(?:16|32|64)")
_NO_PRODUCT = r"(?:add|sub|fma|ld|st|mov|setp|selp|min|max|abs|neg|mul\.r[nzmp])\."
_PRODUCT = re.compile(rf"(?<![\w.:%$])(?!{_NO_PRODUCT})[a-z][\w.]*\.b?f(?:16|32|64)")
"""Whatever the assembler may make a multiply of, such as an approximate division."""
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_HEAD, _BRACE = re.compile(r"\.(?:entry\s+([\w$%]+)|func\b)[^{;]*\{"), re.compile(r"[{}]")
_NAME = re.compile(r"%?[\w$]+")
_RESULT = re.compile(r"\s+(%?[\w$]+)\s*,")
_JUMP = re.compile(r"\b(bra|call|(div|sqrt|rcp)\.r[nzmp])\b|[\w$]:\s")  # a precise division branches too
_LITERAL = re.compile(r"0[fFdD][0-9A-Fa-f]+")
_STORAGE = {"f16": "b16", "bf16": "b16", "f16x2": "b32", "bf16x2": "b32", "f32x2": "b64"}
_RIGHT = 1

_Use = tuple[int, int]
"""Of a product: where the sum starts in the text, and the side of it."""
Choices = dict[int, int]
"""For each sum that is an FMA, by where it starts in the text, the side of its product."""


class _Operation(NamedTuple):
    span: tuple[int, int]
    guard: str
    opcode: str
    suffix: str
    result: str
    operands: tuple[str, str]


class _Product(NamedTuple):
    multiply: _Operation
    is_negated: bool


class Contractions:
    """The open operations of one kernel of a module, and of the functions that it may call."""

    def __init__(self, text: str, symbol: str) -> None:
        self._text = _COMMENT.sub(lambda found: found[1] or "", text)
        self._sums: dict[int, _Operation] = {}
        self._products: dict[_Use, _Product] = {}
        self._other_uses = collections.Counter[_Operation]()
        """How often each product is used, but by an open sum."""
        for start, end in _bodies(self._text, symbol):
            self._read(start, end)

    def _read(self, start: int, end: int) -> None:
        mentions, held = collections.Counter(_NAME.findall(self._text, start, end)), dict[str, _Product]()
        for found in _OPEN.finditer(self._text, start, end):
            each = _Operation(found.span(), found[1] or "", found[2], found[3], found[4], (found[5], found[6]))
            taken = {side: held[operand] for side, operand in enumerate(each.operands) if operand in held}
            if each.opcode == "mul":
                held[each.result] = _Product(each, is_negated=False)
                self._other_uses[each] = mentions[each.result] - 1
            elif each.opcode != "neg":
                self._sums[found.start()] = each
                self._products |= {(found.start(), side): product for side, product in taken.items()}
                self._other_uses.subtract(product.multiply for product in taken.values())
            elif product := taken.get(0):
                held[each.result] = product._replace(is_negated=not product.is_negated)
                self._other_uses[product.multiply] += mentions[each.result] - 2

    def guesses(self) -> Iterator[str]:
        """Yield the module with different FMAs, the likeliest first."""
        seen = set()
        for choices in self._choices():
            if (key := frozenset(choices.items())) not in seen:
                seen.add(key)
                yield self._written(choices)

    def _choices(self) -> Iterator[Choices]:
        """Yield those of a few rules, and then those of the first with one changed."""
        multiplies = {use: product.multiply for use, product in self._products.items()}
        counts = collections.Counter(multiplies.values())
        only_summed = {use for use, each in multiplies.items() if not self._other_uses[each]}
        once = {use for use in only_summed if counts[multiplies[use]] == 1}
        apart = {each for (start, _), each in multiplies.items() if _JUMP.search(self._text, each.span[1], start)}
        nearby = {use for use in only_summed if multiplies[use] not in apart}
        for uses in (only_summed, nearby, once, set(multiplies), set()):
            yield from (_leftmost(uses) | _leftmost(uses & once), _leftmost(uses), dict(sorted(uses)))
        usual = _leftmost(only_summed) | _leftmost(once)
        for start, side in multiplies:
            changed = usual | {start: side}
            yield changed if changed != usual else {key: each for key, each in usual.items() if key != start}

    def _written(self, choices: Choices) -> str:
        """The assembler drops a product that nothing uses any more."""
        parts, end = [], 0
        for start, side in sorted(choices.items()):
            parts += [self._text[end:start], _fma(self._sums[start], self._products[start, side], side)]
            end = self._sums[start].span[1]
        return "".join([*parts, self._text[end:]])


def with_rounded_products(text: str, symbol: str) -> str | None:
    """Return PTX that leaves the assembler no product of a kernel to contract, or None if it would find one itself.

    One that cannot reach an open sum is left as it is, since a rounding changes what else the assembler does with it.
    """
    parts, end = [], 0
    for start, stop in _bodies(text, symbol):
        body = text[start:stop]
        mentions = collections.Counter(_NAME.findall(body))
        mentions.subtract(_closed_uses(body))
        kept = {found[1] for found in _MULTIPLY.finditer(body) if mentions[found[1]] == 1}
        closed = _MULTIPLY.sub(lambda found: found[0] if found[1] in kept else f"mul.rn{found[0][3:]}", body)  # noqa: B023
        if _has_a_hidden_product(closed, mentions):
            return None
        parts += [text[end:start], closed]
        end = stop
    return "".join([*parts, text[end:]])


def _closed_uses(body: str) -> Iterator[str]:
    """Leave out a multiply by what may be 1 or -1, which the assembler drops whatever its rounding."""
    constants, ones = set[str](), set[str]()
    loaded = {name for results in _LOAD.findall(body) for name in _NAME.findall(results)}
    for opcode, result, rest in _INSTRUCTION.findall(body):
        operands = [each.strip() for each in rest.split(",")]
        are_constant = [each in constants or each[:1] in "-.0123456789" for each in operands]
        may_be_one = [
            each in ones or (is_constant and each not in constants and not _NOT_ONE.fullmatch(each))
            for each, is_constant in zip(operands, are_constant, strict=True)
        ]
        if _CLOSED.fullmatch(opcode) and not (opcode.startswith("mul.") and any(may_be_one)):
            yield from _NAME.findall(rest)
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


def may_contract(text: str, symbol: str) -> bool:
    """Whether the assembler has any choice. This is no guess: it says yes where it is unsure."""
    code = _code_of(text, symbol)
    return not code or bool(_OPEN_SUM.search(code) and _PRODUCT.search(code)) or has_packed_floats(text, symbol)


def has_packed_floats(text: str, symbol: str) -> bool:
    return ".f32x2" in text and ".f32x2" in _code_of(text, symbol)


def _code_of(text: str, symbol: str) -> str:
    text = _COMMENT.sub(lambda found: found[1] or "", text)
    return "".join(text[start:end] for start, end in _bodies(text, symbol))


def _bodies(text: str, symbol: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of a kernel's body, and of every function's."""
    for head in _HEAD.finditer(text):
        if head[1] in (None, symbol):
            depths = itertools.accumulate(1 if each[0] == "{" else -1 for each in _BRACE.finditer(text, head.end() - 1))
            braces = zip(_BRACE.finditer(text, head.end() - 1), depths, strict=True)
            yield head.end(), next((brace.start() for brace, depth in braces if not depth), len(text))


def _leftmost(uses: set[_Use]) -> Choices:
    return dict(sorted(uses, reverse=True))


def _fma(total: _Operation, product: _Product, side: int) -> str:
    operands, of = [*product.multiply.operands, total.operands[1 - side]], total.suffix.rpartition(".")[2]
    is_subtracted = [total.opcode == "sub" and each == _RIGHT for each in (side, 1 - side)]
    factor = int(bool(_LITERAL.fullmatch(operands[1])))  # the assembler puts the sign on a literal, if there is one
    negations = ""
    for index, is_negated in ((factor, is_subtracted[0] != product.is_negated), (2, is_subtracted[1])):
        if is_negated and _LITERAL.fullmatch(literal := operands[index]):
            operands[index] = f"{literal[:2]}{int(literal[2], 16) ^ 8:X}{literal[3:]}"
        elif is_negated:
            register = f"%negated{index}"
            negations += f".reg .{_STORAGE.get(of, of)} {register}; neg.{of} {register}, {operands[index]}; "
            operands[index] = register
    return f"{{ {negations}{total.guard}fma.rn{total.suffix} {total.result}, {', '.join(operands)}; }}"
