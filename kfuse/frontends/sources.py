"""The one place where source files become text."""

import codecs
import math
import re
from pathlib import Path

from kfuse.errors import CompileError

LARGEST = 256 << 20

_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_BINARIES = {b"\x7fELF": "a cubin or another ELF file", b"\x50\xed\x55\xba": "a fatbin"}
_END_MARKS = "\0\x1a"  # of C strings, and of files from DOS
_DOUBTFUL_BACKSLASH = re.compile(rb"[\x81-\xfe]\\\Z")


def read_bytes(path: Path) -> bytes:
    """Return a file's contents, or raise `CompileError`. It may be a pipe."""
    try:
        with path.open("rb") as file:
            _check_size(path.stat().st_size, str(path), str(path))
            return file.read() if path.is_file() else file.read(LARGEST + 1)
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot read {path}: {getattr(error, 'strerror', error)}", file=str(path)) from None


def decode(source: object, what: str, file: str | None = None) -> str:
    """Return source as text with plain line ends. `what` names it in errors."""
    if not isinstance(source, str | bytes | bytearray | memoryview):
        advice = "; to compile a file, use Program.from_file" if isinstance(source, Path) else ""
        raise CompileError(f"{what} must be str or bytes, not {type(source).__name__}{advice}")
    _check_size(len(source), what, file)
    text = source if isinstance(source, str) else _text_of(bytes(source), what, file)
    text = text.lstrip("\ufeff").rstrip(_END_MARKS).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise CompileError(f"{what} is not text: it holds a zero byte", file=file)
    return text.encode(errors="replace").decode()  # a lone surrogate would fail later, far from its cause


def is_wide(data: bytes) -> bool:
    """Whether this may be UTF-16 or UTF-32. Source starts with a mark or in ASCII, whose other bytes are then zero."""
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:4]


def _check_size(size: int, what: str, file: str | None) -> None:
    if size > LARGEST:
        raise CompileError(f"{what} is larger than {LARGEST >> 20} MiB, the most that kfuse reads: split it", file=file)


def _text_of(data: bytes, what: str, file: str | None) -> str:
    if kind := _BINARIES.get(data[:4]):
        message = f"{what} is {kind}, not source text; Program.from_file reads one whose name has no source's extension"
        raise CompileError(message, file=file)
    if is_wide(data):
        from charset_normalizer import from_bytes  # slow to import, and seldom needed

        # Code looks like noise to it, and its guess at a legacy encoding would change what string literals hold.
        if readings := [*map(str, from_bytes(data, cp_isolation=_WIDE_ENCODINGS, threshold=math.inf))]:
            return max(readings, key=lambda text: text[:1].isascii())  # a short text reads as well in either byte order
    try:
        return data.decode()
    except UnicodeDecodeError:
        _check_comments(data, what, file)
        return data.removeprefix(codecs.BOM_UTF8).decode("latin-1")


def _check_comments(data: bytes, what: str, file: str | None) -> None:
    """Any legacy encoding will do for a comment, unless it decides whether the next line is part of that."""
    for number, line in enumerate(data.splitlines(), start=1):
        if b"//" in line and _DOUBTFUL_BACKSLASH.search(line.rstrip()[-2:]):
            doubt = "a backslash, which would hide the next line, or half of a character in Shift JIS, GBK or Big5"
            message = f"{what} is not UTF-8, and the comment on line {number} ends in {doubt}: save it as UTF-8"
            raise CompileError(message, file=file, line=number)
