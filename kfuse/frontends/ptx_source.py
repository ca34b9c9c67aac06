"""The kernels of a PTX module."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from kfuse.errors import CompileError
from kfuse.frontends.kernel import Body, Field, Kernel, Kind, Parameter, Variable
from kfuse.frontends.names import signature_of
from kfuse.frontends.normalize import normalize
from kfuse.frontends.parameters import declared_pointers, with_declared_types
from kfuse.frontends.ptx import lift_kernel, parse_ptx
from kfuse.ir.types import BF16, PTR, Float
from kfuse.ir.values import Value

_FLOATS = {"f16": Kind.FLOAT, "f32": Kind.FLOAT, "f64": Kind.FLOAT, "bf16": Kind.BFLOAT}


class PtxSource:
    def __init__(
        self,
        text: str,
        file: str | None = None,
        *,
        declared_types: Callable[[str], tuple[str, ...] | None] = lambda symbol: None,
    ) -> None:
        """`declared_types` gives the C++ parameter types of a kernel whose symbol does not."""
        self._text, self._declared_types = text, declared_types
        self._module = parse_ptx(text, file)
        self._variables: dict[str, Variable] = {}

    @property
    def symbols(self) -> Iterable[str]:
        return self._module.kernels

    def kernel(self, symbol: str, name: str) -> Kernel:
        function = self._module.kernels[symbol]
        parameters = tuple(
            Parameter(
                each.name, _kind(each.type, each.size, each.is_array, each.is_pointer), each.size, each.align, each.type
            )
            for each in function.parameters
        )
        types = signature_of(symbol).types or (self._declared_types(symbol) if parameters else ())
        parameters = with_declared_types(parameters, types)
        pointers = declared_pointers(parameters)
        body = functools.cache(lambda: normalize(lift_kernel(self._module, symbol), self._variables, pointers))
        if types is None and any(each.type.startswith("b") and not each.is_array for each in function.parameters):
            parameters = _with_floats(parameters, body)
        return Kernel(name, symbol, parameters, body, function.max_threads, function.required_block, self._text)


def _kind(of: str, size: int, is_array: bool, is_pointer: bool) -> Kind:
    if is_array:
        return Kind.STRUCT
    if is_pointer:
        return Kind.POINTER
    return _FLOATS.get(of, Kind.WORD if size == 8 else Kind.INTEGER)


def _with_floats(parameters: tuple[Parameter, ...], normalized: Callable[[], Body]) -> tuple[Parameter, ...]:
    """Newer compilers declare floats as bits, so only their use tells them from integers."""
    try:
        body = normalized()
    except CompileError:
        return parameters
    refined = list(parameters)
    for scalar, source in zip(body.module.entry.parameters, body.inputs, strict=True):
        if isinstance(source, Field) and refined[source.argument].kind in (Kind.INTEGER, Kind.WORD):
            kind = Kind.POINTER if scalar.type == PTR else _float_kind(body, scalar.value)
            refined[source.argument] = replace(refined[source.argument], kind=kind or refined[source.argument].kind)
    return tuple(refined)


def _float_kind(body: Body, value: Value) -> Kind | None:
    users = (user for user in body.module.entry.instructions() if value in user.operands)
    of = next((user.type for user in users if user.opcode == "bitcast" and isinstance(user.type, Float)), None)
    return None if of is None else Kind.BFLOAT if of == BF16 else Kind.FLOAT
