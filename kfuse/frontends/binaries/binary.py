"""A binary as a user names it: the kernels that can be read from it, and what to do about the others."""

import contextlib
from collections.abc import Iterator

from kfuse.errors import CompileError
from kfuse.frontends.binaries.fatbin import DamagedError
from kfuse.frontends.binaries.fmas import NativeCode, Unproved
from kfuse.frontends.binaries.modules import has_link_time_ir, is_binary, kernels_in, modules_in, newest_for, text_of
from kfuse.frontends.names import demangle
from kfuse.frontends.ptx.source import kernels_in_compiled

_ADVICE = (
    "build with nvcc -arch=sm_XX instead of -arch=native and without -dlto, or add "
    "-gencode arch=compute_XX,code=compute_XX; a cubin keeps its PTX only with -lineinfo"
)
_MOST_NAMED = 5
_MOST_UNPACKED = 2 << 30
_NOT_READ = {
    b"!<arch>\n": "a static library: unpack it with `ar x` and name an object, or name a program that links it",
    b"MZ": "a Windows binary, which kfuse does not read: name its .cu file, or build that with nvcc -fatbin",
}


def binary_of(data: bytes, file: str) -> "Binary | None":
    """Return the binary in a file, or None if the file is not one. Raises `CompileError` if it cannot be read."""
    for magic, what in _NOT_READ.items():
        if data.startswith(magic):
            raise CompileError(f"{file} is {what}", file=file)
    return Binary(data, file) if is_binary(data) else None


class Binary:
    """A binary's PTX: of each source file, that for the oldest architecture, which runs on the most devices."""

    def __init__(self, data: bytes, file: str) -> None:
        self._file = file
        with self._reading():
            modules = modules_in(data)
            if sum(each.ptx[0].size if each.ptx else each.cubins[-1].size for each in modules) > _MOST_UNPACKED:
                excess = f"more than {_MOST_UNPACKED >> 30} GiB of code, the most that kfuse unpacks"
                raise CompileError(f"{file} is damaged, or holds {excess}", file=file)
            self.ptx = tuple(text_of(each.ptx[0]) for each in modules if each.ptx)
            without = [name for each in modules if not each.ptx for name in kernels_in(each.cubins[-1])]
            if not modules and has_link_time_ir(data):
                raise CompileError(f"{file} has only IR for the linker, and no PTX: {_ADVICE}", file=file)
        if without:  # with -rdc, the linked machine code is in a fatbin apart from its PTX
            with_ptx = {name for text in self.ptx for name in kernels_in_compiled(text)}
            without = [demangle(name) for name in without if name not in with_ptx]
        if not modules:
            raise CompileError(f"{file} has no CUDA kernels; they may be in a library that it loads", file=file)
        if not self.ptx:
            raise CompileError(f"{file} has only machine code, and no PTX: {_ADVICE}", file=file)
        named = ", ".join([*without[:_MOST_NAMED], *["..."] * (len(without) > _MOST_NAMED)])
        self.warning = f"{file} has only machine code for {named}: {_ADVICE}" if without else ""
        self._native = [
            (cubin, NativeCode(ptx, cubin))
            for each in modules
            for cubin in each.cubins
            if (ptx := newest_for(each.ptx, cubin.capability))
        ]

    def fmas_of(self, symbol: str) -> dict[str, str | Unproved]:
        """Return, for each architecture with machine code for a kernel, PTX that has the same FMAs."""
        found: dict[str, str | Unproved] = {}
        with self._reading():
            for cubin, native in self._native:
                if cubin.architecture not in found and symbol in native.kernels:
                    found[cubin.architecture] = native.with_its_fmas(symbol)
        return found

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise CompileError(f"{self._file} is damaged: {error}", file=self._file) from None
