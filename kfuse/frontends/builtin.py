"""The kernels behind copies and fills.

Their arguments are the target, the source or the value, the number of words, and then for each axis, innermost first,
its extent and each array's stride in bytes.
"""

import functools

from kfuse.frontends.kernel import Kernel
from kfuse.frontends.program import Program
from kfuse.ir.builder import Builder
from kfuse.ir.model import KERNEL_CONVENTION, Function, Module, Parameter
from kfuse.ir.printer import print_module
from kfuse.ir.types import I32, I64, PTR, Int, Type
from kfuse.ir.values import Value


@functools.cache
def copy_kernel(word_bytes: int, rank: int) -> Kernel:
    """Return the kernel that copies words of one size between strided arrays of one rank."""
    return _strided_kernel("copy", Int(8 * word_bytes), rank, arrays=2)


@functools.cache
def fill_kernel(word_bytes: int, rank: int) -> Kernel:
    """Return the kernel that sets every word of a strided array."""
    return _strided_kernel("fill", Int(8 * word_bytes), rank, arrays=1)


def _strided_kernel(name: str, word: Type, rank: int, arrays: int) -> Kernel:
    """Each thread takes one word. `arrays` is 2 for a copy, and 1 for a fill."""
    function = Function(name, convention=KERNEL_CONVENTION)

    def parameter(of: Type, name: str) -> Value:
        function.parameters.append(Parameter(of, name))
        return function.parameters[-1].value

    target, source = parameter(PTR, "target"), parameter(PTR if arrays == 2 else word, "source")
    count = parameter(I64, "count")
    axes = [[parameter(I64, f"axis{axis}.{k}") for k in range(1 + arrays)] for axis in range(rank)]

    builder = Builder(function)
    block, threads, thread = (
        builder.resize(builder.call(I32, f"llvm.nvvm.read.ptx.sreg.{register}.x"), I64)
        for register in ("ctaid", "ntid", "tid")
    )
    rest = builder.binary("add", builder.binary("mul", block, threads), thread)
    with builder.when(builder.compare("slt", rest, count)):
        pointers = [target, source][:arrays]
        for axis, (extent, *strides) in enumerate(axes):
            index = rest if axis == rank - 1 else builder.binary("urem", rest, extent)
            rest = builder.binary("udiv", rest, extent)
            steps = (builder.binary("mul", index, stride) for stride in strides)
            pointers = [builder.offset(pointer, step) for pointer, step in zip(pointers, steps, strict=True)]
        builder.store(builder.load(word, pointers[1]) if arrays == 2 else source, pointers[0])
    builder.ret()
    return Program.from_llvm(print_module(Module({name: function})))[name]
