"""CUDA C++ becomes PTX, together with what PTX forgets: the declared type of each kernel's parameters."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfuse import workers
from kfuse.errors import CompileError
from kfuse.frontends.cached_nvrtc import output_of
from kfuse.frontends.names import demangle, signature_of, split_call
from kfuse.frontends.nvrtc import Output, Unit, compile_unit
from kfuse.ir import llvm
from kfuse.workers import WorkerKilledError

# An extern "C" symbol holds no types, but the symbol of this template, instantiated on the kernel's type, does.
_PROBE = "kfuse_type_of"
_PROBE_SOURCE = f"\n\ntemplate <class> __device__ char {_PROBE};\n"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DECLARED_NAME = re.compile(r"[\s*&]([A-Za-z_]\w*)\s*(?:\[[^=]*\])?\s*(?:=.*)?$", re.DOTALL)
_DEFINITION = re.compile(r"\b(\w+)\s*(\([^(){};#]*\))\s*\{")
_PLAIN_KERNEL = re.compile(
    r'^extern\s+"C"\s+__global__\s+void\s+(?:__launch_bounds__\([^()]*\)\s*)?(\w+)\s*\(', re.MULTILINE
)


class Declaration(NamedTuple):
    """What the source says of a kernel's parameters, as far as that can be found."""

    types: tuple[str, ...] | None
    names: tuple[str, ...]


class CudaSource:
    def __init__(self, unit: Unit, instantiate: Sequence[str]) -> None:
        self._unit, self._code = unit, _COMMENT.sub("", unit.source)
        self._output = output_of(unit, instantiate, lambda: self._compile(instantiate))
        self.ptx, self.log = self._output.ptx, self._output.log
        self.instances = {name: self._output.symbols[name] for name in instantiate if name in self._output.symbols}
        """The symbol of each instantiation, as the user spelled it."""

    def declaration(self, symbol: str) -> Declaration:
        signature = signature_of(symbol)
        types = self._declared_types(symbol) if signature.types is None else signature.types
        return Declaration(types, tuple(self._parameter_names(signature.name)))

    def _declared_types(self, symbol: str) -> tuple[str, ...] | None:
        """Return the parameter types of an `extern "C"` kernel, if they can be found."""
        probe = _probe_for(symbol)
        mangled = self._output.symbols.get(probe) or self._late_probes.get(probe)
        text = demangle(mangled or "").removesuffix(">").rstrip()
        return split_call(text)[1] if text.endswith(")") else None

    def _parameter_names(self, name: str) -> list[str]:
        """Return the names of a kernel's parameters, for messages, if the text plainly has one definition of it."""
        found = self._definitions.get(name.partition("<")[0].rpartition("::")[2], [])
        declarations = split_call(found[0])[1] if len(found) == 1 else ()
        return [match[1] for declaration in declarations if (match := _DECLARED_NAME.search(declaration))]

    @functools.cached_property
    def _definitions(self) -> dict[str, list[str]]:
        """The parameter lists of whatever looks like a function's definition, by its name."""
        found: dict[str, list[str]] = {}
        for name, parameters in _DEFINITION.findall(self._code):
            found.setdefault(name, []).append(parameters)
        return found

    def _compile(self, instantiate: Sequence[str]) -> Output:
        """Compile, and on the way probe the kernels that can be spotted in the text, which saves a second pass."""
        if not workers.in_batch():
            llvm.warm_up()  # while NVRTC works
        if spotted := _PLAIN_KERNEL.findall(self._code):
            try:
                return self._probe(spotted, instantiate)
            except CompileError:
                pass  # either a guess was wrong, or the user should see the error without the probes
        return compile_unit(self._unit, instantiate)

    @functools.cached_property
    def _late_probes(self) -> dict[str, str]:
        symbols = re.findall(r"\.entry\s+(?!_Z)(\w+)", self.ptx)

        def probe() -> Output:
            try:
                return self._probe(symbols, (), check_only=True)
            except WorkerKilledError:
                raise
            except CompileError:  # a kernel in a namespace has no global name
                return Output("", "", {})

        return output_of(self._unit, {"probes": symbols}, probe).symbols

    def _probe(self, symbols: Iterable[str], instantiate: Sequence[str], *, check_only: bool = False) -> Output:
        unit = replace(self._unit, source=self._unit.source + _PROBE_SOURCE)
        return compile_unit(unit, [*instantiate, *map(_probe_for, dict.fromkeys(symbols))], check_only=check_only)


def _probe_for(symbol: str) -> str:
    return f"&{_PROBE}<decltype(&{symbol})>"
