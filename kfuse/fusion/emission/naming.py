"""Names a fused kernel after its members, so that their authors know it again in a profiler."""

import re
import unicodedata
from collections.abc import Iterable

NAME_PREFIX = "fused_"
LONGEST_NAME = 96

_SEPARATOR = "__"  # single underscores are common within the names
_LONGEST_PART = 40


def kernel_name(source_names: Iterable[str]) -> str:
    """Return a PTX identifier such as `fused_scale__add`, with each member once, in the order of first appearance.

    If that is too long, namespaces and template arguments go first, and then the last members. Different kernels may
    get one name, since each has a module of its own.
    """
    names = list(dict.fromkeys(source_names))
    if len(whole := _joined(_identifiers(names))) <= LONGEST_NAME:
        return whole
    parts = [part[:_LONGEST_PART].rstrip("_") for part in _identifiers(map(_unqualified, names))]
    name, shown = _joined(parts), len(parts)
    while len(name) > LONGEST_NAME:
        shown -= 1
        name = _joined([*parts[:shown], f"and_{len(parts) - shown}_more"])
    return name


def _joined(parts: Iterable[str]) -> str:
    return NAME_PREFIX + _SEPARATOR.join(parts)


def _identifiers(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(_identifier, names)))


def _identifier(name: str) -> str:
    """Return the words of a name, in ASCII letters and digits, with one underscore between them."""
    latin = "".join(map(_in_ascii, unicodedata.normalize("NFKD", name)))
    return "_".join(re.findall(r"[A-Za-z0-9]+", latin)) or "kernel"


def _in_ascii(character: str) -> str:
    """Drop an accent, spell out a Greek letter, and write any other by its code point, as C++ does."""
    if character.isascii():
        return character
    if unicodedata.combining(character):
        return ""
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, "")):
        letter = greek[2].replace("LAMDA", "LAMBDA")  # Unicode's own spelling
        return f"_{letter.lower() if greek[1] == 'SMALL' else letter.capitalize()}_"
    return f"u{ord(character):04x}"


def _unqualified(name: str) -> str:
    """Return `scale` for `ns::scale<float>`."""
    return name.partition("<")[0].rpartition("::")[2] or name
