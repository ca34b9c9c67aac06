"""A compiled source file, and the kernels in it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from kfuse.errors import CompileError
from kfuse.frontends import sources
from kfuse.frontends.binaries.binary import Binary, binary_of
from kfuse.frontends.cached_source import CachedSource, Source
from kfuse.frontends.cuda.nvrtc import Unit
from kfuse.frontends.cuda.source import CudaSource, compile_file, compile_text
from kfuse.frontends.identities import Identities
from kfuse.frontends.kernel import Kernel, Variable
from kfuse.frontends.kernel_table import KernelTable
from kfuse.frontends.llvm_ir import LlvmSource, is_bitcode
from kfuse.frontends.ptx.source import PtxSource
from kfuse.frontends.recipe import Recipe
from kfuse.frontends.several_sources import SeveralSources

_EXTENSIONS = (".cu", ".ll", ".bc", ".ptx")
_OWN_NAMESPACE = re.compile(r"SM_\d+0\b")
_PROGRAMS: Identities[Program] = Identities(most_kept=32)  # a pool's worker, as in Dask, drops them after each task


class Program:
    """Kernels compiled from CUDA C++, LLVM IR or PTX. `program["name"]` gives one, ready for `Queue.launch`.

    Make one with `from_cuda`, `from_ptx`, `from_llvm` or `from_file`, which raise `CompileError`; the constructor is
    not public. A program belongs to no device. It pickles, and a copy of it is the program itself.
    """

    def __init__(self, recipe: Recipe) -> None:
        if not isinstance(recipe, Recipe):
            raise CompileError("make a Program with Program.from_cuda, from_ptx, from_llvm or from_file")
        parts = [CachedSource(each, _source_of) for each in recipe.parts]
        self._recipe, self._source = recipe, parts[0] if len(parts) == 1 else SeveralSources(parts)
        self._kernels = KernelTable(self, self._source, recipe.instances)
        self._variants: dict[int, Program | None] = {}
        _PROGRAMS.add(recipe.identity, self)

    @classmethod
    def from_cuda(
        cls,
        source: str | bytes,
        *,
        headers: Mapping[str, str | bytes] | None = None,
        options: Iterable[str] = (),
        instantiate: Iterable[str] = (),
    ) -> Program:
        """Compile CUDA C++ with NVRTC.

        `headers` maps the names in `#include` lines to text, `options` are NVRTC's, and `instantiate` lists the
        instances of templates that are wanted, such as `"scale<float>"`.
        """
        unit = _unit(_text(source, "the source", "<source>"), "<source>", headers, options)
        return cls(_cuda_recipe(compile_text(unit, _strings(instantiate, "instantiate"))))

    @classmethod
    def from_llvm(cls, text_or_bitcode: str | bytes) -> Program:
        """Read LLVM IR for NVPTX, in an old or a new dialect."""
        return cls(_llvm_recipe(text_or_bitcode, None))

    @classmethod
    def from_ptx(cls, text: str | bytes) -> Program:
        """Read PTX from any producer."""
        return cls(Recipe("ptx", _text(text, "the PTX", None)))

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        *,
        headers: Mapping[str, str | bytes] | None = None,
        options: Iterable[str] = (),
        instantiate: Iterable[str] = (),
    ) -> Program:
        """Read a `.cu`, `.ll`, `.bc` or `.ptx` file, or the PTX in a binary that nvcc has built.

        The keywords are those of `from_cuda`, and only for `.cu`. One with host code is compiled by nvcc.
        """
        if not isinstance(path, str | os.PathLike):
            raise CompileError(f"the path must be a str or a Path, not {type(path).__name__}")
        path = Path(path)
        file, extension = str(path), path.suffix.lower()
        if (binary := binary_at(path)) is None and extension not in _EXTENSIONS:
            raise _unknown_extension(file)
        data = b"" if binary else sources.read_bytes(path)
        if extension == ".cu":
            unit = _unit(_text(data, file, file), file, headers, options)
            return cls(_cuda_recipe(compile_file(unit, _strings(instantiate, "instantiate"))))
        if headers or options or instantiate:
            raise CompileError(f"headers, options and instantiate are only for CUDA C++, and {file} is not", file=file)
        if binary:
            code = binary.ptx if len(binary.ptx) > 1 else binary.ptx[0]
            return cls(Recipe("ptx", code, f"the PTX in {file}", binary.warning))
        return cls(Recipe("ptx", _text(data, file, file), file) if extension == ".ptx" else _llvm_recipe(data, file))

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """Every kernel, by its name in the source. An overloaded name is followed by its parameter types."""
        return self._kernels

    @property
    def log(self) -> str:
        """The compiler's warnings, or an empty string."""
        return self._recipe.log

    def __getitem__(self, name: str) -> Kernel:
        """Return a kernel by its name in the source, such as `ns::scale<float>`, or by its mangled name."""
        return self._kernels[name]

    def _variable(self, name: str, capability: int | None = None) -> Variable:
        return (self._variant(capability) or self)._source.variable(name)

    def _kernel_for(self, kernel: Kernel, capability: int | None) -> Kernel:
        """Return a kernel as compiled for an architecture. Its symbol may differ, as CUB's types name that."""
        if (variant := self._variant(capability)) is None:
            return kernel
        for name in (kernel.symbol, kernel.name, _OWN_NAMESPACE.sub(f"SM_{capability}0", kernel.name)):
            if name in variant:
                return variant[name]
        raise CompileError(f"{kernel.name} is not among the kernels that its source has for sm_{capability}")

    def _variant(self, capability: int | None) -> Program | None:
        """Return this program as compiled for one architecture, or None if that is no different."""
        if capability is None or self._recipe.compiled_for is None:
            return None
        if capability not in self._variants:
            recipe = self._recipe.compiled_for(capability)
            self._variants.setdefault(capability, Program(recipe) if recipe else None)
        return self._variants[capability]

    def __contains__(self, name: object) -> bool:
        """Return whether `program[name]` finds a kernel."""
        return name in self._kernels

    def __iter__(self) -> Iterator[str]:
        """Yield the keys of `kernels`."""
        return iter(self._kernels)

    def __repr__(self) -> str:
        return f"<kfuse.Program of {', '.join(self._kernels) or 'no kernels'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_program, (self._recipe.to_plain(self._source.symbols),)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _load_program(plain: Mapping[str, Any]) -> Program:
    """Stored pickles call this as `kfuse._load_program`, so that name and this signature stay for good."""
    recipe = Recipe.from_plain(plain)
    return _PROGRAMS.find(recipe.identity, lambda: Program(recipe))


_load_program.__module__ = "kfuse"


def binary_at(path: Path) -> Binary | None:
    """Return the binary in a file, if it is one. An executable has no extension, so any but a source file may be."""
    if path.suffix.lower() in _EXTENSIONS or not os.path.isfile(path):  # noqa: PTH113, since Path's raises on a long name
        return None
    return binary_of(sources.read_bytes(path), str(path))


def _text(source: object, what: str, file: str | None) -> str:
    text = sources.decode(source, what, file)
    if not text.strip():
        raise CompileError(f"{what} is empty", file=file)
    if text.lower().endswith(_EXTENSIONS) and not any(character in text for character in "\n;{"):
        raise CompileError(f"{what} is a file's name, not its text; use Program.from_file({text!r})")
    return text


def _unit(source: str, file: str, headers: object, options: object) -> Unit:
    return Unit(source, file, {} if headers is None else _header_texts(headers), _strings(options, "options"))


def _header_texts(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise CompileError(f"headers must map names to text, and not be a {type(headers).__name__}")
    names = _strings(list(headers), "the names of headers")
    return {name: sources.decode(headers[name], f"the header {name}", name) for name in names}


def _source_of(recipe: Recipe) -> Source:
    """Start the front end that reads a recipe's code."""
    if recipe.language == "llvm":
        assert not isinstance(recipe.code, tuple)
        return LlvmSource(recipe.code, recipe.file)
    assert isinstance(recipe.code, str)
    return PtxSource(recipe.code, recipe.file, recipe.declaration_of)


def _cuda_recipe(cuda: CudaSource) -> Recipe:
    return Recipe(
        "ptx",
        cuda.ptx,
        log=cuda.log,
        instances=cuda.instances,
        declaration_of=cuda.declaration,
        declared_types_of=cuda.declared_types,
        compiled_for=lambda capability: _cuda_recipe(other) if (other := cuda.compiled_for(capability)) else None,
    )


def _llvm_recipe(source: str | bytes, file: str | None) -> Recipe:
    if not isinstance(source, str) and is_bitcode(source):
        return Recipe("llvm", bytes(source), file)
    return Recipe("llvm", _text(source, file or "the LLVM IR", file), file)


def _strings(values: object, what: str) -> tuple[str, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise CompileError(f"{what} must be a list of str, not {values!r}")
    strings = tuple(values)
    for value in strings:
        if not isinstance(value, str) or not value or "\0" in value:
            raise CompileError(f"{what} must be a list of str, none of them empty, and not hold {value!r}")
    return strings


def _unknown_extension(file: str) -> CompileError:
    if "\n" in file or "__global__" in file:
        return CompileError("Program.from_file takes a path; for source text use Program.from_cuda")
    kinds = f"end in one of {', '.join(_EXTENSIONS)}, or be a binary that exists and that nvcc has built"
    return CompileError(f"cannot tell the language of {file}: it must {kinds}", file=file)
