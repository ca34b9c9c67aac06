"""Finds a kernel's code in PTX without parsing it, for edits that leave the rest of the text as it is."""

import itertools
import re
from collections.abc import Iterator

FLOAT_SUFFIX = r"(?:\.ftz)?(?:\.sat)?\.(?:f32|f64|b?f16)(?:x2)?"
"""What follows the opcode of an operation on floats that has no rounding."""
OPERAND = r"\s*([^\s,;]+)\s*"
NAME = re.compile(r"%?[\w$]+")

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_HEAD, _BRACE = re.compile(r"\.(?:entry\s+([\w$%]+)|func\b)[^{;]*\{"), re.compile(r"[{}]")


def without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or "", text)


def bodies(text: str, symbol: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of a kernel's body, and of every function's."""
    for head in _HEAD.finditer(text):
        if head[1] in (None, symbol):
            depths = itertools.accumulate(1 if each[0] == "{" else -1 for each in _BRACE.finditer(text, head.end() - 1))
            braces = zip(_BRACE.finditer(text, head.end() - 1), depths, strict=True)
            yield head.end(), next((brace.start() for brace, depth in braces if not depth), len(text))
