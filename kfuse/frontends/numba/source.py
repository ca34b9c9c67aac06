"""A Numba function and the forms of its arguments become a `Kernel`."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from kfuse import garbage
from kfuse.cache import Shelf, store
from kfuse.errors import CompileError
from kfuse.frontends.kernel import Body, Field, Kernel, Kind, Parameter, Variable, interface_of
from kfuse.frontends.listing import Listing
from kfuse.frontends.llvm_ir.lowering import lower_kernel
from kfuse.frontends.normalize import normalize
from kfuse.frontends.numba.compiler import Code, compile_for
from kfuse.frontends.numba.forms import Form, Untakeable, fields_of
from kfuse.frontends.numba.internals import name_of
from kfuse.frontends.numba.keys import Key
from kfuse.frontends.numba.linking import link
from kfuse.frontends.numba.nvvm import follow_nvvm
from kfuse.frontends.numba.shims import add_shims, lift_shims
from kfuse.frontends.parameters import declared_pointers
from kfuse.frontends.semantics import FLUSHES
from kfuse.ir import llvm, model
from kfuse.ir.builder import Builder
from kfuse.ir.model import KERNEL_CONVENTION, Function
from kfuse.ir.rewriting import rewrite, substitute
from kfuse.ir.types import I8, I32, PTR, Array
from kfuse.ir.values import Literal, Value, integer
from kfuse.workers import WorkerKilledError

_SHARED_SIZE_REGISTER = "llvm.nvvm.read.ptx.sreg.dynamic_smem_size"
_RUNTIME_PREFIX = "NRT_"
_USES_RUNTIME = (
    "it allocates arrays, or counts references to them, through Numba's allocator; "
    "use cuda.local.array, and leave CUDA_ENABLE_NRT off"
)
_SHARED_BYTES = Parameter("shared_bytes", Kind.UNSIGNED, 4, 4, "uint32")


class Specialization(NamedTuple):
    kernel: Kernel
    forms: tuple[Form, ...]
    """How each of the user's arguments becomes some of the kernel's. Its last is the launch's `shared_bytes`."""


class _Stored(NamedTuple):
    interface: dict[str, Any]
    listing: Listing
    inputs: tuple[Field | Variable, ...]


_ALWAYS_COMPILE = "always compile"
"""Stored in the place of a kernel whose compiling has an effect on later ones."""
_UNFROZEN = (
    "a global that {callees} reads has changed since an earlier caller came from kfuse's disk cache, so {kernel} gets "
    "the new value where Numba would keep the old one, as the next run will: pass the value as an argument"
)
_KERNELS: Shelf[_Stored | str] = Shelf("numba", _Stored, Parameter, Kind, Listing, Field)


def specialize(dispatcher: Any, forms: Sequence[Form]) -> Specialization:
    """Return the kernel for some arguments, from the disk if possible. Raise `Untakeable` if only Numba can run it."""
    if not store.is_on():
        return _compile(dispatcher, forms)
    key = Key(dispatcher, forms)
    for caller in key.earlier_callers:  # or else the next run would skip it, and give this kernel other values
        _KERNELS.put(caller, _ALWAYS_COMPILE)
    if key.unfrozen:
        warnings.warn(
            _UNFROZEN.format(kernel=name_of(dispatcher), callees=", ".join(key.unfrozen)), RuntimeWarning, stacklevel=1
        )
    if key.text is None:
        return _compile(dispatcher, forms)
    if isinstance(stored := _KERNELS.get(key.text), _Stored):
        body = Body(stored.listing, stored.inputs)
        made = Specialization(Kernel(**stored.interface, _normalize=lambda: body), tuple(forms))
    else:
        made = _compile(dispatcher, forms)
        body = made.kernel.body
        if stored is None and all(isinstance(each, Field) for each in body.inputs):
            _KERNELS.put(key.text, _Stored(interface_of(made.kernel), body.listing, body.inputs))
    key.note_use(was_found=isinstance(stored, _Stored))
    return made


def _compile(dispatcher: Any, forms: Sequence[Form]) -> Specialization:
    garbage.note_left_behind()
    name, code = name_of(dispatcher), compile_for(dispatcher, forms)
    fields = [field for pair in zip(code.forms, code.names, strict=True) for field in fields_of(*pair)]
    parameters = (*(field for field in fields if isinstance(field, Parameter)), _SHARED_BYTES)
    try:
        body = _body(code, name, fields, parameters)
    except WorkerKilledError:
        raise
    except (CompileError, llvm.InvalidIRError) as error:
        raise Untakeable.because(name, " ".join(str(error).split())) from error
    most_threads = code.launch_bounds[0] if code.launch_bounds else None
    return Specialization(Kernel(name, body.module.entry.name, parameters, lambda: body, most_threads), code.forms)


def _body(code: Code, name: str, fields: Sequence[Parameter | int], parameters: Sequence[Parameter]) -> Body:
    """Link Numba's modules, give them the meaning that NVVM would, and then treat them like any LLVM IR."""
    module, entry = link(code.modules, code.entry, name)
    _declare_kernel(entry, code)
    _name_parameters(entry, fields)
    follow_nvvm(module, fastmath=code.fastmath)
    shims, fast = lift_shims(code.shims, module), code.fastmath
    # Calls of Numba's allocator are an obstacle only if lowering does not find them dead.
    runtime = [
        each.name for each in module.functions.values() if each.name.startswith(_RUNTIME_PREFIX) and not each.blocks
    ]
    later = [*shims.functions, *runtime]
    module = lower_kernel(module, entry.name, reflects_flush=fast, precise=not fast, linked_later=later)
    if any(each in module.functions for each in runtime):
        raise CompileError(_USES_RUNTIME)
    add_shims(module, shims)
    _pass_shared_size(module.entry)
    return normalize(module, {}, declared_pointers(parameters))


def _declare_kernel(entry: Function, code: Code) -> None:
    limits = dict(zip(("maxntid", "minctasm"), code.launch_bounds, strict=False), maxnreg=code.max_registers)
    entry.convention = KERNEL_CONVENTION
    entry.attributes = tuple(f'"nvvm.{key}"="{int(limit)}"' for key, limit in limits.items() if limit)
    entry.attributes += (FLUSHES,) * code.fastmath


def _name_parameters(entry: Function, fields: Sequence[Parameter | int]) -> None:
    """Give parameters the user's names, which reports show, and replace those that never vary by their values."""
    if len(fields) != len(entry.parameters):
        raise CompileError("an extension has changed how its arguments are passed")
    builder, replaced = Builder(entry), dict[Value, Value]()
    originals, entry.parameters = entry.parameters, []
    for original, field in zip(originals, fields, strict=True):
        if isinstance(field, int):
            replaced[original.value] = Literal(PTR, "null") if original.type == PTR else integer(original.type, field)
            continue
        parameter = model.Parameter(original.type, builder.fresh(field.name))
        if field.kind is Kind.STRUCT:
            parameter.byval, parameter.attributes = Array(field.size, I8), (f"align {field.align}",)
        entry.parameters.append(parameter)
        replaced[original.value] = parameter.value
    substitute(entry, replaced)


def _pass_shared_size(entry: Function) -> None:
    """A fused kernel has more dynamic shared memory than each member asked for, so the size becomes an argument."""
    size = model.Parameter(I32, Builder(entry).fresh(_SHARED_BYTES.name))
    entry.parameters.append(size)
    rewrite(entry, lambda _, call: size.value if call.callee_name == _SHARED_SIZE_REGISTER else None)
