"""The one place where source files become text."""

import codecs
import re
from pathlib import Path

from kfuse.errors import CompileError

LARGEST = 256 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNMARKED = ((re.compile(rb"(?:[\t-~]\0){2}"), "utf-16-le"), (re.compile(rb"(?:\0[\t-~]){2}"), "utf-16-be"))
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


def wide_encoding(data: bytes) -> str | None:
    """Return the encoding of text in UTF-16 or UTF-32. Without a mark, it is told by source's starting in ASCII."""
    marked = (encoding for mark, encoding in _MARKS if data.startswith(mark))
    return next(marked, None) or next((encoding for start, encoding in _UNMARKED if start.match(data)), None)


def _check_size(size: int, what: str, file: str | None) -> None:
    if size > LARGEST:
        raise CompileError(f"{what} is larger than {LARGEST >> 20} MiB, the most that kfuse reads: split it", file=file)


def _text_of(data: bytes, what: str, file: str | None) -> str:
    if kind := _BINARIES.get(data[:4]):
        message = f"{what} is {kind}, and machine code cannot be fused; give kfuse its source, or PTX (nvcc -ptx)"
        raise CompileError(message, file=file)
    if encoding := wide_encoding(data):
        return data.decode(encoding, errors="replace")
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
