"""`__device__` and `__constant__` variables become inputs, so that they alias and fuse like any other array."""

from dataclasses import replace

from kfuse.errors import CompileError
from kfuse.frontends.kernel import Variable
from kfuse.frontends.normalize.draft import Draft
from kfuse.frontends.normalize.initializers import image_of
from kfuse.ir import model
from kfuse.ir.model import Function, Module
from kfuse.ir.rewriting import prologue, substitute
from kfuse.ir.types import CONSTANT, GLOBAL, PTR, SHARED, Pointer, Type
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


def merge_dynamic_shared(draft: Draft) -> None:
    """All `extern __shared__` arrays start at one address, but LLVM takes any two variables to be disjoint."""
    module = draft.module
    arrays = [each for each in module.variables.values() if each.space == SHARED and each.initializer is None]
    if len(arrays) > 1:
        align = max(array.align or array.type.align for array in arrays)
        module.rename_symbols({array.name: arrays[0].name for array in arrays})
        module.variables[arrays[0].name].align = align


def is_open_to_the_host(variable: model.Variable) -> bool:
    is_fixed = (variable.constant and not variable.externally_initialized) or variable.name.startswith(
        _COMPILER_PREFIXES
    )
    return variable.space != SHARED and variable.initializer is not None and not is_fixed


def classify_variables(draft: Draft) -> None:
    """Mark what nobody can write as a private constant, and everything else in global memory as open to the host."""
    module = draft.module
    for variable in module.variables.values():
        variable.linkage = "internal"
        if variable.space != SHARED and variable.initializer is not None:
            variable.constant = not is_open_to_the_host(variable)
            variable.externally_initialized = not variable.constant
    for variable in [variable for variable in module.variables.values() if _needs_linking(variable, module)]:
        variable.constant, variable.externally_initialized = False, True
    if any(variable.space == CONSTANT and not variable.constant for variable in module.variables.values()):
        _move_constant_memory_to_global(module)


def _needs_linking(constant: model.Variable, module: Module) -> bool:
    """Whether a constant leads to a variable that will leave the module, or to itself, which NVPTX cannot emit."""
    reached, pending = set[model.Variable](), [constant]
    while pending:
        initializer = pending.pop().initializer
        names = [leaf.name for leaf in leaves(initializer) if isinstance(leaf, Symbol)] if initializer else []
        targets = {module.variables[name] for name in names if name in module.variables} - reached
        reached |= targets
        pending += targets
    return constant in reached or any(target.externally_initialized for target in reached)


def _move_constant_memory_to_global(module: Module) -> None:
    def moved(of: Type) -> Type:
        return Pointer(GLOBAL) if of == Pointer(CONSTANT) else of

    def retyped(value: Value) -> Value:
        if isinstance(value, Aggregate | Expression):
            return replace(value, type=moved(value.type), operands=tuple(map(retyped, value.operands)))
        return replace(value, type=Pointer(GLOBAL)) if value.type == Pointer(CONSTANT) else value

    for variable in module.variables.values():
        variable.space = GLOBAL if variable.space == CONSTANT else variable.space
        variable.initializer = variable.initializer and retyped(variable.initializer)
    for function in module.functions.values():
        function.return_type = moved(function.return_type)
        for parameter in function.parameters:
            parameter.type = moved(parameter.type)
        for instruction in function.instructions():
            instruction.invariant |= instruction.opcode == "load" and instruction.address.type == Pointer(CONSTANT)
            instruction.type, instruction.operands = moved(instruction.type), list(map(retyped, instruction.operands))


def bind_variables(draft: Draft) -> None:
    """Replace each variable that is open to the host by a parameter. Constant expressions must be expanded."""
    module = draft.module
    users: dict[str, list[Function]] = {}
    for function in module.functions.values():
        mentioned = (value for user in function.instructions() for value in user.operands if isinstance(value, Symbol))
        for name in dict.fromkeys(symbol.name for symbol in mentioned if symbol.name in module.variables):
            users.setdefault(name, []).append(function)
    for name, functions in users.items():
        variable = module.variables[name]
        if variable.space != SHARED and (variable.initializer is None or not variable.constant):
            _bind(draft, variable, [function for function in functions if function is not draft.entry])
    draft.module = module.reachable_from(draft.entry.name)


def _bind(draft: Draft, variable: model.Variable, callees: list[Function]) -> None:
    # Functions that were not inlined cannot see the kernel's parameters, so the address is left in shared memory.
    mailbox = model.Variable(f"{variable.name}.address", PTR, undefined(PTR), SHARED, linkage="internal", align=8)
    with prologue(draft.entry) as builder:
        address = draft.add_input(
            PTR, builder.fresh(variable.name), shared_variable(draft.module, draft.variables, variable.name)
        )
        in_its_space = builder.cast("addrspacecast", address, variable.symbol.type)
        if callees:
            draft.module.add(mailbox)
            builder.store(address, mailbox.symbol)
    substitute(draft.entry, {variable.symbol: in_its_space})
    for function in callees:
        with prologue(function) as builder:
            in_its_space = builder.cast("addrspacecast", builder.load(PTR, mailbox.symbol), variable.symbol.type)
        substitute(function, {variable.symbol: in_its_space})


def shared_variable(module: Module, table: dict[str, Variable], name: str) -> Variable:
    """Return the program's one `Variable` of this name. None is entered unless all that it points to can be."""
    new: dict[str, Variable] = {}

    def find(name: str, holder: str) -> Variable:
        if known := table.get(name) or new.get(name):
            return known
        if name not in module.variables:
            raise CompileError(
                f"the variable {holder} holds the address of the function {name}, which kfuse cannot share between "
                "kernels; choose the function inside the kernel"
            )
        if (initializer := module.variables[name].initializer) is None:
            raise CompileError(f"the variable {name} is declared but not defined; define it in the same program")
        image = image_of(initializer)
        new[name] = Variable(name, bytes(image.data))
        new[name].pointers += [(start, find(target, name), offset) for start, target, offset in image.addresses]
        return new[name]

    found = find(name, name)
    table.update(new)
    return found
