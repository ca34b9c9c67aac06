"""The files that a program is made of, told apart by their extensions."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from kfuse.errors import CompileError
from kfuse.frontends import sources
from kfuse.frontends.cuda import saved_headers

Language = Literal["cu", "cpp", "c"]

_HOST_LANGUAGES: dict[str, Language] = {".c": "c", ".cc": "cpp", ".cpp": "cpp", ".cxx": "cpp"}
_COMPILED = re.compile(r"\.(o|a|so(\.\d+)*)$")


class Input(NamedTuple):
    path: Path
    """Absolute. It is that of a copy, if nvcc would misread the file."""
    name: str
    """What messages and `__FILE__` call it."""
    language: Language | None
    """None for an object or a library."""


def inputs_of(given: object, options: Sequence[str], folder: Path) -> list[Input]:
    """Take source text, a path, or a list of paths. Copies are made in `folder`."""
    if isinstance(given, str) and _is_text(given):
        (file := folder / "source.cu").write_text(sources.decode(given, "the source"), encoding="utf-8")
        return [_source(file, "<source>", "cu", options, folder)]
    paths = given if isinstance(given, list | tuple) else [given]
    if not paths or any(isinstance(path, str) and not path.strip() for path in paths):
        raise CompileError("the program is empty: give its source text or its path")
    return [_file(path, len(paths) == 1, options, folder) for path in paths]


def _is_text(given: str) -> bool:
    return bool(given.strip()) and ("{" in given or "\n" in given) and not os.path.isfile(given)  # noqa: PTH113


def _file(given: object, is_alone: bool, options: Sequence[str], folder: Path) -> Input:
    """A source that is the whole program has its kernels too, whatever it is called."""
    if not isinstance(given, str | os.PathLike):
        raise CompileError(f"the program must be source text or a path, or a list of paths, not {type(given).__name__}")
    path, name = Path(given), os.fspath(given)
    if not _COMPILED.search(path.name):
        return _source(path, name, "cu" if is_alone else _HOST_LANGUAGES.get(path.suffix, "cu"), options, folder)
    if not os.path.isfile(path):  # noqa: PTH113
        raise CompileError(f"cannot read {name}: there is no such file", file=name)
    return Input(path.absolute(), name, None)


def _source(path: Path, name: str, language: Language, options: Sequence[str], folder: Path) -> Input:
    return Input(saved_headers.for_nvcc(path, options, folder / "decoded").absolute(), name, language)
