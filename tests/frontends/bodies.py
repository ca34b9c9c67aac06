"""Makes kernels from a few lines of source, and looks into their bodies."""

import functools

import numpy as np

from kfuse.backends.nvptx.codegen import assemble, emit_ptx
from kfuse.frontends.program import Program
from kfuse.ir.model import MEMORY
from kfuse.ir.printer import print_module
from kfuse.ir.types import I8, I64

PTX_HEADER = ".version 8.0\n.target sm_80\n.address_size 64\n"


@functools.cache
def cuda_kernel(source):
    return Program.from_cuda(source)["k"]


def llvm_kernel(parameters, body, outside="", attributes=""):
    return Program.from_llvm(
        f"{outside}\ndefine ptx_kernel void @k({parameters}) {attributes} {{\n{body}\nret void\n}}"
    )["k"]


def ptx_kernel(parameters, body, outside=""):
    registers = ".reg .pred %p<4>; .reg .b32 %r<9>; .reg .b64 %rd<9>; .reg .f32 %f<4>;"
    return Program.from_ptx(
        f"{PTX_HEADER}{outside}\n.visible .entry k({parameters}) {{\n{registers}\n{body}\nret;\n}}"
    )["k"]


def text_of(kernel):
    return print_module(kernel.body.module)


def opcodes_of(kernel):
    return [instruction.opcode for instruction in kernel.body.module.entry.instructions()]


def inputs_of(kernel):
    """Return the type of each input, by its argument and offset or by its variable's name."""
    pairs = zip(kernel.body.inputs, kernel.body.module.entry.parameters, strict=True)
    return {getattr(source, "name", None) or (source.argument, source.offset): str(it.type) for source, it in pairs}


def roots_of(kernel):
    """Return what each access is based on: a key of `inputs_of`, a module variable, or the opcode that made it."""
    entry = kernel.body.module.entry
    definitions = entry.definitions()
    inputs = dict(zip((parameter.name for parameter in entry.parameters), inputs_of(kernel), strict=True))
    roots = []
    for access in (instruction for instruction in entry.instructions() if instruction.opcode in MEMORY):
        name, step = access.address.name, definitions.get(access.address.name)
        if step and step.element == I8 and step.opcode == "getelementptr" and step.operands[1].type == I64:
            name = step.operands[0].name
        roots.append(definitions[name].opcode if name in definitions else inputs.get(name, name))
    return roots


def assembled(kernel):
    module = kernel.body.module
    return assemble(emit_ptx(module, "sm_90"), module.entry.name, "sm_90")[1]


def run(queue, kernel, threads, *arguments):
    """Launch one block, and return what the NumPy arrays among the arguments hold afterwards."""
    passed = [queue.array(argument) if isinstance(argument, np.ndarray) else argument for argument in arguments]
    queue.launch(kernel, 1, threads, *passed)
    return [copy.numpy() for copy, given in zip(passed, arguments, strict=True) if isinstance(given, np.ndarray)]
