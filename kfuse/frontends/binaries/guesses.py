"""Guesses which multiplies and adds of some PTX its assembler has contracted, and writes those as FMAs.

No guess need be right, since `fmas.py` accepts only a guess that gives the same machine code.
"""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from kfuse.frontends.binaries.scanning import FLOAT_SUFFIX, NAME, OPERAND, bodies, without_comments

_OPEN = re.compile(rf"(@!?[%\w$]+\s+)?(?<![\w.])(mul|add|sub|neg)({FLOAT_SUFFIX})\s{OPERAND},{OPERAND}(?:,{OPERAND})?;")
"""An operation without a rounding, which leaves the assembler free."""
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
        self._text = without_comments(text)
        self._sums: dict[int, _Operation] = {}
        self._products: dict[_Use, _Product] = {}
        self._other_uses = collections.Counter[_Operation]()
        """How often each product is used, but by an open sum."""
        for start, end in bodies(self._text, symbol):
            self._read(start, end)

    def _read(self, start: int, end: int) -> None:
        mentions, held = collections.Counter(NAME.findall(self._text, start, end)), dict[str, _Product]()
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
                yield self._with_fmas(choices)

    def _choices(self) -> Iterator[Choices]:
        """Yield what each of a few heuristics chooses, and then the likeliest choices with one sum changed."""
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

    def _with_fmas(self, choices: Choices) -> str:
        """Return the module with these sums as FMAs. The multiplies stay, as the assembler drops those left unused."""
        parts, end = [], 0
        for start, side in sorted(choices.items()):
            parts += [self._text[end:start], _fma(self._sums[start], self._products[start, side], side)]
            end = self._sums[start].span[1]
        return "".join([*parts, self._text[end:]])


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
