"""Lowers an NVPTX module to one that the host can run.

Every function gains the parameters `WORKER` and `THREAD`, through which it finds its ids and its shared memory. The
kernel then becomes `ENTRY`: either a function that runs a whole block as loops, which LLVM can vectorise, or one that
the runtime's scheduler calls for each thread.
"""

import ctypes
import enum
import itertools
from dataclasses import dataclass, replace

from kfuse.backends.host.checks import check_accesses, checks_of, list_variables
from kfuse.backends.host.code import Code
from kfuse.backends.host.cooperation import make_coroutine, suspension_points
from kfuse.backends.host.intrinsics import lower_intrinsics
from kfuse.backends.host.records import MAX_THREADS, THREAD, WORKER, Record, Thread, Worker, launch_of, worker_of
from kfuse.backends.host.shared_memory import SharedLayout, lower_shared_pointers, place_shared_variables
from kfuse.backends.host.stack import check_frames, limit_growth
from kfuse.errors import CompileError
from kfuse.frontends.names import signature_of
from kfuse.ir.model import Function, Module, Parameter, argument_offsets
from kfuse.ir.rewriting import prologue
from kfuse.ir.types import I8, PTR, VOID, Array
from kfuse.ir.values import Value

ENTRY = "kfuse.entry"
_VECTOR_WIDTH = '"prefer-vector-width"="512"'


class Form(enum.Enum):
    """What a call of `ENTRY` does."""

    LOOPS = "runs a block"
    THREAD = "runs one thread to its end"
    COROUTINE = "starts one thread"


@dataclass(frozen=True)
class Lowered:
    module: Module
    form: Form
    shared: SharedLayout
    variable_count: int
    """The length of `checks.VARIABLES`, or 0 if the module is not checked."""
    grain: int
    """As in `Launch`."""


def lower(original: Module, *, checked: bool) -> Lowered:
    """Return the host's version of a module. If `checked`, it checks its accesses and leaves thread order open."""
    module = original.reachable_from(original.entry.name)
    check_frames(module, signature_of(module.entry.name).short_name)
    kernel = _isolate(module)
    shared = place_shared_variables(module)
    if missing := [variable.name for variable in module.variables.values() if variable.initializer is None]:
        raise CompileError(f"the variable {missing[0]} is declared but not defined")
    grain = check_accesses(module, has_shared=bool(shared.offsets)) if checked else 0
    checks = checks_of(kernel)  # no other thread may come between an access and its check
    points = {checks.get(point, point) for point in suspension_points(kernel)}
    for function in module.functions.values():
        limit_growth(function, module)
        lower_intrinsics(function, module.functions)
        lower_shared_pointers(function)
    kernel.convention = ""
    if not points and not checked:
        _loop_over_threads(module, kernel)
        return Lowered(module, Form.LOOPS, shared, 0, 0)
    _read_own_arguments(kernel)
    if points:
        make_coroutine(kernel, points)
    module.rename_symbols({kernel.name: ENTRY})
    kernel.linkage = ""
    form = Form.COROUTINE if points else Form.THREAD
    return Lowered(module, form, shared, list_variables(module) if checked else 0, grain)


def _isolate(module: Module) -> Function:
    """Make everything private to the module and free of NVPTX's attributes, and give functions their context."""
    module.functions = {name: function for name, function in module.functions.items() if function.blocks}
    # A kernel may well be called `memset` or `fma`, as functions that the generated code calls are.
    module.rename_symbols({name: f"device.{name}" for name in itertools.chain(module.functions, module.variables)})
    for variable in module.variables.values():
        variable.linkage = "internal"
    for function in module.functions.values():
        function.linkage, function.attributes = "internal", ("nounwind",)
        function.parameters[:0] = _worker_parameter(), Parameter(PTR, THREAD.name)
    return module.entry


def _worker_parameter() -> Parameter:
    return Parameter(PTR, WORKER.name, (f"dereferenceable({ctypes.sizeof(Worker)})", "align 8"))


def _load_arguments(code: Code, parameters: list[Parameter]) -> list[Value]:
    """Take the kernel's arguments from the launch's packed bytes. A struct stays there, and is passed by address."""
    buffer = launch_of(worker_of(code)).fixed("arguments")
    pairs = zip(parameters, argument_offsets(parameters), strict=True)
    return [
        (buffer + offset).value
        if parameter.byval
        else code.load(parameter.type, buffer + offset, align=1, invariant=True)
        for parameter, offset in pairs
    ]


def _read_own_arguments(kernel: Function) -> None:
    """Leave the kernel no parameters but `WORKER` and `THREAD`, so that the scheduler can call any kernel alike."""
    code, own = Code(kernel), kernel.parameters[2:]
    with prologue(kernel) as builder:
        code.block = builder.block
        arguments = _load_arguments(code, own)
    del kernel.parameters[2:]
    replaced: dict[Value, Value] = dict(zip((parameter.value for parameter in own), arguments, strict=True))
    kernel.map_uses(lambda value: replaced.get(value, value))


def _loop_over_threads(module: Module, kernel: Function) -> None:
    """Define `ENTRY`, which runs a block's threads in order, with the kernel inlined into loops over z, y and x."""
    # The parameters' attributes move out to the block's function: there `noalias` holds across the loop's iterations.
    own = kernel.parameters[2:]
    kernel.parameters[2:] = [Parameter(parameter.type, parameter.name) for parameter in own]
    kernel.attributes += ("alwaysinline",)
    block = Function(
        "kfuse.block", VOID, [_worker_parameter(), *(replace(each, byval=None) for each in own)], linkage="internal"
    )
    block.attributes = ("noinline", "nounwind", _VECTOR_WIDTH)
    module.add(block)

    code = Code(block)
    launch = launch_of(worker_of(code))
    thread = Record(Thread, code.term(code.alloca(Array(ctypes.sizeof(Thread), I8), align=8)))
    width, height, depth = (launch.fixed(f"ntid_{axis}").apply("umin", MAX_THREADS) for axis in "xyz")
    with code.count(depth, "z") as z, code.count(height, "y") as y, code.count(width, "x") as x:
        thread["tid_x"], thread["tid_y"], thread["tid_z"], thread["rank"] = x, y, z, (z * height + y) * width + x
        code.call(VOID, kernel.name, WORKER, thread.address, *(parameter.value for parameter in own))
    code.ret()

    code = Code.define(module, ENTRY, **{WORKER.name: PTR})
    code.call(VOID, block.name, WORKER, *_load_arguments(code, own))
    code.ret()
