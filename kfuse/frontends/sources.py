"""The one place where source files become text."""

import codecs
from pathlib import Path

from kfuse.errors import CompileError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARIES = {b"\x7fELF": "a cubin or another ELF file", b"\x50\xed\x55\xba": "a fatbin"}


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise CompileError(f"cannot read {path}: {getattr(error, 'strerror', error)}", file=str(path)) from None


def decode(source: object, what: str, file: str | None = None) -> str:
    """Return source as text with plain line ends. `what` names it in errors."""
    if isinstance(source, bytes | bytearray | memoryview):
        source = _text_of(bytes(source), what, file)
    if not isinstance(source, str):
        advice = "; to compile a file, use Program.from_file" if isinstance(source, Path) else ""
        raise CompileError(f"{what} must be str or bytes, not {type(source).__name__}{advice}")
    text = source.removeprefix("\ufeff").rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise CompileError(f"{what} is not text: it holds a zero byte", file=file)
    return text.encode(errors="replace").decode()  # a lone surrogate would fail later, far from its cause


def _text_of(data: bytes, what: str, file: str | None) -> str:
    if kind := _BINARIES.get(data[:4]):
        message = f"{what} is {kind}, and machine code cannot be fused; give kfuse its source, or PTX (nvcc -ptx)"
        raise CompileError(message, file=file)
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return data.decode("latin-1")
