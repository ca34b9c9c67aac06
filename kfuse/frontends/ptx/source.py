"""The kernels of a PTX module."""

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from kfuse.errors import CompileError
from kfuse.frontends.cuda.declarations import Declaration
from kfuse.frontends.kernel import Body, Field, Kernel, Kind, Parameter, Variable
from kfuse.frontends.module_variables import find_variable
from kfuse.frontends.names import signature_of
from kfuse.frontends.normalize import normalize
from kfuse.frontends.parameters import declared_pointers, with_declared_types, with_names
from kfuse.frontends.ptx import PtxFunction, lift_kernel, lift_variables, parse_ptx
from kfuse.ir.model import Module
from kfuse.ir.types import BF16, Float
from kfuse.ir.values import Value
from kfuse.workers import WorkerKilledError

_FLOATS = {"f16": Kind.FLOAT, "f32": Kind.FLOAT, "f64": Kind.FLOAT, "bf16": Kind.BFLOAT}
_MOVES = ("bitcast", "store", "select", "phi", "insertelement")
_ENTRY = re.compile(r"^(?:\.visible |\.weak )?\.entry\s+([\w$%]+)", re.MULTILINE)


class PtxSource:
    """Parses a module at once. Each kernel is lifted and normalised when its body is first wanted."""

    def __init__(
        self, text: str, file: str | None = None, declaration_of: Callable[[str], Declaration] | None = None
    ) -> None:
        """`declaration_of` tells of the source that the PTX was compiled from, if that is known."""
        self._text, self._declaration_of = text, declaration_of
        self._module = parse_ptx(text, file)
        self._variables: dict[str, Variable] = {}

    @property
    def symbols(self) -> Iterable[str]:
        return self._module.kernels

    def kernel(self, symbol: str, name: str) -> Kernel:
        function = self._module.kernels[symbol]
        parameters, types = _as_in_ptx(function), signature_of(symbol).types
        if self._declaration_of and parameters:
            types, names = self._declaration_of(symbol)
            parameters = with_names(parameters, names)
        parameters = with_declared_types(parameters, types)
        pointers = declared_pointers(parameters)
        body = functools.cache(lambda: normalize(lift_kernel(self._module, symbol), self._variables, pointers))
        if types is None and any(map(_is_bare_bits, parameters)):
            parameters = _with_floats(parameters, body)
        return Kernel(name, symbol, parameters, body, function.max_threads, function.required_block, self._text)

    def variable(self, name: str) -> Variable:
        return find_variable(self._all_variables, self._variables, name)

    @functools.cached_property
    def _all_variables(self) -> Module:
        return Module(variables=lift_variables(self._module))


def kernels_in_compiled(ptx: str) -> tuple[str, ...]:
    """Return the kernels' symbols without parsing, which the regular layout of NVRTC's output allows."""
    return tuple(dict.fromkeys(_ENTRY.findall(ptx)))


def _as_in_ptx(function: PtxFunction) -> tuple[Parameter, ...]:
    parameters = []
    for declared in function.parameters:
        scalar = _FLOATS.get(declared.type, Kind.WORD if declared.size == 8 else Kind.INTEGER)
        kind = Kind.STRUCT if declared.is_array else Kind.POINTER if declared.is_pointer else scalar
        spelling = f"a struct of {declared.size} bytes" if declared.is_array else declared.type
        parameters.append(Parameter(declared.name, kind, declared.size, declared.align, spelling))
    return tuple(parameters)


def _is_bare_bits(parameter: Parameter) -> bool:
    return parameter.kind in (Kind.INTEGER, Kind.WORD) and parameter.spelling in ("b16", "b32", "b64")


def _with_floats(parameters: tuple[Parameter, ...], normalized: Callable[[], Body]) -> tuple[Parameter, ...]:
    """Newer compilers declare floats as bits, so only their use tells them from integers."""
    try:
        body = normalized()
    except WorkerKilledError:
        raise
    except CompileError:
        return parameters
    refined = list(parameters)
    for scalar, source in zip(body.module.entry.parameters, body.inputs, strict=True):
        kind = _float_kind(body, scalar.value)
        if kind and isinstance(source, Field) and _is_bare_bits(refined[source.argument]):
            refined[source.argument] = replace(refined[source.argument], kind=kind)
    return tuple(refined)


def _float_kind(body: Body, value: Value) -> Kind | None:
    """Return the kind of float that a value is read as, if it is otherwise only moved about."""
    users = [user for user in body.module.entry.instructions() if value in user.operands]
    of = next((user.type for user in users if user.opcode == "bitcast" and isinstance(user.type, Float)), None)
    if of is None or any(user.opcode not in _MOVES for user in users):
        return None
    return Kind.BFLOAT if of == BF16 else Kind.FLOAT
