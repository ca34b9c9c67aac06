"""The PTX of a cubin that a library has compiled at run time, by compiling its source again.

The PTX counts only if the same compilation gives the cubin's machine code.
"""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kfuse import workers
from kfuse.cache import Shelf, digest
from kfuse.errors import CompileError
from kfuse.frontends.binaries.fatbin import Image, Kind
from kfuse.frontends.binaries.fmas import code_of
from kfuse.frontends.binaries.modules import loose_ptx
from kfuse.frontends.cuda import nvrtc

_PTX: Shelf[str] = Shelf("recompiled")


class Source(NamedTuple):
    code: bytes
    language: Literal["cuda", "ltoir", "ptx"]
    options: Sequence[str]
    names: Sequence[str] = ()
    """Of the templates that are wanted."""
    has_arrays: bool = False
    """Whether its kernels take whole arrays, and so no pointer that lies outside its own."""

    @classmethod
    def decode(cls, data: bytes) -> "Source":
        """It is a line of JSON, and then the code."""
        head, _, code = data.partition(b"\n")
        return cls(code, **json.loads(head))


def recompile(source: Source, cubin: bytes, capability: int) -> tuple[Image, Image] | None:
    """Return the images of a cubin and of its PTX, or None unless the source compiles to that cubin's code."""
    key = digest(source, cubin)
    if (ptx := _PTX.get(key)) is None:
        suffix = loose_ptx(source.code).suffix if source.language == "ptx" else ""
        try:
            ptx, again = _compile(source, f"-arch=sm_{capability}{suffix}")
        except CompileError:
            return None
        if not again or code_of(again, set()) != code_of(cubin, set()):
            return None
        _PTX.put(key, ptx)
    text = loose_ptx(ptx.encode(), " ".join(source.options))
    return Image(Kind.CUBIN, capability, text.suffix, "", memoryview(cubin)), text


def _compile(source: Source, architecture: str) -> tuple[str, bytes]:
    code, options = source.code, [*source.options, architecture]
    if source.language == "cuda":
        output = nvrtc.compile_as_given(nvrtc.Unit(code.decode(), "module.cu", {}, tuple(options)), source.names)
        return output.ptx, output.cubin
    if source.language == "ptx":
        return code.decode(), workers.call(_link, code + b"\0", "PTX", options, "cubin")
    ptx = workers.call(_link, code, "LTOIR", [*options, "-lto", "-ptx"], "ptx")
    return ptx.rstrip(b"\0").decode(), workers.call(_link, code, "LTOIR", [*options, "-lto"], "cubin")


def _link(code: bytes, kind: str, options: list[str], output: str) -> bytes:
    from cuda.bindings import nvjitlink  # only a worker needs it

    try:
        linker = nvjitlink.create(len(options) + 1, [*options, "-no-cache"])
        try:
            nvjitlink.add_data(linker, getattr(nvjitlink.InputType, kind), code, len(code), "module")
            nvjitlink.complete(linker)
            made = bytearray(getattr(nvjitlink, f"get_linked_{output}_size")(linker))
            getattr(nvjitlink, f"get_linked_{output}")(linker, made)
        finally:
            nvjitlink.destroy(linker)
    except nvjitlink.nvJitLinkError as error:
        raise CompileError(f"the module cannot be linked again: {error}") from None
    return bytes(made)
