"""Starts the workers that compile a plan's kernels."""

from kfuse.backends.nvptx import assembler
from kfuse.ir import llvm


def warm_up(llvms: int, assemblers: int) -> None:
    llvm.warm_up(llvms)
    assembler.warm_up(assemblers)
