"""What a program is made from, and the plain data that stands for it in a pickle.

Users store pickles, so every version of that data must stay readable. It holds compiled code and no C++, and so needs
neither the source's file nor its includes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kfuse.errors import CompileError
from kfuse.frontends.cuda.declarations import Declaration
from kfuse.frontends.declared_types import DeclaredTypes

_VERSION = 2
"""Version 2 adds programs of several modules. Any other is still written as version 1, which every release reads."""


@dataclass(frozen=True)
class Recipe:
    """All that is needed to make a `Program` again, with no compiler for C++."""

    language: Literal["ptx", "llvm"]
    code: str | bytes | tuple[str, ...]
    """Text, LLVM's bitcode, or the PTX of each of a binary's files."""
    file: str | None = None
    """Only for messages."""
    log: str = ""
    instances: Mapping[str, str] = field(default_factory=dict)
    """The symbol of each instantiation of a template, as the user spelled it."""
    declaration_of: Callable[[str], Declaration] | None = None
    """For PTX that was compiled from C++."""
    declared_types_of: Callable[[str], DeclaredTypes] | None = None
    """Likewise, but it needs the C++, and so is not pickled."""
    compiled_for: Callable[[int], Recipe | None] | None = None
    """Gives the same C++ compiled for a compute capability, if that differs. It is not pickled either."""
    identity: str = field(default_factory=lambda: os.urandom(16).hex())
    """Two programs of the same code are still two, each with its own variables."""

    @property
    def parts(self) -> list[Recipe]:
        """One for each module."""
        return [replace(self, code=each) for each in self.code] if isinstance(self.code, tuple) else [self]

    def to_plain(self, symbols: Iterable[str]) -> dict[str, Any]:
        declared = self.declaration_of and {symbol: tuple(self.declaration_of(symbol)) for symbol in symbols}
        return {
            "version": _VERSION if isinstance(self.code, tuple) else 1,
            "identity": self.identity,
            "language": self.language,
            "code": self.code,
            "file": self.file,
            "log": self.log,
            "instances": dict(self.instances),
            "declarations": declared,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Recipe:
        if plain["version"] > _VERSION:
            raise CompileError(
                f"this program was pickled by a newer kfuse, in format {plain['version']}, and this one reads formats "
                f"up to {_VERSION}: upgrade kfuse here, or make the program again from its source"
            )
        declared = plain["declarations"]
        return cls(
            language=plain["language"],
            code=plain["code"],
            file=plain["file"],
            log=plain["log"],
            instances=plain["instances"],
            declaration_of=None if declared is None else lambda symbol: Declaration(*declared[symbol]),
            identity=plain["identity"],
        )
