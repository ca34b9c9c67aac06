"""The model as text that LLVM parses."""

from kfuse.ir.model import BINARY, CASTS, Function, Instruction, Module, Parameter, Variable
from kfuse.ir.values import Symbol, quote, spell


def print_module(module: Module) -> str:
    """Return the text, with a declaration for each function that is called but is not in the module."""
    lines = [f"target triple = {quote(module.triple)}"]
    lines += map(print_variable, module.variables.values())
    lines += map(print_function, module.functions.values())
    lines += _missing_declarations(module)
    return "\n".join(lines) + "\n"


def _missing_declarations(module: Module) -> list[str]:
    calls = {
        instruction.callee_name: instruction
        for function in module.functions.values()
        for instruction in function.instructions()
        if isinstance(instruction.callee, Symbol) and instruction.callee.name not in module.functions
    }
    return [
        f"declare {call.type} {call.callee}({', '.join(str(operand.type) for operand in call.operands)})"
        for call in calls.values()
    ]


def _words(*words: object) -> str:
    """Join the words that are not empty, None or false."""
    return " ".join(str(word) for word in words if word)


def print_variable(variable: Variable) -> str:
    head = _words(
        f"{variable.symbol} =",
        variable.linkage if variable.initializer else "external",
        variable.space and f"addrspace({variable.space})",
        variable.externally_initialized and "externally_initialized",
        "constant" if variable.constant else "global",
        variable.type,
        variable.initializer,
    )
    return f"{head}, align {variable.align}" if variable.align else head


def _parameter(parameter: Parameter) -> str:
    byval = parameter.byval and f"byval({parameter.byval})"
    return _words(parameter.type, byval, *parameter.attributes, parameter.value)


def print_function(function: Function) -> str:
    signature = f"{function.return_type} {function.symbol}({', '.join(map(_parameter, function.parameters))})"
    if not function.blocks:
        return _words("declare", function.convention, signature, *function.attributes)
    lines = [_words("define", function.linkage, function.convention, signature, *function.attributes, "{")]
    for block in function.blocks:
        lines.append(f"{spell(block.label)}:")
        lines += ["  " + print_instruction(instruction) for instruction in block.instructions]
    return "\n".join([*lines, "}"])


def print_instruction(instruction: Instruction) -> str:
    text = instruction.opcode if instruction.name is None else f"%{spell(instruction.name)} = {instruction.opcode}"
    if instruction.ordering and instruction.opcode in ("load", "store"):
        text += " atomic"
    for part in (*instruction.flags, instruction.predicate, _operands(instruction), instruction.ordering):
        if part:
            text += " " + part
    for index in instruction.indices:
        text += f", {index}"
    if instruction.align:
        text += f", align {instruction.align}"
    return text + ", !invariant.load !{}" if instruction.invariant else text


def _operands(instruction: Instruction) -> str:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode in BINARY or opcode in ("icmp", "fcmp"):
        return f"{operands[0].typed}, {operands[1]!s}"
    if opcode in CASTS:
        return f"{operands[0].typed} to {instruction.type}"
    if opcode == "call":
        return _call(instruction)
    labels = ["%" + spell(label) for label in instruction.labels]
    if opcode == "phi":
        pairs = (f"[ {value}, {label} ]" for value, label in zip(operands, labels, strict=True))
        return f"{instruction.type} {', '.join(pairs)}"
    typed = [operand.typed for operand in operands]
    if opcode == "switch":
        cases = (f"{value}, label {label}" for value, label in zip(typed[1:], labels[1:], strict=True))
        return f"{typed[0]}, label {labels[0]} [ {' '.join(cases)} ]"
    if opcode == "ret" and not operands:
        return "void"
    if opcode == "br":
        return ", ".join(typed + [f"label {label}" for label in labels])
    leading = instruction.type if opcode == "load" else instruction.element
    return ", ".join(typed if leading is None else [str(leading), *typed])


def _call(call: Instruction) -> str:
    attributes = call.argument_attributes or ((),) * len(call.operands)
    arguments = (_words(value.type, *words, value) for value, words in zip(call.operands, attributes, strict=True))
    return _words(call.type, f"{call.callee}({', '.join(arguments)})", *call.attributes)
