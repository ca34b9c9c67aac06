"""`__device__` and `__constant__` variables become inputs, so that they alias and fuse like any other array."""

import functools
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

import networkx as nx

from kfuse.errors import CompileError
from kfuse.frontends import limits
from kfuse.frontends.kernel import Variable
from kfuse.frontends.normalize.initializers import Image, image_of
from kfuse.frontends.normalize.unit import Unit
from kfuse.ir import model
from kfuse.ir.builder import Builder
from kfuse.ir.model import Function, Module
from kfuse.ir.rewriting import prologue, substitute
from kfuse.ir.types import CONSTANT, GLOBAL, PTR, SHARED, Array, Pointer, Struct, Type, Vector
from kfuse.ir.values import Aggregate, Expression, Symbol, Value, leaves, undefined

# Strings, the maths library's tables, initial values of local arrays, and virtual tables.
_COMPILER_PREFIXES = (
    "$str",
    "__cudart_",
    "__const.",
    "__const_$",
    "__unnamed_",
    "_ZTV",
    "_ZTT",
    "_ZTC",
    "switch_$_table",
)


def is_open_to_the_host(variable: model.Variable) -> bool:
    """Whether the host may read and write a variable, so that its initial value says nothing of its contents."""
    is_fixed = variable.constant and not variable.externally_initialized
    is_the_compilers = variable.name.startswith(_COMPILER_PREFIXES)
    return variable.space != SHARED and variable.initializer is not None and not (is_fixed or is_the_compilers)


def classify_variables(unit: Unit) -> None:
    """Mark what nobody can write as a private constant, and everything else in global memory as open to the host."""
    module = unit.module
    for variable in module.variables.values():
        variable.linkage = "internal"
        if variable.space != SHARED and variable.initializer is not None:
            variable.constant = not is_open_to_the_host(variable)
            variable.externally_initialized = not variable.constant
    for variable in _in_need_of_linking(module):
        variable.constant, variable.externally_initialized = False, True
    if any(variable.space == CONSTANT and not variable.constant for variable in module.variables.values()):
        _move_constant_memory_to_global(module)


def _in_need_of_linking(module: Module) -> set[model.Variable]:
    """Return those that lead to a variable that will leave the module, or to themselves, which NVPTX cannot emit."""
    holds: nx.DiGraph[model.Variable] = nx.DiGraph()
    for holder in module.variables.values():
        values = leaves(holder.initializer) if holder.initializer else ()
        names = (value.name for value in values if isinstance(value, Symbol))
        holds.add_edges_from((holder, module.variables[name]) for name in names if name in module.variables)
    found: set[model.Variable] = set()
    for cycle in nx.strongly_connected_components(holds):  # each comes after all that it leads to
        if any(to in cycle or to in found or to.externally_initialized for holder in cycle for to in holds[holder]):
            found |= cycle
    return found


def _move_constant_memory_to_global(module: Module) -> None:
    """A parameter cannot point into constant memory. Loads from there stay read-only, as `invariant`."""

    def moved(of: Type) -> Type:
        if isinstance(of, Struct):
            return replace(of, fields=tuple(map(moved, of.fields)))
        if isinstance(of, Array | Vector):
            return replace(of, element=moved(of.element))
        return Pointer(GLOBAL) if of == Pointer(CONSTANT) else of

    def retyped(value: Value) -> Value:
        if isinstance(value, Aggregate | Expression):
            value = replace(value, operands=tuple(map(retyped, value.operands)))
        return value if (of := moved(value.type)) == value.type else replace(value, type=of)

    for variable in module.variables.values():
        variable.space = GLOBAL if variable.space == CONSTANT else variable.space
        variable.type, variable.initializer = (
            moved(variable.type),
            variable.initializer and retyped(variable.initializer),
        )
    for function in module.functions.values():
        function.return_type = moved(function.return_type)
        for parameter in function.parameters:
            parameter.type = moved(parameter.type)
        for instruction in function.instructions():
            instruction.invariant |= instruction.opcode == "load" and instruction.address.type == Pointer(CONSTANT)
            instruction.type, instruction.operands = moved(instruction.type), list(map(retyped, instruction.operands))


def bind_variables(unit: Unit) -> None:
    """Replace each variable that is open to the host by a parameter. Constant expressions must be expanded."""
    module = unit.module
    users: dict[str, list[Function]] = {}
    for function in module.functions.values():
        mentioned = (value for user in function.instructions() for value in user.operands if isinstance(value, Symbol))
        for name in dict.fromkeys(symbol.name for symbol in mentioned if symbol.name in module.variables):
            users.setdefault(name, []).append(function)
    bound = [variable for variable in map(module.variables.__getitem__, users) if _is_bound(variable)]
    addresses: dict[Function, dict[Value, Value]] = {}
    with ExitStack() as stack:  # keeps the prologue of each function open until all variables are bound
        start_of = functools.cache(lambda function: stack.enter_context(prologue(function)))
        for variable in bound:
            callees = [function for function in users[variable.name] if not function.is_kernel]
            for function, address in _bind(unit, variable, callees, start_of):
                in_its_space = start_of(function).cast("addrspacecast", address, variable.symbol.type)
                addresses.setdefault(function, {})[variable.symbol] = in_its_space
    for function, replaced in addresses.items():
        substitute(function, replaced)
    unit.module = module.reachable_from(unit.entry.name)


def _is_bound(variable: model.Variable) -> bool:
    return variable.space != SHARED and (variable.initializer is None or not variable.constant)


def _bind(
    unit: Unit, variable: model.Variable, callees: list[Function], start_of: Callable[[Function], Builder]
) -> Iterator[tuple[Function, Value]]:
    """Yield the variable's address in the entry and in each callee."""
    builder, source = start_of(unit.entry), intern_variable(unit.module, unit.variables, variable.name)
    yield unit.entry, (address := unit.add_input(PTR, builder.fresh(variable.name), source))
    if callees:  # they cannot see the kernel's parameters, so the address is left in shared memory
        mailbox = model.Variable(f"{variable.name}.address", PTR, undefined(PTR), SHARED, linkage="internal", align=8)
        unit.module.add(mailbox)
        builder.store(address, mailbox.symbol)
        yield from ((function, start_of(function).load(PTR, mailbox.symbol)) for function in callees)


def intern_variable(module: Module, table: dict[str, Variable], name: str) -> Variable:
    """Return the program's one `Variable` of a name. `table` gains it with all that it points to, or nothing."""
    new: dict[str, Variable] = {}
    addresses: dict[str, list[tuple[int, str, int]]] = {}
    pending = [(name, name)]
    while pending:
        target, holder = pending.pop()
        if target not in table and target not in new:
            image = _image(module, target, holder)
            new[target], addresses[target] = Variable(target, bytes(image.data)), image.addresses
            pending += [(following, target) for _, following, _ in image.addresses]
    known = ChainMap(new, table)
    for variable in new.values():
        variable.pointers += [(start, known[target], offset) for start, target, offset in addresses[variable.name]]
    table.update(new)
    return table[name]


def _image(module: Module, name: str, holder: str) -> Image:
    if name not in module.variables:
        raise CompileError(
            f"the variable {holder} holds the address of the function {name}, which kfuse cannot share between "
            "kernels; choose the function inside the kernel"
        )
    if (initializer := module.variables[name].initializer) is None:
        raise CompileError(f"the variable {name} is declared but not defined; define it in the same program")
    limits.check_variable(module.variables[name])
    try:
        return image_of(initializer)
    except MemoryError:
        raise CompileError(f"out of memory: the host cannot hold the variable {name}") from None
